"""The words and captions that a report shows, in memory that does not grow with the captions."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from uniter.evaluation.mlm_tables import fair_baseline
from uniter.evaluation.token_scores import Chunk
from uniter.runtime.limits import evenly_spaced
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
        self.baseline = fair_baseline(names)
        self._spread_indices = set(evenly_spaced(captions, SHOWN_CAPTIONS).tolist())
        self._words: dict[str, list[float]] = {}  # word → count, bits
        self.spread: list[ScoredCaption] = []
        self.most: list[ScoredCaption] = []
        self.least: list[ScoredCaption] = []

    def add(self, chunk: Chunk, words: np.ndarray) -> None:
        """words: (T,), the number of each token's word in its caption."""
        baseline = chunk.nll[self._names.index(self.baseline or "blind")]
        gains = (baseline - chunk.nll[0]) / math.log(2)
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
        mean_gains = np.add.reduceat(gains, firsts[numbers]) / chunk.lens[numbers]
        ranked = numbers[np.argsort(mean_gains)].tolist()
        self.most += map(scored, ranked[-SHOWN_CAPTIONS:])
        self.least += map(scored, ranked[:SHOWN_CAPTIONS])
        self.most = heapq.nlargest(SHOWN_CAPTIONS, self.most, lambda caption: caption.gain)
        self.least = heapq.nsmallest(SHOWN_CAPTIONS, self.least, lambda caption: caption.gain)
        begins = np.diff(words, prepend=-1) != 0
        begins[firsts[numbers]] = True
        self._add_words(chunk.targets.tolist(), gains.tolist(), np.flatnonzero(begins).tolist())

    def _add_words(self, ids: list[int], gains: list[float], word_starts: list[int]) -> None:
        pieces = self._vocabulary.pieces(ids)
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
