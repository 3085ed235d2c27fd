"""The roles that columns have, finding a column by its name, and telling what its cells hold."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

from uniter_data.readers.delimited import IMAGE_SUFFIX
from uniter_data.words import UNSPACED

CAPTION_NUMBER = r"(?:#[a-z]+)?#\d+"  # after an image's name, as in a.jpg#0 and a.jpg#zhc#0
IMAGE_NAME = re.compile(rf"\S+#\d+|.+{IMAGE_SUFFIX}({CAPTION_NUMBER})?", re.I)
URL = re.compile(r"https?://\S+", re.I)
NO_COLUMN = "none"  # as the value of a column's flag
_IGNORED_IN_NAMES = str.maketrans("", "", " \t\n\xa0_-#")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # which JSON's escapes can spell
_PLACES = {"a": 0, "left": 0, "first": 0, "before": 0, "b": 1, "right": 1, "second": 1, "after": 1}
_PLACE = "|".join([r"\d{1,2}", *_PLACES])


@dataclass(frozen=True)
class Column:
    """A role that a command needs. `names` are what its column may be called, best first.

    Names in one string are equally good.
    """

    role: str
    names: tuple[str, ...] = ()
    noun: str = ""  # what messages call it, if not by its role
    required: bool = False
    has_flag: bool = True  # --NOUN_column
    is_text: bool = False  # free text, in which a bare comma need not be a separator
    takes_several: bool = False  # a row may have several, in one cell or in a series of columns
    series: str = ""  # a pattern for the stem of such columns, as `image` is of image_0, image_1
    chosen: tuple[str, ...] = ()  # by the user, which outranks all else

    def __str__(self) -> str:
        return self.noun or self.role

    @property
    def flag(self) -> str | None:
        return f"--{self}_column" if self.has_flag else None

    def preferring(self, *names: str, **changes: Any) -> Self:
        """Copy the column, with one task's own `names` before the usual ones."""
        return replace(self, names=(*names, *self.names), **changes)

    def called(self, chosen: Sequence[str] | None) -> Self:
        if not chosen:
            return self
        if list(map(plain, chosen)) in ([NO_COLUMN], [""]) and not self.required:
            return replace(self, names=(), series="", chosen=(NO_COLUMN,))
        return replace(self, chosen=tuple(chosen), required=True)

    @cached_property
    def plain_names(self) -> list[set[str]]:
        return [set(map(plain, equals.split())) for equals in self.names]

    def candidates(self, header: Sequence[str]) -> list[str]:
        """The names in `header` that suit best. For chosen ones, all of them or none."""
        if self.chosen:
            found = [_columns_called(name, header) for name in self.chosen]
            return [name for names in found for name in names] if all(found) else []
        plain_header = list(map(plain, header))
        for equals in self.plain_names:
            if named := [name for name, bare in zip(header, plain_header) if bare in equals]:
                return named
        return self.series_in(header)

    def series_in(self, header: Sequence[str]) -> list[str]:
        """Return a series of columns in order, as image_0, image_1 or left_img, right_img."""
        pattern = rf"(?:{self.series})({_PLACE})|({_PLACE})(?:{self.series})"
        matches = {name: re.fullmatch(pattern, plain(name)) for name in header if self.series}
        places = {name: match[1] or match[2] for name, match in matches.items() if match}
        ordered = sorted(places, key=lambda name: int(_PLACES.get(places[name], places[name])))
        return ordered if len(ordered) > 1 else []


def _columns_called(name: str, header: Sequence[str]) -> list[str]:
    """Find the columns of this name. A comma separates names, unless one column has it."""
    if whole := [column for column in header if plain(column) == plain(name)]:
        return whole
    parts = [_columns_called(part, header) for part in name.split(",") if "," in name and part]
    return [column for part in parts for column in part] if all(parts) else []


ID = Column("id", ("id", "question_id pair_id example_id uid"))
_CAPTION_NAMES = "caption captions text comment sentence sentences"
TEXT = Column(
    "text",
    (
        f"{_CAPTION_NAMES} question hypothesis",
        "description phrase raw sent",
        "txt conversations sentf",
    ),
    required=True,
    is_text=True,
    series="caption|text|sentence",
)
CAPTION = TEXT.preferring(_CAPTION_NAMES, noun="caption", takes_several=True)
IMAGE = Column(
    "image",
    (
        "image image_name image_file image_filename image_path file_name img img_name img_file "
        "img_fname img_path photo picture",
        "file file_path path images",
        "image_id img_id photo_id",
        "key",
    ),
    required=True,
    series="(?:image|img|photo|picture|filename)(?:name|file|path|id)?",
)
# Where a table need have no images, `key` is more likely a row's own id.
OPTIONAL_IMAGE = replace(IMAGE, names=IMAGE.names[:-1], required=False)
LABEL = Column("label", ("label labels gold_label",))
SPLIT = Column("split", ("split",), has_flag=False)


def plain(name: str) -> str:
    return name.translate(_IGNORED_IN_NAMES).casefold()


def merit(columns: Iterable[Column], header: Sequence[str]) -> tuple[int, int]:
    """How many of the required columns `header` has, and how many of those that hold content."""
    found = [column for column in columns if column.candidates(header)]
    return sum(c.required for c in found), sum(c.role not in ("id", "split") for c in found)


def has_required(columns: Sequence[Column], header: Sequence[str]) -> bool:
    required, content = merit(columns, header)
    return content > 0 and required == sum(column.required for column in columns)


def names_in(records: Sequence[Any]) -> list[str]:
    """The keys of these objects, then those of the objects inside them, as `outer.inner`."""
    objects = [record for record in records if isinstance(record, dict)]
    outer = [name for record in objects for name in record]
    inner = [
        f"{name}.{key}"
        for record in objects
        for name, value in record.items()
        if isinstance(value, dict)
        for key in value
    ]
    return list({plain(name): name for name in outer + inner}.values())


def cell(fields: Mapping[str, Any], name: str) -> Any:
    """The value under any spelling of `name`, or None."""
    if name in fields:
        return fields[name]
    wanted = plain(name)
    for key, value in fields.items():
        if plain(key) == wanted:
            return value
    outer, dot, inner = name.partition(".")
    return cell(value, inner) if dot and isinstance(value := cell(fields, outer), dict) else None


def as_text(value: Any) -> str:
    """A cell's trimmed text; empty for anything that is not text, a finite number or a date."""
    if isinstance(value, str):
        return value.strip() if value.isascii() or not _NOT_TEXT.search(value) else ""
    if value is None or isinstance(value, bool):
        return ""
    if isinstance(value, bytes):  # as older writers of Parquet store text
        return as_text(value.decode(errors="surrogateescape"))
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return str(value) if is_number or isinstance(value, date | time) else ""


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing, as opposed to something that is not text."""
    if isinstance(value, str | bytes):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_name(value: Any) -> str:
    """Return a cell as an id. 7.0 gives "7", as pandas writes that in a column with a gap."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return as_text(int(value) if is_whole else value)


def shape_of(text: str) -> str | None:
    """Classify a text as "URL", "file", "number", "code" or "word". Prose gives None."""
    if URL.match(text):
        return "URL"
    if IMAGE_NAME.fullmatch(text):
        return "file"
    if not text or " " in text or "\xa0" in text:
        return None
    if text.isdecimal():
        return "number"
    return "code" if any(map(str.isdecimal, text)) else "word"


def is_sentence(text: str) -> bool:
    """Whether it has three words or more, or is of some length in a script without spaces."""
    return text.count(" ") >= 2 or len(UNSPACED.findall(text[:100])) >= 6
