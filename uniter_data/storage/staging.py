"""Building files and folders beside their target, then renaming them into place."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uniter_data.errors import InputError, check_readable
from uniter_data.storage.locks import lock
from uniter_data.storage.ownership import (
    FolderKind,
    Inputs,
    OccupiedError,
    check_holds_no_input,
    check_no_stranger,
    find_stranger,
)

UNFINISHED = "UNFINISHED"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_finished(folder: Path) -> None:
    check_readable(folder)
    if (folder / UNFINISHED).exists():
        raise InputError(f"{folder} is unfinished. Run the command that writes it again.")


class StagedFolder:
    """A hidden folder that becomes `target` on `publish`. With `resume`, leftovers are kept.

    `overwrite` replaces only a folder of this `kind`, or without one, only files that are
    written anew. It never replaces a folder that holds one of the `inputs`.
    """

    def __init__(
        self,
        target: Path,
        overwrite: bool = False,
        resume: bool = False,
        kind: FolderKind | None = None,
        inputs: Inputs = (),
    ) -> None:
        self.target, self._overwrite, self._kind = target.resolve(), overwrite, kind
        self.check_target()
        check_holds_no_input(target, inputs)
        self.path = self.target.with_name(f".{self.target.name}.partial")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = lock(
            self.path / UNFINISHED, f"Another process is writing {target}. Wait for it to end."
        )
        if not resume:
            self.clear()

    def check_target(self) -> None:
        if self.target.is_file():
            raise OccupiedError(f"{self.target} is a file. Name a folder.")
        if not (self.target.exists() and any(self.target.iterdir())):
            return
        if not self._overwrite:
            raise OccupiedError(
                f"{self.target} exists already. Name a new folder, or pass --overwrite."
            )
        if self._kind is not None:
            self._kind.check_replaceable(self.target)

    def clear(self) -> None:
        for entry in self.path.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry.name != UNFINISHED:
                entry.unlink()

    def publish(self) -> None:
        self.check_target()  # again, as hours may have passed
        if self._kind is None and self.target.exists():
            stranger = find_stranger(self.target, lambda name: (self.path / name).exists())
            check_no_stranger(self.target, stranger)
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
def staged_folder(
    target: Path, overwrite: bool = False, kind: FolderKind | None = None, inputs: Inputs = ()
) -> Iterator[Path]:
    stage = StagedFolder(target, overwrite, kind=kind, inputs=inputs)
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
