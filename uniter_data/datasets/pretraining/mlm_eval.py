"""MLM evaluation: copies of a caption that between them mask every token once."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from uniter_data.batching.packing import Batch, Row
from uniter_data.batching.padding import Item, pad_id_of, pad_inputs, pad_tensors
from uniter_data.datasets.base import DetectFeatTxtTokDataset, Index, TxtTokDataset, item_inputs
from uniter_data.datasets.pretraining.masking import (
    EVAL_COPIES,
    IGNORED,
    eval_gather_inds,
    eval_mask,
)


@lru_cache(maxsize=1024)
def _copy_masks(length: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Bool (k, length + 2), and the positions that each of the k copies masks."""
    masks = np.pad(eval_mask(length).numpy(), ((0, 0), (1, 1)))
    return masks, [np.flatnonzero(mask) for mask in masks]


class _CircularlyMaskedCaptions(TxtTokDataset):
    def sizes(self, seed: int) -> np.ndarray:
        return self.row_lens() * np.minimum(self.txt_db.caption_lens, EVAL_COPIES)

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        """k rows for each caption, which share one copy of its regions."""
        rows = []
        for index in indices.tolist():
            input_ids, regions = self.framed(self.tokens(index)), self.regions(index)
            masks, positions = _copy_masks(len(input_ids) - 2)
            copies = np.where(masks, self.txt_db.mask, input_ids)
            rows += [
                Row(copy, regions, outputs, input_ids[outputs], extras={"positions": outputs})
                for copy, outputs in zip(copies, positions)
            ]
        return rows

    def __getitem__(self, index: Index) -> Item:
        position, _ = self._split_index(index)
        input_ids, labels, gather_inds = self.create_mlm_eval_io(self.tokens(position))
        inputs = item_inputs(input_ids.numpy(), self.regions(position))
        return Item.of(self.txt_db.pad, *inputs, labels, gather_inds)

    def create_mlm_eval_io(self, input_ids: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The masked copies (k, L), every token (L-2,), and the copy that masks each (L-2,)."""
        masks, _ = _copy_masks(len(input_ids))
        copies = torch.from_numpy(np.where(masks, self.txt_db.mask, self.framed(input_ids)))
        return copies, torch.tensor(input_ids, dtype=torch.long), eval_gather_inds(len(input_ids))


class MlmEvalDataset(_CircularlyMaskedCaptions, DetectFeatTxtTokDataset):
    """Items: input_ids (k, L), img_feat, img_pos_feat, attn_masks, txt_labels, gather_inds."""


class BlindMlmEvalDataset(_CircularlyMaskedCaptions):
    """Items: input_ids (k, L), attn_masks (L), txt_labels (L-2), gather_inds (L-2)."""


def mlm_eval_collate(inputs: Sequence[tuple]) -> Batch:
    input_ids, img_feats, img_pos_feats, attn_masks, labels, gather_inds = zip(*inputs)
    batch = pad_inputs(pad_id_of(inputs), input_ids, attn_masks, img_feats, img_pos_feats)
    return {**batch, **_targets(input_ids, labels, gather_inds)}


def mlm_blind_eval_collate(inputs: Sequence[tuple]) -> Batch:
    input_ids, attn_masks, labels, gather_inds = zip(*inputs)
    batch = pad_inputs(pad_id_of(inputs), input_ids, attn_masks)
    return {**batch, **_targets(input_ids, labels, gather_inds)}


def _targets(
    input_ids: Sequence[Tensor], labels: Sequence[Tensor], gather_inds: Sequence[Tensor]
) -> Batch:
    """input_ids: n × (k, L). labels, gather_inds: n × (L-2,)."""
    first_rows = accumulate((len(copies) for copies in input_ids), initial=0)
    return {
        "txt_labels": pad_tensors(labels, pad=IGNORED),
        "gather_tgt": pad_tensors([inds + first for inds, first in zip(gather_inds, first_rows)]),
    }
