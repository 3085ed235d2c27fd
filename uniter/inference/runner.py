"""Encoding users' sentences, and running any number of rows under a token budget."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from uniter.checkpoints.restore import RestoredModel
from uniter.engines.base import Engine
from uniter.execution.device import Compute
from uniter.execution.limits import ModelLimits
from uniter.execution.loader import to_device
from uniter.execution.loop import Loop, Reading
from uniter.inference.images import ImageFinder, ImageLike
from uniter_data import Batch, InputError, Regions, Row, RowDataset, Vocabulary
from uniter_data.files.tables import as_text
from uniter_model import UniterForPretraining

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

    def sentence(
        self, text: str, image: ImageLike, with_masks: bool = False, cuts: bool = False
    ) -> Sentence:
        """Unless `with_masks`, a mask token in `text` is only characters. It `cuts` long text."""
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
        if cuts:
            ids = ids[: self.restored.model.config.max_position_embeddings - 2]
        self.check(Row(self.framed(ids)))
        return Sentence(ids, words, self.images.regions(image))

    def check(self, row: Row) -> None:
        if problem := ModelLimits.of(self.restored.model).row_problem(row):
            raise InputError(f"the sentence {problem}")

    def framed(self, ids: Sequence[int]) -> np.ndarray:
        return np.array([self.vocabulary.cls, *ids, self.vocabulary.sep])

    def map_rows(self, rows: Sequence[Row], run: Callable[[Batch], Sequence[T]]) -> list[T]:
        """`run` gives a result for each row of a batch; they come back in the order of `rows`."""
        reading = Reading(_Listed(rows), self.restored.model, lambda _, batch: run(batch))
        loop = Loop(Engine(), self.compute, self.batch_size, pin=False)
        return loop.whole([reading])[0].each()

    def run_batch(self, batch: Batch, run: Callable[[UniterForPretraining, Batch], T]) -> T:
        """For rows that must stay together."""
        with torch.no_grad(), self.compute.autocast():
            return run(self.restored.model, to_device(batch, self.compute.device))


class _Listed(RowDataset):
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def sizes(self, seed: int) -> np.ndarray:
        return np.array([len(row.input_ids) + len(row.regions or ()) for row in self._rows], int)

    def row(self, index: int, seed: int) -> Row:
        return self._rows[index]
