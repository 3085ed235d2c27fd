"""Encoding users' sentences, and running any number of rows under a token budget."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from uniter.checkpoints.restore import RestoredModel
from uniter.distributed.base import Engine
from uniter.inference.images import ImageFinder, ImageLike
from uniter.runtime.device import Compute
from uniter.runtime.limits import ModelLimits
from uniter.runtime.loader import to_device
from uniter.runtime.loop import EvalJob, Loop
from uniter_data import Batch, InputError, Regions, Row, RowDataset, Vocabulary
from uniter_data.datasets.downstream.prompt_template import TEXT
from uniter_data.datasets.downstream.prompts import Prompt
from uniter_data.readers.columns import as_text
from uniter_model import UniterForPretraining

T = TypeVar("T")


@dataclass
class Sentence:
    ids: list[int]  # without CLS and SEP
    words: list[int]  # for each token, the number of its word
    regions: Regions | None
    image: ImageLike = None  # as it was given in Python, for pictures of the results

    @property
    def boxes(self) -> np.ndarray:
        """(R, 4): x1, y1, x2, y2 as fractions of the image."""
        return np.zeros((0, 4)) if self.regions is None else self.regions.boxes[:, :4]


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Put `where` before the message of any InputError that the block raises."""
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
        self,
        text: str,
        image: ImageLike | Sequence[ImageLike],
        with_masks: bool = False,
        cuts: bool = False,
        may_be_empty: bool = False,
    ) -> Sentence:
        """Tokenize a text, and find its image's regions.

        [MASK] is the mask token only `with_masks`. Text that is too long is refused, unless `cuts`.
        """
        if isinstance(text, Mapping):
            raise InputError("a dict fills the braces of a prompt, and there is none. Pass a text.")
        if not (as_text(text) or may_be_empty):
            raise InputError("the sentence is empty. Write one, or remove the line.")
        encoder, mask = self.vocabulary.encoder, self.vocabulary.mask
        if with_masks:
            ids, words = (
                encoder.with_masks(as_text(text), self.vocabulary.token(mask), mask),
                list[int](),
            )
            if mask not in ids:
                raise InputError("the sentence has no [MASK]. Put one where a word should go.")
        else:
            ids, words = encoder.with_words(as_text(text))
        if not (ids or may_be_empty):
            raise InputError("the sentence has no tokens. Write one, or remove the line.")
        if cuts:
            ids = ids[: self.restored.model.config.max_position_embeddings - 2]
        self.check(Row(self.framed(ids)))
        return Sentence(ids, words, self.images.regions(image))

    def prompted(
        self, prompt: Prompt, text: str | Mapping[str, Any], image: ImageLike | Sequence[ImageLike]
    ) -> Sentence:
        """Fill a prompt with a text, or with a dict of its columns."""
        fields = text if isinstance(text, Mapping) else {TEXT: text}
        ids, _ = prompt.filled(fields, self.restored.model.config.max_position_embeddings)
        return Sentence(ids, [], self.images.regions(image))

    def check(self, row: Row) -> None:
        if problem := ModelLimits.of(self.restored.model).row_problem(row):
            raise InputError(f"the sentence {problem}")

    def framed(self, ids: Sequence[int]) -> np.ndarray:
        return np.array([self.vocabulary.cls, *ids, self.vocabulary.sep])

    def map_rows(self, rows: Sequence[Row], run: Callable[[Batch], Sequence[T]]) -> list[T]:
        """`run` gives a result for each row of a batch; they come back in the order of `rows`."""
        return self.map_examples([[row] for row in rows], run)

    def map_examples(
        self, examples: Sequence[Sequence[Row]], run: Callable[[Batch], Sequence[T]]
    ) -> list[T]:
        """The same, where each result comes from several rows, which stay in one batch."""
        job = EvalJob(_Listed(examples), self.restored.model, lambda _, batch: run(batch))
        loop = Loop(Engine(), self.compute, self.batch_size, pin=False)
        return loop.whole([job])[0].each()

    def run_batch(self, batch: Batch, run: Callable[[UniterForPretraining, Batch], T]) -> T:
        """Run one batch as it is, for rows that must stay together."""
        with torch.no_grad(), self.compute.autocast():
            return run(self.restored.model, to_device(batch, self.compute.device))


class _Listed(RowDataset):
    def __init__(self, examples: Sequence[Sequence[Row]]) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def sizes(self, seed: int) -> np.ndarray:
        lens = ([len(r.input_ids) + len(r.regions or ()) for r in rows] for rows in self._examples)
        return np.array(list(map(sum, lens)), int)

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        return [row for index in indices.tolist() for row in self._examples[index]]
