"""The failures that are reported as one message, and their exit statuses."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from uniter_data.errors import InputError
from uniter_model.errors import ModelError


class RunError(RuntimeError):
    """A run that cannot go on, through no mistake in its input."""


class RunStopped(RunError):
    """A signal has stopped a run that was started from Python. It is saved, and can go on."""


EXPECTED_ERRORS = (InputError, ModelError, RunError, OSError)
_PATH_MISTAKES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


@contextmanager
def memory_failures() -> Iterator[None]:
    """Turns each of the ways in which memory runs out into one RunError."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        signs = ("out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED")
        is_memory = isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM
        if isinstance(error, RunError) or not (is_memory or any(s in str(error) for s in signs)):
            raise
        where = "on the GPU" if "CUDA" in str(error) or "CUBLAS" in str(error) else "on the host"
        raise RunError(
            f"There is too little memory {where}. In a new run, lower train_batch_size and take "
            "more batches in an update. To continue one, set activation_checkpointing, lower "
            "val_batch_size or n_workers, or get more memory. In evaluation, lower --batch_size."
        ) from None


def exit_status(error: BaseException) -> int:
    return 2 if isinstance(error, (InputError, ModelError, *_PATH_MISTAKES)) else 1


def error_message(error: BaseException) -> str:
    if isinstance(error, PermissionError) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    if isinstance(error, _PATH_MISTAKES) and error.filename:
        return f"{error.filename}: {error.strerror}. Check the path."
    return str(error)
