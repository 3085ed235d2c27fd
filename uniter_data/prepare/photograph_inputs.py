"""Finding the photographs of a folder, of tar shards, and of Parquet or Arrow tables."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.files.archives import tar_members
from uniter_data.files.arrow import open_arrow
from uniter_data.files.containers import container_of
from uniter_data.files.embedded import (
    FAILED,
    FINGERPRINTED_BYTES,
    Embedded,
    Photograph,
    content_of,
    fingerprint,
    has_failed,
    member_photograph,
)
from uniter_data.files.lines import Broken
from uniter_data.files.records import Aside, Passed, Record
from uniter_data.prepare.image_keys import Namesakes, path_of
from uniter_data.storage.origins import Origin

SHARD_KINDS = ("tar", "parquet", "arrow")
_Held = Iterator[tuple[str, Photograph, Callable[[], bytes | None]] | Aside]


@dataclass(slots=True)
class Found:
    where: str
    key: str
    origin: Origin
    read: Callable[[], bytes | None] | None = None  # before the next is found; else it is a file

    def fingerprinted(self) -> "Found":
        """Without its content. A loose file is opened only now, as it may not be wanted."""
        if self.read:
            return replace(self, read=None)
        with open(self.where, "rb") as file:
            mark = fingerprint(file.read(FINGERPRINTED_BYTES), file.seek(0, 2))
        return replace(self, origin=self.origin._replace(fingerprint=mark))


def in_folder(folder: Path, files: Mapping[str, str]) -> Iterator[Found]:
    source = str(folder.absolute())
    return (Found(str(folder / name), key, Origin(source, name)) for key, name in files.items())


def in_shards(
    shards: Sequence[Path], image_column: str | None, by_content: bool
) -> Iterator[Found | Aside]:
    """A key is the photograph's whole name, as a stream cannot know which folders it will need."""
    namesakes = Namesakes()
    for shard in shards:
        is_tar = container_of(shard) == "tar"
        held = _in_tar(shard, by_content) if is_tar else _in_table(shard, image_column, by_content)
        source = str(shard.absolute())
        for item in held:
            if not isinstance(item, tuple):
                yield item
                continue
            where, photograph, read = item
            if namesakes.is_new(where, photograph):
                origin = Origin(source, photograph.name, photograph.fingerprint)
                key = path_of(photograph.name).encode(errors="backslashreplace").decode()
                yield Found(where, key, origin, read)
            else:
                yield Passed(where, "repeated photographs")


def _in_tar(shard: Path, by_content: bool) -> _Held:
    for member in tar_members(shard):
        if member.is_hidden or not member.is_photograph():
            yield member.passed()
        else:
            photograph = member_photograph(member, by_content)
            yield member.where, photograph, partial(member.read, member.size)


def _in_table(shard: Path, image_column: str | None, by_content: bool) -> _Held:
    source = open_arrow(shard, container_of(shard))
    embedded = Embedded.find(source, shard, image_column, by_content)
    if embedded is None and source.head:
        raise InputError(
            f"{shard} holds no photographs, but only {', '.join(map(repr, source.head[0]))}. "
            "Name the folder or the shards that hold them."
        )
    for row in source.events():
        assert isinstance(row, Record) and embedded
        if has_failed(row.fields):
            yield Passed(row.where, FAILED)
        elif photograph := embedded.photograph(row.fields):
            yield row.where, photograph, partial(content_of, row.fields[embedded.column])
        else:
            yield Broken(row.where, "it has no photograph")


def stored_photographs(origins: Mapping[str, Origin]) -> Iterator[tuple[str, bytes]]:
    """Those that are still where they were read, and unchanged, with their keys."""
    shards: dict[Path, dict[int | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key, (source, name, mark) in origins.items():
        path = Path(source, name)
        if os.path.isfile(path) and path.suffix.lower() != ".npz":
            with suppress(OSError):
                content = path.read_bytes()
                if mark in (None, fingerprint(content, len(content))):
                    yield key, content
        elif mark is not None and os.path.isfile(source):
            shards[Path(source)][mark].append(key)
    for shard, wanted in shards.items():
        with suppress(InputError):
            is_tar = container_of(shard) == "tar"
            for item in _in_tar(shard, False) if is_tar else _in_table(shard, None, False):
                if isinstance(item, tuple) and (keys := wanted.pop(item[1].fingerprint, [])):
                    yield from ((key, item[2]() or b"") for key in keys)
                if not wanted:
                    break
