"""What `prepare-images` reads from, and listing a folder's files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.files.archives import folder_members
from uniter_data.files.lines import Broken
from uniter_data.files.records import Aside, Passed
from uniter_data.prepare.image_keys import ImageKeys
from uniter_data.randomness import derive_seed
from uniter_data.storage.image_layout import RegionRule
from uniter_data.storage.origins import Origin


@dataclass(slots=True)
class ImageRecord:
    where: str
    key: str
    arrays: Mapping[str, np.ndarray]
    count: int | None = None  # regions in use; None leaves it to the confidence threshold
    origin: Origin | None = None


Wanted = Callable[[int, str], bool]  # from an image's number and key
Records = Iterator[ImageRecord | Broken]
ImageEvents = Iterator[ImageRecord | Aside]


@dataclass
class ImageSource:
    description: str
    identity: str  # changes when the files do, so that a stale half-done import is not continued
    total: int | None
    read: Callable[[Wanted], Records]
    meta: dict[str, Any] = field(default_factory=dict)
    events: Callable[[Wanted], ImageEvents] | None = None  # `read`, with all that it passes over
    is_imported: bool = False  # another tool made its boxes and chose their order
    hint: str = ""  # how else its numbers could be read
    layout: RegionRule | None = None  # where it is not the default one

    @classmethod
    def of(
        cls,
        description: str,
        identity: str,
        total: int | None,
        events: Callable[[Wanted], ImageEvents],
        **more: Any,
    ) -> "ImageSource":
        def read(wanted: Wanted) -> Records:
            return (event for event in events(wanted) if isinstance(event, ImageRecord | Broken))

        return cls(description, identity, total, read, events=events, **more)


def listed_images(folder: Path) -> tuple[list[str], list[Passed]]:
    """Photographs and .npz files relative to `folder`, sorted, and all other files."""
    names, others = [], []
    for member in folder_members(folder):
        if not member.is_hidden and (member.is_features or member.is_photograph()):
            names.append(member.name)
        else:
            others.append(member.passed())
    return names, others


def image_files(folder: Path) -> list[str]:
    return listed_images(folder)[0]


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


def joined_source(sources: Sequence[ImageSource], others: Sequence[Passed]) -> ImageSource:
    """One after the other, and the files beside them that are not read."""

    def events(wanted: Wanted) -> ImageEvents:
        yield from others
        if len(sources) == 1:
            yield from (sources[0].events or sources[0].read)(wanted)
            return
        keys: set[str] = set()

        def is_wanted(number: int, key: str) -> bool:
            if key in keys:
                raise InputError(f"Two of the inputs hold {key!r}. Prepare them separately.")
            keys.add(key)
            return wanted(len(keys) - 1, key)

        for source in sources:
            yield from (source.events or source.read)(is_wanted)

    first, totals = sources[0], [source.total for source in sources]
    return ImageSource.of(
        first.description + f", and {len(sources) - 1:,} more" * (len(sources) > 1),
        "".join(source.identity for source in sources),
        sum(filter(None, totals)) if all(totals) else None,
        events,
        meta=first.meta,
        is_imported=first.is_imported,
        hint=first.hint,
        layout=first.layout,
    )
