"""What a check found, and how it is printed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from uniter.terminal import say

_NAMED = 3
_BINS, _BAR = 10, 30


class Kind(NamedTuple):
    what: str
    fix: str
    is_fatal: bool  # training would fail, or would pair the wrong things


class Findings:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, Kind], int] = defaultdict(int)
        self._examples: dict[tuple[str, Kind], list[str]] = defaultdict(list)
        self.data_warnings: list[str] = []  # warnings about a database as a whole

    def add(self, source: object, kind: Kind, example: str) -> None:
        key = str(source), kind
        self._counts[key] += 1
        if len(self._examples[key]) < _NAMED:
            self._examples[key].append(example)

    def messages(self, fatal: bool) -> list[str]:
        return [
            f"{source}: {kind.what}: {count:,} ({', '.join(self._examples[source, kind])}"
            f"{', ...' if count > _NAMED else ''}). {kind.fix}"
            for (source, kind), count in self._counts.items()
            if kind.is_fatal == fatal
        ] + ([] if fatal else self.data_warnings)


def say_histogram(title: str, tally: Mapping[int, int]) -> None:
    """`tally` has how often each value occurs."""
    if not tally:
        return
    counts = np.bincount(list(tally), list(tally.values())).astype(int)
    low, high = min(tally), max(tally)
    say(f"  {title}: {low} to {high}, mean {np.average(range(high + 1), weights=counts):.1f}")
    step = -(-(high - low + 1) // _BINS)
    bins = {first: int(counts[first : first + step].sum()) for first in range(low, high + 1, step)}
    for first, count in bins.items():
        label = f"{first}-{first + step - 1}" if step > 1 else str(first)
        bar = "#" * -(-count * _BAR // max(bins.values()))
        say(f"  {label:>9}  {bar:<{_BAR}} {count:,}")
