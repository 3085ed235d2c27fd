"""The examples of `prepare-task classify`, and their labels."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from uniter_data.batching.packing import Row
from uniter_data.datasets.base import CLS_ONLY, DetectFeatTxtTokDataset, RowDataset
from uniter_data.datasets.downstream.prompts import PromptableDataset
from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.joined_images import SelectedSets
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.text_db import TxtTokLmdb

ONE_LABEL, SEVERAL_LABELS, NUMBER = "one label", "several labels", "a number"
UNLABELLED, UNKNOWN_LABEL = -1, -2
MERGE, KEEP = "merge", "keep"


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
    """Turns each example's one label into the extras of its row. Subclasses take other kinds."""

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


class LabelledTexts(PromptableDataset):
    """Labelled rows without images. `images` is passed on for LabelledDataset."""

    _noun = "row"

    def __init__(self, txt_db: TxtTokLmdb, targets: Targets, *images: DetectFeatLmdb) -> None:
        super().__init__(txt_db, *images)
        self.targets, self.label_digest = targets, targets.digest

    def row(self, index: int, seed: int) -> Row:
        ids, extras = self.framed(self.tokens(index)), self.targets.extras(index)
        return Row(ids, self.regions(index), CLS_ONLY, extras=extras)


class LabelledDataset(LabelledTexts, DetectFeatTxtTokDataset):
    """Labelled rows, each with no image, one, or several side by side."""

    def _image_index(self) -> tuple[StringTable, np.ndarray]:
        return self.txt_db.image_sets

    def _select_images(self) -> Any:
        return SelectedSets(self.img_db, self.image_keys)


class WithoutRegions(RowDataset):
    """Any dataset's rows, with their regions removed."""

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


def _bare(label: str) -> str:
    folded = "".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"(?<=\d)\.0+$", "", folded)


class Spellings:
    """Finds labels that differ only in spelling, such as `Yes` and `yes`, or `1` and `1.0`."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._settled = {label: label for label in known}
        self._first = {_bare(label): label for label in reversed(self._settled)}

    def settle_all(self, label: Any, choice: str | None, where: object) -> Any:
        """Apply `settle` to a label or a list of labels. A number or None stays as it is."""
        if isinstance(label, list):
            return sorted({self.settle(name, choice, where) for name in label})
        return self.settle(label, choice, where) if isinstance(label, str) else label

    def settle(self, label: str, choice: str | None, where: object) -> str:
        """The label to use. `choice` is MERGE, KEEP, or None to refuse a second spelling."""
        if label not in self._settled:
            first = self._first.setdefault(_bare(label), label)
            if first != label and choice is None:
                raise InputError(
                    f"{where}: the labels {first!r} and {label!r} differ only in spelling. Run "
                    f"prepare-task with --similar_labels {MERGE} if they are one, or {KEEP} if not."
                )
            self._settled[label] = first if choice == MERGE else label
        return self._settled[label]
