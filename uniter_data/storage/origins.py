"""Which file each image of a database came from, or is meant to be.

A key alone may fit another file of its name.
"""

import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from uniter_data.errors import InputError

ORIGINS = "origins.jsonl"
_SPLIT_FOLDER = re.compile(r"(train|val|dev|test)(?:ing|id|idation)?[-_]?(?:\d*|images|set)")


class Origin(NamedTuple):
    source: str  # the folder, shard or file, as an absolute path
    name: str  # within it
    fingerprint: int | None = None  # of a photograph


def read_origins(img_dir: Path) -> Iterator[tuple[str, Origin]]:
    """Yield each key with its origin, if any are recorded. A later one outranks an earlier."""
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


def origins_stamp(img_dir: Path) -> str | None:
    """Return a short checksum that tells one database's origins from another's."""
    if not (path := img_dir / ORIGINS).is_file():
        return None
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{zlib.crc32(file.read(1 << 16)):08x}"


def folders_of(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").casefold().split("/")
    return [] if "://" in path else [part for part in parts[:-1] if part not in ("", ".")]


def split_named(folder: str) -> str | None:
    match = _SPLIT_FOLDER.fullmatch(folder)
    return match[1] if match else None


def why_another_file(name: str, fingerprint: int | None, origin: Origin) -> str | None:
    """Why the image of this `name` is not the stored one, though their keys match."""
    file = f"{origin.source}/{origin.name}"
    if fingerprint is not None and origin.fingerprint is not None:
        is_same = fingerprint == origin.fingerprint
        return None if is_same else f"{name!r} is another photograph than {file}"
    return f"{name!r} is in another folder than {file}" if _is_elsewhere(name, origin) else None


def _is_elsewhere(name: str, origin: Origin) -> bool:
    """Whether `name` is in other folders. Above the source, only a split's folder counts."""
    stems = [PurePosixPath(each.replace("\\", "/")).stem.casefold() for each in (name, origin.name)]
    if stems[0] != stems[1] or stems[0].startswith(("coco_", "flickr30k_")):
        return False  # a published id, which is the same image in any folder
    folders, theirs = folders_of(name), folders_of(f"{origin.source}/{origin.name}")
    inside = origin.name.count("/")
    if inside and any(a != b for a, b in zip(reversed(folders), reversed(theirs[-inside:]))):
        return True
    ours, others = (
        set(filter(None, map(split_named, each))) for each in (folders[-2:], theirs[-inside - 2 :])
    )
    return bool(ours and others and not ours & others)


def check_same_files(txt_dir: Path, paired_with: str | None, img_dir: Path) -> None:
    """Refuse images that are other files than the captions name. `paired_with` has passed."""
    if not (txt_dir / ORIGINS).is_file() or origins_stamp(img_dir) in (None, paired_with):
        return
    meant = dict(read_origins(txt_dir))
    for key, origin in read_origins(img_dir):
        if key in meant and (why := why_another_file(*meant[key][1:], origin)):
            raise InputError(
                f"{txt_dir} does not go with {img_dir}: the image {why}. Name its own image "
                "database, or if they are the same, prepare it again with --match_by_name."
            )
