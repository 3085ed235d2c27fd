"""Cross-entropy over the vocabulary, fused with its projection.

The plain form holds logits, log-probabilities and two gradients, each (N, V). This holds one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.kernels.linear import compute_dtype, input_gradient, linear, weight_gradient

_ALIGNMENT = 64


def vocabulary_logits(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """hidden: (..., H). weight: (V, H). bias: (V,). Returns (..., V)."""
    if not _needs_aligning(weight):
        return linear(hidden, weight, bias)
    return linear(hidden, *_aligned(weight, bias))[..., : len(bias)].contiguous()


def vocabulary_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """hidden: (N, H). weight: (V, H). bias: (V,). targets: (N,); a negative one is ignored.

    Returns the float32 loss (N,) and whether each target was the top guess (N,).
    """
    dtype, counts = compute_dtype(weight), targets >= 0
    if _needs_aligning(weight):
        weight, bias = _aligned(weight, bias)
    with torch.autocast(hidden.device.type, enabled=False):
        inputs = hidden.to(dtype), weight.to(dtype), bias.to(dtype)
        loss, correct = _VocabularyLoss.apply(*inputs, targets * counts)
    return loss * counts, correct & counts


def _needs_aligning(weight: Tensor) -> bool:
    """A GPU's fast 16-bit products need aligned rows, and BERT's 28,996 words give none."""
    return weight.is_cuda and compute_dtype(weight).itemsize == 2 and len(weight) % 8 > 0


def _aligned(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Pad the vocabulary to an aligned size, with words whose probability is zero."""
    added, dtype = -len(bias) % _ALIGNMENT, compute_dtype(weight)
    return F.pad(weight.to(dtype), (0, 0, 0, added)), F.pad(bias, (0, added), value=-torch.inf)


class _VocabularyLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = linear(hidden, weight, bias)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        columns = targets[:, None]
        shortfall = logits.amax(1) - logits.gather(1, columns)[:, 0]
        errors = torch.softmax(logits, 1, out=logits)
        # The largest probability cannot underflow, as the target's can.
        loss = shortfall - errors.amax(1).log()
        errors.scatter_(1, columns, errors.gather(1, columns) - 1)
        ctx.save_for_backward(hidden, weight, errors.to(hidden.dtype))
        correct = shortfall == 0
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, Tensor, None]:
        hidden, weight, errors = ctx.saved_tensors
        scale = grads[0].to(hidden.dtype)[:, None]
        hidden_grad = input_gradient(errors, weight) * scale
        is_trained = ctx.needs_input_grad[1]
        weight_grad = weight_gradient(errors, hidden * scale, weight) if is_trained else None
        return hidden_grad, weight_grad, (scale.T @ errors)[0], None
