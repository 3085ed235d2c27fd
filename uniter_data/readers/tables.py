"""Finding the column of each role among the records of one input."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.cells import texts_in
from uniter_data.readers.columns import (
    NO_COLUMN,
    URL,
    Column,
    as_text,
    cell,
    is_sentence,
    names_in,
    plain,
    shape_of,
)
from uniter_data.readers.images import ImageCells
from uniter_data.readers.records import RecordSource
from uniter_data.readers.sidecars import FOLDER

_CAPTION_WORDS = re.compile("caption|text|sentence|descri|comment|phrase|^(alt|cap|txt|sent)\\d*$")
_NEVER_TEXT = ("error_message", FOLDER)
_COLUMNS_LOOKED_AT = 200


class NoHeaderError(InputError):
    """No line names all of the required columns."""


class Table:
    """One input's records. `names` has the columns of each role that was found.

    With a `url_column`, no column names the images, and they go by row number.
    """

    def __init__(
        self,
        path: Path,
        source: RecordSource,
        columns: Sequence[Column],
        image_cells: ImageCells,
        is_sheet: bool = False,
    ) -> None:
        self.path, self.source, self.columns = path, source, columns
        self.image_cells, self.is_sheet = image_cells, is_sheet
        self.header = source.header or names_in(source.head)
        if source.is_ragged and any(map(self._may_come_later, columns)):
            self.header = source.all_names
        found = {column: self._candidates(column) for column in columns}
        self.names = {column.role: names for column, names in found.items() if names}
        self.url_column = self._url_column()
        for column, names in found.items():
            if column.required and not names and not (column.role == "image" and self.url_column):
                raise self._lacks(column)
        if not (self.names.keys() - {"id", "split"}):
            raise self._lacks(next(c for c in columns if c.role not in ("id", "split")))
        for column, names in found.items():
            self._check_one_reading(column, names)

    def __str__(self) -> str:
        holds_photographs = bool(self.image_cells.photograph_columns)
        shown = [column for column in self.columns if column.role in self.names]
        roles = [
            f"{column} in {' and '.join(map(repr, self.names[column.role]))}"
            for column in shown
            if not (column.role == "image" and holds_photographs)
            if column.has_flag or self.names[column.role] != self.names.get("image")
        ]
        roles += [str(self.image_cells)] if holds_photographs else []
        return f"{self.source.description}, with {', '.join(roles)}"

    @property
    def has_images(self) -> bool:
        return "image" in self.names or self.url_column is not None

    @property
    def other_columns(self) -> list[str]:
        """The columns without a role. The keys inside an object that has one are left out."""
        taken = {name for names in self.names.values() for name in names}
        taken |= {name.partition(".")[0] for name in taken} | {self.image_cells.name_column or ""}
        return [name for name in self.header if not {name, name.partition(".")[0]} & taken]

    def first_cells(self, name: str) -> list[Any]:
        return [cell(fields, name) for fields in self.source.head]

    def unread_text_columns(self, also_by_name: bool = False) -> list[str]:
        """Other columns that hold sentences, or `also_by_name` text under a caption's name."""
        if self.source.is_a_layout:
            return []
        own_cells = self.first_cells(self.names.get("text", [""])[0])

        def holds_text(name: str) -> bool:
            pairs = zip(map(_prose, self.first_cells(name)), map(_prose, own_cells))
            texts = [text for text, own in pairs if text and text != own]
            is_id = plain(name).endswith(("id", "ids"))
            is_named_so = _CAPTION_WORDS.search(plain(name)) and not is_id
            is_by_name = also_by_name and texts and (is_named_so or name.isdecimal())
            return bool(is_by_name) or 2 * sum(map(is_sentence, texts)) > len(own_cells)

        others = self.other_columns[:_COLUMNS_LOOKED_AT]
        return [name for name in others if name not in _NEVER_TEXT and holds_text(name)]

    def _may_come_later(self, column: Column) -> bool:
        """Whether the rest of the input is worth a pass, to look for a better column."""
        if column.role == "split" or column.chosen == (NO_COLUMN,):
            return False
        if column.role in self.source.roles and not column.chosen:
            return False
        if column.required:
            return not column.candidates(self.header)
        return not replace(column, names=column.names[:1]).candidates(self.header)

    def _candidates(self, column: Column) -> list[str]:
        if column.role == "image" and self.image_cells.photograph_columns:
            return list(self.image_cells.photograph_columns)
        if column.role in self.source.roles and not column.chosen:
            return [self.source.roles[column.role]]
        return column.candidates(self.header)

    def _url_column(self) -> str | None:
        image = next((column for column in self.columns if column.role == "image"), None)
        if image is None or image.chosen or not image.required or "image" in self.names:
            return None
        if "url" in self.source.roles:
            return self.source.roles["url"]

        def holds_urls(name: str) -> bool:
            texts = [
                text.replace(" ", "%") for text in map(as_text, self.first_cells(name)) if text
            ]
            return 2 * sum(bool(URL.fullmatch(text)) for text in texts) > len(texts)

        urls = [name for name in self.other_columns if not URL.match(name) and holds_urls(name)]
        return min(
            urls, key=lambda n: not re.search("image|img|photo|^url$", plain(n)), default=None
        )

    def _lacks(self, column: Column) -> NoHeaderError:
        known = ", ".join(repr(name[:40]) for name in self.header[:12])
        if column.chosen:
            named = " and ".join(map(repr, column.chosen))
            fix = f"Check {column.flag}, or call it {named} in a header row."
        else:
            choice = f", or choose one with {column.flag}" if column.flag else ""
            fix = f"Call it {column.names[0].partition(' ')[0]!r} in a header row{choice}."
        return NoHeaderError(f"{self.path} has no {column} column among {known}. {fix}")

    def _check_one_reading(self, column: Column, names: Sequence[str]) -> None:
        is_distinct = len(set(map(plain, names))) == len(names)
        is_series = column.takes_several and names == column.series_in(names)
        are_meant = is_series or (column.chosen and (column.takes_several or column.is_text))
        if len(names) > 1 and not (is_distinct and are_meant):
            fix = f"Choose with {column.flag}." if column.flag and is_distinct else "Rename one."
            raise InputError(
                f"{self.path}: both {names[0]!r} and {names[1]!r} could be the {column} column. "
                + ("Choose one." if column.chosen and is_distinct else fix)
            )


def _prose(value: Any) -> str:
    """A cell's first text, unless that is a number, a name or a URL."""
    try:
        text = next(map(as_text, texts_in(value)), "")
    except ValueError:
        return ""
    is_prose = shape_of(text) in (None, "word")
    return " ".join(text.split()) if is_prose and sum(map(str.isalpha, text[:100])) > 1 else ""
