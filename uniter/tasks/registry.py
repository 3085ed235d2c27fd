"""Tasks by the names that configs use."""

import re
from collections.abc import Callable
from typing import TypeVar

from uniter.config.schema import TrainingConfig
from uniter.plugins import load_plugin
from uniter.tasks.base import Task
from uniter_data.errors import InputError, suggest

__all__ = ["is_registered", "load_plugin", "make_task", "register_task", "registered", "task_class"]

TaskClass = TypeVar("TaskClass", bound=type[Task])
_REPLACEABLE = "uniter.tasks.downstream."
_TASKS: dict[str, type[Task]] = {}


def register_task(name: str) -> Callable[[TaskClass], TaskClass]:
    def register(cls: TaskClass) -> TaskClass:
        if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
            raise InputError(f"The task name {name!r} must be lower-case letters, digits, _ or -.")
        # Plugins that are older than our downstream tasks may have their names.
        if name in _TASKS and not _TASKS[name].__module__.startswith(_REPLACEABLE):
            raise InputError(f"A task called {name!r} exists already. Choose another name.")
        _TASKS[name] = cls
        return cls

    return register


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
