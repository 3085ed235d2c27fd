"""Splitting CSV and TSV records.

`csv` is not enough: captions are full of bare quotation marks, which it drops or lets swallow
the following rows, and many files have spaces around their separators.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from uniter_data.errors import InputError

DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}
IMAGE_SUFFIX = r"\.(?:jpe?g|jpe|jfif|png|gif|bmp|webp|tiff?|ppm|pgm|avif|heic|heif|npz)"
FINAL_IMAGE_SUFFIX = re.compile(IMAGE_SUFFIX + "$", re.I)
_MOST_LINES_IN_A_FIELD = 100
_FARTHEST_CLOSING_QUOTE = 1_000_000  # characters
Line = tuple[int, str]  # its number and its text


class LongCellError(InputError):
    """A quoted cell with too many lines. The caller adds the file's name to the message."""


class Splitter:
    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter
        separator = re.escape(delimiter)
        pad = " *" if delimiter != " " else ""
        end = rf"{pad}(?={separator}|\Z)"
        self._quoted = re.compile(rf'{pad}"((?:[^"]|"")*+)"{end}')
        self._backslashed = re.compile(rf'{pad}"((?:[^"\\]|\\.)*+)"{end}')
        self._unclosed = re.compile(rf'{pad}"(?:[^"]|"")*+\Z')
        # Text that spans lines and holds one of these is two rows with a stray quote in each.
        row_break = rf"{IMAGE_SUFFIX}(?:#\d+)? *(?:{separator}|\n)"
        self._spans_rows = re.compile(separator if delimiter in "\t|" else row_break, re.I)

    def split(self, line: str) -> list[str]:
        return next(self.records([(1, line)]))[1]

    def is_prose(self, line: str, rows: Iterable[str]) -> bool:
        """Whether a space follows each separator of `line`, as it does in none of the `rows`."""

        def is_spaced(text: str) -> bool:
            return all(field[:1] == " " for field in self.split(text)[1:])

        return self.delimiter in ",;" and is_spaced(line) and not any(map(is_spaced, rows))

    def records(self, lines: Iterable[Line]) -> Iterator[tuple[int, list[str], list[Line]]]:
        """Each record's first line number, its fields, and any further lines that it spans.

        Fields keep the spaces around them.
        """
        source = iter(lines)
        ahead: deque[Line] = deque()
        while (numbered := ahead.popleft() if ahead else next(source, None)) is not None:
            number, line = numbered
            if '"' in line:
                yield number, *self._fields(number, line, ahead, source)
            else:
                yield number, line.split(self.delimiter), []

    def _fields(
        self, number: int, text: str, ahead: deque[Line], source: Iterator[Line]
    ) -> tuple[list[str], list[Line]]:
        fields: list[str] = []
        spanned: list[Line] = []
        position, has_one_pair = 0, text.count('"') == 2
        while position <= len(text):
            if self._unclosed.match(text, position) and (
                joined := self._with_rest_of_field(text[position:], ahead, source)
            ):
                if joined.count("\n") <= _MOST_LINES_IN_A_FIELD:
                    spanned += [ahead.popleft() for _ in range(joined.count("\n"))]
                    text, position, has_one_pair = joined, 0, False
                else:
                    self._check_is_rows(number, joined, bool(fields))
            match = self._quoted.match(text, position)
            if match and not (has_one_pair and self._is_literal(match, text)):
                fields.append(match[1].replace('""', '"'))
                position = match.end() + 1
            elif (match := self._backslashed.match(text, position)) and '\\"' in match[1]:
                fields.append(match[1].replace('\\"', '"'))
                position = match.end() + 1
            else:
                end = text.find(self.delimiter, position)
                fields.append(text[position : end if end >= 0 else None])
                position += len(fields[-1]) + 1
        return fields, spanned

    def _with_rest_of_field(
        self, start: str, ahead: deque[Line], source: Iterator[Line]
    ) -> str | None:
        """`start` with the lines that close its quoted field, if any do. They stay `ahead`."""
        lines, size = [start], 0
        fetched: list[Line] = []
        for place, numbered in enumerate(chain(ahead, source)):
            if place >= len(ahead):
                fetched.append(numbered)
            lines.append(numbered[1])
            size += len(numbered[1]) + 1
            if '"' in numbered[1].replace('""', "") or size > _FARTHEST_CLOSING_QUOTE:
                break
        ahead.extend(fetched)
        joined = "\n".join(lines)
        match = self._quoted.match(joined)
        return joined if match and not self._spans_rows.search(match[1]) else None

    def _check_is_rows(self, number: int, joined: str, follows_a_field: bool) -> None:
        """Refuse an overlong quoted cell, unless its lines are rows and its quotes strays."""
        *between, last = joined.split("\n")[1:]
        is_a_table = follows_a_field or self.delimiter in last
        rows = [self.delimiter in line for line in between if line.strip()]
        if is_a_table and sum(rows) <= 0.9 * len(rows):
            raise LongCellError(
                f"line {number}: a quoted cell is over the limit of {_MOST_LINES_IN_A_FIELD} line "
                "breaks. Shorten it, or remove its quotation mark if that is a stray."
            )

    def _is_literal(self, match: re.Match[str], text: str) -> bool:
        """In a TSV, a lone pair of quotes that no writer would have needed is part of the text."""
        if self.delimiter != "\t" or re.search(r'["\t\n]', match[1]):
            return False
        others = (text[: match.start()] + text[match.end() :]).split("\t")
        return not all(map(_is_number_or_blank, others))


def _is_number_or_blank(text: str) -> bool:
    return re.fullmatch(r"-?[\d.]*", text.strip()) is not None


@cache
def splitter(delimiter: str) -> Splitter:
    return Splitter(delimiter)


def fit_to_width(fields: list[str], width: int, delimiter: str, ends_in_text: bool) -> list[str]:
    """Trimmed fields; more than `width` of them only where the row is broken."""
    if width == 1:
        return [delimiter.join(fields).strip()]
    while len(fields) > width and not fields[-1].strip():
        fields.pop()
    # In prose, a comma or semicolon is followed by a space; a separator typed so is followed by
    # one every time.
    is_prose = delimiter == " " or all(field[:1] == " " for field in fields[width:])
    if len(fields) > width and ends_in_text and is_prose and delimiter != "\t":
        fields[width - 1 :] = [delimiter.join(fields[width - 1 :])]
    return [field.strip() for field in fields]
