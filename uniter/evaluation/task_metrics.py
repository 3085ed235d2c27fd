"""A task's metrics under each condition, with intervals from a bootstrap over images."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from uniter.tasks.downstream.base import DownstreamTask, Outputs
from uniter_data.batching.gather import concat_ranges, starts

RESAMPLES = 1000
_MOST_COLUMNS = 3  # a table of more metrics has a row for each


def compare_conditions(
    task: DownstreamTask, conditions: Mapping[str, Outputs], image_of: np.ndarray
) -> dict[str, dict[str, Any]]:
    """image_of: (examples,). A `gain` is the first condition's over this one, in `best_metric`.

    Images are resampled, not examples, because those of one image are not independent.
    """
    figures = {name: task.metrics(outputs) for name, outputs in conditions.items()}
    drawn: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in conditions}
    gains: dict[str, list[float]] = defaultdict(list)
    own, *others = conditions
    others = others if task.best_metric in figures[own] else []

    def gain(found: Mapping[str, Mapping[str, float]], name: str) -> float:
        return task.validation_score(found[own]) - task.validation_score(found[name])

    for rows in _resamples(image_of):
        found = {
            name: task.metrics({key: values[rows] for key, values in outputs.items()})
            for name, outputs in conditions.items()
        }
        for name, metrics in found.items():
            for metric, value in metrics.items():
                drawn[name][metric].append(value)
        for name in others:
            if task.best_metric in found[own] and task.best_metric in found[name]:
                gains[name].append(gain(found, name))
    compared: dict[str, dict[str, Any]] = {
        name: {**metrics, "intervals": {m: _interval(drawn[name][m]) for m in metrics}}
        for name, metrics in figures.items()
    }
    for name in others:
        compared[name]["gain"] = {"value": gain(figures, name), "interval": _interval(gains[name])}
    return compared


def _resamples(image_of: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of images drawn with replacement. One image allows none."""
    order, counts = np.argsort(image_of, kind="stable"), np.unique(image_of, return_counts=True)[1]
    generator, firsts = np.random.default_rng(0), starts(counts)
    for _ in range(RESAMPLES if len(counts) > 1 else 0):
        images = generator.integers(len(counts), size=len(counts))
        yield order[concat_ranges(firsts[images], counts[images])]


def _interval(values: list[float]) -> list[float] | None:
    return np.percentile(values, [2.5, 97.5]).tolist() if values else None


def conditions_table(
    compared: Mapping[str, Mapping[str, Any]], best_metric: str
) -> tuple[list[str], list[list[str]]]:
    """The header and a row for each condition."""

    def shown(value: float, interval: list[float] | None, spec: str) -> str:
        bounds = f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else ""
        return f"{value:{spec}}{bounds}"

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
    return header, rows
