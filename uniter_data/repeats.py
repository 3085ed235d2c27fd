"""Finding repeated pairs, and captions that stand on very many images. A row takes 16 bytes."""

from array import array
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np


class Repeats:
    def __init__(self, unknown_token: int | None) -> None:
        self._unknown_token = unknown_token
        self._texts, self._images = array("q"), array("q")

    def __len__(self) -> int:
        return len(self._texts)

    def add(self, input_ids: list[int], image: Hashable, text: Callable[[], Any]) -> None:
        """Add a row. Texts are compared by their tokens, and by `text()` if one is unknown."""
        if self._unknown_token in input_ids:
            self._texts.append(hash((*input_ids, text())))
        else:  # rows without a text share no caption
            self._texts.append(hash(tuple(input_ids) or (None, image)))
        self._images.append(hash(image))

    def count(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two (rows,): whether a row repeats a pair, and how many images its text has."""
        texts, images = np.asarray(self._texts), np.asarray(self._images)
        order = np.lexsort((images, texts))
        is_new_text = _differs_from_the_last(texts[order])
        is_new_pair = is_new_text | _differs_from_the_last(images[order])
        text_numbers = np.cumsum(is_new_text) - 1
        is_repeat, spread = np.empty(len(self), bool), np.empty(len(self), np.int32)
        is_repeat[order] = ~is_new_pair
        spread[order] = np.bincount(text_numbers[is_new_pair])[text_numbers]
        return is_repeat, spread


def _differs_from_the_last(values: np.ndarray) -> np.ndarray:
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs
