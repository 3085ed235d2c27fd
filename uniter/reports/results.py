"""Writing and printing the tables and plots of an evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from uniter.outputs import remove_earlier_results
from uniter.reports.plots import Plot, write_plots
from uniter.reports.tables import ResultTable
from uniter.terminal import say, say_table

Tables = Mapping[str, ResultTable]  # by the name of their files
_PRINTED_ROWS = 40


def write_results(
    folder: Path, command: str, tables: Tables, plots: Sequence[Plot], *others: str
) -> str:
    """Write them beside the command's `others` files. Returns a sentence that names them all."""
    written = [
        file for name, table in tables.items() for file in table.write(folder, command, name)
    ]
    others += write_plots(folder, command, plots)
    remove_earlier_results(folder, command, [*written, *others])
    *first, last = *others, *(f"{name}.{{csv,md,tex}}" for name in tables)
    return f"Wrote {', '.join(first)} and {last} in {folder}."


def say_tables(tables: Tables) -> None:
    for number, (name, table) in enumerate(tables.items()):
        if number:
            say("")
        say_table(table.header, table.rows[:_PRINTED_ROWS])
        if len(table.rows) > _PRINTED_ROWS:
            say(f"{name}.csv has all {len(table.rows):,} rows.")
