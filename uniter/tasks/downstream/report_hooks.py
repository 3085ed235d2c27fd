"""The hooks with which a task fills the report of `predict`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from uniter_data import (
    DetectFeatLmdb,
    DetectFeatTxtTokDataset,
    RowDataset,
    TxtTokDataset,
)
from uniter_data.datasets.downstream.labelled import WithoutRegions
from uniter_data.storage.text_db import keys_in

Outputs = dict[str, np.ndarray]  # each with a row for each example


@dataclass(frozen=True)
class Wording:
    baseline_name: str = "majority"
    example_noun: str = "rows"
    meanings: Mapping[str, str] = field(default_factory=dict)  # of conditions, if not the usual


class LabelCounts(NamedTuple):
    """How many rows have each label. The arrays are (labels,)."""

    labels: Sequence[str]
    right: np.ndarray  # both predicted and true
    predicted: np.ndarray
    true: np.ndarray


@dataclass
class Photo:
    img_db: DetectFeatLmdb
    key: str
    file_name: str | None = None  # where the key does not tell it
    boxes: Sequence[tuple[str, np.ndarray]] = ()  # each a title, and x, y, w, h as fractions


@dataclass
class Exhibit:
    """A mistake, as the report shows it."""

    id: str
    text: str
    explanation: str
    photos: Sequence[Photo]

    @classmethod
    def of(
        cls, dataset: TxtTokDataset, index: int, explanation: str, photos: Sequence[Photo]
    ) -> Self:
        return cls(dataset.caption_id(index), text_of(dataset, index), explanation, photos)


def text_of(dataset: TxtTokDataset, index: int) -> str:
    return dataset.txt_db.text(dataset.caption_id(index))


class ReportHooks:
    """A part of DownstreamTask. Every hook has a default."""

    wording = Wording()
    head_settings: Mapping[str, Any]
    needs_regions: Callable[..., bool]
    prediction: Callable[..., dict[str, Any]]

    def baseline(self, outputs: Outputs) -> Outputs | None:
        """`outputs` as they would be if every example got the same, safest answer."""
        return None

    def confusion(self, outputs: Outputs) -> tuple[list[str], np.ndarray] | None:
        """The classes, and the counts (true, predicted)."""
        return None

    def label_counts(self, outputs: Outputs) -> LabelCounts | None:
        """For each label's precision and recall. By default, they come from `confusion`."""
        if (confusion := self.confusion(outputs)) is None:
            return None
        classes, counts = confusion
        return LabelCounts(classes, counts.diagonal(), counts.sum(0), counts.sum(1))

    def explanation(self, output: Mapping[str, Any]) -> str:
        """One example's answer beside the truth, for the report."""
        return ", ".join(f"{name}: {value}" for name, value in self.prediction(output).items())

    def exhibit(self, dataset: Any, index: int, output: Mapping[str, Any]) -> Exhibit | None:
        if not isinstance(dataset, TxtTokDataset):
            return None
        photos = []
        if isinstance(dataset, DetectFeatTxtTokDataset):
            keys = keys_in(dataset.image_keys[dataset.image_of.item(index)])
            photos = [Photo(dataset.img_db, key) for key in keys]
        return Exhibit.of(dataset, index, self.explanation(output), photos)

    def conditions(self, dataset: Any) -> dict[str, RowDataset]:
        """The model's own comes first. The others are run only where there are labels."""
        if not self.needs_regions(self.head_settings):
            return {"blind": dataset}
        conditions = {"image": dataset, "blind": WithoutRegions(dataset)}
        if isinstance(dataset, DetectFeatTxtTokDataset) and len(dataset.image_keys) > 1:
            conditions["shuffled"] = dataset.with_other_images(0)
        return conditions
