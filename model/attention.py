"""Multi-head self-attention over flat tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter_model.config import UniterConfig
from uniter_model.dropout import draws_own_bits, dropout
from uniter_model.layout import Grid, Layout
from uniter_model.linear import linear


def attention_weights(query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
    """query: (B, heads, Q, d). key: (B, heads, S, d). bias: (B, 1, 1 or Q, S)."""
    scores = query.contiguous() @ key.contiguous().transpose(-1, -2)
    return torch.add(bias, scores, alpha=query.size(-1) ** -0.5).softmax(-1)


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, p: float) -> Tensor:
    """Shapes as in `attention_weights`, `value` as `key`. Returns (B, heads, Q, d)."""
    if p > 0 and draws_own_bits(query):
        # With dropout, SDPA has no fused CPU kernel and draws slow random bits.
        return dropout(attention_weights(query, key, bias), p).to(value.dtype) @ value
    return F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype), dropout_p=p)


class KeyValueCache:
    """One layer's keys and values so far, for generation."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def extend(self, *added: Tensor) -> list[Tensor]:
        """added: keys and values, each (B, heads, S, d). Returns them after the earlier ones."""
        self._held = [torch.cat(pair, dim=2) for pair in zip(self._held, added)] or list(added)
        return self._held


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
        self, hidden: Tensor, computed: Tensor, layout: Layout, cache: KeyValueCache | None = None
    ) -> Tensor:
        """hidden: (T, H). computed: (N, H), the layout's selection of it. Returns (N, H)."""
        if cache is None and self._has_few_queries(layout):
            return self._attend_unprojected(hidden, computed, layout)
        if layout.selected is None:
            query, key, value = self.project(hidden, layout.keys, self.query, self.key, self.value)
        else:
            (query,) = self.project(computed, layout.queries, self.query)
            key, value = self.project(hidden, layout.keys, self.key, self.value)
        if cache is not None:
            key, value = cache.extend(key, value)
        context = attend(query, key, value, layout.bias, self.dropout_prob * self.training)
        return layout.queries.unpad(context.transpose(1, 2).flatten(2))

    def project(self, hidden: Tensor, grid: Grid, *projections: nn.Linear) -> list[Tensor]:
        """(T, H) → one (B, heads, S, d) for each projection."""
        weight = torch.cat([projection.weight for projection in projections])
        bias = torch.cat([projection.bias for projection in projections])
        fused = grid.pad(linear(hidden, weight, bias))
        parts = fused.unflatten(2, (len(projections), self.heads, -1)).unbind(2)
        return [part.transpose(1, 2) for part in parts]

    def _has_few_queries(self, layout: Layout) -> bool:
        """Whether `_attend_unprojected` needs under half the products of projecting all tokens."""
        if layout.selected is None:
            return False
        width, tokens = self.key.in_features, len(layout.keys.cell_of_token)
        pairs = layout.keys.is_real.numel() * layout.queries.is_real.size(1)
        return 2 * (len(layout.selected) * width + pairs * self.heads) < tokens * width

    def _attend_unprojected(self, hidden: Tensor, computed: Tensor, layout: Layout) -> Tensor:
        """`forward`, with its products regrouped: q·(Kx) is (Kᵀq)·x, and Σw(Vx) is V(Σwx)."""
        query = self.query(computed).unflatten(1, (self.heads, -1))  # (N, heads, d)
        key, value = (p.weight.unflatten(0, query.shape[1:]) for p in (self.key, self.value))
        key_bias, value_bias = (p.bias.view(query.shape[1:]) for p in (self.key, self.value))
        tokens, queries = layout.keys.pad(hidden.to(query.dtype)), layout.queries
        probes = queries.pad(torch.einsum("nhd,hdw->nhw", query, key))
        scores = torch.einsum("bqhw,bsw->bqhs", probes, tokens)
        scores = scores + queries.pad((query * key_bias).sum(2, keepdim=True))
        scores = torch.add(layout.bias.transpose(1, 2), scores, alpha=query.size(2) ** -0.5)
        weights = dropout(scores.softmax(3), self.dropout_prob * self.training)
        mixed = queries.unpad(torch.einsum("bqhs,bsw->bqhw", weights, tokens))
        kept = queries.unpad(weights.sum(3, keepdim=True))  # 1, but for dropout
        return (torch.einsum("nhw,hdw->nhd", mixed, value) + kept * value_bias).flatten(1)
