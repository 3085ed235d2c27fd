"""Which captions of an input are wanted, and the key of each one's image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from uniter_data.errors import InputError
from uniter_data.files.captions import Caption, CaptionFile
from uniter_data.files.embedded import Photograph
from uniter_data.files.lines import Broken, TextFile
from uniter_data.prepare.image_keys import ImageKeys, KeyMatcher, Namesakes, path_of
from uniter_data.prepare.pairing import NamedImages, NumberedImages
from uniter_data.prepare.skipping import Examples, Skipper
from uniter_data.storage.image_db import DetectFeatLmdb

UNSELECTED, WITHOUT_IMAGE, NAMESAKE = "not selected", "image absent", "image only a namesake"


@dataclass
class TextSummary:
    captions: int = 0
    images: int = 0
    unselected: int = 0
    without_image: Counter[str] = field(default_factory=Counter)  # captions by absent image
    unused_listed: int = 0  # images of the list that have no caption
    splits: set[str] = field(default_factory=set)
    namesake: str | None = None  # the first image that was found only by a coincidence of names
    held_out: tuple[int, int] = (0, 0)  # of `captions` and `images`, those for validation
    tokens: int = 0
    unknown_tokens: int = 0
    pairs: Examples = field(default_factory=Examples)  # each: a caption and its key


@dataclass
class Selection:
    splits: Sequence[str] = ()
    image_list: TextFile | None = None
    img_db: DetectFeatLmdb | None = None
    match_by_name: bool = False  # even where the database knows of another folder or content


class Selector:
    def __init__(self, source: CaptionFile, selection: Selection) -> None:
        self._source, self._selection = source, selection
        self._splits = {
            n.strip().casefold() for names in selection.splits for n in names.split(",")
        }
        self._listed = _listed_names(selection.image_list) if selection.image_list else None
        self._in_list = KeyMatcher(self._listed or (), selection.image_list)
        self._used: set[str] = set()
        self._stored: NamedImages | NumberedImages | None = None
        if selection.img_db is not None:
            self._stored = (
                NumberedImages(selection.img_db, source.numbering)
                if source.numbering
                else NamedImages(selection.img_db, selection.match_by_name)
            )

    def captions(self, skipper: Skipper, summary: TextSummary) -> Iterator[tuple[Caption, str]]:
        look_up, namesakes = lru_cache(maxsize=1024)(self._look_up), Namesakes()
        for row in (self._source.events or self._source.read)():
            if not isinstance(row, Caption):
                skipper.take(row)
                continue
            if row.photograph:
                namesakes.is_new(row.where, row.photograph)
            if row.split is not None:
                summary.splits.add(row.split.casefold())
            in_split = not self._splits or (row.split or "").casefold() in self._splits
            is_selected, key = look_up(row.image, row.photograph) if in_split else (False, None)
            if not is_selected:
                summary.unselected += 1
                skipper.left_out[UNSELECTED] += 1
            elif key is not None:
                yield row, key
            else:
                self._leave_out(row, skipper, summary)
        if isinstance(self._stored, NumberedImages):
            self._stored.check_count()
        summary.unused_listed = len(self._listed or ()) - len(self._used)
        if unknown := sorted(self._splits - summary.splits):
            known = ", ".join(sorted(summary.splits))
            fix = f"It has {known}." if known else "Use --images."
            raise InputError(f"The caption file has no split called {unknown[0]!r}. {fix}")

    def _leave_out(self, row: Caption, skipper: Skipper, summary: TextSummary) -> None:
        doubt = isinstance(self._stored, NamedImages) and self._stored.strangers.get(row.image)
        if doubt:
            summary.namesake = summary.namesake or (
                f"The image {doubt}, so they are not paired. If they are the same, pass "
                "--match_by_name."
            )
            if skipper.strict:
                raise InputError(f"{row.where}: {summary.namesake}")
            skipper.left_out[NAMESAKE] += 1
        elif skipper.strict:
            skipper.skip(Broken(row.where, f"its image {row.image!r} is not in the image database"))
        else:
            summary.without_image[row.image] += 1
            skipper.left_out[WITHOUT_IMAGE] += 1

    @cached_property
    def _keys(self) -> ImageKeys:
        return ImageKeys(row.image for row in self._source.read() if isinstance(row, Caption))

    def _look_up(self, name: str, photograph: Photograph | None) -> tuple[bool, str | None]:
        """Whether the image is selected, and its key."""
        key = path_of(name)
        if photograph:
            key = photograph.key or key
        elif "/" in key:  # only then can two images share a name
            key = self._keys(name)
        if self._listed is not None:
            if (entry := self._in_list.find(name, key)) is None:
                return False, None
            self._used.add(entry)
        return True, key if self._stored is None else self._stored.find(name, key, photograph)


def _listed_names(file: TextFile) -> list[str]:
    names = (line.strip(' \t,;"') for _, line in file.lines())
    return list(dict.fromkeys(path_of(name) for name in names if name))
