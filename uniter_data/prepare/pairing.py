"""Finding a caption's image in a database, and refusing a match that may be a coincidence."""

import re
import shlex
from functools import cached_property

import numpy as np

from uniter_data.errors import InputError
from uniter_data.readers.image_keys import KeyMatcher, path_of
from uniter_data.readers.images import ImageRef
from uniter_data.readers.row_numbers import Numbering
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.origins import Origin, folders_of, read_origins, why_another_file

_ROW_KEY = re.compile(r"(?:.*/)?((?:gcc|sbu)(?:_[a-z]+\d*)?_)?(\d{1,18})\.npz", re.A)
# img2dataset's names are a shard's number in five digits, then the row's place in that shard.
_SHARD_DIGITS, _IMG2DATASET_WIDTHS = 5, range(6, 11)
_USUAL_IMG2DATASET_WIDTH = 9
_NAME_ITS_OUTPUT = "Name img2dataset's output in place of the table"


class NamedImages:
    """Finds images by name. `strangers` says, by name, why a match was taken for another file."""

    def __init__(self, img_db: DetectFeatLmdb, trusts_names: bool = False) -> None:
        self._img_db, self._trusts_names = img_db, trusts_names
        self._matcher = KeyMatcher(img_db, img_db.img_dir)
        self.strangers: dict[str, str] = {}

    @cached_property
    def _origins(self) -> dict[str, Origin]:
        return dict(read_origins(self._img_db.img_dir))

    def find(self, image: ImageRef, own_key: str | None = None) -> str | None:
        """Return the image's key. `own_key` is the shortest form of its name that is unique."""
        name = self._stored_name(image)
        if own_key is None or name != image.name:
            own_key = path_of(name).rpartition("/")[2]
        key = image.key if image.key in self._img_db else self._matcher.find(name, own_key)
        folders = folders_of(name)
        if key is None and "/" in own_key and folders:
            # The captions span folders with files of one name, and the database may hold one.
            key = self._matcher.find(name)
            origin, depth = self._origins.get(key or ""), own_key.count("/")
            theirs = folders_of(f"{origin.source}/{origin.name}") if origin else []
            return key if theirs[-depth:] == folders[-depth:] else None
        if key is None or self._trusts_names or (not folders and image.fingerprint is None):
            return key
        if (origin := self._origins.get(key)) is None:
            return key
        if why := why_another_file(name, image.fingerprint, origin):
            self.strangers[image.name] = why
        return None if why else key

    def _stored_name(self, image: ImageRef) -> str:
        """The first of its names that is a key, or else the first that matches one."""
        if not image.other_names:
            return image.name
        names = (image.name, *image.other_names)
        exact = (name for name in names if name in self._img_db)
        return next(exact, None) or next(filter(self._matcher.find, names), image.name)


class NumberedImages:
    """Row N finds the image named N, padded with zeros to any one width."""

    def __init__(self, img_db: DetectFeatLmdb, numbering: Numbering) -> None:
        self._where, self._numbering = img_db.img_dir, numbering
        self._keys: dict[int, str] = {}
        padded: dict[int, str] = {}  # a key of each width
        shortest = (99, "")
        for match in filter(None, map(_ROW_KEY.fullmatch, img_db)):
            key, digits = match[0], match[2]
            if self._keys.setdefault(int(digits), key) != key:
                raise self._unclear(self._keys[int(digits)], key)
            shortest = min(shortest, (len(digits), key))
            if len(digits) > 1 and digits[0] == "0":
                padded[len(digits)] = key
        self._width = max(padded, default=0)
        if shortest[0] < self._width:
            raise self._unclear(shortest[1], padded[self._width])
        if not self._keys:
            column = shlex.quote(numbering.url_column)
            raise InputError(
                f"The captions name images by row number, but the keys of {self._where} look like "
                f"{next(iter(img_db), '')!r}. If the URLs end in those names, pass "
                f"--image_column {column}; otherwise choose the column that holds them."
            )

    def _unclear(self, *keys: str) -> InputError:
        return InputError(
            f"{self._where} holds both {keys[0]!r} and {keys[1]!r}, so its images are not the rows "
            "of one table. Prepare each table's images into a database of their own."
        )

    def find(self, image: ImageRef, own_key: str | None = None) -> str | None:
        return self._keys.get(int(image.name))

    def check_count(self) -> None:
        """Once the rows are counted: do the images look as if they were counted otherwise?"""
        numbering, low, high = self._numbering, min(self._keys), max(self._keys)
        if self._width in _IMG2DATASET_WIDTHS:
            self._check_shards(10 ** (self._width - _SHARD_DIGITS))
        if numbering.first_row is not None:
            return
        rows = f"The rows are 0 to {numbering.rows - 1}, and {self._where} has {low} to {high}"
        if numbering.first_without_url and low == 0:
            line = numbering.first_without_url.rpartition(" ")[2]
            raise InputError(
                f"{numbering.first_without_url} has no URL, yet image 0 exists, so it may be a "
                f"title. Pass --skip_lines {line} if it is, or "
                "--first_row 0 if it is row 0."
            )
        is_usual = self._width == _USUAL_IMG2DATASET_WIDTH
        is_explained = numbering.first_without_url or (is_usual and not numbering.titles)
        if low > 0 and (high >= numbering.rows or not is_explained):
            raise InputError(
                f"{rows}: the images seem to count from 1. Pass --first_row 1 if they do, or "
                "--first_row 0 if the first image is only missing."
            )
        if self._width in _IMG2DATASET_WIDTHS and high >= numbering.rows:
            raise InputError(
                f"{rows}, so its names may not be row numbers: img2dataset's are only if a shard's "
                f"size is a power of ten. {_NAME_ITS_OUTPUT}, or pass --first_row 0 if the table "
                "is the start of a longer one."
            )

    def _check_shards(self, room: int) -> None:
        """Refuse names that jump, as they do where a shard has fewer rows than `room`."""
        numbers = np.fromiter(self._keys, np.int64)
        shards, places = np.divmod(numbers, room)
        before_last = places[shards < shards.max()]
        if len(before_last):
            size, count = before_last.max() + 1, len(np.unique(shards)) - 1
            # The chance that failed downloads alone have left the end of each shard empty.
            missing = max(1 - len(before_last) / (size * count), 1 / (len(before_last) + 1))
            if missing ** ((room - size) * count) < 1e-6:
                raise InputError(
                    f"The names in {self._where} jump after every {size:,}, as img2dataset's do "
                    f"with shards of that size, so they are not row numbers. {_NAME_ITS_OUTPUT}."
                )
        for end in self._numbering.table_ends[:-1]:
            next_shard = -(-end // room) * room
            if end < next_shard and not ((end <= numbers) & (numbers < next_shard)).any():
                raise InputError(
                    f"{self._where} has no image from {end:,} to {next_shard - 1:,}, where the "
                    "next table would go on: img2dataset starts each on a new shard. "
                    f"{_NAME_ITS_OUTPUT}s."
                )
