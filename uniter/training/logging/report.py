"""A run's report: curves from its metrics.jsonl, and its spikes."""

import heapq
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toolz import groupby

from uniter.checkpoints.run_log import logged_lines
from uniter.outputs import REPORT
from uniter.reports.curves import Curves
from uniter.reports.pages import write_page
from uniter.reports.plots import Line, Plot
from uniter.training.logging.layer_norms import GRADIENT, WEIGHTS
from uniter.training.logging.spikes import SPIKES

_SPLITS = {"train": "training", "val": "validation"}
_CHARTED = ("loss", "accuracy", "macro_f1", "rmse")
_NORMS = {"grad_norm": "mean", "grad_norm_max": "largest"}
_OF_THE_RUN = {
    "learning_rate": "Learning rate",
    "tokens_per_s": "Throughput, in tokens/s",
    "peak_memory_mb": "Peak memory, in MB",
}
_SHOWN_SPIKES, _LAYER_POINTS = 20, 150


def write_training_report(run: Path, notes: Sequence[str] = ()) -> None:
    curves, pairs, last = Curves(), dict[str, None](), None
    for line in logged_lines(run):
        pairs[pair := f"{line['dataset']}/{line['task']}"] = None
        for name, value in line.items():
            if name in _OF_THE_RUN or name.startswith(WEIGHTS):
                curves.add(name, line["step"], value)
            elif name in _CHARTED or name in _NORMS or name.startswith(GRADIENT):
                curves.add(f"{line['split']}/{pair}/{name}", line["step"], value)
        last = line if line["split"] == "train" else last
    if last is None:
        return
    spikes = list(logged_lines(run, SPIKES))
    shown = sorted(heapq.nlargest(_SHOWN_SPIKES, spikes, key=_height), key=lambda s: s["step"])
    marks = groupby(lambda spike: f"{spike['dataset']}/{spike['task']}", shown)

    def lines(labels: Mapping[str, str], *most: int) -> list[Line]:
        """`labels` are by the curves' names."""
        return [
            Line(labels[name], *curves[name]).thinned(*most) for name in labels if name in curves
        ]

    def by_layer(prefix: str) -> Plot:
        layers = {name: name.removeprefix(prefix) for name in curves if name.startswith(prefix)}
        return Plot("", "update", "", lines(layers, _LAYER_POINTS), y_scale="log")

    charts = {}
    for pair in pairs:
        steps = [spike["step"] for spike in marks.get(pair, ())]
        for name in _CHARTED:
            drawn = lines({f"{split}/{pair}/{name}": label for split, label in _SPLITS.items()})
            look: Any = {"marks": steps} if name == "loss" else {"y_scale": "from zero"}
            charts[f"{pair}: {name}"] = Plot("", "update", "", drawn, **look)
        drawn = lines({f"train/{pair}/{name}": label for name, label in _NORMS.items()})
        charts[f"{pair}: the gradient's norm"] = Plot("", "update", "", drawn, (), steps, "log")
        charts[f"{pair}: the gradient's norm by layer"] = by_layer(f"train/{pair}/{GRADIENT}")
    charts["The weights' norm by layer"] = by_layer(WEIGHTS)
    for name, heading in _OF_THE_RUN.items():
        charts[heading] = Plot("", "update", "", lines({name: ""}), y_scale="from zero")
    write_page(
        run / REPORT,
        "training.html",
        title="Training",
        run=str(run),
        last=last,
        notes=notes,
        charts={heading: plot for heading, plot in charts.items() if plot.lines},
        spikes=shown,
        spike_count=len(spikes),
    )


def _height(spike: Mapping[str, Any]) -> tuple[bool, float]:
    """Spikes in the loss come first, and then the higher ones."""
    name = next(iter(spike["usual"]))
    return name == "loss", spike[name] - spike["usual"][name]
