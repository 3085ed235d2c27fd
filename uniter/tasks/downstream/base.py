"""A task that is fine-tuned: beside its loss, it has predictions and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from uniter.execution.loop import Results
from uniter.tasks.base import Sums, Task
from uniter_data import Batch, Regions, Row
from uniter_model import UniterForPretraining

Outputs = dict[str, np.ndarray]  # each with a row for each example
_CLS_ONLY = np.array([0])


class DownstreamTask(Task):
    """Write `outputs`, and `metrics` unless they are the means of some outputs."""

    cuts_long_text = True
    runs_without_regions: ClassVar[bool] = True  # False where the outputs are the regions'
    baseline_name: str = "majority"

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

    def row(self, input_ids: np.ndarray, regions: Regions | None) -> Row:
        """For a text and an image that come from Python. input_ids: (L,), with CLS and SEP."""
        return Row(input_ids, regions, _CLS_ONLY)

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
        return _WithMetrics(total.values, total.counts, self.metrics(labelled(outputs.arrays())))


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
