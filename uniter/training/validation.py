"""Validation, with the same masks and negatives every time, and the best result so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine
from uniter.runtime.device import Compute
from uniter.runtime.loop import EvalJob, Loop
from uniter.tasks.totals import MetricTotals, read_for_validation, sum_up_validation
from uniter.training.data import TaskDataset
from uniter_data.randomness import derive_seed
from uniter_model import UniterForPretraining

# Not the run's seed: two runs' curves then compare as well.
_SEED = derive_seed("validation")


def validate(
    model: UniterForPretraining,
    task_datasets: Sequence[TaskDataset],
    config: TrainingConfig,
    engine: Engine,
    compute: Compute,
) -> list[MetricTotals]:
    loop, jobs = validation_jobs(model, task_datasets, config, engine, compute)
    results = loop.whole(jobs, _SEED) if task_datasets else []
    return [sum_up_validation(each.task, found) for each, found in zip(task_datasets, results)]


def validation_jobs(
    model: UniterForPretraining,
    task_datasets: Sequence[TaskDataset],
    config: TrainingConfig,
    engine: Engine,
    compute: Compute,
) -> tuple[Loop, list[EvalJob]]:
    loop = Loop.of(engine, compute, config.val_batch_size, config.n_workers, config.pin_mem)
    return loop, [
        EvalJob(p.dataset, model, partial(read_for_validation, p.task), p.tokens_in(loop.budget))
        for p in task_datasets
    ]


@dataclass
class BestSoFar:
    """Part of a run's state, so that a resumed run stops where an unbroken one does."""

    score: float | None = None  # higher is better
    step: int = 0
    validations_since: int = 0

    def record(self, step: int, score: float) -> bool:
        """Whether it is the best. Of equals, the first stays."""
        if self.score is None or score > self.score:
            self.score, self.step, self.validations_since = score, step, 0
        else:
            self.validations_since += 1
        return self.step == step
