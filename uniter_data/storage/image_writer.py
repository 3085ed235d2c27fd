"""The writer of image databases."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from uniter_data.errors import InputError
from uniter_data.storage.array_records import Arrays, encode_msgpack, encode_npz
from uniter_data.storage.image_db import KEYS_RECORD
from uniter_data.storage.image_layout import RegionRule, lmdb_name
from uniter_data.storage.json_files import write_json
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
            Path(img_dir), overwrite, resume=True, kind=_IMAGE_DATABASE, inputs=inputs
        )
        self._counts: dict[str, int] = {}
        self._widths: dict[str, int] = {}
        self._unjournaled: dict[str, int] = {}
        self._origins: dict[str, Origin] = {}
        self._committed_at = time.monotonic()
        name = lmdb_name(rule, keep_all, compress)
        self._continue_or_clear([job, name, asdict(rule), self._meta])
        self._store = LmdbWriter(self._stage.path / name, durable=job is not None)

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
        stored = self._as_float16(key, arrays)
        if count is None:
            count = self._rule.count(len(stored["features"]), stored.get("conf"))
            if not self._keep_all:
                stored = {name: array[:count] for name, array in stored.items()}
        self._store.put(key, self._encode(stored))
        self._counts[key] = self._unjournaled[key] = count
        is_due = time.monotonic() - self._committed_at > _JOURNAL_SECONDS
        if is_due or len(self._unjournaled) >= _JOURNAL_IMAGES:
            self._commit()

    def note_origin(self, key: str, origin: Origin) -> None:
        """Before `add`, so that an interruption cannot part them."""
        self._origins[key] = origin

    def _as_float16(self, key: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
        given = {name: np.asarray(arrays[name]) for name in ARRAY_NAMES if name in arrays}
        if "conf" in given:
            given["conf"] = given["conf"].reshape(-1, 1)
        if problem := shape_problem(given):
            raise InputError(f"Image {key!r}: {problem}. Correct it, or leave it out.")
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
        return stored

    def _commit(self) -> None:
        self._store.commit()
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
