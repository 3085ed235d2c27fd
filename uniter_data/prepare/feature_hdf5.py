"""Region features in HDF5: a group or a name for each image, or one array for all of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data.errors import InputError, first_line
from uniter_data.prepare.feature_arrays import image_arrays, role_of
from uniter_data.prepare.sources import ImageEvents, ImageRecord, ImageSource, Wanted, identity_of
from uniter_data.readers.columns import as_name
from uniter_data.readers.containers import damaged, import_extra
from uniter_data.readers.image_keys import path_of
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import Broken
from uniter_data.storage.array_records import MAX_RECORD_BYTES
from uniter_data.storage.image_writer import shape_problem
from uniter_data.storage.json_files import read_json_map
from uniter_data.storage.origins import Origin

_BY_REGION = ("features", "norm_bb", "boxes", "conf", "soft_labels")
_Images = Iterator[tuple[str, Callable[[], dict[str, Any]]]]


def hdf5_source(path: Path, image_ids: Path | None) -> ImageSource:
    h5py = import_extra("h5py", "hdf5", path)

    def read(wanted: Wanted) -> ImageEvents:
        try:
            yield from images_of(wanted)
        except (OSError, RuntimeError, KeyError, AttributeError, UnicodeError) as error:
            raise damaged(path, first_line(error)) from None

    def images_of(wanted: Wanted) -> ImageEvents:
        with h5py.File(path, "r", locking=False) as file:
            datasets = {
                role_of(name): item for name, item in file.items() if hasattr(item, "shape")
            }
            images = _stacked(path, datasets, image_ids) if "features" in datasets else _named(file)
            keys, source = set(), str(path.absolute())
            for number, (name, load) in enumerate(images):
                where, key = f"{path}, image {name!r}", path_of(name)
                if key in keys:
                    raise InputError(f"{where} is there twice. Remove one of them.")
                keys.add(key)
                if wanted(number, key):
                    yield _record(where, key, load, Origin(source, name))

    identity = identity_of(filter(None, (path, image_ids)))
    return ImageSource("an HDF5 file", identity, None, read, is_imported=True)


def _record(where: str, key: str, load: Callable, origin: Origin) -> ImageRecord | Broken:
    try:
        arrays = image_arrays(load())
    except (ValueError, TypeError, IndexError) as error:
        return Broken(where, str(error))
    if problem := shape_problem(arrays):
        return Broken(where, problem)
    return ImageRecord(where, key, arrays, len(arrays["features"]), origin)


def _read(dataset: Any, *place: int | slice) -> np.ndarray:
    shape = np.broadcast_to(np.uint8(0), dataset.shape)[place].shape
    if np.prod(shape, dtype=float) * dataset.dtype.itemsize > MAX_RECORD_BYTES:
        raise ValueError(f"{dataset.name} is over the limit of 1 GiB for one image")
    return dataset[place]


def _named(group: Any) -> _Images:
    """Yield the images of a file that has groups as ID/features, or arrays as ID_features."""

    def load(items: dict[str, Any], attributes: Any) -> dict[str, Any]:
        wanted = {name: item for name, item in items.items() if role_of(name)}
        return {**attributes, **{name: _read(item) for name, item in wanted.items()}}

    flat: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, item in group.items():
        if item is None:  # how h5py gives what it cannot open
            raise OSError(f"{name!r} cannot be opened")
        if not hasattr(item, "shape"):
            if any(role_of(inner) == "features" for inner in item):
                yield item.name.lstrip("/"), partial(load, item, item.attrs)
            else:
                yield from _named(item)
            continue
        cuts = (place for place, letter in enumerate(name) if letter == "_")
        if cut := next((place for place in cuts if role_of(name[place + 1 :])), 0):
            flat[name[:cut]][name[cut + 1 :]] = item
        else:
            flat[name]["features"] = item
    yield from ((name, partial(load, items, {})) for name, items in flat.items())


def _stacked(path: Path, datasets: dict[str | None, Any], image_ids: Path | None) -> _Images:
    """Yield the images of arrays of (images, regions, ...), or (all regions, ...) with spans."""
    count = len(datasets.get("spans", datasets["features"]))
    if image_ids is not None:
        names = _listed(image_ids)
    elif "id" in datasets:
        ids = datasets["id"][()].reshape(-1).tolist()
        names = [
            as_name(id_.decode(errors="replace") if isinstance(id_, bytes) else id_) for id_ in ids
        ]
    else:
        raise InputError(
            f"{path} does not say which image each of its {count:,} rows is. Pass --image_ids "
            "with a file of their names, one to a line, or a JSON map from name to row."
        )
    if len(names) != count or not all(names):
        raise InputError(
            f"{path} has {count:,} images, but {image_ids or 'its ids'} names "
            f"{sum(map(bool, names)):,} of them. Give each one name."
        )

    def load(row: int) -> dict[str, Any]:
        place: tuple[int | slice, ...] = (row,)
        if "spans" in datasets:
            place = (slice(*map(int, datasets["spans"][row])),)
        elif "count" in datasets:  # the rest is padding
            place = (row, slice(int(datasets["count"][row].item())))
        sizes = {role: datasets[role][row] for role in ("width", "height") if role in datasets}
        return sizes | {r: _read(datasets[r], *place) for r in _BY_REGION if r in datasets}

    return ((name, partial(load, row)) for row, name in enumerate(names))


def _listed(path: Path) -> list[str]:
    if path.suffix.lower() in (".pkl", ".pickle"):
        raise InputError(f"{path} is a pickle, and could run code. Save it as a JSON map.")
    file = TextFile(path)
    if not file.head()[0].lstrip().startswith("{"):
        return file.listed_names()
    rows = {str(row): name for name, row in read_json_map(path, is_typed=True).items()}
    return [rows.get(str(row), "") for row in range(len(rows))]
