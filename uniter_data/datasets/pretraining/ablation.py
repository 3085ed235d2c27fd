"""Cross-modal input ablation (Frank, Bugliarello and Elliott 2021): what to hide, and the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np

from uniter_data.batching.packing import Row
from uniter_data.datasets.base import RowDataset
from uniter_data.randomness import uniform
from uniter_data.readers.phrases import GroundedPhrase
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_records import Regions
from uniter_data.vocabulary import Vocabulary

_WHOLE_IMAGE = 0.99  # of its area
_ROUNDING = 0.01  # what float16 may add up to, over a grid's cells


@dataclass(slots=True)
class PhraseExample:
    source: GroundedPhrase
    image: str  # its key
    input_ids: np.ndarray  # (L,), with CLS and SEP
    places: np.ndarray  # the phrase's, in `input_ids`
    overlaps: np.ndarray  # (R,): how much each region has of one of the phrase's boxes
    is_whole: np.ndarray  # (R,) bool: the regions that are the whole image
    best_region: int


class Phrases:
    """Phrases, each with the key of its image, ready to be masked."""

    def __init__(
        self,
        phrases: Sequence[tuple[GroundedPhrase, str]],
        img_db: DetectFeatLmdb,
        vocabulary: Vocabulary,
    ) -> None:
        self.img_db, self.mask = img_db, vocabulary.mask
        numbers = {key: n for n, key in enumerate(dict.fromkeys(key for _, key in phrases))}
        self.image_of = np.array([numbers[key] for _, key in phrases])
        total, boxes = np.zeros(img_db.widths[0]), {}
        for key in numbers:
            regions = img_db.regions(key)
            total += regions.features.sum(0, dtype=np.float64)
            boxes[key] = regions.boxes[:, :4].astype(np.float64)
        self.mean_feature = (total / sum(map(len, boxes.values()))).astype(np.float32)
        self.grids = {key for key, own in boxes.items() if _is_grid(own)}
        self.examples = []
        for phrase, key in phrases:
            input_ids, places = _tokens_of(phrase, vocabulary)
            overlaps = _regions_of(phrase.boxes, boxes[key], key in self.grids)
            self.examples.append(PhraseExample(phrase, key, input_ids, places, *overlaps))

    def hidden(self, index: int, condition: str, overlap: float) -> np.ndarray:
        """Bool (R,): the regions that `none`, `object`, `elsewhere` or `all` hides."""
        example = self.examples[index]
        of_object = example.overlaps > overlap
        if condition == "object":
            return of_object
        if condition != "elsewhere":
            return np.full(len(of_object), condition == "all")
        # A region of the whole image lies elsewhere too. Only the others can be exchanged.
        hidden, others = of_object & example.is_whole, np.flatnonzero(~of_object)
        furthest = np.lexsort((uniform(0, index, others), example.overlaps[others]))
        hidden[others[furthest[: of_object.sum() - hidden.sum()]]] = True
        return hidden


def _tokens_of(phrase: GroundedPhrase, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """The caption's ids with CLS and SEP, and the places of all that hold a part of the phrase."""
    text, (start, end) = phrase.text, phrase.span
    ids, before, through = vocabulary.encoder([text, text[:start].rstrip(), text[:end]])
    first, shared = (sum(takewhile(bool, map(eq, ids, part))) for part in (before, through))
    last = min(max(shared + (shared < len(through)), first + 1), len(ids))
    return np.array([vocabulary.cls, *ids, vocabulary.sep]), np.arange(first, last) + 1


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def _shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(M, 4), (N, 4) → (M, N)."""
    low, high = np.maximum(first[:, None], second), np.minimum(first[:, None], second)
    return _areas(np.concatenate([low[..., :2], high[..., 2:]], axis=-1))


def _is_grid(regions: np.ndarray) -> bool:
    """Whether the regions (R, 4), but for one of the whole image, are equal cells that tile it."""
    cells = regions[_areas(regions) < _WHOLE_IMAGE]
    areas = _areas(cells)
    return (
        len(cells) > 1
        and np.allclose(areas, 1 / len(cells), rtol=0.05)
        and _shared_areas(cells, cells).sum() - areas.sum() < _ROUNDING
    )


def _regions_of(
    boxes: np.ndarray, regions: np.ndarray, is_grid: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """For boxes (K, 4) and regions (R, 4): the overlaps (R,), the whole (R,), and the best fit."""
    shared, own, theirs = _shared_areas(regions, boxes), _areas(regions)[:, None], _areas(boxes)
    # A cell is smaller than most objects, so it could never cover half of one.
    overlaps = shared / (np.minimum(own, theirs) if is_grid else theirs)
    fit = shared / (own + theirs - shared)
    return overlaps.max(1).clip(max=1), own[:, 0] >= _WHOLE_IMAGE, int(fit.max(1).argmax())


class _Ablation(RowDataset):
    def __init__(self, phrases: Phrases, condition: str, overlap: float) -> None:
        self.phrases, self.condition, self.overlap = phrases, condition, overlap

    def sizes(self, seed: int) -> np.ndarray:
        return np.array(
            [len(each.input_ids) + len(each.overlaps) for each in self.phrases.examples]
        )

    def describe(self, index: int) -> str:
        return f"text of {self.phrases.examples[index].source.where}"


class WordAblation(_Ablation):
    """The phrase is predicted. A hidden region keeps its box, and gets the mean feature."""

    def row(self, index: int, seed: int) -> Row:
        phrases, example = self.phrases, self.phrases.examples[index]
        regions, input_ids = phrases.img_db.regions(example.image), example.input_ids.copy()
        hidden = phrases.hidden(index, self.condition, self.overlap)
        features = np.where(hidden[:, None], phrases.mean_feature, regions.features)
        input_ids[example.places] = phrases.mask
        targets, extras = (
            example.input_ids[example.places],
            {"counts": np.array([len(example.places)])},
        )
        return Row(
            input_ids, Regions(features, regions.boxes), example.places, targets, extras=extras
        )


class RegionAblation(_Ablation):
    """The phrase's best region is predicted. The object's regions are masked, as in training."""

    reads_labels = False

    def row(self, index: int, seed: int) -> Row:
        phrases, example = self.phrases, self.phrases.examples[index]
        regions = phrases.img_db.regions(example.image, soft_labels=self.reads_labels)
        input_ids, best = example.input_ids.copy(), [example.best_region]
        if self.condition != "none":
            input_ids[example.places if self.condition == "phrase" else slice(1, -1)] = phrases.mask
        masked = phrases.hidden(index, "object", self.overlap)
        masked[best] = True
        extras = {"true_features": regions.features[best]}
        if regions.soft_labels is not None:
            extras["true_labels"] = regions.soft_labels[best]
        return Row(input_ids, regions, len(input_ids) + np.array(best), None, masked, extras)
