"""Claiming a file for one process, also where the file system has no locks."""

import errno
import fcntl
import io
import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO

from uniter_data.errors import InputError

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_BEAT_SECONDS, _SILENT_BEATS = 0.5, 10


def lock(path: Path, busy_message: str) -> IO[str]:
    """Hold `path` until the returned file is closed or the process dies."""
    file = path.open("a")
    try:
        # Unlike flock, lockf is not inherited by loader workers that outlive a killed parent.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if error.errno not in (*_NO_LOCKS, errno.EAGAIN, errno.EACCES):
            raise
        if error.errno not in _NO_LOCKS or _is_beating(path):
            raise InputError(busy_message) from None
        return _Heartbeat(path)
    return file


def _is_beating(path: Path) -> bool:
    """A process that was killed leaves its last beat behind, and one that closed leaves none."""
    first = path.read_bytes()
    for _ in range(_SILENT_BEATS if first else 0):
        time.sleep(_BEAT_SECONDS)
        if (now := path.read_bytes()) != first:
            return bool(now)
    return False


class _Heartbeat(io.TextIOWrapper):
    """Keeps rewriting its file, which other hosts can see without any common clock."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.open("wb"), encoding="ascii")
        self._owner, self._ended = os.getpid(), threading.Event()
        self._beat()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        with suppress(OSError):  # the work's own writes will report it
            os.pwrite(self.fileno(), uuid.uuid4().hex.encode(), 0)
            os.fsync(self.fileno())

    def _keep_beating(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS):
            self._beat()

    def close(self) -> None:
        if not self.closed and os.getpid() == self._owner:
            self._ended.set()
            self._thread.join()
            with suppress(OSError):
                os.ftruncate(self.fileno(), 0)
        super().close()
