"""One update: forward, backward, exchange and optimizer step."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine, RankLostError
from uniter.distributed.exchange import GradientExchange, GradientStore
from uniter.errors import EXPECTED_ERRORS, error_message, memory_failures
from uniter.runtime.device import Compute
from uniter.runtime.graphs import Graphs, graphs_for
from uniter.runtime.loader import LoadedBatch, checked
from uniter.tasks.base import OTHER_BATCHES, Task, divisor, is_objective, trained_parameters
from uniter.training.agreement import Agreement, Loaded
from uniter.training.optimizer import GradientNorms, Optimizer
from uniter.training.profiling import stage
from uniter.training.static.passes import StaticPass, WholeStaticPass
from uniter.training.static.plans import StaticPlan
from uniter_data import Batch, InputError
from uniter_data.batching.static import token_count
from uniter_model import UniterForPretraining


@dataclass
class StepResult:
    """What one update measured. The tensors stay on the device, as reading them would stall it."""

    sums: list[dict[str, Tensor]]  # for each of this rank's batches
    counts: list[dict[str, int]]
    norms: GradientNorms
    stop: bool  # some rank was asked to stop
    padding: Counter[str] = field(default_factory=Counter)  # under static_shapes
    failure: str | None = None  # why this rank has stopped computing


class Stepper:
    def __init__(
        self,
        model: UniterForPretraining,
        config: TrainingConfig,
        engine: Engine,
        compute: Compute,
        plans: Mapping[str, StaticPlan] | None = None,
    ) -> None:
        self.model, self.plans = model, plans or {}
        self._engine, self._compute, self._compress = engine, compute, config.fp16_allreduce
        # A recomputed layer winds the random generator back, which a graph cannot repeat.
        captures = self.plans and not config.activation_checkpointing
        self.graphs = graphs_for(compute.device) if captures else Graphs()
        self.optimizer = Optimizer(model, config, compute, self.graphs)
        # Without graphs or ranks to read them in place, lasting gradients would only cost memory.
        is_lasting = self.plans or engine.world_size > 1
        self._store = GradientStore(model.parameters()) if is_lasting else None
        self._exchanges: dict[str, GradientExchange | None] = {}
        self._passes: dict[str, StaticPass] = {}
        self._ahead = Agreement(Engine(), None)
        self._failure: str | None = None
        self._no_norms = GradientNorms([], torch.zeros(1, device=compute.device))

    def train_step(
        self,
        step: int,
        task: Task,
        loaded: Sequence[LoadedBatch],
        seeds: Sequence[int],
        stop: bool = False,
        upcoming: Loaded | None = None,
    ) -> StepResult:
        """The gradient is that of one mean over the targets of all ranks' batches.

        Ranks count the `upcoming` update's targets during this one, so that it need not wait.
        """
        agreed = self._ahead
        if agreed.batches is not loaded:
            agreed = Agreement(self._engine, Loaded(task, loaded)).wait()
        if agreed.failed:
            with self._engine.together():
                for batch in loaded:
                    checked(batch)
        self._ahead = Agreement(self._engine, upcoming, stop or self._failure is not None)

        is_new = task.name not in self._exchanges
        result = StepResult([], agreed.counts, self._no_norms, stop)
        with self.graphs.stream(), self._compute.products():
            if is_new:
                self._exchanges[task.name] = self._new_exchange(task)
            if exchange := self._exchanges[task.name]:
                exchange.attach()
            batches = list(map(checked, loaded))
            if task.traits.compares_batches and len(batches) * self._engine.world_size > 1:
                batches = self._with_other_batches(task, batches, seeds)
            self._attempt(lambda: self._accumulate(task, batches, seeds, agreed.totals, result))
            with stage("exchange"):
                if exchange:
                    exchange.finish()
                result.stop = self._ahead.wait().stop
            if is_new:
                self._check_declared(task)
            with stage("optimizer"):
                self._attempt(lambda: setattr(result, "norms", self.optimizer.step(step)))
        result.failure = self._failure
        return result

    def _attempt(self, work: Callable[[], None]) -> None:
        """A rank that fails keeps answering the others, until all read the failure back."""
        try:
            with memory_failures():
                if self._failure is None:
                    work()
        except EXPECTED_ERRORS as error:
            if self._engine.world_size == 1 or isinstance(error, RankLostError):
                raise
            self._failure = f"Rank {self._engine.rank}: {error_message(error)}"

    def _new_exchange(self, task: Task) -> GradientExchange | None:
        if self._store is None:
            return None
        parameters = trained_parameters(task, self.model)
        return GradientExchange(self._engine, parameters, self._compress, self._store)

    def _with_other_batches(
        self, task: Task, batches: Sequence[Batch], seeds: Sequence[int]
    ) -> list[Batch]:
        """Give each batch the `shared_values` of all others, on any rank.

        That takes one more forward pass, and makes ranks and accumulation interchangeable.
        """
        own: list[list[Tensor]] = []

        def forward() -> None:
            for batch, seed in zip(batches, seeds):
                self._compute.seed(seed)
                with torch.no_grad(), self._compute.autocast(cache=False):
                    own.append([value.cpu() for value in task.shared_values(self.model, batch)])

        self._attempt(forward)
        everyone = {
            (number, rank): [value.to(self._compute.device) for value in values]
            for rank, of_rank in enumerate(self._engine.gather(own))
            for number, values in enumerate(of_rank)
        }
        given = []
        for number, batch in enumerate(batches):
            others = (everyone[at] for at in sorted(everyone) if at != (number, self._engine.rank))
            given.append(batch | {OTHER_BATCHES: list(map(torch.cat, zip(*others))) or None})
        return given

    def _accumulate(
        self,
        task: Task,
        batches: Sequence[Batch],
        seeds: Sequence[int],
        totals: Mapping[str, int],
        result: StepResult,
    ) -> None:
        for number, (batch, seed) in enumerate(zip(batches, seeds), 1):
            sums, fillers = self._forward_backward(
                task, batch, seed, totals, number == len(batches)
            )
            result.sums.append({name: value.detach() for name, value in sums.items()})
            if self.plans:
                result.padding.update(plain_batches=int(fillers is None), fillers=fillers or 0)
                result.padding.update(tokens=token_count(batch))

    def _forward_backward(
        self, task: Task, batch: Batch, seed: int, totals: Mapping[str, int], is_last: bool
    ) -> tuple[dict[str, Tensor], int | None]:
        """The sums, and the number of filler tokens, which is None on the plain path."""
        exchange, plan = self._exchanges[task.name], self.plans.get(task.name)
        inputs = Batch({name: value for name, value in batch.items() if name != OTHER_BATCHES})
        if exchange and plan and plan.shape.holds(inputs):
            if task.name not in self._passes:
                kind = StaticPass if plan.unsupported_reason else WholeStaticPass
                backward = partial(_backward, self.optimizer.scaler)
                parts = self._compute, self.graphs, exchange, backward
                overlaps = self._engine.world_size > 1
                self._passes[task.name] = kind(self.model, task, plan, *parts, overlaps)
            with stage("forward and backward"):  # which are one graph
                return self._passes[task.name].run(batch, seed, totals, sends=is_last)
        self._compute.seed(seed)
        with stage("forward"), self._compute.autocast():
            sums = task.loss(self.model, batch)
        with exchange.sending() if exchange and is_last else nullcontext():
            _backward(self.optimizer.scaler, sums, partial(divisor, totals))
        return sums, None

    def _check_declared(self, task: Task) -> None:
        """An undeclared parameter would not be exchanged, and the ranks would drift apart."""
        declared = set(trained_parameters(task, self.model))
        with self._engine.together():
            for name, parameter in self.model.named_parameters():
                if parameter.grad is not None and parameter not in declared:
                    raise InputError(
                        f"The task {task.name} trains {name} without declaring it. Add its module "
                        "to the task's `heads`, or set `uses_regions` or `masks_regions`."
                    )


def _backward(
    scaler: torch.amp.GradScaler, sums: dict[str, Tensor], divisor_of: Callable[[str], Tensor | int]
) -> None:
    terms = [value / divisor_of(name) for name, value in sums.items() if is_objective(name)]
    with stage("backward"):
        scaler.scale(sum(terms[1:], terms[0])).backward()
