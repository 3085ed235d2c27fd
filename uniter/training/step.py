"""One update: forward, backward, exchange and optimizer step."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from uniter.config.schema import TrainingConfig
from uniter.engines.base import Engine
from uniter.engines.exchange import GradientExchange
from uniter.hardware.device import Compute
from uniter.hardware.loader import checked
from uniter.tasks.base import Task, is_objective
from uniter.training.optimizer import Optimizer
from uniter.training.sums import divisor
from uniter_data import Batch, InputError
from uniter_model import UniterForPretraining

_MOST_COUNTS = 14


@dataclass
class StepResult:
    """Its tensors are still on the device; reading them would stall it."""

    sums: list[dict[str, Tensor]]  # for each of this rank's batches
    counts: list[dict[str, int]]
    grad_norm: Tensor
    stop: bool  # some rank was asked to stop


class _Agreement:
    """The ranks' target counts and flags, summed on the CPU while the forward pass runs."""

    def __init__(
        self, engine: Engine, counts: list[dict[str, int]], stop: bool, failed: bool
    ) -> None:
        self._names = sorted(counts[0]) if counts else []
        totals = [sum(batch[name] for batch in counts) for name in self._names]
        # A rank whose data failed knows no names, so the length is fixed.
        self._numbers = torch.tensor([stop, failed, *totals, *[0] * (_MOST_COUNTS - len(totals))])
        self._wait = engine.sum_async(self._numbers, "agreement")

    def result(self) -> tuple[dict[str, int], bool, bool]:
        self._wait()
        stop, failed, *totals = self._numbers.tolist()
        return dict(zip(self._names, totals)), stop > 0, failed > 0


class Stepper:
    def __init__(
        self, model: UniterForPretraining, config: TrainingConfig, engine: Engine, compute: Compute
    ) -> None:
        self.model, self.optimizer = model, Optimizer(model, config, compute)
        self._engine, self._compute, self._compress = engine, compute, config.fp16_allreduce
        self._exchanges: dict[str, GradientExchange] = {}

    def train_step(
        self,
        step: int,
        task: Task,
        loaded: Sequence[Batch | InputError],
        seeds: Sequence[int],
        stop: bool = False,
    ) -> StepResult:
        """The gradient is that of one mean over the targets of all ranks' batches."""
        batches = [batch for batch in loaded if not isinstance(batch, InputError)]
        failed = len(batches) < len(loaded)
        counts = [task.counts(batch) for batch in batches]
        agreement = _Agreement(self._engine, counts, stop, failed)
        first = {} if failed else self._forward(task, batches[0], seeds[0])
        totals, stop, failed = agreement.result()
        if failed:
            with self._engine.together():
                for batch in loaded:
                    checked(batch)

        is_new = task.name not in self._exchanges
        if is_new:
            parameters = task.parameters(self.model)
            self._exchanges[task.name] = GradientExchange(self._engine, parameters, self._compress)
        results = []
        for number, (batch, seed) in enumerate(zip(batches, seeds)):
            sums = self._forward(task, batch, seed) if number else first
            is_last = number == len(batches) - 1
            with self._exchanges[task.name].during_backward() if is_last else nullcontext():
                self._backward(sums, totals)
            results.append({name: value.detach() for name, value in sums.items()})
        if is_new:
            self._check_declared(task)
        return StepResult(results, counts, self.optimizer.step(step), stop)

    def _forward(self, task: Task, batch: Batch, seed: int) -> dict[str, Tensor]:
        self._compute.seed(seed)
        with self._compute.autocast():
            return task.loss(self.model, batch)

    def _backward(self, sums: dict[str, Tensor], totals: dict[str, int]) -> None:
        terms = [
            value / divisor(totals, name) for name, value in sums.items() if is_objective(name)
        ]
        self.optimizer.scaler.scale(sum(terms[1:], terms[0])).backward()

    def _check_declared(self, task: Task) -> None:
        """An undeclared parameter would not be exchanged, and the ranks would drift apart."""
        declared = set(task.parameters(self.model))
        with self._engine.together():
            for name, parameter in self.model.named_parameters():
                if parameter.grad is not None and parameter not in declared:
                    raise InputError(
                        f"The task {task.name} trains {name} without declaring it. Add its module "
                        "to the task's `heads`, or set `uses_regions` or `masks_regions`."
                    )
