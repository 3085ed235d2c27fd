"""Splitting CSV and TSV records.

`csv` is not enough: captions are full of bare quotation marks, which it drops or lets swallow
the following rows, and many files have spaces around their separators.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache

DELIMITERS = (",", "\t", ";", "|")
IMAGE_SUFFIX = r"\.(?:jpe?g|jfif|png|gif|bmp|webp|tiff?|ppm|pgm|avif|heic|heif|npz)"
_MOST_LINES_IN_A_FIELD = 100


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

    def records(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
        """Each record's first line number and its fields, which keep the spaces around them."""
        source = iter(lines)
        ahead: deque[tuple[int, str]] = deque()
        while (numbered := ahead.popleft() if ahead else next(source, None)) is not None:
            number, line = numbered
            if '"' in line:
                yield number, self._fields(line, ahead, source)
            else:
                yield number, line.split(self.delimiter)

    def _fields(
        self, text: str, ahead: deque[tuple[int, str]], source: Iterator[tuple[int, str]]
    ) -> list[str]:
        fields, position = [], 0
        while position <= len(text):
            if self._unclosed.match(text, position):
                text = self._with_rest_of_field(text, position, ahead, source)
            match = self._quoted.match(text, position)
            if match and not self._is_literal(match, text):
                fields.append(match[1].replace('""', '"'))
            elif (match := self._backslashed.match(text, position)) and '\\"' in match[1]:
                fields.append(match[1].replace('\\"', '"'))
            else:
                match = None
                fields.append(text[position:].partition(self.delimiter)[0])
            position = (match.end() if match else position + len(fields[-1])) + 1
        return fields

    def _with_rest_of_field(
        self,
        text: str,
        position: int,
        ahead: deque[tuple[int, str]],
        source: Iterator[tuple[int, str]],
    ) -> str:
        """`text` with the lines that close its quoted field, if any do."""
        joined = text
        for used in range(_MOST_LINES_IN_A_FIELD):
            if used == len(ahead):
                if (following := next(source, None)) is None:
                    break
                ahead.append(following)
            joined += "\n" + ahead[used][1]
            if '"' not in ahead[used][1] or self._unclosed.match(joined, position):
                continue
            match = self._quoted.match(joined, position)
            if match and not self._spans_rows.search(match[1]):
                for _ in range(used + 1):
                    ahead.popleft()
                return joined
            break
        return text

    def _is_literal(self, match: re.Match[str], text: str) -> bool:
        """In a TSV, a lone pair of quotes that no writer would have needed is part of the text."""
        if self.delimiter != "\t" or re.search(r'["\t\n]', match[1]):
            return False
        others = (text[: match.start()] + text[match.end() :]).split("\t")
        return text.count('"') == 2 and not all(map(_is_number_or_blank, others))


def _is_number_or_blank(text: str) -> bool:
    return re.fullmatch(r"\s*-?[\d.]*\s*", text) is not None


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
