"""Masked language modelling, with regions and blind."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

from uniter_data.batching.gather import concat_ranges, starts
from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_id_of, pad_inputs, pad_tensors
from uniter_data.datasets.base import DetectFeatTxtTokDataset, Index, TxtTokDataset
from uniter_data.datasets.pretraining.masking import (
    IGNORED,
    MLM_PROB,
    UNITERS_SCHEME,
    MaskingScheme,
    mask_tokens,
    random_word,
)
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb


class MaskedCaptions(TxtTokDataset):
    mlm_prob: float
    scheme = UNITERS_SCHEME

    @property
    def masking_digest(self) -> bytes:  # type: ignore[override]
        return self.scheme.digest

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        self.request_regions(indices)
        captions = [self.tokens(index) for index in indices.tolist()]
        lens = np.array([len(caption) for caption in captions])
        tokens = np.fromiter(chain.from_iterable(captions), np.int64)
        masked, labels = self.masked(tokens, lens, indices, seed)
        firsts = starts(lens + 2)
        input_ids = np.full(len(tokens) + 2 * len(lens), self.txt_db.sep)
        input_ids[firsts] = self.txt_db.cls_
        input_ids[concat_ranges(firsts + 1, lens)] = masked

        chosen = np.flatnonzero(labels != IGNORED)
        outputs, targets = concat_ranges(1, lens)[chosen], labels[chosen]
        text_cuts = [*firsts.tolist(), len(input_ids)]
        cuts = [*np.searchsorted(chosen, starts(lens)).tolist(), len(chosen)]
        texts = [input_ids[first:end] for first, end in pairwise(text_cuts)]
        regions, extras = map(self.regions, indices.tolist()), map(self.txt_db.row_extras, texts)
        return [
            Row(text, image, outputs[first:end], targets[first:end], None, own)
            for text, image, (first, end), own in zip(texts, regions, pairwise(cuts), extras)
        ]

    def masked(
        self, tokens: np.ndarray, lens: np.ndarray, indices: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply `mask_tokens`, but never to a SEP between the parts of a text, as in VCR."""
        db = self.txt_db
        how = indices, db.v_range, db.mask, self.mlm_prob, seed, self.scheme
        if db.text_types == 1:
            return mask_tokens(tokens, lens, *how)
        is_word, masked, labels = tokens != db.sep, tokens.copy(), np.full_like(tokens, IGNORED)
        words = np.add.reduceat(is_word, starts(lens), dtype=np.int64)
        masked[is_word], labels[is_word] = mask_tokens(tokens[is_word], words, *how)
        return masked, labels

    def __getitem__(self, index: Index) -> Item:
        position, seed = self._split_index(index)
        if isinstance(index, tuple):
            (row,) = self.rows(np.array([position]), seed)
            input_ids, labels = row.input_ids, np.full_like(row.input_ids, IGNORED)
            labels[row.outputs] = row.targets
        else:  # subclasses override create_mlm_io to mask in their own way
            input_ids, labels = map(np.asarray, self.create_mlm_io(self.tokens(position)))
        return self._make_item(input_ids, self.regions(position), torch.from_numpy(labels))

    def create_mlm_io(self, input_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Freshly masked ids (L,) between CLS and SEP, and their labels (L,)."""
        db = self.txt_db
        masked, labels = random_word(
            input_ids, db.v_range, db.mask, probability=self.mlm_prob, scheme=self.scheme
        )
        return db.combine_inputs(masked), torch.tensor([IGNORED, *labels, IGNORED])


class MlmDataset(MaskedCaptions, DetectFeatTxtTokDataset):
    """Items: input_ids (L), img_feat (R, d), img_pos_feat (R, 7), attn_masks (L+R), txt_labels."""

    def __init__(
        self,
        txt_db: TxtTokLmdb,
        img_db: DetectFeatLmdb,
        mlm_prob: float = MLM_PROB,
        scheme: MaskingScheme = UNITERS_SCHEME,
    ) -> None:
        super().__init__(txt_db, img_db)
        self.mlm_prob, self.scheme = mlm_prob, scheme


class BlindMlmDataset(MaskedCaptions):
    """Items: input_ids (L), attn_masks (L), txt_labels (L)."""

    def __init__(
        self, txt_db: TxtTokLmdb, mlm_prob: float = MLM_PROB, scheme: MaskingScheme = UNITERS_SCHEME
    ) -> None:
        super().__init__(txt_db)
        self.mlm_prob, self.scheme = mlm_prob, scheme


def mlm_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    input_ids, img_feats, img_pos_feats, attn_masks, labels = zip(*inputs)
    batch = pad_inputs(pad_id_of(inputs), input_ids, attn_masks, img_feats, img_pos_feats)
    return {**batch, "txt_labels": pad_tensors(labels, pad=IGNORED)}


def mlm_blind_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    input_ids, attn_masks, labels = zip(*inputs)
    batch = pad_inputs(pad_id_of(inputs), input_ids, attn_masks)
    return {**batch, "txt_labels": pad_tensors(labels, pad=IGNORED)}
