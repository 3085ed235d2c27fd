"""Building files and folders beside their target, then renaming them into place."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from uniter_data.errors import InputError

UNFINISHED = "UNFINISHED"


def lock(path: Path, busy_message: str) -> IO[str]:
    """Hold `path` until the returned file is closed or the process dies."""
    file = path.open("a")
    try:
        # Unlike flock, lockf is not inherited by loader workers that outlive a killed parent.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        raise InputError(busy_message) from None
    return file


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_finished(folder: Path) -> None:
    if (folder / UNFINISHED).exists():
        raise InputError(f"{folder} is unfinished. Run the command that writes it again.")


class StagedFolder:
    """A hidden folder that becomes `target` on `publish`. With `resume`, leftovers are kept."""

    def __init__(self, target: Path, overwrite: bool = False, resume: bool = False) -> None:
        self.target = target.resolve()
        if self.target.is_file():
            raise InputError(f"{target} is a file. Name a folder.")
        if not overwrite and self.target.exists() and any(self.target.iterdir()):
            raise InputError(f"{target} exists already. Name a new folder, or pass --overwrite.")
        self.path = self.target.with_name(f".{self.target.name}.partial")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = lock(
            self.path / UNFINISHED, f"Another process is writing {target}. Wait for it to end."
        )
        if not resume:
            self.clear()

    def clear(self) -> None:
        for entry in self.path.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry.name != UNFINISHED:
                entry.unlink()

    def publish(self) -> None:
        (self.path / UNFINISHED).unlink()
        for entry in [*self.path.rglob("*"), self.path]:
            sync(entry)
        replaced = self.target.with_name(f".{self.target.name}.replaced")
        if self.target.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self.target.rename(replaced)
        self.path.rename(self.target)
        sync(self.target.parent)
        shutil.rmtree(replaced, ignore_errors=True)
        self.release()

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.release()

    def release(self) -> None:
        self._lock.close()


@contextmanager
def staged_folder(target: Path, overwrite: bool = False) -> Iterator[Path]:
    stage = StagedFolder(target, overwrite)
    try:
        yield stage.path
        stage.publish()
    except BaseException:
        stage.discard()
        raise


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f".{target.name}.partial")
    try:
        yield path
        sync(path)
        path.replace(target)
    finally:
        path.unlink(missing_ok=True)
