"""Photographs with a .txt or .json of the same name, in a folder or a tar shard, as records."""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.archives import Member
from uniter_data.readers.delimited import FINAL_IMAGE_SUFFIX, IMAGE_SUFFIX
from uniter_data.readers.images import ImageRef, member_photograph
from uniter_data.readers.lines import MAX_LINE_CHARACTERS, not_text
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import OTHER_FILES, Broken, Events, Passed, Record, RecordSource

# The columns that stand beside those of the .json. WebDataset has a label in a .cls.
PHOTOGRAPH, TEXT, CLASS, FOLDER = "photograph", "txt", "cls", "folder"
_SIDECAR = re.compile(rf"(.*?)(?:{IMAGE_SUFFIX})?\.(txt|caption|json|cls)", re.I | re.S)


@dataclass(slots=True)
class _Sample:
    where: str
    photograph: ImageRef | None = None
    text: str | None = None
    fields: Any = None
    label: str | None = None
    folder: str = ""
    problem: str | None = None


@dataclass(frozen=True)
class Sidecars:
    members: Callable[[], Iterator[Member]]
    options: ReadOptions
    key_of: Callable[[str], str] | None = None  # where a key is not the member's whole name
    with_content: bool = False

    def source(self, description: str) -> RecordSource:
        roles = {"image": PHOTOGRAPH}
        source = RecordSource(description, self._events, roles=roles, is_ragged=True)
        if not source.head or any(TEXT in fields for fields in source.head):
            roles["text"] = TEXT
        return source

    def _events(self) -> Events:
        """Group files into samples. One whose files are not neighbours waits for the end."""
        waiting: dict[str, _Sample] = {}
        last = ""
        for member in self.members():
            sidecar = _SIDECAR.fullmatch(member.name)
            is_beside = sidecar or member.is_features or member.is_photograph()
            if member.is_hidden or not is_beside or member.name.endswith("_stats.json"):
                yield member.passed()
                continue
            stem = sidecar[1] if sidecar else FINAL_IMAGE_SUFFIX.sub("", member.name)
            if stem != last and (done := waiting.get(last)) and done.photograph and done.text:
                yield self._event(waiting.pop(last))
            sample, last = waiting.setdefault(stem, _Sample(member.where)), stem
            if sidecar:
                self._read_sidecar(member, sidecar[2].lower(), sample)
            elif sample.photograph:
                raise InputError(
                    f"{sample.where} and {member.where} would share one caption. Rename one."
                )
            else:
                key = self.key_of(member.name) if self.key_of else None
                sample.where, sample.folder = member.where, PurePosixPath(member.name).parent.name
                by_content = self.options.key_by_content and self.key_of is None
                sample.photograph = member_photograph(member, by_content, key, self.with_content)
        yield from map(self._event, waiting.values())

    def _read_sidecar(self, member: Member, suffix: str, sample: _Sample) -> None:
        if member.size > MAX_LINE_CHARACTERS:
            sample.problem = f"{member.name} is over the limit of {MAX_LINE_CHARACTERS:,} bytes"
        elif suffix == "json":
            try:
                sample.fields = json.loads(member.read(member.size))
            except (ValueError, RecursionError):
                sample.fields = Broken(member.where, "it is not valid JSON")
        elif suffix == CLASS:
            sample.label = self._text_of(member)
        elif sample.text is not None:
            raise InputError(f"{member.where} is a second caption file for one image. Remove one.")
        else:
            sample.text = self._text_of(member)
            if "\0" in sample.text:
                sample.problem = f"{member.name} is damaged"

    def _text_of(self, member: Member) -> str:
        try:
            text = io.TextIOWrapper(io.BytesIO(member.read(member.size)), self.options.encoding)
            return text.read().removeprefix("\ufeff")
        except UnicodeError:
            raise not_text(member.where, self.options.encoding) from None

    def _event(self, sample: _Sample) -> Record | Broken | Passed:
        if sample.photograph is None:
            if sample.text is None:
                return Passed(sample.where, OTHER_FILES)
            return Broken(sample.where, "no photograph has its name")
        if sample.problem:
            return Broken(sample.where, sample.problem)
        if isinstance(sample.fields, Broken) and sample.text is None:
            return sample.fields
        fields = sample.fields if isinstance(sample.fields, dict) else {}
        text: Any = sample.text
        lines = [line for line in (text or "").split("\n") if line.strip()]
        is_known_as_one = str(fields.get("caption")).split() == (text or "").split()
        if len(lines) > 1 and self.options.caption_lines == "each":
            text = lines
        elif len(lines) > 1 and self.options.caption_lines is None and not is_known_as_one:
            raise InputError(
                f"{sample.where}: its text has {len(lines)} lines. Pass --caption_lines each if "
                "each is a caption, or --caption_lines one if they are one."
            )
        beside = {PHOTOGRAPH: sample.photograph, TEXT: text, CLASS: sample.label}
        beside = {name: value for name, value in beside.items() if value is not None}
        in_folder = {FOLDER: sample.folder} if sample.folder else {}
        return Record(sample.where, in_folder | fields | beside)
