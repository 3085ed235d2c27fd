"""Attention on a padded grid, for batches whose shapes vary."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from uniter_model.kernels.dropout import draws_own_bits, dropout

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
