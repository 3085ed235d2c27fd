"""The words and captions that a report shows, in memory that does not grow with the captions."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from uniter.evaluation.token_scores import Chunk
from uniter.execution.limits import evenly_spaced
from uniter_data import Vocabulary
from uniter_data.batching.gather import starts

SHOWN_CAPTIONS = 12
SHOWN_WORDS = 20
MIN_WORD_COUNT = 5


@dataclass
class ScoredCaption:
    index: int
    gain: float  # mean bits per token
    ids: list[int]
    gains: list[float]
    nll: np.ndarray  # (C, T)
    guesses: np.ndarray  # (C, T, GUESSES)
    probabilities: np.ndarray  # (C, T, GUESSES)


class Highlights:
    """Gains are the image's over `baseline`, which is None where there is no image."""

    def __init__(self, names: Sequence[str], vocabulary: Vocabulary, captions: int) -> None:
        self._names, self._vocabulary = list(names), vocabulary
        self.baseline = (
            None if "image" not in names else "control" if "control" in names else "blind"
        )
        self._spread_indices = set(evenly_spaced(captions, SHOWN_CAPTIONS).tolist())
        self._words: dict[str, list[float]] = {}  # word → count, bits
        self.spread: list[ScoredCaption] = []
        self.most: list[ScoredCaption] = []
        self.least: list[ScoredCaption] = []

    def add(self, chunk: Chunk) -> None:
        gains = (chunk.nll[self._names.index(self.baseline or "blind")] - chunk.nll[0]) / math.log(
            2
        )
        firsts, numbers = starts(chunk.lens), np.flatnonzero(chunk.lens)

        def scored(number: int) -> ScoredCaption:
            span = slice(firsts[number], firsts[number] + chunk.lens[number])
            arrays = (
                array[:, span].copy() for array in (chunk.nll, chunk.guesses, chunk.probabilities)
            )
            ids, own = chunk.targets[span].tolist(), gains[span]
            return ScoredCaption(chunk.first + number, own.mean(), ids, own.tolist(), *arrays)

        self.spread += [
            scored(n) for n in numbers.tolist() if chunk.first + n in self._spread_indices
        ]
        if self.baseline is None or not len(numbers):
            return
        ranked = numbers[
            np.argsort(np.add.reduceat(gains, firsts[numbers]) / chunk.lens[numbers])
        ].tolist()
        self.most += map(scored, ranked[-SHOWN_CAPTIONS:])
        self.least += map(scored, ranked[:SHOWN_CAPTIONS])
        self.most = heapq.nlargest(SHOWN_CAPTIONS, self.most, lambda caption: caption.gain)
        self.least = heapq.nsmallest(SHOWN_CAPTIONS, self.least, lambda caption: caption.gain)
        self._add_words(chunk.targets.tolist(), gains.tolist(), set(firsts.tolist()))

    def _add_words(self, ids: list[int], gains: list[float], caption_starts: set[int]) -> None:
        pieces = list(map(self._vocabulary.piece, ids))
        word_starts = [
            n
            for n, piece in enumerate(pieces)
            if n in caption_starts or not (piece[0].isalnum() and pieces[n - 1][-1].isalnum())
        ]
        for start, end in pairwise([*word_starts, len(pieces)]):
            totals = self._words.setdefault("".join(pieces[start:end]).strip(), [0, 0.0])
            totals[0] += 1
            totals[1] += sum(gains[start:end])

    def ranked_words(self) -> tuple[list[tuple[str, int, float]], int]:
        """(word, count, mean bits) from most gain to least, and the count that a word needs."""
        common = sum(count >= MIN_WORD_COUNT for count, _ in self._words.values())
        needed = MIN_WORD_COUNT if common >= 10 else 1
        words = [(w, int(n), bits / n) for w, (n, bits) in self._words.items() if n >= needed]
        return sorted(words, key=lambda entry: -entry[2]), needed
