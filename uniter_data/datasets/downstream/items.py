"""What the items and collators of UNITER's downstream datasets share."""

from collections.abc import Callable, Sequence

import torch

from uniter_data.batching.padding import Item, PaddedBatch, pad_id_of, pad_inputs
from uniter_data.datasets.base import Index, TxtTokDataset


class WithIds(TxtTokDataset):
    """A mixin that puts the example's id first in its item. List it before the dataset."""

    def __getitem__(self, index: Index) -> Item:
        id_ = self.caption_id(self._split_index(index)[0])
        return Item.of(self.txt_db.pad, id_, *super().__getitem__(index))


def collate_with_ids(
    collate: Callable[[Sequence[tuple]], PaddedBatch], inputs: Sequence[tuple]
) -> PaddedBatch:
    """Collate the items of a `WithIds` dataset, and add their ids as `qids`."""
    items = [Item.of(pad_id_of(inputs), *item[1:]) for item in inputs]
    return collate(items) | {"qids": [item[0] for item in inputs]}


def pad_rows(rows: Sequence[tuple]) -> PaddedBatch:
    """Pad the first four fields of each item: input_ids, img_feat, img_pos_feat and attn_masks."""
    input_ids, img_feats, img_pos_feats, attn_masks, *_ = zip(*rows)
    return pad_inputs(pad_id_of(rows), input_ids, attn_masks, img_feats, img_pos_feats)


def stacked(targets: Sequence[torch.Tensor | int | None]) -> torch.Tensor | None:
    """Stack the targets, or return None if any example lacks one."""
    if any(target is None for target in targets):
        return None
    return torch.stack([torch.as_tensor(target) for target in targets])
