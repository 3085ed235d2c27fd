"""Masked region modelling: feature regression (MRFR) and classification (MRC)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_id_of, pad_inputs, pad_tensors
from uniter_data.datasets.base import DetectFeatTxtTokDataset, Index
from uniter_data.datasets.pretraining.masking import choose_positions
from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb


class _MaskedRegions(DetectFeatTxtTokDataset):
    _predicts_labels = False

    def __init__(self, mask_prob: float, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb) -> None:
        if self._predicts_labels and img_db.widths[1] is None:
            raise InputError(
                f"{img_db.img_dir} has no soft_labels, which mrc and mrckl predict. "
                "Drop those tasks, or use features from a detector."
            )
        super().__init__(txt_db, img_db)
        self.mask_prob = mask_prob

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        self.request_regions(indices, self._predicts_labels)
        images = [self.regions(index, self._predicts_labels) for index in indices.tolist()]
        counts = np.array([len(image) for image in images])
        chosen, _ = choose_positions(counts, indices, self.mask_prob, seed)
        rows = []
        for index, image, mask in zip(indices.tolist(), images, np.split(chosen, counts.cumsum())):
            input_ids = self.framed(self.tokens(index))
            targets = image.features if image.soft_labels is None else image.soft_labels
            outputs = len(input_ids) + np.flatnonzero(mask)
            extras = self.txt_db.row_extras(input_ids)
            rows.append(Row(input_ids, image, outputs, targets[mask], mask, extras))
        return rows

    def __getitem__(self, index: Index) -> Item:
        position, seed = self._split_index(index)
        (row,) = self.rows(np.array([position]), seed)
        *inputs, attn_masks = self._make_item(row.input_ids, row.regions)
        if row.regions is not None and row.regions.soft_labels is not None:
            inputs.append(torch.from_numpy(row.regions.soft_labels.astype(np.float32)))
        img_mask = torch.as_tensor(row.region_mask)
        img_mask_tgt = torch.cat([img_mask.new_zeros(len(row.input_ids)), img_mask])
        return Item.of(self.txt_db.pad, *inputs, attn_masks, img_mask, img_mask_tgt)


class MrfrDataset(_MaskedRegions):
    """Items: input_ids, img_feat, img_pos_feat, attn_masks, img_mask (R), img_mask_tgt (L+R)."""


class MrcDataset(_MaskedRegions):
    """Items: as MrfrDataset's, with soft_labels (R, classes) before attn_masks."""

    _predicts_labels = True


def mrfr_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return _collate(inputs, "feat_targets", [item[1] for item in inputs])


def mrc_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return _collate(inputs, "label_targets", [item[3] for item in inputs])


def _collate(inputs: Sequence[tuple], target_key: str, targets: Sequence[Tensor]) -> PaddedBatch:
    """Pad the items, zero their masked regions, and keep those rows of targets: n × (R, width)."""
    input_ids, img_feats, img_pos_feats, *_, attn_masks, masks, mask_tgts = zip(*inputs)
    batch = pad_inputs(pad_id_of(inputs), input_ids, attn_masks, img_feats, img_pos_feats)
    batch["img_masks"], batch["img_mask_tgt"] = pad_tensors(masks), pad_tensors(mask_tgts)
    batch[target_key] = torch.cat([rows[mask] for rows, mask in zip(targets, masks)])
    batch["img_feat"][batch["img_masks"]] = 0
    return batch
