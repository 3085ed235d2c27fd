"""What every container is read into. Each line or file becomes exactly one event."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.columns import names_in
from uniter_data.readers.lines import HEAD_LINES

EMPTY, TITLE, HEADER, OTHER_FILES = "empty rows", "titles", "headers", "other files"
MAP_KEY = "key"  # the column as which a flag can choose the keys of a JSON map


@dataclass(slots=True)
class Record:
    where: str
    fields: dict[str, Any]  # by the file's own names
    key: str | None = None  # its id, where it stands in a map


@dataclass(frozen=True)
class Broken:
    """A row or file that cannot be used."""

    where: str
    problem: str

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}"

    def as_error(self) -> InputError:
        return InputError(f"{self}. Correct it, or remove it.")


@dataclass(frozen=True, slots=True)
class Passed:
    """A line or file that is no record, and is counted under `reason`."""

    where: str
    reason: str
    shown: str = ""  # its text, where the user should see it
    may_be_row: bool = False  # another program may have given it a row number


@dataclass(frozen=True)
class Notice:
    """A warning about input that was still read."""

    text: str


SkippedInput = Broken | Passed | Notice
Events = Iterator[Record | SkippedInput]


@dataclass
class RecordSource:
    description: str
    events: Callable[[], Events]
    header: list[str] | None = None  # None where each record brings its own names
    roles: dict[str, str] = field(default_factory=dict)  # columns that the layout itself settles
    needed: set[str] | None = None  # a columnar file need not decode any other column
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of numbered labels, by column
    has_keys: bool = False
    is_a_layout: bool = False  # a published one, whose other fields are known to be no captions
    is_ragged: bool = False  # whether a later record may have a column that the first ones lack

    @cached_property
    def head(self) -> list[dict[str, Any]]:
        """The first records' fields."""
        events = islice(self.events(), 100 * HEAD_LINES)
        return list(islice((e.fields for e in events if isinstance(e, Record)), HEAD_LINES))

    @cached_property
    def all_names(self) -> list[str]:
        """The columns of every record. This reads the whole source."""
        events = (event for event in self.events() if isinstance(event, Record))
        return names_in(list({tuple(event.fields): event.fields for event in events}.values()))
