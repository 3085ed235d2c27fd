"""What all datasets share: captions, their images, and the interface that the trainer uses."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from uniter_data.batching.packing import Row, box_features
from uniter_data.batching.padding import Item
from uniter_data.errors import InputError
from uniter_data.randomness import derive_seed, fresh_seed, uniform
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_layout import check_region_count
from uniter_data.storage.image_records import Regions, SelectedImages
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.text_db import TxtTokLmdb

Index = int | tuple[int, int]  # an index, or an index with the seed of its random draws
CLS_ONLY = np.array([0])  # the `outputs` of a row that is scored at its CLS token


class RowDataset(Dataset):
    """A dataset that the trainer can batch. All of its randomness comes from `seed`."""

    note: str | None = None  # what was left out, for the start of a run's log
    label_digest = b""  # of any labels, so that a run is not resumed on other ones
    masking_digest = b""  # likewise, of any masking that is not UNITER's
    is_divisible = False  # whether its task cuts an example's rows to any budget

    def __len__(self) -> int:
        return len(self.sizes(0))

    def sizes(self, seed: int) -> np.ndarray:
        """(N,): the tokens that each example takes, with CLS, SEP and regions."""
        raise NotImplementedError

    def largest_sizes(self) -> np.ndarray:
        """(N,): the most that `sizes` can give, where it depends on the seed."""
        return self.sizes(0)

    def size_reader(self, seed: int) -> Callable[[int, int], np.ndarray]:
        """Return a function that gives `sizes[first:end]`. Override it if `sizes` is huge."""
        sizes = self.sizes(seed)
        return lambda first, end: sizes[first:end]

    def row_bounds(self) -> dict[str, int]:
        """The most that a batch's `max_txt_len` and `max_num_bb` can be, where that is known."""
        return {}

    def in_row_order(self, indices: np.ndarray) -> np.ndarray:
        """`indices` in an order that `rows` keeps."""
        return indices

    def row(self, index: int, seed: int) -> Row:
        raise NotImplementedError

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        """Override this in place of `row` to prepare a whole batch at once."""
        return [self.row(index, seed) for index in indices.tolist()]

    def seen_tokens(self) -> set[int]:
        """Every id that is read or predicted. This reads the whole dataset."""
        seen: set[int] = set()
        for index in range(len(self)):
            for row in self.rows(np.array([index]), 0):
                seen.update(
                    row.input_ids.tolist(), () if row.targets is None else row.targets.tolist()
                )
        return seen

    def describe(self, index: int) -> str:
        """Names an example in a message."""
        return f"example {index}"

    def _split_index(self, index: Index) -> tuple[int, int]:
        index, seed = index if isinstance(index, tuple) else (index, fresh_seed())
        return range(len(self))[index], seed


class TxtTokDataset(RowDataset):
    """Captions alone. An item is the text record."""

    _noun = "caption"  # what messages call an example

    def __init__(self, txt_db: TxtTokLmdb) -> None:
        self.txt_db = txt_db

    @cached_property
    def ids(self) -> list[str]:
        return list(self.txt_db.caption_ids)

    @cached_property
    def lens(self) -> list[int]:
        return (self.row_lens() - 2).tolist()

    @property
    def _follows_ids(self) -> bool:
        """Whether `ids` has been built as a list, which a user's subclass may have changed."""
        return "ids" in vars(self)

    def __len__(self) -> int:
        return len(self.ids) if self._follows_ids else len(self.txt_db)

    def __getitem__(self, index: Any) -> Any:
        return self.txt_db[self.caption_id(self._split_index(index)[0])]

    def caption_id(self, index: int) -> str:
        return self.ids[index] if self._follows_ids else self.txt_db.caption_ids[index]

    def tokens(self, index: int) -> list[int]:
        """The caption's ids, without CLS and SEP."""
        if self._follows_ids:
            return self.txt_db[self.ids[index]]["input_ids"]
        return self.txt_db.tokens(index)

    def seen_tokens(self) -> set[int]:
        return {self.txt_db.sep} | {id_ for n in range(len(self)) for id_ in self.tokens(n)}

    def framed(self, tokens: Iterable[int]) -> np.ndarray:
        """`tokens` between CLS and SEP."""
        return np.array([self.txt_db.cls_, *tokens, self.txt_db.sep])

    def regions(self, index: int) -> Regions | None:
        return None

    def request_regions(self, indices: np.ndarray) -> None:
        """Begin to read these captions' images, as `regions` is about to be called."""

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        self.request_regions(indices)
        return super().rows(indices, seed)

    def sizes(self, seed: int) -> np.ndarray:
        return self.row_lens()

    def row_bounds(self) -> dict[str, int]:
        return {"max_txt_len": int(self.txt_db.caption_lens.max()) + 2}

    def row_lens(self) -> np.ndarray:
        """(N,): each caption's length with CLS, SEP and its own image's regions."""
        return self.txt_db.caption_lens + 2

    def describe(self, index: int) -> str:
        return f"{self._noun} {self.caption_id(index)!r} of {self.txt_db.db_dir}"

    def _make_item(self, input_ids: np.ndarray, regions: Regions | None, *more: object) -> Item:
        """Build an item: input_ids (L,) or (k, L), any features and boxes, attn_masks, `more`."""
        attn_masks = torch.ones(input_ids.shape[-1] + len(regions or ()), dtype=torch.long)
        image = region_tensors(regions) if regions else ()
        return Item.of(self.txt_db.pad, torch.from_numpy(input_ids), *image, attn_masks, *more)


class DetectFeatTxtTokDataset(TxtTokDataset):
    """Captions with their images. An item is the text record; subclasses add the rest."""

    def __init__(self, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb) -> None:
        super().__init__(txt_db)
        self.img_db = img_db
        txt_db.check_goes_with(img_db.img_dir)
        self.image_keys, self.image_of = self._image_index()
        self._selected_images = self._select_images()
        if absent := np.flatnonzero(self._selected_images.is_absent).tolist():
            caption = self.describe(int((self.image_of == absent[0]).argmax()))
            raise InputError(
                f"The {caption} names the image {self.image_keys[absent[0]]!r}, which is not in "
                f"{img_db.img_dir} ({len(absent):,} of {len(self.image_keys):,} are absent). "
                "Name the matching image database, or run `uniter prepare-text` with --img_db."
            )
        self.region_counts = self._selected_images.counts
        if len(self.region_counts):
            largest = int(self.region_counts.argmax())
            name = f"{img_db.img_dir}: image {self.image_keys[largest]!r}"
            check_region_count(self.region_counts.item(largest), name)

    def _image_index(self) -> tuple[StringTable, np.ndarray]:
        return self.txt_db.image_index

    def _select_images(self) -> SelectedImages:
        return self.img_db.select(self.image_keys)

    def image(self, number: int, soft_labels: bool = False) -> Regions:
        """The regions of `image_keys[number]`."""
        return self._selected_images.regions(number, soft_labels)

    def request_images(self, numbers: np.ndarray, soft_labels: bool = False) -> None:
        """Begin to read these of `image_keys`. A disk serves many requests at once far faster."""
        self._selected_images.request(numbers, soft_labels)

    def request_regions(self, indices: np.ndarray, soft_labels: bool = False) -> None:
        if not self._follows_ids:
            self.request_images(self.image_of[indices], soft_labels)

    def regions(self, index: int, soft_labels: bool = False) -> Regions:
        if self._follows_ids:
            return self.img_db.regions(self.txt_db[self.ids[index]]["img_fname"], None, soft_labels)
        return self.image(self.image_of.item(index), soft_labels)

    def other_images(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """For each caption, the number of a random image that is not its own."""
        others = len(self.image_keys) - 1
        drawn = (uniform(derive_seed(seed, "other image"), indices) * others).astype(np.int32)
        return drawn + (drawn >= self.image_of[indices])

    def with_other_images(self, seed: int) -> Self:
        """The same captions, each with a random image that is not its own."""
        shuffled = object.__new__(type(self))
        vars(shuffled).update({k: v for k, v in vars(self).items() if k not in ("ids", "lens")})
        shuffled.image_of = self.other_images(np.arange(len(self.image_of)), seed)
        return shuffled

    def row_lens(self) -> np.ndarray:
        return self.txt_db.caption_lens + 2 + self.region_counts[self.image_of]

    def row_bounds(self) -> dict[str, int]:
        return super().row_bounds() | {"max_num_bb": int(self.region_counts.max())}

    def _get_img_feat(self, fname: str) -> tuple[Tensor, Tensor, int]:
        """Float32 features (R, d), boxes (R, 7), and R."""
        regions = self.img_db.regions(fname)
        return *region_tensors(regions), len(regions)


def region_tensors(regions: Regions) -> tuple[Tensor, Tensor]:
    """Float32 features (R, d) and boxes (R, 7)."""
    features = torch.from_numpy(regions.features.copy()).float()
    return features, torch.from_numpy(box_features(regions.boxes))


def joint_bounds(bounds: Sequence[dict[str, int]]) -> dict[str, int]:
    """Combine several datasets' `row_bounds`. A bound that one of them lacks is dropped."""
    known = (name for name in bounds[0] if all(name in each for each in bounds))
    return {name: max(each[name] for each in bounds) for name in known}


def get_ids_and_lens(txt_db: TxtTokLmdb) -> tuple[list[int], list[str]]:
    """The captions' lengths and ids, in that order."""
    return txt_db.caption_lens.tolist(), list(txt_db.caption_ids)


class ConcatDatasetWithLens(ConcatDataset, RowDataset):
    """Several datasets as one, with their `lens` joined."""

    datasets: list[Any]

    @property
    def lens(self) -> list[int]:
        return [length for dataset in self.datasets for length in dataset.lens]

    @property
    def ids(self) -> list[str]:
        return [id_ for dataset in self.datasets for id_ in dataset.ids]

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):
            return super().__getitem__(index)
        index, seed = self._split_index(index)
        part, local = self._locate(index)
        return self.datasets[part][int(local), seed + int(part)]

    def new_epoch(self) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "new_epoch"):
                dataset.new_epoch()

    def sizes(self, seed: int) -> np.ndarray:
        return np.concatenate(
            [dataset.sizes(seed + part) for part, dataset in enumerate(self.datasets)]
        )

    def seen_tokens(self) -> set[int]:
        return {id_ for dataset in self.datasets for id_ in dataset.seen_tokens()}

    def largest_sizes(self) -> np.ndarray:
        return np.concatenate([dataset.largest_sizes() for dataset in self.datasets])

    def row_bounds(self) -> dict[str, int]:
        return joint_bounds([dataset.row_bounds() for dataset in self.datasets])

    @property
    def label_digest(self) -> bytes:  # type: ignore[override]
        return b"".join(dataset.label_digest for dataset in self.datasets)

    def in_row_order(self, indices: np.ndarray) -> np.ndarray:
        return indices[np.argsort(self._locate(indices)[0], kind="stable")]

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        """Return the rows, grouped by the dataset that they come from."""
        parts, local = self._locate(indices)
        return [
            row
            for part in np.unique(parts).tolist()
            for row in self.datasets[part].rows(local[parts == part], seed + part)
        ]

    def describe(self, index: int) -> str:
        part, local = self._locate(index)
        return self.datasets[part].describe(int(local))

    def _locate(self, indices: int | Sequence[int] | np.ndarray) -> tuple[Any, Any]:
        parts = np.searchsorted(self.cumulative_sizes, indices, side="right")
        return parts, indices - np.array([0, *self.cumulative_sizes])[parts]
