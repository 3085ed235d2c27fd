"""Several images as one: VCR's annotated and detected regions, or the images of a row."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from uniter_data.batching.gather import concat_ranges, starts
from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_layout import as_panel
from uniter_data.storage.image_records import Regions, SelectedImages
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.text_db import keys_in


def image_folders(named: str | os.PathLike[str]) -> list[Path]:
    """Split a config's image database into folders. Two are written "annotated;detected"."""
    parts = [str(named)] if os.path.isdir(named) else str(named).split(";")
    return [Path(part.strip()).expanduser() for part in parts if part.strip()]


def joined(*parts: Regions) -> Regions:
    if len(parts) == 1:
        return parts[0]
    labels = [part.soft_labels for part in parts if part.soft_labels is not None]
    return Regions(
        np.concatenate([part.features for part in parts]),
        np.concatenate([part.boxes for part in parts]),
        np.concatenate(labels) if labels else None,
    )


class SelectedPairs:
    """As `SelectedImages`, where each number stands for one image of every part."""

    def __init__(self, parts: list[SelectedImages]) -> None:
        self.parts = parts
        self.is_absent = np.logical_or.reduce([part.is_absent for part in parts])
        self.counts: np.ndarray = np.stack([part.counts for part in parts]).sum(0, np.int32)

    def request(self, numbers: np.ndarray, soft_labels: bool = False) -> None:
        for part in self.parts:
            part.request(numbers, soft_labels)

    def regions(self, number: int, soft_labels: bool = False) -> Regions:
        return joined(*(part.regions(number, soft_labels) for part in self.parts))


def side_by_side(images: Sequence[Regions]) -> Regions | None:
    """Join images as equally wide panels of one picture, so that boxes tell them apart."""
    if len(images) < 2:
        return next(iter(images), None)
    panels = (
        Regions(image.features, as_panel(image.boxes, place, len(images)), image.soft_labels)
        for place, image in enumerate(images)
    )
    return joined(*panels)


class SelectedSets:
    """As `SelectedImages`, where each number stands for any number of images, side by side."""

    def __init__(self, img_db: DetectFeatLmdb, sets: StringTable) -> None:
        keys = list(map(keys_in, sets))
        self._images = img_db.select(StringTable(chain.from_iterable(keys)))
        self._sizes = np.array(list(map(len, keys)))
        self._firsts, set_of = starts(self._sizes), np.repeat(range(len(keys)), self._sizes)
        self.is_absent = np.bincount(set_of, self._images.is_absent, len(keys)) > 0
        self.counts = np.bincount(set_of, self._images.counts, len(keys)).astype(np.int32)

    def request(self, numbers: np.ndarray, soft_labels: bool = False) -> None:
        self._images.request(
            concat_ranges(self._firsts[numbers], self._sizes[numbers]), soft_labels
        )

    def regions(self, number: int, soft_labels: bool = False) -> Regions | None:
        own = range(self._firsts[number], self._firsts[number] + self._sizes[number])
        return side_by_side([self._images.regions(each, soft_labels) for each in own])


def select_pairs(databases: Mapping[int, DetectFeatLmdb], pairs: StringTable) -> SelectedPairs:
    """Look up pairs of keys. `databases` maps a place in a pair to the database of that key."""
    return SelectedPairs(
        [
            db.select(StringTable(keys_in(pair)[place] for pair in pairs))
            for place, db in sorted(databases.items())
        ]
    )


class JoinedImages:
    """Two image databases as one, keyed by pairs. An `example` pair tells which is which."""

    def __init__(self, databases: list[DetectFeatLmdb], example: str) -> None:
        keys = keys_in(example)
        self._parts: dict[int, DetectFeatLmdb] = {}  # by the place of their key in a pair
        for db in databases:
            free = (n for n, key in enumerate(keys) if key in db and n not in self._parts)
            if (place := next(free, None)) is None:
                raise InputError(
                    f"{db.img_dir} holds neither {keys[0]!r} nor {keys[1]!r}, or only the one that "
                    'another database has. Name the matching ones, as "annotated;detected".'
                )
            self._parts[place] = db
        if len({db.widths[0] for db in databases}) > 1:
            widths = " and ".join(f"{db.widths[0]} in {db.img_dir}" for db in databases)
            raise InputError(f"The width of features is {widths}. Use databases of one kind.")
        self.img_dir = Path(";".join(str(db.img_dir) for db in databases))
        self.widths = min((db.widths for db in databases), key=lambda widths: widths[1] or 0)

    def stored(self, pair: str) -> list[tuple[DetectFeatLmdb, str]]:
        keys = keys_in(pair)
        return [(self._parts[place], keys[place]) for place in sorted(self._parts)]

    def select(self, pairs: StringTable) -> SelectedPairs:
        return select_pairs(self._parts, pairs)

    def regions(self, pair: str, count: int | None = None, soft_labels: bool = False) -> Regions:
        return joined(*(db.regions(key, None, soft_labels) for db, key in self.stored(pair)))
