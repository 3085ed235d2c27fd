"""The post-norm transformer layers. Attribute names are those of UNITER's checkpoints."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from uniter_model.attention import AnyLayout, KeyValueCache, SelfAttention
from uniter_model.config import UniterConfig
from uniter_model.embeddings import layer_norm
from uniter_model.kernels.dropout import dropout
from uniter_model.kernels.linear import linear
from uniter_model.kernels.packed_attention import PackedRows
from uniter_model.layout import Layout
from uniter_model.static_shapes import pad_to_static

_MOST_SHAPES = 256
Tap = Callable[[int, Tensor], Tensor]  # is given a layer's number and input; returns the input


class ResidualOutput(nn.Module):
    def __init__(self, config: UniterConfig, input_width: int) -> None:
        super().__init__()
        self.dropout_prob = config.hidden_dropout_prob
        self.dense = nn.Linear(input_width, config.hidden_size)
        self.LayerNorm = layer_norm(config.hidden_size, config.norm_eps)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        """x: (N, input_width). residual: (N, H)."""
        x = linear(x, self.dense.weight, self.dense.bias)
        return self.LayerNorm(dropout(x, self.dropout_prob * self.training, residual))


class Layer(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.attention = nn.ModuleDict(
            {"self": SelfAttention(config), "output": ResidualOutput(config, config.hidden_size)}
        )
        self.intermediate = nn.ModuleDict(
            {"dense": nn.Linear(config.hidden_size, config.intermediate_size)}
        )
        self.output = ResidualOutput(config, config.intermediate_size)

    def forward(
        self, hidden: Tensor, layout: AnyLayout, cache: KeyValueCache | None = None
    ) -> Tensor:
        """(T, H) → (N, H) at the tokens that the layout selects."""
        computed = hidden if layout.selected is None else hidden.index_select(0, layout.selected)
        context = self.attention["self"](hidden, computed, layout, cache)
        attended = self.attention["output"](context, computed)
        widen = cast(nn.Linear, self.intermediate["dense"])
        return self.output(linear(attended, widen.weight, widen.bias, gelu=True), attended)


class Encoder(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.recomputes = False  # keep only each layer's input for the backward pass
        self._compiled: tuple[int | None, Callable[..., Tensor]] | None = None

    def compile_layers(self, budget: int | None, backend: Any = "inductor") -> None:
        """Compile for training on batches of up to `budget` tokens. All layers share the code.

        With no `budget`, only batches of a static shape run compiled.
        """
        # One compilation for each shape is the plan here, not a sign of trouble.
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, _MOST_SHAPES)
        self._compiled = budget, torch.compile(Layer.forward, dynamic=False, backend=backend)

    @property
    def pads_for_compiling(self) -> bool:
        return self.training and self._compiled is not None and self._compiled[0] is not None

    def forward(
        self, hidden: Tensor, layout: AnyLayout, last_layout: AnyLayout, tap: Tap | None = None
    ) -> Tensor:
        """(T, H) → (N, H). The last layer computes only what `last_layout` selects."""
        tokens, last = len(hidden), len(self.layer) - 1
        run: Callable[..., Tensor] = Layer.__call__
        run_last = run
        if self._compiled is not None and self.training:
            budget, compiled = self._compiled
            if isinstance(layout, PackedRows) and layout.has_fillers:
                run = run_last = compiled
            elif isinstance(layout, Layout) and budget is not None:
                run, (hidden, layout) = compiled, pad_to_static(hidden, layout, budget)
        if self.recomputes and self.training:
            run = partial(checkpoint, run, use_reentrant=False)
        for number, layer in enumerate(self.layer):
            hidden = tap(number, hidden) if tap else hidden
            if number < last:
                hidden = run(layer, hidden, layout)
        hidden = hidden if len(hidden) == tokens else hidden[:tokens]
        return run_last(self.layer[last], hidden, last_layout)

    def all_layers(self, hidden: Tensor, layout: Layout) -> list[Tensor]:
        """(T, H) → each layer's (T, H)."""
        return [hidden := layer(hidden, layout) for layer in self.layer]
