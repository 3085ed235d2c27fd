"""What a user can say about how input is read. The same options serve every command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# Those that a task which reads a table takes among its dataset's `options`, with their types.
TABLE_OPTIONS = {"delimiter": (str,), "encoding": (str,), "skip_lines": (int,), "sheet": (str,)}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the user's, by role
    format: str | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_lines: int = 0
    sheet: str | None = None
    first_row: int | None = None  # of images that go by row number
    empty_rows: str | None = None  # `count` or `skip`: whether they take a row number
    caption_lines: str | None = None  # a .txt of several lines is `one` caption, or one for `each`
    key_by_content: bool = False
