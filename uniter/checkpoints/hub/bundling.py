"""One file of source code that needs none of our packages.

An export's processor must treat text and photographs exactly as we do. So it is written with our
own functions, and a copy of each one that it uses travels with it.
"""

import ast
import importlib
import inspect
from functools import cache

_OUR_PACKAGES = ("uniter", "uniter_data", "uniter_model")


def standalone_source(cls: type, docstring: str) -> str:
    """The class, after all of our top-level definitions that it needs, and their imports."""
    bundle = _Bundle()
    bundle.add(cls.__module__, cls.__name__)
    imports = "\n".join(sorted(bundle.imports, key=lambda line: (line.startswith("from"), line)))
    return "\n\n\n".join([f'"""{docstring}"""\n\n{imports}', *bundle.definitions]) + "\n"


class _Bundle:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: list[str] = []  # each after those that it uses
        self._owners: dict[str, ast.stmt] = {}  # by the names that they define

    def add(self, module: str, name: str) -> None:
        lines, statements = _top_level(module)
        statement = statements.get(name)
        if isinstance(statement, ast.ImportFrom):
            if str(statement.module).partition(".")[0] in _OUR_PACKAGES:
                self.add(str(statement.module), name)
            else:
                self.imports.add(f"from {statement.module} import {name}")
        elif isinstance(statement, ast.Import):
            self.imports.add(ast.unparse(statement))
        elif statement is not None and self._owners.get(name) is not statement:
            for own in _names_defined_by(statement):
                assert self._owners.setdefault(own, statement) is statement, f"two define {own}"
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    self.add(module, node.id)
            first = min(n.lineno for n in [statement, *getattr(statement, "decorator_list", ())])
            self.definitions.append("\n".join(lines[first - 1 : statement.end_lineno]))


@cache
def _top_level(module: str) -> tuple[list[str], dict[str, ast.stmt]]:
    """A module's lines, and the statement that defines each of its names."""
    source = inspect.getsource(importlib.import_module(module))
    statements = {name: s for s in ast.parse(source).body for name in _names_defined_by(s)}
    return source.split("\n"), statements


def _names_defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name for alias in statement.names]
    if isinstance(statement, ast.Assign):
        nodes = (node for target in statement.targets for node in ast.walk(target))
        return [node.id for node in nodes if isinstance(node, ast.Name)]
    return []
