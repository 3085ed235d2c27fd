"""Final figures against a numeric key in which runs differ, such as `train_fraction`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from toolz import groupby

from uniter.reports.comparison.run_groups import Group
from uniter.reports.plots import Line, Plot
from uniter.reports.tables import ResultTable, with_range

_PREFERRED = "train_fraction"


@dataclass
class Sweep:
    key: str
    lines: Mapping[str, Mapping[float, Group]]  # by what else differs, then by the key's value

    @property
    def is_whole(self) -> bool:
        """Whether every run lies on a curve, and there are more than a pair."""
        points = list(map(len, self.lines.values()))
        return min(points) > 1 and sum(points) > 2

    def results(self, figures: Sequence[str]) -> tuple[ResultTable, list[Plot]]:
        """A table and plots of the test's figures, or else of validation's or training's."""
        values = sorted({value for points in self.lines.values() for value in points})
        records, rows, plots = [], [], []
        for figure in _held_out(figures):
            lines, columns = [], []
            for name, points in self.lines.items():
                found = {x: each for x, g in sorted(points.items()) if (each := _spread(g, figure))}
                columns.append(found)
                if not found:
                    continue
                records += [
                    {"figure": figure, "line": name, "key": self.key, "value": x}
                    | dict(zip(("mean", "lowest", "highest", "runs"), each))
                    for x, each in found.items()
                ]
                lines.append(Line.through(name, ((x, *each[:3]) for x, each in found.items())))
            for x in values:
                cells = [_cell(column.get(x)) for column in columns]
                rows += [[figure, f"{x:g}", *cells]] if any(cells) else []
            plots.append(Plot("", self.key, figure, lines, x_ticks=values))
        header = ["figure", self.key, *(name or "value" for name in self.lines)]
        return ResultTable(header, rows, records), plots


def sweep_of(groups: Sequence[Group], keys: Sequence[str]) -> Sweep | None:
    """Of the differing `keys`, take the numeric one that joins the groups into the fewest lines."""
    chosen = [group.members[0].chosen_settings for group in groups]
    keys = [key for key in keys if len({each.get(key) for each in chosen}) > 1]
    sizes = {each["model_config"] for each in chosen}
    if "checkpoint" in keys and "" in sizes and len(sizes) == 2:  # a start from scratch needs one
        keys.remove("model_config")
    sweeps = []
    for key in sorted(keys, key=lambda key: key != _PREFERRED):
        values = [_number(each.get(key)) for each in chosen]
        if not all(map(math.isfinite, values)):
            continue
        others = [other for other in keys if other != key]
        names = [_line_name(each, others) for each in chosen]
        by_line = groupby(lambda point: point[0], zip(names, values, groups))
        lines = {name: {x: group for _, x, group in points} for name, points in by_line.items()}
        # Groups that differ only in what they were measured on would fall on one point.
        if len(lines) < len(groups) == sum(map(len, lines.values())):
            sweeps.append(Sweep(key, lines))
    return min(sweeps, key=lambda sweep: len(sweep.lines), default=None)


def _number(text: str | None) -> float:
    with suppress(ValueError):
        return float(text or "")
    return math.nan


def _line_name(settings: Mapping[str, str], keys: Sequence[str]) -> str:
    parts = {key: f"{key} {settings.get(key, 'unset')}" for key in keys}
    if parts.pop("checkpoint", None):
        start = "scratch" if settings["checkpoint"] == "null" else settings["checkpoint"]
        return ", ".join([f"from {start}", *parts.values()])
    return ", ".join(parts.values())


def _held_out(figures: Sequence[str]) -> list[str]:
    """A loss comes after the task's own metrics."""
    of_split = ([n for n in figures if n.startswith(split)] for split in ("test", "val", "train"))
    return sorted(next(filter(None, of_split), []), key=lambda name: name.endswith("/loss"))


def _spread(group: Group, figure: str) -> tuple[float, float, float, int] | None:
    if not all(figure in member.results for member in group.members):
        return None
    runs = np.array([member.results[figure] for member in group.members])
    return float(runs.mean()), float(runs.min()), float(runs.max()), len(runs)


def _cell(spread: tuple[float, float, float, int] | None) -> str:
    if spread is None:
        return ""
    mean, low, high, runs = spread
    return with_range(mean, low, high) if runs > 1 else f"{mean:.3f}"
