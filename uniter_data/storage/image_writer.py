"""The writer of image databases."""

import json
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from uniter_data.errors import InputError, naming_full_disk
from uniter_data.storage.array_records import Arrays, encode_msgpack, encode_npz
from uniter_data.storage.image_db import DetectFeatLmdb, open_any_layout
from uniter_data.storage.image_identity import are_alike
from uniter_data.storage.image_layout import (
    RegionRule,
    check_fractions,
    check_region_count,
    lmdb_name,
)
from uniter_data.storage.image_records import KEYS_RECORD
from uniter_data.storage.json_files import write_json
from uniter_data.storage.lmdb_append import append_records, check_appendable
from uniter_data.storage.lmdb_store import LmdbWriter
from uniter_data.storage.origins import ORIGINS, Origin, append_origins
from uniter_data.storage.ownership import LMDB_FILES, FolderKind, Inputs
from uniter_data.storage.staging import StagedFolder, staged_file
from uniter_data.storage.versions import FORMAT_VERSION

ARRAY_NAMES = ("features", "norm_bb", "conf", "soft_labels")
_PROGRESS = "progress.json"
_JOURNAL = "journal.jsonl"
_JOURNAL_IMAGES, _JOURNAL_SECONDS = 256, 5
_RULE = r"(th[-+.e\d]+_max\d+_min-?\d+|numbb\d+)"
_IMAGE_DATABASE = FolderKind(
    "an image database",
    rf"(all|feat_{_RULE})(_compressed)?/({LMDB_FILES})?|(meta|nbb_{_RULE})\.json"
    r"|origins\.jsonl",
    stamped="meta.json",
    required="*/data.mdb",
)


class DetectFeatLmdbWriter:
    """A context manager: the database appears, whole, when the block ends without an error.

    `rule` picks the layout and cuts each record; `keep_all` writes the uncut `all` layout.
    `meta` is kept in meta.json. With a `job`, an interrupted write is kept, and a later
    writer with an equal `job` continues it: `key in writer` tells what is done.
    """

    _appends = False

    def __init__(
        self,
        img_dir: str | os.PathLike[str],
        rule: RegionRule = RegionRule(),  # noqa: B008
        keep_all: bool = False,
        compress: bool = False,
        meta: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        job: str | None = None,
        inputs: Inputs = (),
    ) -> None:
        self._rule, self._keep_all, self._job = rule, keep_all, job
        self._encode = encode_npz if compress else encode_msgpack
        self._meta = {"format_version": FORMAT_VERSION, **(meta or {})}
        self._stage = StagedFolder(
            Path(img_dir), overwrite, _IMAGE_DATABASE, inputs, self._appends, resume=True
        )
        self._counts: dict[str, int] = {}
        self._widths: dict[str, int] = {}
        self._unjournaled: dict[str, int] = {}
        self._origins: dict[str, Origin] = {}
        self._committed_at = time.monotonic()
        name = self._lmdb_name = lmdb_name(rule, keep_all, compress)
        with naming_full_disk(self._stage.target):
            self._continue_or_clear([job, name, asdict(rule), self._meta])
        self._store = LmdbWriter(self._stage.path / name, job is not None, self._stage.target)

    def _continue_or_clear(self, settings: list[Any]) -> None:
        progress, journal = self._stage.path / _PROGRESS, self._stage.path / _JOURNAL
        description = json.dumps(settings)
        if self._job and journal.exists() and progress.read_text() == description:
            for line in _keep_whole_lines(journal):
                self._widths, counts = json.loads(line)
                self._counts.update(counts)
            if (self._stage.path / ORIGINS).exists():
                _keep_whole_lines(self._stage.path / ORIGINS)
        else:
            self._stage.clear()
            progress.write_text(description)

    def __len__(self) -> int:
        return len(self._counts)

    def __contains__(self, key: str) -> bool:
        return key in self._counts

    def add(self, key: str, arrays: Mapping[str, np.ndarray], count: int | None = None) -> None:
        """`arrays`: features (n, d), norm_bb (n, 6), and maybe conf (n, 1), soft_labels (n, c).

        With a `count` of regions in use, the rule is not applied and every row is stored.
        """
        if key in self._counts or key == KEYS_RECORD:
            raise InputError(f"{self._stage.target}: two images have the key {key!r}. Rename one.")
        stored, count = self._as_stored(key, arrays, count)
        self._store.put(key, self._encode(stored))
        self._counts[key] = self._unjournaled[key] = count
        is_due = time.monotonic() - self._committed_at > _JOURNAL_SECONDS
        if is_due or len(self._unjournaled) >= _JOURNAL_IMAGES:
            self._commit()

    def note_origin(self, key: str, origin: Origin) -> None:
        """Record an image's file. Call this before `add`, so that both are committed together."""
        self._origins[key] = origin

    def _as_stored(
        self, key: str, arrays: Mapping[str, np.ndarray], count: int | None
    ) -> tuple[Arrays, int]:
        stored = self._as_float16(key, arrays)
        if count is None:
            count = self._rule.count(len(stored["features"]), stored.get("conf"))
            if not self._keep_all:
                stored = {name: array[:count] for name, array in stored.items()}
        return stored, count

    def _as_float16(self, key: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
        given = {name: np.asarray(arrays[name]) for name in ARRAY_NAMES if name in arrays}
        if "conf" in given:
            given["conf"] = given["conf"].reshape(-1, 1)
        if problem := shape_problem(given):
            raise InputError(f"Image {key!r}: {problem}. Correct it, or leave it out.")
        check_region_count(len(given["features"]), f"Image {key!r}")
        widths: dict[str, int] = {
            name: given[name].shape[1] for name in ("features", "soft_labels") if name in given
        }
        self._widths = self._widths or widths
        if widths != self._widths:
            raise InputError(
                f"Image {key!r} has the widths {widths}, but earlier images have {self._widths}. "
                "Put features of different widths in separate databases."
            )
        with np.errstate(over="ignore"):
            stored = {name: array.astype("<f2") for name, array in given.items()}
        for name, array in stored.items():
            if not np.isfinite(array).all():
                raise InputError(
                    f"Image {key!r}: {name} holds {np.abs(given[name]).max():g}, and float16 takes "
                    "finite values up to 65504. Scale the values down, or leave the image out."
                )
        check_fractions(given["norm_bb"], f"The boxes of image {key!r}")
        return stored

    def _commit(self) -> None:
        self._store.commit()
        with naming_full_disk(self._stage.target):
            if self._origins:
                append_origins(self._stage.path, self._origins)
                self._origins = {}
            with (self._stage.path / _JOURNAL).open("a") as journal:
                journal.write(json.dumps([self._widths, self._unjournaled]) + "\n")
        self._unjournaled, self._committed_at = {}, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                with naming_full_disk(self._stage.target):
                    self._finish()
            elif self._job and isinstance(error, KeyboardInterrupt):
                self._commit()
        finally:
            self._store.close()
            can_continue = self._job and not isinstance(error, InputError)
            if can_continue and (self._stage.path / _JOURNAL).exists():
                self._stage.release()
            else:
                self._stage.discard()

    def _finish(self) -> None:
        self._store.put(KEYS_RECORD, json.dumps(list(self._counts)).encode())
        self._commit()
        self._store.close()
        folder = self._stage.path
        # Where UNITER finds a count file, it does not look for the `all` layout.
        if not self._keep_all:
            write_json(folder / self._rule.count_file, self._counts, indent=None)
        write_json(folder / "meta.json", self._meta)
        self._stage.check_target()  # while the journal can still save the work
        (folder / _JOURNAL).unlink()
        (folder / _PROGRESS).unlink()
        self._stage.publish()


class DetectFeatLmdbAppender(DetectFeatLmdbWriter):
    """Adds images to the database `img_db`, in its own layout. `len` counts only the new ones.

    Side files may list images that are not stored, so they are replaced first, and LMDB's commit
    adds all of the images at once.
    """

    _appends = True

    def __init__(self, img_db: DetectFeatLmdb, job: str) -> None:
        check_appendable(img_db.store.folder)
        self.img_db, keeps_all = img_db, img_db.store.folder.name.startswith("all")
        job += f" after {len(img_db)}"
        super().__init__(img_db.img_dir, img_db.rule, keeps_all, img_db.compress, job=job)
        if len(open_any_layout(img_db.img_dir)) != len(img_db):  # before we held the lock
            self._stage.discard()
            raise InputError(f"Another process has written to {img_db.img_dir}. Run this again.")
        if len(img_db):
            widths = zip(("features", "soft_labels"), img_db.widths)
            self._widths = {name: width for name, width in widths if width}

    def is_stored(self, key: str, arrays: Mapping[str, np.ndarray], count: int | None) -> bool:
        """Whether the database has these regions under `key`, but for their last digits."""
        new, count = self._as_stored(key, arrays, count)
        old = self.img_db.get_dump(key)
        return all(are_alike(old[name], new[name][:count]) for name in ("features", "norm_bb"))

    def _finish(self) -> None:
        stage, img_db, count_file = self._stage, self.img_db, self._rule.count_file
        if not len(self):
            return stage.discard()
        stored, listed = list(img_db), img_db.store.get(KEYS_RECORD)
        keys = [*(json.loads(bytes(listed)) if listed else stored), *self._counts]
        self._store.put(KEYS_RECORD, json.dumps(keys).encode())
        self._commit()
        self._store.close()
        if (stage.target / count_file).exists():
            counts = {key: img_db.count(key) for key in keys if key not in self._counts}
            write_json(stage.path / count_file, counts | self._counts, indent=None)
        with staged_file(stage.path / ORIGINS) as path, path.open("wb") as joined:
            for file in filter(Path.exists, (stage.target / ORIGINS, stage.path / ORIGINS)):
                with file.open("rb") as part:
                    shutil.copyfileobj(part, joined)
        side_files = partial(stage.replace_files, ORIGINS, count_file)
        append_records(img_db.store.folder, stage.path / self._lmdb_name, before_commit=side_files)
        stage.discard()


def _keep_whole_lines(file: Path) -> list[bytes]:
    written = file.read_bytes().partition(b"\0")[0]  # a power cut leaves NULs
    lines = written.rpartition(b"\n")[0].splitlines()
    with staged_file(file) as path:
        path.write_bytes(b"".join(line + b"\n" for line in lines))
    return lines


def shape_problem(arrays: Mapping[str, np.ndarray]) -> str | None:
    """What keeps `arrays` from being one image's record, if anything."""
    for name in ("features", "norm_bb"):
        if name not in arrays:
            return f"the array {name} is missing"
    rows = len(arrays["features"])
    if not arrays["features"].size:
        return "it has no regions"
    for name, array in arrays.items():
        if array.dtype.kind not in "fiu":
            return f"{name} does not hold numbers"
        if len(array) != rows or (array.ndim != 2 and name != "conf"):
            return f"{name} has the shape {array.shape}, not one row for each of {rows} regions"
    if arrays["norm_bb"].shape[1] != 6:
        return "norm_bb must have 6 columns: x1, y1, x2, y2, w, h"
    return None
