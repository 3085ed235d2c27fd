"""Image-text matching."""

from collections.abc import Sequence

import numpy as np
import torch

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_id_of, pad_inputs
from uniter_data.datasets.base import CLS_ONLY, DetectFeatTxtTokDataset, Index
from uniter_data.errors import InputError
from uniter_data.randomness import derive_seed, fresh_seed, uniform
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb


class ItmDataset(DetectFeatTxtTokDataset):
    """Items: input_ids (L), img_feat, img_pos_feat, attn_masks (L+R), target (1; 1 is a match).

    With `aligns`, the trainer's rows ask for every output, as word-region alignment needs.
    """

    def __init__(
        self,
        txt_db: TxtTokLmdb,
        img_db: DetectFeatLmdb,
        neg_sample_p: float = 0.5,
        aligns: bool = True,
    ) -> None:
        super().__init__(txt_db, img_db)
        if len(self.image_keys) < 2 and neg_sample_p > 0:
            raise InputError(
                f"The captions of {txt_db.db_dir} have a single image, so itm has no negatives. "
                "Add images, or drop the task itm."
            )
        self.neg_sample_p, self.aligns = neg_sample_p, aligns
        self.new_epoch()

    def new_epoch(self) -> None:
        """Redraw the negatives that plain indices get, and `lens` with them."""
        self._epoch_seed = fresh_seed()
        vars(self).pop("lens", None)

    def row_lens(self) -> np.ndarray:
        return self.sizes(self._epoch_seed)

    def sizes(self, seed: int) -> np.ndarray:
        images = self._images(np.arange(len(self.image_of)), seed)
        return self.txt_db.caption_lens + 2 + self.region_counts[images]

    def largest_sizes(self) -> np.ndarray:
        return self.txt_db.caption_lens + 2 + self.region_counts.max()

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        images = self._images(indices, seed)
        self.request_images(images)
        matches = (images == self.image_of[indices]).astype(np.int64)[:, None]
        outputs = None if self.aligns else CLS_ONLY
        texts = (self.framed(self.txt_db.tokens(index)) for index in indices.tolist())
        return [
            Row(ids, self.image(image), outputs, match, extras=self.txt_db.row_extras(ids))
            for ids, image, match in zip(texts, images.tolist(), matches)
        ]

    def __getitem__(self, index: Index) -> Item:
        position, seed = self._split_index(index)
        seed = seed if isinstance(index, tuple) else self._epoch_seed
        (row,) = self.rows(np.array([position]), seed)
        return self._make_item(row.input_ids, row.regions, torch.as_tensor(row.targets))

    def _images(self, indices: np.ndarray, seed: int) -> np.ndarray:
        is_negative = uniform(derive_seed(seed, "negative"), indices) < self.neg_sample_p
        return np.where(is_negative, self.other_images(indices, seed), self.image_of[indices])


def itm_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    input_ids, img_feats, img_pos_feats, attn_masks, targets = zip(*inputs)
    batch = pad_inputs(pad_id_of(inputs), input_ids, attn_masks, img_feats, img_pos_feats)
    return {**batch, "targets": torch.cat(targets)}


def itm_ot_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    batch = itm_collate(inputs)
    txt_lens, num_bbs = (torch.tensor([[len(item[n])] for item in inputs]) for n in (0, 1))
    max_txt_len = batch["input_ids"].size(1)
    columns = torch.arange(batch["attn_masks"].size(1))
    scatter = torch.where(columns < txt_lens, columns, columns - txt_lens + max_txt_len)
    batch["ot_inputs"] = {
        "ot_scatter": scatter,
        "scatter_max": int(scatter.max()),
        "txt_pad": torch.arange(max_txt_len) >= txt_lens,
        "img_pad": torch.arange(batch["img_feat"].size(1)) >= num_bbs,
    }
    return batch
