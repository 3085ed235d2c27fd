"""From rows to the items and padded batches of UNITER's downstream datasets."""

from collections.abc import Sequence

import numpy as np
import torch

from uniter_data.batching.packing import Batch, Row
from uniter_data.batching.padding import Item, pad_id_of, pad_inputs
from uniter_data.datasets.base import Index, TxtTokDataset, item_inputs
from uniter_data.storage.text_db import TxtTokLmdb

CLS_ONLY = np.array([0])


def row_item(txt_db: TxtTokLmdb, row: Row, *more: object) -> Item:
    """input_ids, img_feat, img_pos_feat, attn_masks, and then `more`."""
    return Item.of(txt_db.pad, *item_inputs(row.input_ids, row.regions), *more)


class WithIds(TxtTokDataset):
    """Before a dataset among the bases, this puts the example's id before its item."""

    def __getitem__(self, index: Index) -> Item:
        id_ = self.caption_id(self._split_index(index)[0])
        return Item.of(self.txt_db.pad, id_, *super().__getitem__(index))


def without_ids(inputs: Sequence[tuple]) -> tuple[list[str], list[Item]]:
    return [item[0] for item in inputs], [Item.of(pad_id_of(inputs), *item[1:]) for item in inputs]


def pad_rows(rows: Sequence[tuple]) -> Batch:
    """Of items that begin as `row_item`'s do."""
    input_ids, img_feats, img_pos_feats, attn_masks, *_ = zip(*rows)
    return pad_inputs(pad_id_of(rows), input_ids, attn_masks, img_feats, img_pos_feats)


def stacked(targets: Sequence[torch.Tensor | int | None]) -> torch.Tensor | None:
    """None unless every example has its target."""
    if any(target is None for target in targets):
        return None
    return torch.stack([torch.as_tensor(target) for target in targets])
