"""Multi-head self-attention over flat tokens."""

import torch
from torch import Tensor, nn

from uniter_model.config import UniterConfig
from uniter_model.kernels.attention import (
    attend,
    attend_unprojected,
    attention_weights,
    has_few_queries,
)
from uniter_model.kernels.linear import linear
from uniter_model.kernels.packed_attention import PackedRows, packed_attention
from uniter_model.layout import Grid, Layout

__all__ = ["KeyValueCache", "SelfAttention", "attend", "attention_weights"]
AnyLayout = Layout | PackedRows


class KeyValueCache:
    """One layer's keys and values so far, for generation."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def extend(self, *added: Tensor) -> list[Tensor]:
        """added: keys and values, each (B, heads, S, d). Returns them after the earlier ones."""
        self._held = [torch.cat(pair, dim=2) for pair in zip(self._held, added)] or list(added)
        return self._held

    def select(self, rows: Tensor) -> None:
        """rows: (N,), those to keep, in their new order."""
        self._held = [held[rows] for held in self._held]


class SelfAttention(nn.Module):
    """The three projections keep UNITER's names, and are multiplied as one matrix."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.dropout_prob = config.attention_probs_dropout_prob
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(
        self,
        hidden: Tensor,
        computed: Tensor,
        layout: AnyLayout,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """hidden: (T, H). computed: (N, H), the layout's selection of it. Returns (N, H)."""
        p = self.dropout_prob * self.training
        if isinstance(layout, PackedRows):
            qkv = _joint_product(hidden, self.query, self.key, self.value)
            context = packed_attention(qkv, layout, self.heads, p)
            return context if layout.selected is None else context.index_select(0, layout.selected)
        if cache is None and has_few_queries(layout, hidden.size(1), self.heads):
            query = self.query(computed).unflatten(1, (self.heads, -1))
            return attend_unprojected(query, hidden, self.key, self.value, layout, p)
        if layout.selected is None:
            query, key, value = self.project(hidden, layout.keys, self.query, self.key, self.value)
        else:
            (query,) = self.project(computed, layout.queries, self.query)
            key, value = self.project(hidden, layout.keys, self.key, self.value)
        if cache is not None:
            key, value = cache.extend(key, value)
        context = attend(query, key, value, layout.bias, p)
        return layout.queries.unpad(context.transpose(1, 2).flatten(2))

    def project(self, hidden: Tensor, grid: Grid, *projections: nn.Linear) -> list[Tensor]:
        """(T, H) → one (B, heads, S, d) for each projection."""
        joint = grid.pad(_joint_product(hidden, *projections))
        parts = joint.unflatten(2, (len(projections), self.heads, -1)).unbind(2)
        return [part.transpose(1, 2) for part in parts]


def _joint_product(hidden: Tensor, *projections: nn.Linear) -> Tensor:
    """(T, H) → (T, H × projections)."""
    weight = torch.cat([projection.weight for projection in projections])
    bias = torch.cat([projection.bias for projection in projections])
    return linear(hidden, weight, bias)
