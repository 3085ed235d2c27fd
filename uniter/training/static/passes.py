"""One task's forward and backward pass at its static shape."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uniter.distributed.exchange import GradientExchange
from uniter.runtime.device import Compute
from uniter.runtime.graphs import Graphs, Stages, Work
from uniter.tasks.base import Task, divisor, is_objective
from uniter.training.static.plans import StaticPlan, encoding_with, output_count
from uniter_data import Batch
from uniter_data.batching.static import StaticBatch, token_count
from uniter_model import UniterForPretraining

LossSums = dict[str, Tensor]
Backward = Callable[[LossSums, Callable[[str], Tensor | int]], None]  # with each name's divisor
_LAYER_GROUPS = 4


class StaticPass:
    """The encoder's stages. The head and loss run between them, from Python, on the real batch.

    Collectives cannot be captured. So with `overlaps`, the backward pass is cut into pieces, and
    each piece's gradients travel while the next one runs.
    """

    def __init__(
        self,
        model: UniterForPretraining,
        task: Task,
        plan: StaticPlan,
        compute: Compute,
        graphs: Graphs,
        exchange: GradientExchange,
        backward: Backward,
        overlaps: bool,
    ) -> None:
        self._model, self._task, self._shape, self._compute = model, task, plan.shape, compute
        self._exchange, self._backward = exchange, backward
        self._encode, self._inputs = model.uniter.encode, StaticBatch(plan.shape, compute.device)
        layers = model.uniter.encoder.layer
        cuts = {len(layers) * group // _LAYER_GROUPS for group in range(_LAYER_GROUPS)}
        self._cut_layers = sorted(cuts, reverse=True) if overlaps else []
        # A model change may have put weights anywhere, so only the layers' count as finished.
        self._unfinished = [
            set(map(id, model.shared_parameters())) - set(map(id, layers[cut:].parameters()))
            for cut in self._cut_layers
        ]
        self._cuts: list[tuple[Tensor, Tensor]] = []  # what was computed, and its detached twin
        self._hidden = torch.empty(0)
        self._reached: set[int] = set()  # the parameters that the stages give a gradient
        self._stages = Stages(graphs)
        self._divisors: dict[str, Tensor] = {}  # of a loss that runs in the stages

    def run(
        self, batch: Batch, seed: int, totals: Mapping[str, int], sends: bool
    ) -> tuple[LossSums, int | None]:
        """Returns the sums, and the number of filler tokens or None if the batch did not fit."""
        self._stages.prepare(self._parts())
        self._compute.seed(seed)
        fillers: list[int] = []

        def encode(given: Batch) -> Tensor:
            trains = torch.is_grad_enabled() and self._model.uniter.training
            if fillers or not trains or not self._shape.holds(given) or _is_learnt(given):
                return self._encode(given)
            fillers.append(self._shape.tokens - token_count(given))
            self._inputs.fill(given)
            self._stages.run(self._parts(), 0)
            return self._hidden[: output_count(given)].clone()

        with self._compute.autocast(), encoding_with(self._model, encode):
            sums = self._task.loss(self._model, batch)
        received: list[Tensor] = []
        hook = self._hidden.register_hook(received.append) if fillers else None
        self._backward(sums, partial(divisor, totals))
        if hook is not None:
            hook.remove()
        if received:
            self._run_backward_stages(1, sends)
        self._cuts = []
        return sums, next(iter(fillers), None)

    def _parts(self) -> list[Work]:
        return [self._forward_to_hidden, *[self._backward_piece] * (len(self._cut_layers) + 1)]

    def _forward_to_hidden(self) -> None:
        self._forward()
        self._hidden.grad = torch.zeros_like(self._hidden)  # lasting, for the stages to read

    def _forward(self) -> None:
        self._cuts = []
        layers = self._model.uniter.encoder.layer
        with ExitStack() as stack:
            for number in self._cut_layers:
                stack.enter_context(layers[number].register_forward_pre_hook(self._cut_input))
            # A cast that autocast had cached outside a graph would not be made again on replay.
            stack.enter_context(self._compute.autocast(cache=False))
            self._hidden = self._cut(self._encode(self._inputs.batch))

    def _cut_input(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._cut(inputs[0]), *inputs[1:]

    def _cut(self, computed: Tensor) -> Tensor:
        self._cuts.append((computed, computed.detach().requires_grad_()))
        return self._cuts[-1][1]

    def _backward_piece(self) -> None:
        computed, twin = self._cuts.pop()
        if computed.requires_grad:
            computed.backward(twin.grad)

    def _run_backward_stages(self, first: int, sends: bool) -> None:
        store = self._exchange.store
        earlier, store.arrived = store.arrived, self._reached  # a replay fires no hooks
        for number, unfinished in enumerate([*self._unfinished, set()], first):
            self._stages.run(self._parts(), number)
            if sends:
                self._exchange.send_all_but(unfinished)
        store.arrived = earlier | self._reached


class WholeStaticPass(StaticPass):
    """The head and loss are stages too, so one rank's whole pass is one graph."""

    def run(
        self, batch: Batch, seed: int, totals: Mapping[str, int], sends: bool
    ) -> tuple[LossSums, int | None]:
        """`batch` must be one that the shape holds."""
        self._totals = totals
        self._stages.prepare(self._parts())
        self._compute.seed(seed)
        self._inputs.fill(batch)
        for name, value in self._divisors.items():
            value.fill_(divisor(totals, name))
        self._run_backward_stages(0, sends)
        sums = dict(zip(self._names, self._sums.clone().unbind()))
        return sums, self._shape.tokens - token_count(batch)

    def _parts(self) -> list[Work]:
        return [self._through_first_piece, *[self._backward_piece] * len(self._cut_layers)]

    def _through_first_piece(self) -> None:
        self._forward()
        with (
            self._compute.autocast(cache=False),
            encoding_with(self._model, lambda _: self._hidden.clone()),
        ):
            sums = self._task.loss(self._model, self._inputs.batch)
        self._names = list(sums)
        self._sums = torch.stack([value.detach().float() for value in sums.values()])
        if not self._divisors:  # in the first round, as only the loss knows its names
            self._divisors = {
                name: self._sums.new_full((), divisor(self._totals, name))
                for name in filter(is_objective, sums)
            }
        self._backward(sums, self._divisors.__getitem__)
        self._hidden = self._hidden.new_empty(0)
        self._backward_piece()


def _is_learnt(batch: Batch) -> bool:
    """Copying such inputs would cut off their gradient."""
    return any(torch.is_tensor(value) and value.requires_grad for value in batch.values())
