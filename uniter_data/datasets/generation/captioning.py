"""Captioning an image, or one marked box in it: regions are the prefix, and text the target."""

import os
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from toolz import partition_all

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_id_of, pad_tensors
from uniter_data.datasets.base import DetectFeatTxtTokDataset, Index, RowDataset, region_tensors
from uniter_data.datasets.generation.prefix import TokenLists, as_vocabulary, prefix_row, token_id
from uniter_data.errors import InputError
from uniter_data.readers.image_keys import KeyMatcher
from uniter_data.readers.records import Broken
from uniter_data.readers.visual_genome import Phrase, read_phrases
from uniter_data.storage.array_records import Arrays
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_layout import norm_boxes
from uniter_data.storage.image_records import Regions
from uniter_data.storage.string_table import StringTable

MAX_TARGET_TOKENS = 40
_SAME_BOX_IOU = 0.9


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


def caption_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    """Pad captions and their regions. `need_predict` comes from the lengths, never from ids."""
    tokens, img_feats, img_pos_feats = zip(*inputs)
    lengths = torch.tensor([len(caption) for caption in tokens])
    positions = torch.arange(int(lengths.max()))
    return {
        "text_tokens": pad_tensors(tokens, pad=pad_id_of(inputs)),
        "text_lengths": lengths,
        "need_predict": ((positions > 0) & (positions < lengths[:, None])).long(),
        "img_feat": pad_tensors(img_feats),
        "img_pos_feat": pad_tensors(img_pos_feats),
        "num_bbs": torch.tensor([len(features) for features in img_feats]),
    }


region_caption_collate = caption_collate


def with_box(arrays: Arrays, count: int, corners: np.ndarray) -> Regions:
    """A record's first `count` regions, then one for the box `corners` (4,).

    Its feature is that of a stored region with the same box, in use or not; failing that, the
    mean of the regions in use, weighted by how well they overlap it.
    """
    features, boxes = arrays["features"], arrays["norm_bb"][:, :4].astype(np.float32)
    overlap = np.minimum(boxes[:, 2:], corners[2:]) - np.maximum(boxes[:, :2], corners[:2])
    shared = overlap.clip(0).prod(1)
    areas = (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1) + (corners[2:] - corners[:2]).prod()
    iou = shared / (areas - shared)
    if iou.max() >= _SAME_BOX_IOU:
        feature = features[iou.argmax()]
    else:
        feature = np.average(features[:count].astype(np.float32), 0, iou[:count] + 1e-9)
    return Regions(
        np.concatenate([features[:count], feature[None]], dtype=np.float16),
        np.concatenate([arrays["norm_bb"][:count], norm_boxes(corners[None])], dtype=np.float16),
    )


class RegionCaptionDataset(RowDataset):
    """Items: text_tokens (begin, text, SEP), img_feat and img_pos_feat, whose last row is the box.

    A text too long for `max_len` tokens in all keeps its start. `begin_token` defaults to CLS.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        img_db: DetectFeatLmdb,
        tokenizer: Any,
        begin_token: int | str | None = None,
        max_len: int = MAX_TARGET_TOKENS,
        image_data: str | os.PathLike[str] | None = None,
        skip_broken: bool = False,
    ) -> None:
        self.path, self.img_db, self.max_len = Path(path), img_db, max_len
        vocabulary = as_vocabulary(tokenizer)
        self.begin = vocabulary.cls if begin_token is None else token_id(vocabulary, begin_token)
        self.sep, self.pad = vocabulary.sep, vocabulary.pad
        self.texts, self.keys, self._tokens = StringTable(), StringTable(), TokenLists()
        corners, counts = array("f"), array("i")
        phrases = self._usable(Path(image_data) if image_data else None, skip_broken)
        for chunk in partition_all(4096, phrases):
            self.texts.extend(phrase.text for phrase, _ in chunk)
            self.keys.extend(key for _, key in chunk)
            encoded = vocabulary.encoder([phrase.text for phrase, _ in chunk])
            self._tokens.extend(ids[: max_len - 2] for ids in encoded)
            corners.extend(value for phrase, _ in chunk for value in phrase.corners)
            counts.extend(img_db.count(key) for _, key in chunk)
        if not counts:
            raise InputError(f"{path} holds no Visual Genome regions. Name such a file.")
        self._corners, self._counts = np.array(corners).reshape(-1, 4), np.array(counts)

    def _usable(self, image_data: Path | None, skip_broken: bool) -> Iterator[tuple[Phrase, str]]:
        find, skipped = lru_cache(maxsize=16)(KeyMatcher(self.img_db, self.img_db.img_dir).find), 0
        for row in read_phrases(self.path, image_data):
            if isinstance(row, Phrase):
                if (key := find(row.image)) is not None:
                    yield row, key
                    continue
                row = Broken(row.where, f"its image {row.image!r} is not in {self.img_db.img_dir}")
            if not skip_broken:
                raise InputError(f"{row}. Correct it, or set the option skip_broken.")
            skipped += 1
            self.note = f"{self.path}: {skipped:,} broken regions are left out, such as {row}."

    def __len__(self) -> int:
        return len(self._counts)

    def sizes(self, seed: int) -> np.ndarray:
        return self._tokens.lens + self._counts + 2

    def regions(self, index: int) -> Regions:
        arrays = self.img_db.arrays(self.keys[index], ("features", "norm_bb"))
        return with_box(arrays, self._counts[index], self._corners[index])

    def target(self, index: int) -> list[int]:
        return [self.begin, *self._tokens[index], self.sep]

    def row(self, index: int, seed: int) -> Row:
        return prefix_row((), self.target(index), self.regions(index), marked=True)

    def __getitem__(self, index: Index) -> Item:
        position, _ = self._split_index(index)
        tokens = torch.tensor(self.target(position))
        return Item.of(self.pad, tokens, *region_tensors(self.regions(position)))

    def describe(self, index: int) -> str:
        return f"region {self.texts[index]!r} of image {self.keys[index]!r} in {self.path}"
