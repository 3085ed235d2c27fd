"""A text file, maybe under gzip, or a spreadsheet, as numbered lines."""

import codecs
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO

from uniter_data.errors import InputError
from uniter_data.readers.containers import container_of, open_bytes
from uniter_data.readers.delimited import DELIMITERS
from uniter_data.readers.sheets import sheet_lines

MAX_LINE_CHARACTERS = 1_000_000
HEAD_LINES = 50


class NotTextError(InputError):
    """A file that is not text in the encoding that it is read in."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str = "utf-8"
    skip_lines: int = 0  # at the top; they are read as blank
    sheet: str | None = None

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise InputError(f"{self.path} is not a file. Check the path.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(
                f"{self.encoding!r} is not an encoding. Try utf-16 or cp1252."
            ) from None

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def container(self) -> str:
        return container_of(self.path)

    @property
    def is_sheet(self) -> bool:
        return self.container == "zip"

    def delimiters(self, chosen: str | None) -> Sequence[str]:
        """What may separate the cells of a line."""
        return ["\t"] if self.is_sheet else [chosen] if chosen else list(DELIMITERS)

    @contextmanager
    def opened(self, line_number: Callable[[], int] | None = None) -> Iterator[IO[str]]:
        """Open it as text. `line_number` tells which line is being read, for a message."""
        if self.container != "text":
            raise InputError(
                f"{self.path} is not text, but a file of the kind {self.container}. "
                "Save the table as .xlsx or CSV, or name another file."
            )
        with open_bytes(self.path) as file:
            try:
                yield io.TextIOWrapper(file, self.encoding)
            except UnicodeError as error:
                where = str(self)
                if line_number and isinstance(error, UnicodeDecodeError):  # it reads ahead
                    ahead = error.object[: error.start].count(b"\n")
                    where += f", line {line_number() + ahead}"
                raise not_text(where, self.encoding) from None

    def number_of(self, line: str) -> int:
        return next(number for number, text in self.lines() if text == line)

    def lines(self, limit: int = MAX_LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
        """Yield the lines, numbered from 1, without line ends or byte-order marks."""
        for number, line in self._pieces(limit):
            if len(line) > limit:
                raise InputError(
                    f"{self.path}, line {number} is over the limit of {limit:,} characters. "
                    "Check that this is the right file."
                )
            yield number, line

    def listed_names(self) -> list[str]:
        """Read a list with one name to a line, without quotes or stray separators."""
        return [name for _, line in self.lines() if (name := line.strip(' \t,;"'))]

    def head(self) -> list[str]:
        """The first lines that are not blank. An overlong one is cut short, and is the last."""
        head = []
        pieces = (line for _, line in self._pieces(MAX_LINE_CHARACTERS) if line.strip())
        for line in islice(pieces, HEAD_LINES):
            head.append(line)
            if len(line) > MAX_LINE_CHARACTERS:
                break
        if not head:
            raise InputError(f"{self.path} is empty. Name another file.")
        return head

    def _pieces(self, limit: int) -> Iterator[tuple[int, str]]:
        pieces = sheet_lines(self.path, self.sheet) if self.is_sheet else self._text_pieces(limit)
        if not self.skip_lines:
            return pieces
        return ((number, line if number > self.skip_lines else "") for number, line in pieces)

    def _text_pieces(self, limit: int) -> Iterator[tuple[int, str]]:
        number = 1
        with self.opened(lambda: number) as file:
            while line := file.readline(limit + 1):
                if "\0" in line:
                    raise not_text(f"{self}, line {number}", self.encoding)
                yield number, line.removesuffix("\n").removeprefix("\ufeff")
                number += 1


def not_text(where: str, encoding: str) -> InputError:
    return NotTextError(
        f"{where} is not {encoding} text. Name its encoding, as in --encoding cp1252 or "
        "--encoding utf-16, or if the file is damaged, copy it again."
    )
