"""Triton kernels for attention within short rows.

One program owns one head of one row, so nothing is atomic and results are repeatable. Most rows
fit one tile. Scores are in base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

OPTIONS = {"num_warps": 4, "num_stages": 1}
_LOG2_E = tl.constexpr(1.4426950408889634)


def constants(dtype: torch.dtype, heads: int, head_width: int, p: float) -> dict[str, Any]:
    # The backward pass must fit the 99 KiB of shared memory that the smallest cards have.
    tile = 32 if dtype == torch.float32 else 64
    if head_width > 64:
        tile //= 2
    return {
        "HEADS": heads,
        "D": head_width,
        "PADDED_D": max(16, triton.next_power_of_2(head_width)),
        "TILE": tile,
        "P": p,
    }


def launch(kernel: Any, heads: int, p: float, qkv: Tensor, bounds: Tensor, *rest: Any) -> None:
    """qkv: (T, 3H). bounds: (rows + 1,). All tensors are contiguous."""
    sizes = constants(qkv.dtype, heads, qkv.size(1) // 3 // heads, p)
    with torch.cuda.device_of(qkv):
        kernel[len(bounds) - 1, heads](qkv, bounds, *rest, **sizes, **OPTIONS)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, added: tl.tensor = None) -> tl.tensor:
    if b.dtype == tl.float32:  # the default would round to TF32
        return tl.dot(a, b, added, input_precision="tf32x3")
    else:
        return tl.dot(a.to(b.dtype), b, added)


@triton.jit
def _load(
    first: tl.tensor,
    tokens: tl.tensor,
    n: tl.tensor,
    STRIDE: tl.constexpr,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, PADDED_D)[None, :]
    inside = (tokens[:, None] < n) & (columns < D)
    return tl.load(first + tokens[:, None] * STRIDE + columns, inside, 0.0)


@triton.jit
def _store(
    first: tl.tensor,
    tokens: tl.tensor,
    n: tl.tensor,
    tile: tl.tensor,
    STRIDE: tl.constexpr,
    D: tl.constexpr,
) -> None:
    columns = tl.arange(0, tile.shape[1])[None, :]
    inside = (tokens[:, None] < n) & (columns < D)
    tl.store(first + tokens[:, None] * STRIDE + columns, tile, inside)


@triton.jit
def _scores(
    q: tl.tensor,
    k: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    ORDER: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """-inf where query i does not see key j."""
    visible = (i[:, None] < n) & (j[None, :] < n)
    if ORDER is not None:
        of_query = tl.load(ORDER + start + i, i < n, 0).to(tl.int32)
        of_key = tl.load(ORDER + start + j, j < n, 0).to(tl.int32)
        visible &= of_key[None, :] <= of_query[:, None]
    return tl.where(visible, _dot(q, tl.trans(k)) * (_LOG2_E * D**-0.5), float("-inf"))


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    x = (x ^ (x >> 12)) * 0x297A2D39
    return x ^ (x >> 15)


@triton.jit
def _dropout_gain(SEED: tl.tensor, queries: tl.tensor, j: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """From a hash of the position, so that the backward pass needs no stored mask."""
    of_query = _hash(_hash(queries.to(tl.uint32)) ^ tl.load(SEED).to(tl.uint32))
    bits = _hash(of_query[:, None] + j.to(tl.uint32)[None, :] * 0x632BE5AB)
    return tl.where((bits >> 8).to(tl.int32) >= int(P * 2**24), 1 / (1 - P), 0.0)


@triton.jit
def forward_kernel(
    QKV: tl.tensor,
    BOUNDS: tl.tensor,
    ORDER: tl.tensor,
    SEED: tl.tensor,
    CONTEXT: tl.tensor,
    LOG_SUMS: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    TILE: tl.constexpr,
    P: tl.constexpr,
) -> None:
    H: tl.constexpr = HEADS * D
    row, head = tl.program_id(0), tl.program_id(1)
    start = tl.load(BOUNDS + row)
    n = (tl.load(BOUNDS + row + 1) - start).to(tl.int32)
    QKV += start * 3 * H + head * D
    for first_query in range(0, n, TILE):
        i = first_query + tl.arange(0, TILE)
        queries = (start + i) * HEADS + head
        q = _load(QKV, i, n, 3 * H, D, PADDED_D)
        top = tl.full([TILE], -1e30, tl.float32)  # finite, as a query may see none of a tile
        total = tl.zeros([TILE], tl.float32)
        context = tl.zeros([TILE, PADDED_D], tl.float32)
        for first_key in range(0, n, TILE):
            j = first_key + tl.arange(0, TILE)
            scores = _scores(q, _load(QKV + H, j, n, 3 * H, D, PADDED_D), i, j, start, n, ORDER, D)
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            total, top = total * shrink + tl.sum(weights, 1), new_top
            if P > 0:
                weights *= _dropout_gain(SEED, queries, j, P)
            v = _load(QKV + 2 * H, j, n, 3 * H, D, PADDED_D)
            context = _dot(weights, v, context * shrink[:, None])
        total = tl.where(i < n, total, 1.0)
        _store(CONTEXT + start * H + head * D, i, n, context / total[:, None], H, D)
        tl.store(LOG_SUMS + queries, top + tl.log2(total), i < n)


@triton.jit
def backward_kernel(
    QKV: tl.tensor,
    BOUNDS: tl.tensor,
    ORDER: tl.tensor,
    SEED: tl.tensor,
    CONTEXT: tl.tensor,
    LOG_SUMS: tl.tensor,
    CONTEXT_GRAD: tl.tensor,
    QKV_GRAD: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    TILE: tl.constexpr,
    P: tl.constexpr,
) -> None:
    H: tl.constexpr = HEADS * D
    row, head = tl.program_id(0), tl.program_id(1)
    start = tl.load(BOUNDS + row)
    n = (tl.load(BOUNDS + row + 1) - start).to(tl.int32)
    QKV += start * 3 * H + head * D
    QKV_GRAD += start * 3 * H + head * D
    CONTEXT += start * H + head * D
    CONTEXT_GRAD += start * H + head * D
    for first_key in range(0, n, TILE):
        j = first_key + tl.arange(0, TILE)
        k = _load(QKV + H, j, n, 3 * H, D, PADDED_D)
        v = _load(QKV + 2 * H, j, n, 3 * H, D, PADDED_D)
        k_grad = tl.zeros([TILE, PADDED_D], tl.float32)
        v_grad = tl.zeros([TILE, PADDED_D], tl.float32)
        for first_query in range(0, n, TILE):
            i = first_query + tl.arange(0, TILE)
            queries = (start + i) * HEADS + head
            q, grad = (
                _load(QKV, i, n, 3 * H, D, PADDED_D),
                _load(CONTEXT_GRAD, i, n, H, D, PADDED_D),
            )
            context = _load(CONTEXT, i, n, H, D, PADDED_D)
            mean_grad = tl.sum(context.to(tl.float32) * grad.to(tl.float32), 1)
            log_sums = tl.load(LOG_SUMS + queries, i < n, 0.0)
            weights = tl.exp2(_scores(q, k, i, j, start, n, ORDER, D) - log_sums[:, None])
            kept, weights_grad = weights, _dot(grad, tl.trans(v))
            if P > 0:
                gain = _dropout_gain(SEED, queries, j, P)
                kept, weights_grad = weights * gain, weights_grad * gain
            scores_grad = (weights * (weights_grad - mean_grad[:, None]) * D**-0.5).to(q.dtype)
            v_grad = _dot(tl.trans(kept.to(q.dtype)), grad, v_grad)
            k_grad = _dot(tl.trans(scores_grad), q, k_grad)
            q_grad = _dot(scores_grad, k)
            if first_key > 0:
                q_grad += _load(QKV_GRAD, i, n, 3 * H, D, PADDED_D).to(tl.float32)
                tl.debug_barrier()  # a thread may store what another has loaded
            _store(QKV_GRAD, i, n, q_grad, 3 * H, D)
        _store(QKV_GRAD + H, j, n, k_grad, 3 * H, D)
        _store(QKV_GRAD + 2 * H, j, n, v_grad, 3 * H, D)
        tl.debug_barrier()  # the next tile of keys adds to this one's q_grad
