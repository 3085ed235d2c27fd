"""Word-region alignment: the optimal transport distance between text and region outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.padded import Batch

BETA = 0.5
ITERATIONS = 50


def alignment_distances(hidden: Tensor, batch: Batch) -> Tensor:
    """hidden: (T, H), all of a packed batch's outputs. Returns float32 (B,)."""
    txt_lens, row_lens = batch["txt_lens"], batch["row_lens"]
    starts = row_lens.cumsum(0) - row_lens

    def runs(firsts: Tensor, lens: Tensor, width: int) -> tuple[Tensor, Tensor]:
        columns = torch.arange(width, device=hidden.device)
        tokens = (firsts[:, None] + columns).clamp_(max=len(hidden) - 1)
        return unit.index_select(0, tokens.flatten()).unflatten(0, tokens.shape), columns < lens[
            :, None
        ]

    with torch.autocast(hidden.device.type, enabled=False):
        unit = F.normalize(hidden.float(), dim=1, eps=1e-5)
        text, is_word = runs(starts, txt_lens, batch["max_txt_len"])
        regions, is_region = runs(starts + txt_lens, row_lens - txt_lens, batch["max_num_bb"])
        cost = 1 - text @ regions.transpose(1, 2)
        return (cost * transport_plan(cost.detach(), is_word, is_region)).sum((1, 2))


def transport_plan(cost: Tensor, is_word: Tensor, is_region: Tensor) -> Tensor:
    """IPOT (Xie et al. 2018) with uniform marginals; the plan is zero at padding.

    cost: (B, L, R). is_word: (B, L). is_region: (B, R). Returns (B, L, R).
    """
    is_word, is_region = is_word[:, :, None], is_region[:, None, :]
    word_mass = is_word / is_word.sum(1, keepdim=True)
    region_mass = is_region / is_region.sum(2, keepdim=True)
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
