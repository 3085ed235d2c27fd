"""What `prepare-images` reads from, and listing a folder's files."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.files.delimited import IMAGE_SUFFIX
from uniter_data.files.lines import Broken
from uniter_data.prepare.image_keys import ImageKeys
from uniter_data.randomness import derive_seed


@dataclass(slots=True)
class ImageRecord:
    where: str
    key: str
    arrays: Mapping[str, np.ndarray]
    count: int | None = None  # regions in use; None leaves it to the confidence threshold


Wanted = Callable[[int, str], bool]  # from an image's number and key
Records = Iterator[ImageRecord | Broken]


@dataclass
class ImageSource:
    description: str
    identity: str  # changes when the files do, so that a stale half-done import is not continued
    total: int | None
    read: Callable[[Wanted], Records]
    meta: dict[str, Any] = field(default_factory=dict)


def image_files(folder: Path) -> list[str]:
    """Photographs and .npz files relative to `folder`, sorted, without hidden ones."""
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        is_new = real not in seen
        seen.add(real)
        folders[:] = sorted(f for f in folders if is_new and not f.startswith((".", "__MACOSX")))
        prefix = os.path.relpath(parent, folder) + "/" if parent != str(folder) else ""
        found += [prefix + name for name in files if is_new and not name.startswith(".")]
    return sorted(name for name in found if re.search(IMAGE_SUFFIX + "$", name, re.I))


def keyed_files(folder: Path, names: list[str]) -> dict[str, str]:
    """Key → relative path."""
    keys = ImageKeys(names)
    files: dict[str, str] = {}
    for name in names:
        key = keys(name).encode(errors="backslashreplace").decode()
        if files.setdefault(key, name) != name:
            raise InputError(
                f"{folder / files[key]} and {folder / name} would both have the key {key!r}. "
                "Rename or remove one."
            )
    return files


def identity_of(paths: Iterator[Path]) -> str:
    digest = 0
    for path in paths:
        status = path.stat() if path.exists() else path.lstat()
        digest = derive_seed(digest, ascii(path.name), status.st_size, status.st_mtime_ns)
    return f"{digest:x}"
