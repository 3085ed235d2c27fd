"""Summing gradients over ranks while the backward pass is still running."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from uniter.engines.base import Engine

BUCKET_BYTES = 25 << 20


class GradientExchange:
    """Exchanges one task's parameters, in buckets that every rank sends in the same order."""

    def __init__(self, engine: Engine, parameters: Sequence[nn.Parameter], compress: bool) -> None:
        self._engine, self._compress = engine, compress
        self._parameters = list(parameters)
        self._buckets: list[list[nn.Parameter]] = [[]]
        filled = 0
        for parameter in reversed(self._parameters):  # about the order that gradients arrive in
            if filled and filled + parameter.nbytes > BUCKET_BYTES:
                self._buckets.append([])
                filled = 0
            self._buckets[-1].append(parameter)
            filled += parameter.nbytes
        self._waiting: list[set[nn.Parameter]] = []
        self._sent: list[tuple[Tensor, Callable[[], Any]]] = []

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        """Wrap an update's last backward pass. On leaving, gradients are sums over all ranks."""
        if self._engine.world_size == 1:
            yield
            return
        self._waiting = [set(bucket) for bucket in self._buckets]
        hooks = [p.register_post_accumulate_grad_hook(self._on_ready) for p in self._parameters]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        while len(self._sent) < len(self._buckets):  # some parameter went unused on this rank
            self._send_next()
        for bucket, (flat, wait) in zip(self._buckets, self._sent):
            wait()
            for parameter, summed in zip(bucket, flat.float().split([p.numel() for p in bucket])):
                parameter.grad = summed.view_as(parameter)
        self._sent = []

    def _on_ready(self, parameter: Any) -> None:
        for waiting in self._waiting:
            waiting.discard(parameter)
        while len(self._sent) < len(self._buckets) and not self._waiting[len(self._sent)]:
            self._send_next()

    def _send_next(self) -> None:
        number = len(self._sent)
        bucket = self._buckets[number]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket]
        flat = (
            torch.cat([grad.flatten() for grad in grads]) if len(grads) > 1 else grads[0].flatten()
        )
        flat = flat.half() if self._compress else flat
        for parameter in bucket:
            parameter.grad = None
        self._sent.append((flat, self._engine.sum_async(flat, f"gradients.{number}")))
