"""Cross-entropy over the vocabulary, fused with its projection.

The plain form holds logits, log-probabilities and two gradients, each (N, V). This holds one.
"""

from typing import Any

import torch
from torch import Tensor

from uniter_model.embeddings import compute_dtype
from uniter_model.linear import input_gradient, linear, weight_gradient


def vocabulary_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """hidden: (N, H). weight: (V, H). bias: (V,). targets: (N,).

    Returns the float32 loss (N,) and whether each target was the top guess (N,).
    """
    dtype = compute_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        return _VocabularyLoss.apply(hidden.to(dtype), weight.to(dtype), bias.to(dtype), targets)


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
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        hidden, weight, errors = ctx.saved_tensors
        scale = grads[0].to(hidden.dtype)[:, None]
        hidden_grad = input_gradient(errors, weight) * scale
        weight_grad = weight_gradient(errors, hidden * scale, weight)
        return hidden_grad, weight_grad, (scale.T @ errors)[0], None
