"""Dense layers, through oneDNN where that beats the CPU's default BLAS: on narrow matrices."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_NARROW = 512
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


def linear(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool = False) -> Tensor:
    """x: (N, in). weight: (out, in). bias: (out,). With `gelu`, that is applied to the result."""
    if not _suits_onednn(x, weight):
        y = F.linear(x, weight, bias)
    elif gelu and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "none")
    else:
        y = _OneDnnLinear.apply(x, weight, bias)
    return F.gelu(y) if gelu else y


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and _HAS_ONEDNN
        and x.device.type == "cpu"
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.dim() == 2
        and len(x) > 0
        and min(weight.shape) <= _NARROW
    )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        (x, weight), grad = ctx.saved_tensors, grads[0]
        x_grad = _product(grad, weight.T.contiguous(), None) if ctx.needs_input_grad[0] else None
        return x_grad, grad.T @ x, grad.sum(0)
