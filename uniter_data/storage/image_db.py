"""The reader of image databases."""

import io
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uniter_data.errors import InputError, MissingRecordError
from uniter_data.storage.array_records import DECODE_ERRORS, Arrays, decode_msgpack, decode_npz
from uniter_data.storage.image_layout import RegionRule, find_lmdb, is_compressed, rule_in_name
from uniter_data.storage.json_files import read_json_map
from uniter_data.storage.lmdb_store import LmdbReader
from uniter_data.storage.staging import check_finished
from uniter_data.storage.versions import check_format_version

KEYS_RECORD = "__keys__"
ANNOTATED_RULE = RegionRule(conf_th=-1, num_bb=100)
_ANNOTATED_KEYS = ("visual_grounding_coco_gt_", "vcr_gt_")
_PROBED_RECORDS = 256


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
        self.store = LmdbReader(folder)
        meta_path = self.img_dir / "meta.json"
        self.meta = read_json_map(meta_path) if meta_path.exists() else {}
        check_format_version(self.meta, self.img_dir)

    def __getstate__(self) -> dict[str, Any]:
        # Counts found by reading every record are worth sending to a worker; a file's are not.
        state = dict(vars(self))
        if self._count_file.exists():
            state.pop("name2nbb", None)
        return state

    def __len__(self) -> int:
        return len(self.store) - (KEYS_RECORD in self.store)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.store if key != KEYS_RECORD)

    def __contains__(self, key: str) -> bool:
        return key != KEYS_RECORD and key in self.store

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

    def regions(self, key: str, count: int | None = None, soft_labels: bool = False) -> Regions:
        """The first `count` regions (default: those in use), without copying them."""
        count = self.count(key) if count is None else count
        arrays = self.arrays(key, ("features", "norm_bb", "soft_labels")[: 2 + soft_labels])
        if soft_labels and "soft_labels" not in arrays:
            raise InputError(
                f"{self.img_dir}: image {key!r} has no soft_labels. Drop the tasks mrc and mrckl, "
                "or use features from a detector."
            )
        if count < len(arrays["features"]):
            arrays = {name: array[:count] for name, array in arrays.items()}
        return Regions(
            arrays["features"], arrays["norm_bb"], arrays["soft_labels"] if soft_labels else None
        )

    def arrays(self, key: str, needed: Collection[str] | None = None) -> Arrays:
        """The record's arrays, uncut. Those outside `needed` may be left out."""
        record = self.store.get_lasting(key)
        if record is None:
            raise MissingRecordError(f"{self.img_dir} has no image {key!r}. Check the key.")
        try:
            arrays = (
                decode_npz(io.BytesIO(record), needed)
                if self.compress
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

    def count(self, key: str) -> int:
        """How many of the image's regions are in use."""
        return self.name2nbb.get(key) or self._count_from_record(key)

    @cached_property
    def name2nbb(self) -> dict[str, int]:
        """Image key → regions in use. A count file may list images that are not stored."""
        if self._count_file.exists():
            counts = read_json_map(self._count_file)
            if not all(isinstance(count, int) and count >= 0 for count in counts.values()):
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
        arrays = self.arrays(key, ("features", "norm_bb", "conf"))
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
    """For callers that need only the keys, which all of a folder's layouts share."""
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
