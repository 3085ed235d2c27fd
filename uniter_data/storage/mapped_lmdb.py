"""Reading an LMDB of large records by where their bytes lie.

py-lmdb touches every page of a value before it returns one, a page fault at a time. This reads
LMDB's B-tree itself, so that the disk can be asked for many records, or parts of them, at once.
"""

import mmap
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from toolz import partition_all

from uniter_data.errors import InputError
from uniter_data.storage.lmdb_store import (
    Stamp,
    check_not_truncated,
    check_same_file,
    data_file,
    identity,
    unreadable,
)

_MAGIC = 0xBEEFC0DE
# Magic, version, page size, then the main tree's depth, entries and root, last page, transaction.
_META = struct.Struct("<II16xI44x6xH24xQQQQ")
_NODE = struct.Struct("<IHH")  # a value's size or a child's page, flags, the key's size
_PAGE_NUMBER = struct.Struct("<Q")
_BRANCH, _LEAF = 1, 2  # a page's flags
_IN_OWN_PAGES = 1  # a node's flag
_KEPT_PAGES, _PAGES_AT_ONCE = 512, 1024


class _Format(NamedTuple):
    page_header: int  # bytes
    node_base: int  # what a page's pointers count from
    key_alignment: int


_FORMATS = {1: _Format(16, 0, 1), 3: _Format(24, 24, 2)}  # of LMDB 0.9, and of 1.0
Place = tuple[int, int]  # a first byte, and a number of bytes
_Page = tuple[list[bytes], list[Any]]  # keys, with a branch's child pages or a leaf's places


class MappedLmdb:
    """A memory-mapped LMDB. Views on its records outlive a fork, and the file's replacement."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._file = data_file(self.folder)
        with self._file.open("rb") as file:
            self._status = os.fstat(file.fileno())
            try:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._map.madvise(mmap.MADV_RANDOM)
                last_page = self._read_meta()
            except (ValueError, struct.error) as error:
                raise unreadable(self._file, error) from None
        check_not_truncated(self._file, len(self._map), (last_page + 1) * self._page_size)
        self._identity = identity(self._file, self._status)
        self._view = memoryview(self._map)
        self._pages: dict[int, _Page] = {}

    def _read_meta(self) -> int:
        """The newer of the two meta pages describes the tree. Returns the file's last page."""
        for version, self._format in _FORMATS.items():
            first = _META.unpack_from(self._map, self._format.page_header)
            if first[:2] == (_MAGIC, version) and first[2] >= 512:
                second = _META.unpack_from(self._map, first[2] + self._format.page_header)
                newer = max(first, second, key=lambda meta: meta[-1])
                self._page_size, self._depth, self._entries, self._root, last_page = newer[2:-1]
                return last_page
        raise ValueError("it is not an LMDB file")

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.folder, self._identity)

    def check_unchanged(self) -> None:
        check_same_file(self._file, self._identity)

    def check_not_overwritten(self) -> None:
        """Refuse a file that was copied over. One that was replaced stays mapped as it was."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._file.stat(), self._status):
                self.check_unchanged()

    def __len__(self) -> int:
        return self._entries

    def __contains__(self, key: str) -> bool:
        return self.locate(key) is not None

    def __iter__(self) -> Iterator[str]:
        level = [self._root] if self._depth else []
        for _ in range(self._depth - 1):
            level = [child for _, children in self._read(level, _BRANCH) for child in children]
        for keys, _ in self._read(level, _LEAF):
            yield from map(bytes.decode, keys)

    def get(self, key: str) -> memoryview | None:
        if (place := self.locate(key)) is None:
            return None
        self.request([place])
        return self.at(*place)

    def at(self, start: int, size: int) -> memoryview:
        """A view, of which nothing is read until it is used."""
        return self._view[start : start + size]

    def request(self, places: Iterable[Place]) -> None:
        """Have the kernel begin to read these bytes, without waiting for them."""
        advise = self._map.madvise
        for start, size in places:
            into_page = start % mmap.PAGESIZE
            advise(mmap.MADV_WILLNEED, start - into_page, size + into_page)

    def forget_pages(self) -> None:
        """Take what has been read out of this process's memory. It stays in the kernel's cache."""
        self._map.madvise(mmap.MADV_DONTNEED)

    def locate(self, key: str) -> Place | None:
        if not self._depth:
            return None
        wanted, number = _encoded(key), self._root
        for _ in range(self._depth - 1):
            keys, children = self._kept(number, _BRANCH)
            number = children[bisect_right(keys, wanted, 1) - 1]  # the first key stands for none
        keys, places = self._kept(number, _LEAF)
        index = bisect_left(keys, wanted)
        return places[index] if keys[index : index + 1] == [wanted] else None

    def locate_all(self, keys: Iterable[str]) -> np.ndarray:
        """(N, 2): each record's place, or zeros. The tree's pages are read a level at a time."""
        encoded = list(map(_encoded, keys))
        order = sorted(range(len(encoded)), key=encoded.__getitem__)
        wanted, places = [encoded[index] for index in order], np.zeros((len(order), 2), np.int64)
        level = {self._root: (0, len(wanted))} if self._depth and wanted else {}
        for _ in range(self._depth - 1):
            below = {}
            for (first, end), (fences, children) in zip(level.values(), self._read(level, _BRANCH)):
                cuts = [first, *(bisect_left(wanted, key, first, end) for key in fences[1:]), end]
                below.update({n: (a, b) for n, a, b in zip(children, cuts, cuts[1:]) if a < b})
            level = below
        for (first, end), leaf in zip(level.values(), self._read(level, _LEAF)):
            stored = dict(zip(*leaf))
            places[order[first:end]] = [stored.get(key, (0, 0)) for key in wanted[first:end]]
        return places

    def _kept(self, number: int, kind: int) -> _Page:
        if (page := self._pages.get(number)) is None:
            if len(self._pages) == _KEPT_PAGES:
                self._pages.clear()
            page = self._pages[number] = self._parse(number, kind)
        return page

    def _read(self, numbers: Iterable[int], kind: int) -> Iterator[_Page]:
        size = self._page_size
        for chunk in partition_all(_PAGES_AT_ONCE, numbers):
            self.request((n * size, size) for n in chunk if n * size < len(self._map))
            yield from (self._parse(number, kind) for number in chunk)
            if len(chunk) == _PAGES_AT_ONCE:  # a large tree would count as our memory
                self.forget_pages()

    def _parse(self, number: int, kind: int) -> _Page:
        (header, base, alignment), start = self._format, number * self._page_size
        page = self._map[start : start + self._page_size]
        keys: list[bytes] = []
        values: list[Any] = []
        try:
            flags, pointers_end = struct.unpack_from("<HH", page, header - 6)
            count = (pointers_end + base - header) // 2
            pointers: Sequence[int] = struct.unpack_from(f"<{count}H", page, header)
            if not (flags & kind and pointers):
                raise ValueError
            for pointer in pointers:
                size, node_flags, key_size = _NODE.unpack_from(page, base + pointer)
                key_start = base + pointer + _NODE.size
                keys.append(page[key_start : key_start + key_size])
                if kind == _BRANCH:
                    values.append(size | node_flags << 32)
                    continue
                after_key = key_start + key_size + key_size % alignment
                first = start + after_key
                if node_flags & _IN_OWN_PAGES:
                    first = _PAGE_NUMBER.unpack_from(page, after_key)[0] * self._page_size + header
                if first + size > len(self._map):
                    raise ValueError
                values.append((first, size))
        except (ValueError, struct.error):
            raise InputError(
                f"{self._file} is damaged at byte {start:,}. Copy it again, or rebuild it."
            ) from None
        return keys, values


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def _reopened(folder: Path, known: Stamp) -> MappedLmdb:
    """Reopen it after unpickling. Known places of records hold only for the same file."""
    check_same_file(folder / "data.mdb", known)
    return MappedLmdb(folder)
