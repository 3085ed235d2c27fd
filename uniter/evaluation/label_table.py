"""Precision, recall and support for each label."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from uniter.reports.tables import ResultTable
from uniter.tasks.downstream.report_hooks import LabelCounts

Figures = dict[str, dict[str, Any]]  # by label


def label_figures(counts: LabelCounts, thresholds: Mapping[str, float]) -> Figures:
    """As in scikit-learn, a share of no rows is 0."""
    return {
        label: {
            "precision": right / max(predicted, 1),
            "recall": right / max(true, 1),
            "f1": 2 * right / max(predicted + true, 1),
            "support": true,
            "predicted": predicted,
            **({"threshold": thresholds[label]} if label in thresholds else {}),
        }
        for label, right, predicted, true in zip(counts.labels, *(c.tolist() for c in counts[1:]))
    }


def label_table(figures: Figures) -> ResultTable:
    """The commonest labels come first."""
    records = [{"label": label, **own} for label, own in figures.items()]
    records.sort(key=lambda record: -record["support"])
    rows = [
        [
            v if isinstance(v, str) else f"{v:,}" if isinstance(v, int) else f"{v:.3f}"
            for v in values
        ]
        for values in map(dict.values, records)
    ]
    return ResultTable(list(records[0]), rows, records)


def first_rows(table: ResultTable, count: int) -> ResultTable:
    """A table to show, whose last row says how many labels it leaves out."""
    if (hidden := len(table.rows) - count) <= 1:
        return table
    more = [f"({hidden:,} more)", *[""] * (len(table.header) - 1)]
    return replace(table, rows=[*table.rows[:count], more])
