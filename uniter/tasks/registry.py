"""Tasks and model changes, by the names that configs use."""

import re
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

from uniter.config.schema import TrainingConfig
from uniter.tasks.base import Task
from uniter_data.errors import InputError, suggest
from uniter_model.pretraining import UniterForPretraining

TaskClass = TypeVar("TaskClass", bound=type[Task])
ModelChange = TypeVar("ModelChange", bound=Callable[[UniterForPretraining], Any])
MODEL_CHANGES: dict[str, Callable[[UniterForPretraining], Any]] = {}
_TASKS: dict[str, type[Task]] = {}


def register_task(name: str) -> Callable[[TaskClass], TaskClass]:
    def register(cls: TaskClass) -> TaskClass:
        _check_name(name, "task", _TASKS)
        _TASKS[name] = cls
        return cls

    return register


def register_model_change(name: str) -> Callable[[ModelChange], ModelChange]:
    """Register a function that changes a built network in place, for the key `model_changes`."""

    def register(change: ModelChange) -> ModelChange:
        _check_name(name, "model change", MODEL_CHANGES)
        MODEL_CHANGES[name] = change
        return change

    return register


def _check_name(name: str, kind: str, taken: Container[str]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise InputError(f"The {kind} name {name!r} must be lower-case letters, digits, _ or -.")
    if name in taken:
        raise InputError(f"A {kind} called {name!r} exists already. Choose another name.")


def is_registered(name: str) -> bool:
    return name in _TASKS


def registered() -> dict[str, type[Task]]:
    return dict(sorted(_TASKS.items()))


def task_class(name: str) -> type[Task]:
    if name not in _TASKS:
        raise InputError(f"Unknown task {name!r} in `tasks`. {suggest(name, _TASKS)}")
    return _TASKS[name]


def make_task(name: str, config: TrainingConfig) -> Task:
    return task_class(name)(name, config)


def task_with_settings(name: str, head_settings: Mapping[str, Any]) -> Task:
    """A task outside any run, as a checkpoint describes it."""
    task = make_task(name, TrainingConfig(output_dir="", train_datasets=[]))
    task.head_settings = head_settings
    return task
