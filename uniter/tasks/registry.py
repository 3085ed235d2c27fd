"""Tasks by the names that configs use."""

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from uniter.config.schema import TrainingConfig
from uniter.tasks.base import Task
from uniter_data.errors import InputError, suggest
from uniter_data.randomness import derive_seed

TaskClass = TypeVar("TaskClass", bound=type[Task])
_TASKS: dict[str, type[Task]] = {}
_PLUGINS: list[str] = []


def register_task(name: str) -> Callable[[TaskClass], TaskClass]:
    def register(task_class: TaskClass) -> TaskClass:
        if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
            raise InputError(f"The task name {name!r} must be lower-case letters, digits, _ or -.")
        if name in _TASKS:
            raise InputError(f"A task called {name!r} exists already. Choose another name.")
        _TASKS[name] = task_class
        return task_class

    return register


def make_task(name: str, config: TrainingConfig) -> Task:
    if name not in _TASKS:
        raise InputError(f"Unknown task {name!r} in `tasks`. {suggest(name, _TASKS)}")
    return _TASKS[name](name, config)


def load_plugin(file: str) -> None:
    """Import a user's Python file, once, so that its tasks register themselves."""
    path = Path(file).expanduser().resolve()
    name = f"uniter_plugin_{derive_seed(str(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The plugin {file} is not a .py file. Check the path in `plugins`.")
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        _PLUGINS.append(str(path))


class LoadedPlugins:
    """Unpickling this, as a spawned worker does, loads the plugins that this process has."""

    def __reduce__(self) -> tuple[Callable[[list[str]], None], tuple[list[str]]]:
        return _load_plugins, (_PLUGINS,)


def _load_plugins(files: list[str]) -> None:
    for file in files:
        if Path(file).is_file():  # one that an earlier run in this process used may be gone
            load_plugin(file)
