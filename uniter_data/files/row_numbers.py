"""Tables of URLs, whose images are named by row number. Nothing may shift that count."""

import re
import shlex
from collections.abc import Iterator

from uniter_data.errors import InputError
from uniter_data.files.captions import Numbering
from uniter_data.files.columns import URL, as_name, as_text, cell, plain
from uniter_data.files.lines import Broken
from uniter_data.files.records import TITLE, Aside, Notice, Passed
from uniter_data.files.tables import Table, TableRow

_ID = re.compile(
    r"(?!user|owner|author).*(ids?|identifier|key|index|idx|name)|no|nr|n|number|unnamed:0|"
)
_MEASURE = re.compile(
    "width|height|size|score|year|date|time|count|len|bytes|hash|user|label|class"
)


def url_columns(table: Table) -> list[str]:
    def holds_urls(name: str) -> bool:
        texts = [text for row in table.source.head if (text := as_text(cell(row, name)))]
        return 2 * sum(bool(URL.fullmatch(text.replace(" ", "%"))) for text in texts) > len(texts)

    taken = table.names.values()
    return [n for n in table.header if n not in taken and not URL.match(n) and holds_urls(n)]


def _id_columns(table: Table, taken: list[str]) -> list[str]:
    """Those by which the images may have been named instead."""

    def holds_ids(name: str) -> bool:
        texts = [text for row in table.source.head if (text := as_name(cell(row, name)))]
        are_numbers = all(map(str.isdecimal, texts)) and not _MEASURE.search(plain(name))
        is_distinct = texts and len(set(texts)) == len(texts)
        return bool(is_distinct and (are_numbers or _ID.fullmatch(plain(name))))

    return [name for name in table.header if name not in taken and holds_ids(name)]


def numbered_rows(
    table: Table, url_column: str, numbering: Numbering, empty_rows: str | None
) -> Iterator[TableRow | Aside]:
    """The table's events, with each row's number as its image. `numbering` goes on counting."""
    is_settled = numbering.first_row is not None
    ids = [] if is_settled else _id_columns(table, [url_column, *table.names.values()])
    doubtful: Passed | None = None
    for event in table.events():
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
        number = numbering.rows + (numbering.first_row or 0)
        if isinstance(event, TableRow) and not as_text(cell(event.fields, url_column)):
            event = Broken(event.where, "it has no URL")
            numbering.first_without_url = numbering.first_without_url or (
                None if numbering.rows else event.where
            )
        numbering.rows += 1
        if isinstance(event, TableRow):
            event.values["image"] = number
            for name in ids:
                _check_id(event, name, number)
        yield event


def _check_id(row: TableRow, column: str, number: int) -> None:
    id_ = as_name(cell(row.fields, column))
    if id_ and (id_.lstrip("0") or "0") != str(number):
        raise InputError(
            f"{row.where} is row {number}, but has {id_!r} in the column {column!r}, and either "
            f"could name its image. Pass --image_column {shlex.quote(column)} for that column, or "
            "--first_row 0 for row numbers."
        )
