"""A table of results, as CSV for programs and as Markdown and LaTeX for papers."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolz import unique

from uniter.outputs import RESULTS, staged_text, stamp, table_files
from uniter.privacy import without_folders
from uniter.tasks.downstream.submission_hooks import as_cell
from uniter.terminal import printable

_IN_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # which would be read as options after a line's end
    | {sign: f"$\\{name}$" for sign, name in zip("≥≤≠≈", ("geq", "leq", "neq", "approx"))}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)
_FIGURE = re.compile(r"(?:[-+(),.%\d\s]|to|e[-+]\d)*")


@dataclass
class ResultTable:
    """`header` and `rows` are as people read them. `records` hold the same figures, unrounded."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    records: Sequence[Mapping[str, Any]]

    def write(self, folder: Path, command: str, name: str = RESULTS) -> tuple[str, ...]:
        """Write the three files, and return their names."""
        cells = [list(map(_one_line, row)) for row in (self.header, *self.rows)]
        are_figures = [all(map(_FIGURE.fullmatch, column[1:])) for column in zip(*cells)]
        texts = (
            csv_text(self.records),
            f"<!-- {stamp(command)} -->\n\n{_markdown(cells, are_figures)}",
            f"% {stamp(command)}\n{_latex(cells, are_figures)}",
        )
        for file_name, text in zip(table_files(name), texts):
            with staged_text(folder / file_name) as file:
                file.write(text)
        return table_files(name)


def csv_text(records: Sequence[Mapping[str, Any]]) -> str:
    """Text beyond ASCII gets a byte order mark, by which spreadsheets know UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text)
    columns = list(unique(name for record in records for name in record))
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()


def range_text(low: float | None, high: float | None, spec: str = ".3f") -> str:
    return "" if low is None or high is None else f"{low:{spec}} to {high:{spec}}"


def with_range(value: float, low: float | None, high: float | None, spec: str = ".3f") -> str:
    bounds = range_text(low, high, spec)
    return f"{value:{spec}} ({bounds})" if bounds else f"{value:{spec}}"


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value) if value.is_integer() else float(f"{value:.9g}")
    return as_cell(printable(without_folders(value))) if isinstance(value, str) else value


def _one_line(text: str) -> str:
    return " ".join(printable(without_folders(text)).split())


def _markdown(cells: list[list[str]], are_figures: list[bool]) -> str:
    header, *rows = ([re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", c) for c in row] for row in cells)
    rule = ["---:" if is_figure else "---" for is_figure in are_figures]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _latex(cells: list[list[str]], are_figures: list[bool]) -> str:
    """A tabular to `\\input`, which needs no package."""

    def escaped(text: str, is_figure: bool) -> str:
        text = text.translate(_IN_LATEX)
        if is_figure and _FIGURE.fullmatch(text.replace("\\%", "%")):
            return text.replace("-", "$-$")
        return re.sub(r"([-',])(?=\1)", r"\1{}", text)  # or pairs would become dashes and quotes

    header, *rows = (" & ".join(map(escaped, row, are_figures)) + r" \\" for row in cells)
    columns = "".join("r" if is_figure else "l" for is_figure in are_figures)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])
