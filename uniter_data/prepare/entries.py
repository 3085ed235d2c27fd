"""What a task makes of the reader's examples: the entries of a text database."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uniter_data.readers.columns import SPLIT, Column, as_name
from uniter_data.readers.examples import Example, ExampleReader
from uniter_data.readers.images import ImageRef
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import Broken, SkippedInput
from uniter_data.readers.row_numbers import Numbering
from uniter_data.storage.image_db import DetectFeatLmdb

MAX_TEXT_CHARACTERS = 10_000
_GROUP = Column("group")


@dataclass(slots=True)
class Entry:
    """A record before its text is tokenized, and before its images have keys."""

    where: str
    text: str
    images: Sequence[ImageRef]
    fields: Mapping[str, Any]  # the whole row that it comes from
    split: str = ""
    group: str = ""  # rows of one group are not split apart
    id: str | None = None  # None for the next number
    stored: Mapping[str, Any] | None = None  # the record's other fields, maybe with `input_ids`
    classes: Sequence[str] | None = None  # None for a row without a label
    shown_label: str = ""


Entries = Iterator[Entry | SkippedInput]


def entry_of(
    example: Example, text: str, noun: str = "text", is_pair: bool = True, **more: Any
) -> Entry | Broken:
    """Make an example's entry. If `is_pair`, a row without a text or an image is broken."""
    if is_pair and not (example.images and text):
        return Broken(example.where, f"it has no {noun if example.images else 'image'}")
    if len(text) > MAX_TEXT_CHARACTERS:
        problem = f"its {noun} is over the limit of {MAX_TEXT_CHARACTERS:,} characters"
        return Broken(example.where, problem)
    group = as_name(example.cell("group"))
    return Entry(example.where, text, example.images, example.fields, example.split, group, **more)


@dataclass
class EntrySource:
    description: str
    events: Callable[[], Entries]  # each call reads the input anew
    numbering: Numbering | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)  # for the database's meta.json
    # From a database's ids to more JSON files for it, by name. None leaves a usual one out.
    side_files: Callable[[Iterable[str]], Mapping[str, Any]] = lambda ids: {}
    noun: str = "examples"
    allows_empty_text: bool = False


@dataclass
class InputFiles:
    """The inputs of `prepare-text` or `prepare-task`, and how to read them."""

    paths: Sequence[Path]
    options: ReadOptions = field(default_factory=ReadOptions)
    img_dbs: Sequence[DetectFeatLmdb] = ()
    keep_columns: Sequence[str] = ()
    reads_photographs: bool = False  # in place of matching their names to `img_dbs`

    @property
    def has_images(self) -> bool:
        return bool(self.img_dbs) or self.reads_photographs

    def reader(self, *columns: Column, uses_all: bool = False) -> ExampleReader:
        """Open a reader of `columns`. Parquet's other columns are decoded only if `uses_all`."""
        group = [_GROUP] if self.options.columns.get("group") else []
        kept = None if uses_all else self.keep_columns
        return ExampleReader(
            self.paths, [*columns, SPLIT, *group], self.options, kept, self.reads_photographs
        )


def storable(value: Any) -> Any:
    """Convert a value for msgpack. Types that it lacks, such as dates, become text."""
    if isinstance(value, list | tuple):
        return list(map(storable, value))
    if isinstance(value, dict):
        return {storable(str(key)): storable(inner) for key, inner in value.items()}
    if (
        value is None
        or isinstance(value, float | bytes)
        or (type(value) is str and value.isascii())
    ):
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return value
    return str(value).encode(errors="backslashreplace").decode()
