"""The tables and plots of `eval-mlm`, for one evaluation or for a series of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolz import groupby, unique

from uniter.outputs import BREAKDOWN, RESULTS
from uniter.reports.plots import Line, Plot
from uniter.reports.tables import ResultTable, range_text, with_range

Figures = Mapping[str, Any]
Metrics = Mapping[str, Figures]  # by condition
_NLL, _GAIN = "nll (nats)", "image's gain (bits)"
_PLOTTED_GROUPS, _PLOTTED_CURVES = 30, 10


@dataclass
class Scored:
    """One model, or one recipe's seeds, on one text database."""

    data: str
    metrics: Metrics
    folder: str = ""  # of its own files, in a series

    @property
    def step(self) -> int | None:
        return next(iter(self.metrics.values())).get("step")

    def groups(self) -> Iterator[tuple[str, str, Metrics]]:
        """Yield each way of grouping, each of its groups, and that group's metrics."""
        for grouping, groups in next(iter(self.metrics.values())).get("groups", {}).items():
            for group in groups:
                of_group = {n: f["groups"][grouping][group] for n, f in self.metrics.items()}
                yield grouping, group, of_group

    def records(self, metrics: Metrics, **labels: str) -> Iterator[dict[str, Any]]:
        for name, figures in metrics.items():
            checkpoints = ", ".join(self.metrics[name]["checkpoints"])
            record = {"checkpoint": checkpoints, "step": self.step, "data": self.data}
            record |= {"condition": name, **labels}
            columns = ("tokens", "nll", "nll_low", "nll_high", "perplexity", "top1", "top5")
            record |= {column: figures[column] for column in columns}
            gain = figures["gain"].values() if "gain" in figures else [None] * 3
            yield record | dict(zip(("gain_bits", "gain_low", "gain_high"), gain))


def fair_baseline(conditions: Any) -> str | None:
    """The condition that the image's gain is best measured against, if there is an image."""
    return None if "image" not in conditions else "control" if "control" in conditions else "blind"


def tables_of(series: Sequence[Scored], is_single: bool) -> dict[str, ResultTable]:
    """By the name of their files."""
    records = [record for each in series for record in each.records(each.metrics)]
    if is_single:
        shown = _conditions_side_by_side(series[0].metrics)
    else:
        shown = _one_row_each([(_place(each), each.metrics) for each in series])
    tables = {RESULTS: ResultTable(*shown, records)}
    rows, records = [], []
    for each in series:
        for grouping, group, metrics in each.groups():
            place = {} if is_single else _place(each)
            rows.append((place | {"by": grouping, "group": group}, metrics))
            records += each.records(metrics, group_by=grouping, group=group)
    return tables | ({BREAKDOWN: ResultTable(*_one_row_each(rows), records)} if rows else {})


def _place(scored: Scored) -> dict[str, str]:
    return {"data": scored.data} | ({} if scored.step is None else {"step": f"{scored.step:,}"})


def _conditions_side_by_side(metrics: Metrics) -> tuple[list[str], list[list[str]]]:
    formats = {
        "tokens": ("tokens", ","),
        "nll": (_NLL, ".4f"),
        "perplexity": ("perplexity", ",.2f"),
        "top1": ("top 1", ".1%"),
        "top5": ("top 5", ".1%"),
    }
    rows = [
        [title, *(format(figures[key], spec) for figures in metrics.values())]
        for key, (title, spec) in formats.items()
    ]
    if any(by_run := [figures.get("nll_by_run") for figures in metrics.values()]):
        rows.insert(2, ["its range", *(range_text(min(r), max(r)) if r else "" for r in by_run)])
    gains = [figures.get("gain") for figures in metrics.values()]
    if any(gains):
        rows.append([_GAIN, *(f"{g['bits_per_token']:+.3f}" if g else "" for g in gains)])
        intervals = (range_text(g["low"], g["high"], "+.3f") if g else "" for g in gains)
        rows.append(["95% interval", *intervals])
    return ["", *metrics], rows


def _one_row_each(
    rows: Sequence[tuple[dict[str, str], Metrics]],
) -> tuple[list[str], list[list[str]]]:
    """Each row has its labels, the first condition's loss, and the gain over each other one."""
    lines = []
    for labels, metrics in rows:
        (first, own), *others = metrics.items()
        line = labels | {"tokens": f"{own['tokens']:,}", f"{first} {_NLL}": with_range(*_nll(own))}
        gains = {
            f"gain over {n} (bits)": with_range(*_gain(f), "+.3f") for n, f in others if "gain" in f
        }
        losses = {f"{n} {_NLL}": with_range(*_nll(f)) for n, f in others if "gain" not in f}
        lines.append(line | gains | losses)
    header = list(unique(name for line in lines for name in line))
    return header, [[line.get(name, "") for name in header] for line in lines]


def _nll(figures: Figures) -> tuple[float, float | None, float | None]:
    return figures["nll"], figures["nll_low"], figures["nll_high"]


def _gain(figures: Figures) -> tuple[float, float | None, float | None]:
    return figures["gain"]["bits_per_token"], figures["gain"]["low"], figures["gain"]["high"]


def plots_of(series: Sequence[Scored], over_steps: bool) -> list[Plot]:
    if not over_steps:
        names = [each.data for each in series]
        plots = _by_condition("", "", [(n, each.metrics) for n, each in enumerate(series)], names)
        return plots + [plot for each in series for plot in _groups_as_dots(each)]
    plots = []
    for data, steps in groupby(lambda each: each.data, series).items():
        plots += _by_condition(data, "update", [(each.step, each.metrics) for each in steps])
        plots += _groups_as_curves(data, steps)
    return plots


def _by_condition(
    title: str, x_label: str, points: Sequence[tuple[Any, Metrics]], categories: Sequence[str] = ()
) -> list[Plot]:
    """The loss, and any gain, with a line for each condition."""
    losses, gains = [], []
    for style, name in enumerate(unique(name for _, metrics in points for name in metrics)):
        own = [(x, metrics[name]) for x, metrics in points if name in metrics]
        losses.append(Line.through(name, ((x, *_nll(figures)) for x, figures in own)))
        if "gain" in own[0][1]:
            gains.append(Line.through(f"over {name}", ((x, *_gain(f)) for x, f in own)))
            gains[-1].style = style
    plots = ((_NLL, losses), (_GAIN, gains))
    return [Plot(title, x_label, y_label, lines, categories) for y_label, lines in plots if lines]


def _headline(metrics: Metrics, baseline: str | None) -> tuple[float, float | None, float | None]:
    return _gain(metrics[baseline]) if baseline else _nll(next(iter(metrics.values())))


def _headline_name(baseline: str | None) -> str:
    return f"image's gain over {baseline} (bits)" if baseline else _NLL


def _groups_as_dots(scored: Scored) -> Iterator[Plot]:
    baseline = fair_baseline(scored.metrics)
    for grouping, groups in groupby(0, scored.groups()).items():
        _, names, metrics = zip(*groups[:_PLOTTED_GROUPS])
        line = Line.through("", ((n, *_headline(each, baseline)) for n, each in enumerate(metrics)))
        yield Plot(f"{scored.data}, by {grouping}", "", _headline_name(baseline), [line], names)


def _groups_as_curves(data: str, steps: Sequence[Scored]) -> Iterator[Plot]:
    baseline = fair_baseline(set.intersection(*(set(each.metrics) for each in steps)))
    points = [
        (grouping, group, (each.step, *_headline(metrics, baseline)))
        for each in steps
        for grouping, group, metrics in each.groups()
    ]
    for grouping, of_grouping in groupby(0, points).items():
        groups = list(groupby(1, of_grouping).items())[:_PLOTTED_CURVES]
        lines = [Line.through(group, (point for *_, point in own)) for group, own in groups]
        yield Plot(f"{data}, by {grouping}", "update", _headline_name(baseline), lines)
