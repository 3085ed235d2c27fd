"""Multi-head self-attention over flat tokens."""

import torch
from torch import Tensor, nn

from uniter_model.config import UniterConfig
from uniter_model.kernels.attention import attend
from uniter_model.kernels.linear import Linear
from uniter_model.kernels.packed_attention import PackedRows, packed_attention
from uniter_model.layout import Layout, RowGrid
from uniter_model.positions import rotated, within_window

AnyLayout = Layout | PackedRows


class KeyValueCache:
    """One layer's keys and values so far, for generation."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def extend(self, *added: Tensor) -> list[Tensor]:
        """Append tensors whose third axis is the tokens', and return all that is held of each."""
        self._held = [torch.cat(pair, dim=2) for pair in zip(self._held, added)] or list(added)
        return self._held

    def select(self, rows: Tensor) -> None:
        """rows: (N,), those to keep, in their new order."""
        self._held = [held[rows] for held in self._held]


def at_outputs(values: Tensor, layout: AnyLayout) -> Tensor:
    """(T, ...) → (N, ...): the tokens that a layer is to compute."""
    return values if layout.selected is None else values.index_select(0, layout.selected)


class SelfAttention(nn.Module):
    def __init__(self, config: UniterConfig, layer_number: int = 0) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.dropout_prob = config.attention_probs_dropout_prob
        self.window = config.window_of(layer_number)
        self.rotary_base = config.rotary_base_of(layer_number)
        self.query = Linear(config.hidden_size, config.hidden_size)
        self.key = Linear(config.hidden_size, config.hidden_size)
        self.value = Linear(config.hidden_size, config.hidden_size)

    def forward(
        self, hidden: Tensor, layout: AnyLayout, cache: KeyValueCache | None = None
    ) -> Tensor:
        """(T, H) → (N, H), at the tokens that the layout selects."""
        p = self.dropout_prob if self.training else 0.0
        if isinstance(layout, Layout):
            context = attend(*self.attention_inputs(hidden, layout, cache), p)
            return layout.queries.unpad(context.transpose(1, 2).flatten(2))
        query = self._rotated(self.query(hidden), layout.positions)
        key = self._rotated(self.key(hidden), layout.positions)
        qkv = torch.cat([query, key, self.value(hidden)], dim=1)
        return at_outputs(packed_attention(qkv, layout, self.heads, p, self.window), layout)

    def attention_inputs(
        self, hidden: Tensor, layout: Layout, cache: KeyValueCache | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Queries (B, heads, Q, d), keys and values (B, heads, S, d), and the bias of scores."""
        positions = layout.positions
        query_positions = None if positions is None else at_outputs(positions, layout)
        query = self._rotated(self.query(at_outputs(hidden, layout)), query_positions)
        key = self._rotated(self.key(hidden), positions)
        seen = [self._by_head(key, layout.keys), self._by_head(self.value(hidden), layout.keys)]
        if positions is not None:
            seen.append(layout.keys.pad(positions)[:, None])
        if cache is not None:
            seen = cache.extend(*seen)
        bias = layout.bias
        if self.window and query_positions is not None:
            is_near = within_window(layout.queries.pad(query_positions), seen[2][:, 0], self.window)
            # A padding cell must still see something, or its softmax is NaN.
            is_visible = is_near | ~layout.queries.is_real[:, :, None]
            bias = torch.where(is_visible[:, None], bias, -torch.inf)
        return self._by_head(query, layout.queries), seen[0], seen[1], bias

    def _rotated(self, states: Tensor, positions: Tensor | None) -> Tensor:
        if self.rotary_base is None or positions is None:
            return states
        return rotated(states, positions, self.heads, self.rotary_base)

    def _by_head(self, flat: Tensor, grid: RowGrid) -> Tensor:
        """(T, H) → (B, heads, S, d)."""
        return grid.pad(flat).unflatten(2, (self.heads, -1)).transpose(1, 2)
