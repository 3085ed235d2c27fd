"""The caption files that `prepare-text` reads, and telling them apart by content."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.files.archives import folder_members, shards_among, tar_members
from uniter_data.files.caption_tables import CaptionOptions, table_captions
from uniter_data.files.captions import (
    CaptionEvents,
    CaptionFile,
    Captions,
    Numbering,
    caption,
    json_objects,
    objects_in,
    vg_image_id,
)
from uniter_data.files.columns import CAPTION_COLUMN, IMAGE_COLUMN, as_name
from uniter_data.files.containers import container_of
from uniter_data.files.grids import with_sheet
from uniter_data.files.headerless import headerless_records
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.sidecars import Sidecars
from uniter_data.files.tables import NoHeaderError, json_kind, open_records
from uniter_data.prepare.image_keys import ImageKeys
from uniter_data.prepare.sources import image_files

__all__ = ["CAPTION_COLUMN", "IMAGE_COLUMN", "open_caption_inputs", "open_captions"]


def open_caption_inputs(paths: Sequence[Path], options: CaptionOptions) -> CaptionFile:
    """Files, tar shards and folders, read one after the other."""
    inputs, beside = shards_among(paths)
    numbering = Numbering(options.first_row)
    options = replace(options, numbering=numbering)
    first = _open_input(inputs[0], options)

    def events() -> CaptionEvents:
        numbering.rows = numbering.titles = 0
        yield from beside
        for place, path in enumerate(inputs):
            opened = _open_input(path, options) if place else first
            if bool(opened.numbering) != bool(first.numbering):
                raise InputError(
                    f"Only one of {inputs[0]} and {path} names its images by row number. "
                    "Prepare them into separate databases."
                )
            if place and first.numbering and options.first_row is None:
                raise InputError(
                    f"{inputs[0]} and {path} both name images by row number. Pass --first_row 0 "
                    "if the count goes on from file to file; otherwise prepare them separately."
                )
            yield from (opened.events or opened.read)()

    description = first.description + f", and {len(inputs) - 1:,} more" * (len(inputs) > 1)
    return CaptionFile.of(description, events, first.numbering)


def _open_input(path: Path, options: CaptionOptions) -> CaptionFile:
    if not (path.is_dir() or (path.is_file() and container_of(path) == "tar")):
        return _open_file(
            TextFile(path, options.encoding, options.skip_lines, options.sheet), options
        )
    sidecars = partial(Sidecars, encoding=options.encoding, lines=options.caption_lines)
    if path.is_file():
        opened = sidecars(partial(tar_members, path), by_content=options.key_by_content)
        return table_captions(path, opened.source("a WebDataset shard"), options)
    if not (names := image_files(path)):
        raise InputError(
            f"{path} holds no photographs, and no tar, Parquet or Arrow shards. "
            "Name the caption files themselves."
        )
    opened = sidecars(partial(folder_members, path), ImageKeys(names))
    try:
        return table_captions(path, opened.source("photographs with captions beside them"), options)
    except NoHeaderError as error:
        raise InputError(
            f"{error} No photograph has a .txt of its name; if a table has them, name that."
        ) from None


def open_captions(
    file: TextFile,
    format: str | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    delimiter: str | None = None,
) -> CaptionFile:
    """`format` is coco, karpathy, vg, flickr, cc or table; by default the content decides."""
    options = CaptionOptions(
        format=format,
        image_column=image_column,
        caption_columns=[caption_column] if caption_column else [],
        delimiter=delimiter,
    )
    return _open_file(file, options)


def _open_file(file: TextFile, options: CaptionOptions) -> CaptionFile:
    file = with_sheet(file, options.columns(with_image=False))
    is_columnar = file.container in ("parquet", "arrow")
    head = [] if is_columnar else file.head()
    kind, format = json_kind(head), options.format
    if format is None and options.image_column is None and not options.caption_columns:
        format = _json_format(file, kind)
    if format in _JSON_READERS:
        description, read = _JSON_READERS[format]
        return CaptionFile(description, lambda: read(file))
    may_lack_header = not is_columnar and kind is None and format in (None, "flickr", "cc")
    goes_by_number = may_lack_header and _has_numbered_columns(head, options)
    if format in ("flickr", "cc") or goes_by_number:
        if may_lack_header and (found := _headerless(file, head, options)):
            return found
        raise InputError(
            f"{file} has too few columns for those numbers. Check them, and --delimiter."
            if goes_by_number
            else f"{file} is not in the {format} format. Leave out --format, or correct it."
        )
    try:
        return _with_header(file, options)
    except NoHeaderError as error:
        if any("," in name for name in options.caption_columns):
            names = [name for names in options.caption_columns for name in names.split(",")]
            return _open_file(file, replace(options, caption_columns=list(filter(None, names))))
        if head[1:] and not json_kind(head[:1]) and head[0][0] not in "[{" and json_kind(head[1:2]):
            number = file.number_of(head[0])
            raise NoHeaderError(
                f"{error} If it is JSON below a title, pass --skip_lines {number}."
            ) from None
        if not may_lack_header or options.image_column or options.caption_columns:
            raise
        if found := _headerless(file, head, options):
            return found
        raise NoHeaderError(
            f"{error} Columns also go by number, as in --image_column 1 --caption_column 2."
        ) from None


def _with_header(file: TextFile, options: CaptionOptions) -> CaptionFile:
    """A table of URLs shows its shape only once no image column is asked for."""
    source = open_records(file, options.columns(), options.delimiter)
    try:
        return table_captions(file, source, options)
    except NoHeaderError:
        source = open_records(file, options.columns(with_image=False), options.delimiter)
        return table_captions(file, source, options)


def _has_numbered_columns(head: Sequence[str], options: CaptionOptions) -> bool:
    """pandas writes a header of 0, 1 and so on, and then those are names."""
    given = [name for name in (options.image_column, *options.caption_columns) if name is not None]
    are_numbers = given and all(re.fullmatch(r"[1-9]\d?(,[1-9]\d?)*", name) for name in given)
    return bool(are_numbers) and not re.fullmatch(r"\W*0\W+1(\W+\d+)*\W*", head[0])


def _headerless(file: TextFile, head: Sequence[str], options: CaptionOptions) -> CaptionFile | None:
    texts = [name for names in options.caption_columns for name in names.split(",")]
    image, text = (
        int(name) - 1 if name and name.isdecimal() else None
        for name in (options.image_column, texts[0] if texts else None)
    )
    delimiters = list(file.delimiters(options.delimiter))
    source = headerless_records(
        file,
        head,
        delimiters + [" "] * (len(delimiters) > 1),
        [options.format] if options.format else ["flickr", "cc"],
        image,
        text,
        counts_first_line=options.first_row is not None,
    )
    options = replace(options, caption_columns=texts)
    return table_captions(file, source, options) if source else None


def _json_format(file: TextFile, kind: str | None) -> str | None:
    if kind == "list":
        return "vg" if "regions" in next(json_objects(file, "item"), {}) else None
    if kind == "map":
        image = next(json_objects(file, "images.item"), {})
        if "filename" in image and isinstance(image.get("sentences"), list):
            return "karpathy"
        return "coco" if "image_id" in next(json_objects(file, "annotations.item"), {}) else None
    return None


def _coco(file: TextFile) -> Captions:
    images = json_objects(file, "images.item")
    names = {as_name(image.get("id")): image.get("file_name") for image in images}
    has_names = any(names.values())
    for number, note in enumerate(json_objects(file, "annotations.item"), 1):
        image_id = as_name(note.get("image_id"))
        image = names.get(image_id) if has_names else image_id
        yield caption(f"{file}, annotation {number}", image, note.get("caption"), None, note)


def _karpathy(file: TextFile) -> Captions:
    for number, image in enumerate(json_objects(file, "images.item"), 1):
        where, name, split = f"{file}, image {number}", image.get("filename"), image.get("split")
        for sentence in objects_in(image.get("sentences")) or [{}]:
            yield caption(where, name, sentence.get("raw"), split, image | sentence)


def _visual_genome(file: TextFile) -> Captions:
    for number, image in enumerate(json_objects(file, "item"), 1):
        regions = objects_in(image.get("regions"))
        if not regions:
            yield Broken(f"{file}, image {number}", "it has no regions")
        for place, region in enumerate(regions, 1):
            where = f"{file}, image {number}, region {place}"
            yield caption(where, vg_image_id(region, image), region.get("phrase"), None, region)


_JSON_READERS: dict[str | None, tuple[str, Callable[[TextFile], Captions]]] = {
    "coco": ("COCO captions", _coco),
    "karpathy": ("Karpathy splits", _karpathy),
    "vg": ("Visual Genome regions", _visual_genome),
}
