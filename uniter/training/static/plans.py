"""Each task's static shape, and whether its loss can run at that shape too."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from toolz import groupby
from torch import Tensor

from uniter.runtime.device import Compute
from uniter.runtime.limits import ModelLimits
from uniter.runtime.loader import Request, checked, load_batches
from uniter.runtime.operators import OperatorLog
from uniter.tasks.base import Task, is_objective
from uniter.training.data import TaskDataset
from uniter_data import Batch
from uniter_data.batching.capacities import shape_for, survey
from uniter_data.batching.static import StaticBatch, StaticShape, token_count
from uniter_model import UniterForPretraining

_CPU = torch.device("cpu")
_TRIAL_EXAMPLES = 4


@dataclass(frozen=True)
class StaticPlan:
    shape: StaticShape
    unsupported_reason: (
        str | None
    )  # why the head and loss need the real batch; the encoder never does

    def __str__(self) -> str:
        shape = (
            f"{self.shape.tokens:,} tokens in up to {self.shape.slots['row_lens'].capacity:,} rows"
        )
        if self.unsupported_reason is None:
            return shape
        return f"{shape}, for the encoder alone, as the loss {self.unsupported_reason}"


def plan_tasks(
    model: UniterForPretraining, task_datasets: Sequence[TaskDataset], budget: int
) -> dict[str, StaticPlan]:
    """By task name. `model` is still on the CPU, where a filler's bad index harms nothing."""
    plans = {}
    for name, of_task in groupby(
        lambda task_dataset: task_dataset.task.name, task_datasets
    ).items():
        datasets = [each.dataset for each in of_task]
        surveys = [
            survey(each.dataset, budget, each.by_count, each.unseen_regions) for each in of_task
        ]
        requests = [Request(n, *sample) for n, s in enumerate(surveys) for sample in s.samples]
        requests.append(Request(0, requests[0].indices[:_TRIAL_EXAMPLES], requests[0].seed))
        loaded = load_batches(datasets, requests, ModelLimits.of(model), Compute(_CPU))
        *samples, trial = map(checked, loaded)
        shape = shape_for(surveys, samples)
        trial = next(filter(shape.holds, [trial, *samples]))
        plans[name] = StaticPlan(shape, _unsupported_reason(model, of_task[0].task, shape, trial))
    return plans


@contextmanager
def encoding_with(model: UniterForPretraining, encode: Callable[..., Tensor]) -> Iterator[None]:
    """While this lasts, a task that calls the encoder calls `encode`."""
    vars(model.uniter)["encode"] = encode
    try:
        yield
    finally:
        del vars(model.uniter)["encode"]


def output_count(batch: Batch) -> int:
    return len(batch["outputs"]) if "outputs" in batch else token_count(batch)


class _Unsupported(Exception):
    pass


def _unsupported_reason(
    model: UniterForPretraining, task: Task, shape: StaticShape, batch: Batch
) -> str | None:
    """Tries the loss on made-up encoder outputs. A user's loss may know nothing of fillers."""
    if task.traits.compares_batches:
        return "needs the update's other batches"
    buffers, was_training = [(b, b.clone()) for b in model.buffers()], model.training
    try:
        with torch.random.fork_rng(devices=[]):
            _try_loss(model, copy.copy(task), shape, batch)
    except _Unsupported as reason:
        return str(reason)
    except Exception as error:  # a fault of the loss's own comes up again in the first update
        return f"fails on fillers ({type(error).__name__})"
    finally:
        model.train(was_training)
        for buffer, saved in buffers:
            buffer.copy_(saved)
    return None


def _try_loss(model: UniterForPretraining, task: Task, shape: StaticShape, batch: Batch) -> None:
    static, real = StaticBatch(shape, _CPU), output_count(batch)
    static.fill(batch)
    size = output_count(static.batch), model.config.hidden_size
    hidden = torch.randn(size, generator=torch.Generator().manual_seed(0), requires_grad=True)

    model.eval()
    with torch.no_grad():
        plain = _sums(model, task, batch, hidden[:real])
        padded = _sums(model, task, static.batch, hidden)
    if not all(torch.allclose(padded[name], plain[name], 1e-4, 1e-5) for name in plain):
        raise _Unsupported("would count fillers")

    model.train()
    logs = OperatorLog(), OperatorLog()
    for log in logs:
        states = hidden.clone()
        with log:
            sums = _sums(model, task, static.batch, states)
    if logs[0].unsupported_reasons:
        raise _Unsupported(logs[0].unsupported_reasons[0])
    if logs[0].calls != logs[1].calls:
        raise _Unsupported("changes from call to call")
    objective = torch.stack([value for name, value in sums.items() if is_objective(name)]).sum()
    (gradient,) = torch.autograd.grad(objective, hidden, allow_unused=True)
    if gradient is None:
        raise _Unsupported("does not train the encoder")
    if gradient[real:].any():
        raise _Unsupported("would count fillers")


def _sums(
    model: UniterForPretraining, task: Task, batch: Batch, hidden: Tensor
) -> dict[str, Tensor]:
    originals = dict(batch)
    versions = {name: value._version for name, value in batch.items() if torch.is_tensor(value)}
    unused, was_training = [hidden], model.training

    def encode(given: Batch) -> Tensor:
        is_unchanged = all(given.get(name) is value for name, value in originals.items()) and all(
            given[name]._version == version for name, version in versions.items()
        )
        if not (is_unchanged and len(given) == len(originals)):
            raise _Unsupported("changes the batch")
        if not unused or model.uniter.training != was_training:
            raise _Unsupported("runs the encoder in its own way")
        return unused.pop()

    with encoding_with(model, encode):
        sums = task.loss(model, batch.copy())
    if unused:
        raise _Unsupported("runs the encoder in its own way")
    return sums
