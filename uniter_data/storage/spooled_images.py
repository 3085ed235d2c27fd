"""Regions that are needed for one command only, in a temporary file that has no name."""

import os
import tempfile
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from uniter_data.errors import naming_full_disk
from uniter_data.storage.image_records import Regions

_BOX_WIDTH, _VALUE_BYTES = 6, 2


class SpooledImages:
    """Stands in for a DetectFeatLmdb at `img_dir`. Its file in `folder` goes with the process.

    Regions are read and not mapped, so memory does not grow as they are used.
    """

    def __init__(self, img_dir: Path, width: int, folder: Path) -> None:
        self.img_dir, self.widths, self._folder = img_dir, (width, None), folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._numbers: dict[str, int] = {}
        self._ends = array("q", [0])  # in regions

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, key: str) -> bool:
        return key in self._numbers

    def add(self, key: str, regions: Regions) -> None:
        rows = np.hstack([regions.features, regions.boxes]).astype(np.float16)
        with naming_full_disk(self._folder):
            self._file.write(rows.tobytes())
            self._file.flush()
        self._numbers[key] = len(self)
        self._ends.append(self._ends[-1] + len(rows))

    def count(self, key: str) -> int:
        number = self._numbers[key]
        return self._ends[number + 1] - self._ends[number]

    def regions(self, key: str, count: int | None = None, soft_labels: bool = False) -> Regions:
        columns = self.widths[0] + _BOX_WIDTH
        size, first = _VALUE_BYTES * columns, self._ends[self._numbers[key]]
        content = os.pread(self._file.fileno(), size * self.count(key), size * first)
        rows = np.frombuffer(content, np.float16).reshape(-1, columns)[:count]
        return Regions(rows[:, :-_BOX_WIDTH], rows[:, -_BOX_WIDTH:])

    def select(self, keys: Iterable[str]) -> "_Selected":
        return _Selected(self, list(keys))

    def close(self) -> None:
        self._file.close()


class _Selected:
    """As `SelectedImages`."""

    def __init__(self, images: SpooledImages, keys: list[str]) -> None:
        self._images, self._keys = images, keys
        self.is_absent = np.array([key not in images for key in keys], bool)
        self.counts = np.array([key in images and images.count(key) for key in keys], np.int32)

    def request(self, numbers: np.ndarray, soft_labels: bool = False) -> None:
        """They were written a moment ago, so there is no cold disk to ask."""

    def regions(self, number: int, soft_labels: bool = False) -> Regions:
        return self._images.regions(self._keys[number])
