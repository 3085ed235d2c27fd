"""The one reader of examples. A command says which roles it needs, and parses no file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.archives import shards_among
from uniter_data.readers.cells import texts_in
from uniter_data.readers.columns import Column, as_name, as_text, cell, is_blank, plain
from uniter_data.readers.formats import TableOpener
from uniter_data.readers.images import FAILED, ImageRef, has_failed
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import Broken, Passed, Record, SkippedInput
from uniter_data.readers.row_numbers import Numbering, numbered_rows
from uniter_data.readers.skipping import Skipper
from uniter_data.readers.tables import Table


@dataclass(slots=True)
class Example:
    """One row. Its texts and images are read already, and any other role's cell on request."""

    where: str
    id: str  # its own, or else its number from 0, which a broken row takes too
    texts: list[str]  # at most one, unless the column takes several; so too the images
    images: list[ImageRef]
    fields: dict[str, Any]  # the whole row, by the file's own names
    table: Table

    @property
    def text(self) -> str:
        return self.texts[0] if self.texts else ""

    @property
    def split(self) -> str:
        """The row's split. In JSON, any row may have one, even if the first rows do not."""
        return as_text(self.cell("split") if self.has("split") else self.fields.get("split"))

    def has(self, role: str) -> bool:
        return role in self.table.names

    def cell(self, role: str) -> Any:
        """Return a role's cell, or None. Numbered classes get their names, if the file has any."""
        if not self.has(role):
            return None
        column = self.table.names[role][0]
        value, classes = cell(self.fields, column), self.table.source.class_names.get(column)
        return _named_classes(value, classes) if classes else value


ExampleEvents = Iterator[Example | SkippedInput]


class ExampleReader:
    """Files, shards, folders and text databases, read one after the other.

    `kept` names the other columns that will be used, and None all of them. `with_content` keeps
    the bytes of the photographs that an input holds.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        columns: Sequence[Column],
        options: ReadOptions = ReadOptions(),  # noqa: B008
        kept: Sequence[str] | None = None,
        with_content: bool = False,
    ) -> None:
        self.paths, self._beside = shards_among(paths)
        self.options, self._kept = options, kept
        self._open = TableOpener(columns, options, with_content)
        self.first = self._table(self.paths[0])
        url_column = self.first.url_column
        self.numbering = None if url_column is None else Numbering(options.first_row, url_column)
        if options.first_row is not None and self.numbering is None:
            raise InputError(
                f"{self.paths[0]} does not name its images by row number. Leave out --first_row."
            )

    def __str__(self) -> str:
        description = str(self.first)
        if self.numbering:
            description += f", and images named by row number from {self.options.first_row or 0}"
        return description + (f", and {len(self.paths) - 1:,} more" if self.paths[1:] else "")

    def tables(self) -> Iterator[Table]:
        """Yield the tables. Each is opened only when it is reached, as there may be thousands."""
        yield self.first
        for path in self.paths[1:]:
            table = self._table(path)
            if (table.url_column is None) != (self.numbering is None):
                raise InputError(
                    f"Only one of {self.paths[0]} and {path} names its images by row number. "
                    "Prepare them into separate databases."
                )
            if self.numbering and self.options.first_row is None:
                raise InputError(
                    f"{self.paths[0]} and {path} both name images by row number. Pass --first_row "
                    "0 if the count goes on from file to file; otherwise prepare them separately."
                )
            yield table

    def events(self, takes: Callable[[Table], bool] = lambda table: True) -> ExampleEvents:
        """Yield one event for each row, line or file of the tables that the caller `takes`."""
        yield from self._beside
        if self.numbering:
            self.numbering.restart()
        number = 0
        for table in filter(takes, self.tables()):
            records = table.source.events()
            if self.numbering:
                records = numbered_rows(table, self.numbering, self.options.empty_rows)
            read = _RowReader(table, self.numbering)
            for record in records:
                yield read(record, number) if isinstance(record, Record) else record
                number += isinstance(record, Record | Broken)

    def examples(self, report: Callable[[str], None] = lambda text: None) -> Iterator[Example]:
        """Yield the examples, and stop at a broken row, for output that needs every row."""
        skipper = Skipper(report, strict=True)
        for event in self.events():
            if isinstance(event, Example):
                yield event
            else:
                skipper.take(event)

    def _table(self, path: Path) -> Table:
        table = self._open(path)
        if self._kept is not None and table.url_column is None:
            kept = {*map(plain, self._kept), "status", "errormessage"}
            needed = set(table.header) - set(table.other_columns)
            table.source.needed = needed | {name for name in table.header if plain(name) in kept}
        return table


class _RowReader:
    def __init__(self, table: Table, numbering: Numbering | None) -> None:
        self._table, self._numbering = table, numbering
        self._ids, self._texts, self._images = (
            table.names.get(role, []) for role in ("id", "text", "image")
        )
        self._takes_several = {column.role for column in table.columns if column.takes_several}
        if table.source.is_a_layout:  # whose rows have one text each
            self._takes_several.discard("text")

    def __call__(self, record: Record, number: int) -> Example | Broken | Passed:
        fields = record.fields
        if has_failed(fields):
            return Passed(record.where, FAILED)
        id_ = as_name(cell(fields, self._ids[0])) if self._ids else record.key or str(number)
        if not id_:
            return Broken(record.where, "it has no id")
        try:
            texts, images = self._texts_of(fields), self._images_of(fields)
        except ValueError as error:
            return Broken(record.where, str(error))
        return Example(record.where, id_, texts, images, fields, self._table)

    def _texts_of(self, fields: dict[str, Any]) -> list[str]:
        """Read a row's texts. If it takes one, cells stay as typed, and several are joined."""
        takes_several, texts = "text" in self._takes_several, []
        for name in self._texts:
            value = cell(fields, name)
            is_as_typed = type(value) is str and (value[:1].isalnum() or not takes_several)
            for item in [value] if is_as_typed else texts_in(value):
                text = as_text(item)
                if not (text or is_blank(item)):
                    raise ValueError(f"its {name[:40]!r} holds something that is not text")
                if text or len(self._texts) == 1:  # in a series, rows need not have equally many
                    texts.append(text)
        return texts if takes_several else [" ".join(filter(None, texts))]

    def _images_of(self, fields: dict[str, Any]) -> list[ImageRef]:
        if self._numbering:
            return [ImageRef(str(self._numbering.latest))]
        images = []
        for name in self._images:
            images += self._table.image_cells.images_in(cell(fields, name), fields)
        # A text database's row stays whole, whatever it was made for.
        if len(images) > 1 and "image" not in self._takes_several and images[0].key is None:
            raise ValueError(f"it has {len(images)} images, and this command takes one")
        return images


def _named_classes(value: Any, classes: list[str]) -> Any:
    """Replace class numbers by their names. Hugging Face's -1, for no label, becomes None."""
    if isinstance(value, list):
        return [_named_classes(item, classes) for item in value]
    if type(value) is int and value < len(classes):
        return classes[value] if value >= 0 else None
    return value
