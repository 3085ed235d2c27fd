"""Prompts such as "A [MASK] {object} .", whose mask stands for a label's words."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uniter_data.batching.packing import Row
from uniter_data.datasets.base import TxtTokDataset
from uniter_data.datasets.downstream.prompt_template import TEXT, PromptTemplate
from uniter_data.errors import InputError, suggest
from uniter_data.vocabulary import Vocabulary

MAX_LABEL_TOKENS = 16
# Fields of a record that are no columns of the user's, or that would give the answer away.
_NO_COLUMNS = ("input_ids", "img_fname", "raw", "label", "target", "scored_answers")


class Prompt:
    """A template with its labels' token ids.

    A label of k tokens is scored at k masks. So an example has a row for each length of label.
    """

    def __init__(
        self,
        template: str,
        labels: Sequence[str],
        label_words: Mapping[str, str],
        vocabulary: Vocabulary,
    ) -> None:
        self._vocabulary, mask = vocabulary, vocabulary.mask
        self._template = PromptTemplate(template, vocabulary.encoder, vocabulary.token(mask), mask)
        self.label_ids = self._label_ids(labels, label_words)
        self.lengths = sorted(set(map(len, self.label_ids)))

    def _label_ids(self, labels: Sequence[str], label_words: Mapping[str, str]) -> list[list[int]]:
        for name in sorted(label_words.keys() - set(labels)):
            raise InputError(
                f"label_words names {name!r}, which is no label. {suggest(name, labels)}"
            )
        owners: dict[tuple[int, ...], str] = {}
        for label in labels:
            ids = tuple(self._template.in_place_of_the_mask(label_words.get(label, label).strip()))
            if ids in owners:
                problem = f"has the same words as {owners[ids]!r}"
            elif not 0 < len(ids) <= MAX_LABEL_TOKENS:
                problem = f"has {len(ids)} tokens, and a prompt takes 1 to {MAX_LABEL_TOKENS}"
            elif self._vocabulary.unk in ids:
                problem = "has a word that the tokenizer does not know"
            else:
                owners[ids] = label
                continue
            raise InputError(
                f"The label {label!r} {problem}. Give it other words with --label_words."
            )
        return list(map(list, owners))

    def filled(self, fields: Mapping[str, Any], positions: int) -> tuple[list[int], bool]:
        """Return the ids with one mask, and whether values were cut to fit the `positions`."""
        return self._template.filled(fields, positions, self.lengths[-1])

    def rows(self, ids: Sequence[int], example: Row) -> list[Row]:
        """Rows for the `filled` ids. All get the example's regions, and the first its extras."""
        vocabulary, at = self._vocabulary, ids.index(self._vocabulary.mask)
        no_extras = {name: values[:0] for name, values in example.extras.items()}
        return [
            Row(
                np.array(
                    [vocabulary.cls, *ids[:at], *[ids[at]] * masks, *ids[at + 1 :], vocabulary.sep]
                ),
                example.regions,
                outputs=1 + at + np.arange(masks),
                extras=example.extras if masks == self.lengths[0] else no_extras,
            )
            for masks in self.lengths
        ]


class PromptableDataset(TxtTokDataset):
    """Examples of one row each. After `ask`, the prompt's rows take that row's place."""

    _prompt: Prompt | None = None

    def ask(self, prompt: Prompt, positions: int) -> None:
        ids, ends, cut = array("i"), array("q", [0]), 0
        for index in range(len(self)):
            try:
                own, is_cut = prompt.filled(self._fields(index), positions)
            except InputError as error:
                raise InputError(f"The {self.describe(index)}: {error}") from None
            ids.extend(own)
            ends.append(len(ids))
            cut += is_cut
        self._prompt, self._ids, self._ends = prompt, ids, np.array(ends)
        self.label_digest += hashlib.sha256(str(prompt.label_ids).encode() + ids.tobytes()).digest()
        if cut:
            note = f"{self.txt_db.db_dir}: {cut:,} prompts are cut to the model's positions."
            self.note = f"{self.note or ''} {note}".strip()

    def _fields(self, index: int) -> dict[str, Any]:
        id_ = self.caption_id(index)
        kept = {name: value for name, value in self.txt_db[id_].items() if name not in _NO_COLUMNS}
        return kept | {TEXT: self.txt_db.text(id_)}

    def _prompt_lens(self) -> np.ndarray:
        """(N,): each prompt's tokens with CLS and SEP, and without its masks."""
        return np.diff(self._ends) + 1

    def sizes(self, seed: int) -> np.ndarray:
        if self._prompt is None:
            return super().sizes(seed)
        regions, lengths = self.row_lens() - self.txt_db.caption_lens - 2, self._prompt.lengths
        return len(lengths) * (self._prompt_lens() + regions) + sum(lengths)

    def row_bounds(self) -> dict[str, int]:
        if self._prompt is None:
            return super().row_bounds()
        longest = int(self._prompt_lens().max()) + self._prompt.lengths[-1]
        return super().row_bounds() | {"max_txt_len": longest}

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        examples = super().rows(indices, seed)
        if self._prompt is None:
            return examples
        spans = zip(self._ends[indices].tolist(), self._ends[indices + 1].tolist(), examples)
        return [
            row
            for first, end, example in spans
            for row in self._prompt.rows(self._ids[first:end], example)
        ]
