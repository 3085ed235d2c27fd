"""A run's report: curves from its metrics.jsonl."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toolz import groupby

from uniter.reports.charts import chart_url, new_axes, thinned
from uniter.reports.pages import write_page
from uniter.training.metrics_log import read_metrics

_SPLITS = {"train": ("training", "#2f6fd0", ""), "val": ("validation", "#d9730d", "o")}
_CHARTED = ("loss", "accuracy", "macro_f1", "rmse")
Lines = Sequence[Mapping[str, Any]]


def write_training_report(run: Path) -> None:
    lines = read_metrics(run)
    by_step = list({line["step"]: line for line in lines if line["split"] == "train"}.values())
    if not by_step:
        return
    charts = [
        (f"{dataset}/{task}: {name}", _chart(of_pair, name))
        for (dataset, task), of_pair in groupby(["dataset", "task"], lines).items()
        for name in _CHARTED
        if any(name in line for line in of_pair)
    ]
    charts.append(("Learning rate", _chart(by_step, "learning_rate")))
    charts.append(("Throughput, in tokens/s", _chart(by_step, "tokens_per_s")))
    write_page(
        run, "training.html", title="Training", run=str(run), last=by_step[-1], charts=charts
    )


def _chart(lines: Lines, name: str) -> str:
    axes = new_axes("update")
    series = groupby("split", [line for line in lines if name in line])
    for split, points in series.items():
        label, colour, marker = _SPLITS[split]
        steps, values = ([point[key] for point in thinned(points)] for key in ("step", name))
        axes.plot(
            steps,
            values,
            color=colour,
            label=label,
            marker=marker if len(points) > 1 else "o",
            ms=4,
        )
    if name != "loss":
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1] if name != "accuracy" else 1.02)
    if name in _CHARTED:
        axes.legend(frameon=False)
    axes.locator_params(axis="x", integer=True, nbins=6)
    return chart_url(axes)
