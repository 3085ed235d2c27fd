"""Attention on a padded grid, for batches whose shapes vary."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from uniter_model.kernels.dropout import draws_own_bits, dropout
from uniter_model.layout import Layout

# Not cuDNN, which plans anew for each shape, and has been reported to give NaN gradients.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_weights(query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
    """query: (B, heads, Q, d). key: (B, heads, S, d). bias: (B, 1, 1 or Q, S)."""
    scores = query.contiguous() @ key.contiguous().transpose(-1, -2)
    return torch.add(bias, scores, alpha=query.size(-1) ** -0.5).softmax(-1)


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, p: float) -> Tensor:
    """Shapes as in `attention_weights`, `value` as `key`. Returns (B, heads, Q, d)."""
    if p > 0 and draws_own_bits(query):
        # With dropout, SDPA has no fused CPU kernel and draws slow random bits.
        return dropout(attention_weights(query, key, bias), p).to(value.dtype) @ value
    with sdpa_kernel(_BACKENDS):
        return F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype), dropout_p=p)


def has_few_queries(layout: Layout, width: int, heads: int) -> bool:
    """Whether `attend_unprojected` needs under half the products of projecting all tokens."""
    if layout.selected is None:
        return False
    pairs = layout.keys.is_real.numel() * layout.queries.is_real.size(1)
    products = len(layout.selected) * width + pairs * heads
    return 2 * products < len(layout.keys.cell_of_token) * width


def attend_unprojected(
    query: Tensor, hidden: Tensor, to_key: nn.Linear, to_value: nn.Linear, layout: Layout, p: float
) -> Tensor:
    """Attention with its products regrouped: q·(Kx) is (Kᵀq)·x, and Σw(Vx) is V(Σwx).

    query: (N, heads, d). hidden: (T, H). Returns (N, H).
    """
    key, value = (to.weight.unflatten(0, query.shape[1:]) for to in (to_key, to_value))
    key_bias, value_bias = (to.bias.view(query.shape[1:]) for to in (to_key, to_value))
    tokens, queries = layout.keys.pad(hidden.to(query.dtype)), layout.queries
    probes = queries.pad(torch.einsum("nhd,hdw->nhw", query, key))
    scores = torch.einsum("bqhw,bsw->bqhs", probes, tokens)
    scores = scores + queries.pad((query * key_bias).sum(2, keepdim=True))
    scores = torch.add(layout.bias.transpose(1, 2), scores, alpha=query.size(2) ** -0.5)
    weights = dropout(scores.softmax(3), p)
    mixed = queries.unpad(torch.einsum("bqhs,bsw->bqhw", weights, tokens))
    kept = queries.unpad(weights.sum(3, keepdim=True))  # 1, but for dropout
    return (torch.einsum("nhw,hdw->nhd", mixed, value) + kept * value_bias).flatten(1)
