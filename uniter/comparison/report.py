"""`compare`: a page and a table about several runs."""

import csv
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from uniter.comparison.run_groups import Group, differing_keys, figure_names, grouped_runs
from uniter.evaluation.inputs import prepare_output_dir
from uniter.reports.charts import chart_url, new_axes, thinned
from uniter.reports.pages import REPORT, write_page
from uniter.tasks.downstream.base import as_cell
from uniter.terminal import printable, say, say_table
from uniter_data import InputError
from uniter_data.storage.staging import staged_file

TABLE, MAX_GROUPS = "runs.csv", 200
_TITLE = "Runs compared"
_AXES = {"updates": "update", "tokens": "tokens", "seconds": "seconds of training"}
_COLOURS = "#2f6fd0 #d9730d #2a9d5c #c8321e #8456c9 #8c564b #d452a8 #5a6575 #a3a21c #17a2b8"
_STYLES = [
    (colour, line) for line, colour in product(("solid", "dashed", "dotted"), _COLOURS.split())
]
_FEW_POINTS = 12  # are each marked


def compare(paths: Sequence[Path], output_dir: Path, overwrite: bool = False) -> list[Group]:
    groups = grouped_runs(paths)
    if len(groups) > MAX_GROUPS:
        raise InputError(f"These are over {MAX_GROUPS} different settings. Compare fewer runs.")
    if not overwrite:
        _check_ours(output_dir)
    prepare_output_dir(output_dir)
    keys, figures = differing_keys(groups), figure_names(groups)
    styles = [_STYLES[number % len(_STYLES)] for number in range(len(groups))]
    charts = [
        (name, [(label, _chart(groups, styles, name, axis)) for axis, label in _AXES.items()])
        for name in figures
        if name.startswith("val/") or (name.startswith("train/") and name.endswith("/loss"))
    ]
    results = [(name, [_summary(group, name) for group in groups]) for name in figures]
    with staged_file(output_dir / TABLE) as path:
        _write_table(path, groups, keys, figures)
        values = {"groups": groups, "styles": styles, "keys": keys, "results": results}
        write_page(output_dir, "comparison.html", title=_TITLE, charts=charts, **values)
    losses = [name for name in figures if name.endswith("/loss")]
    shown = ["updates", "seconds", *([n for n in losses if not n.startswith("train/")] or losses)]
    rows = ([g.name, *(" ".join(_summary(g, name)) for name in shown)] for g in groups)
    say_table(["runs", *shown], rows)
    say(f"Wrote {REPORT} and {TABLE} in {output_dir}.")
    return groups


def _check_ours(folder: Path) -> None:
    for name, mark in ((REPORT, f"<title>{_TITLE}</title>"), (TABLE, "run,group,seed,updates")):
        if (folder / name).exists():
            with (folder / name).open("rb") as file:
                if mark.encode() not in file.read(1024):
                    raise InputError(
                        f"{folder / name} is not from `uniter compare`. Name another folder, or "
                        "pass --overwrite."
                    )


def _summary(group: Group, figure: str) -> tuple[str, str]:
    """The mean, and the range if there is one."""
    if (spread := group.spread(figure)) is None:
        return "", ""
    mean, low, high = (f"{v:,.0f}" if figure in _AXES and v >= 10 else f"{v:.3f}" for v in spread)
    return mean, "" if low == high else f"({low} to {high})"


def _write_table(path: Path, groups: list[Group], keys: list[str], figures: list[str]) -> None:
    """With a byte order mark, by which spreadsheets know UTF-8."""
    rows: list[list[Any]] = [["run", "group", "seed", *figures, *keys]]
    for number, group in enumerate(groups, 1):
        for member in group.members:
            cells = *map(member.results.get, figures), *map(member.settings.get, keys)
            rows.append([member.name, number, member.run.config.get("seed"), *cells])
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([_cell(value) for value in row] for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value) if value.is_integer() else round(value, 6)
    return as_cell(printable(value)) if isinstance(value, str) else value


def _chart(groups: list[Group], styles: list[tuple[str, str]], figure: str, axis: str) -> str:
    """A group's mean and range, at the steps that all of its runs have."""
    from matplotlib.ticker import EngFormatter

    axes = new_axes(_AXES[axis], width=4)
    for group, (colour, line) in zip(groups, styles):
        curves = [member.curves.get(figure, {}) for member in group.members]
        steps = thinned(sorted(set.intersection(*map(set, curves))))
        for member, curve in zip(group.members, curves):
            if curve and max(curve) > max(steps, default=0):  # it has gone further than the others
                own = thinned(list(curve))
                axes.plot(member.at(axis, own), [curve[s] for s in own], color=colour, lw=0.6)
        if steps:
            x = np.mean([member.at(axis, steps) for member in group.members], axis=0)
            y = np.array([[curve[step] for step in steps] for curve in curves])
            axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.2, lw=0)
            if is_sparse := len(steps) <= _FEW_POINTS:
                axes.vlines(x, y.min(0), y.max(0), color=colour, lw=1)
            axes.plot(x, y.mean(0), color=colour, ls=line, marker="o" * is_sparse, ms=3)
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "tokens" else "{x:,g}")
    return chart_url(axes)
