"""Lines of separated cells as records: finding the header, and accounting for every line."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from uniter_data.errors import InputError
from uniter_data.files.columns import Column, has_required, plain, shape_of
from uniter_data.files.delimited import LongCellError, fit_to_width, splitter
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import (
    EMPTY,
    HEADER,
    TITLE,
    Events,
    Notice,
    Passed,
    Record,
    RecordSource,
)
from uniter_data.files.sheets import filled_sheets

_DELIMITER_NAMES = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}


@dataclass(frozen=True)
class Grid:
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

    def _above_rows(self) -> Generator[Passed, None, Iterator[tuple[int, str]]]:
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

    def _rows(self, lines: Iterator[tuple[int, str]]) -> Events:
        names, file = self.names, str(self.file)
        known = (name for column in self.columns for tier in column.plain_names for name in tier)
        header_words = {*known, *map(plain, self.header or ())}
        for number, fields in splitter(self.delimiter).records(lines):
            where, text = f"{file}, line {number}", "".join(fields)
            if not text.strip():
                yield Passed(where, EMPTY, may_be_row=len(fields) > 1)
                continue
            fields = self._fitted(fields)
            if plain(fields[0]) in header_words and (order := self._as_header(fields)):
                names = order
                yield Passed(where, HEADER, may_be_row=True)
            elif len(fields) > len(names) or (len(fields) < len(names) and not self.header):
                yield Broken(where, f"it has {len(fields)} fields, not {len(names)}")
            else:
                if "\n" in text and (spanned := self._rows_inside(fields)):
                    yield Notice(
                        f"{where}: a quoted cell spans {spanned} rows that look like records, and "
                        "is read as one. If they are records, remove or close its quotation mark."
                    )
                yield Record(where, dict(zip(names, fields)))

    def _as_header(self, fields: list[str]) -> list[str] | None:
        """Our names in the order of `fields`, if they are the header of a joined file."""
        ours = dict(zip(map(plain, self.header or ()), self.names))
        if sorted(map(plain, fields)) == sorted(map(plain, self.header or ())):
            return [ours[plain(field)] for field in fields]
        if sum(c.required for c in self.columns) < 2 or not has_required(self.columns, fields):
            return None
        for column in self.columns:
            for theirs, name in zip(column.candidates(fields), column.candidates(self.names)):
                ours[plain(theirs)] = name
        return [ours.get(plain(field), field) for field in fields]

    def _rows_inside(self, fields: list[str]) -> int:
        """How many lines the record has, if each would pass for a row of its own."""
        rows = [
            self._fitted(line.split(self.delimiter))
            for line in self.delimiter.join(fields).split("\n")
            if line.strip()
        ]
        if len(rows) < 2 or len(fields) < 2 or any(len(row) != len(fields) for row in rows):
            return 0
        shapes = [set(map(shape_of, column)) for column in zip(*rows)]
        return len(rows) if any(len(s) == 1 and None not in s for s in shapes) else 0


def open_grid(
    file: TextFile, head: Sequence[str], columns: Sequence[Column], delimiter: str | None
) -> RecordSource:
    """The header is the first line with the most of our columns, which passes over any titles."""
    options = [
        (place, separator, [field.strip() for field in splitter(separator).split(line)])
        for place, line in enumerate(head)
        for separator in file.delimiters(delimiter)
    ]
    merits = [sum(c.required and bool(c.candidates(o[2])) for c in columns) for o in options]
    best = [option for option, merit in zip(options, merits) if merit == max(merits)]
    place, separator, header = max(
        (option for option in best if option[0] == best[0][0]), key=lambda option: len(option[2])
    )
    below = head[place + 1 :]
    while len(header) > 2 and not (header[-1] or _is_filled(len(header) - 1, below, separator)):
        header.pop()
    ends_in_text = any(c.is_text and header[-1] in c.candidates(header) for c in columns)
    grid = Grid(file, separator, header, place, header, ends_in_text, columns)
    if has_required(columns, header):
        _check_titles(grid, head)
    kind = f"a table separated by {_DELIMITER_NAMES.get(separator, separator)}"
    if file.is_sheet:
        others = [name for name in filled_sheets(file.path) if name != file.sheet]
        kind = f"the sheet {file.sheet!r}" + f" (not {', '.join(map(repr, others))})" * bool(others)
    return RecordSource(kind, grid.events, header)


def _is_filled(column: int, lines: Sequence[str], delimiter: str) -> bool:
    """Whether a column without a name is one, and not padding or the rest of a split sentence."""
    rows = []
    with suppress(LongCellError):  # reading the rows reports it
        rows = [row for _, row in splitter(delimiter).records(enumerate(lines)) if any(row)]
    whole = rows[:-1] if len(rows) > 2 else rows  # the lines may end inside a cell
    return bool(whole) and all(column < len(row) and row[column][:1].strip() for row in whole)


def with_sheet(file: TextFile, columns: Sequence[Column]) -> TextFile:
    """Of a workbook, the one sheet that has our columns, or else the only one."""
    if not file.is_sheet:
        return file
    sheets = [replace(file, sheet=name) for name in filled_sheets(file.path)]
    if file.sheet:
        sheets = [sheet for sheet in sheets if plain(sheet.sheet or "") == plain(file.sheet)]
    if len(sheets) > 1:
        split = splitter("\t").split
        sheets = [s for s in sheets if any(has_required(columns, split(row)) for row in s.head())]
    return sheets[0] if len(sheets) == 1 else file


def _check_titles(grid: Grid, head: Sequence[str]) -> None:
    """Sorting a file, or adding rows at its top, leaves records above its header."""
    lines = [line for line in head[grid.titles + 1 :] if len(grid.cells(line)) == len(grid.names)]
    rows = list(map(grid.cells, lines))
    shapes = [set(map(shape_of, filter(None, column))) for column in zip(*rows)]
    ids = {n: found for n, found in enumerate(shapes) if found and None not in found}
    for line in head[: grid.titles]:
        cells = grid.cells(line)
        is_full = len(cells) == len(grid.names) and sum(map(bool, cells)) > 1
        has_ids = is_full and ids and all(shape_of(cells[n]) in ids[n] for n in ids)
        if has_ids and not splitter(grid.delimiter).is_prose(line, lines):
            number = grid.file.number_of(head[grid.titles])
            raise InputError(
                f"{grid.file}: {line[:60]!r} could be a record, but stands above the header in "
                f"line {number}. Move the header to the top, or if it is a title, remove it or "
                f"pass --skip_lines {number - 1}."
            )
