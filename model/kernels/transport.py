"""The optimal transport plan between a row's words and its regions."""

import torch
from torch import Tensor

from uniter_model.kernels.choice import uses_triton

BETA = 0.5
ITERATIONS = 50
_LARGEST_TILE = 128 * 128  # the kernel keeps a row's plan in registers


def transport_plan(
    cost: Tensor, is_word: Tensor, is_region: Tensor, static: bool = False
) -> Tensor:
    """IPOT (Xie et al. 2018) with uniform marginals; the plan is zero at padding.

    cost: float32 (B, L, R). is_word: (B, L). is_region: (B, R). Returns (B, L, R).
    """
    words, regions = (1 << (size - 1).bit_length() for size in cost.shape[1:])
    if uses_triton(cost.device, static) and 0 < words * regions <= _LARGEST_TILE:
        return _triton_plan(cost.contiguous(), is_word.contiguous(), is_region.contiguous())
    return plain_transport_plan(cost, is_word, is_region)


def plain_transport_plan(cost: Tensor, is_word: Tensor, is_region: Tensor) -> Tensor:
    is_word, is_region = is_word[:, :, None], is_region[:, None, :]
    word_mass = is_word / is_word.sum(1, keepdim=True).clamp_(min=1)
    region_mass = is_region / is_region.sum(2, keepdim=True).clamp_(min=1)
    plan = (is_word & is_region).float()
    kernel = torch.exp(-cost / BETA) * plan
    # Padding has no mass; adding 1 to its sums only keeps 0 / 0 away.
    word_padding, region_padding = (~is_word).float(), (~is_region).float()
    word_scale = word_mass
    for _ in range(ITERATIONS):
        plan *= kernel
        region_scale = region_mass / ((plan * word_scale).sum(1, keepdim=True) + region_padding)
        plan *= region_scale
        word_scale = word_mass / (plan.sum(2, keepdim=True) + word_padding)
        plan *= word_scale
    return plan


@torch.library.custom_op("uniter::transport_plan", mutates_args=())
def _triton_plan(cost: Tensor, is_word: Tensor, is_region: Tensor) -> Tensor:
    from uniter_model.kernels.triton_transport import settings, transport_kernel

    plan, (rows, words, regions) = torch.zeros_like(cost), cost.shape
    with torch.cuda.device_of(cost):
        arguments = cost, is_word, is_region, plan, words, regions
        transport_kernel[(rows,)](*arguments, **settings(words, regions))
    return plan
