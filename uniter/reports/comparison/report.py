"""`compare`: a page, tables and plots about several runs or several evaluations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from toolz import unique

from uniter.checkpoints.folder import RECORD
from uniter.outputs import DIFFERENCES, REPORT, RESULTS, RUNS, SWEEP, claim_folder, staged_text
from uniter.reports.comparison.differences import Compared, Figure, differences_table
from uniter.reports.comparison.evaluations import STEP, compared_evaluations, is_evaluation
from uniter.reports.comparison.run_groups import (
    Group,
    NamedRun,
    differing_keys,
    figure_names,
    grouped_runs,
)
from uniter.reports.comparison.sweeps import sweep_of
from uniter.reports.pages import write_page
from uniter.reports.plots import MOST_POINTS, Line, Plot, style_of
from uniter.reports.results import say_tables, write_results
from uniter.reports.tables import ResultTable, csv_text
from uniter.terminal import say
from uniter_data import InputError

MAX_GROUPS = 200
_AXES = {"updates": "update", "tokens": "tokens", "seconds": "seconds of training"}
_PLOTTED_FIGURES = 20
_POINTS_ON_A_PAGE, _FEWEST_POINTS = 150_000, 24  # the first keeps it under 5 MB


def compare(paths: Sequence[Path], output_dir: Path) -> None:
    evaluations = list(filter(is_evaluation, paths))
    for path in (path for path in paths if path not in evaluations):
        if not (path / RECORD).is_file():
            raise InputError(f"{path} is not a run or an evaluation. Name an output_dir of either.")
        if evaluations:
            raise InputError(f"{path} is a run, but {evaluations[0]} an evaluation. Name one kind.")
    (_compare_evaluations if evaluations else _compare_runs)(paths, output_dir)


def _tables(
    groups: Sequence[Compared], header: list[str], rows: list[list[str]], names: Sequence[str]
) -> dict[str, ResultTable]:
    """`header` and `rows` show the results, and `names` are the figures to subtract."""
    if len(groups) > MAX_GROUPS:
        raise InputError(f"These are over {MAX_GROUPS} different settings. Compare fewer.")
    tables = {RESULTS: ResultTable(header, rows, [r for group in groups for r in group.records()])}
    differences = differences_table(groups, names)
    return tables | ({DIFFERENCES: differences} if differences else {})


def _summary(group: Compared, figure: str) -> tuple[str, str]:
    """Format a figure's mean over the group, and its range if the runs differ."""
    if figure not in group.figures:
        return "", ""
    runs = group.figures[figure].by_run
    spread = runs.mean(), runs.min(), runs.max()
    mean, low, high = (
        f"{v:,.0f}" if figure == STEP or (figure in _AXES and v >= 10) else f"{v:.3f}"
        for v in spread
    )
    return mean, "" if low == high else f"({low} to {high})"


def _compare_evaluations(paths: Sequence[Path], output_dir: Path) -> None:
    groups, plots = compared_evaluations(paths)
    names = list(unique(name for group in groups for name in group.figures))
    rows = [
        [name, *(" ".join(_summary(group, name)).strip() for group in groups)] for name in names
    ]
    tables = _tables(groups, ["figure", *(group.name for group in groups)], rows, names)
    for name in [] if plots else [name for name in names if name != STEP][:_PLOTTED_FIGURES]:
        runs = {n: g.figures[name].by_run for n, g in enumerate(groups) if name in g.figures}
        line = Line.through(
            "", ((n, each.mean(), each.min(), each.max()) for n, each in runs.items())
        )
        plots.append(Plot("", "", name, [line], [group.name for group in groups]))
    notes = []
    if any(name not in group.figures for group in groups for name in names if name != STEP):
        notes.append(
            "An empty cell was not measured, or on other texts, images, tokens or masks. Such "
            "figures have rows of their own, and are not subtracted."
        )
    if len({g.figures[STEP].by_run[0] for g in groups if STEP in g.figures}) > 1:
        notes.append("These models were scored at different steps, which the differences include.")
    claim_folder(output_dir, "compare")
    values = {"tables": tables, "plots": plots, "notes": notes}
    write_page(output_dir / REPORT, "evaluations.html", title="Evaluations compared", **values)
    wrote = write_results(output_dir, "compare", tables, plots, REPORT)
    say_tables(tables)
    for note in (*notes, wrote):
        say(note)


def _compare_runs(paths: Sequence[Path], output_dir: Path) -> None:
    groups = grouped_runs(paths)
    keys, figures = differing_keys(groups), figure_names(groups)
    compared = [_as_compared(group, figures) for group in groups]
    losses = [name for name in figures if name.endswith("/loss")]
    shown = [name for name in losses if not name.startswith("train/")] or losses
    columns = ["updates", "seconds", *shown]
    rows = [[g.name, *(" ".join(_summary(g, name)).strip() for name in columns)] for g in compared]
    held_out = [name for name in figures if name.startswith(("val/", "test"))]
    tables = _tables(compared, ["runs", *columns], rows, held_out or shown)
    swept: list[Plot] = []
    if sweep := sweep_of(groups, keys):
        tables[SWEEP], swept = sweep.results(figures)
    charted = [name for name in figures if name.startswith("val/") or name in losses]
    charts = _charts(groups, [name for name in charted if not name.startswith("test")])
    claim_folder(output_dir, "compare")
    write_page(
        output_dir / REPORT,
        "comparison.html",
        title="Runs compared",
        groups=groups,
        styles=list(map(style_of, range(len(groups)))),
        keys=keys,
        results=[(name, [_summary(group, name) for group in compared]) for name in figures],
        tables=tables,
        swept=swept,
        charts=charts,
    )
    with staged_text(output_dir / RUNS, "utf-8-sig") as file:
        file.write(csv_text(_run_records(groups, keys, figures)).removeprefix("\ufeff"))
    plots = [*swept, *(plot for views in charts.values() for plot in views)]
    wrote = write_results(output_dir, "compare", tables, plots, REPORT, RUNS)
    # A sweep's table holds the held-out figures of all groups, in far fewer rows.
    say_tables({SWEEP: tables[SWEEP]} if sweep and sweep.is_whole else tables)
    say(wrote)


def _as_compared(group: Group, figures: Sequence[str]) -> Compared:
    """A group has the figures that all of its members have."""
    results = [member.results for member in group.members]
    common = (name for name in figures if all(name in each for each in results))
    by_run = {name: Figure(np.array([each[name] for each in results], float)) for name in common}
    return Compared(group.name, [member.run.config["seed"] for member in group.members], by_run)


def _run_records(groups: list[Group], keys: list[str], figures: list[str]) -> list[dict[str, Any]]:
    return [
        {"run": member.name, "group": number, "seed": member.run.config.get("seed")}
        | {name: member.results.get(name) for name in figures}
        | {key: member.settings.get(key) for key in keys}
        for number, group in enumerate(groups, 1)
        for member in group.members
    ]


def _charts(groups: list[Group], figures: list[str]) -> dict[str, list[Plot]]:
    """For each figure, a plot against each axis."""
    # A band has two edges beside its line.
    lines = len(_AXES) * len(figures) * sum(1 if len(g.members) == 1 else 3 for g in groups)
    most = int(np.clip(_POINTS_ON_A_PAGE // max(1, lines), _FEWEST_POINTS, MOST_POINTS))
    charts = {}
    for name in figures:
        by_update = [
            (members, replace(line, style=style).thinned(most))
            for style, group in enumerate(groups)
            for members, line in _lines(group, name)
        ]
        charts[name] = [
            Plot("", label, name, [_against(axis, *each) for each in by_update])
            for axis, label in _AXES.items()
        ]
    return charts


def _lines(group: Group, figure: str) -> Iterator[tuple[list[NamedRun], Line]]:
    """The group's mean and range at the steps that all its runs have, and any that went further."""
    curves = [m.curves.get(figure, (np.zeros(0, int), np.zeros(0))) for m in group.members]
    steps = reduce(np.intersect1d, (own for own, _ in curves))
    for member, (own, values) in zip(group.members, curves):
        if own.max(initial=0) > steps.max(initial=0):
            yield [member], Line(None, own, values)
    if len(steps):
        y = np.array([values[np.isin(own, steps)] for own, values in curves])
        low, high = (y.min(0), y.max(0)) if len(y) > 1 else (None, None)
        yield group.members, Line(group.name, steps, y.mean(0), low, high)


def _against(axis: str, members: list[NamedRun], line: Line) -> Line:
    return replace(line, x=np.mean([member.at(axis, line.x) for member in members], axis=0))
