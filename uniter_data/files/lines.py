"""A text file as numbered lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from uniter_data.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000
HEAD_LINES = 50
_FENCE = re.compile(r"```\w*\s*")  # left around a table that was copied from a page
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str = "utf-8"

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
        # Undecodable bytes are let through as surrogates, so that we can name their line.
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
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
