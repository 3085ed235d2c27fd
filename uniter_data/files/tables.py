"""Rows with named columns, from CSV, TSV, JSON Lines or a JSON list or map of objects."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ijson

from uniter_data.errors import InputError
from uniter_data.files.delimited import DELIMITERS, fit_to_width, splitter
from uniter_data.files.lines import HEAD_LINES, NOT_TEXT, Broken, TextFile
from uniter_data.storage.json_files import json_stream

_DELIMITER_NAMES = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}


class NoHeaderError(InputError):
    """No line names all of the required columns."""


@dataclass(frozen=True)
class Column:
    """`names` are what it may be called, best first; names in one string are equally good."""

    role: str
    names: tuple[str, ...]
    flag: str | None = None  # how the user names it
    required: bool = True
    is_text: bool = False  # free text, in which a bare comma need not be a separator

    def called(self, name: str | None) -> "Column":
        if name is None:
            return self
        return Column(self.role, (_plain(name),), self.flag, True, self.is_text)

    def candidates(self, header: Sequence[str]) -> list[str]:
        for equals in self.names:
            if found := [name for name in header if _plain(name) in map(_plain, equals.split())]:
                return found
        return []


@dataclass(slots=True)
class TableRow:
    where: str
    values: dict[str, Any]  # by role; None where a cell is absent
    fields: dict[str, Any]  # the whole row, by the file's own names

    def text(self, role: str) -> str:
        return as_text(self.values.get(role))


def as_text(value: Any) -> str:
    """A cell's trimmed text; empty for anything that is not text or a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    text = str(value).strip()
    return text if text.isascii() or not NOT_TEXT.search(text) else ""


def json_kind(head: Sequence[str]) -> str | None:
    """`lines`, `list` or `map` for a file that begins with these lines; None if it is not JSON."""
    start = "".join(line[:100].strip() for line in head[:3])
    if re.match(r"\[\s*[{\]]", start):
        return "list"
    objects = [parsed for line in head if isinstance(parsed := _parse(line), dict)]
    is_braced = re.match(r'\{\s*["}]', start) is not None
    if objects and (len(head) > 1 or not _is_document(objects[0])):
        return (
            "lines" if not is_braced or any(line[0] == "{" for line in head[1:2] or head) else "map"
        )
    return "map" if is_braced else None


class Table:
    """Finds the header and the columns on opening. Iterating gives rows, and broken ones."""

    def __init__(
        self, file: TextFile, columns: Sequence[Column], delimiter: str | None = None
    ) -> None:
        self.file, self._columns = file, columns
        head = file.head()
        self._kind = json_kind(head)
        if self._kind is None:
            self._find_header(head, [delimiter] if delimiter else DELIMITERS)
        else:
            items = (item for _, item in islice(self._objects(), HEAD_LINES))
            names = (name for item in items if isinstance(item, dict) for name in item)
            self._header = list({_plain(name): name for name in names}.values())
        self.names = self._resolve()

    def __str__(self) -> str:
        kinds = {"lines": "JSON Lines", "list": "a JSON list", "map": "a JSON map"}
        if self._kind is None:
            kind = f"a table separated by {_DELIMITER_NAMES.get(self._delimiter, self._delimiter)}"
        else:
            kind = kinds[self._kind]
        return f"{kind}, with " + ", ".join(
            f"{role} in {name!r}" for role, name in self.names.items()
        )

    def __iter__(self) -> Iterator[TableRow | Broken]:
        for where, fields in self._delimited() if self._kind is None else self._objects():
            if not isinstance(fields, dict):
                yield (
                    fields
                    if isinstance(fields, Broken)
                    else Broken(where, "it is not a JSON object")
                )
            elif fields:
                values = {role: _cell(fields, name) for role, name in self.names.items()}
                yield TableRow(where, values, fields)

    def strict_rows(self) -> Iterator[TableRow]:
        for row in self:
            if isinstance(row, Broken):
                raise row.as_error()
            yield row

    def _find_header(self, head: Sequence[str], delimiters: Sequence[str]) -> None:
        """The first line with the most of our columns, which passes over any titles."""
        options = [
            (line, delimiter, [field.strip() for field in splitter(delimiter).split(line)])
            for line in head
            for delimiter in delimiters
        ]

        def merit(option: tuple[str, str, list[str]]) -> tuple[int, int]:
            found = [column for column in self._columns if column.candidates(option[2])]
            required = sum(column.required for column in found)
            return required, len(option[2]) if option[0] == head[0] or required else 0

        most = max(merit(option)[0] for option in options)
        first = next(option[0] for option in options if merit(option)[0] == most)
        self._header_line, self._delimiter, self._header = max(
            (option for option in options if option[0] == first), key=merit
        )
        while len(self._header) > 2 and not self._header[-1]:
            self._header.pop()

    def _resolve(self) -> dict[str, str]:
        found = {column: column.candidates(self._header) for column in self._columns}
        for column, names in found.items():
            if not names and column.required:
                known = ", ".join(repr(name[:40]) for name in self._header[:12])
                fix = f", or choose one with {column.flag}" if column.flag else ""
                raise NoHeaderError(
                    f"{self.file} has no {column.role} column among {known}. "
                    f"Call it {column.names[0].split()[0]!r} in a header row{fix}."
                )
        for column, names in found.items():
            if len(names) > 1:
                is_distinct = len(set(map(_plain, names))) > 1
                fix = (
                    f"Choose with {column.flag}." if column.flag and is_distinct else "Rename one."
                )
                raise InputError(
                    f"{self.file}: both {names[0]!r} and {names[1]!r} could be the {column.role} "
                    f"column. {fix}"
                )
        return {column.role: names[0] for column, names in found.items() if names}

    def _delimited(self) -> Iterator[tuple[str, Mapping[str, str] | Broken]]:
        header, lines = self._header, self.file.lines()
        next(line for _, line in lines if line == self._header_line)
        ends_in_text = any(
            c.is_text and self.names.get(c.role) == header[-1] for c in self._columns
        )
        for number, fields in splitter(self._delimiter).records(lines):
            fields = fit_to_width(fields, len(header), self._delimiter, ends_in_text)
            if not any(fields) or fields == header:  # joined files repeat their header
                continue
            where = f"{self.file}, line {number}"
            if len(fields) > len(header):
                yield where, Broken(where, f"it has {len(fields)} fields, not {len(header)}")
            else:
                yield where, dict(zip(header, fields))

    def _objects(self) -> Iterator[tuple[str, Any]]:
        if self._kind == "lines":
            for number, line in self.file.lines():
                if line.strip() and not line.startswith(("#", "//")):
                    yield f"{self.file}, line {number}", _parse(line)
            return
        with json_stream(self.file.path) as stream:
            if self._kind == "list":
                items = enumerate(ijson.items(stream, "item", use_float=True), 1)
            else:
                items = ijson.kvitems(stream, "", use_float=True)
            for label, item in items:
                yield f"{self.file}, item {label!r}", item


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-#]", "", name).casefold()


def _cell(fields: Mapping[str, Any], name: str) -> Any:
    if name in fields:
        return fields[name]
    return next((value for key, value in fields.items() if _plain(key) == _plain(name)), None)


def _parse(line: str) -> Any:
    try:
        return json.loads(line.strip().removesuffix(","), strict=False)
    except (ValueError, RecursionError):
        return None


def _is_document(content: dict[str, Any]) -> bool:
    """Whether a file's only line is a whole collection, not one row."""
    return "images" in content or all(isinstance(value, dict) for value in content.values())
