"""Ranking losses, and scoring more rows than one pass can hold."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uniter_model.backbone import UniterModel
from uniter_model.downstream.heads import PADDING_SCORE, RankHead
from uniter_model.layout import run_starts
from uniter_model.losses import label_loss
from uniter_model.padded import Batch

PASS_TOKENS = 10240


def hinge_loss(positives: Tensor, negatives: Tensor, margin: float) -> Tensor:
    """Scores that broadcast against each other."""
    return (margin + negatives.sigmoid() - positives.sigmoid()).clamp(min=0)


def group_cross_entropy(scores: Tensor, true_rows: Tensor) -> Tensor:
    """For each row (B,), the loss of choosing its group's true row among that group.

    scores: (B,). true_rows: (B,), the same for all rows of a group.
    """
    scores = scores.float()
    tops = scores.detach().scatter_reduce(0, true_rows, scores.detach(), "amax")[true_rows]
    sums = torch.zeros_like(scores).index_add(0, true_rows, (scores - tops).exp())
    return sums[true_rows].log() + (tops - scores[true_rows])


def region_loss(
    scores: Tensor,
    targets: Tensor,
    counts: Tensor,
    draws: Tensor | None,
    kind: str,
    margin: float,
    hard_ratio: float,
) -> Tensor:
    """The cross-entropy (B,) for `cls`, or for `rank` the hinge against one wrong region.

    scores: (B, R). targets, counts of regions: (B,). draws: (B, 2), uniform in [0, 1).
    """
    if kind == "cls":
        return label_loss(scores, targets)
    draws = torch.rand(len(scores), 2, device=scores.device) if draws is None else draws
    hardest = scores.detach().scatter(1, targets[:, None], PADDING_SCORE).argmax(1)
    drawn = (draws[:, 1] * (counts - 1).clamp(min=0)).long()
    drawn = (drawn + (drawn >= targets)).clamp(max=scores.size(1) - 1)
    wrong = torch.where(draws[:, 0] < hard_ratio, hardest, drawn)
    positives, negatives = scores.gather(1, torch.stack([targets, wrong], 1)).unbind(1)
    return hinge_loss(positives, negatives, margin) * (counts > 1)


def scores_in_passes(head: RankHead, uniter: UniterModel, batch: Batch, tokens: int) -> Tensor:
    """(B,), from about `tokens` at a time. Each image's regions are embedded once for all."""
    region_states = uniter.embed_regions(batch)
    parts = _consecutive_rows(batch, tokens)
    return torch.cat([head.scores(uniter, p | {"region_states": region_states}) for p in parts])


def _consecutive_rows(batch: Batch, tokens: int) -> Iterator[Batch]:
    """The text of each run of rows, whose `token_source` still indexes all regions."""
    row_lens, txt_lens = batch["row_lens"].tolist(), batch["txt_lens"].tolist()
    all_text, step = sum(txt_lens), max(1, tokens // batch["max_row_len"])
    text_end = end = 0
    for rows in (slice(first, first + step) for first in range(0, len(row_lens), step)):
        text_start, text_end = text_end, text_end + sum(txt_lens[rows])
        start, end = end, end + sum(row_lens[rows])
        source = batch["token_source"][start:end]
        yield {
            "token_ids": batch["token_ids"][text_start:text_end],
            "token_positions": batch["token_positions"][text_start:text_end],
            "token_source": source - text_start - (source >= all_text) * (all_text - text_end),
            **_cls_outputs(batch["row_lens"][rows], max(row_lens[rows])),
        }


def _chosen_rows(batch: Batch, rows: Tensor) -> Batch:
    """rows: (n,). Only the text and regions that they use are kept."""
    lens = batch["row_lens"][rows]
    shifts = (run_starts(batch["row_lens"])[rows] - run_starts(lens)).repeat_interleave(lens)
    places = shifts + torch.arange(len(shifts), device=shifts.device)
    used, source = batch["token_source"][places].unique(return_inverse=True)
    all_text = len(batch["token_ids"])
    text, regions = used[used < all_text], used[used >= all_text] - all_text
    return {
        **{name: batch[name][text] for name in ("token_ids", "token_positions")},
        **{name: batch[name][regions] for name in ("region_features", "region_boxes")},
        "token_source": source,
        **_cls_outputs(lens, int(lens.max())),
    }


def _cls_outputs(lens: Tensor, longest: int) -> Batch:
    return {"row_lens": lens, "max_row_len": longest, "outputs": run_starts(lens), "max_outputs": 1}


def hardest_scores(
    head: RankHead, uniter: UniterModel, batch: Batch, group_sizes: list[int], hard_size: int
) -> tuple[Tensor, ...]:
    """For each group of rows, whose first is true: its score, then the highest of the others'."""
    was_training = uniter.training
    try:
        with torch.no_grad():
            scores = scores_in_passes(head, uniter.eval(), batch, PASS_TOKENS)
    finally:
        uniter.train(was_training)
    torch.clear_autocast_cache()  # casts that were made without a gradient would be used again
    chosen, first = [], 0
    for group in scores.split(group_sizes):
        hardest = group[1:].topk(min(hard_size, len(group) - 1)).indices + 1
        chosen.append(first + torch.cat([hardest.new_zeros(1), hardest]))
        first += len(group)
    trained = head.scores(uniter, _chosen_rows(batch, torch.cat(chosen)))
    return trained.split([len(rows) for rows in chosen])
