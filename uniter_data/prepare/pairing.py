"""Finding a caption's image in a database, and refusing a match that may be a coincidence."""

import re
import shlex
from functools import cached_property

from uniter_data.errors import InputError
from uniter_data.files.captions import Numbering
from uniter_data.files.embedded import Photograph
from uniter_data.prepare.image_keys import KeyMatcher, path_of
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.origins import Origin, read_origins

_SPLIT_FOLDER = re.compile(r"(train|val|dev|test)(?:ing|id|idation)?[-_]?(?:\d*|images|set)")
_ROW_KEY = re.compile(r"(?:.*/)?((?:gcc|sbu)(?:_[a-z]+\d*)?_)?(\d{1,18})\.npz", re.A)
_IMG2DATASET_DIGITS = 9


class NamedImages:
    """By name. `strangers` has, for each name whose namesake is another file, why we think so."""

    def __init__(self, img_db: DetectFeatLmdb, trusts_names: bool = False) -> None:
        self._img_db, self._trusts_names = img_db, trusts_names
        self._matcher = KeyMatcher(img_db, img_db.img_dir)
        self.strangers: dict[str, str] = {}

    @cached_property
    def _origins(self) -> dict[str, Origin]:
        return dict(read_origins(self._img_db.img_dir))

    def find(self, name: str, own_key: str, photograph: Photograph | None = None) -> str | None:
        key = self._matcher.find(name, own_key)
        folders = [] if "://" in name else path_of(name).casefold().split("/")[:-1]
        if key is None and "/" in own_key and folders:
            # The captions span folders with files of one name, and the database may hold one.
            key = self._matcher.find(name)
            origin, depth = self._origins.get(key or ""), own_key.count("/")
            return key if origin and _folders(origin)[-depth:] == folders[-depth:] else None
        if key is None or self._trusts_names or not (folders or photograph):
            return key
        if (origin := self._origins.get(key)) is None:
            return key
        file = f"{origin.source}/{origin.name}"
        if photograph and origin.fingerprint is not None:
            if photograph.fingerprint == origin.fingerprint:
                return key
            self.strangers[name] = f"{name!r} is another photograph than {file}"
        elif _is_elsewhere(name, folders, origin):
            self.strangers[name] = f"{name!r} is in another folder than {file}"
        else:
            return key
        return None


def _folders(origin: Origin) -> list[str]:
    return path_of(f"{origin.source}/{origin.name}").casefold().split("/")[:-1]


def _is_elsewhere(name: str, folders: list[str], origin: Origin) -> bool:
    """Folders inside the source must agree. The source's own name is free, unless a split's."""
    stems = [path_of(each).casefold().rpartition("/")[2] for each in (name, origin.name)]
    if stems[0] != stems[1] or stems[0].startswith(("coco_", "flickr30k_")):
        return False  # a published id, which is the same image in any folder
    theirs, inside = _folders(origin), origin.name.count("/")
    if inside and any(a != b for a, b in zip(reversed(folders), reversed(theirs[-inside:]))):
        return True
    ours, others = (
        {match[1] for folder in each if (match := _SPLIT_FOLDER.fullmatch(folder))}
        for each in (folders[-2:], theirs[-inside - 2 :])
    )
    return bool(ours and others and not ours & others)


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

    def find(self, name: str, own_key: str, photograph: Photograph | None = None) -> str | None:
        return self._keys.get(int(name))

    def check_count(self) -> None:
        """Once the rows are counted: do the images look as if they were counted otherwise?"""
        numbering, low, high = self._numbering, min(self._keys), max(self._keys)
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
        is_img2dataset = self._width == _IMG2DATASET_DIGITS
        is_explained = numbering.first_without_url or (is_img2dataset and not numbering.titles)
        if low > 0 and (high >= numbering.rows or not is_explained):
            raise InputError(
                f"{rows}: the images seem to count from 1. Pass --first_row 1 if they do, or "
                "--first_row 0 if the first image is only missing."
            )
        if is_img2dataset and high >= numbering.rows:
            raise InputError(
                f"{rows}, so its names may not be row numbers: img2dataset's are only if a shard's "
                "size is a power of ten. Name img2dataset's output in place of the table, or pass "
                "--first_row 0 if the table is the start of a longer one."
            )
