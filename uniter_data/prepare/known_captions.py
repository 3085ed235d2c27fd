"""What text databases hold already, when more is merged with them or appended to them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from uniter_data.errors import InputError
from uniter_data.prepare.entries import Entry
from uniter_data.storage.origins import Origin, read_origins, why_another_file
from uniter_data.storage.text_db import TxtTokLmdb, keys_of


class MeantFiles:
    """The file that each key stands for, as far as databases record it."""

    def __init__(self, databases: Sequence[TxtTokLmdb]) -> None:
        self._origins = {k: origin for db in databases for k, origin in read_origins(db.db_dir)}
        self.keys_by_name = {origin.name: key for key, origin in self._origins.items()}

    def check(self, entry: Entry, keys: Sequence[str]) -> None:
        for image, key in zip(entry.images, keys):
            if (origin := self._origins.get(key)) is None:
                if image.key is not None and image.name != key:
                    self._origins[key] = Origin("", image.name, image.fingerprint)
            elif why := why_another_file(image.name, image.fingerprint, origin):
                raise InputError(
                    f"{entry.where}: the image {why}, yet both have the key {key!r}. Keep them in "
                    "separate databases, or if they are the same, pass --match_by_name."
                )


class KnownCaptions:
    """Finds captions that are stored already. It reads only those of the new input's images."""

    def __init__(self, databases: Sequence[TxtTokLmdb]) -> None:
        self._databases = databases
        self._unmatched: dict[str, list[int]] = {}  # by image, a hash for each of its captions

    def has(self, entry: Entry, record: Mapping[str, Any]) -> bool:
        """Whether it is stored. A stored caption matches once, so an input's repeats are added."""
        for txt_db in self._databases if entry.id else ():
            if entry.id in txt_db.id2len:
                stored = txt_db[entry.id]
                if any(stored.get(name) != record[name] for name in ("input_ids", "img_fname")):
                    raise InputError(
                        f"{entry.where}: {txt_db.db_dir} has another caption of this id. Merge the "
                        "two into a new database, which numbers them anew."
                    )
                return True
        if entry.id:
            return False
        unmatched = self._captions_of("\t".join(keys_of(record["img_fname"])))
        for mark in (hash(record.get("raw")), hash(tuple(record["input_ids"]))):
            if mark in unmatched:
                unmatched.remove(mark)
                return True
        return False

    def _captions_of(self, image: str) -> list[int]:
        if image not in self._unmatched and image in self._rows_by_image:
            records = (db[db.caption_ids[index]] for db, index in self._rows_by_image.pop(image))
            self._unmatched[image] = [hash(r.get("raw") or tuple(r["input_ids"])) for r in records]
        return self._unmatched.get(image, [])

    @cached_property
    def _rows_by_image(self) -> dict[str, list[tuple[TxtTokLmdb, int]]]:
        rows = defaultdict(list)
        for txt_db in self._databases:
            sets, set_of = txt_db.image_sets
            images = list(sets)
            for index, image in enumerate(set_of.tolist()):
                rows[images[image]].append((txt_db, index))
        return rows
