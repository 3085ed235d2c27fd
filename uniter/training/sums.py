"""A task's sums and counts, added up over batches and ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from uniter.tasks.base import is_objective


def divisor(counts: Mapping[str, Any], name: str) -> Any:
    return max(counts.get(name, counts["loss"]), 1)


@dataclass
class Sums:
    values: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, other: "Sums") -> None:
        for own, added in ((self.values, other.values), (self.counts, other.counts)):
            for name, value in added.items():
                own[name] = own.get(name, 0) + value

    def means(self) -> dict[str, float]:
        """`loss` becomes the whole objective."""
        means = {name: value / divisor(self.counts, name) for name, value in self.values.items()}
        return means | {"loss": sum(mean for name, mean in means.items() if is_objective(name))}
