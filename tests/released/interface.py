"""Describes the installed packages' public names, signatures, flags and config keys.

`python tests/released/interface.py > FILE` takes the snapshot of a release.
"""

import ast
import importlib
import inspect
import json
import pkgutil
from dataclasses import fields, is_dataclass

from uniter.cli.arguments import Parser
from uniter.cli.main import COMMANDS
from uniter.config.schema import DatasetConfig, TrainingConfig

PACKAGES = ("uniter", "uniter_data", "uniter_model")
_MARKS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def plain(value):
    """A default as text, or `...` where its text would differ between processes."""
    is_plain = value is None or isinstance(value, bool | int | float | str | tuple)
    return repr(value) if is_plain else "..."


def parameters_of(value):
    """Such as ["a", "b=1", ":c=2"], where a colon marks keyword-only; None for a constant."""
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # an exception class without a constructor of its own
        return None
    return [
        _MARKS.get(p.kind, ":" * (p.kind is p.KEYWORD_ONLY))
        + p.name
        + ("" if p.default is p.empty else f"={plain(p.default)}")
        for p in parameters
    ]


def _defined_in(module):
    names = list(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign):
            targets = ast.walk(node.targets[0])
            names += [t.id for t in targets if isinstance(t, ast.Name) and t.id.isupper()]
    return [name for name in names if not name.startswith("_") and len(name) > 1]


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.split(".")[0] in PACKAGES]
    made = {field.name for field in fields(cls)} if is_dataclass(cls) else set()
    return sorted({n for base in ours for n in vars(base) if not n.startswith("_")} - made)


def public_names():
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        inside = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for path in [package.__name__, *(m.name for m in inside if "__main__" not in m.name)]:
            module = importlib.import_module(path)
            for name in _defined_in(module):
                value = getattr(module, name)
                found[f"{path}:{name}"] = parameters_of(value)
                if inspect.isclass(value) and value.__module__ == path:
                    for member in _members(value):
                        found[f"{path}:{name}.{member}"] = parameters_of(getattr(value, member))
    return found


def flags():
    found = {}
    for command in COMMANDS:
        parser = Parser()
        importlib.import_module(f"uniter.cli.{command.replace('-', '_')}").add_arguments(parser)
        for action in parser._actions:
            for spelling in action.option_strings or [action.dest]:
                found[f"{command} {spelling}"] = {
                    "required": action.required,
                    "values": action.nargs,
                    "default": str(action.default),
                    "choices": list(action.choices or ()),
                }
    return found


def config_keys():
    return {
        f"{schema.__name__}.{field.name}": plain(field.default)
        for schema in (TrainingConfig, DatasetConfig)
        for field in fields(schema)
    }


if __name__ == "__main__":
    parts = {"names": public_names(), "flags": flags(), "keys": config_keys()}
    blocks = [
        f'"{part}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for part, entries in parts.items()
    ]
    print("{\n" + ",\n".join(blocks) + "\n}")
