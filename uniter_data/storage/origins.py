"""Which file each image of a database came from. A key alone may fit another file of its name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from uniter_data.errors import InputError

ORIGINS = "origins.jsonl"


class Origin(NamedTuple):
    source: str  # the folder, shard or file, as an absolute path
    name: str  # within it
    fingerprint: int | None = None  # of a photograph


def read_origins(img_dir: Path) -> Iterator[tuple[str, Origin]]:
    """Nothing for a database that does not record them. A later line outranks an earlier one."""
    path = img_dir / ORIGINS
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                source, images = json.loads(line)
                yield from ((key, Origin(source, *origin)) for key, origin in images.items())
            except (ValueError, TypeError, AttributeError):
                raise InputError(f"{path}, line {number} is damaged. Delete that file.") from None


def append_origins(img_dir: Path, origins: dict[str, Origin]) -> None:
    by_source: dict[str, dict[str, tuple[str, int | None]]] = {}
    for key, (source, name, fingerprint) in origins.items():
        by_source.setdefault(source, {})[key] = (name, fingerprint)
    with (img_dir / ORIGINS).open("a") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in by_source.items())
