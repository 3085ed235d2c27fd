"""Opening one input as a table, whose format is told by its content."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.readers.archives import folder_members, image_files, tar_members
from uniter_data.readers.arrow import open_arrow
from uniter_data.readers.columns import Column
from uniter_data.readers.containers import container_of
from uniter_data.readers.databases import StoredRecords, is_text_database
from uniter_data.readers.grids import open_delimited, with_sheet
from uniter_data.readers.headerless import headerless_records
from uniter_data.readers.image_keys import ImageKeys
from uniter_data.readers.images import ImageCells
from uniter_data.readers.json_records import json_kind, open_json
from uniter_data.readers.layouts import LAYOUTS, joined_annotations, json_layout, open_layout
from uniter_data.readers.lines import TextFile
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import RecordSource
from uniter_data.readers.sidecars import Sidecars
from uniter_data.readers.tables import NoHeaderError, Table

_HEADERLESS = ("flickr", "cc")
_NUMBERS = re.compile(r"[1-9]\d?(,[1-9]\d?)*")


class TableOpener:
    """Opens any input as a Table. `with_content` keeps the bytes of its photographs."""

    def __init__(self, columns: Sequence[Column], options: ReadOptions, with_content: bool) -> None:
        self._columns = [column.called(options.columns.get(column.role)) for column in columns]
        self._roles = {column.role: column for column in self._columns}
        self._options, self._with_content = options, with_content

    def __call__(self, path: Path) -> Table:
        options = self._options
        if is_text_database(path):
            return self._table(path, StoredRecords(path))
        if path.is_dir():
            return self._folder(path)
        if path.is_file() and container_of(path) == "tar":
            shard = Sidecars(partial(tar_members, path), options, None, self._with_content)
            return self._table(path, shard.source("a WebDataset shard"))
        file = TextFile(path, options.encoding, options.skip_lines, options.sheet)
        if file.container in ("parquet", "arrow"):
            return self._table(path, open_arrow(path, file.container))
        return self._text_file(with_sheet(file, self._without_image))

    @property
    def _without_image(self) -> list[Column]:
        return [replace(c, required=False) if c.role == "image" else c for c in self._columns]

    def _table(self, path: Path, source: RecordSource, is_sheet: bool = False) -> Table:
        cells = ImageCells()
        if image := self._roles.get("image"):
            by_content = self._options.key_by_content
            cells = ImageCells.find(source, path, image, by_content, self._with_content)
        return Table(path, source, self._columns, cells, is_sheet)

    def _folder(self, path: Path) -> Table:
        if not (names := image_files(path)):
            raise InputError(
                f"{path} holds no photographs, and no tar, Parquet or Arrow shards. "
                "Name the caption files themselves."
            )
        members = partial(folder_members, path)
        sidecars = Sidecars(members, self._options, ImageKeys(names), self._with_content)
        try:
            return self._table(path, sidecars.source("photographs with captions beside them"))
        except NoHeaderError as error:
            raise InputError(
                f"{error} No photograph has a .txt of its name; if a table has them, name that."
            ) from None

    def _text_file(self, file: TextFile) -> Table:
        head, format = file.head(), self._options.format
        kind = json_kind(head)
        has_pairs = {"image", "text"} <= self._roles.keys()
        is_unaided = has_pairs and not (self._roles["image"].chosen or self._roles["text"].chosen)
        if format is None and is_unaided:
            format = json_layout(file, kind)
        if format in LAYOUTS:
            return self._table(file.path, open_layout(file, format))
        chosen = [name for column in self._columns if column.required for name in column.chosen]
        may_be_joined = kind == "map" and "image" in self._roles
        if may_be_joined and (joined := joined_annotations(file, chosen)):
            with suppress(NoHeaderError):  # the images' own entries may hold what is needed
                return self._table(file.path, joined)
        may_lack_header = kind is None and format in (None, *_HEADERLESS)
        numbers = self._numbered_columns(head) if may_lack_header else {}
        if format in _HEADERLESS or numbers:
            if may_lack_header and (table := self._headerless(file, head, numbers)):
                return table
            raise InputError(
                f"{file} has too few columns for those numbers. Check them, and --delimiter."
                if numbers
                else f"{file} is not in the {format} format. Leave out --format, or correct it."
            )
        try:
            return self._with_header(file, head, kind)
        except NoHeaderError as error:
            if head[1:] and not kind and head[0][0] not in "[{" and json_kind(head[1:2]):
                advice = (
                    f"If it is JSON below a title, pass --skip_lines {file.number_of(head[0])}."
                )
            elif not (may_lack_header and is_unaided):
                raise
            # Beside an image's name, a label would pass for its caption.
            elif "label" not in self._roles and (table := self._headerless(file, head, {})):
                return table
            else:
                second = self._roles.get("label", self._roles["text"]).flag
                advice = f"Columns also go by number, as in --image_column 1 {second} 2."
            raise NoHeaderError(f"{error} {advice}") from None

    def _with_header(self, file: TextFile, head: Sequence[str], kind: str | None) -> Table:
        def opened(columns: Sequence[Column]) -> Table:
            if kind:
                return self._table(file.path, open_json(file, kind, columns))
            source = open_delimited(file, head, columns, self._options.delimiter)
            return self._table(file.path, source, file.is_sheet)

        try:
            return opened(self._columns)
        except NoHeaderError:  # a table of URLs shows its shape only once no image is asked for
            return opened(self._without_image)

    def _numbered_columns(self, head: Sequence[str]) -> dict[str, list[int]]:
        """Return column numbers by role, if all were chosen so. pandas' 0, 1, ... are names."""
        chosen = {c.role: ",".join(c.chosen) for c in self._columns if c.chosen and c.required}
        is_pandas = re.fullmatch(r"\W*0\W+1(\W+\d+)*\W*", head[0])
        if is_pandas or not all(map(_NUMBERS.fullmatch, chosen.values())):
            return {}
        return {role: list(map(int, names.split(","))) for role, names in chosen.items()}

    def _headerless(
        self, file: TextFile, head: Sequence[str], numbers: dict[str, list[int]]
    ) -> Table | None:
        options = self._options
        delimiters = file.delimiters(options.delimiter)
        source = headerless_records(
            file,
            head,
            [*delimiters, " "] if len(delimiters) > 1 else delimiters,
            [options.format] if options.format else _HEADERLESS,
            numbers,
            counts_first_line=options.first_row is not None,
        )
        return self._table(file.path, source, file.is_sheet) if source else None
