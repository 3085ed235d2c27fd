"""The files of a folder or of a tar shard, and the shards of a data set."""

import os
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from uniter_data.errors import InputError, check_readable
from uniter_data.readers.containers import damaged, open_bytes
from uniter_data.readers.delimited import FINAL_IMAGE_SUFFIX
from uniter_data.readers.records import OTHER_FILES, Passed

MAX_MEMBER_BYTES = 1 << 30
_LARGEST_RECORD = 16 << 20  # tar pads a file to 10,240 bytes, or to a power of two on request
HIDDEN, METADATA = "hidden files", "metadata files"
_PHOTOGRAPH = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftyp(avif|hei[cx]|mif1)"
    rb"|P[56]\s+(#|\d)",
    re.S,
)
_NEVER_PHOTOGRAPHS = (".txt", ".json", ".npy")  # not opened, as they come by the million
_SHARD = re.compile(r"\.(tar|tar\.gz|tgz|parquet|arrow)$", re.I)
_SHARD_METADATA = re.compile(r"(.*)(\.parquet|_stats\.json)")


@dataclass(slots=True)
class Member:
    where: str
    name: str  # relative, with forward slashes
    size: int
    read: Callable[[int], bytes]  # at most so many bytes; in a tar, only until the next member

    @property
    def is_hidden(self) -> bool:
        return any(part.startswith((".", "__MACOSX")) for part in self.name.split("/"))

    @property
    def is_features(self) -> bool:
        return self.name.lower().endswith(".npz")

    def is_photograph(self) -> bool:
        """Whether it has an image's suffix, even if it is damaged, or an image's first bytes."""
        if FINAL_IMAGE_SUFFIX.search(self.name):
            return not self.is_features
        return not self.name.endswith(_NEVER_PHOTOGRAPHS) and is_photograph(self.read(16))

    def passed(self) -> Passed:
        if self.is_hidden:
            return Passed(self.where, HIDDEN)
        return Passed(self.where, METADATA if _SHARD_METADATA.fullmatch(self.name) else OTHER_FILES)


def is_photograph(start: bytes) -> bool:
    return _PHOTOGRAPH.match(start) is not None


def folder_members(folder: Path) -> Iterator[Member]:
    """Yield a folder's files by name. A hidden folder is one member, and none is entered twice."""
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, onerror=_unreadable, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        hidden = [name for name in folders if name.startswith((".", "__MACOSX"))]
        folders[:] = sorted(set(folders).difference(hidden))
        prefix = os.path.relpath(parent, folder) + "/" if parent != str(folder) else ""
        found += [prefix + name for name in files + hidden]
    for name in sorted(found):
        path = os.path.join(folder, name)
        is_file = os.path.isfile(path)  # reading a pipe would wait for ever
        yield Member(path, name, is_file and os.path.getsize(path), partial(_read, path, is_file))


def _unreadable(error: OSError) -> None:
    check_readable(Path(error.filename))
    raise error


def _read(path: str, is_file: bool, most: int) -> bytes:
    if not is_file:
        return b""
    check_readable(Path(path))
    with open(path, "rb") as file:
        return file.read(most)


def tar_members(path: Path) -> Iterator[Member]:
    """Yield a tar's files in order, in constant memory. Nothing is unpacked to the disk."""
    try:
        with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            while (info := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                name = "/".join(part for part in info.name.split("/") if part not in ("", "."))
                if not info.isdir():
                    size = info.size if info.isreg() else 0
                    if size > MAX_MEMBER_BYTES:
                        raise InputError(f"{path}, {name} is over the limit of 1 GiB. Take it out.")
                    read = _member_reader(path, file, info.offset_data, size)
                    yield Member(f"{path}, {name}", name, size, read)
            _check_end(file, archive.offset)
    except tarfile.TarError as error:
        raise damaged(path, error) from None


def _member_reader(path: Path, file: IO[bytes], offset: int, size: int) -> Callable[[int], bytes]:
    """Return a member's `read`. It never seeks back, as gzip would unpack the shard anew."""
    content = b""

    def read(most: int) -> bytes:
        nonlocal content
        if (lacking := min(size, most) - len(content)) > 0:
            try:
                file.seek(offset + len(content))
                content += file.read(lacking)
            except (EOFError, OSError, zlib.error) as error:
                raise damaged(path, error) from None
            if len(content) < min(size, most):
                raise damaged(path, "its end is missing")
        return content[:most]

    return read


def _check_end(file: IO[bytes], offset: int) -> None:
    """Refuse a tar that is cut, or has a header of zeros, which tarfile takes for the end.

    A true end is two blocks of zeros, and then only zeros up to the size of a record.
    """
    file.seek(offset)
    rest = file.read(2 * _LARGEST_RECORD)
    size = offset + len(rest)
    record = max(tarfile.RECORDSIZE, min(size & -size, _LARGEST_RECORD))
    if rest.strip(b"\0") or not tarfile.BLOCKSIZE <= len(rest) < record + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError("its end is missing, or is not where it should be")


def listed_images(folder: Path) -> tuple[list[str], list[Passed]]:
    """Photographs and .npz files relative to `folder`, sorted, and all other files."""
    names, others = [], []
    for member in folder_members(folder):
        if not member.is_hidden and (member.is_features or member.is_photograph()):
            names.append(member.name)
        else:
            others.append(member.passed())
    return names, others


def image_files(folder: Path) -> list[str]:
    return listed_images(folder)[0]


def shards_among(paths: Sequence[Path]) -> tuple[list[Path], list[Passed]]:
    """The inputs to read, with a folder of shards opened, and the files beside them.

    img2dataset leaves X.parquet and X_stats.json beside each X.tar or folder X.
    """
    inputs, passed = [], []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        shards, others = _shards_in(path) if path.is_dir() else ([], [])
        inputs += shards or [path]
        passed += others
    real = [path.resolve() for path in inputs]
    if twice := next((path for path, count in Counter(real).items() if count > 1), None):
        raise InputError(f"{twice} is among the inputs twice. Name it once.")
    named = {str(path) for path in inputs}

    def is_metadata(path: Path) -> bool:
        match = _SHARD_METADATA.fullmatch(str(path))
        shards = {match[1] + end for end in ("", ".tar", ".parquet")} if match else set()
        return bool(named & shards - {str(path)})

    passed += [Passed(str(path), METADATA) for path in inputs if is_metadata(path)]
    return [path for path in inputs if not is_metadata(path)], passed


def _shards_in(folder: Path) -> tuple[list[Path], list[Passed]]:
    """List a folder's shards and other files, or nothing if it holds loose images or features."""
    shards, others = [], []
    for member in folder_members(folder):
        if _SHARD.search(member.name) and not member.is_hidden:
            # `datasets` keeps the results of its own operations beside the data.
            if Path(member.name).name.startswith("cache-"):
                others.append(Passed(member.where, METADATA))
            else:
                shards.append(folder / member.name)
        elif not member.is_hidden and (member.is_features or member.is_photograph()):
            return [], []
        else:
            others.append(member.passed())
    return shards, others if shards else []
