"""A downstream head is `task_heads.NAME` in a model, and at the top level of a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from uniter.tasks.registry import registered
from uniter_model.adapters import with_plain_names
from uniter_model.pretraining import TASK_HEADS
from uniter_model.weights import State


def heads_in(weights: State) -> list[str]:
    """The tasks whose own heads are among `weights`."""
    return sorted({name.split(".")[1] for name in weights if name.startswith(f"{TASK_HEADS}.")})


def without_head(weights: State, task: str) -> State:
    return {name: w for name, w in weights.items() if not name.startswith(f"{TASK_HEADS}.{task}.")}


def as_stored(weights: Mapping[str, Tensor]) -> State:
    """Rename weights as a file holds them. A second head of the same names keeps its prefix."""
    stored = with_plain_names(weights)
    for name, task in registered().items():
        if (parts := task.traits.head_format.parts) and not _head(stored, parts):
            stored = {key.removeprefix(f"{TASK_HEADS}.{name}."): w for key, w in stored.items()}
    return stored


def as_built(
    weights: State, tasks: Mapping[str, dict[str, Any]], file: Path
) -> tuple[State, dict[str, dict[str, Any]]]:
    """Rename a file's weights as a model holds them, and tell a bare file's tasks by its head."""
    found = dict(tasks)
    for name, task in registered().items():
        head = _head(weights, task.traits.head_format.parts)
        if not head or name in heads_in(weights):
            continue
        settings = tasks.get(name) if tasks else task.traits.head_format.settings_in(weights, file)
        if settings is not None:
            found[name], prefix = dict(settings), f"{TASK_HEADS}.{name}."
            weights = {(prefix + key if key in head else key): w for key, w in weights.items()}
    return weights, found


def _head(weights: State, parts: tuple[str, ...]) -> State:
    return {name: w for name, w in weights.items() if name.partition(".")[0] in parts}
