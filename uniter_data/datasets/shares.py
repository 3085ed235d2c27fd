"""A seeded share of some databases' images, where a smaller share lies within a larger one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from uniter_data.randomness import derive_seed
from uniter_data.storage.task_dbs import ReTxtTokLmdb
from uniter_data.storage.text_db import TxtTokLmdb

ClassesOf = Callable[[Mapping[str, Any]], Iterable[Hashable] | None]  # None: a row without a label
_FEWEST = 2  # retrieval needs another image as a negative


def keep_share(
    txt_dbs: Sequence[TxtTokLmdb], share: float, seed: int, classes_of: ClassesOf | None = None
) -> str:
    """Leave out the rows of all other images, and return a sentence on what is kept."""
    units = [_units(txt_db) for txt_db in txt_dbs]
    classes: dict[str, set[Hashable]] = defaultdict(set)
    for txt_db, of_db in zip(txt_dbs, units):
        for id_, unit in zip(txt_db.caption_ids, of_db):
            if (own := classes_of(txt_db[id_]) if classes_of else ()) is not None:
                classes[unit].update(own)
    order, rows = in_kept_order(classes, seed), sum(map(len, txt_dbs))
    kept = set(order[: max(_FEWEST, round(share * len(order)))])
    for own_units in map(set, units):  # no database is left empty
        kept.update(islice((unit for unit in order if unit in own_units), 1))
    for txt_db, of_db in zip(txt_dbs, units):
        txt_db.keep(np.array([unit in kept for unit in of_db], bool))
    lost = set().union(*classes.values()).difference(*(classes[unit] for unit in kept))
    return (
        f"train_fraction {share:g} keeps {len(kept):,} of {len(order):,} images, with "
        f"{sum(map(len, txt_dbs)):,} of {rows:,} rows."
        + (f" That is too few for {len(lost):,} of the classes." if lost else "")
    )


def in_kept_order(classes: Mapping[str, set[Hashable]], seed: int) -> list[str]:
    """Shuffle the units, and then move the first of each class to the front."""
    seen: set[Hashable] = set()
    firsts: list[str] = []
    others: list[str] = []
    for unit in sorted(classes, key=lambda unit: derive_seed(seed, "share", unit)):
        (others if classes[unit] <= seen else firsts).append(unit)
        seen |= classes[unit]
    return firsts + others


def _units(txt_db: TxtTokLmdb) -> list[str]:
    """What each row is kept or left out with: its images, or without any, the row alone."""
    keys, key_of = txt_db.image_index if isinstance(txt_db, ReTxtTokLmdb) else txt_db.image_sets
    return [keys[n] or f"row {id_}" for n, id_ in zip(key_of.tolist(), txt_db.caption_ids)]
