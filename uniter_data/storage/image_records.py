"""An image database's records: asking the disk for the parts that are needed, and decoding them."""

import io
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from uniter_data.errors import InputError
from uniter_data.storage.array_records import (
    DECODE_ERRORS,
    Arrays,
    ArraySpan,
    array_spans,
    decode_msgpack,
    decode_npz,
    likely_parts,
)
from uniter_data.storage.image_layout import is_compressed
from uniter_data.storage.mapped_lmdb import MappedLmdb, Place
from uniter_data.storage.string_table import StringTable

KEYS_RECORD = "__keys__"
_LARGEST_REQUEST = 128 << 10  # Linux cuts a request down to the disk's own limit, often this
Names = tuple[str, ...]


@dataclass(slots=True, eq=False)
class Regions:
    """An image's regions as stored: float16, and often read-only views on the database."""

    features: np.ndarray  # (R, d)
    boxes: np.ndarray  # (R, 6): x1, y1, x2, y2, w, h as fractions of the image
    soft_labels: np.ndarray | None = None  # (R, classes)

    def __len__(self) -> int:
        return len(self.features)

    def is_finite(self) -> bool:
        arrays = (self.features, self.boxes, self.soft_labels)
        return all(np.isfinite(array).all() for array in arrays if array is not None)


def region_arrays(soft_labels: bool = False) -> Names:
    return ("features", "norm_bb", "soft_labels") if soft_labels else ("features", "norm_bb")


class ImageRecords:
    """Reads records by their places in the file. Keys only name an image in a message."""

    def __init__(self, img_dir: Path, folder: Path) -> None:
        self.store = MappedLmdb(folder)
        self._img_dir, self._is_compressed = img_dir, is_compressed(folder)
        self._parts: dict[tuple[int, int | None, Names | None], list[Place]] = {}

    def request(self, records: Iterable[Sequence], names: Names | None) -> None:
        """Prefetch `records`, each a first byte, a size, and the rows to read of the named arrays.

        None stands for all rows, or all arrays.
        """
        places = []
        for start, size, rows in records:
            parts = self._parts.get((size, rows, names)) or self._parts_of(size, rows, names)
            for first, length in parts:
                places.append((start + first, length))
        self.store.request(places)

    def _parts_of(self, size: int, rows: int | None, names: Names | None) -> list[Place]:
        """Guess which bytes of a record are needed. A wrong guess costs only time."""
        likely = likely_parts(self._spans, size, names, rows) if names else [(0, size)]
        parts = [
            (start, min(_LARGEST_REQUEST, end - start))
            for first, end in likely
            for start in range(first, end, _LARGEST_REQUEST)
        ]
        if self._spans:  # then few sizes occur
            self._parts[size, rows, names] = parts
        return parts

    @cached_property
    def _spans(self) -> list[ArraySpan]:
        """The layout of the first record, which nearly always is that of all."""
        first = next((key for key in self.store if key != KEYS_RECORD), "")
        with suppress(*DECODE_ERRORS):
            return array_spans(self.store.get(first) or memoryview(b""))
        return []

    def arrays(self, key: str, place: Place, needed: Collection[str] | None) -> Arrays:
        record = self.store.at(*place)
        try:
            arrays = (
                decode_npz(io.BytesIO(record), needed)
                if self._is_compressed
                else decode_msgpack(record, needed)
            )
            features, boxes = arrays["features"], arrays["norm_bb"]
            if features.ndim != 2 or boxes.shape != (len(features), 6) or not len(features):
                raise ValueError(f"features {features.shape} with norm_bb {boxes.shape}")
        except DECODE_ERRORS as error:
            raise InputError(
                f"{self.store.folder}: image {key!r} is damaged ({error!r}). Rebuild the database."
            ) from None
        return arrays

    def regions(self, key: str, place: Place, count: int, soft_labels: bool) -> Regions:
        arrays = self.arrays(key, place, region_arrays(soft_labels))
        if soft_labels and "soft_labels" not in arrays:
            raise InputError(
                f"{self._img_dir}: image {key!r} has no soft_labels. Drop the tasks mrc and mrckl, "
                "or use features from a detector."
            )
        if count < len(arrays["features"]):
            arrays = {name: array[:count] for name, array in arrays.items()}
        return Regions(
            arrays["features"], arrays["norm_bb"], arrays["soft_labels"] if soft_labels else None
        )


class SelectedImages:
    """Some of a database's images, by their numbers among `keys`."""

    def __init__(self, records: ImageRecords, keys: StringTable, table: np.ndarray) -> None:
        """table: (images, 3), each one's first byte, size and regions in use; zeros if absent."""
        self._records, self._keys, self._table = records, keys, table
        self.is_absent, self.counts = table[:, 1] == 0, table[:, 2].astype(np.int32)
        self._requested: dict[tuple[int, bool], list[int]] = {}

    def request(self, numbers: np.ndarray, soft_labels: bool = False) -> None:
        """Begin to read these images, all at once, as calls of `regions` are about to follow."""
        self._records.store.check_not_overwritten()
        entries = zip(numbers.tolist(), self._table[numbers].tolist())
        self._requested = {(number, soft_labels): entry for number, entry in entries}
        self._records.request(self._requested.values(), region_arrays(soft_labels))

    def regions(self, number: int, soft_labels: bool = False) -> Regions:
        if (entry := self._requested.get((number, soft_labels))) is None:
            entry = self._table[number].tolist()
            self._records.request([entry], region_arrays(soft_labels))
        start, size, count = entry
        return self._records.regions(self._keys[number], (start, size), count, soft_labels)
