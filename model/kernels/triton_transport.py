"""IPOT as one Triton kernel: a program keeps one row's plan in registers through all rounds."""

from typing import Any

import triton
import triton.language as tl

from uniter_model.kernels.plain_transport import BETA, ITERATIONS

_BETA, _ITERATIONS = tl.constexpr(BETA), tl.constexpr(ITERATIONS)
_USUAL_WORDS, _USUAL_REGIONS = tl.constexpr(32), tl.constexpr(64)


def settings(words: int, regions: int) -> dict[str, Any]:
    tile = triton.next_power_of_2(words), triton.next_power_of_2(regions)
    return {
        "WORDS": tile[0],
        "REGIONS": tile[1],
        "num_warps": 4 if tile[0] * tile[1] <= 4096 else 8,
    }


@triton.jit
def _solve(
    COST: tl.tensor,
    IS_WORD: tl.tensor,
    IS_REGION: tl.tensor,
    PLAN: tl.tensor,
    L: tl.tensor,
    R: tl.tensor,
    WORDS: tl.constexpr,
    REGIONS: tl.constexpr,
) -> None:
    i, j = tl.arange(0, WORDS)[:, None], tl.arange(0, REGIONS)[None, :]
    is_word, is_region = tl.load(IS_WORD + i, i < L, 0) != 0, tl.load(IS_REGION + j, j < R, 0) != 0
    is_pair = is_word & is_region
    word_mass = is_word / tl.sum(is_word.to(tl.float32))
    region_mass = is_region / tl.sum(is_region.to(tl.float32))
    kernel = tl.exp(-tl.load(COST + i * R + j, is_pair, 0.0) / _BETA)
    plan, word_scale = is_pair.to(tl.float32), word_mass
    for _ in range(_ITERATIONS):
        plan *= kernel
        plan *= region_mass / tl.where(is_region, tl.sum(plan * word_scale, 0, keep_dims=True), 1.0)
        word_scale = word_mass / tl.where(is_word, tl.sum(plan, 1, keep_dims=True), 1.0)
        plan *= word_scale
    tl.store(PLAN + i * R + j, plan, is_pair)


@triton.jit(do_not_specialize=["L", "R"])
def transport_kernel(
    COST: tl.tensor,
    IS_WORD: tl.tensor,
    IS_REGION: tl.tensor,
    PLAN: tl.tensor,
    L: tl.tensor,
    R: tl.tensor,
    WORDS: tl.constexpr,
    REGIONS: tl.constexpr,
) -> None:
    """PLAN must hold zeros."""
    row = tl.program_id(0).to(tl.int64)
    COST += row * L * R
    PLAN += row * L * R
    IS_WORD += row * L
    IS_REGION += row * R
    i, j = tl.arange(0, WORDS), tl.arange(0, REGIONS)
    words = tl.max(tl.where(tl.load(IS_WORD + i, i < L, 0) != 0, i + 1, 0))
    regions = tl.max(tl.where(tl.load(IS_REGION + j, j < R, 0) != 0, j + 1, 0))
    # A static shape is sized for the longest row, and most rows need a fraction of it.
    if (words > _USUAL_WORDS) | (regions > _USUAL_REGIONS):
        _solve(COST, IS_WORD, IS_REGION, PLAN, L, R, WORDS, REGIONS)
    elif words * regions > 0:
        _solve(COST, IS_WORD, IS_REGION, PLAN, L, R, _USUAL_WORDS, _USUAL_REGIONS)
