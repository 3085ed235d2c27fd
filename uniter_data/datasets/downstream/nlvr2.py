"""NLVR2: a sentence about two images."""

import copy
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_tensors
from uniter_data.datasets.base import CLS_ONLY, Index, TxtTokDataset
from uniter_data.datasets.downstream.items import WithIds, collate_with_ids, pad_rows, stacked
from uniter_data.datasets.downstream.labelled import UNLABELLED
from uniter_data.errors import InputError
from uniter_data.randomness import uniform
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_records import Regions
from uniter_data.storage.joined_images import joined, select_pairs
from uniter_data.storage.task_dbs import index_pairs
from uniter_data.storage.text_db import TxtTokLmdb, keys_in


def nlvr2_rows(
    input_ids: np.ndarray, images: Sequence[Regions], is_paired: bool, use_img_type: bool
) -> list[Row]:
    """Build one row, or two if paired. input_ids: (L,), with CLS and SEP. images: left, right."""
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
    _noun = "example"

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
        self._images = select_pairs({0: img_db, 1: img_db}, self.pairs)
        for number in np.flatnonzero(self._images.is_absent)[:1].tolist():
            place = 0 if self._images.parts[0].is_absent[number] else 1
            side, key = ("first", "second")[place], keys_in(self.pairs[number])[place]
            example = self.describe(int((self.pair_of == number).argmax()))
            raise InputError(
                f"The {side} image of the {example}, {key!r}, is not in {img_db.img_dir}. Add it, "
                "or run `uniter prepare-task nlvr2` with --img_db to leave such examples out."
            )
        targets = [txt_db[id_].get("target") for id_ in txt_db.caption_ids]
        if odd := [n for n, target in enumerate(targets) if target not in (0, 1, None)]:
            raise InputError(
                f"The target of the {self.describe(odd[0])} is not 1, 0 or nil. Rebuild it."
            )
        self.labels = np.array([UNLABELLED if t is None else t for t in targets], np.int64)
        self.is_labelled = self.labels != UNLABELLED
        self.label_digest = self.labels.astype(np.int8).tobytes()
        # NLVR2's identifiers are split-set-pair-sentence. Other data tells by its pairs and words.
        matches = [re.fullmatch(r"(.+-\d+)-\d+-(\d+)", id_) for id_ in txt_db.caption_ids]
        sets = [match[1] if match else str(pair) for match, pair in zip(matches, self.pair_of)]
        sentences = [
            f"{match[1]}-{match[2]}" if match else str(txt_db.tokens(index))
            for index, match in enumerate(matches)
        ]
        self.set_of = np.unique(sets, return_inverse=True)[1]
        self.sentence_of = np.unique(sentences, return_inverse=True)[1]

    def image_keys_of(self, index: int) -> list[str]:
        return keys_in(self.pairs[self.pair_of.item(index)])

    def row_lens(self) -> np.ndarray:
        text = (self.txt_db.caption_lens + 2) * (1 + self.is_paired)
        return text + self._images.counts[self.pair_of]

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        self._images.request(self.pair_of[indices])
        return [row for index in indices.tolist() for row in self._rows_of(index)]

    def _rows_of(self, index: int) -> list[Row]:
        images = [part.regions(self.pair_of.item(index)) for part in self._images.parts]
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

    def _parts(self, index: Index) -> tuple[list[Item], int | None]:
        position, _ = self._split_index(index)
        rows, label = self._rows_of(position), self.labels.item(position)
        types = [None if r.region_types is None else torch.from_numpy(r.region_types) for r in rows]
        items = [self._make_item(r.input_ids, r.regions, kinds) for r, kinds in zip(rows, types)]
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


def _collate(rows: Sequence[tuple], inputs: Sequence[tuple]) -> PaddedBatch:
    types = None if rows[0][4] is None else pad_tensors([row[4] for row in rows])
    return pad_rows(rows) | {"img_type_ids": types, "targets": stacked([i[-1] for i in inputs])}


def nlvr2_paired_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return _collate([row for rows, _ in inputs for row in rows], inputs)


def nlvr2_triplet_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return _collate(inputs, inputs)


def nlvr2_paired_eval_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return collate_with_ids(nlvr2_paired_collate, inputs)


def nlvr2_triplet_eval_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return collate_with_ids(nlvr2_triplet_collate, inputs)
