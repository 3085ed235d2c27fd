"""Gradients in lasting buffers, summed over ranks while the backward pass is still running."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from uniter.distributed.base import Engine

BUCKET_BYTES = 25 << 20
_ALIGNMENT = 16  # elements; fused optimizers vectorise only over aligned tensors


class GradientStore:
    """One buffer that the tasks take turns in, and a watch on which gradients arrive."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self.flat = trained[0].new_zeros(sum(map(_room, trained)))
        self.arrived: set[int] = set()  # the parameters' ids
        self.on_arrival: Callable[[], None] | None = None
        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(self._note)

    def _note(self, parameter: Tensor) -> None:
        self.arrived.add(id(parameter))
        if self.on_arrival is not None:
            self.on_arrival()


class GradientExchange:
    """Exchanges one task's parameters, in buckets that every rank sends in the same order."""

    def __init__(
        self,
        engine: Engine,
        parameters: Sequence[nn.Parameter],
        compress: bool,
        store: GradientStore,
    ) -> None:
        self._engine, self._compress = engine, compress
        self.store = store
        self._slots: list[list[tuple[nn.Parameter, Tensor]]] = []
        starts: list[int] = []
        end = 0
        # Reversed, they are in about the order that gradients arrive in.
        for parameter in (p for p in reversed(parameters) if p.requires_grad):
            size = parameter.numel()
            if not starts or (end - starts[-1] + size) * parameter.itemsize > BUCKET_BYTES:
                starts.append(end)
                self._slots.append([])
            self._slots[-1].append((parameter, self.store.flat[end:][:size].view_as(parameter)))
            end += _room(parameter)
        self._flat = self.store.flat[:end]
        self._buckets = self._flat.tensor_split(starts[1:])
        self._ids = [{id(parameter) for parameter, _ in slots} for slots in self._slots]
        self._sent: list[tuple[Tensor, Callable[[], Any]]] = []

    def attach(self) -> None:
        """Begin an update: gradients are zero, and add up where the exchange reads them."""
        self._flat.zero_()
        self.store.arrived.clear()
        for slots in self._slots:
            for parameter, slot in slots:
                parameter.grad = slot

    @contextmanager
    def sending(self) -> Iterator[None]:
        """While this lasts, each bucket leaves as soon as its gradients have arrived."""
        if self._engine.world_size > 1:
            self.store.arrived.clear()
            self.store.on_arrival = lambda: self._send_while(self.store.arrived.issuperset)
        try:
            yield
        finally:
            self.store.on_arrival = None

    def send_all_but(self, unfinished: set[int]) -> None:
        """For a replayed backward pass, which fires no hooks. `unfinished` are parameters' ids."""
        self._send_while(unfinished.isdisjoint)

    def finish(self) -> None:
        """Send what is left, and wait for the sums."""
        if self._engine.world_size == 1:  # what got no gradient is left alone by the optimizer
            for slots in self._slots:
                for parameter, slot in slots:
                    if parameter.grad is slot and id(parameter) not in self.store.arrived:
                        parameter.grad = None
        self._send_while(lambda ids: True)
        for bucket, (sent, wait) in zip(self._buckets, self._sent):
            wait()
            if sent is not bucket:
                bucket.copy_(sent)
        self._sent = []

    def _send_while(self, is_ready: Callable[[set[int]], bool]) -> None:
        for number in range(len(self._sent), len(self._buckets)):
            if self._engine.world_size == 1 or not is_ready(self._ids[number]):
                return
            sent = self._buckets[number].half() if self._compress else self._buckets[number]
            self._sent.append((sent, self._engine.sum_async(sent, f"gradients.{number}")))


def _room(parameter: Tensor) -> int:
    return -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
