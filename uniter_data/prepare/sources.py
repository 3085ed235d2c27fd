"""What `prepare-images` reads from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from uniter_data.errors import InputError
from uniter_data.randomness import derive_seed
from uniter_data.readers.image_keys import ImageKeys
from uniter_data.readers.records import Passed, SkippedInput
from uniter_data.storage.image_layout import RegionRule
from uniter_data.storage.origins import Origin


@dataclass(slots=True)
class ImageRecord:
    where: str
    key: str
    arrays: Mapping[str, np.ndarray]
    count: int | None = None  # regions in use; None leaves it to the confidence threshold
    origin: Origin | None = None


class Wanted(Protocol):
    """Asked before an image is read. A photograph can tell its `origin`, with its fingerprint."""

    def __call__(
        self, number: int, key: str, origin: Callable[[], Origin] | None = None
    ) -> bool: ...


ImageEvents = Iterator[ImageRecord | SkippedInput]


@dataclass
class ImageSource:
    description: str
    identity: str  # changes when the files do, so that a stale half-done import is not continued
    total: int | None
    events: Callable[[Wanted], ImageEvents]
    meta: dict[str, Any] = field(default_factory=dict)
    is_imported: bool = False  # another tool made its boxes and chose their order
    hint: str = ""  # for an error: how else its numbers could be read
    layout: RegionRule | None = None  # where it is not the default one


def keyed_files(folder: Path, names: list[str]) -> dict[str, str]:
    """Map each file's key to its relative path, and refuse two files with one key."""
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


def identity_of(paths: Iterable[Path]) -> str:
    digest = 0
    for path in paths:
        status = path.stat() if path.exists() else path.lstat()
        digest = derive_seed(digest, ascii(path.name), status.st_size, status.st_mtime_ns)
    return f"{digest:x}"


def joined_source(sources: Sequence[ImageSource], others: Sequence[Passed]) -> ImageSource:
    """Read the sources one after the other. `others` are the unread files beside them."""

    def events(wanted: Wanted) -> ImageEvents:
        yield from others
        if len(sources) == 1:
            yield from sources[0].events(wanted)
            return
        keys: set[str] = set()

        def is_wanted(number: int, key: str, origin: Callable[[], Origin] | None = None) -> bool:
            if key in keys:
                raise InputError(f"Two of the inputs hold {key!r}. Prepare them separately.")
            keys.add(key)
            return wanted(len(keys) - 1, key, origin)

        for source in sources:
            yield from source.events(is_wanted)

    first, totals = sources[0], [source.total for source in sources]
    more = f", and {len(sources) - 1:,} more" if len(sources) > 1 else ""
    return replace(
        first,
        description=first.description + more,
        identity="".join(source.identity for source in sources),
        total=sum(filter(None, totals)) if all(totals) else None,
        events=events,
    )
