"""Attention on rows that lie end to end. No shape depends on the rows' lengths."""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.kernels.attention import attend
from uniter_model.kernels.choice import uses_triton
from uniter_model.positions import within_window

_SPARE_ROW = 64  # one tile of the kernel
_WIDEST_HEAD = 128  # wider tiles overflow a GPU's shared memory


class PackedRows(NamedTuple):
    """Where the rows of T flat tokens lie, and which tokens a layer computes."""

    bounds: Tensor  # (rows + 1,), from 0 to T
    longest: int
    order: Tensor | None  # (T,); a token sees those of its row whose order is not above its own
    has_fillers: bool
    on_triton: bool
    selected: Tensor | None = None  # (N,) the flat tokens to compute; None for all
    positions: Tensor | None = None  # (T,), for rotary positions and windows; -1 for a region

    @classmethod
    def of(
        cls, lens: Tensor, longest: int, total: int, order: Tensor | None, has_fillers: bool
    ) -> Self:
        """lens: (B,). The tokens beyond their sum are fillers, and go into spare rows."""
        if has_fillers:
            spare = min(_SPARE_ROW, longest)
            lens = F.pad(lens, (0, -(-total // spare)), value=spare)
        bounds = F.pad(lens.cumsum(0).clamp_(max=total), (1, 0))
        return cls(bounds, longest, order, has_fillers, uses_triton(lens.device, has_fillers))


def attention_kernel(device: torch.device, head_width: int) -> str:
    """Whose kernel static batches get."""
    return "Triton's" if uses_triton(device, True) and head_width <= _WIDEST_HEAD else "PyTorch's"


def packed_attention(
    qkv: Tensor, rows: PackedRows, heads: int, p: float, window: int | None = None
) -> Tensor:
    """qkv: (T, 3H), each token's query, key and value. Returns (T, H)."""
    if not rows.on_triton or window or qkv.size(1) > 3 * heads * _WIDEST_HEAD:
        return _banded_attention(qkv, rows, heads, p, window)
    # Drawn on the device, the seed follows the batch's also when a graph is replayed.
    seed = torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=qkv.device) if p else None
    return _attention(qkv.contiguous(), rows.bounds, rows.order, seed, heads, float(p))[0]


def _banded_attention(
    qkv: Tensor, rows: PackedRows, heads: int, p: float, window: int | None
) -> Tensor:
    """In blocks as long as the longest row, a token's row lies in its block and the two beside."""
    total, size = len(qkv), rows.longest
    firsts = torch.arange(0, total, size, device=qkv.device)
    places = firsts[:, None] + torch.arange(-size, 2 * size, device=qkv.device)
    row = torch.searchsorted(rows.bounds, places, right=True)  # (blocks, 3 × size)
    tokens, own = places.clamp(0, total - 1), slice(size, 2 * size)
    visible = row[:, None] == row[:, own, None]
    if rows.order is not None:
        order = rows.order[tokens]
        visible &= order[:, None] <= order[:, own, None]
    if window and rows.positions is not None:
        positions = rows.positions[tokens]
        visible &= within_window(positions[:, own], positions, window)

    def blocks(flat: Tensor, index: Tensor) -> Tensor:
        return flat.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)

    query, key, value = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    parts = blocks(query, tokens[:, own]), blocks(key, tokens), blocks(value, tokens)
    context = attend(*parts, torch.where(visible, 0.0, -torch.inf)[:, None], p)
    return context.transpose(1, 2).flatten(0, 1).flatten(1)[:total]


# As operators, the kernels pass through torch.compile, and Triton is imported only when they run.
@torch.library.custom_op("uniter::attention", mutates_args=())
def _attention(
    qkv: Tensor, bounds: Tensor, order: Tensor | None, seed: Tensor | None, heads: int, p: float
) -> tuple[Tensor, Tensor]:
    from uniter_model.kernels.triton_attention import forward_kernel, launch

    results = _empty_results(qkv, bounds, order, seed, heads, p)
    launch(forward_kernel, heads, p, qkv, bounds, order, seed, *results)
    return results


@torch.library.custom_op("uniter::attention_gradient", mutates_args=())
def _attention_gradient(
    grad: Tensor,
    qkv: Tensor,
    bounds: Tensor,
    order: Tensor | None,
    seed: Tensor | None,
    context: Tensor,
    log_sums: Tensor,
    p: float,
) -> Tensor:
    from uniter_model.kernels.triton_attention import backward_kernel, launch

    qkv_grad = torch.empty_like(qkv)
    saved = qkv, bounds, order, seed, context, log_sums
    launch(backward_kernel, log_sums.size(1), p, *saved, grad.contiguous(), qkv_grad)
    return qkv_grad


def _empty_results(
    qkv: Tensor, bounds: Tensor, order: Tensor | None, seed: Tensor | None, heads: int, p: float
) -> tuple[Tensor, Tensor]:
    """The context (T, H), and the logarithm of each softmax's sum (T, heads)."""
    context = qkv.new_empty(len(qkv), qkv.size(1) // 3)
    return context, qkv.new_empty(len(qkv), heads, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.p = inputs[5]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _attention_gradient(grad, *ctx.saved_tensors, ctx.p), *[None] * 5


_attention.register_fake(_empty_results)
_attention.register_autograd(_backward, setup_context=_save)
_attention_gradient.register_fake(lambda grad, qkv, *_: torch.empty_like(qkv))
