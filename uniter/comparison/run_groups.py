"""Runs side by side: which differ only in seed, in which keys the rest differ, and their curves."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from toolz import groupby, unique

from uniter.config.schema import TrainingConfig
from uniter.runs import Run
from uniter.training.metrics_log import named_numbers
from uniter.training.run_folder import BATCHES
from uniter_data import InputError

# These say where and how a run reports, and are no part of what it tries.
_UNCOMPARED = (
    *("output_dir", "seed", "report_to", "log_steps", "save_steps", "keep_checkpoints"),
    *("n_workers", "pin_mem"),
)
# Logged beside a task's own figures.
_BOOKKEEPING = (
    *("examples", "task_examples", "targets", "learning_rate", "grad_norm", "tokens_per_s", "mfu"),
    *("seconds_per_update", "data_wait", "loss_scale", "skipped", "plain_batches", "filler_share"),
)


@dataclass
class NamedRun:
    name: str
    run: Run

    @cached_property
    def settings(self) -> dict[str, str]:
        """A run that is older than a key has its default."""
        values = {f.name: f.default for f in fields(TrainingConfig) if f.default is not MISSING}
        values |= {"freeze": [], **self.run.config, BATCHES: self.run.fixed_settings.get(BATCHES)}
        for split in ("train_datasets", "val_datasets"):
            for number, dataset in enumerate(values.pop(split, ())):
                values |= {f"{split}[{number}].{key}": v for key, v in dataset.items() if v}
        return {key: _shown(value) for key, value in values.items() if key not in _UNCOMPARED}

    @cached_property
    def progress(self) -> dict[str, np.ndarray]:
        """Updates, tokens and seconds of training, at the start and at each logged step."""
        lines = {line["step"]: line for line in self.run.history if "seconds_per_update" in line}
        steps = np.array([0, *lines])
        seconds = np.diff(steps) * [line["seconds_per_update"] for line in lines.values()]
        tokens = seconds * [line.get("tokens_per_s", 0) for line in lines.values()]
        if steps[-1] < self.run.step and lines:  # validated since its last log line
            share = (self.run.step - steps[-1]) / (steps[-1] - steps[-2])
            steps = np.append(steps, self.run.step)
            tokens, seconds = (np.append(spent, share * spent[-1]) for spent in (tokens, seconds))
        totals = (np.append(0, spent.cumsum()) for spent in (tokens, seconds))
        return dict(zip(("updates", "tokens", "seconds"), (steps, *totals)))

    @cached_property
    def curves(self) -> dict[str, dict[int, float]]:
        curves: dict[str, dict[int, float]] = {}
        for line in self.run.history:
            for name, value in named_numbers(line).items():
                curves.setdefault(name, {})[line["step"]] = value
        return curves

    def at(self, axis: str, steps: Iterable[int]) -> np.ndarray:
        return np.interp(list(steps), self.progress["updates"], self.progress[axis])

    @cached_property
    def results(self) -> dict[str, float]:
        totals = {axis: float(values[-1]) for axis, values in self.progress.items()}
        finals = self.run.metrics.items()
        return totals | {n: v for n, v in finals if n.rpartition("/")[2] not in _BOOKKEEPING}


@dataclass
class Group:
    members: list[NamedRun]

    @property
    def name(self) -> str:
        return ", ".join(member.name for member in self.members)

    @property
    def is_uneven(self) -> bool:
        return len({member.run.step for member in self.members}) > 1

    def spread(self, figure: str) -> tuple[float, float, float] | None:
        """The mean, the lowest and the highest, where every member has the figure."""
        values = [m.results[figure] for m in self.members if figure in m.results]
        return (
            (fmean(values), min(values), max(values)) if len(values) == len(self.members) else None
        )


def grouped_runs(paths: Sequence[Path]) -> list[Group]:
    """A run's name is its path below the folder that all share."""
    runs = [Run(path) for path in unique(paths, key=Path.resolve)]
    for run in runs:
        if not run.history:
            raise InputError(f"{run.path} has logged nothing yet. Wait for it, or leave it out.")
    whole = [Path(os.path.abspath(run.path)) for run in runs]
    shared = os.path.commonpath([path.parent for path in whole])
    named = [NamedRun(str(path.relative_to(shared)), run) for path, run in zip(whole, runs)]
    return list(map(Group, groupby(lambda run: frozenset(run.settings.items()), named).values()))


def differing_keys(groups: Sequence[Group]) -> list[str]:
    settings = [group.members[0].settings for group in groups]
    keys = unique(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def figure_names(groups: Sequence[Group]) -> list[str]:
    """The totals, then the test's figures, validation's and training's."""
    names = unique(name for group in groups for run in group.members for name in run.results)
    order = {"test": 1, "val": 2, "train": 3}
    return sorted(names, key=lambda name: order.get(name.partition("/")[0], 0))


def _shown(value: Any) -> str:
    if isinstance(value, list) and value:
        return ", ".join(map(_shown, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
