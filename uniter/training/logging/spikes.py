"""A spike's record, with the examples that were in its batch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from uniter.runtime.limits import evenly_spaced
from uniter.runtime.loader import Request
from uniter.training.streams import Update
from uniter_data import InputError, RowDataset, TxtTokDataset, Vocabulary
from uniter_data.storage.text_db import keys_of

SPIKES = "spikes.jsonl"
_CAPTIONS, _CHARACTERS = 16, 300


@dataclass
class Spike:
    update: Update
    request: Request  # of the update's batch whose loss stands out most
    values: dict[str, float]  # the update's loss and grad_norm, and that batch's own loss
    usual: dict[str, float]  # of those that have spiked

    def __str__(self) -> str:
        rises = (
            f"{n} {self.values[n]:.3g}, usually {usual:.3g}" for n, usual in self.usual.items()
        )
        name, several = self.update.task_dataset.name, len(self.update.all_requests) > 1
        batch = f"; its worst batch has {self.values['batch_loss']:.3g}" if several else ""
        return f"step {self.update.step}  spike {name}  {'; '.join(rises)}{batch}"

    def record(self, vocabulary: Vocabulary) -> dict[str, Any]:
        """It has the ids of all the batch's examples, and the text of some."""
        examples = list(self._examples())
        shown = (examples[n] for n in evenly_spaced(len(examples), _CAPTIONS).tolist())
        return self.values | {
            "usual": self.usual,
            "ids": [_id_of(*example) for example in examples],
            "captions": [self._caption(part, index, vocabulary) for part, index in shown],
        }

    def _examples(self) -> Iterator[tuple[RowDataset, int]]:
        """Each example's own dataset, which has one `db`, and its index there."""
        first, indices = 0, np.sort(self.request.indices)
        for part in self.update.task_dataset.parts:
            own = indices[(first <= indices) & (indices < first + len(part))] - first
            yield from ((part, index) for index in own.tolist())
            first += len(part)

    def _caption(self, part: RowDataset, index: int, vocabulary: Vocabulary) -> dict[str, Any]:
        caption: dict[str, Any] = {"id": _id_of(part, index), "example": part.describe(index)}
        if isinstance(part, TxtTokDataset):
            with suppress(InputError):  # some tasks' examples are not their records
                images = keys_of(part.txt_db[caption["id"]].get("img_fname"))
                text = part.txt_db.text(caption["id"])
                return caption | {"text": text[:_CHARACTERS], "images": images}
        ids = part.rows(np.array([index]), self.request.seed)[0].input_ids.tolist()
        return caption | {"text": vocabulary.decode(ids)[:_CHARACTERS], "images": []}


def _id_of(part: RowDataset, index: int) -> str:
    with suppress(IndexError):
        if isinstance(part, TxtTokDataset):
            return part.caption_id(index)
    return str(index)
