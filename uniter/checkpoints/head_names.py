"""A downstream head is `task_heads.NAME` in a model, and at the top level of a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from uniter.checkpoints.builder import TASK_HEADS, heads_in
from uniter.tasks.registry import registered
from uniter_model.weights import State


def as_stored(weights: Mapping[str, Tensor]) -> State:
    """Of two heads with the same names, the second stays under its task's."""
    stored = dict(weights)
    for name, task in registered().items():
        if task.head_parts and not _head(stored, task.head_parts):
            stored = {key.removeprefix(f"{TASK_HEADS}.{name}."): w for key, w in stored.items()}
    return stored


def as_built(
    weights: State, tasks: Mapping[str, dict[str, Any]], file: Path
) -> tuple[State, dict[str, dict[str, Any]]]:
    """With the `tasks` that the checkpoint describes, or those that a bare file's head tells."""
    found = dict(tasks)
    for name, task in registered().items():
        head = _head(weights, task.head_parts)
        if not head or name in heads_in(weights):
            continue
        settings = tasks.get(name) if tasks else task.settings_of_head(head, weights, file)
        if settings is not None:
            found[name], prefix = dict(settings), f"{TASK_HEADS}.{name}."
            weights = {prefix * (key in head) + key: w for key, w in weights.items()}
    return weights, found


def _head(weights: State, parts: tuple[str, ...]) -> State:
    return {name: w for name, w in weights.items() if name.partition(".")[0] in parts}
