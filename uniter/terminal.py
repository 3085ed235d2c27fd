"""What we print. Users' text is never read as markup or as a control sequence."""

import errno
import io
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TextIO, cast

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

_SECONDS_BETWEEN_LINES = 30
_SHOWN_CHARACTERS = 100
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Output:
    """A stream whose reader may go away, as `head` or an ssh connection does. The work goes on."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # Python has none for a closed descriptor
        self.encoding = getattr(self._stream, "encoding", None)

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            # Libraries print too, and Python flushes the stream when it exits.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def flush(self) -> None:
        """Each write has done it."""


def _console() -> Console:
    stream = _Output(getattr(sys.stdout, "rich_proxied_file", sys.stdout))  # under a progress bar
    width = None if stream.isatty() else 200
    return Console(
        file=cast(TextIO, stream), markup=False, emoji=False, highlight=False, width=width
    )


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: object) -> None:
    _Output(sys.stdout).write(f"{printable(text)}\n")


def warn(text: object) -> None:
    _Output(sys.stderr).write(f"warning: {printable(text)}\n")


def say_error(text: object) -> None:
    _Output(sys.stderr).write(f"error: {printable(text)}\n")


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(printable(title), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


def say_examples(examples: Iterable[Sequence[str]]) -> None:
    """Each is where it comes from, an image's key, and what goes with that image."""
    for number, (where, key, text) in enumerate(examples):
        if number == 0:
            say("Some of them, as they were read:")
        shown = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
        say(f"  {key}: {shown}  ({where})".replace("\n", "\\n"))


class ProgressBar:
    """A context manager. Without a terminal, as under a launcher, it prints a line now and then."""

    def __init__(
        self, title: str, total: int | None, done: int = 0, show: bool = True, lines: bool = True
    ) -> None:
        console = _console()
        self.is_drawn = show and console.is_terminal
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            disable=not self.is_drawn,
            refresh_per_second=2,
            speed_estimate_period=300,
        )
        self._prints_lines = show and not self.is_drawn and lines
        self._printed_at = time.monotonic()
        self._task = self._progress.add_task(title, total=total, completed=done, status="")

    def __enter__(self) -> "ProgressBar":
        if self.is_drawn:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_drawn:
            self._progress.stop()

    def advance(self, amount: int = 1) -> None:
        self._progress.advance(self._task, amount)
        if self._prints_lines and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at, task = time.monotonic(), self._progress.tasks[0]
            total = f" of {task.total:,.0f}" if task.total else ""
            say(f"{task.description}: {task.completed:,.0f}{total}")

    def set_status(self, status: str) -> None:
        self._progress.update(self._task, status=printable(status))
