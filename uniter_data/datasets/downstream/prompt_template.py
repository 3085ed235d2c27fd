"""A prompt's text, such as "A [MASK] {object} .", and filling in its braces."""

import re
from collections.abc import Mapping
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.columns import as_name, plain
from uniter_data.tokenization import PlainTextEncoder

TEXT = "text"
_FIELD = re.compile(r"\{\s*([^{}]*?)\s*\}")
_KEPT_SHARE = 0.9  # of the longest value, each time that a filled prompt is too long


class PromptTemplate:
    def __init__(
        self, template: str, encoder: PlainTextEncoder, mask_token: str, mask: int
    ) -> None:
        self._encoder, self._mask, self._columns = encoder, mask, columns_of(template)
        parts = re.split(rf"\[MASK\]|{re.escape(mask_token)}", template.strip(), flags=re.I)
        if len(parts) != 2:
            raise InputError(
                f"The prompt {template!r} has {len(parts) - 1 or 'no'} [MASK]. Put one where the "
                "label goes, as in 'A [MASK] {text} .'"
            )
        self._before, self._after = parts

    def in_place_of_the_mask(self, words: str) -> list[int]:
        """Some tokenizers spell a word otherwise at the start of a text, or after a space."""
        if not (words and self._before):
            return self._encoder([words])[0]
        return self._encoder.after_a_word(f" {words}" if self._before[-1].isspace() else words)

    def filled(
        self, fields: Mapping[str, Any], positions: int, masks: int
    ) -> tuple[list[int], bool]:
        """Return the ids with one mask, and whether values were cut to fit the `positions`.

        There is room to put so many `masks` in the place of that one.
        """
        cells = {plain(name): value for name, value in fields.items()}
        if absent := [name for name in self._columns if plain(name) not in cells]:
            known = ", ".join(f"{{{name}}}" for name in fields)
            raise InputError(
                f"there is no {{{absent[0]}}} for the prompt, only {known}. Keep a column with "
                "prepare-task --keep_columns, or in Python pass a dict in place of the text."
            )
        values = {name: _as_words(cells[plain(name)]) for name in self._columns}
        room, is_cut = positions - 1 - masks, False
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
        encoder, mask = self._encoder, self._mask
        return [*encoder([before.strip()])[0], mask, *encoder.after_a_word(after.rstrip())]


def columns_of(template: str) -> list[str]:
    """The names in a prompt's braces."""
    names = list(dict.fromkeys(_FIELD.findall(template)))
    if "" in names or re.search("[{}]", _FIELD.sub("", template)):
        raise InputError(
            f"The prompt {template!r} has a stray brace. Write {{text}} or {{COLUMN}}."
        )
    return names


def kept_columns_of(template: str) -> list[str]:
    """The columns that a database must keep for a prompt. It has the text anyway."""
    return [name for name in columns_of(template) if plain(name) != TEXT]


def _as_words(value: Any) -> str:
    return ", ".join(map(_as_words, value)) if isinstance(value, list | tuple) else as_name(value)
