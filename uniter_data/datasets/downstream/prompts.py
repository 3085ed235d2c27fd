"""Prompts such as "A [MASK] {object} .", whose mask stands for a label's words."""

import hashlib
import re
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uniter_data.batching.packing import Row
from uniter_data.datasets.base import TxtTokDataset
from uniter_data.errors import InputError, suggest
from uniter_data.readers.columns import as_name, plain
from uniter_data.vocabulary import Vocabulary

TEXT = "text"
MAX_LABEL_TOKENS = 16
_FIELD = re.compile(r"\{\s*([^{}]*?)\s*\}")
# Fields of a record that are no columns of the user's, or that would give the answer away.
_NO_COLUMNS = ("input_ids", "img_fname", "raw", "label", "target", "scored_answers")
_KEPT_SHARE = 0.9  # of the longest value, each time that a filled prompt is too long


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
        self._vocabulary, self.columns = vocabulary, columns_of(template)
        own_mask = re.escape(vocabulary.token(vocabulary.mask))
        parts = re.split(rf"\[MASK\]|{own_mask}", template.strip(), flags=re.I)
        if len(parts) != 2:
            raise InputError(
                f"The prompt {template!r} has {len(parts) - 1 or 'no'} [MASK]. Put one where the "
                "label goes, as in 'A [MASK] {text} .'"
            )
        self._before, self._after = parts
        self.label_ids = self._label_ids(labels, label_words)
        self.lengths = sorted(set(map(len, self.label_ids)))

    def _label_ids(self, labels: Sequence[str], label_words: Mapping[str, str]) -> list[list[int]]:
        for name in sorted(label_words.keys() - set(labels)):
            raise InputError(
                f"label_words names {name!r}, which is no label. {suggest(name, labels)}"
            )
        owners: dict[tuple[int, ...], str] = {}
        for label in labels:
            ids = tuple(self._in_place_of_the_mask(label_words.get(label, label).strip()))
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

    def _in_place_of_the_mask(self, words: str) -> list[int]:
        """Some tokenizers spell a word otherwise at the start of a text, or after a space."""
        encoder = self._vocabulary.encoder
        if not (words and self._before):
            return encoder([words])[0]
        return encoder.after_a_word(f" {words}" if self._before[-1].isspace() else words)

    def filled(self, fields: Mapping[str, Any], positions: int) -> tuple[list[int], bool]:
        """Return the ids with one mask, and whether values were cut to fit the `positions`."""
        cells = {plain(name): value for name, value in fields.items()}
        if absent := [name for name in self.columns if plain(name) not in cells]:
            known = ", ".join(f"{{{name}}}" for name in fields)
            raise InputError(
                f"there is no {{{absent[0]}}} for the prompt, only {known}. Keep a column with "
                "prepare-task --keep_columns, or in Python pass a dict in place of the text."
            )
        values = {name: _as_words(cells[plain(name)]) for name in self.columns}
        room, is_cut = positions - 1 - self.lengths[-1], False
        while len(ids := self._encoded(values)) > room:
            if not any(values.values()):
                raise InputError(
                    f"the prompt is over the model's {positions} positions. Shorten it."
                )
            longest = max(values, key=lambda name: len(values[name]))
            values[longest] = values[longest][: int(_KEPT_SHARE * len(values[longest]))]
            is_cut = True
        return ids, is_cut

    def _encoded(self, values: Mapping[str, str]) -> list[int]:
        # The template was split first, so a value that holds "[MASK]" stays text.
        before, after = (
            re.sub(" +", " ", _FIELD.sub(lambda field: values[field[1]], part))
            for part in (self._before, self._after)
        )
        encoder, mask = self._vocabulary.encoder, self._vocabulary.mask
        return [*encoder([before.strip()])[0], mask, *encoder.after_a_word(after.rstrip())]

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


def columns_of(template: str) -> list[str]:
    """The names in a prompt's braces."""
    names = list(dict.fromkeys(_FIELD.findall(template)))
    if "" in names or re.search("[{}]", _FIELD.sub("", template)):
        raise InputError(
            f"The prompt {template!r} has a stray brace. Write {{text}} or {{COLUMN}}."
        )
    return names


def _as_words(value: Any) -> str:
    return ", ".join(map(_as_words, value)) if isinstance(value, list | tuple) else as_name(value)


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
