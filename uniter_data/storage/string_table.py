"""Millions of strings in two flat buffers."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, pairwise

import numpy as np
from toolz import partition_all

_CHUNK = 8192


class StringTable:
    """A list of strings without reference counts, whose pages a forked worker would copy."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        for chunk in partition_all(_CHUNK, strings):
            self.extend(chunk)

    def extend(self, strings: Iterable[str]) -> None:
        strings = list(strings)
        if (joined := "".join(strings)).isascii():
            lens: Iterable[int] = map(len, strings)
        else:
            lens = (len(string.encode()) for string in strings)
        self._ends.extend(accumulate(lens, initial=self._ends.pop()))
        self._text += joined.encode()

    def append(self, string: str) -> None:
        self._text += string.encode()
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._ends[index] : self._ends[index + 1]].decode()

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.chunks())

    def continues_with(self, first: int, strings: list[str]) -> bool:
        """Whether `strings` stand in the table from number `first` on. Nothing is decoded."""
        ends = np.array(self._ends[first : first + len(strings) + 1])
        has_lens = np.diff(ends).tolist() == list(map(len, strings))
        return has_lens and self._text[ends[0] : ends[-1]] == "".join(strings).encode()

    def chunks(self, start: int = 0) -> Iterator[list[str]]:
        """The strings from number `start` on, some thousands at a time."""
        for first in range(start, len(self), _CHUNK):
            ends = np.array(self._ends[first : first + _CHUNK + 1])
            text, bounds = self._text[ends[0] : ends[-1]], pairwise((ends - ends[0]).tolist())
            if text.isascii():  # then a character is a byte
                decoded = text.decode()
                yield [decoded[start:end] for start, end in bounds]
            else:
                yield [text[start:end].decode() for start, end in bounds]
