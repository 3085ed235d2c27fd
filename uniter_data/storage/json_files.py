"""JSON files, with errors that name the file."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from toolz import partition_all

from uniter_data.errors import PERMISSION_FIX, InputError

_CHUNK_SIZE, _SEARCHED_SIZE = 1 << 18, 1 << 12
_BEFORE_A_KEY = re.compile(r',(?=\s*"[^"]*"\s*:)')


@contextmanager
def json_stream(path: Path) -> Iterator[IO[str]]:
    """Open a JSON file, and turn errors in opening or parsing it into InputError."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except PermissionError:
        raise InputError(f"{path} may not be read. {PERMISSION_FIX}") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{path} is not valid JSON in UTF-8 ({cause}). Correct it, or copy it again."
        ) from None


def read_json(path: Path) -> Any:
    with json_stream(path) as file:
        return json.load(file)


def read_json_map(path: Path, is_typed: bool = False) -> dict[str, Any]:
    """Read one JSON object. If it `is_typed` by a person, a repeated key is refused."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{path} has the key {key!r} twice. Remove one.")
        return content

    with json_stream(path) as file:
        content = json.load(file, object_pairs_hook=without_repeats if is_typed else None)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object, {{...}}. Check the path.")
    return content


def json_map_chunks(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON object that may be too large to hold, as dicts of consecutive entries."""
    with json_stream(path) as file:
        text = ""
        while piece := file.read(max(_CHUNK_SIZE, len(text))):  # doubling, while no cut is found
            chunk, text = _leading_entries(text + piece)
            yield chunk
        if not isinstance(rest := json.loads(text), dict):
            raise InputError(f"{path} must hold one JSON object, {{...}}. Check the path.")
        yield rest


def _leading_entries(text: str) -> tuple[dict[str, Any], str]:
    """The entries before a comma near the end, and the start of an object with the others.

    What is cut at a comma parses only if that comma lies between two of the outermost entries.
    """
    commas = _BEFORE_A_KEY.finditer(text, max(0, len(text) - _SEARCHED_SIZE))
    for cut in reversed([comma.start() for comma in commas][-2:]):
        with suppress(ValueError):
            return json.loads(text[:cut] + "}"), "{" + text[cut + 1 :]
    return {}, text


def write_json_map(path: Path, entries: Iterable[tuple[str, Any]]) -> None:
    """As `write_json` of their dict without an indent, but a few entries at a time."""
    with path.open("w", encoding="ascii") as file:
        file.write("{")
        for number, chunk in enumerate(partition_all(4096, entries)):
            file.write((", " if number else "") + json.dumps(dict(chunk))[1:-1])
        file.write("}\n")


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    # ASCII only: UNITER's code opens these files in the locale's encoding.
    path.write_text(json.dumps(content, indent=indent) + "\n", encoding="ascii")
