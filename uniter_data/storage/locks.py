"""Claiming a file for one process, also where the file system has no locks."""

import fcntl
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import filelock

from uniter_data.errors import InputError

_LEASE_SECONDS, _SPARE_SECONDS = 5.0, 2.5
_PROBE_SECONDS = 0.3  # `is_locked` holds the lock for a moment, which must turn no one away


def lock(path: Path, busy_message: str) -> filelock.BaseFileLock:
    """Holds `path` until the lock is released or the process dies."""
    try:
        if _has_locks(path.parent):
            held: filelock.BaseFileLock = filelock.FileLock(path, thread_local=False)
            held.acquire(timeout=_PROBE_SECONDS)
        else:  # a live holder keeps touching the file, and one that was killed is waited out
            held = filelock.SoftFileLease(path, thread_local=False, lease_duration=_LEASE_SECONDS)
            held.acquire(timeout=_LEASE_SECONDS + _SPARE_SECONDS)
    except filelock.Timeout:
        raise InputError(busy_message) from None
    return held


def is_locked(path: Path) -> bool:
    """Whether a live process holds `path`. This writes nothing."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    except OSError:  # there are no locks, so the holder keeps touching the file
        with suppress(FileNotFoundError):
            touched = path.stat().st_mtime_ns
            time.sleep(_LEASE_SECONDS)
            return path.stat().st_mtime_ns != touched
    return False


def _has_locks(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder, prefix=".probe-") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX)
        except OSError:
            return False
    return True
