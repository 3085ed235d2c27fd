"""From any source of records to captions."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.files.captions import Caption, CaptionEvents, CaptionFile, Numbering, caption
from uniter_data.files.cells import texts_in
from uniter_data.files.columns import (
    CAPTION_COLUMN,
    CAPTION_NUMBER,
    IMAGE_COLUMN,
    Column,
    as_text,
    cell,
    plain,
    shape_of,
)
from uniter_data.files.embedded import FAILED, Embedded, Photograph, has_failed
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import Aside, Notice, Passed, RecordSource
from uniter_data.files.row_numbers import numbered_rows, url_columns
from uniter_data.files.tables import NoHeaderError, Table, TableRow

_SPLIT_COLUMN = Column("split", ("split",), required=False)
_CAPTION_WORDS = re.compile("caption|text|sentence|descri|comment|phrase|^(alt|cap|txt|sent)\\d*$")
_NUMBER_AT_END = re.compile(CAPTION_NUMBER + "$", re.I)


@dataclass(frozen=True, kw_only=True)
class CaptionOptions:
    """The flags of `prepare-text` that say how its files are read."""

    format: str | None = None
    image_column: str | None = None
    caption_columns: Sequence[str] = ()
    keep_columns: Sequence[str] = ()
    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_lines: int = 0
    sheet: str | None = None
    first_row: int | None = None
    empty_rows: str | None = None
    caption_lines: str | None = None
    key_by_content: bool = False
    numbering: Numbering | None = field(default=None, compare=False)  # shared by several files

    def columns(self, with_image: bool = True) -> list[Column]:
        first, more = next(iter(self.caption_columns), None), self.caption_columns[1:]
        return [
            *[IMAGE_COLUMN.called(self.image_column)] * with_image,
            CAPTION_COLUMN.called(first),
            *(
                replace(CAPTION_COLUMN.called(name), role=f"caption {number}")
                for number, name in enumerate(more, 2)
            ),
            _SPLIT_COLUMN,
        ]


def table_captions(
    file: TextFile | Path, source: RecordSource, options: CaptionOptions
) -> CaptionFile:
    """A row's image is a photograph in it, or a name in it, or, beside a URL, the row's number."""
    if embedded := Embedded.find(source, file, options.image_column, options.key_by_content):
        table = Table(file, options.columns(with_image=False), source=source)
        _narrow(table, options, embedded.column, embedded.name_column)
        return _captions(f"{table}, and {embedded}", table, lambda: embedded_rows(table, embedded))
    try:
        table = Table(file, options.columns(), source=source)
    except NoHeaderError as no_header:
        if options.image_column:
            raise
        try:
            return _numbered(Table(file, options.columns(with_image=False), source=source), options)
        except NoHeaderError:
            raise no_header from None
    if options.first_row is not None:
        raise InputError(
            f"{file} names its images in {table.names['image']!r}, not by row number. "
            "Leave out --first_row."
        )
    _narrow(table, options)
    return _captions(str(table), table, table.events)


def _numbered(table: Table, options: CaptionOptions) -> CaptionFile:
    urls = [table.source.roles["url"]] if "url" in table.source.roles else url_columns(table)
    if not urls:
        raise NoHeaderError
    url = min(urls, key=lambda name: not re.search("image|img|photo|^url$", plain(name)))
    numbering = options.numbering or Numbering(options.first_row)
    numbering.url_column = url

    def rows() -> Iterator[TableRow | Aside]:
        if options.numbering is None:
            numbering.rows = numbering.titles = 0
        return numbered_rows(table, url, numbering, options.empty_rows)

    description = f"{table}, and images named by row number from {options.first_row or 0}"
    return replace(_captions(description, table, rows), numbering=numbering)


def _narrow(table: Table, options: CaptionOptions, *others: str | None) -> None:
    kept = {*map(plain, options.keep_columns), "status", "errormessage"}
    also = [name for name in table.header if plain(name) in kept]
    table.source.needed = {*table.names.values(), *also, *filter(None, others)}


def embedded_rows(table: Table, embedded: Embedded) -> Iterator[TableRow | Aside]:
    for event in table.events():
        if isinstance(event, TableRow):
            event.values["image"] = embedded.photograph(event.fields)
        yield event


def _captions(description: str, table: Table, rows: Callable[[], Iterator]) -> CaptionFile:
    roles = [role for role in table.names if role.startswith("caption")]
    unread = _unread_columns(table, [table.names[role] for role in roles])

    def events() -> CaptionEvents:
        yield from unread
        for row in rows():
            if not isinstance(row, TableRow):
                yield row
            elif has_failed(row.fields):
                yield Passed(row.where, FAILED)
            elif len(roles) == 1 and _is_plain(
                image := row.values["image"], text := row.values["caption"]
            ):
                yield caption(row.where, image, text, row.values.get("split"), row.fields)
            else:
                yield from _row_captions(row, roles)

    return CaptionFile.of(description, events)


def _is_plain(image: Any, text: Any) -> bool:
    """Nearly every row is, and is then spared the slower general reading."""
    return type(image) is type(text) is str and "#" not in image and text[:1].isalnum()


def _row_captions(row: TableRow, roles: Sequence[str]) -> CaptionEvents:
    image = row.values["image"]
    if isinstance(image, list) and len(image) == 1:
        (image,) = image
    if isinstance(image, dict):  # Hugging Face's, with a path and no bytes
        image = image.get("path")
    photograph = image if isinstance(image, Photograph) else None
    if photograph:
        image = photograph.name
    elif isinstance(image, str) and "#" in image:
        image = _NUMBER_AT_END.sub("", image.strip())
    try:
        texts = [text for role in roles for text in texts_in(row.values[role])]
    except ValueError as error:
        yield Broken(row.where, str(error))
        return
    if len(roles) > 1:  # images need not have equally many
        texts = [text for text in texts if as_text(text)]
    for text in texts or [None]:
        found = caption(row.where, image, text, row.values.get("split"), row.fields)
        if isinstance(found, Caption):
            found.photograph = photograph
        yield found


def _unread_columns(table: Table, read: Sequence[str]) -> list[Notice]:
    """Columns that hold other text than the captions, under a caption's name or in sentences."""

    def looks_like_captions(name: str) -> bool:
        pairs = [(_prose(cell(row, name)), _prose(cell(row, read[0]))) for row in table.source.head]
        others = [text for text, own in pairs if text and text != own]
        are_sentences = 2 * sum(text.count(" ") >= 2 for text in others) > len(pairs)
        is_named_so = _CAPTION_WORDS.search(plain(name)) and not plain(name).endswith(("id", "ids"))
        return bool(others and (are_sentences or is_named_so or name.isdecimal()))

    taken = {*table.names.values(), *(name.partition(".")[0] for name in read), "error_message"}
    unread = [
        name
        for name in table.header[:200]
        if name.partition(".")[0] not in taken and name not in taken and looks_like_captions(name)
    ]
    if not unread:
        return []
    return [
        Notice(
            f"{table.file}: not read, though it looks like captions: "
            f"{', '.join(map(repr, unread))}. To read it too, pass --caption_column "
            f"{shlex.quote(','.join([*read, *unread]))}."
        )
    ]


def _prose(value: Any) -> str:
    """A cell's first text, unless that is a number, a name or a URL."""
    try:
        text = next(map(as_text, texts_in(value)), "")
    except ValueError:
        return ""
    is_prose = shape_of(text) in (None, "word") and sum(map(str.isalpha, text[:100])) > 1
    return " ".join(text.split()) if is_prose else ""
