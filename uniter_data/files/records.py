"""What every container is read into. Each line or file becomes exactly one event."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from uniter_data.files.lines import HEAD_LINES, Broken

EMPTY, TITLE, HEADER, OTHER_FILES = "empty rows", "titles", "headers", "other files"


@dataclass(slots=True)
class Record:
    where: str
    fields: dict[str, Any]  # by the file's own names


@dataclass(frozen=True, slots=True)
class Passed:
    """A line or file that is no record, and is counted under `reason`."""

    where: str
    reason: str
    shown: str = ""  # its text, where the user should see it
    may_be_row: bool = False  # another program may have given it a row number


@dataclass(frozen=True)
class Notice:
    """A doubt about what was read all the same."""

    text: str


Aside = Broken | Passed | Notice
Events = Iterator[Record | Aside]


@dataclass
class RecordSource:
    description: str
    events: Callable[[], Events]
    header: list[str] | None = None  # None where each record brings its own names
    roles: dict[str, str] = field(default_factory=dict)  # columns that the layout itself settles
    needed: set[str] | None = None  # a columnar file need not decode any other column

    @cached_property
    def head(self) -> list[dict[str, Any]]:
        """The first records' fields."""
        events = islice(self.events(), 100 * HEAD_LINES)
        return list(islice((e.fields for e in events if isinstance(e, Record)), HEAD_LINES))
