"""Paths as people write them in configs and job scripts, where no shell has expanded them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Z_][A-Z0-9_]*)\b")


def expand_path(path: str) -> str:
    """With `~` and `$VARIABLE` replaced, unless a file has that very name."""
    if os.path.lexists(path):
        return path
    for braced, bare in _VARIABLE.findall(path):
        if not os.environ.get(braced or bare):
            raise ValueError(
                f"{path} names the variable {braced or bare}, which is not set. Set it."
            )
    return os.path.expanduser(os.path.expandvars(path))


def short_names(paths: Sequence[Path]) -> list[str]:
    """Name each path by its part below the folder that all share."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return [str(path.relative_to(shared)) for path in whole]
