"""Streaming a user's JSON file in linear time and bounded memory."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import ijson
import numpy as np

from uniter_data.errors import InputError, first_line
from uniter_data.readers.lines import TextFile

MAX_DEPTH = 100
MAX_STRING_CHARACTERS = 100_000_000
_PIECE = 1 << 16
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_STRINGS = re.compile(_STRING, re.S)
_UP_TO_OPEN_STRING = re.compile(rf'(?:[^"]++|{_STRING})*+', re.S)
_BEYOND_IJSON = re.compile(
    rf"({_STRING})|NaN|-?Infinity|(?<![-+.\deE])(-?\d{{19,999}})(?![.\deE])", re.S
)
_LONG_NUMBER = re.compile(r"\d{19}")
_WAS_A_NUMBER = "\0number "
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class JsonObject(dict):
    """Remembers a key that is given twice, of which a plain dict would keep the last in silence."""

    repeated: str | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            self.repeated = key
        super().__setitem__(key, value)

    @classmethod
    def from_pairs(cls, pairs: list[tuple[str, Any]]) -> "JsonObject":
        made = cls(pairs)
        if len(made) < len(pairs):
            made.clear()
            for key, value in pairs:
                made[key] = value
        return made


class _Pieces:
    """A file for ijson, whose time grows with the square of the nesting, and of a string that
    arrives in parts. Python's NaN and Infinity become null, and numbers that may be beyond 64
    bits pass as marked strings."""

    def __init__(self, file: TextFile, text: IO[str]) -> None:
        self._file, self._text, self._depth = file, text, 0
        self.has_long_numbers = False
        for _ in range(file.skip_lines):
            text.readline()
        self._rest = text.read(1).removeprefix("\ufeff")

    def read(self, size: int) -> bytes:
        whole = ""
        while size and not whole:
            # The rest begins at an open string's quote, so no longer one can end in this piece.
            room = MAX_STRING_CHARACTERS + 2 - len(self._rest)
            if room <= 0:
                raise self._over(f"{MAX_STRING_CHARACTERS:,} characters in one string")
            if not (piece := self._text.read(min(room, max(_PIECE, len(self._rest))))):
                whole, self._rest = self._rest, ""
                break
            text = self._rest + piece
            closed = _UP_TO_OPEN_STRING.match(text)
            whole = closed[0].rstrip("-NaInfity+.0123456789eE") if closed else ""
            self._rest = text[len(whole) :]
        bare = _STRINGS.sub("", whole)
        depths = self._depth + _STEPS[np.frombuffer(f" {bare}".encode(), np.uint8)].cumsum()
        if depths.max() > MAX_DEPTH:
            raise self._over(f"{MAX_DEPTH} levels of nesting")
        self._depth = depths[-1]
        has_long_number = _LONG_NUMBER.search(bare) is not None
        self.has_long_numbers |= has_long_number
        if has_long_number or "NaN" in bare or "Infinity" in bare:
            whole = _BEYOND_IJSON.sub(_stand_in, whole)
        return whole.encode()

    def _over(self, limit: str) -> InputError:
        return InputError(f"{self._file} is over the limit of {limit}. Check the file.")


def _stand_in(match: re.Match[str]) -> str:
    return match[1] or (json.dumps(_WAS_A_NUMBER + match[2]) if match[2] else "null")


def _with_numbers_back(value: Any) -> Any:
    if isinstance(value, dict):
        value.update({key: _with_numbers_back(inner) for key, inner in value.items()})
    elif isinstance(value, list | tuple):
        return type(value)(map(_with_numbers_back, value))
    elif isinstance(value, str) and (match := re.fullmatch(_WAS_A_NUMBER + r"(-?\d+)", value)):
        return int(match[1])
    return value


def streamed(
    file: TextFile, parse: Callable[..., Iterator], *args: Any, **options: Any
) -> Iterator:
    """What one of ijson's functions finds in `file`."""
    with file.opened() as text:
        pieces = _Pieces(file, text)
        try:
            for found in parse(pieces, *args, use_float=True, **options):
                yield _with_numbers_back(found) if pieces.has_long_numbers else found
        except ijson.JSONError as error:
            raise InputError(
                f"{file} is not valid JSON ({first_line(error)}). Correct it, or copy it again."
            ) from None


def json_items(file: TextFile, prefix: str) -> Iterator[Any]:
    return streamed(file, ijson.items, prefix, map_type=JsonObject)


def json_objects(file: TextFile, prefix: str) -> Iterator[dict[str, Any]]:
    """The objects at an ijson `prefix`. Anything else there is an empty one."""
    return (item if isinstance(item, dict) else {} for item in json_items(file, prefix))


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [v if isinstance(v, dict) else {} for v in value] if isinstance(value, list) else []


def json_entries(file: TextFile, prefix: str) -> Iterator[tuple[str, Any]]:
    return streamed(file, ijson.kvitems, prefix, map_type=JsonObject)


def survey(file: TextFile, most: int) -> tuple[dict[str, Any], dict[str, int]]:
    """An object's first `most` entries, each cut to `most` items, and how many items each has."""
    values: dict[str, Any] = {}
    lengths: dict[str, int] = {}
    depth, key, builder = 0, "", ijson.ObjectBuilder()
    for event, value in streamed(file, ijson.basic_parse):
        is_end = event in ("end_map", "end_array")
        depth -= is_end
        if depth == 1 and event == "map_key":
            if len(values) == most:
                break
            key, builder = value, ijson.ObjectBuilder()
            lengths[key] = 0
        elif depth:
            lengths[key] += depth == 2 and not is_end and event != "map_key"
            if lengths[key] <= most:
                builder.event(event, value)
                values[key] = builder.value
        depth += event in ("start_map", "start_array")
    return values, lengths
