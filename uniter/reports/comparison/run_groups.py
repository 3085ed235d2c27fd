"""Runs side by side: which differ only in seed, in which keys the rest differ, and their curves."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from toolz import groupby, unique

from uniter.checkpoints.run_log import named_numbers
from uniter.config.differences import BATCHES
from uniter.config.finetuning import FinetuningConfig
from uniter.config.schema import TrainingConfig
from uniter.paths import short_names
from uniter.reports.comparison.like_figures import column_names
from uniter.reports.curves import Curves
from uniter.runs import Line, RunSummary
from uniter_data import InputError

# These say where and how a run reports, and are no part of what it tries.
_UNCOMPARED = (
    *("output_dir", "seed", "report_to", "log_steps", "save_steps", "keep_checkpoints"),
    *("keep_every", "profile_step", "n_workers", "pin_mem"),
)
# Logged beside a task's own figures.
_BOOKKEEPING = (
    *("examples", "task_examples", "targets", "learning_rate", "grad_norm", "tokens_per_s", "mfu"),
    *("seconds_per_update", "data_wait", "loss_scale", "skipped", "plain_batches", "filler_share"),
    *("epoch", "peak_memory_mb", "grad_norm_max", "weight_norm"),
)
_SPEEDS = ("seconds_per_update", "tokens_per_s")


def _is_bookkeeping(name: str) -> bool:
    return name.rpartition("/")[2].partition(".")[0] in _BOOKKEEPING


def _keep(curves: Curves, line: Line) -> None:
    """Keep only what is drawn, as twenty runs may have millions of lines."""
    step, is_training = line["step"], line["split"] == "train"
    for name in filter(line.__contains__, _SPEEDS):
        curves.add(name, step, line[name])
    if not is_training:
        for name, value in named_numbers(line).items():
            curves.add(name, step, value)
    elif "loss" in line:
        curves.add(f"train/{line['dataset']}/{line['task']}/loss", step, line["loss"])


@dataclass
class NamedRun:
    name: str
    run: RunSummary
    logged: Curves  # as `_keep` names them
    columns: Mapping[str, str]  # as `column_names` gives them

    def _column(self, figure: str) -> str:
        prefix, _, name = figure.rpartition("/")
        return f"{self.columns.get(prefix, prefix)}/{name}"

    @cached_property
    def settings(self) -> dict[str, str]:
        """A run that is older than a key has its default."""
        schema = FinetuningConfig if "task" in self.run.config else TrainingConfig
        values = {f.name: f.default for f in fields(schema) if f.default is not MISSING}
        values |= {"freeze": [], **self.run.config, BATCHES: self.run.fixed_settings.get(BATCHES)}
        # A resumed run's config has the value that `auto` came to.
        values["muon_precision"] = self.run.fixed_settings.get("muon_precision", "fp32")
        if (words := self.run.fixed_settings.get("mask_words")) != values["mask_words"]:
            values["mask_words"] = f"{values['mask_words']}, {words}"  # the file may have changed
        for split in ("train_datasets", "val_datasets"):
            for number, dataset in enumerate(values.pop(split, ())):
                values |= {f"{split}[{number}].{key}": v for key, v in dataset.items() if v}
        return {key: _shown(value) for key, value in values.items() if key not in _UNCOMPARED}

    @cached_property
    def chosen_settings(self) -> dict[str, str]:
        """Without those that follow from others, as a run's updates do from its epochs."""
        derived = self.run.derived_keys
        return {key: v for key, v in self.settings.items() if key.partition("[")[0] not in derived}

    @property
    def group_key(self) -> frozenset[tuple[str, str]]:
        # Each seed draws its own share of the data, from which the run's length may follow.
        has_share = self.run.config.get("train_fraction", 1) < 1
        settings = self.chosen_settings if has_share else self.settings
        return frozenset([*settings.items(), *self.columns.items()])

    @cached_property
    def progress(self) -> dict[str, np.ndarray]:
        """Updates, tokens and seconds of training, at the start and at each logged step."""
        logged, each = self.logged.get("seconds_per_update", (np.zeros(0, int), np.zeros(0)))
        steps = np.append(0, logged)
        seconds = np.diff(steps) * each
        tokens = seconds * np.interp(logged, *self.logged.get("tokens_per_s", ([0], [0])))
        if steps[-1] < self.run.step and len(logged):  # validated since its last log line
            share = (self.run.step - steps[-1]) / (steps[-1] - steps[-2])
            steps = np.append(steps, self.run.step)
            tokens, seconds = (np.append(spent, share * spent[-1]) for spent in (tokens, seconds))
        totals = (np.append(0, spent.cumsum()) for spent in (tokens, seconds))
        return dict(zip(("updates", "tokens", "seconds"), (steps, *totals)))

    @cached_property
    def curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Steps and values, by column."""
        return {self._column(name): curve for name, curve in self.logged.items() if "/" in name}

    def at(self, axis: str, steps: ArrayLike) -> np.ndarray:
        return np.interp(np.asarray(steps), self.progress["updates"], self.progress[axis])

    @cached_property
    def results(self) -> dict[str, float]:
        totals = {axis: float(values[-1]) for axis, values in self.progress.items()}
        finals = self.run.metrics.items()
        return totals | {self._column(n): v for n, v in finals if not _is_bookkeeping(n)}


@dataclass
class Group:
    members: list[NamedRun]

    @property
    def name(self) -> str:
        return ", ".join(member.name for member in self.members)

    @property
    def is_uneven(self) -> bool:
        done = {m.run.step / m.run.config["num_train_steps"] for m in self.members}
        return len(done) > 1


def grouped_runs(paths: Sequence[Path]) -> list[Group]:
    """A run's name is its path below the folder that all share."""
    logs = {path: Curves() for path in unique(paths, key=Path.resolve)}
    runs = [RunSummary(path, partial(_keep, curves)) for path, curves in logs.items()]
    for run in runs:
        if not run.step:
            raise InputError(f"{run.path} has logged nothing yet. Wait for it, or leave it out.")
    named = map(
        NamedRun, short_names([run.path for run in runs]), runs, logs.values(), column_names(runs)
    )
    groups = groupby(lambda run: run.group_key, named)
    return list(map(Group, groups.values()))


def differing_keys(groups: Sequence[Group]) -> list[str]:
    settings = [group.members[0].settings for group in groups]
    keys = unique(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def figure_names(groups: Sequence[Group]) -> list[str]:
    """The totals, then the test's figures, validation's and training's."""
    names = unique(name for group in groups for run in group.members for name in run.results)
    order = {"test": 1, "val": 2, "train": 3}
    return sorted(names, key=lambda name: order.get(re.split("[/ ]", name)[0], 0))


def _shown(value: Any) -> str:
    if isinstance(value, list) and value:
        return ", ".join(map(_shown, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
