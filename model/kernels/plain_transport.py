"""The transport plan in plain PyTorch, and the constants that the Triton kernel shares."""

import torch
from torch import Tensor

BETA = 0.5
ITERATIONS = 50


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
