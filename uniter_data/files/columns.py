"""Finding a column by its name, and telling what its cells hold."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from uniter_data.files.delimited import IMAGE_SUFFIX
from uniter_data.files.lines import NOT_TEXT

CAPTION_NUMBER = r"(?:#[a-z]+)?#\d+"  # after an image's name, as in a.jpg#0 and a.jpg#zhc#0
IMAGE_NAME = re.compile(rf"\S+#\d+|.+{IMAGE_SUFFIX}({CAPTION_NUMBER})?", re.I)
URL = re.compile(r"https?://\S+", re.I)
_IGNORED_IN_NAMES = str.maketrans("", "", " \t\n\xa0_-#")


@dataclass(frozen=True)
class Column:
    """`names` are what it may be called, best first; names in one string are equally good."""

    role: str
    names: tuple[str, ...]
    flag: str | None = None  # how the user names it
    required: bool = True
    is_text: bool = False  # free text, in which a bare comma need not be a separator
    is_named: bool = False  # the user chose it, which outranks a layout's own choice

    def called(self, name: str | None) -> "Column":
        if name is None:
            return self
        return Column(self.role, (plain(name),), self.flag, True, self.is_text, True)

    @cached_property
    def plain_names(self) -> list[set[str]]:
        return [set(map(plain, equals.split() or [""])) for equals in self.names]

    def candidates(self, header: Sequence[str]) -> list[str]:
        plain_header = list(map(plain, header))
        for equals in self.plain_names:
            if found := [name for name, bare in zip(header, plain_header) if bare in equals]:
                return found
        return []


def plain(name: str) -> str:
    return name.translate(_IGNORED_IN_NAMES).casefold()


def has_required(columns: Iterable[Column], header: Sequence[str]) -> bool:
    return all(column.candidates(header) for column in columns if column.required)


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
    """A cell's trimmed text; empty for anything that is not text or a finite number."""
    if isinstance(value, str):
        return value.strip() if value.isascii() or not NOT_TEXT.search(value) else ""
    if value is None or isinstance(value, bool):
        return ""
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return str(value) if is_number else ""


def as_name(value: Any) -> str:
    """The same for an id: pandas turns 7 into 7.0 in a column that has a gap."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return as_text(int(value) if is_whole else value)


def shape_of(text: str) -> str | None:
    """What ids of one kind have in common. Prose has no shape."""
    if URL.match(text):
        return "URL"
    if IMAGE_NAME.fullmatch(text):
        return "file"
    if not text or " " in text or "\xa0" in text:
        return None
    if text.isdecimal():
        return "number"
    return "code" if any(map(str.isdecimal, text)) else "word"


IMAGE_COLUMN = Column(
    "image",
    (
        "image image_name image_file image_filename image_path file_name img img_name img_file "
        "img_fname img_path photo picture",
        "file file_path path images",
        "image_id img_id photo_id",
        "key",
    ),
    "--image_column",
)
CAPTION_COLUMN = Column(
    "caption",
    (
        "caption captions text comment sentence sentences",
        "description phrase raw",
        "txt conversations sentf",
    ),
    "--caption_column",
    is_text=True,
)
