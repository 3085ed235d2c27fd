"""The error that stands for a user's mistake."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path

PERMISSION_FIX = "Have its owner give you access, as with `chmod -R a+rX`, or name a copy."


class InputError(ValueError):
    """Bad input. The message names the file, the record and the fix."""


class MissingRecordError(InputError, KeyError):
    """A key that a database does not hold."""

    __str__ = InputError.__str__  # KeyError would print the message in quotes


def check_readable(path: Path) -> None:
    """Listing a folder that may not be read finds nothing, which would pass for another fault."""
    if path.exists() and not os.access(path, os.R_OK | os.X_OK * path.is_dir()):
        raise InputError(f"{path} may not be read. {PERMISSION_FIX}")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
