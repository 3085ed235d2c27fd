"""The reader of image databases."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from itertools import islice, repeat
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from uniter_data.errors import InputError, MissingRecordError
from uniter_data.storage.array_records import Arrays
from uniter_data.storage.image_layout import RegionRule, find_lmdb, is_compressed, rule_in_name
from uniter_data.storage.image_records import (
    KEYS_RECORD,
    ImageRecords,
    Names,
    Regions,
    SelectedImages,
    region_arrays,
)
from uniter_data.storage.json_files import read_json_map
from uniter_data.storage.mapped_lmdb import Place
from uniter_data.storage.staging import check_finished
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.versions import check_format_version

ANNOTATED_RULE = RegionRule(conf_th=-1, num_bb=100)
_ANNOTATED_KEYS = ("visual_grounding_coco_gt_", "vcr_gt_")
_PROBED_RECORDS = 256


class DetectFeatLmdb:
    """Region features by image key."""

    def __init__(
        self,
        img_dir: str | os.PathLike[str],
        conf_th: float = 0.2,
        max_bb: int = 100,
        min_bb: int = 10,
        num_bb: int = 36,
        compress: bool | None = None,
    ) -> None:
        self.img_dir = Path(img_dir)
        check_finished(self.img_dir)
        folder, self.rule = find_lmdb(
            self.img_dir, RegionRule(conf_th, max_bb, min_bb, num_bb), compress
        )
        self.compress = is_compressed(folder)
        self._records = ImageRecords(self.img_dir, folder)
        self.store = self._records.store
        meta_path = self.img_dir / "meta.json"
        self.meta = read_json_map(meta_path) if meta_path.exists() else {}
        check_format_version(self.meta, self.img_dir)

    def __getstate__(self) -> dict[str, Any]:
        # Counts found by reading every record are worth sending to a worker; a file's are not.
        state = dict(vars(self))
        state.pop("_tables", None)
        if self._count_file.exists():
            state.pop("name2nbb", None)
        return state

    def __len__(self) -> int:
        return len(self.store) - (KEYS_RECORD in self.store)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.store if key != KEYS_RECORD)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key != KEYS_RECORD and key in self.store

    def __getitem__(self, key: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Float32 features (R, d) and boxes (R, 6)."""
        regions = self.regions(key)
        return (
            torch.from_numpy(regions.features.astype(np.float32)),
            torch.from_numpy(regions.boxes.astype(np.float32)),
        )

    def get_dump(self, key: str) -> Arrays:
        """Every array of the record, cut to the regions in use, with float16 made float32."""
        count = self.count(key)
        return {
            name: array[:count].astype(np.float32 if array.dtype == np.float16 else array.dtype)
            for name, array in self.arrays(key).items()
        }

    def select(self, keys: StringTable) -> SelectedImages:
        """Looks all of `keys` up together, and only once for all the datasets that share them."""
        if keys not in self._tables:
            names = list(keys)
            places, counts = self.store.locate_all(names), np.zeros(len(names), np.int64)
            if places[:, 1].all():
                counts = np.fromiter(map(self.name2nbb.get, names, repeat(0)), np.int64, len(names))
                for number in np.flatnonzero(counts == 0).tolist():
                    counts[number] = self._count_from_record(names[number])
            self._tables[keys] = np.column_stack([places, counts])
        return SelectedImages(self._records, keys, self._tables[keys])

    @cached_property
    def _tables(self) -> WeakKeyDictionary[StringTable, np.ndarray]:
        return WeakKeyDictionary()

    def regions(self, key: str, count: int | None = None, soft_labels: bool = False) -> Regions:
        """The first `count` regions (default: those in use), without copying them."""
        count = self.count(key) if count is None else count
        place = self._requested(key, region_arrays(soft_labels), count)
        return self._records.regions(key, place, count, soft_labels)

    def arrays(self, key: str, needed: Names | None = None) -> Arrays:
        """The record's arrays, uncut. Those outside `needed` may be left out."""
        return self._records.arrays(key, self._requested(key, needed), needed)

    def _requested(self, key: str, names: Names | None, rows: int | None = None) -> Place:
        if (place := self.store.locate(key)) is None:
            raise MissingRecordError(f"{self.img_dir} has no image {key!r}. Check the key.")
        self._records.request([(*place, rows)], names)
        return place

    def count(self, key: str) -> int:
        """How many of the image's regions are in use."""
        return self.name2nbb.get(key) or self._count_from_record(key)

    @cached_property
    def name2nbb(self) -> dict[str, int]:
        """Image key → regions in use. A count file may list images that are not stored."""
        self.store.check_unchanged()
        if self._count_file.exists():
            counts = read_json_map(self._count_file)
            if set(map(type, counts.values())) - {int} or min(counts.values(), default=0) < 0:
                raise InputError(f"{self._count_file} must map image keys to counts. Delete it.")
            return counts
        # Counting reads the whole database, which a uniform one of fixed size can be spared.
        full = self.rule.num_bb
        probed = islice(self, _PROBED_RECORDS)
        if self.rule.is_fixed and all(self._count_from_record(key) == full for key in probed):
            return dict.fromkeys(self, full)
        return {key: self._count_from_record(key) for key in self}

    @cached_property
    def widths(self) -> tuple[int, int | None]:
        """The width of the features and of the soft labels, as the first record has them."""
        for key in self:
            arrays = self.arrays(key)
            labels = arrays.get("soft_labels")
            return arrays["features"].shape[1], None if labels is None else labels.shape[-1]
        raise InputError(f"{self.img_dir} holds no images. Rebuild the database.")

    @property
    def is_annotated(self) -> bool:
        """Whether its regions are the boxes of a data set's annotations."""
        return next(iter(self), "").startswith(_ANNOTATED_KEYS)

    @property
    def _count_file(self) -> Path:
        return self.img_dir / self.rule.count_file

    def _count_from_record(self, key: str) -> int:
        place = self._requested(key, ("conf",))
        arrays = self._records.arrays(key, place, (*region_arrays(), "conf"))
        return self.rule.count(len(arrays["features"]), arrays.get("conf"))


def open_images(img_dir: str | os.PathLike[str], *rule: Any, **options: Any) -> DetectFeatLmdb:
    """As DetectFeatLmdb, but annotated boxes are all used, whatever the rule for detected ones."""
    try:
        return DetectFeatLmdb(img_dir, *rule, **options)
    except InputError:
        with suppress(InputError):
            if (img_db := DetectFeatLmdb(img_dir, **asdict(ANNOTATED_RULE))).is_annotated:
                return img_db
        raise


def open_any_layout(img_dir: Path) -> DetectFeatLmdb:
    """Open any one of a folder's layouts, for callers that need only the keys, which all share."""
    first = next(img_dir.glob("*/data.mdb"), None)
    return DetectFeatLmdb(img_dir, **asdict(rule_in_name(first.parent.name if first else "")))


class ImageLmdbGroup:
    """`group[path]` opens each image database once."""

    def __init__(
        self,
        conf_th: float = 0.2,
        max_bb: int = 100,
        min_bb: int = 10,
        num_bb: int = 36,
        compress: bool | None = None,
    ) -> None:
        self._options = (conf_th, max_bb, min_bb, num_bb, compress)
        self.path2imgdb: dict[Path, DetectFeatLmdb] = {}

    def __getitem__(self, path: str | os.PathLike[str]) -> DetectFeatLmdb:
        resolved = Path(path).resolve()
        if resolved not in self.path2imgdb:
            self.path2imgdb[resolved] = open_images(path, *self._options)
        return self.path2imgdb[resolved]
