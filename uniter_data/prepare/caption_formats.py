"""The caption files that `prepare-text` reads, and telling them apart by content."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

import ijson

from uniter_data.errors import InputError
from uniter_data.files.delimited import DELIMITERS, IMAGE_SUFFIX, fit_to_width, splitter
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.tables import Column, NoHeaderError, Table, as_text, json_kind
from uniter_data.storage.json_files import json_stream

MAX_CAPTION_CHARACTERS = 10_000
IMAGE_COLUMN = Column(
    "image",
    (
        "image image_name image_file image_filename image_path file_name img img_name img_file "
        "img_fname img_path photo picture",
        "file file_path path images",
        "image_id img_id photo_id",
    ),
    "--image_column",
)
CAPTION_COLUMN = Column(
    "caption",
    ("caption captions text comment sentence sentences", "description phrase raw"),
    "--caption_column",
    is_text=True,
)
_SPLIT_COLUMN = Column("split", ("split",), required=False)
_IMAGE_NAME = re.compile(rf"\S+#\d+|.+{IMAGE_SUFFIX}(#\d+)?", re.I)
_URL = re.compile(r"https?://\S+", re.I)


@dataclass(slots=True)
class Caption:
    where: str
    image: str
    text: str
    split: str | None = None


Captions = Iterator[Caption | Broken]


@dataclass(frozen=True)
class CaptionFile:
    description: str
    read: Callable[[], Captions]


def open_captions(
    file: TextFile,
    format: str | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    delimiter: str | None = None,
) -> CaptionFile:
    """`format` is coco, karpathy, vg, flickr, cc or table; by default the content decides."""
    head = file.head()
    if image_column or caption_column:
        format = format or "table"
    format = format or _json_format(file, json_kind(head))
    if format in _JSON_READERS:
        description, read = _JSON_READERS[format]
        return CaptionFile(description, lambda: read(file))
    delimiters = [delimiter] if delimiter else [*DELIMITERS, " "]
    columns = [
        IMAGE_COLUMN.called(image_column),
        CAPTION_COLUMN.called(caption_column),
        _SPLIT_COLUMN,
    ]
    if format in ("flickr", "cc"):
        if found := _headerless(file, head, delimiters, [format]):
            return found
        raise InputError(
            f"{file} is not in the {format} format. Leave out --format, or correct it."
        )
    try:
        table = Table(file, columns, delimiter)
    except NoHeaderError:
        may_lack_header = format is None and json_kind(head) is None
        if may_lack_header and (found := _headerless(file, head, delimiters, ["flickr", "cc"])):
            return found
        raise
    return CaptionFile(str(table), lambda: _table(table))


def caption(where: str, image: Any, text: Any, split: Any = None) -> Caption | Broken:
    image, text = as_text(image), as_text(text)
    if not image or not text:
        return Broken(where, f"it has no {'caption' if image else 'image'}")
    if len(text) > MAX_CAPTION_CHARACTERS:
        return Broken(
            where, f"its caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters"
        )
    return Caption(where, image, text, as_text(split) or None)


def json_objects(file: TextFile, prefix: str) -> Iterator[dict[str, Any]]:
    """The objects at an ijson `prefix`, streamed. Anything else there is an empty one."""
    with json_stream(file.path) as stream:
        for item in ijson.items(stream, prefix, use_float=True):
            yield item if isinstance(item, dict) else {}


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [v if isinstance(v, dict) else {} for v in value] if isinstance(value, list) else []


def _json_format(file: TextFile, kind: str | None) -> str | None:
    if kind == "list":
        return "vg" if "regions" in next(json_objects(file, "item"), {}) else None
    if kind == "map":
        if "sentences" in (first := next(json_objects(file, "images.item"), {})):
            return "karpathy"
        return "coco" if first or next(json_objects(file, "annotations.item"), {}) else None
    return None


def _coco(file: TextFile) -> Captions:
    names = {as_text(i.get("id")): i.get("file_name") for i in json_objects(file, "images.item")}
    for number, note in enumerate(json_objects(file, "annotations.item"), 1):
        image_id = as_text(note.get("image_id"))
        image = names.get(image_id) if names else image_id
        yield caption(f"{file}, annotation {number}", image, note.get("caption"))


def _karpathy(file: TextFile) -> Captions:
    for number, image in enumerate(json_objects(file, "images.item"), 1):
        for sentence in objects_in(image.get("sentences")):
            where = f"{file}, image {number}"
            yield caption(where, image.get("filename"), sentence.get("raw"), image.get("split"))


def _visual_genome(file: TextFile) -> Captions:
    for number, image in enumerate(json_objects(file, "item"), 1):
        for place, region in enumerate(objects_in(image.get("regions")), 1):
            where = f"{file}, image {number}, region {place}"
            yield caption(where, vg_image_id(region, image), region.get("phrase"))


def vg_image_id(region: dict[str, Any], image: dict[str, Any]) -> Any:
    return region.get("image_id", image.get("id", image.get("image_id")))


_JSON_READERS: dict[str | None, tuple[str, Callable[[TextFile], Captions]]] = {
    "coco": ("COCO captions", _coco),
    "karpathy": ("Karpathy splits", _karpathy),
    "vg": ("Visual Genome regions", _visual_genome),
}


def _table(table: Table) -> Captions:
    for row in table:
        if isinstance(row, Broken):
            yield row
            continue
        texts = row.values["caption"]
        for text in texts if isinstance(texts, list) and texts else [texts]:
            yield caption(row.where, row.values["image"], text, row.values.get("split"))


class _Columns(NamedTuple):
    """The layout of a file without a header."""

    format: str  # cc, where a URL stands for the image, or flickr
    delimiter: str
    width: int
    image: int
    text: int

    def fitted(self, fields: list[str]) -> list[str]:
        return fit_to_width(fields, self.width, self.delimiter, self.text == self.width - 1)


def _columns_of(line: str, delimiter: str) -> _Columns | None:
    """Where one field is an image's name or a URL, and one other is clearly the caption."""
    fields = splitter(delimiter).split(line)
    if (
        _IMAGE_NAME.fullmatch(fields[0].strip())
        and len(pair := fit_to_width(fields, 2, delimiter, True)) == 2
    ):
        fields = pair
    elif delimiter == " ":
        return None
    fields = [field.strip() for field in fields]
    if delimiter == " " and re.search(r"[,;|\t]", fields[0]):
        return None
    images = [
        n for n, field in enumerate(fields) if _URL.match(field) or _IMAGE_NAME.fullmatch(field)
    ]
    texts = [
        n for n, field in enumerate(fields) if n not in images and any(map(str.isalpha, field))
    ]
    texts = [n for n in texts if " " in fields[n]] or texts
    if len(images) != 1 or len(texts) != 1:
        return None
    format = "cc" if _URL.match(fields[images[0]]) else "flickr"
    return _Columns(format, delimiter, len(fields), images[0], texts[0])


def _headerless(
    file: TextFile, head: Sequence[str], delimiters: Sequence[str], formats: Sequence[str]
) -> CaptionFile | None:
    found = [(line, _columns_of(line, delimiter)) for delimiter in delimiters for line in head]
    votes = Counter(columns for _, columns in found if columns and columns.format in formats)
    if not votes:
        return None
    ((columns, count),) = votes.most_common(1)
    # Lines before the first that names an image are a title.
    names_image = _URL if columns.format == "cc" else _IMAGE_NAME
    first = next(line for line in head if names_image.search(line))
    if 2 * count < len(head) - head.index(first):
        return None

    def read() -> Captions:
        lines = dropwhile(lambda numbered: numbered[1] != first, file.lines())
        records = splitter(columns.delimiter).records(lines)
        rows = ((number, fields) for number, fields in records if "".join(fields).strip())
        for row, (number, fields) in enumerate(rows):
            where, fields = f"{file}, line {number}", columns.fitted(fields)
            if len(fields) != columns.width:
                yield Broken(where, f"it has {len(fields)} fields, not {columns.width}")
            else:
                image = re.sub(r"#\d+$", "", fields[columns.image])
                yield caption(where, row if columns.format == "cc" else image, fields[columns.text])

    if columns.format == "cc":
        return CaptionFile("Conceptual Captions, with images named by row number from 0", read)
    return CaptionFile("a Flickr token file: image names and captions, with no header", read)
