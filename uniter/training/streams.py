"""Which batches each update takes: a function of the seed and the position in the run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from uniter.runtime.loader import Request
from uniter.training.data import TaskDataset
from uniter_data.randomness import derive_seed, uniform

Positions = Mapping[str, Sequence[int]]  # each TaskDataset's name → (epoch, cursor)


@dataclass(frozen=True)
class Update:
    step: int
    task_dataset: TaskDataset
    requests: list[Request]  # this rank's
    dropout_seeds: list[int]
    all_requests: list[Request]  # which the ranks take in turn
    positions: Positions  # of every stream once this update is done

    @property
    def examples(self) -> int:
        return sum(len(request.indices) for request in self.all_requests)


class Stream:
    """A TaskDataset's endless batches, epoch after epoch."""

    def __init__(
        self,
        number: int,
        task_dataset: TaskDataset,
        budget: int,
        seed: int,
        epoch: int = 0,
        cursor: int = 0,
    ) -> None:
        self._number, self._task_dataset, self._budget = number, task_dataset, budget
        self._seed = derive_seed(seed, task_dataset.stream_name or task_dataset.name)
        self.epoch, self.cursor = epoch, cursor
        self._plan: list[np.ndarray] = []

    def take(self) -> tuple[Request, int]:
        """The next batch, and the seed of its dropout."""
        epoch_seed = derive_seed(self._seed, self.epoch)
        if not self._plan:
            self._plan = self._task_dataset.plan(self._budget, epoch_seed)
        request = Request(self._number, self._plan[self.cursor], epoch_seed)
        dropout_seed = derive_seed(epoch_seed, self.cursor)
        self.cursor += 1
        if self.cursor == len(self._plan):
            self.epoch, self.cursor, self._plan = self.epoch + 1, 0, []
        return request, dropout_seed


def plan_updates(
    task_datasets: Sequence[TaskDataset],
    *,
    budget: int,
    seed: int,
    accumulation: int = 1,
    rank: int = 0,
    world_size: int = 1,
    first_step: int = 1,
    positions: Positions | None = None,
    batches_per_update: int | None = None,
) -> Iterator[Update]:
    streams = [
        Stream(number, each, budget, seed, *(positions or {}).get(each.name, (0, 0)))
        for number, each in enumerate(task_datasets)
    ]
    thresholds = np.cumsum([each.weight for each in task_datasets])
    for step in count(first_step):
        draw = uniform(derive_seed(seed, "task"), step)[0] * thresholds[-1]
        drawn = int(np.searchsorted(thresholds[:-1], draw, side="right"))
        taken = [
            streams[drawn].take() for _ in range(batches_per_update or world_size * accumulation)
        ]
        own = taken[rank::world_size]
        yield Update(
            step,
            task_datasets[drawn],
            [request for request, _ in own],
            [dropout_seed for _, dropout_seed in own],
            [request for request, _ in taken],
            {
                each.name: (stream.epoch, stream.cursor)
                for each, stream in zip(task_datasets, streams)
            },
        )
