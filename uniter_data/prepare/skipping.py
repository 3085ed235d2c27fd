"""What happens to a broken row or an unreadable photograph."""

from collections.abc import Callable
from dataclasses import dataclass

from uniter_data.files.lines import Broken

_MOST_NAMED = 1000


@dataclass
class Skipper:
    """Names each one through `report` and counts it, or, if `strict`, stops at the first."""

    report: Callable[[str], None] = print
    strict: bool = False
    count: int = 0

    def skip(self, broken: Broken) -> None:
        if self.strict:
            raise broken.as_error()
        self.count += 1
        if self.count <= _MOST_NAMED:
            self.report(f"{broken}; left out")
        elif self.count == _MOST_NAMED + 1:
            self.report("From here on, broken input is only counted.")
