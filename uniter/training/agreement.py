"""What ranks must agree on for an update, summed on the CPU so that no device is waited for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from uniter.distributed.base import Engine
from uniter.runtime.loader import LoadedBatch
from uniter.tasks.base import Task

_MOST_COUNTS = 14


class Loaded(NamedTuple):
    """This rank's batches of one update."""

    task: Task
    batches: Sequence[LoadedBatch]


class Agreement:
    """Starts summing an update's target counts, and the stop flag. `wait` sets the results."""

    def __init__(self, engine: Engine, loaded: Loaded | None, stop: bool = False) -> None:
        self.batches = None if loaded is None else loaded.batches
        good = [batch for batch in self.batches or () if not isinstance(batch, Exception)]
        self.counts = [loaded.task.counts(batch) for batch in good] if loaded else []
        self.stop, self.failed = stop, len(good) < len(self.batches or ())
        names = sorted(self.counts[0]) if self.counts else []
        self.totals = {name: sum(batch[name] for batch in self.counts) for name in names}
        self._pending = None
        if engine.world_size > 1:
            # A rank whose data failed knows no names, so the length is fixed.
            numbers = [stop, self.failed, *self.totals.values(), *[0] * (_MOST_COUNTS - len(names))]
            summed = torch.tensor(numbers, dtype=torch.float64)
            self._pending = summed, engine.sum_async(summed, "agreement")

    def wait(self) -> "Agreement":
        if self._pending is not None:
            summed, wait = self._pending
            wait()
            stop, failed, *totals = summed.tolist()
            self.stop, self.failed = stop > 0, failed > 0
            self.totals = dict(zip(self.totals, totals))
        return self
