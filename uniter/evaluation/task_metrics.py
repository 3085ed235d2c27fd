"""A task's metrics under each condition, with intervals from a bootstrap over images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from toolz import partition_all

from uniter.evaluation.bootstrap import drawn_images, interval
from uniter.reports.tables import ResultTable, with_range
from uniter.tasks.downstream.base import DownstreamTask
from uniter.tasks.downstream.report_hooks import Outputs
from uniter.tasks.totals import validation_score
from uniter_data import TxtTokDataset
from uniter_data.batching.gather import concat_ranges, starts

RESAMPLES = 1000
_RESAMPLED_ROWS_AT_ONCE = 20_000_000
_MOST_COLUMNS = 3  # a table of more metrics has a row for each


def compare_conditions(
    task: DownstreamTask, conditions: Mapping[str, Outputs], image_of: np.ndarray
) -> dict[str, dict[str, Any]]:
    """Return each condition's metrics with intervals. image_of: (examples,).

    A `gain` is the first condition's over another, in the task's `best_metric`.
    """
    figures = {name: task.metrics(outputs) for name, outputs in conditions.items()}
    drawn: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in conditions}
    gains: dict[str, list[float]] = defaultdict(list)
    own, *others = conditions
    others = others if task.best_metric in figures[own] else []

    def gain(found: Mapping[str, Mapping[str, float]], name: str) -> float:
        return validation_score(task, found[own]) - validation_score(task, found[name])

    for found in _resampled_figures(task, conditions, image_of):
        for name, metrics in found.items():
            for metric, value in metrics.items():
                drawn[name][metric].append(value)
        for name in others:
            if task.best_metric in found[own] and task.best_metric in found[name]:
                gains[name].append(gain(found, name))
    compared: dict[str, dict[str, Any]] = {
        name: {**metrics, "intervals": {m: interval(drawn[name][m]) for m in metrics}}
        for name, metrics in figures.items()
    }
    for name in others:
        compared[name]["gain"] = {"value": gain(figures, name), "interval": interval(gains[name])}
    return compared


def _resampled_figures(
    task: DownstreamTask, conditions: Mapping[str, Outputs], image_of: np.ndarray
) -> Iterator[dict[str, dict[str, float]]]:
    """For each resample, the metrics by condition."""
    at_once = max(1, _RESAMPLED_ROWS_AT_ONCE // len(image_of))
    for resamples in partition_all(at_once, _resamples(image_of)):
        figures = [task.resampled_metrics(outputs, resamples) for outputs in conditions.values()]
        yield from (dict(zip(conditions, of_resample)) for of_resample in zip(*figures))


def _resamples(image_of: np.ndarray) -> Iterator[np.ndarray]:
    """Draw images with replacement, and yield the rows that belong to each such resample."""
    order, counts = np.argsort(image_of, kind="stable"), np.unique(image_of, return_counts=True)[1]
    firsts = starts(counts)
    for images in drawn_images(len(counts), RESAMPLES, np.random.default_rng(0)):
        yield order[concat_ranges(firsts[images], counts[images])]


def resampled_units(dataset: Any) -> np.ndarray:
    """Number each example's set of images (examples,). An example without any is its own set."""
    if hasattr(dataset, "set_of"):  # the sentences of a set in NLVR2 share its pairs of images
        return dataset.set_of
    units = np.arange(len(dataset))
    if not isinstance(dataset, TxtTokDataset):
        return units
    sets, set_of = dataset.txt_db.image_sets
    has_images = np.array(list(map(bool, sets)))
    return np.where(has_images[set_of], set_of, len(sets) + units)


def conditions_table(compared: Mapping[str, Mapping[str, Any]], best_metric: str) -> ResultTable:
    def shown(value: float, interval: list[float] | None, spec: str) -> str:
        low, high = interval or (None, None)
        return with_range(value, low, high, spec)

    own, figures = next(iter(compared.items()))
    metrics = list(figures["intervals"])
    spec = ".3f" if all(0.01 < abs(figures[m]) < 1000 or not figures[m] for m in metrics) else ".4g"
    rows = [
        [
            name,
            *(shown(found[m], found["intervals"][m], spec) if m in found else "" for m in metrics),
            shown(**found["gain"], spec=f"+{spec}") if "gain" in found else "",
        ]
        for name, found in compared.items()
    ]
    gain = "the image's gain" if own == "image" else "the model's gain"
    header = ["", *metrics, f"{gain} in {best_metric}"]
    if len(metrics) > _MOST_COLUMNS:
        header, *rows = map(list, zip(header, *rows))
    records = []
    for name, found in compared.items():
        figures = {metric: (found[metric], bounds) for metric, bounds in found["intervals"].items()}
        figures |= {f"gain in {best_metric}": found["gain"].values()} if "gain" in found else {}
        for metric, (value, bounds) in figures.items():
            record = {"condition": name, "metric": metric, "value": value}
            records.append(record | dict(zip(("low", "high"), bounds or (None, None))))
    return ResultTable(header, rows, records)
