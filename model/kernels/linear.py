"""Matrix products, through oneDNN where that beats MKL, the CPU's default.

That is on narrow matrices, and on all of them where MKL leaves AMD's AVX-512 unused. The choice
depends on the CPU and the shape, never on a timing, so that a run can be repeated bit for bit.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NARROW = 512
_WORTH_COPYING = 256  # oneDNN's weight gradient needs copies of both its inputs
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
_CPU: dict[str, Any] = dict(getattr(torch.cpu, "get_capabilities", dict)())
_MKL_IS_SLOW = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type in which a product with `weight` runs here."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class Linear(nn.Linear):
    """`nn.Linear`, with the faster of the CPU's two libraries."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x: (N, in). weight: (out, in). bias: (out,). Returns (N, out)."""
    if _suits_onednn(x, weight):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """(N, out), (out, in) → (N, in)."""
    return _product(grad, weight.T, None) if _suits_onednn(grad, weight) else grad @ weight


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """(N, out), (N, in), (out, in) → (out, in)."""
    if not (_MKL_IS_SLOW and _suits_onednn(x, weight) and min(weight.shape) >= _WORTH_COPYING):
        return grad.T @ x
    backward = torch.ops.aten.mkldnn_linear_backward_weights
    return backward(grad.to_mkldnn(), x.to_mkldnn(), weight, False)[0]


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and _HAS_ONEDNN
        and x.device.type == "cpu"
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and type(weight) in (Tensor, nn.Parameter)  # a quantised weight has its own product
        and x.dim() == 2
        and len(x) > 0
        and (_MKL_IS_SLOW or min(weight.shape) <= _NARROW)
    )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grads[0]
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            input_gradient(grad, weight) if needs_x else None,
            weight_gradient(grad, x, weight) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
