"""Keeping this machine's folders out of exports and reports, which are made to be passed on."""

import os
import re
from typing import Any

_START_OF_PATH = re.compile(r"(?<![\w/.:~+<-])(?:~|\.\.)?/(?=[^\s/])")
_CHECKPOINT = re.compile(r"[^/]+/checkpoints/$")


def without_folders(text: str) -> str:
    """Each path in `text` loses the folders that exist here, but a checkpoint keeps its run's."""
    if text.startswith("data:"):
        return text
    kept, done = "", 0
    for match in _START_OF_PATH.finditer(text):
        start, end = match.span()
        while (slash := text.find("/", end)) > end and _is_folder(text[start:slash]):
            end = slash + 1
        if start >= done and end > match.end():
            folders = text[start:end]
            if not text[end:].strip(".,") and (last := folders.rstrip("/").rpartition("/")[2]):
                end -= len(last) + 1  # the path ends in a slash
            run = _CHECKPOINT.search(text[start:end])
            kept, done = kept + text[done:start] + (run[0] if run else ""), end
    return kept + text[done:]


def _is_folder(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))


def public_name(name: str) -> str:
    """A name on the Hub as it is, and of a local path only its last part."""
    is_on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not os.path.exists(name)
    return name if is_on_hub else os.path.basename(os.path.normpath(name))


def public_settings(values: Any) -> Any:
    """JSON, with its text as `without_folders` leaves it."""
    if isinstance(values, dict):
        return {key: public_settings(value) for key, value in values.items()}
    return without_folders(values) if isinstance(values, str) else values
