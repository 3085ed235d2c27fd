"""The one loop that runs a model over data without gradients."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain, count, islice, tee
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from uniter.distributed.base import Engine
from uniter.runtime.device import Compute
from uniter.runtime.limits import ModelLimits
from uniter.runtime.loader import Request, checked, load_batches, worker_count
from uniter.terminal import ProgressBar
from uniter_data import Batch, RowDataset
from uniter_data.batching.plan import plan_in_order
from uniter_model import UniterForPretraining

_BATCHES_FOR_A_WORKER = 8  # fewer are loaded sooner than a worker starts


@dataclass(frozen=True)
class EvalJob:
    """A dataset, the model to run on it, and what to take from each batch, on the CPU."""

    dataset: RowDataset
    model: UniterForPretraining
    read: Callable[[UniterForPretraining, Batch], Any]
    budget: int | None = None  # in place of the loop's


@dataclass(frozen=True)
class Results:
    """What was read from the `count` examples that begin at `first`, on whichever rank."""

    first: int
    count: int
    batches: list[tuple[np.ndarray, Any]]  # each batch's examples, and what was read from it

    def each(self) -> list[Any]:
        """Put the items in input order, where each batch gave a list with one for each example."""
        ordered: list[Any] = [None] * self.count
        for indices, items in self.batches:
            for index, item in zip(indices.tolist(), items, strict=True):
                ordered[index - self.first] = item
        return ordered

    def arrays(self) -> dict[str, np.ndarray]:
        """Join the arrays in input order, where each batch gave a row for each example."""
        order = np.concatenate([indices for indices, _ in self.batches]).argsort()
        return {
            name: np.concatenate([arrays[name] for _, arrays in self.batches])[order]
            for name in self.batches[0][1]
        }


@dataclass(frozen=True)
class Loop:
    """Ranks share the batches, and every rank gets all results. Each example is run once."""

    engine: Engine
    compute: Compute
    budget: int  # tokens in a batch; a longer example gets one to itself
    workers: int = 0
    pin: bool = True

    @classmethod
    def of(
        cls, engine: Engine, compute: Compute, budget: int, n_workers: int, pin: bool = True
    ) -> Self:
        return cls(engine, compute, budget, worker_count(n_workers, engine, compute), pin)

    def whole(self, jobs: Sequence[EvalJob], seed: int = 0) -> list[Results]:
        (results,) = self.chunks(jobs, max(len(r.dataset) for r in jobs) or 1, seed)
        return results

    def chunks(
        self, jobs: Sequence[EvalJob], size: int, seed: int = 0, title: str | None = None
    ) -> Generator[list[Results], None, None]:
        """`size` consecutive examples of every job at a time, which bounds the memory.

        With a `title`, rank 0 shows progress.
        """
        total, own = max(len(job.dataset) for job in jobs), self._own
        plans, ahead = tee(self._plans(jobs, total, size, seed))
        first_plan = next(plans)
        is_long = total > size or len(own(first_plan[1])) >= _BATCHES_FOR_A_WORKER
        batches = load_batches(
            [job.dataset for job in jobs],
            (request for _, requests in ahead for _, request in own(requests)),
            ModelLimits.of(jobs[0].model),
            self.compute,
            self.workers if is_long else 0,
            self.pin,
        )
        with ExitStack() as stack:
            stack.enter_context(closing(batches))
            shows = title is not None and self.engine.is_main
            bar = stack.enter_context(ProgressBar(title or "", total)) if shows else None
            for first, requests in chain([first_plan], plans):
                gathered = self.engine.gather(self._read(jobs, own(requests), batches))
                read = {place: result for of_rank in gathered for place, result in of_rank.items()}
                yield [
                    Results(
                        first,
                        max(0, min(size, len(job.dataset) - first)),
                        [(r.indices, read[n]) for n, r in requests if r.dataset == number],
                    )
                    for number, job in enumerate(jobs)
                ]
                if bar:
                    bar.advance(min(size, total - first))

    def _plans(
        self, jobs: Sequence[EvalJob], total: int, size: int, seed: int
    ) -> Iterator[tuple[int, list[tuple[int, Request]]]]:
        """Each chunk's first example, and its batches with their numbers in the whole run."""
        sizes, numbers = [job.dataset.size_reader(seed) for job in jobs], count()
        for first in range(0, max(total, 1), size):
            requests = []
            for number, job in enumerate(jobs):
                chunk, budget = sizes[number](first, first + size), job.budget or self.budget
                for batch in plan_in_order(np.flatnonzero(chunk), chunk, budget):
                    indices = job.dataset.in_row_order(first + batch)
                    requests.append((next(numbers), Request(number, indices, seed)))
            yield first, requests

    def _own(self, requests: list[tuple[int, Request]]) -> list[tuple[int, Request]]:
        return [item for item in requests if item[0] % self.engine.world_size == self.engine.rank]

    def _read(
        self, jobs: Sequence[EvalJob], requests: list[tuple[int, Request]], batches: Iterator
    ) -> dict[int, Any]:
        read = {}
        models = {job.model for job in jobs}
        with self.engine.together(), _evaluating(models), torch.no_grad(), self.compute.autocast():
            for (number, request), batch in zip(requests, islice(batches, len(requests))):
                job = jobs[request.dataset]
                read[number] = job.read(job.model, checked(batch))
        return read


@contextmanager
def _evaluating(models: Iterable[nn.Module]) -> Iterator[None]:
    training = [model.eval() for model in models if model.training]
    try:
        yield
    finally:
        for model in training:
            model.train()
