"""The account of an input: whatever is not used is counted under a reason."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from uniter_data.readers.records import Broken, Notice, SkippedInput

BROKEN, KNOWN = "broken", "in the database already"
_MOST_NAMED = 1000
_MOST_SHOWN = 20
_EXAMPLES = 4
_SHOWN_CHARACTERS = 100


@dataclass
class Skipper:
    """Names each broken record through `report`, or, if `strict`, stops at the first."""

    report: Callable[[str], None] = print
    strict: bool = False
    count: int = 0  # of the broken
    left_out: Counter[str] = field(default_factory=Counter)  # everything, by reason
    _shown: Counter[str] = field(default_factory=Counter, init=False)

    def skip(self, broken: Broken) -> None:
        if self.strict:
            raise broken.as_error()
        self.count += 1
        self.left_out[BROKEN] += 1
        if self.count <= _MOST_NAMED:
            self.report(f"{broken}; left out")
        elif self.count == _MOST_NAMED + 1:
            self.report("From here on, broken input is only counted.")

    def take(self, event: SkippedInput) -> None:
        if isinstance(event, Broken):
            self.skip(event)
        elif isinstance(event, Notice):
            self._show("warnings", event.text)
        else:
            self.left_out[event.reason] += 1
            if event.shown:
                text = event.shown[:_SHOWN_CHARACTERS]
                self._show(
                    event.reason, f"{event.where} is no record, and is passed over: {text!r}"
                )

    def _show(self, kind: str, text: str) -> None:
        self._shown[kind] += 1
        if self._shown[kind] <= _MOST_SHOWN:
            self.report(text)
        elif self._shown[kind] == _MOST_SHOWN + 1:
            self.report(f"There are more such {kind}, which are not shown.")

    def account(self, used: int) -> str:
        left_out = self.left_out.total()
        reasons = ", ".join(f"{why}: {count:,}" for why, count in self.left_out.items() if count)
        return f"Read {used + left_out:,}: {used:,} used + {left_out:,} left out" + (
            f" ({reasons})." if reasons else "."
        )


class Samples:
    """A few of all that are offered, from the first to the last, to show as they were read."""

    def __init__(self) -> None:
        self._kept: list[tuple[Any, ...]] = []
        self._last: tuple[Any, ...] = ()
        self._offered, self._step = 0, 1

    def offer(self, example: tuple[Any, ...]) -> None:
        if self._offered % self._step == 0:
            self._kept.append(example)
            if len(self._kept) > _EXAMPLES:
                self._kept, self._step = self._kept[::2], 2 * self._step
        self._offered, self._last = self._offered + 1, example

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        yield from self._kept
        if self._kept and self._kept[-1] is not self._last:
            yield self._last
