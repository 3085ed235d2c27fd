"""Reading and writing one LMDB folder, through py-lmdb."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lmdb

from uniter_data.errors import InputError, check_readable, naming_full_disk
from uniter_data.storage.json_files import read_json_map

MAX_KEY_BYTES = 511  # LMDB's own limit
APPENDS = "appends.json"
_COMMIT_BYTES = 16 << 20
Stamp = tuple[int, ...]


def data_file(folder: Path) -> Path:
    file = folder / "data.mdb"
    if not file.is_file():
        raise InputError(f"{file} does not exist. Check the path, or copy the database again.")
    check_readable(file)
    return file


def file_stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def read_appends(folder: Path) -> dict[str, Any]:
    """Read the append history: data.mdb's first `stamp`, and the `rows` before each append."""
    return read_json_map(folder / APPENDS) if (folder / APPENDS).is_file() else {}


def identity(file: Path, status: os.stat_result) -> Stamp:
    """Return a stamp that changes when the file is replaced, but not when it is appended to."""
    return tuple(read_appends(file.parent).get("stamp") or file_stamp(status))


def check_same_file(file: Path, known: Stamp) -> None:
    if not file.exists() or identity(file, file.stat()) != known:
        raise InputError(
            f"{file.parent} has been replaced or changed since it was opened. Put it back, or "
            "start again with the new one."
        )


def unreadable(file: Path, cause: Exception) -> InputError:
    return InputError(f"{file} cannot be opened ({cause}). Copy it again, or rebuild the database.")


def check_not_truncated(file: Path, size: int, expected: int) -> None:
    """Refuse a short file, as reading past a mapping's end kills the process with SIGBUS."""
    if size < expected:
        raise InputError(
            f"{file} is truncated: it has {size:,} of {expected:,} bytes. "
            "Copy it again, or rebuild the database."
        )


def check_key(key: str, where: object) -> None:
    if not 0 < (size := len(key.encode())) <= MAX_KEY_BYTES:
        raise InputError(
            f"{where}: the key {key[:60]!r} has {size:,} bytes, and the limit is 1 to "
            f"{MAX_KEY_BYTES}. Rename it."
        )


class _Handle:
    """One open environment. py-lmdb allows a process only one for each file, by any path."""

    def __init__(self, file: Path) -> None:
        self.folder, self.stamp = file.parent, file_stamp(file.stat())
        try:
            self.env = lmdb.open(str(self.folder), readonly=True, lock=False, readahead=False)
        except lmdb.Error as error:
            raise unreadable(file, error) from None
        expected = (self.env.info()["last_pgno"] + 1) * self.env.stat()["psize"]
        try:
            check_not_truncated(file, file.stat().st_size, expected)
        except InputError:
            self.close()
            raise
        self.txn = self.env.begin(buffers=True)
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        self.env.close()


_handles: weakref.WeakValueDictionary[tuple[int, int], _Handle] = weakref.WeakValueDictionary()


def _close_inherited_handles() -> None:
    for handle in list(_handles.values()):
        handle.close()
    _handles.clear()


os.register_at_fork(after_in_child=_close_inherited_handles)


def _shared_handle(folder: Path) -> _Handle:
    file = data_file(folder)
    status = file.stat()
    inode = status.st_dev, status.st_ino
    for other_inode, other in list(_handles.items()):
        is_replaced = other.folder == folder and other_inode != inode
        if is_replaced or (other_inode == inode and other.stamp != file_stamp(status)):
            other.close()
            del _handles[other_inode]
    handle = _handles.get(inode)
    if handle is None or not handle.is_open:
        handle = _handles[inode] = _Handle(file)
    return handle


def close_readers(folder: Path) -> None:
    """Close this process's readers before it writes. They reopen when they next read."""
    status = data_file(folder).stat()
    if handle := _handles.pop((status.st_dev, status.st_ino), None):
        handle.close()


class LmdbReader:
    """A read-only LMDB of small records, which survives fork, pickling and being opened twice."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._handle: _Handle | None = _shared_handle(self.folder)
        self._identity = identity(file := data_file(self.folder), file.stat())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": None}

    def check_unchanged(self) -> None:
        check_same_file(self.folder / "data.mdb", self._identity)

    def _open(self) -> _Handle:
        if self._handle is None or not self._handle.is_open:
            self.check_unchanged()
            self._handle = _shared_handle(self.folder)
        return self._handle

    def __len__(self) -> int:
        return self._open().env.stat()["entries"]

    def __contains__(self, key: str) -> bool:
        # A cursor finds the key without paging in its value.
        encoded = key.encode()
        return 0 < len(encoded) <= MAX_KEY_BYTES and self._open().txn.cursor().set_key(encoded)

    def get(self, key: str) -> memoryview | None:
        """A view on the mapped file, valid while this reader lives."""
        try:
            if (value := self._open().txn.get(key.encode())) is not None:
                return value
            self._handle = None  # it may have been appended since the file was opened
            return self._open().txn.get(key.encode())
        except lmdb.BadValsizeError:
            return None
        except lmdb.Error as error:
            raise InputError(
                f"{self.folder}: record {key!r} is damaged ({error}). Copy the database again."
            ) from None

    def __iter__(self) -> Iterator[str]:
        for key in self._open().txn.cursor().iternext(values=False):
            yield str(key, "utf-8")


class LmdbWriter:
    """Writes in bounded transactions, and grows the map only as far as the data needs."""

    def __init__(self, folder: Path, durable: bool = False, shown: Path | None = None) -> None:
        """`shown` is the name for messages, where `folder` is only a stage."""
        self._folder, self._shown = folder, shown or folder
        with self._writing():
            self._env = lmdb.open(str(folder), map_size=4 * _COMMIT_BYTES, lock=False, sync=durable)
        self._committed = self._env.begin()
        self._pending: dict[bytes, bytes] = {}
        self._pending_bytes = 0

    def __contains__(self, key: str) -> bool:
        encoded = key.encode()
        return encoded in self._pending or self._committed.cursor().set_key(encoded)

    def put(self, key: str, value: bytes) -> None:
        check_key(key, self._shown)
        self._pending[key.encode()] = value
        self._pending_bytes += len(value)
        if self._pending_bytes >= _COMMIT_BYTES:
            self.commit()

    def commit(self) -> None:
        self._committed.abort()
        with self._writing():
            while self._pending:
                try:
                    with self._env.begin(write=True) as txn:
                        txn.cursor().putmulti(self._pending.items())
                    self._pending, self._pending_bytes = {}, 0
                except lmdb.MapFullError:
                    self._env.set_mapsize(self._env.info()["map_size"] * 2)
        self._committed = self._env.begin()

    def close(self) -> None:
        """Close the database, and drop whatever was not committed."""
        self._env.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with naming_full_disk(self._shown):
            try:
                yield
            except lmdb.Error as error:
                # LMDB calls any short write an I/O error. A write of our own gets the true cause.
                self._folder.mkdir(exist_ok=True)
                with (self._folder / "data.mdb").open("ab") as file:
                    file.write(bytes(1 << 16))
                raise OSError(f"{self._shown} cannot be written: {error}") from None
