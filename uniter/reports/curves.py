"""Logged figures by step, compact enough for millions of them."""

from array import array
from collections.abc import Iterator, Mapping

import numpy as np


class Curves(Mapping[str, tuple[np.ndarray, np.ndarray]]):
    """From a figure's name to its steps and its values. Of a step's values, the last counts."""

    def __init__(self) -> None:
        self._curves: dict[str, tuple[array, array]] = {}

    def add(self, name: str, step: int, value: float) -> None:
        if name not in self._curves:
            self._curves[name] = array("q"), array("d")
        steps, values = self._curves[name]
        if steps and steps[-1] == step:
            values[-1] = value
        else:
            steps.append(step)
            values.append(value)

    def __getitem__(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        steps, values = self._curves[name]
        return np.asarray(steps), np.asarray(values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._curves)

    def __len__(self) -> int:
        return len(self._curves)
