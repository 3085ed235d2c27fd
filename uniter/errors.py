"""The failures that are reported as one message, and their exit statuses."""

from uniter_data.errors import InputError
from uniter_model.errors import ModelError


class RunError(RuntimeError):
    """A run that cannot go on, through no mistake in its input."""


EXPECTED_ERRORS = (InputError, ModelError, RunError, OSError)
_PATH_MISTAKES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def exit_status(error: BaseException) -> int:
    return 2 if isinstance(error, (InputError, ModelError, *_PATH_MISTAKES)) else 1


def error_message(error: BaseException) -> str:
    if isinstance(error, _PATH_MISTAKES) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path."
    return str(error)
