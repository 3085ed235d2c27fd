"""Gives a container's user a name, a home and a temporary folder, where it has none.

horovodrun, torchrun and torch need all three before any of our code runs, so every Python in the
image imports this at its start.
"""

import os
import pwd


def _is_writable(folder: str) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


def _provide() -> None:
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        os.environ.setdefault("USER", f"user{os.getuid()}")
    if not _is_writable(os.environ.get("TMPDIR", "/tmp")):
        # Python's own last resort is the current folder, which may be the run's.
        os.environ["TMPDIR"] = "/tmp" if _is_writable("/tmp") else "/dev/shm"
    scratch = os.environ.get("TMPDIR", "/tmp")
    if not _is_writable(os.path.expanduser("~")) and _is_writable(scratch):
        import tempfile

        os.environ["HOME"] = tempfile.mkdtemp(prefix="home-", dir=scratch)


_provide()
