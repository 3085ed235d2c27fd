"""Users' Python files that register tasks. Only a user names one, and never a checkpoint."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.randomness import derive_seed

_PLUGINS: list[str] = []


def load_plugin(file: str | Path) -> None:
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
