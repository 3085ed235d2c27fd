"""Reading and writing one LMDB folder."""

import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from uniter_data.errors import InputError, check_readable

MAX_KEY_BYTES = 511  # LMDB's own limit
_COMMIT_BYTES = 16 << 20


class _Handle:
    """One open environment. py-lmdb allows a process only one for each file, by any path."""

    def __init__(self, folder: Path) -> None:
        self.folder, file = folder, folder / "data.mdb"
        check_readable(file)
        try:
            self.env = lmdb.open(str(folder), readonly=True, lock=False, readahead=False)
        except lmdb.Error as error:
            raise InputError(
                f"{file} cannot be opened ({error}). Copy it again, or rebuild the database."
            ) from None
        status = file.stat()
        # Reading past the end of a mapped file would kill the process with SIGBUS.
        expected = (self.env.info()["last_pgno"] + 1) * self.env.stat()["psize"]
        if status.st_size < expected:
            self.close()
            raise InputError(
                f"{file} is truncated: it has {status.st_size:,} of {expected:,} bytes. "
                "Copy it again, or rebuild the database."
            )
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
    file = folder / "data.mdb"
    if not file.is_file():
        raise InputError(f"{file} does not exist. Check the path, or copy the database again.")
    status = file.stat()
    identity = status.st_dev, status.st_ino
    for other_identity, other in list(_handles.items()):
        if other.folder == folder and other_identity != identity:
            other.close()  # the database was replaced
            del _handles[other_identity]
    handle = _handles.get(identity)
    if handle is None or not handle.is_open:
        handle = _handles[identity] = _Handle(folder)
    return handle


class _MappedBytes(np.ndarray):
    """Keeps its file mapped for as long as any view of it lives."""

    handle: _Handle | None


class LmdbReader:
    """A read-only LMDB that survives fork, pickling and being opened twice."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._handle: _Handle | None = _shared_handle(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "_handle": None}

    def _open(self) -> _Handle:
        if self._handle is None or not self._handle.is_open:
            self._handle = _shared_handle(self.folder)
        return self._handle

    def __len__(self) -> int:
        return self._open().env.stat()["entries"]

    def __contains__(self, key: str) -> bool:
        # A cursor finds the key without paging in its value.
        encoded = key.encode()
        return 0 < len(encoded) <= MAX_KEY_BYTES and self._open().txn.cursor().set_key(encoded)

    def get_lasting(self, key: str) -> memoryview | None:
        """As `get`, for a view that may outlive this reader."""
        if (record := self.get(key)) is None:
            return None
        mapped = _MappedBytes(len(record), np.uint8, record)  # numpy would see through a `view`
        mapped.handle = self._handle
        return mapped.data

    def get(self, key: str) -> memoryview | None:
        """A view on the mapped file, valid while this reader lives."""
        try:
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

    def __init__(self, folder: Path, durable: bool = False) -> None:
        self._env = lmdb.open(str(folder), map_size=4 * _COMMIT_BYTES, lock=False, sync=durable)
        self._pending: list[tuple[bytes, bytes]] = []
        self._pending_bytes = 0

    def put(self, key: str, value: bytes) -> None:
        encoded = key.encode()
        if not 0 < len(encoded) <= MAX_KEY_BYTES:
            raise InputError(f"The key {key[:80]!r} must be 1 to {MAX_KEY_BYTES} bytes. Rename it.")
        self._pending.append((encoded, value))
        self._pending_bytes += len(value)
        if self._pending_bytes >= _COMMIT_BYTES:
            self.commit()

    def commit(self) -> None:
        while self._pending:
            try:
                with self._env.begin(write=True) as txn:
                    txn.cursor().putmulti(self._pending)
                self._pending, self._pending_bytes = [], 0
            except lmdb.MapFullError:
                self._env.set_mapsize(self._env.info()["map_size"] * 2)
            except lmdb.Error as error:
                raise OSError(f"{self._env.path()} cannot be written: {error}") from None

    def close(self) -> None:
        """Drops whatever was not committed."""
        self._env.close()
