"""Finding the photographs of a folder, of tar shards, and of Parquet or Arrow tables."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.readers.archives import tar_members
from uniter_data.readers.columns import OPTIONAL_IMAGE
from uniter_data.readers.containers import container_of
from uniter_data.readers.examples import Example, ExampleReader
from uniter_data.readers.image_keys import Namesakes, path_of
from uniter_data.readers.images import FINGERPRINTED_BYTES, ImageRef, fingerprint, member_photograph
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import Broken, Passed, SkippedInput
from uniter_data.readers.tables import NoHeaderError
from uniter_data.storage.origins import Origin

SHARD_KINDS = ("tar", "parquet", "arrow")
_Held = Iterator[tuple[str, ImageRef, Callable[[], bytes | None]] | SkippedInput]


@dataclass(slots=True)
class Found:
    where: str
    key: str
    origin: Origin
    read: Callable[[], bytes | None] | None = None  # before the next is found; else it is a file

    def fingerprinted_origin(self) -> Origin:
        """Return the origin with its fingerprint. A loose file is not opened before this."""
        if self.read or not os.path.isfile(self.where):
            return self.origin
        with open(self.where, "rb") as file:
            mark = fingerprint(file.read(FINGERPRINTED_BYTES), file.seek(0, 2))
        return self.origin._replace(fingerprint=mark)


def in_folder(folder: Path, files: Mapping[str, str]) -> Iterator[Found]:
    source = str(folder.absolute())
    return (Found(str(folder / name), key, Origin(source, name)) for key, name in files.items())


def in_shards(shards: Sequence[Path], options: ReadOptions) -> Iterator[Found | SkippedInput]:
    """Yield the shards' photographs. Keys keep all folders, as a later name may clash."""
    namesakes = Namesakes()
    for shard in shards:
        source = str(shard.absolute())
        for item in _held_in(shard, options):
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


def _held_in(shard: Path, options: ReadOptions) -> _Held:
    if container_of(shard) == "tar":
        return _in_tar(shard, options.key_by_content)
    return _in_table(shard, options)


def _in_tar(shard: Path, by_content: bool) -> _Held:
    for member in tar_members(shard):
        if member.is_hidden or not member.is_photograph():
            yield member.passed()
        else:
            photograph = member_photograph(member, by_content)
            yield member.where, photograph, partial(member.read, member.size)


def _in_table(shard: Path, options: ReadOptions) -> _Held:
    column = replace(OPTIONAL_IMAGE, takes_several=True)
    try:
        reader = ExampleReader([shard], [column], options, kept=(), with_content=True)
    except NoHeaderError as error:
        if options.columns.get("image"):
            raise
        raise InputError(
            f"{error} Or name the folder or shards that hold the photographs."
        ) from None
    if not reader.first.image_cells.photograph_columns:
        raise InputError(
            f"{shard} holds no photographs, but only {', '.join(map(repr, reader.first.header))}. "
            "Name the folder or the shards that hold them."
        )
    for row in reader.events():
        if not isinstance(row, Example):
            yield row
        elif held := [image for image in row.images if image.content]:
            yield from ((row.where, image, partial(getattr, image, "content")) for image in held)
        else:
            yield Broken(row.where, "it has no photograph")


def stored_photographs(origins: Mapping[str, Origin]) -> Iterator[tuple[str, bytes]]:
    """Yield the key and bytes of each photograph that is unchanged and where it was read."""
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
            for item in _held_in(shard, ReadOptions()):
                if isinstance(item, tuple) and (keys := wanted.pop(item[1].fingerprint, [])):
                    yield from ((key, item[2]() or b"") for key in keys)
                if not wanted:
                    break
