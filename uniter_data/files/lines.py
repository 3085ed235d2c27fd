"""A text file, maybe under gzip, or a spreadsheet, as numbered lines."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import IO

from uniter_data.errors import InputError
from uniter_data.files.containers import container_of, open_bytes
from uniter_data.files.delimited import DELIMITERS
from uniter_data.files.sheets import sheet_lines

MAX_LINE_CHARACTERS = 1_000_000
HEAD_LINES = 50
_FENCE = re.compile(r"```\w*\s*")  # left around a table that was copied from a page
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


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
        return ["\t"] if self.is_sheet else [chosen] if chosen else DELIMITERS

    @contextmanager
    def opened(self) -> Iterator[IO[str]]:
        if self.container != "text":
            raise InputError(
                f"{self.path} is not text, but a file of the kind {self.container}. "
                "Save the table as .xlsx or CSV, or name another file."
            )
        with open_bytes(self.path) as file:
            # Undecodable bytes are let through as surrogates, so that we can name their line.
            yield io.TextIOWrapper(file, self.encoding, "surrogateescape")

    def number_of(self, line: str) -> int:
        return next(number for number, text in self.lines() if text == line)

    def lines(self, limit: int = MAX_LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
        """Numbered from 1, without line ends or byte-order marks."""
        for number, line in self._pieces(limit):
            if len(line) > limit:
                raise InputError(
                    f"{self.path}, line {number} is over the limit of {limit:,} characters. "
                    "Check that this is the right file."
                )
            yield number, line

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
        return ((number, line * (number > self.skip_lines)) for number, line in pieces)

    def _text_pieces(self, limit: int) -> Iterator[tuple[int, str]]:
        with self.opened() as file:
            for number in count(1):
                try:
                    line = file.readline(limit + 1)
                except UnicodeError:
                    line = "\0"
                if not line:
                    return
                if "\0" in line or (not line.isascii() and NOT_TEXT.search(line)):
                    raise InputError(
                        f"{self.path}, line {number} is not {self.encoding} text. Save it as UTF-8 "
                        "text, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
                    )
                line = line.removesuffix("\n").removeprefix("\ufeff")
                yield number, "" if line.startswith("```") and _FENCE.fullmatch(line) else line


@dataclass(frozen=True)
class Broken:
    """A row or file that cannot be used."""

    where: str
    problem: str

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"

    def as_error(self) -> InputError:
        return InputError(f"{self}. Correct it, or remove it.")
