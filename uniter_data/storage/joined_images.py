"""VCR's two image databases as one: an image's annotated regions, then its detected ones."""

import os
from pathlib import Path

import numpy as np

from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb, Regions
from uniter_data.storage.task_dbs import pair_keys


def image_folders(named: str | os.PathLike[str]) -> list[Path]:
    """A config names two as "annotated;detected"."""
    parts = [str(named)] if os.path.isdir(named) else str(named).split(";")
    return [Path(part.strip()).expanduser() for part in parts if part.strip()]


def joined(*parts: Regions) -> Regions:
    if len(parts) == 1:
        return parts[0]
    labels = [part.soft_labels for part in parts if part.soft_labels is not None]
    return Regions(
        np.concatenate([part.features for part in parts]),
        np.concatenate([part.boxes for part in parts]),
        np.concatenate(labels) if labels else None,
    )


class JoinedImages:
    """Keyed by pairs, as in `image_index`. Which database is which is told by an `example` pair."""

    def __init__(self, databases: list[DetectFeatLmdb], example: str) -> None:
        keys = pair_keys(example)
        self._parts: dict[int, DetectFeatLmdb] = {}  # by the place of their key in a pair
        for db in databases:
            free = (n for n, key in enumerate(keys) if key in db and n not in self._parts)
            if (place := next(free, None)) is None:
                raise InputError(
                    f"{db.img_dir} holds neither {keys[0]!r} nor {keys[1]!r}, or only the one that "
                    'another database has. Name the matching ones, as "annotated;detected".'
                )
            self._parts[place] = db
        if len({db.widths[0] for db in databases}) > 1:
            widths = " and ".join(f"{db.widths[0]} in {db.img_dir}" for db in databases)
            raise InputError(f"The width of features is {widths}. Use databases of one kind.")
        self.img_dir = Path(";".join(str(db.img_dir) for db in databases))
        self.widths = min((db.widths for db in databases), key=lambda widths: widths[1] or 0)

    def stored(self, pair: str) -> list[tuple[DetectFeatLmdb, str]]:
        keys = pair_keys(pair)
        return [(self._parts[place], keys[place]) for place in sorted(self._parts)]

    def __contains__(self, pair: str) -> bool:
        return all(key in db for db, key in self.stored(pair))

    def count(self, pair: str) -> int:
        return sum(db.count(key) for db, key in self.stored(pair))

    def regions(self, pair: str, count: int | None = None, soft_labels: bool = False) -> Regions:
        return joined(*(db.regions(key, None, soft_labels) for db, key in self.stored(pair)))
