"""Image-text retrieval: groups of a true pair and its negatives, and all pairs for ranking."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from uniter_data.batching.gather import concat_ranges, starts
from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch
from uniter_data.datasets.base import CLS_ONLY, DetectFeatTxtTokDataset, Index, RowDataset
from uniter_data.datasets.downstream.items import pad_rows
from uniter_data.errors import InputError
from uniter_data.randomness import derive_seed
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb

Pairs = list[tuple[int, int]]  # each a caption's index and an image's number


class _CaptionsAndImages(DetectFeatTxtTokDataset):
    def pair_rows(self, pairs: Iterable[tuple[int, int]]) -> list[Row]:
        """Build a row for each (caption, image) pair. Rows of one image share its regions."""
        captions, images = zip(*pairs)
        self.request_images(np.array(images))
        texts = {caption: self.framed(self.tokens(caption)) for caption in set(captions)}
        regions = {image: self.image(image) for image in set(images)}
        return [Row(texts[c], regions[i], CLS_ONLY) for c, i in zip(captions, images)]

    def _items(self, pairs: Pairs) -> list[Item]:
        return [self._make_item(row.input_ids, row.regions) for row in self.pair_rows(pairs)]

    @cached_property
    def listed_images(self) -> np.ndarray:
        """(images,): their numbers, in the order of img2txts.json."""
        places = {key: place for place, key in enumerate(self.txt_db.img2txts)}
        return np.argsort([places.get(key, len(places)) for key in self.image_keys], kind="stable")


class ItmRankDataset(_CaptionsAndImages):
    """Items: 1 + 2k of (input_ids, img_feat, img_pos_feat, attn_masks).

    They are the true pair, its caption with k other images, and its image with k of their captions.
    k is `neg_sample_size`, or less where there are too few images.
    """

    def __init__(
        self, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb, neg_sample_size: int = 1
    ) -> None:
        super().__init__(txt_db, img_db)
        if len(self.image_keys) < 2:
            raise InputError(
                f"The captions of {txt_db.db_dir} have a single image, so retrieval has no "
                "negatives. Add images."
            )
        self.neg_sample_size = min(neg_sample_size, len(self.image_keys) - 1)
        if self.neg_sample_size < neg_sample_size:
            self.note = (
                f"{txt_db.db_dir} has only {len(self.image_keys):,} images, so there are "
                f"{self.neg_sample_size} negatives of each kind, not {neg_sample_size}."
            )
        self._by_image = np.argsort(self.image_of, kind="stable")
        self._counts = np.bincount(self.image_of)
        self._firsts = starts(self._counts)

    def true_pair(self, index: int) -> Pairs:
        return [(index, self.image_of.item(index))]

    def with_other_image(self, index: int, seed: int) -> Pairs:
        drawn = self._draw(len(self.image_keys), self.image_of[index], 1, seed, index, 0)
        return [(index, image) for image in drawn.tolist()]

    def with_other_caption(self, index: int, seed: int) -> Pairs:
        image = self.image_of.item(index)
        own = self._firsts[image], self._counts[image]
        drawn = self._draw(len(self.image_of), *own, seed, index, 1)
        return [(caption, image) for caption in self._by_image[drawn].tolist()]

    def _draw(self, total: int, first_own: int, own: int, *seed: int) -> np.ndarray:
        """Distinct numbers below `total`, outside the `own` ones that begin at `first_own`."""
        drawn = np.random.default_rng(seed).choice(total - own, self.neg_sample_size, False)
        return drawn + own * (drawn >= first_own)

    def groups(self, index: int, seed: int) -> list[Pairs]:
        """Return an example's groups of pairs, each a true pair followed by its negatives."""
        negatives = self.with_other_image(index, seed) + self.with_other_caption(index, seed)
        return [self.true_pair(index) + negatives]

    def trained_negatives(self, group: Pairs) -> int:
        return len(group) - 1

    def sizes(self, seed: int) -> np.ndarray:
        """Estimate each example's tokens, as if its negatives were as long as its true pair."""
        return self.row_lens() * sum(map(len, self.groups(0, 0)))

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        """`after_true` counts back to the group's true row. `targets` has a 1 for each loss."""
        groups = [group for index in indices.tolist() for group in self.groups(index, seed)]
        rows = self.pair_rows(pair for group in groups for pair in group)
        places = concat_ranges(0, np.array([len(group) for group in groups]))
        for row, place in zip(rows, places[:, None]):
            row.extras = {"after_true": place}
        for first, group in zip(np.flatnonzero(places == 0).tolist(), groups):
            rows[first].targets = np.ones(self.trained_negatives(group), np.float32)
        return rows

    def __getitem__(self, index: Index) -> list[Item] | PaddedBatch:
        return self._items(self.groups(*self._split_index(index))[0])


class HardNegativeGroups(ItmRankDataset):
    """For the trainer: an example is a group of each kind, about two unrelated captions."""

    def __init__(
        self, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb, neg_sample_size: int, hard_size: int
    ) -> None:
        super().__init__(txt_db, img_db, neg_sample_size)
        self.hard_size, self._partners = hard_size, (-1, self._by_image)

    def groups(self, index: int, seed: int) -> list[Pairs]:
        if self._partners[0] != seed:
            generator = np.random.default_rng(derive_seed(seed, "partners"))
            self._partners = seed, generator.permutation(len(self.image_of))
        other = self._partners[1].item(index)
        return [
            self.true_pair(index) + self.with_other_image(index, seed),
            self.true_pair(other) + self.with_other_caption(other, seed),
        ]

    def trained_negatives(self, group: Pairs) -> int:
        return min(self.hard_size, len(group) - 1)


class ItmRankDatasetHardNegFromText(ItmRankDataset):
    """An item is a whole batch: the true pair, then its caption with other images."""

    def groups(self, index: int, seed: int) -> list[Pairs]:
        return [self.true_pair(index) + self.with_other_image(index, seed)]

    def __getitem__(self, index: Index) -> PaddedBatch:
        return pad_rows(self._items(self.groups(*self._split_index(index))[0]))


class ItmRankDatasetHardNegFromImage(ItmRankDatasetHardNegFromText):
    """An item is a whole batch: the true pair, then its image with other images' captions."""

    def groups(self, index: int, seed: int) -> list[Pairs]:
        return [self.true_pair(index) + self.with_other_caption(index, seed)]


class ItmValDataset(_CaptionsAndImages):
    """An item is a whole batch: a caption with its image and the next ones of `all_img_ids`."""

    def __init__(
        self, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb, mini_batch_size: int = 400
    ) -> None:
        super().__init__(txt_db, img_db)
        self.bs = min(mini_batch_size, len(self.image_keys))
        self.all_img_ids = [self.image_keys[number] for number in self.listed_images.tolist()]
        self.place_of = self.listed_images.argsort()[self.image_of]  # each caption's, among them

    def _batch(self, index: int, images: np.ndarray) -> PaddedBatch:
        return pad_rows(self._items([(index, image) for image in images.tolist()]))

    def __getitem__(self, index: Index) -> PaddedBatch | list[PaddedBatch]:
        position, _ = self._split_index(index)
        places = self.place_of[position] + np.arange(self.bs)
        return self._batch(position, self.listed_images.take(places, mode="wrap"))


class ItmEvalDataset(ItmValDataset):
    """An item is a list of batches: a caption with all of `all_img_ids`."""

    def __getitem__(self, index: Index) -> list[PaddedBatch]:
        position, _ = self._split_index(index)
        firsts = range(0, len(self.listed_images), self.bs)
        return [self._batch(position, self.listed_images[n : n + self.bs]) for n in firsts]


class ImagesWithCaptions(RowDataset):
    """An example is an image with every caption, so that its regions are read and embedded once.

    With `gallery.bs` below the number of images, only with those that have it among their next.
    With `is_chosen` (images, captions), only with those.
    """

    is_divisible = True

    def __init__(self, gallery: ItmValDataset, is_chosen: np.ndarray | None = None) -> None:
        self.gallery, self._is_chosen = gallery, is_chosen
        self._lens = gallery.txt_db.caption_lens + 2
        self._by_length = np.argsort(self._lens, kind="stable")  # so that a pass pads little
        self._starts = starts(self._lens)
        self._tokens = np.concatenate(
            [gallery.framed(gallery.tokens(index)) for index in range(len(self._lens))]
        )

    def __len__(self) -> int:
        return len(self.gallery.all_img_ids)

    def _captions(self, place: int) -> np.ndarray:
        if self._is_chosen is not None:
            return self._by_length[self._is_chosen[place, self._by_length]]
        behind = (place - self.gallery.place_of[self._by_length]) % len(self)
        return self._by_length[behind < self.gallery.bs]

    @cached_property
    def _sizes(self) -> np.ndarray:
        regions = self.gallery.region_counts[self.gallery.listed_images]
        return np.array([(self._lens[self._captions(n)] + r).sum() for n, r in enumerate(regions)])

    def sizes(self, seed: int) -> np.ndarray:
        return self._sizes

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        return [row for place in indices.tolist() for row in self._rows_of(place)]

    def _rows_of(self, place: int) -> list[Row]:
        """`is_own` is (1, captions) for the example, and `captions` has each row's index."""
        captions, is_own = self._captions(place), (self.gallery.place_of == place)[None]
        regions = self.gallery.image(self.gallery.listed_images.item(place))
        none = {"captions": captions[:0], "is_own": is_own[:0]}
        rows = [
            Row(self._tokens[start : start + length], regions, CLS_ONLY, None, None, none, place)
            for start, length in zip(self._starts[captions].tolist(), self._lens[captions].tolist())
        ]
        rows[0].extras = {"captions": captions, "is_own": is_own}
        return rows

    def describe(self, index: int) -> str:
        return f"image {self.gallery.all_img_ids[index]!r} with {self.gallery.txt_db.db_dir}"


def itm_rank_collate(inputs: Sequence[Sequence[tuple]]) -> PaddedBatch:
    return pad_rows([row for group in inputs for row in group]) | {"sample_size": len(inputs[0])}


def itm_val_collate(inputs: Sequence[PaddedBatch]) -> PaddedBatch:
    if len(inputs) != 1:
        raise ValueError("An item of this dataset is a whole batch, so use a batch size of 1.")
    return inputs[0]


itm_rank_hn_collate = itm_eval_collate = itm_val_collate
