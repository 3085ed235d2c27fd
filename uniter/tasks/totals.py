"""Adding up what a task reports for each batch, in training and in validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean

from uniter.runtime.loop import Results
from uniter.tasks.base import Task, divisor, is_objective
from uniter.tasks.downstream.base import DownstreamTask, labelled, read_outputs
from uniter.tasks.downstream.report_hooks import Outputs
from uniter_data import Batch
from uniter_model import UniterForPretraining


@dataclass
class MetricTotals:
    values: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # of a whole data set

    def add(self, other: "MetricTotals") -> None:
        for own, added in ((self.values, other.values), (self.counts, other.counts)):
            for name, value in added.items():
                own[name] = own.get(name, 0) + value

    def means(self) -> dict[str, float]:
        """Divide each sum by its count. In the result, `loss` is the whole objective."""
        means = {name: value / divisor(self.counts, name) for name, value in self.values.items()}
        return (
            means
            | {"loss": sum(mean for name, mean in means.items() if is_objective(name))}
            | self.metrics
        )


def read_for_validation(
    task: Task, model: UniterForPretraining, batch: Batch
) -> tuple[MetricTotals, Outputs]:
    """A batch's sums, and what a downstream task's metrics need of its outputs."""
    outputs, kept = {}, {}
    if isinstance(task, DownstreamTask):
        outputs = read_outputs(task, model, batch)
        kept = task.for_metrics(outputs) | {n: outputs[n] for n in outputs.keys() & {"labelled"}}
    if "loss" in outputs:
        losses = labelled(outputs)["loss"]
        return MetricTotals({"loss": float(losses.sum())}, {"loss": len(losses)}), kept
    values = {name: float(value) for name, value in task.loss(model, batch).items()}
    return MetricTotals(values, dict(task.counts(batch))), kept


def sum_up_validation(task: Task, results: Results) -> MetricTotals:
    total = MetricTotals(counts={"examples": sum(len(indices) for indices, _ in results.batches)})
    for _, (sums, _) in results.batches:
        total.add(sums)
    if isinstance(task, DownstreamTask):
        kept = replace(results, batches=[(indices, read[1]) for indices, read in results.batches])
        total.metrics = task.metrics(task.over_all(labelled(kept.arrays())))
    return total


def validation_score(task: Task, figures: Mapping[str, float]) -> float:
    """The higher, the better."""
    names = [task.best_metric] if task.best_metric in figures else task.traits.fallback_metrics
    return fmean(
        -figures[n] if n in task.lower_is_better else figures[n] for n in names or ["loss"]
    )
