"""The tables and plots of `ablate`, from its metrics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from uniter.evaluation.ablation.scores import REGION_HEADS, WORD_CONDITIONS
from uniter.outputs import BREAKDOWN, OVERLAPS, RESULTS
from uniter.reports.plots import Line, Plot
from uniter.reports.tables import ResultTable, with_range

Metrics = Mapping[str, Any]
_CONTROLLED = "object over elsewhere"
_COST = "cost (bits a token)"
_PLOTTED_GROUPS = 30


def tables_of(metrics: Metrics) -> dict[str, ResultTable]:
    """By the name of their files."""
    records = list(_records(metrics, metrics["overlap"]))
    header = ["predicted", "hidden", "regions hidden", "loss (words: nats)", "cost (words: bits)"]
    tables = {RESULTS: ResultTable(header, list(map(_shown, records)), records)}
    if curve := metrics.get("overlaps"):
        tables[OVERLAPS] = _costs_table(
            ["overlap", "regions hidden"],
            [
                ([f"{m['overlap']:g}", f"{m['words']['object']['hidden_regions']:.1f}"], m)
                for m in curve
            ],
            [record for m in curve for record in _records(m, m["overlap"])],
        )
    if groups := [
        (by, *item) for by, own in metrics.get("groups", {}).items() for item in own.items()
    ]:
        tables[BREAKDOWN] = _costs_table(
            ["by", "group", "phrases", "none (nats)"],
            [
                ([by, g, f"{m['phrases']:,}", f"{m['words']['none']['nll']:.3f}"], m)
                for by, g, m in groups
            ],
            [
                r
                for by, g, m in groups
                for r in _records(m, metrics["overlap"], group_by=by, group=g)
            ],
        )
    return tables


def _records(metrics: Metrics, overlap: float, **labels: str) -> Iterator[dict[str, Any]]:
    def record(direction: str, name: str, loss: str, own: Metrics, cost: Any) -> dict[str, Any]:
        return {
            **{"direction": direction, "condition": name, "overlap": overlap, **labels},
            "phrases": own.get("phrases", metrics["phrases"]),
            **{column: own.get(column) for column in ("tokens", "hidden_regions")},
            "measure": loss,
            **{f"loss{end}": own.get(loss + end) for end in ("", "_low", "_high")},
            **dict(zip(("cost", "cost_low", "cost_high"), _bounded(cost))),
        }

    for name, figures in metrics["words"].items():
        yield record("words", name, "nll", figures, figures.get("cost"))
    if controlled := metrics.get("object_over_elsewhere"):
        yield record("words", _CONTROLLED, "nll", controlled, controlled)
    for loss in REGION_HEADS:
        for name, figures in metrics.get("regions", {}).items():
            if loss in figures:
                yield record("regions", name, loss, figures, figures.get(f"{loss}_cost"))


def _bounded(cost: Metrics | None) -> tuple[Any, Any, Any]:
    cost = cost or {}
    return cost.get("bits_per_token", cost.get("value")), cost.get("low"), cost.get("high")


def _shown(record: Metrics) -> list[str]:
    is_words, hidden = record["direction"] == "words", record["hidden_regions"]
    loss, cost = ([record[n + end] for end in ("", "_low", "_high")] for n in ("loss", "cost"))
    digits = ".3f" if is_words else ".4f"
    return [
        "words" if is_words else f"regions, by {record['measure']}",
        record["condition"],
        "" if hidden is None else f"{hidden:.1f}",
        "" if loss[0] is None else with_range(loss[0], loss[1], loss[2], digits),
        "" if cost[0] is None else with_range(cost[0], cost[1], cost[2], f"+{digits}"),
    ]


def _costs(metrics: Metrics) -> dict[str, tuple[Any, Any, Any]]:
    costs = {name: metrics["words"][name]["cost"] for name in WORD_CONDITIONS[1:]}
    costs[_CONTROLLED] = metrics.get("object_over_elsewhere")
    return {name: _bounded(cost) for name, cost in costs.items()}


def _costs_table(
    header: list[str], rows: Sequence[tuple[list[str], Metrics]], records: Sequence[Metrics]
) -> ResultTable:
    """Each row has its labels, and then the costs of its metrics."""
    shown = [
        [*labels, *("" if c[0] is None else with_range(*c, "+.2f") for c in _costs(own).values())]
        for labels, own in rows
    ]
    return ResultTable(
        [*header, *(f"{name} (bits)" for name in _costs(rows[0][1]))], shown, records
    )


def _cost_lines(points: Sequence[tuple[float, Metrics]]) -> list[Line]:
    costs = [(x, _costs(metrics)) for x, metrics in points]
    return [Line.through(name, ((x, *c[name]) for x, c in costs)) for name in WORD_CONDITIONS[1:]]


def plots_of(metrics: Metrics) -> list[Plot]:
    costs = _costs(metrics)
    line = Line.through("", ((n, *costs[name]) for n, name in enumerate(WORD_CONDITIONS[1:])))
    plots = [Plot("Predicting the phrase", "hidden", _COST, [line], WORD_CONDITIONS[1:])]
    for loss in (
        loss for loss in REGION_HEADS if loss in metrics.get("regions", {}).get("none", {})
    ):
        _, *names = metrics["regions"]
        points = (
            (n, *_bounded(metrics["regions"][c][f"{loss}_cost"])) for n, c in enumerate(names)
        )
        line = Line.through("", points)
        plots.append(Plot("Predicting the region", "hidden text", f"cost in {loss}", [line], names))
    if curve := metrics.get("overlaps"):
        lines = _cost_lines([(each["overlap"], each) for each in curve])
        plots.append(Plot("By overlap", "overlap", _COST, lines))
    for name, groups in metrics.get("groups", {}).items():
        names, shown = zip(*list(groups.items())[:_PLOTTED_GROUPS])
        plots.append(Plot(f"By {name}", "", _COST, _cost_lines(list(enumerate(shown))), names))
    return plots
