"""Which entries of an input are wanted, and the keys of their images."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import cast

from uniter_data.errors import InputError
from uniter_data.prepare.entries import Entry, EntrySource
from uniter_data.prepare.pairing import NamedImages, NumberedImages
from uniter_data.readers.image_keys import ImageKeys, KeyMatcher, Namesakes, path_of
from uniter_data.readers.images import ImageRef
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import Broken
from uniter_data.readers.skipping import Skipper
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.origins import split_named

ALL_SPLITS = "all"
_SHARD_NAME = re.compile(r"(?:.*[-_])??([a-z]+)(?:[-_]\d[-\w]*)?\.(?:parquet|arrow|tar)")
UNSELECTED, WITHOUT_IMAGE, NAMESAKE = "not selected", "image absent", "image only a namesake"


@dataclass
class LeftOut:
    """What a selection did not find, for the closing words."""

    without_image: Counter[str] = field(default_factory=Counter)  # entries by absent image
    unused_listed: int = 0  # images of the list that have no entry
    namesake: str | None = None  # the first image that was found only by a coincidence of names


@dataclass
class Selection:
    splits: Sequence[str] = ()
    image_list: TextFile | None = None
    img_db: DetectFeatLmdb | None = None
    match_by_name: bool = False  # even where the database knows of another folder or content
    folders: Sequence[Path] = ()  # among the inputs; their shards and sub-folders may name splits


@lru_cache(maxsize=64)
def _split_name(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip(" .")


class Selector:
    """`known_keys` has, by name, the keys that a database has given to its images already."""

    def __init__(
        self, source: EntrySource, selection: Selection, known_keys: Mapping[str, str]
    ) -> None:
        self._source, self._selection, self._known_keys = source, selection, known_keys
        self._splits = {_split_name(n) for names in selection.splits for n in names.split(",")}
        file = selection.image_list
        self._listed = dict.fromkeys(map(path_of, file.listed_names())) if file else None
        self._in_list = KeyMatcher(self._listed or (), file)
        self._used: set[str] = set()
        self._stored: NamedImages | NumberedImages | None = None
        if selection.img_db is not None:
            self._stored = (
                NumberedImages(selection.img_db, source.numbering)
                if source.numbering
                else NamedImages(selection.img_db, selection.match_by_name)
            )

    def entries(self, skipper: Skipper, left_out: LeftOut) -> Iterator[tuple[Entry, list[str]]]:
        look_up, namesakes = lru_cache(maxsize=1024)(self._look_up), Namesakes()
        takes_any = not self._splits or ALL_SPLITS in self._splits
        splits, taken = set[str](), set[str]()
        for entry in self._source.events():
            if not isinstance(entry, Entry):
                skipper.take(entry)
                continue
            if split := _split_name(entry.split or self._split_in_path(entry.where)):
                splits.add(split)
            is_selected, keys = takes_any or split in self._splits, []
            is_selected &= bool(entry.images) or self._listed is None
            for image in entry.images:
                if image.fingerprint is not None:
                    namesakes.is_new(entry.where, image)
                is_selected, key = look_up(image) if is_selected else (False, None)
                keys.append(key)
            if not is_selected:
                skipper.left_out[UNSELECTED] += 1
            elif None in keys:
                self._leave_out(entry.where, entry.images[keys.index(None)].name, skipper, left_out)
            elif split and not self._splits and len(taken := taken | {split}) > 1:
                raise InputError(
                    f"{entry.where}: the input has several splits, such as "
                    f"{' and '.join(sorted(taken))}. Choose with --split, as in --split "
                    f"{max(taken, key=lambda name: name.startswith('train'))}, or pass --split "
                    f"{ALL_SPLITS}."
                )
            else:
                yield entry, cast(list[str], keys)
        if isinstance(self._stored, NumberedImages):
            self._stored.check_count()
        left_out.unused_listed = len(self._listed or ()) - len(self._used)
        if unknown := sorted(self._splits - splits - {ALL_SPLITS}):
            known = ", ".join(sorted(splits))
            fix = f"It has {known}." if known else "Use --images."
            raise InputError(f"The input has no split called {unknown[0]!r}. {fix}")

    def _split_in_path(self, where: str) -> str:
        """Find a split's name in a path, as in `train-00000-of-00002.parquet` or `test/1.jpg`."""
        for folder in self._selection.folders:
            if where.startswith(f"{folder}/"):
                *folders, file = where.removeprefix(f"{folder}/").casefold().split("/")
                shard = _SHARD_NAME.match(file)
                names = [*folders, shard[1]] if shard else folders
                return next(filter(split_named, names), "")
        return ""

    def _leave_out(self, where: str, name: str, skipper: Skipper, left_out: LeftOut) -> None:
        doubt = isinstance(self._stored, NamedImages) and self._stored.strangers.get(name)
        if doubt:
            left_out.namesake = left_out.namesake or (
                f"The image {doubt}, so they are not paired. If they are the same, pass "
                "--match_by_name."
            )
            if skipper.strict:
                raise InputError(f"{where}: {left_out.namesake}")
            skipper.left_out[NAMESAKE] += 1
        elif skipper.strict:
            skipper.skip(Broken(where, f"its image {name!r} is not in the image database"))
        else:
            left_out.without_image[name] += 1
            skipper.left_out[WITHOUT_IMAGE] += 1

    @cached_property
    def _keys(self) -> ImageKeys:
        entries = (entry for entry in self._source.events() if isinstance(entry, Entry))
        return ImageKeys(image.name for entry in entries for image in entry.images)

    def _look_up(self, image: ImageRef) -> tuple[bool, str | None]:
        """Whether the image is selected, and its key."""
        key = image.key or self._known_keys.get(image.name)
        if key is None:
            key = path_of(image.name)
            if image.fingerprint is None and "/" in key:  # only then can two images share a name
                key = self._keys(image.name)
        elif image.key is None:
            image = image._replace(key=key)
        if self._listed is not None:
            names = (image.name, *image.other_names)
            listed = (self._in_list.find(n, key if n == image.name else None) for n in names)
            if (line := next(filter(None, listed), None)) is None:
                return False, None
            self._used.add(line)
        return True, key if self._stored is None else self._stored.find(image, key)
