"""The examples of `prepare-task classify`."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from uniter_data.batching.packing import Row
from uniter_data.datasets.base import DetectFeatTxtTokDataset, RowDataset, TxtTokDataset
from uniter_data.datasets.downstream.items import CLS_ONLY
from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb

UNLABELLED, UNKNOWN_LABEL = -1, -2


def label_kind(txt_db: TxtTokLmdb) -> str:
    task = txt_db.meta.get("task")
    if not isinstance(task, dict) or task.get("name") != "classify":
        raise InputError(
            f"{txt_db.db_dir} is no database for classify. Make one with "
            "`uniter prepare-task classify`."
        )
    return task["kind"]


def read_labels(txt_db: TxtTokLmdb) -> list[Any]:
    """Each example's label, list of labels or number, and None where it has none."""
    return [txt_db[id_].get("label") for id_ in txt_db.caption_ids]


class Targets:
    """An example's labels as the extras of its row. This one has a class for each."""

    def __init__(self, labels: Sequence[Any], classes: Sequence[str], weights: np.ndarray) -> None:
        """weights: (classes,)."""
        number = {name: place for place, name in enumerate(classes)}
        self.is_labelled = np.array([label is not None for label in labels], bool)
        self.digest = hashlib.sha256(ascii(labels).encode()).digest()
        self._weights = weights.astype(np.float32)
        self._encoded = [
            label if label is None else self._encode(label, number) for label in labels
        ]

    def _encode(self, label: Any, number: dict[str, int]) -> Any:
        return number.get(label, UNKNOWN_LABEL)

    def _arrays(self, encoded: Any) -> dict[str, np.ndarray]:
        label = np.array([UNLABELLED if encoded is None else encoded])
        return {"labels": label, "label_weights": self._weights[label.clip(0)]}

    def extras(self, index: int) -> dict[str, np.ndarray]:
        return {**self._arrays(self._encoded[index]), "labelled": self.is_labelled[[index]]}


class SeveralTargets(Targets):
    def _encode(self, label: Any, number: dict[str, int]) -> Any:
        return [number.get(name, UNKNOWN_LABEL) for name in label]

    def _arrays(self, encoded: Any) -> dict[str, np.ndarray]:
        labels = np.zeros((1, len(self._weights)), np.float32)
        labels[0, [place for place in encoded or () if place >= 0]] = 1
        has_unknown = np.array([UNKNOWN_LABEL in (encoded or ())])
        return {"labels": labels, "label_weights": self._weights[None], "has_unknown": has_unknown}


class NumberTargets(Targets):
    def _encode(self, label: Any, number: dict[str, int]) -> Any:
        return label

    def _arrays(self, encoded: Any) -> dict[str, np.ndarray]:
        return {"labels": np.array([encoded or 0.0], np.float64)}


class _WithTargets(TxtTokDataset):
    targets: Targets

    def row(self, index: int, seed: int) -> Row:
        ids, extras = self.framed(self.tokens(index)), self.targets.extras(index)
        return Row(ids, self.regions(index), CLS_ONLY, extras=extras)

    @property
    def label_digest(self) -> bytes:  # type: ignore[override]
        return self.targets.digest

    def describe(self, index: int) -> str:
        return f"row {self.caption_id(index)!r} of {self.txt_db.db_dir}"


class LabelledTexts(_WithTargets):
    """Without images."""

    def __init__(self, txt_db: TxtTokLmdb, targets: Targets) -> None:
        self.targets = targets
        super().__init__(txt_db)


class LabelledDataset(_WithTargets, DetectFeatTxtTokDataset):
    def __init__(self, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb, targets: Targets) -> None:
        self.targets = targets
        super().__init__(txt_db, img_db)


class WithoutRegions(RowDataset):
    """Any dataset's rows, blind."""

    def __init__(self, dataset: RowDataset) -> None:
        self._dataset = dataset

    def sizes(self, seed: int) -> np.ndarray:
        return self._dataset.sizes(seed)

    def in_row_order(self, indices: np.ndarray) -> np.ndarray:
        return self._dataset.in_row_order(indices)

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        rows = self._dataset.rows(indices, seed)
        return [replace(row, regions=None, region_types=None) for row in rows]

    def describe(self, index: int) -> str:
        return self._dataset.describe(index)
