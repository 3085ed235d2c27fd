"""The one mechanism of generation: a target that follows a prefix of text, regions or both."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from uniter_data.batching.packing import Row
from uniter_data.errors import InputError
from uniter_data.storage.image_records import Regions
from uniter_data.vocabulary import Vocabulary


def prefix_row(
    source: Sequence[int],
    target: Sequence[int],
    regions: Regions | None = None,
    marked: bool = False,
) -> Row:
    """Build a row that predicts each token of `target`, after its begin token, from those before.

    The prefix, `source` and `regions`, sees itself in both directions. A lone begin token gives
    the row that generation starts from. With `marked`, the last region is the one asked about.
    """
    fed = max(1, len(target) - 1)
    count = len(regions or ())
    order = np.concatenate(
        [np.zeros(len(source), int), np.arange(1, fed + 1), np.zeros(count, int)]
    )
    extras = {"attention_order": order, "token_types": (order[: len(source) + fed] > 0).astype(int)}
    if marked:
        extras["region_marked"] = np.arange(count) == count - 1
    return Row(
        np.array([*source, *target[:fed]]),
        regions,
        outputs=len(source) + np.arange(fed),
        targets=np.array(target[1:], np.int64),
        extras=extras,
    )


def as_vocabulary(tokenizer: Any) -> Vocabulary:
    """Make a Vocabulary from a Hugging Face tokenizer, or from its name or folder."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    if hasattr(tokenizer, "get_vocab"):
        return Vocabulary.from_tokenizer(tokenizer, tokenizer.name_or_path)
    return Vocabulary.load(tokenizer)


def token_id(vocabulary: Vocabulary, token: int | str) -> int:
    id_ = vocabulary.encoder.id_of(token) if isinstance(token, str) else token
    if id_ is None or not 0 <= id_ < vocabulary.size:
        raise InputError(
            f"The begin token {token!r} is not in {vocabulary.name}. Choose one that is."
        )
    return id_


class TokenLists:
    """Many lists of ids in two flat buffers, which forked workers share."""

    def __init__(self) -> None:
        self._ids, self._ends = array("i"), array("q", [0])

    def extend(self, lists: Iterable[Sequence[int]]) -> None:
        for ids in lists:
            self._ids.extend(ids)
            self._ends.append(len(self._ids))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> list[int]:
        index = range(len(self))[index]
        return self._ids[self._ends[index] : self._ends[index + 1]].tolist()

    @property
    def lens(self) -> np.ndarray:
        return np.diff(self._ends)
