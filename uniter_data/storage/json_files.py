"""JSON files, with errors that name the file."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import ijson

from uniter_data.errors import PERMISSION_FIX, InputError


@contextmanager
def json_stream(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes after any byte-order mark; parsing errors become InputError."""
    try:
        with path.open("rb") as file:
            if file.read(3) != codecs.BOM_UTF8:
                file.seek(0)
            yield file
    except PermissionError:
        raise InputError(f"{path} may not be read. {PERMISSION_FIX}") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except (json.JSONDecodeError, ijson.JSONError, UnicodeDecodeError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{path} is not valid JSON in UTF-8 ({cause}). Correct it, or copy it again."
        ) from None


def read_json(path: Path) -> Any:
    with json_stream(path) as file:
        return json.load(file)


def read_json_map(path: Path, is_typed: bool = False) -> dict[str, Any]:
    """`is_typed` by a person, as a config is: then a repeated key is refused."""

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


def stream_json_map(path: Path) -> Iterator[tuple[str, Any]]:
    """The entries of a JSON object that may be too large to hold as a dict."""
    with json_stream(path) as file:
        yield from ijson.kvitems(file, "", use_float=True)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    # ASCII only: UNITER's code opens these files in the locale's encoding.
    path.write_text(json.dumps(content, indent=indent) + "\n", encoding="ascii")
