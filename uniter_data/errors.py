"""The errors that stand for a user's mistake, and for a full disk."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PERMISSION_FIX = "Have its owner give you access, as with `chmod -R a+rX`, or name a copy."


class InputError(ValueError):
    """Bad input. The message names the file, the record and the fix."""


class MissingRecordError(InputError, KeyError):
    """A key that a database does not hold."""

    __str__ = InputError.__str__  # KeyError would print the message in quotes


class FullDiskError(OSError):
    """A write that failed for lack of space. The message names the path and the fix."""


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Turn any library's full-disk error, while `path` is written, into FullDiskError."""
    try:
        yield
    except (InputError, FullDiskError):
        raise
    except Exception as error:
        causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        if cause := next((cause for cause in causes if cause in str(error)), None):
            raise FullDiskError(
                f"{path} cannot be written ({cause}). Free some disk space, or write elsewhere, "
                "and run the command again."
            ) from None
        raise


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, which may run to a page."""
    return str(error).strip().partition("\n")[0]


def check_readable(path: Path) -> None:
    """Refuse a path that may not be read. Otherwise, a folder would only seem to be empty."""
    needed = os.R_OK | os.X_OK if path.is_dir() else os.R_OK
    if path.exists() and not os.access(path, needed):
        raise InputError(f"{path} may not be read. {PERMISSION_FIX}")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
