"""The error that stands for a user's mistake."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the file, the record and the fix."""


class MissingRecordError(InputError, KeyError):
    """A key that a database does not hold."""

    __str__ = InputError.__str__  # KeyError would print the message in quotes


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
