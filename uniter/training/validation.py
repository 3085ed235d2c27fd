"""Validation, with the same masks and negatives every time, and the best result so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from uniter.config.schema import TrainingConfig
from uniter.engines.base import Engine
from uniter.execution.device import Compute
from uniter.execution.loop import Loop, Reading
from uniter.tasks.base import Sums
from uniter.training.data import TaskDataset
from uniter_data.randomness import derive_seed
from uniter_model import UniterForPretraining

# Not the run's seed: two runs' curves then compare as well.
_SEED = derive_seed("validation")


def validate(
    model: UniterForPretraining,
    pairs: Sequence[TaskDataset],
    config: TrainingConfig,
    engine: Engine,
    compute: Compute,
) -> list[Sums]:
    loop = Loop.of(engine, compute, config.val_batch_size, config.n_workers, config.pin_mem)
    readings = [
        Reading(p.dataset, model, p.task.read_for_validation, p.tokens_in(loop.budget))
        for p in pairs
    ]
    results = loop.whole(readings, _SEED) if pairs else []
    return [pair.task.sum_up_validation(found) for pair, found in zip(pairs, results)]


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
