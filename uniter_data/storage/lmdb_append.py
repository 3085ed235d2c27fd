"""Adding records to an LMDB in place, in one transaction, while others may be reading it.

Readers take no locks, and keep the places of records for a whole run. So no page that the file
has may be used again: new pages go to its end, and only LMDB's two meta pages are rewritten.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import lmdb

from uniter_data.errors import InputError, naming_full_disk
from uniter_data.storage.json_files import write_json
from uniter_data.storage.lmdb_store import (
    APPENDS,
    close_readers,
    data_file,
    identity,
    read_appends,
)
from uniter_data.storage.staging import staged_file, sync

_READER = struct.Struct("=Qi")  # in lock.mdb: the transaction that a reader sees, and its process
_SPARE_BYTES = 1 << 20


def check_appendable(folder: Path) -> None:
    file = data_file(folder)
    if file.is_symlink() or file.stat().st_nlink > 1:
        raise InputError(
            f"{file} is a link, and appending would change another database too. Copy it first."
        )
    if not (os.access(file, os.W_OK) and os.access(folder, os.W_OK)):
        raise InputError(f"{folder} is read-only. Make it writable, or append to a copy.")


def append_records(
    folder: Path,
    staged: Path,
    rows: int | None = None,
    before_commit: Callable[[], None] = lambda: None,
) -> None:
    """Puts the records of the LMDB in `staged` into that in `folder`, which lists `rows`."""
    file = data_file(folder)
    earlier_rows = read_appends(folder).get("rows", [])
    with staged_file(folder / APPENDS) as path:
        history = {} if rows is None else {"rows": [*earlier_rows, rows]}
        write_json(path, {"stamp": identity(file, file.stat()), **history})
    sync(folder)
    close_readers(folder)
    room = 2 * data_file(staged).stat().st_size + _SPARE_BYTES
    with (
        naming_full_disk(folder),
        closing(lmdb.open(str(staged), readonly=True, lock=False)) as new,
        tempfile.TemporaryDirectory(prefix="appending-") as private,
    ):
        # The lock file is ours alone, and the database's file system need have no locks.
        Path(private, file.name).symlink_to(file.resolve())
        while not _append(Path(private), new, room, before_commit):
            room *= 2


def _append(folder: Path, new: Any, room: int, before_commit: Callable[[], None]) -> bool:
    """Append in one transaction. Returns False if the file needs more than `room` bytes."""
    file = folder / "data.mdb"
    size = end = file.stat().st_size
    try:
        # A mapped transaction needs no memory, but a full disk would then kill the process.
        with file.open("r+b") as opened:
            os.posix_fallocate(opened.fileno(), size, room)
        with closing(lmdb.open(str(folder), map_size=size + room, writemap=True)) as env:
            end = size + room  # from here, only LMDB knows how much of the file is in use
            try:
                with _reader_of_every_page(env), env.begin(write=True) as txn:
                    with new.begin(buffers=True) as records:
                        txn.cursor().putmulti(records.cursor().iternext())
                    before_commit()
            finally:
                end = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
    except lmdb.MapFullError:
        return False
    except lmdb.Error as error:
        raise OSError(f"{file.resolve()} cannot be written: {error}") from None
    finally:
        os.truncate(file, end)
    return True


def _reader_of_every_page(env: Any) -> Any:
    """Open a reader dated before all transactions, so that LMDB reuses no existing page."""
    reader = env.begin()
    with Path(env.path(), "lock.mdb").open("r+b") as file, mmap.mmap(file.fileno(), 0) as table:
        place = table.rfind(_READER.pack(reader.id(), os.getpid()))
        if place >= 0:
            _READER.pack_into(table, place, 0, os.getpid())
    if env.readers().split()[-1] != "0":
        raise OSError(f"Appending is not safe with LMDB {lmdb.version()}. Install lmdb 1.6 to 3.")
    return reader
