"""Groups' figures side by side, and each group's difference from the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from uniter.evaluation.bootstrap import Estimate, ImageSums, difference_over_seeds
from uniter.reports.tables import ResultTable, with_range


@dataclass
class Figure:
    by_run: np.ndarray  # (runs,)
    by_image: np.ndarray | None = None  # (images,): summed over tokens, and a mean over runs
    tokens: np.ndarray | None = None  # (images,)
    is_subtracted: bool = True
    reference: float = 0.0  # the loss of the controls that it is measured against


@dataclass
class Compared:
    """Runs that differ only in seed. Figures of one name measure the same thing in all groups."""

    name: str
    seeds: Sequence[Any]  # of the runs, where they are known
    figures: Mapping[str, Figure]

    def records(self) -> list[dict[str, Any]]:
        return [
            {"group": self.name, "figure": name, "mean": float(figure.by_run.mean())}
            | {"lowest": float(figure.by_run.min()), "highest": float(figure.by_run.max())}
            | {"runs": len(figure.by_run)}
            for name, figure in self.figures.items()
        ]


def differences_table(groups: Sequence[Compared], names: Sequence[str]) -> ResultTable | None:
    """For each figure, subtract the first group that has it from each later one."""
    rows, records = [], []
    for name in names:
        having = [group for group in groups if name in group.figures]
        for group in having[1:]:
            ours, theirs = group.figures[name], having[0].figures[name]
            # Against other controls, a gain's interval would lack the error of their seeds.
            if not (ours.is_subtracted and np.isclose(ours.reference, theirs.reference)):
                continue
            (value, low, high), covers = _difference(group, having[0], name)
            rows.append(
                [name, group.name, having[0].name, with_range(value, low, high, "+.3f"), covers]
            )
            records.append(
                {"group": group.name, "baseline": having[0].name, "figure": name}
                | {"difference": value, "low": low, "high": high, "covers": covers}
            )
    header = ["figure", "of", "minus", "difference (95% interval)", "the interval covers"]
    return ResultTable(header, rows, records) if rows else None


def _difference(group: Compared, baseline: Compared, name: str) -> tuple[Estimate, str]:
    first, second = group.figures[name], baseline.figures[name]
    ours, theirs = first.by_run, second.by_run
    is_paired = len(set(group.seeds)) == len(ours) == len(theirs)
    if is_paired := is_paired and sorted(group.seeds) == sorted(baseline.seeds):
        ours, theirs = ours[np.argsort(group.seeds)], theirs[np.argsort(baseline.seeds)]
    has_seeds = min(len(ours), len(theirs)) > 1
    covered = ["paired seeds" if is_paired else "seeds"] if has_seeds else []
    if first.by_image is None or second.by_image is None or first.tokens is None:
        return difference_over_seeds(ours, theirs, is_paired), "".join(covered)
    if not has_seeds and max(len(ours), len(theirs)) > 1:
        covered = ["one side's seeds"]
    sums = ImageSums()
    sums.add(
        np.arange(len(first.tokens)), np.stack([first.by_image, second.by_image]), first.tokens
    )
    estimate = sums.difference([0], [1], is_paired, (ours, theirs))
    return estimate, "" if estimate.low is None else " and ".join(["images", *covered])
