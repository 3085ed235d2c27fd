"""Captioning: an image's regions are the prefix, and its caption the target."""

from collections.abc import Sequence

import numpy as np
import torch

from uniter_data.batching.packing import Batch, Row
from uniter_data.batching.padding import Item, pad_id_of, pad_tensors
from uniter_data.datasets.base import DetectFeatTxtTokDataset, Index, region_tensors
from uniter_data.datasets.generation.prefix import prefix_row, target_batch


class CaptionDataset(DetectFeatTxtTokDataset):
    """Items: text_tokens (L; CLS, the caption, SEP), img_feat (R, d), img_pos_feat (R, 7)."""

    def sizes(self, seed: int) -> np.ndarray:
        return self.row_lens() - 1  # SEP is predicted, not read

    def row(self, index: int, seed: int) -> Row:
        return prefix_row((), self.framed(self.tokens(index)).tolist(), self.regions(index))

    def __getitem__(self, index: Index) -> Item:
        position, _ = self._split_index(index)
        tokens = torch.from_numpy(self.framed(self.tokens(position)))
        return Item.of(self.txt_db.pad, tokens, *region_tensors(self.regions(position)))


def caption_collate(inputs: Sequence[tuple]) -> Batch:
    """text_tokens, text_lengths, need_predict, img_feat, img_pos_feat and num_bbs."""
    tokens, img_feats, img_pos_feats = zip(*inputs)
    return {
        **target_batch(tokens, pad_id_of(inputs)),
        "img_feat": pad_tensors(img_feats),
        "img_pos_feat": pad_tensors(img_pos_feats),
        "num_bbs": torch.tensor([len(features) for features in img_feats]),
    }
