"""One update: forward, backward, exchange and optimizer step."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from uniter.config.schema import TrainingConfig
from uniter.engines.base import Engine
from uniter.engines.exchange import GradientExchange, GradientStore
from uniter.hardware.device import Compute
from uniter.hardware.graphs import Graphs, graphs_for
from uniter.hardware.loader import checked
from uniter.tasks.base import Task, is_objective
from uniter.training.agreement import Agreement, Loaded
from uniter.training.optimizer import Optimizer
from uniter.training.static.passes import StaticPass, WholeStaticPass
from uniter.training.static.plans import StaticPlan
from uniter.training.sums import divisor
from uniter_data import Batch, InputError
from uniter_data.batching.static import token_count
from uniter_model import UniterForPretraining


@dataclass
class StepResult:
    """Its tensors are still on the device; reading them would stall it."""

    sums: list[dict[str, Tensor]]  # for each of this rank's batches
    counts: list[dict[str, int]]
    grad_norm: Tensor
    stop: bool  # some rank was asked to stop
    padding: Counter[str] = field(default_factory=Counter)  # under static_shapes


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

    def train_step(
        self,
        step: int,
        task: Task,
        loaded: Sequence[Batch | InputError],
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
        self._ahead = Agreement(self._engine, upcoming, stop)

        is_new = task.name not in self._exchanges
        padding: Counter[str] = Counter()
        with self.graphs.stream():
            if is_new:
                self._prepare(task)
            if exchange := self._exchanges[task.name]:
                exchange.attach()
            sums = []
            for number, (batch, seed) in enumerate(zip(map(checked, loaded), seeds), 1):
                is_last = number == len(loaded)
                found, fillers = self._forward_backward(task, batch, seed, agreed.totals, is_last)
                sums.append({name: value.detach() for name, value in found.items()})
                if self.plans:
                    padding.update(plain_batches=int(fillers is None), fillers=fillers or 0)
                    padding.update(tokens=token_count(batch))
            stop = self._ahead.wait().stop
            if is_new:
                self._check_declared(task)
            return StepResult(sums, agreed.counts, self.optimizer.step(step), stop, padding)

    def _prepare(self, task: Task) -> None:
        self._exchanges[task.name] = None
        if self._store is None:
            return
        parameters = task.parameters(self.model)
        exchange = GradientExchange(self._engine, parameters, self._compress, self._store)
        self._exchanges[task.name] = exchange
        if plan := self.plans.get(task.name):
            kind = StaticPass if plan.obstacle else WholeStaticPass
            parts = self._compute, self.graphs, exchange, self._backward
            self._passes[task.name] = kind(
                self.model, task, plan, *parts, overlaps=self._engine.world_size > 1
            )

    def _forward_backward(
        self, task: Task, batch: Batch, seed: int, totals: Mapping[str, int], is_last: bool
    ) -> tuple[dict[str, Tensor], int | None]:
        """The sums, and the number of filler tokens, which is None on the plain path."""
        exchange = self._exchanges[task.name] if is_last else None
        if task.name in self._passes and self.plans[task.name].shape.holds(batch):
            result = self._passes[task.name].run(batch, seed, totals, sends=is_last)
            if exchange:
                exchange.finish()
            return result
        self._compute.seed(seed)
        with self._compute.autocast():
            sums = task.loss(self.model, batch)
        with exchange.during_backward() if exchange else nullcontext():
            self._backward(sums, partial(divisor, totals))
        return sums, None

    def _backward(self, sums: dict[str, Tensor], divisor_of: Callable[[str], Tensor | int]) -> None:
        terms = [value / divisor_of(name) for name, value in sums.items() if is_objective(name)]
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
