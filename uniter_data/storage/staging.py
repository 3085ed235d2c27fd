"""Building files and folders out of sight, then renaming them into place."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from uniter_data.errors import InputError, check_readable, naming_full_disk
from uniter_data.storage.locks import lock
from uniter_data.storage.ownership import (
    INNER_REPLACED,
    INNER_STAGE,
    UNFINISHED,
    FolderKind,
    Inputs,
    OccupiedError,
    check_holds_no_input,
    check_no_stranger,
    content_of,
    find_stranger,
)

Move = tuple[Path, Path]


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


def _must_stay_in_place(folder: Path) -> bool:
    """Whether the folder cannot be renamed: a mount point, say, or the working directory."""
    if not folder.is_dir():
        return False
    if os.path.ismount(folder) or folder == Path.cwd() or not os.access(folder.parent, os.W_OK):
        return True
    # A bind mount may have its parent's device. Linux compares mounts before it looks for the file.
    absent = f".absent-{os.urandom(8).hex()}"
    try:
        (folder / absent).rename(folder.parent / absent)
    except OSError as error:
        return error.errno == errno.EXDEV
    return False


class StagedFolder:
    """A hidden folder whose content becomes `target`'s on `publish`.

    It lies beside `target`, or inside one that must stay in place. With `resume`, leftovers are
    kept. `overwrite` replaces only a folder of this `kind`, or without one, only files that are
    written anew. It never replaces a folder that holds one of the `inputs`. A stage for
    `appending` is not published, and its target must exist.
    """

    def __init__(
        self,
        target: Path,
        overwrite: bool = False,
        kind: FolderKind | None = None,
        inputs: Inputs = (),
        appending: bool = False,
        resume: bool = False,
    ) -> None:
        self.target, self._overwrite, self._kind = target.resolve(), overwrite, kind
        if not appending:
            self.check_target()
            check_holds_no_input(target, inputs)
        self._is_inside = _must_stay_in_place(self.target)
        if self._is_inside:
            self.path, self._replaced = self.target / INNER_STAGE, self.target / INNER_REPLACED
        else:
            self.path = self.target.with_name(f".{self.target.name}.partial")
            self._replaced = self.target.with_name(f".{self.target.name}.replaced")
        with naming_full_disk(self.target):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock(
                self.path / UNFINISHED, f"Another process is writing {target}. Wait for it to end."
            )
        if not resume:
            self.clear()

    def check_target(self) -> None:
        if self.target.is_file():
            raise OccupiedError(f"{self.target} is a file. Name a folder.")
        if not content_of(self.target):
            return
        if self._kind is not None and self._was_cut_off():
            return check_no_stranger(self.target, self._kind.stranger_in(self.target))
        if not self._overwrite:
            raise OccupiedError(
                f"{self.target} exists already. Name a new folder, or pass --overwrite."
            )
        if self._kind is not None:
            self._kind.check_replaceable(self.target)

    def _was_cut_off(self) -> bool:
        """Whether a process was killed while it moved entries into the target."""
        return (self.target / UNFINISHED).exists() and (self.target / INNER_REPLACED).is_dir()

    def clear(self) -> None:
        for entry in content_of(self.path):
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()

    @contextmanager
    def discarded_on_failure(self) -> Iterator[None]:
        try:
            with naming_full_disk(self.target):
                yield
        except BaseException:
            self.discard()
            raise

    def publish(self) -> None:
        publish_together([self])

    def replace_files(self, *names: str) -> None:
        """Moves those of the stage's files that exist into the target, in this order."""
        for name in names:
            if (new := self.path / name).exists():
                if (self.target / name).exists():
                    shutil.copymode(self.target / name, new)
                sync(new)
                new.replace(self.target / name)
                sync(self.target)

    def _seal(self) -> tuple[list[Move], list[Move]]:
        """Returns the moves that take the old content away, and those that bring the new."""
        self.check_target()  # again, as hours may have passed
        if self._kind is None and self.target.exists():
            stranger = find_stranger(self.target, lambda name: (self.path / name).exists())
            check_no_stranger(self.target, stranger)
        for entry in [*self.path.rglob("*"), self.path]:
            sync(entry)
        shutil.rmtree(self._replaced, ignore_errors=True)
        if not self._is_inside:
            (self.path / UNFINISHED).unlink()
            away = [(self.target, self._replaced)] if self.target.exists() else []
            return away, [(self.path, self.target)]
        self._replaced.mkdir()
        # Entries move one by one, so the target is marked for as long as that takes.
        mark = self.target / UNFINISHED
        away = [(old, self._replaced / old.name) for old in content_of(self.target)]
        brought = [(new, self.target / new.name) for new in content_of(self.path)]
        return [(self.path / UNFINISHED, mark), *away], [*brought, (mark, self.path / UNFINISHED)]

    def _finish(self) -> None:
        sync(self.target if self._is_inside else self.target.parent)
        shutil.rmtree(self._replaced, ignore_errors=True)
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self._replaced.is_dir() and not (self._was_cut_off() or any(self._replaced.iterdir())):
            self._replaced.rmdir()
        self.release()

    def release(self) -> None:
        self._lock.release()


def publish_together(stages: Sequence[StagedFolder]) -> None:
    """Publish all stages or none. Old folders go first, so a kill never mixes old and new."""
    away: list[Move] = []
    brought: list[Move] = []
    for stage in stages:
        with naming_full_disk(stage.target):
            own_away, own_brought = stage._seal()
        away, brought = away + own_away, brought + own_brought
    done: list[Move] = []
    try:
        for source, destination in away + brought:
            with naming_full_disk(destination):
                source.rename(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        raise
    for stage in stages:
        stage._finish()


@contextmanager
def staged_folder(
    target: Path, overwrite: bool = False, kind: FolderKind | None = None, inputs: Inputs = ()
) -> Iterator[Path]:
    stage = StagedFolder(target, overwrite, kind, inputs)
    with stage.discarded_on_failure():
        yield stage.path
        stage.publish()


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield a path that replaces `target` on success. Links stay; a FIFO is written directly."""
    with naming_full_disk(target):
        is_stream = target.exists() and not target.is_file()
        if is_stream or target.absolute().parts[1:3] in (("dev", "stdout"), ("dev", "fd")):
            yield target
            return
        target = target.resolve()
        path = target.with_name(f".{target.name}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield path
            sync(path)
            path.replace(target)
        finally:
            path.unlink(missing_ok=True)
