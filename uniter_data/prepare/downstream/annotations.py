"""What the readers of the published formats share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from uniter_data.files.captions import Caption, CaptionEvents, caption
from uniter_data.files.columns import Column, as_name
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import Aside, Passed
from uniter_data.files.tables import Table, TableRow
from uniter_data.prepare.image_keys import KeyMatcher
from uniter_data.prepare.text import storable
from uniter_data.storage.image_db import DetectFeatLmdb

PHOTOGRAPH = Column("image", ("image image_name file_name",), "--image_column", required=False)


@dataclass(slots=True)
class Annotation(Caption):
    id: str = ""
    stored: Mapping[str, Any] | None = None
    label: str = ""

    def record(self) -> tuple[str | None, dict[str, Any]]:
        return self.id, dict(self.stored or {})

    def shown_label(self) -> str:
        return self.label


def annotation(
    row: TableRow, image: str, text: Any, label: str = "", **added: Any
) -> Annotation | Broken:
    """Its record keeps the row's fields, and gains the `added` ones."""
    found = caption(row.where, image, text, row.fields.get("split"), row.fields)
    if isinstance(found, Broken):
        return Broken(row.where, found.problem.replace("caption", "text"))
    if not (id_ := as_name(row.values["id"])):
        return Broken(row.where, "it has no id")
    own = ("input_ids", "img_fname", "target", "id_", "self", "")
    stored = storable({name: v for name, v in row.fields.items() if name not in own}) | added
    return Annotation(
        row.where, found.image, found.text, found.split, row.fields, None, id_, stored, label
    )


class StoredImages:
    """Finds the key of an image that may be stored under UNITER's name or its photograph's."""

    def __init__(self, img_db: DetectFeatLmdb | None) -> None:
        self.img_db, self.find = img_db, lru_cache(maxsize=1024)(self._find)

    @cached_property
    def _matcher(self) -> KeyMatcher:
        return KeyMatcher(self.img_db or (), self.img_db and self.img_db.img_dir)

    def _find(self, *names: str) -> str:
        """Failing that, the first name."""
        given = list(filter(None, names)) or [""]
        if self.img_db is None:
            return given[0]
        exact = (name for name in given if name and name in self.img_db)
        return next(exact, None) or next(filter(None, map(self._matcher.find, given)), given[0])

    def lacks(self, key: str) -> bool:
        return self.img_db is not None and key not in self.img_db


@dataclass(kw_only=True)
class TaskFiles:
    """The inputs of `prepare-task`, and how to read its tables."""

    paths: Sequence[Path]
    img_dbs: Sequence[DetectFeatLmdb] = ()
    columns: Mapping[str, str | None] = field(default_factory=dict)  # users' names, by role
    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_lines: int = 0
    sheet: str | None = None

    @cached_property
    def images(self) -> StoredImages:
        return StoredImages(next(iter(self.img_dbs), None))

    def tables(self, *columns: Column) -> list[Table]:
        named = [column.called(self.columns.get(column.role)) for column in columns]
        files = (TextFile(path, self.encoding, self.skip_lines, self.sheet) for path in self.paths)
        return [Table(file, named, self.delimiter) for file in files]


def each_once(
    tables: Iterable[Table], read: Callable[[TableRow], Annotation | Aside]
) -> CaptionEvents:
    rows = (row for table in tables for row in table.events())
    return without_repeats(read(row) if isinstance(row, TableRow) else row for row in rows)


def without_repeats(events: Iterable[Annotation | Aside]) -> Iterator[Annotation | Aside]:
    seen: dict[str, int] = {}
    for event in events:
        if isinstance(event, Annotation):
            content, is_new = hash((event.image, event.text, event.label)), event.id not in seen
            if seen.setdefault(event.id, content) != content:
                event = Broken(event.where, f"an earlier, different row has its id {event.id!r}")
            elif not is_new:
                event = Passed(event.where, "repeated rows")
        yield event


def whole_number(value: Any) -> int | None:
    text = as_name(value)
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 19 else None
