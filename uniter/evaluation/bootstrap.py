"""The 95% percentile bootstrap behind every interval.

Images are resampled, not examples or tokens, because those of one image are not independent.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
BITS_IN_A_NAT = 1 / math.log(2)
_SEED_DRAWS = 50  # for each resample, as Student's tails are long


def drawn_images(
    count: int, resamples: int, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Each resample's image numbers (count,), drawn with replacement. One image allows none."""
    for _ in range(resamples if count > 1 else 0):
        yield generator.integers(count, size=count)


def interval(values: ArrayLike) -> list[float] | None:
    return np.percentile(np.asarray(values), [2.5, 97.5]).tolist() if np.size(values) else None


class Estimate(NamedTuple):
    """A figure with its 95% interval, which is None where there is too little to resample."""

    value: float
    low: float | None
    high: float | None

    def in_bits(self, name: str = "bits_per_token") -> dict[str, float | None]:
        """Convert a difference in nats, for metrics.json."""
        bits = (None if nats is None else nats * BITS_IN_A_NAT for nats in self)
        return dict(zip((name, "low", "high"), bits))


def _estimate(
    value: float, resampled: np.ndarray, runs: Sequence[np.ndarray], generator: np.random.Generator
) -> Estimate:
    """Widen the `resampled` values (RESAMPLES,) by the error of the mean of each of `runs` (n,).

    That error is drawn from Student's t, as resampling three runs would understate it by over half.
    """
    for each in (each for each in runs if len(each) > 1 and resampled.size):
        errors = generator.standard_t(len(each) - 1, (_SEED_DRAWS, RESAMPLES))
        resampled = resampled + errors * each.std(ddof=1) / math.sqrt(len(each))
    return Estimate(float(value), *(interval(resampled) or (None, None)))


def difference_over_seeds(ours: np.ndarray, theirs: np.ndarray, is_paired: bool) -> Estimate:
    """The difference of two groups' means, from one figure for each of their runs (n,)."""
    value = ours.mean() - theirs.mean()
    resampled = np.full(RESAMPLES if min(len(ours), len(theirs)) > 1 else 0, value)
    runs = [ours - theirs] if is_paired else [ours, theirs]
    return _estimate(value, resampled, runs, np.random.default_rng(0))


class ImageSums:
    """Scores summed by image, in C rows: one for each run under each condition.

    Add all scores before asking for any figure.
    """

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, images: np.ndarray, scores: np.ndarray, counts: ArrayLike = 1) -> None:
        """images: (N,). scores: (C, N), each the sum over its `counts` (N,) tokens."""
        counts = np.broadcast_to(counts, images.shape)
        self._parts.append(_by_image(images, np.vstack([counts, scores])))

    @cached_property
    def _table(self) -> np.ndarray:
        """(1 + C, images), with the counts first."""
        images, sums = zip(*self._parts)
        return _by_image(np.concatenate(images), np.hstack(sums))[1]

    @property
    def count(self) -> int:
        return int(self._table[0].sum())

    def means(self, rows: Sequence[int]) -> np.ndarray:
        return self._table[1:][list(rows)].sum(1) / self.count

    def mean(self, rows: Sequence[int]) -> Estimate:
        """The mean over runs. Its interval covers the choice of images, and of seeds."""
        (resampled, generator), each = self._resampled, self.means(rows)
        return _estimate(each.mean(), resampled[rows].mean(0), [each], copy.deepcopy(generator))

    def difference(
        self,
        rows: Sequence[int],
        baseline: Sequence[int],
        is_paired: bool = True,
        by_run: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Estimate:
        """Both sides get the same images. With `is_paired`, they also list the same seeds.

        `by_run` has each side's figures (runs,), where a row holds only their mean.
        """
        resampled, generator = self._resampled
        ours, theirs = by_run or (self.means(rows), self.means(baseline))
        return _estimate(
            ours.mean() - theirs.mean(),
            resampled[rows].mean(0) - resampled[baseline].mean(0),
            [ours - theirs] if is_paired else [theirs, ours],
            copy.deepcopy(generator),
        )

    @cached_property
    def _resampled(self) -> tuple[np.ndarray, np.random.Generator]:
        """Each row's mean in each resample (C, RESAMPLES), and the generator to go on with."""
        generator, (rows, images) = np.random.default_rng(0), self._table.shape
        draws = drawn_images(images, RESAMPLES, generator)
        sums = np.array([self._table @ np.bincount(drawn, minlength=images) for drawn in draws])
        sums = sums.reshape(-1, rows).T
        return sums[1:] / sums[0], generator


def _by_image(images: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct `images`, and the sums of values (C, N) for each."""
    distinct, number = np.unique(images, return_inverse=True)
    return distinct, np.stack([np.bincount(number, row, len(distinct)) for row in values])
