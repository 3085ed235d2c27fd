"""Photographs with a .txt or .json of the same name, in a folder or a tar shard, as records."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from uniter_data.errors import InputError
from uniter_data.files.archives import Member
from uniter_data.files.delimited import IMAGE_SUFFIX
from uniter_data.files.embedded import Photograph, member_photograph
from uniter_data.files.lines import MAX_LINE_CHARACTERS, NOT_TEXT, Broken
from uniter_data.files.records import OTHER_FILES, Events, Passed, Record, RecordSource

PHOTOGRAPH, TEXT = "photograph", "txt"  # the columns that stand beside those of the .json
_SIDECAR = re.compile(rf"(.*?)(?:{IMAGE_SUFFIX})?\.(txt|caption|json)", re.I | re.S)
_IMAGE_SUFFIX = re.compile(IMAGE_SUFFIX + "$", re.I)


@dataclass(slots=True)
class _Sample:
    where: str
    photograph: Photograph | None = None
    text: str | None = None
    fields: Any = None
    problem: str | None = None


@dataclass(frozen=True)
class Sidecars:
    members: Callable[[], Iterator[Member]]
    key_of: Callable[[str], str] | None = None  # where a key is not the member's whole name
    encoding: str = "utf-8"
    lines: str | None = None  # a .txt of several lines is `one` caption, or one for `each`
    by_content: bool = False

    def source(self, description: str) -> RecordSource:
        roles = {"image": PHOTOGRAPH}
        source = RecordSource(description, self._events, roles=roles)
        if not source.head or any(fields[TEXT] is not None for fields in source.head):
            roles["caption"] = TEXT
        return source

    def _events(self) -> Events:
        """A sample's files are usually neighbours. Any that are not wait for the shard's end."""
        waiting: dict[str, _Sample] = {}
        last = ""
        for member in self.members():
            sidecar = _SIDECAR.fullmatch(member.name)
            is_beside = sidecar or member.is_features or member.is_photograph()
            if member.is_hidden or not is_beside or member.name.endswith("_stats.json"):
                yield member.passed()
                continue
            stem = sidecar[1] if sidecar else _IMAGE_SUFFIX.sub("", member.name)
            if stem != last and (done := waiting.get(last)) and done.photograph and done.text:
                yield self._event(waiting.pop(last))
            sample, last = waiting.setdefault(stem, _Sample(member.where)), stem
            if sidecar:
                self._read_sidecar(member, sidecar[2].lower() == "json", sample)
            elif sample.photograph:
                raise InputError(
                    f"{sample.where} and {member.where} would share one caption. Rename one."
                )
            else:
                key = self.key_of(member.name) if self.key_of else None
                sample.where = member.where
                sample.photograph = member_photograph(member, self.by_content, key)
        yield from map(self._event, waiting.values())

    def _read_sidecar(self, member: Member, is_json: bool, sample: _Sample) -> None:
        if member.size > MAX_LINE_CHARACTERS:
            sample.problem = f"{member.name} is over the limit of {MAX_LINE_CHARACTERS:,} bytes"
        elif is_json:
            try:
                sample.fields = json.loads(member.read(member.size))
            except (ValueError, RecursionError):
                sample.fields = Broken(member.where, "it is not valid JSON")
        elif sample.text is not None:
            raise InputError(f"{member.where} is a second caption file for one image. Remove one.")
        else:
            text = member.read(member.size).decode(self.encoding, "surrogateescape")
            sample.text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
            if NOT_TEXT.search(text):
                sample.problem = f"its caption is not {self.encoding} text, and needs --encoding"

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
        if len(lines) > 1 and self.lines == "each":
            text = lines
        elif len(lines) > 1 and self.lines is None and not is_known_as_one:
            raise InputError(
                f"{sample.where}: its text has {len(lines)} lines. Pass --caption_lines each if "
                "each is a caption, or --caption_lines one if they are one."
            )
        return Record(sample.where, {**fields, PHOTOGRAPH: sample.photograph, TEXT: text})
