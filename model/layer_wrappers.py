"""Compiling and recomputing. Both wrap a layer's `forward`, so its weights keep their names."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from uniter_model.attention import AnyLayout
from uniter_model.kernels.packed_attention import PackedRows

Forward = Callable[..., Tensor]
_MOST_SHAPES = 256


def compile_layers(layers: Iterable[nn.Module], backend: Any = "inductor") -> None:
    """Run batches of a static shape through `torch.compile`. Equal layers share their code."""
    # One compilation for each task's shape is the plan here, not a sign of trouble.
    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, _MOST_SHAPES)
    for layer in layers:
        compiled = torch.compile(layer.forward, dynamic=False, backend=backend)
        layer.forward = partial(_compiled_if_static, compiled, layer.forward)


def recompute_layers(layers: Iterable[nn.Module]) -> None:
    """Keep only each layer's input for the backward pass, which then computes the rest again."""
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def _compiled_if_static(
    compiled: Forward, plain: Forward, hidden: Tensor, layout: AnyLayout, *more: Any
) -> Tensor:
    is_static = isinstance(layout, PackedRows) and layout.has_fillers
    return (compiled if is_static else plain)(hidden, layout, *more)


def _recomputed(forward: Forward, *inputs: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(*inputs)
    return checkpoint(forward, *inputs, use_reentrant=False)
