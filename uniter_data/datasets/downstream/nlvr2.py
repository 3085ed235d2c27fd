"""NLVR2: a sentence about two images."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from uniter_data.batching.packing import Batch, Row
from uniter_data.batching.padding import Item, pad_tensors
from uniter_data.datasets.base import Index, TxtTokDataset
from uniter_data.datasets.downstream.items import (
    CLS_ONLY,
    WithIds,
    pad_rows,
    row_item,
    stacked,
    without_ids,
)
from uniter_data.errors import InputError
from uniter_data.randomness import uniform
from uniter_data.storage.image_db import DetectFeatLmdb, Regions
from uniter_data.storage.joined_images import joined
from uniter_data.storage.task_dbs import index_pairs, pair_keys
from uniter_data.storage.text_db import TxtTokLmdb

UNLABELLED = -1


def nlvr2_rows(
    input_ids: np.ndarray, images: Sequence[Regions], is_paired: bool, use_img_type: bool
) -> list[Row]:
    """input_ids: (L,), with CLS and SEP. images: the left one, then the right."""
    types = [np.full(len(image), kind) for kind, image in enumerate(images, 1)]
    if not is_paired:
        images, types = [joined(*images)], [np.concatenate(types)]
    return [
        Row(input_ids, image, CLS_ONLY, region_types=kinds if use_img_type else None)
        for image, kinds in zip(images, types)
    ]


class _Nlvr2Dataset(TxtTokDataset):
    """With `all_outputs`, the trainer's rows ask for every position, as `paired-attn` needs."""

    is_paired: bool

    def __init__(
        self,
        txt_db: TxtTokLmdb,
        img_db: DetectFeatLmdb,
        use_img_type: bool = True,
        all_outputs: bool = False,
    ) -> None:
        super().__init__(txt_db)
        self.img_db, self.use_img_type, self.all_outputs = img_db, use_img_type, all_outputs
        self.pairs, self.pair_of = index_pairs(txt_db)
        self._region_counts = np.zeros(len(self.pairs), np.int32)
        for number, pair in enumerate(self.pairs):
            for side, key in zip(("first", "second"), pair_keys(pair)):
                if key not in img_db:
                    example = self.describe(int((self.pair_of == number).argmax()))
                    raise InputError(
                        f"The {side} image of the {example}, {key!r}, is not in {img_db.img_dir}. "
                        "Add it, or run `uniter prepare-task nlvr2` with --img_db to leave such "
                        "examples out."
                    )
                self._region_counts[number] += img_db.count(key)
        targets = [txt_db[id_].get("target") for id_ in txt_db.caption_ids]
        if odd := [n for n, target in enumerate(targets) if target not in (0, 1, None)]:
            raise InputError(
                f"The target of the {self.describe(odd[0])} is not 1, 0 or nil. Rebuild it."
            )
        self.labels = np.array([UNLABELLED if t is None else t for t in targets], np.int64)
        self.is_labelled = self.labels != UNLABELLED
        self.label_digest = self.labels.astype(np.int8).tobytes()
        # An identifier is split-set-pair-sentence.
        parts = [id_.rsplit("-", 2) for id_ in txt_db.caption_ids]
        self.set_of = np.unique([part[0] for part in parts], return_inverse=True)[1]
        self.sentence_of = np.unique([f"{p[0]}-{p[-1]}" for p in parts], return_inverse=True)[1]

    def image_keys_of(self, index: int) -> list[str]:
        return pair_keys(self.pairs[self.pair_of.item(index)])

    def row_lens(self) -> np.ndarray:
        text = (self.txt_db.caption_lens + 2) * (1 + self.is_paired)
        return text + self._region_counts[self.pair_of]

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        return [row for index in indices.tolist() for row in self._rows_of(index)]

    def _rows_of(self, index: int) -> list[Row]:
        images = list(map(self.img_db.regions, self.image_keys_of(index)))
        input_ids = self.framed(self.tokens(index))
        rows = nlvr2_rows(input_ids, images, self.is_paired, self.use_img_type)
        for row in rows:
            row.extras = {"labels": self.labels[[index]], "sentences": self.sentence_of[[index]]}
            row.outputs = None if self.all_outputs else row.outputs
        return rows

    def with_other_images(self, seed: int) -> Self:
        """The same sentences, each with another example's pair."""
        shuffled, others = copy.copy(self), len(self.pairs) - 1
        drawn = (uniform(seed, np.arange(len(self.pair_of))) * others).astype(np.int32)
        shuffled.pair_of = drawn + (drawn >= self.pair_of)
        return shuffled

    def describe(self, index: int) -> str:
        return f"example {self.caption_id(index)!r} of {self.txt_db.db_dir}"

    def _parts(self, index: Index) -> tuple[list[Item], int | None]:
        position, _ = self._split_index(index)
        rows, label = self._rows_of(position), self.labels.item(position)
        types = [None if r.region_types is None else torch.from_numpy(r.region_types) for r in rows]
        items = [row_item(self.txt_db, row, kinds) for row, kinds in zip(rows, types)]
        return items, None if label == UNLABELLED else label


class Nlvr2PairedDataset(_Nlvr2Dataset):
    """Items: two of (input_ids, img_feat, img_pos_feat, attn_masks, img_type_ids), and target."""

    is_paired = True

    def __getitem__(self, index: Index) -> Item:
        rows, target = self._parts(index)
        return Item.of(self.txt_db.pad, tuple(rows), target)


class Nlvr2TripletDataset(_Nlvr2Dataset):
    """Items: input_ids, img_feat, img_pos_feat, attn_masks, img_type_ids, target."""

    is_paired = False

    def __getitem__(self, index: Index) -> Item:
        (row,), target = self._parts(index)
        return Item.of(self.txt_db.pad, *row, target)


class Nlvr2PairedEvalDataset(WithIds, Nlvr2PairedDataset):
    pass


class Nlvr2TripletEvalDataset(WithIds, Nlvr2TripletDataset):
    pass


def _collate(rows: Sequence[tuple], inputs: Sequence[tuple]) -> Batch:
    types = None if rows[0][4] is None else pad_tensors([row[4] for row in rows])
    return pad_rows(rows) | {"img_type_ids": types, "targets": stacked([i[-1] for i in inputs])}


def nlvr2_paired_collate(inputs: Sequence[tuple]) -> Batch:
    return _collate([row for rows, _ in inputs for row in rows], inputs)


def nlvr2_triplet_collate(inputs: Sequence[tuple]) -> Batch:
    return _collate(inputs, inputs)


def nlvr2_paired_eval_collate(inputs: Sequence[tuple]) -> Batch:
    qids, items = without_ids(inputs)
    return nlvr2_paired_collate(items) | {"qids": qids}


def nlvr2_triplet_eval_collate(inputs: Sequence[tuple]) -> Batch:
    qids, items = without_ids(inputs)
    return nlvr2_triplet_collate(items) | {"qids": qids}
