"""The optimal transport plan between a row's words and its regions."""

import torch
from torch import Tensor

from uniter_model.kernels.choice import uses_triton
from uniter_model.kernels.plain_transport import plain_transport_plan

_LARGEST_TILE = 128 * 128  # the kernel keeps a row's plan in registers


def runs_on_triton(device: torch.device, static: bool, words: int, regions: int) -> bool:
    tile = (1 << (words - 1).bit_length()) * (1 << (regions - 1).bit_length())
    return uses_triton(device, static) and tile <= _LARGEST_TILE


def transport_plan(
    cost: Tensor, is_word: Tensor, is_region: Tensor, static: bool = False
) -> Tensor:
    """IPOT (Xie et al. 2018) with uniform marginals; the plan is zero at padding.

    cost: float32 (B, L, R). is_word: (B, L). is_region: (B, R). Returns (B, L, R).
    """
    if runs_on_triton(cost.device, static, *cost.shape[1:]):
        return _triton_plan(cost.contiguous(), is_word.contiguous(), is_region.contiguous())
    return plain_transport_plan(cost, is_word, is_region)


@torch.library.custom_op("uniter::transport_plan", mutates_args=())
def _triton_plan(cost: Tensor, is_word: Tensor, is_region: Tensor) -> Tensor:
    from uniter_model.kernels.triton_transport import settings, transport_kernel

    plan, (rows, words, regions) = torch.zeros_like(cost), cost.shape
    with torch.cuda.device_of(cost):
        arguments = cost, is_word, is_region, plan, words, regions
        transport_kernel[(rows,)](*arguments, **settings(words, regions))
    return plan
