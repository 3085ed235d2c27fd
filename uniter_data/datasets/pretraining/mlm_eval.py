"""MLM evaluation: copies of a caption that between them mask every token once."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_id_of, pad_inputs, pad_tensors
from uniter_data.datasets.base import DetectFeatTxtTokDataset, Index, TxtTokDataset
from uniter_data.datasets.pretraining.masking import (
    EVAL_COPIES,
    IGNORED,
    eval_gather_inds,
    eval_mask,
)
from uniter_data.words import Words


@lru_cache(maxsize=1024)
def _copy_masks(length: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Bool (k, length + 2), and the positions that each of the k copies masks."""
    return _framed(eval_mask(length).numpy())


def _framed(masks: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    masks = np.pad(masks, ((0, 0), (1, 1)))
    return masks, [np.flatnonzero(mask) for mask in masks]


class _CircularlyMaskedCaptions(TxtTokDataset):
    words: Words | None = None  # with these, `rows` masks the pieces of a word together

    def sizes(self, seed: int) -> np.ndarray:
        return self.row_lens() * np.minimum(self.txt_db.caption_lens, EVAL_COPIES)

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        """k rows for each caption, which share one copy of its regions."""
        self.request_regions(indices)
        rows = []
        for index in indices.tolist():
            input_ids, regions = self.framed(self.tokens(index)), self.regions(index)
            masks, positions = self._masks(input_ids[1:-1])
            copies = np.where(masks, self.txt_db.mask, input_ids)
            rows += [
                Row(copy, regions, outputs, input_ids[outputs], extras={"positions": outputs})
                for copy, outputs in zip(copies, positions)
            ]
        return rows

    def _masks(self, tokens: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        if self.words is None or not len(tokens):
            return _copy_masks(len(tokens))
        numbers = self.words.numbers(tokens, np.array([len(tokens)]))
        return _framed(_copy_masks(int(numbers[-1]) + 1)[0][:, numbers + 1])

    def __getitem__(self, index: Index) -> Item:
        position, _ = self._split_index(index)
        input_ids, labels, gather_inds = self.create_mlm_eval_io(self.tokens(position))
        return self._make_item(input_ids.numpy(), self.regions(position), labels, gather_inds)

    def create_mlm_eval_io(self, input_ids: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The masked copies (k, L), every token (L-2,), and the copy that masks each (L-2,)."""
        masks, _ = _copy_masks(len(input_ids))
        copies = torch.from_numpy(np.where(masks, self.txt_db.mask, self.framed(input_ids)))
        return copies, torch.tensor(input_ids, dtype=torch.long), eval_gather_inds(len(input_ids))


class MlmEvalDataset(_CircularlyMaskedCaptions, DetectFeatTxtTokDataset):
    """Items: input_ids (k, L), img_feat, img_pos_feat, attn_masks, txt_labels, gather_inds."""


class BlindMlmEvalDataset(_CircularlyMaskedCaptions):
    """Items: input_ids (k, L), attn_masks (L), txt_labels (L-2), gather_inds (L-2)."""


def mlm_eval_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    input_ids, img_feats, img_pos_feats, attn_masks, labels, gather_inds = zip(*inputs)
    batch = pad_inputs(pad_id_of(inputs), input_ids, attn_masks, img_feats, img_pos_feats)
    return {**batch, **_targets(input_ids, labels, gather_inds)}


def mlm_blind_eval_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    input_ids, attn_masks, labels, gather_inds = zip(*inputs)
    batch = pad_inputs(pad_id_of(inputs), input_ids, attn_masks)
    return {**batch, **_targets(input_ids, labels, gather_inds)}


def _targets(
    input_ids: Sequence[Tensor], labels: Sequence[Tensor], gather_inds: Sequence[Tensor]
) -> PaddedBatch:
    """Pad the labels and gather indices, n × (L-2,), of the copies input_ids, n × (k, L)."""
    first_rows = accumulate((len(copies) for copies in input_ids), initial=0)
    return {
        "txt_labels": pad_tensors(labels, pad=IGNORED),
        "gather_tgt": pad_tensors([inds + first for inds, first in zip(gather_inds, first_rows)]),
    }
