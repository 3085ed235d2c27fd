"""A task that is fine-tuned: beside its loss, it has predictions and metrics."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from uniter.execution.loop import Results
from uniter.tasks.base import Sums, Task
from uniter_data import (
    Batch,
    DetectFeatLmdb,
    DetectFeatTxtTokDataset,
    InputError,
    Regions,
    Row,
    RowDataset,
    TxtTokDataset,
)
from uniter_data.datasets.downstream.items import CLS_ONLY
from uniter_data.datasets.downstream.labelled import WithoutRegions
from uniter_data.prepare.labelled_tables import NO_IMAGE
from uniter_model import UniterForPretraining
from uniter_model.weights import State

Outputs = dict[str, np.ndarray]  # each with a row for each example
Stage = Callable[[str], Path]  # where to write the output file of that name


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


def as_cell(value: Any) -> Any:
    """No text may pass for a spreadsheet's formula."""
    is_formula = isinstance(value, str) and re.match(r"(?!-[\d.]+\Z)\s*[-+=@]", value)
    return f"'{value}" if is_formula else value


class DownstreamTask(Task):
    """Write `outputs`, and `metrics` unless they are the means of some outputs."""

    cuts_long_text = True
    runs_without_regions: ClassVar[bool] = True  # False where the outputs are the regions'
    baseline_name: str = "majority"
    meanings: ClassVar[Mapping[str, str]] = {}  # of conditions, where the usual words do not fit
    example_noun: ClassVar[str] = "rows"
    submission: ClassVar[str] = ""  # the file of `write_submission`, in place of predictions.jsonl
    predicting_options: ClassVar[tuple[str, ...]] = ()  # settings that `predict` may be given
    python_call: ClassVar[str] = "predict"  # the method of a loaded model that runs it
    zero_shot_from: ClassVar[str | None] = None  # the pretraining head that `start_head` copies

    def use_options(self, options: Mapping[str, Any]) -> None:
        self.head_settings = {**self.head_settings, **options}

    def start_head(self, model: UniterForPretraining) -> None:
        raise NotImplementedError

    def for_uniter(self, weights: State) -> dict[str, Any]:
        """On `export`: adjust the weights in place, and give any further JSON files by name."""
        return {}

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        """Tensors with a row for each example. The batch may have no targets.

        These names are understood: `loss`; `labelled`, false where an example counts in no
        metric; and `mistake`, the higher the worse, and 0 for a right answer.
        """
        raise NotImplementedError

    def prediction(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """One example's line of predictions.jsonl, from its row of each output."""
        return {name: value.tolist() for name, value in output.items()}

    def for_metrics(self, outputs: Outputs) -> Outputs:
        """What `metrics` needs. This is kept for the whole data set, so leave out wide rows."""
        return outputs

    def over_all(self, outputs: Outputs) -> Outputs:
        """From what was kept of all examples to each one's own figures, such as its rank."""
        return outputs

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        """Of labelled examples. One that is undefined for them is left out."""
        return {n: float(v.mean()) for n, v in outputs.items() if n == self.best_metric}

    def baseline(self, outputs: Outputs) -> Outputs | None:
        """`outputs` as they would be if every example got the same, safest answer."""
        return None

    def confusion(self, outputs: Outputs) -> tuple[list[str], np.ndarray] | None:
        """The classes, and the counts (true, predicted)."""
        return None

    def explanation(self, output: Mapping[str, Any]) -> str:
        """One example's answer beside the truth, for the report."""
        return ", ".join(f"{name}: {value}" for name, value in self.prediction(output).items())

    def exhibit(self, dataset: Any, index: int, output: Mapping[str, Any]) -> Exhibit | None:
        if not isinstance(dataset, TxtTokDataset):
            return None
        photos = []
        if isinstance(dataset, DetectFeatTxtTokDataset):
            photos = [Photo(dataset.img_db, dataset.image_keys[dataset.image_of.item(index)])]
        return Exhibit.of(dataset, index, self.explanation(output), photos)

    def conditions(self, dataset: Any) -> dict[str, RowDataset]:
        """The model's own comes first. The others are run only where there are labels."""
        if not self.needs_regions(self.head_settings):
            return {"blind": dataset}
        conditions = {"image": dataset}
        if self.runs_without_regions:
            conditions["blind"] = WithoutRegions(dataset)
            if isinstance(dataset, DetectFeatTxtTokDataset) and len(dataset.image_keys) > 1:
                conditions["shuffled"] = dataset.with_other_images(0)
        return conditions

    def resampled_units(self, dataset: Any) -> np.ndarray:
        """(examples,): each one's image. Without images, each example stands for itself."""
        if isinstance(dataset, TxtTokDataset):
            with suppress(InputError):
                keys, image_of = dataset.txt_db.image_index
                if len(keys) > 1 or keys[0] != NO_IMAGE:
                    return image_of
        return np.arange(len(dataset))

    def write_submission(self, stage: Stage, dataset: Any, outputs: Outputs) -> None:
        """From all examples' outputs, in input order."""
        raise NotImplementedError

    def row(self, input_ids: np.ndarray, regions: Regions | None) -> Row:
        """For a text and an image that come from Python. input_ids: (L,), with CLS and SEP."""
        return Row(input_ids, regions, CLS_ONLY)

    def read_outputs(self, model: UniterForPretraining, batch: Batch) -> Outputs:
        return {
            name: (value.float() if value.is_floating_point() and value.itemsize < 4 else value)
            .cpu()
            .numpy()
            for name, value in self.outputs(model, batch).items()
        }

    def read_for_validation(self, model: UniterForPretraining, batch: Batch) -> Any:
        outputs = self.read_outputs(model, batch)
        if "loss" in outputs:
            losses = labelled(outputs)["loss"]
            sums = Sums({"loss": float(losses.sum())}, {"loss": len(losses)})
        else:
            sums = super().read_for_validation(model, batch)
        return sums, self.for_metrics(outputs) | _only(outputs, "labelled")

    def sum_up_validation(self, results: Results) -> Sums:
        sums, outputs = (
            replace(results, batches=[(indices, read[n]) for indices, read in results.batches])
            for n in (0, 1)
        )
        total = super().sum_up_validation(sums)
        metrics = self.metrics(self.over_all(labelled(outputs.arrays())))
        return _WithMetrics(total.values, total.counts, metrics)


@dataclass
class _WithMetrics(Sums):
    metrics: dict[str, float] = field(default_factory=dict)

    def means(self) -> dict[str, float]:
        return super().means() | self.metrics


def labelled(outputs: Outputs) -> Outputs:
    if "labelled" not in outputs:
        return outputs
    return {name: values[outputs["labelled"]] for name, values in outputs.items()}


def _only(outputs: Outputs, name: str) -> Outputs:
    return {name: outputs[name]} if name in outputs else {}
