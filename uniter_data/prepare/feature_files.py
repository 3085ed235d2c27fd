"""Region features that another tool extracted: .npz files, and our own shards."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.fit import same_extractor
from uniter_data.prepare.feature_arrays import SCALARS, SPELLINGS, image_arrays
from uniter_data.prepare.sources import ImageEvents, ImageRecord, ImageSource, Wanted, identity_of
from uniter_data.readers.records import Broken
from uniter_data.storage.array_records import DECODE_ERRORS, decode_npz
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_writer import ARRAY_NAMES, shape_problem
from uniter_data.storage.origins import Origin, read_origins


def read_feature_file(path: Path, key: str = "") -> ImageRecord | Broken:
    """Read one image's .npz, whose arrays have UNITER's names or another tool's."""
    try:
        arrays = decode_npz(path, ARRAY_NAMES)
        if "features" not in arrays or "norm_bb" not in arrays:
            arrays = image_arrays(decode_npz(path, SPELLINGS, SCALARS))
    except (*DECODE_ERRORS, OSError) as error:
        return Broken(str(path), f"it cannot be read ({error})")
    if problem := shape_problem(arrays):
        return Broken(str(path), problem)
    count = None if "conf" in arrays else len(arrays["features"])
    return ImageRecord(str(path), key, arrays, count)


def npz_source(folder: Path, files: Mapping[str, str]) -> ImageSource:
    def read(wanted: Wanted) -> ImageEvents:
        source = str(folder.absolute())
        for number, (key, name) in enumerate(files.items()):
            if wanted(number, key):
                record = read_feature_file(folder / name, key)
                if isinstance(record, ImageRecord):
                    record.origin = Origin(source, name)
                yield record

    identity = identity_of(folder / name for name in files.values())
    return ImageSource(f"{len(files):,} .npz files", identity, len(files), read, is_imported=True)


def merged_source(databases: Sequence[DetectFeatLmdb]) -> ImageSource:
    first = databases[0]
    for other in databases[1:]:
        if not same_extractor(*(db.meta.get("extractor", {}) for db in (first, other))):
            raise InputError(
                f"{first.img_dir} and {other.img_dir} were made by different extractors or "
                "settings. Extract them again with the same flags."
            )
    if shards := [db.meta["shard"] for db in databases if "shard" in db.meta]:
        total = shards[0][1]
        if missing := [index for index in range(total) if [index, total] not in shards]:
            raise InputError(f"Shard {missing[0]}/{total} is not among those to merge. Add it.")

    def read(wanted: Wanted) -> ImageEvents:
        images = (
            (db, key, origins.get(key))
            for db in databases
            for origins in [dict(read_origins(db.img_dir))]
            for key in db
        )
        sources: dict[str, Path] = {}
        for number, (db, key, origin) in enumerate(images):
            if key in sources:
                raise InputError(
                    f"{sources[key]} and {db.img_dir} both hold {key!r}. Name one of them."
                )
            sources[key] = db.img_dir
            if wanted(number, key):
                yield ImageRecord(str(db.img_dir), key, db.arrays(key), db.count(key), origin)

    return ImageSource(
        f"{len(databases)} image databases",
        identity_of(db.store.folder / "data.mdb" for db in databases),
        sum(map(len, databases)),
        read,
        {"extractor": first.meta["extractor"]} if "extractor" in first.meta else {},
    )
