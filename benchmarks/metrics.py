"""`predict`'s metrics with their intervals, under its four conditions, over very many labels."""

from functools import partial
from statistics import median
from typing import Any, cast

import numpy as np

from benchmarks.measure import Setting, seconds_of
from uniter.evaluation.task_metrics import compare_conditions
from uniter.runtime.device import keep_freed_memory
from uniter.tasks.downstream.classify import ClassifyTask
from uniter.tasks.downstream.report_hooks import Outputs
from uniter_data.datasets.downstream.labelled import ONE_LABEL, SEVERAL_LABELS

LABELS, ROWS = 10_000, 20_000
# The labels that a model gives to a row. One that has learnt nothing gives half of them.
_CASES = {"one label": None, "5 labels in a row": 5, "half of the labels in a row": LABELS // 2}


def run(setting: Setting) -> list[str]:
    keep_freed_memory()  # as `predict` does
    generator, lines = np.random.default_rng(0), []

    def marks(count: int | None) -> np.ndarray:
        if count is None:
            return generator.integers(LABELS, size=ROWS)
        return generator.random((ROWS, LABELS), np.float32) < count / LABELS

    for name, count in _CASES.items():
        task = ClassifyTask("classify", cast(Any, None))
        kind = ONE_LABEL if count is None else SEVERAL_LABELS
        task.head_settings = {
            "kind": kind,
            "labels": range(LABELS),
            "counts": [2] * LABELS,
            "rows": ROWS,
        }
        known = {"truth": marks(count and 5), "has_unknown": np.zeros(ROWS, bool)}
        conditions: dict[str, Outputs] = {
            condition: task.for_metrics(known | {"predicted": marks(count)})
            for condition in ("image", "blind", "shuffled")
        }
        conditions["majority"] = cast(Outputs, task.baseline(conditions["image"]))
        work = partial(compare_conditions, task, conditions, np.arange(ROWS))
        times = [seconds_of(work) for _ in range(setting.repeats)]
        lines.append(f"{name}: {median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")
    return lines
