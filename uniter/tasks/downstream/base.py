"""A task that is fine-tuned: beside its loss, it has predictions and metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter.tasks.base import Task
from uniter.tasks.downstream.report_hooks import Outputs, ReportHooks
from uniter.tasks.downstream.submission_hooks import SubmissionHooks
from uniter.tasks.traits import Traits
from uniter_data import Batch
from uniter_model import UniterForPretraining


class DownstreamTask(Task, SubmissionHooks, ReportHooks):
    """Write `outputs`, and `metrics` unless they are the means of some outputs."""

    traits = Traits(cuts_long_text=True)

    def use_options(self, options: Mapping[str, Any]) -> None:
        """Take the settings that `predict` was given."""
        self.head_settings = {**self.head_settings, **options}

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        """Tensors with a row for each example. The batch may have no targets.

        These names are understood: `loss`; `labelled`, false where an example counts in no
        metric; and `mistake`, the higher the worse, and 0 for a right answer.
        """
        raise NotImplementedError

    def for_metrics(self, outputs: Outputs) -> Outputs:
        """What `metrics` needs. This is kept for the whole data set, so leave out wide rows."""
        return outputs

    def over_all(self, outputs: Outputs) -> Outputs:
        """From what was kept of all examples to each one's own figures, such as its rank."""
        return outputs

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        """Compute the metrics of the labelled examples. Leave out any that is undefined."""
        return {n: float(v.mean()) for n, v in outputs.items() if n == self.best_metric}

    def resampled_metrics(
        self, outputs: Outputs, resamples: Sequence[np.ndarray]
    ) -> list[dict[str, float]]:
        """`metrics` of each resample's rows. Override it where many are faster done at once."""
        return [self.metrics({n: v[rows] for n, v in outputs.items()}) for rows in resamples]


def read_outputs(task: DownstreamTask, model: UniterForPretraining, batch: Batch) -> Outputs:
    """A batch's outputs as arrays. Logits are only ever stored, so they may stay in float16."""
    arrays = {}
    for name, value in task.outputs(model, batch).items():
        is_narrow = value.dtype == torch.bfloat16 or (
            value.dtype == torch.half and name != "logits"
        )
        arrays[name] = (value.float() if is_narrow else value).cpu().numpy()
    return arrays


def labelled(outputs: Outputs) -> Outputs:
    if "labelled" not in outputs:
        return outputs
    return {name: values[outputs["labelled"]] for name, values in outputs.items()}
