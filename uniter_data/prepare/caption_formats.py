"""The caption files that `prepare-text` reads, and telling them apart by content."""

from collections.abc import Callable

from uniter_data.errors import InputError
from uniter_data.files.captions import (
    CaptionFile,
    Captions,
    caption,
    json_objects,
    objects_in,
    vg_image_id,
)
from uniter_data.files.delimited import DELIMITERS
from uniter_data.files.headerless import open_headerless
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.tables import Column, NoHeaderError, Table, as_text, json_kind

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
        if found := open_headerless(file, head, delimiters, [format]):
            return found
        raise InputError(
            f"{file} is not in the {format} format. Leave out --format, or correct it."
        )
    try:
        table = Table(file, columns, delimiter)
    except NoHeaderError:
        may_lack_header = format is None and json_kind(head) is None
        if may_lack_header and (found := open_headerless(file, head, delimiters, ["flickr", "cc"])):
            return found
        raise
    return CaptionFile(str(table), lambda: _table(table))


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
