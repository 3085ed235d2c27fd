"""Rows with named columns, from any container."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.files.arrow import open_arrow
from uniter_data.files.columns import Column, as_name, as_text, cell, names_in, plain
from uniter_data.files.grids import open_grid, with_sheet
from uniter_data.files.json_records import json_kind, open_json
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import Aside, Record, RecordSource

__all__ = ["Column", "NoHeaderError", "Table", "TableRow", "as_text", "json_kind", "open_records"]


class NoHeaderError(InputError):
    """No line names all of the required columns."""


@dataclass(slots=True)
class TableRow:
    where: str
    values: dict[str, Any]  # by role; None where a cell is absent
    fields: dict[str, Any]  # the whole row, by the file's own names

    def text(self, role: str) -> str:
        return (as_name if role == "image" else as_text)(self.values.get(role))


def open_records(file: TextFile, columns: Sequence[Column], delimiter: str | None) -> RecordSource:
    """`columns` tell the header from a title, and one shape of JSON from another."""
    if file.container in ("parquet", "arrow"):
        return open_arrow(file.path, file.container)
    file = with_sheet(file, columns)
    head = file.head()
    kind = json_kind(head)
    return open_json(file, kind, columns) if kind else open_grid(file, head, columns, delimiter)


class Table:
    """Finds the header and the columns on opening. Iterating gives rows, and broken ones."""

    def __init__(
        self,
        file: TextFile | Path,
        columns: Sequence[Column],
        delimiter: str | None = None,
        source: RecordSource | None = None,
    ) -> None:
        self.file, self._columns = file, columns
        self.source = source or open_records(
            file if isinstance(file, TextFile) else TextFile(file), columns, delimiter
        )
        self.header = self.source.header or names_in(self.source.head)
        self.names = self._resolve()

    def __str__(self) -> str:
        roles = ", ".join(f"{role} in {name!r}" for role, name in self.names.items())
        return f"{self.source.description}, with {roles}"

    def events(self) -> Iterator[TableRow | Aside]:
        """The rows, and all that is none."""
        for event in self.source.events():
            if isinstance(event, Record):
                values = {role: cell(event.fields, name) for role, name in self.names.items()}
                yield TableRow(event.where, values, event.fields)
            else:
                yield event

    def __iter__(self) -> Iterator[TableRow | Broken]:
        return (event for event in self.events() if isinstance(event, TableRow | Broken))

    def strict_rows(self) -> Iterator[TableRow]:
        for row in self:
            if isinstance(row, Broken):
                raise row.as_error()
            yield row

    def _resolve(self) -> dict[str, str]:
        settled = self.source.roles
        found = {
            column: [settled[column.role]]
            if column.role in settled and not column.is_named
            else column.candidates(self.header)
            for column in self._columns
        }
        for column, names in found.items():
            if not names and column.required:
                known = ", ".join(repr(name[:40]) for name in self.header[:12])
                fix = f", or choose one with {column.flag}" if column.flag else ""
                raise NoHeaderError(
                    f"{self.file} has no {column.role} column among {known}. "
                    f"Call it {column.names[0].partition(' ')[0]!r} in a header row{fix}."
                )
        for column, names in found.items():
            if len(names) > 1:
                is_distinct = len(set(map(plain, names))) > 1
                fix = (
                    f"Choose with {column.flag}." if column.flag and is_distinct else "Rename one."
                )
                raise InputError(
                    f"{self.file}: both {names[0]!r} and {names[1]!r} could be the {column.role} "
                    f"column. {fix}"
                )
        return {column.role: names[0] for column, names in found.items() if names}
