"""Millions of strings in two flat buffers."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from toolz import partition_all


class StringTable:
    """Unlike a list, it has no reference counts whose pages a forked worker would copy."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        for chunk in partition_all(65536, strings):
            self.extend(chunk)

    def extend(self, strings: Iterable[str]) -> None:
        encoded = [string.encode() for string in strings]
        self._ends.extend(accumulate(map(len, encoded), initial=self._ends.pop()))
        self._text += b"".join(encoded)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return self._text[self._ends[index] : self._ends[index + 1]].decode()

    def __iter__(self) -> Iterator[str]:
        return (self._text[start:end].decode() for start, end in pairwise(self._ends))
