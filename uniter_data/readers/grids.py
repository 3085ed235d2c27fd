"""Lines of separated cells as records: finding the header, and accounting for every line."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from uniter_data.errors import InputError
from uniter_data.readers.columns import Column, has_required, merit, plain, shape_of
from uniter_data.readers.delimited import DELIMITERS, Line, LongCellError, fit_to_width, splitter
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import (
    EMPTY,
    HEADER,
    TITLE,
    Broken,
    Events,
    Notice,
    Passed,
    Record,
    RecordSource,
)
from uniter_data.readers.sheets import filled_sheets

_FENCE = re.compile(r"```\w*\s*")


@dataclass(frozen=True)
class DelimitedFile:
    file: TextFile
    delimiter: str
    names: list[str]
    titles: int  # lines that are not blank, above the header or else the first row
    header: list[str] | None  # as the file has it
    ends_in_text: bool
    columns: Sequence[Column] = ()  # by which a joined file's header is known

    def cells(self, line: str) -> list[str]:
        return self._fitted(splitter(self.delimiter).split(line))

    def events(self) -> Events:
        try:
            yield from self._rows((yield from self._above_rows()))
        except LongCellError as error:
            raise InputError(f"{self.file}, {error}") from None

    def _fitted(self, fields: list[str]) -> list[str]:
        return fit_to_width(fields, len(self.names), self.delimiter, self.ends_in_text)

    def _above_rows(self) -> Generator[Passed, None, Iterator[Line]]:
        """Passes over the titles and the header, and returns the remaining lines."""
        lines, seen = self.file.lines(), 0
        for number, line in lines:
            where = f"{self.file}, line {number}"
            if not line.strip():
                is_skipped = number <= self.file.skip_lines
                may_be_row = self.delimiter in line and not (self.header or self.titles)
                yield Passed(where, "--skip_lines" if is_skipped else EMPTY, "", may_be_row)
            elif (seen := seen + 1) <= self.titles:
                yield Passed(where, TITLE, line) if any(self.cells(line)) else Passed(where, EMPTY)
            elif self.header:
                yield Passed(where, HEADER, "" if self.header == self.names else line)
                break
            else:
                return chain([(number, line)], lines)
        return lines

    def _rows(self, lines: Iterator[Line]) -> Events:
        names, file = self.names, str(self.file)
        known = (name for column in self.columns for tier in column.plain_names for name in tier)
        header_words = {*known, *map(plain, self.header or ())}
        for number, fields, spanned in splitter(self.delimiter).records(lines):
            where = f"{file}, line {number}"
            if not "".join(fields).strip():
                yield Passed(where, EMPTY, may_be_row=len(fields) > 1)
                continue
            if len(fields) == 1 and _FENCE.fullmatch(fields[0]):
                raise InputError(f"{where} is a Markdown fence, and no row. Remove the fences.")
            fields = self._fitted(fields)
            shapes = self._shapes_of_rows_inside(fields) if spanned else set()
            if plain(fields[0]) in header_words and self._is_header(fields, where):
                yield Passed(where, HEADER, may_be_row=True)
            elif len(fields) > len(names) or (len(fields) < len(names) and not self.header):
                yield Broken(where, f"it has {len(fields)} fields, not {len(names)}")
            elif shapes & {"number", "code"} and not self._goes_on_as_prose(spanned):
                yield Broken(where, "it opens a quotation mark that it does not close")
                yield from self._rows(iter(spanned))
            else:
                if shapes:
                    yield Notice(
                        f"{where}: a quoted cell spans {len(spanned) + 1} rows that look like "
                        "records, and is read as one. If they are records, remove or close its "
                        "quotation mark."
                    )
                yield Record(where, dict(zip(names, fields)))

    def _is_header(self, fields: list[str], where: str) -> bool:
        """Whether `fields` are the header of another file that was joined to this one."""
        own, theirs = list(map(plain, self.header or ())), list(map(plain, fields))
        has_ours = sum(c.required for c in self.columns) > 1 and has_required(self.columns, fields)
        if theirs == own or not (has_ours or sorted(theirs) == sorted(own)):
            return theirs == own

        def places(header: list[str]) -> list[list[int]]:
            return [list(map(header.index, c.candidates(header))) for c in self.columns]

        if sorted(theirs) == sorted(own) or places(fields) != places(self.names):
            raise InputError(
                f"{where} is a header with its columns in another order than the first. Save each "
                "table as a file of its own, and name them all."
            )
        return True

    def _shapes_of_rows_inside(self, fields: list[str]) -> set[str | None]:
        """Return the shapes of the id columns, if each line of a record would pass for a row."""
        rows = [
            self._fitted(line.split(self.delimiter))
            for line in self.delimiter.join(fields).split("\n")
            if line.strip()
        ]
        if len(rows) < 2 or len(fields) < 2 or any(len(row) != len(fields) for row in rows):
            return set()
        shapes = [set(map(shape_of, column)) for column in zip(*rows)]
        return {shape for found in shapes if len(found) == 1 for shape in found} - {None}

    def _goes_on_as_prose(self, spanned: list[Line]) -> bool:
        """Whether a cell's further lines are prose, such as "1990, in the rain"."""
        split = splitter(self.delimiter)
        return all(split.is_prose(line, [self._first_line]) for _, line in spanned if line)

    @cached_property
    def _first_line(self) -> str:
        return self.file.head()[self.titles]


def open_delimited(
    file: TextFile, head: Sequence[str], columns: Sequence[Column], delimiter: str | None
) -> RecordSource:
    """Open a table. Its header is the first line with the most of our columns."""
    options = [
        (place, separator, [field.strip() for field in splitter(separator).split(line)])
        for place, line in enumerate(head)
        for separator in file.delimiters(delimiter)
    ]
    merits = [merit(columns, header) for _, _, header in options]
    best = [option for option, own in zip(options, merits) if own == max(merits)]
    place, separator, header = max(
        (option for option in best if option[0] == best[0][0]), key=lambda option: len(option[2])
    )
    below = head[place + 1 :]
    while len(header) > 2 and not (header[-1] or _is_filled(len(header) - 1, below, separator)):
        header.pop()
    ends_in_text = any(c.is_text and header[-1] in c.candidates(header) for c in columns)
    delimited = DelimitedFile(file, separator, header, place, header, ends_in_text, columns)
    if has_required(columns, header):
        _check_titles(delimited, head)
    kind = f"a table separated by {DELIMITERS.get(separator, separator)}"
    if file.is_sheet:
        others = [name for name in filled_sheets(file.path) if name != file.sheet]
        kind = f"the sheet {file.sheet!r}"
        if others:
            kind += f" (not {', '.join(map(repr, others))})"
    return RecordSource(kind, delimited.events, header)


def _is_filled(column: int, lines: Sequence[str], delimiter: str) -> bool:
    """Whether a column without a name is one, and not padding or the rest of a split sentence."""
    rows = []
    with suppress(LongCellError):  # reading the rows reports it
        rows = [row for _, row, _ in splitter(delimiter).records(enumerate(lines)) if any(row)]
    whole = rows[:-1] if len(rows) > 2 else rows  # the lines may end inside a cell
    return bool(whole) and all(column < len(row) and row[column][:1].strip() for row in whole)


def with_sheet(file: TextFile, columns: Sequence[Column]) -> TextFile:
    """Choose a workbook's sheet: the one that has our columns, or else the only one."""
    if not file.is_sheet:
        return file
    sheets = [replace(file, sheet=name) for name in filled_sheets(file.path)]
    if file.sheet:
        sheets = [sheet for sheet in sheets if plain(sheet.sheet or "") == plain(file.sheet)]
    if len(sheets) > 1:
        split = splitter("\t").split
        sheets = [s for s in sheets if any(has_required(columns, split(row)) for row in s.head())]
    return sheets[0] if len(sheets) == 1 else file


def _check_titles(delimited: DelimitedFile, head: Sequence[str]) -> None:
    """Refuse records above the header, which sorting a file or adding rows can leave."""
    lines = [
        line
        for line in head[delimited.titles + 1 :]
        if len(delimited.cells(line)) == len(delimited.names)
    ]
    rows = list(map(delimited.cells, lines))
    shapes = [set(map(shape_of, filter(None, column))) for column in zip(*rows)]
    ids = {n: found for n, found in enumerate(shapes) if found and None not in found}
    for line in head[: delimited.titles]:
        cells = delimited.cells(line)
        is_full = len(cells) == len(delimited.names) and sum(map(bool, cells)) > 1
        has_ids = is_full and ids and all(shape_of(cells[n]) in ids[n] for n in ids)
        if has_ids and not splitter(delimited.delimiter).is_prose(line, lines):
            number = delimited.file.number_of(head[delimited.titles])
            raise InputError(
                f"{delimited.file}: {line[:60]!r} could be a record, but stands above the header "
                f"in line {number}. Move the header to the top, or if it is a title, remove it or "
                f"pass --skip_lines {number - 1}."
            )
