"""Sorting an evaluation's tokens into groups: by a field of their record, or by their word."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data import InputError, TxtTokLmdb
from uniter_data.batching.gather import concat_ranges, starts
from uniter_data.errors import suggest
from uniter_data.readers.cells import parsed
from uniter_data.readers.columns import as_name, cell, is_blank
from uniter_data.readers.word_lists import read_word_classes
from uniter_data.words import WordList

MAX_GROUPS = 1000
WORD_CLASS, NO_GROUP = "word class", "(none)"
_OF_THE_TOKENIZER = ("input_ids", "toked_")


def groups_of(fields: Mapping[str, Any], name: str) -> list[str]:
    """The groups that a field puts its record in. A list gives one for each of its items."""
    value = cell(fields, name)
    with suppress(ValueError):
        value = parsed(value)
    items = (item for item in (value if isinstance(value, list) else [value]) if not is_blank(item))
    return list(dict.fromkeys(as_name(item) or str(item) for item in items)) or [NO_GROUP]


def check_groups(records: Iterable[Mapping[str, Any]], name: str, source: Path, fix: str) -> None:
    groups, known = set[str](), dict[str, None]()
    for fields in records:
        groups.update(groups_of(fields, name))
        known |= dict.fromkeys(fields)
        if len(groups) > MAX_GROUPS:
            raise InputError(
                f"The field {name!r} of {source} has over {MAX_GROUPS:,} values. Give --group_by a "
                "field with fewer."
            )
    if groups == {NO_GROUP}:
        raise InputError(f"No record of {source} has a field {name!r}. {suggest(name, known)}{fix}")


def own_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """A text record without its tokens, and with its image under the name `image`."""
    return {
        "image" if name == "img_fname" else str(name): value
        for name, value in sorted(record.items(), key=lambda item: item[0] == "img_fname")
        if not str(name).startswith(_OF_THE_TOKENIZER)
    }


class Grouping:
    def __init__(
        self, txt_db: TxtTokLmdb, fields: Sequence[str], word_classes: Path | None
    ) -> None:
        self._fields, self._vocabulary = list(dict.fromkeys(fields)), txt_db.vocabulary
        for name in self._fields:
            records = (own_fields(txt_db[id_]) for id_ in txt_db.caption_ids)
            fix = " `prepare-text --keep_columns` stores a table's other columns."
            check_groups(records, name, txt_db.db_dir, fix)
        classes = read_word_classes(word_classes) if word_classes else {}
        self.classes = {
            name: WordList(self._vocabulary.words, words) for name, words in classes.items()
        }

    def groups(
        self, records: Sequence[Mapping[str, Any]], tokens: np.ndarray, lens: np.ndarray
    ) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yield each way of grouping, each of its groups, and that group's places in `tokens`.

        tokens: (Σlens,), of the captions whose `records` and `lens` these are.
        """
        firsts = starts(lens)
        for name in self._fields:
            members = defaultdict(list)
            for number in np.flatnonzero(lens).tolist():
                for group in groups_of(records[number], name):
                    members[group].append(number)
            for group, captions in members.items():
                yield name, group, concat_ranges(firsts[captions], lens[captions])
        if self.classes:
            firsts = self._vocabulary.words.firsts(tokens, lens)
            widths = np.diff(firsts, append=len(tokens))
            found = {name: each.finds(tokens, lens, firsts) for name, each in self.classes.items()}
            found[NO_GROUP] = ~np.any(list(found.values()), axis=0)
            for group, is_in in found.items():
                if is_in.any():
                    yield WORD_CLASS, group, concat_ranges(firsts[is_in], widths[is_in])
