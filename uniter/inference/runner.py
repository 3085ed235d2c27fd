"""Encoding users' sentences, and running any number of rows under a token budget."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from uniter.checkpoints.restore import RestoredModel
from uniter.hardware.device import Compute
from uniter.hardware.loader import to_device
from uniter.inference.images import ImageFinder, ImageLike
from uniter.limits import ModelLimits
from uniter_data import Batch, InputError, Regions, Row, Vocabulary, pack_rows
from uniter_data.batching.plan import plan_in_order
from uniter_data.files.tables import as_text

T = TypeVar("T")


@dataclass
class Sentence:
    ids: list[int]  # without CLS and SEP
    words: list[int]  # for each token, the number of its word
    regions: Regions | None


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Says in a message which input was at fault."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


@dataclass
class Runner:
    restored: RestoredModel
    vocabulary: Vocabulary
    images: ImageFinder
    compute: Compute
    batch_size: int

    def sentence(self, text: str, image: ImageLike, with_masks: bool = False) -> Sentence:
        """Unless `with_masks`, a mask token in `text` is only characters."""
        if not as_text(text):
            raise InputError("the sentence is empty. Write one, or remove the line.")
        parts = [as_text(text)]
        if with_masks:
            own = re.escape(self.vocabulary.token(self.vocabulary.mask))
            parts = re.split(rf"\s*(?:\[MASK\]|{own})", parts[0], flags=re.I)
            if len(parts) == 1:
                raise InputError("the sentence has no [MASK]. Put one where a word should go.")
        ids, words = self.vocabulary.encoder.with_words(parts[0])
        for part in parts[1:]:
            ids += [self.vocabulary.mask, *self.vocabulary.encoder([part])[0]]
        if not ids:
            raise InputError("the sentence has no tokens. Write one, or remove the line.")
        self.check(Row(self.framed(ids)))
        return Sentence(ids, words, self.images.regions(image))

    def check(self, row: Row) -> None:
        if problem := ModelLimits.of(self.restored.model).row_problem(row):
            raise InputError(f"the sentence {problem}")

    def framed(self, ids: Sequence[int]) -> np.ndarray:
        return np.array([self.vocabulary.cls, *ids, self.vocabulary.sep])

    def map_rows(self, rows: Sequence[Row], run: Callable[[Batch], Sequence[T]]) -> list[T]:
        """`run` gives a result for each row of a batch; they come back in the order of `rows`."""
        sizes = np.array([len(row.input_ids) + len(row.regions or ()) for row in rows])
        results: list[Any] = [None] * len(rows)
        for indices in plan_in_order(np.arange(len(rows)), sizes, self.batch_size):
            batch = to_device(pack_rows([rows[index] for index in indices]), self.compute.device)
            with torch.no_grad(), self.compute.autocast():
                for index, result in zip(indices, run(batch), strict=True):
                    results[index] = result
        return results
