"""Tables of URLs, whose images are named by row number. Nothing may shift that count."""

import re
import shlex
from dataclasses import dataclass, field

from uniter_data.errors import InputError
from uniter_data.readers.columns import as_name, as_text, cell, plain
from uniter_data.readers.records import MAP_KEY, TITLE, Broken, Events, Notice, Passed, Record
from uniter_data.readers.tables import Table

_ID = re.compile(
    r"(?!user|owner|author).*(ids?|identifier|key|index|idx|name)|no|nr|n|number|unnamed:0|"
)
_MEASURE = re.compile(
    "width|height|size|score|year|date|time|count|len|bytes|hash|user|label|class"
)


@dataclass
class Numbering:
    """The count of a table's rows, with whatever casts doubt on it. Reading fills it in."""

    first_row: int | None  # None unless the user has settled it
    url_column: str
    rows: int = 0
    titles: int = 0
    first_without_url: str | None = None  # where the first row is, if it has no URL
    table_ends: list[int] = field(default_factory=list)  # the number after each one's last row

    @property
    def latest(self) -> int:
        """The number of the row that was read last."""
        return self.rows - 1 + (self.first_row or 0)

    def restart(self) -> None:
        self.rows, self.titles, self.table_ends = 0, 0, []


def _id_columns(table: Table) -> list[str]:
    """Return the columns by which the images may have been named, in place of row numbers."""

    def holds_ids(name: str) -> bool:
        texts = list(filter(None, map(as_name, table.first_cells(name))))
        are_numbers = all(map(str.isdecimal, texts)) and not _MEASURE.search(plain(name))
        is_distinct = texts and len(set(texts)) == len(texts)
        return bool(is_distinct and (are_numbers or _ID.fullmatch(plain(name))))

    others = [*table.names.get("id", ()), *table.other_columns]
    return [name for name in others if name != table.url_column and holds_ids(name)]


def numbered_rows(table: Table, numbering: Numbering, empty_rows: str | None) -> Events:
    """The table's events, while `numbering` goes on counting."""
    is_settled = numbering.first_row is not None
    ids = [] if is_settled else _id_columns(table)
    doubtful: Passed | None = None
    for event in table.source.events():
        if isinstance(event, Notice) and not is_settled:
            raise InputError(
                f"{event.text} Images go by row number; --first_row 0 accepts the cell."
            )
        if isinstance(event, Passed):
            numbering.titles += event.reason == TITLE
            numbering.rows += event.may_be_row and empty_rows == "count"
            if event.may_be_row and empty_rows is None:
                doubtful = doubtful or event
        if isinstance(event, Passed | Notice):
            yield event
            continue
        if doubtful:
            raise InputError(
                f"{doubtful.where} holds no record, and images go by row number here. Pass "
                "--empty_rows count if it took a number when they were fetched, or else "
                "--empty_rows skip."
            )
        if isinstance(event, Record) and not as_text(cell(event.fields, table.url_column or "")):
            event = Broken(event.where, "it has no URL")
            if not numbering.rows:
                numbering.first_without_url = event.where
        numbering.rows += 1
        if isinstance(event, Record):
            for name in ids:
                _check_id(event, name, as_name(cell(event.fields, name)), numbering.latest)
            if not is_settled:
                _check_id(event, MAP_KEY, event.key or "", numbering.latest)
        yield event
    numbering.table_ends.append(numbering.latest + 1)


def _check_id(row: Record, column: str, id_: str, number: int) -> None:
    if id_ and (id_.lstrip("0") or "0") != str(number):
        raise InputError(
            f"{row.where} is row {number}, but has {id_!r} in the column {column!r}, and either "
            f"could name its image. Pass --image_column {shlex.quote(column)} for that column, or "
            "--first_row 0 for row numbers."
        )
