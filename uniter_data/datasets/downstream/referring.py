"""Referring expressions: which of an image's regions a sentence means."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_tensors
from uniter_data.datasets.base import DetectFeatTxtTokDataset, Index
from uniter_data.datasets.downstream.items import pad_rows
from uniter_data.errors import InputError
from uniter_data.randomness import derive_seed, uniform
from uniter_data.readers.image_keys import KeyMatcher
from uniter_data.storage.image_db import ANNOTATED_RULE, DetectFeatLmdb
from uniter_data.storage.image_records import Regions
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.task_dbs import ReTxtTokLmdb, annotated_key, detected_key

_BOX_TOLERANCE = 0.05  # of the image's side: features are often taken from a resized copy
_REBUILD = "Make the database from these annotations, with `uniter prepare-images --boxes`."


def overlaps(boxes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """IoU (R,) of boxes (R, 4) with truth (4,), as x, y, w, h. A sliver of one pixel is none."""
    ends = np.minimum(boxes[:, :2] + boxes[:, 2:], truth[:2] + truth[2:])
    sides = ends - np.maximum(boxes[:, :2], truth[:2])
    shared = np.where((sides > 1).all(1), sides.prod(1), 0)
    return shared / (boxes[:, 2:].prod(1) + truth[2:].prod() - shared).clip(1e-9)


def referring_row(input_ids: np.ndarray, regions: Regions) -> Row:
    return Row(input_ids, regions, len(input_ids) + np.arange(len(regions)))


def has_annotated_boxes(txt_db: ReTxtTokLmdb, img_db: DetectFeatLmdb) -> bool:
    return any(annotated_key(image_id) in img_db for image_id in txt_db.images)


def check_annotated_boxes(
    img_db: DetectFeatLmdb, key: str, listed: int, places: np.ndarray, boxes: np.ndarray, where: str
) -> None:
    """Check that the stored regions are the annotated boxes, in order, as targets index them.

    places: (n,), among the `listed` annotations. boxes: (n, 4), theirs as fractions x, y, w, h.
    """
    stored, named = img_db.regions(key).boxes[:, :4], f"{key!r} in {img_db.img_dir}"
    is_cut = places.max() < len(stored) == ANNOTATED_RULE.num_bb < listed
    if len(stored) != listed and not is_cut:
        raise InputError(
            f"{where}: its image has {listed} annotated boxes, but {named} has {len(stored)} "
            f"regions in use. {_REBUILD}"
        )
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).clip(0, 1)
    gaps = np.abs(stored[places] - corners).max(1)
    if not gaps.max() <= _BOX_TOLERANCE:
        raise InputError(
            f"{where}: annotated box {places[gaps.argmax()]} is not that region of {named}, so its "
            f"boxes are in another order or from other annotations. {_REBUILD}"
        )


class ReEvalDataset(DetectFeatTxtTokDataset):
    """Items: input_ids, img_feat, img_pos_feat, attn_masks, obj_masks, tgt_box, obj_boxes, sent_id.

    Unless `use_gt_feat`, the boxes are detected ones, under UNITER's keys or the photographs'.
    """

    txt_db: ReTxtTokLmdb
    _noun = "sentence"

    def __init__(
        self, txt_db: ReTxtTokLmdb, img_db: DetectFeatLmdb, use_gt_feat: bool = True
    ) -> None:
        self.use_gt_feat = use_gt_feat
        super().__init__(txt_db, img_db)
        self._features_of = self.image_of
        self.true_boxes = np.zeros((len(txt_db), 4))
        self.image_sizes = np.zeros((len(txt_db), 2))
        self._targets = np.zeros(len(txt_db), np.int64)
        for index, id_ in enumerate(txt_db.caption_ids):
            record, image = txt_db[id_], txt_db.image_of(index)
            try:
                self.true_boxes[index] = record["bbox"]
                self.image_sizes[index] = image["width"], image["height"]
                self._targets[index] = use_gt_feat and image["ann_ids"].index(record["ann_id"])
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(
                    f"The {self.describe(index)} does not agree with images.json ({error!r}). "
                    "Rebuild the database."
                ) from None
        self.label_digest = self.true_boxes.tobytes()
        if use_gt_feat:
            self._check_boxes()

    def _image_index(self) -> tuple[StringTable, np.ndarray]:
        keys, image_of = super()._image_index()
        if self.use_gt_feat:
            return keys, image_of
        images = map(self.txt_db.image_of, np.unique(image_of, return_index=True)[1].tolist())
        return StringTable(map(self._detected_key, images)), image_of

    def _detected_key(self, image: dict) -> str:
        key = detected_key(image["id"])
        return key if key in self.img_db else self._matcher.find(image.get("file_name", "")) or key

    @cached_property
    def _matcher(self) -> KeyMatcher:
        return KeyMatcher(self.img_db, self.img_db.img_dir)

    def _check_boxes(self) -> None:
        order = np.argsort(self.image_of, kind="stable")
        for key, own in zip(self.image_keys, np.split(order, np.bincount(self.image_of).cumsum())):
            listed = len(self.txt_db.image_of(own[0])["ann_ids"])
            fractions = self.true_boxes[own] / np.tile(self.image_sizes[own], 2)
            where = str(self.txt_db.db_dir)
            check_annotated_boxes(self.img_db, key, listed, self._targets[own], fractions, where)

    def pixel_boxes(self, index: int, regions: Regions) -> np.ndarray:
        """Return the regions' boxes (R, 4) as x, y, w, h in pixels."""
        fractions = regions.boxes[:, [0, 1, 4, 5]].astype(np.float32)
        return fractions * np.tile(self.image_sizes[index], 2).astype(np.float32)

    def regions(self, index: int, soft_labels: bool = False) -> Regions:
        own = self.image(self.image_of.item(index), soft_labels)
        if self._features_of is self.image_of:
            return own
        other = self.image(self._features_of.item(index)).features
        return Regions(other.take(np.arange(len(own)), 0, mode="wrap"), own.boxes)

    def with_other_images(self, seed: int) -> "ReEvalDataset":
        """Take the features from random other images. The boxes stay, as they are the answers."""
        shuffled = super().with_other_images(seed)
        shuffled._features_of, shuffled.image_of = shuffled.image_of, self.image_of
        return shuffled

    def row(self, index: int, seed: int) -> Row:
        """Build a row. Among detected boxes, the label is the one that overlaps the truth most."""
        regions = self.regions(index)
        boxes = self.pixel_boxes(index, regions)
        ious = overlaps(boxes.astype(np.float64), self.true_boxes[index])
        row = referring_row(self.framed(self.tokens(index)), regions)
        row.extras = {
            "labels": self._targets[[index]] if self.use_gt_feat else ious.argmax(0, keepdims=True),
            "pixel_boxes": boxes,
            "ious": ious,
        }
        return row

    def _item(self, row: Row, *more: object) -> Item:
        obj_masks = torch.zeros(len(row.regions or ()), dtype=torch.bool)
        return self._make_item(row.input_ids, row.regions, obj_masks, *more)

    def __getitem__(self, index: Index) -> Item:
        position, seed = self._split_index(index)
        row, sent_id = self.row(position, seed), self.caption_id(position)
        return self._item(row, self.true_boxes[position], row.extras["pixel_boxes"], sent_id)


class ReDataset(ReEvalDataset):
    """Items: input_ids, img_feat, img_pos_feat, attn_masks, obj_masks, target (1)."""

    def __init__(self, txt_db: ReTxtTokLmdb, img_db: DetectFeatLmdb) -> None:
        super().__init__(txt_db, img_db)

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        """Build rows whose `draws` are the random numbers that pick the ranking loss's negative."""
        self.request_regions(indices)
        draws = uniform(derive_seed(seed, "wrong region"), indices[:, None, None], np.arange(2))
        rows = [
            referring_row(self.framed(self.tokens(n)), self.regions(n)) for n in indices.tolist()
        ]
        for row, label, drawn in zip(rows, self._targets[indices, None], draws):
            row.extras = {"labels": label, "draws": drawn}
        return rows

    def __getitem__(self, index: Index) -> Item:
        position, seed = self._split_index(index)
        (row,) = self.rows(np.array([position]), seed)
        return self._item(row, torch.from_numpy(row.extras["labels"]))


def _collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return pad_rows(inputs) | {
        "obj_masks": pad_tensors([item[4] for item in inputs], pad=True),
        "txt_lens": [len(item[0]) for item in inputs],
        "num_bbs": [len(item[1]) for item in inputs],
    }


def re_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return _collate(inputs) | {"targets": torch.stack([item[5] for item in inputs])}


def re_eval_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    *_, tgt_box, obj_boxes, sent_ids = zip(*inputs)
    return _collate(inputs) | {"tgt_box": tgt_box, "obj_boxes": obj_boxes, "sent_ids": sent_ids}
