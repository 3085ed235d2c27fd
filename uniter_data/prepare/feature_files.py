"""Region features that another tool extracted: .npz files, TSV files, and our own shards."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from uniter_data.errors import InputError
from uniter_data.files.lines import Broken, TextFile
from uniter_data.prepare.image_keys import path_of
from uniter_data.prepare.sources import ImageRecord, ImageSource, Records, Wanted, identity_of
from uniter_data.storage.array_records import DECODE_ERRORS, decode_npz
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_writer import ARRAY_NAMES, shape_problem

_MAX_TSV_LINE = 100_000_000
_LAYOUTS = {
    6: ("bottom-up-attention", "id width height count boxes features"),
    10: ("LXMERT", "id height width classes conf attributes attribute_conf count boxes features"),
}


def npz_source(folder: Path, files: Mapping[str, str]) -> ImageSource:
    def read(wanted: Wanted) -> Records:
        for number, (key, name) in enumerate(files.items()):
            if not wanted(number, key):
                continue
            where = str(folder / name)
            try:
                arrays = decode_npz(folder / name, ARRAY_NAMES)
            except (*DECODE_ERRORS, OSError) as error:
                yield Broken(where, f"it cannot be read ({error})")
                continue
            if problem := shape_problem(arrays):
                yield Broken(where, problem)
            else:
                count = None if "conf" in arrays else len(arrays["features"])
                yield ImageRecord(where, key, arrays, count)

    identity = identity_of(folder / name for name in files.values())
    return ImageSource(f"{len(files):,} .npz files", identity, len(files), read)


def tsv_source(file: TextFile) -> ImageSource:
    rows = (fields for _, line in file.lines(_MAX_TSV_LINE) if (fields := _fields(line)))
    first = next((row for _, row in zip(range(20), rows) if len(row) in _LAYOUTS), None)
    if first is None:
        raise InputError(
            f"{file} is not a TSV of features, which has 6 columns (bottom-up-attention) or 10 "
            "(LXMERT). Name such a file, or a folder of photographs or .npz files."
        )
    layout, names = _LAYOUTS[len(first)]

    def read(wanted: Wanted) -> Records:
        ids = set()
        for number, line in file.lines(_MAX_TSV_LINE):
            fields, where = _fields(line), f"{file}, line {number}"
            if not fields or fields[-1].lower() == "features":  # a blank line or a header
                continue
            key = path_of(fields[0])
            try:
                if len(fields) != len(first):
                    raise ValueError(f"it has {len(fields)} fields, not {len(first)}")
                if key in ids:
                    raise InputError(
                        f"{where} repeats the image {fields[0]!r}. Remove one of them."
                    )
                if wanted(number, key):
                    yield _tsv_record(where, key, dict(zip(names.split(), fields)))
                ids.add(key)
            except InputError:
                raise
            except ValueError as error:
                yield Broken(where, str(error))

    return ImageSource(f"a TSV in the {layout} layout", identity_of(iter([file.path])), None, read)


def _fields(line: str) -> list[str]:
    return [field.strip(' "') for field in line.strip().split("\t")] if line.strip() else []


def _tsv_record(where: str, key: str, row: Mapping[str, str]) -> ImageRecord:
    count, size = int(row["count"]), np.array([float(row["width"]), float(row["height"])])
    if count < 1 or size.min() <= 0:
        raise ValueError("its width, height and number of boxes must be positive")

    def floats(name: str, width: int) -> np.ndarray:
        # Python 3 writers often leave the b'...' of a bytes object around the text.
        text = row[name][2:-1] if row[name].startswith("b'") else row[name]
        return np.frombuffer(base64.b64decode(text, validate=True), "<f4").reshape(count, width)

    arrays = {
        "features": floats("features", -1),
        "norm_bb": norm_boxes(floats("boxes", 4) / np.tile(size, 2)),
    }
    if "conf" in row:
        arrays["conf"] = floats("conf", 1)
    # These files hold the boxes that their makers chose, and not in order of confidence.
    return ImageRecord(where, key, arrays, count)


def norm_boxes(corners: np.ndarray) -> np.ndarray:
    """(n, 4) fractions x1, y1, x2, y2 → (n, 6), with w and h."""
    return np.concatenate([corners, corners[:, 2:] - corners[:, :2]], axis=1)


def merged_source(databases: Sequence[DetectFeatLmdb]) -> ImageSource:
    first = databases[0]
    for other in databases[1:]:
        if other.meta.get("extractor") != first.meta.get("extractor"):
            raise InputError(
                f"{first.img_dir} and {other.img_dir} were made by different extractors or "
                "settings. Extract them again with the same flags."
            )
    if shards := [db.meta["shard"] for db in databases if "shard" in db.meta]:
        total = shards[0][1]
        if missing := [index for index in range(total) if [index, total] not in shards]:
            raise InputError(f"Shard {missing[0]}/{total} is not among those to merge. Add it.")

    def read(wanted: Wanted) -> Records:
        images = ((db, key) for db in databases for key in db)
        sources: dict[str, Path] = {}
        for number, (db, key) in enumerate(images):
            if key in sources:
                raise InputError(
                    f"{sources[key]} and {db.img_dir} both hold {key!r}. Name one of them."
                )
            sources[key] = db.img_dir
            if wanted(number, key):
                yield ImageRecord(str(db.img_dir), key, db.arrays(key), db.count(key))

    return ImageSource(
        f"{len(databases)} image databases",
        identity_of(db.store.folder / "data.mdb" for db in databases),
        sum(map(len, databases)),
        read,
        {"extractor": first.meta["extractor"]} if "extractor" in first.meta else {},
    )
