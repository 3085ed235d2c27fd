"""Word-region alignment: the optimal transport distance between text and region outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.kernels.transport import transport_plan
from uniter_model.layout import padded_runs, run_starts
from uniter_model.padded import Batch


def alignment_distances(hidden: Tensor, batch: Batch) -> Tensor:
    """hidden: (T, H), all of a packed batch's outputs. Returns float32 (B,)."""
    txt_lens, row_lens = batch["txt_lens"], batch["row_lens"]
    starts = run_starts(row_lens)
    with torch.autocast(hidden.device.type, enabled=False):
        unit = F.normalize(hidden.float(), dim=1, eps=1e-5)
        text, is_word = padded_runs(unit, starts, txt_lens, batch["max_txt_len"])
        regions, is_region = padded_runs(
            unit, starts + txt_lens, row_lens - txt_lens, batch["max_num_bb"]
        )
        cost = 1 - text @ regions.transpose(1, 2)
        plan = transport_plan(cost.detach(), is_word, is_region, batch.get("has_fillers", False))
        return (cost * plan).sum((1, 2))
