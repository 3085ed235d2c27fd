"""A spreadsheet as lines of quoted cells, so that the rules for tables hold for it too."""

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError

MAX_UNPACKED_BYTES = 4 << 30


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles, which we do not read
    try:
        with path.open("rb") as file:
            if sum(part.file_size for part in zipfile.ZipFile(file).filelist) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} is over the limit of 4 GiB unpacked. Save it as CSV.")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                for sheet in book.worksheets:
                    sheet.reset_dimensions()  # some writers state too few rows
                yield book
    except InputError:
        raise
    except Exception as error:  # zip, XML and openpyxl share no base class
        raise InputError(
            f"{path} cannot be read as an .xlsx workbook ({error}). Unpack it if it is an archive, "
            "or save it again as .xlsx or CSV."
        ) from None


def filled_sheets(path: Path) -> list[str]:
    """Return the names of the sheets that are neither empty nor hidden."""
    with _workbook(path) as book:
        visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        return [sheet.title for sheet in visible if any(map(any, sheet.values))]


def sheet_lines(path: Path, name: str | None) -> Iterator[tuple[int, str]]:
    """Each row's number, and its cells between tabs."""
    wanted = {title.casefold() for title in ([name] if name else filled_sheets(path))}
    with _workbook(path) as book:
        found = [sheet for sheet in book.worksheets if sheet.title.casefold() in wanted]
        if wanted and len(found) != 1:
            titles = ", ".join(repr(sheet.title) for sheet in found or book.worksheets)
            raise InputError(
                f"{path} has the sheets {titles}. Choose one with --sheet, or save it alone."
            )
        merged = _merged_downwards(found[0]) if found else {}
        spanning: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
        for number, row in enumerate(found[0].iter_rows() if found else (), 1):
            cells = [_shown(cell).replace('"', '""') for cell in row]
            for column, last in merged.get(number, ()):
                spanning[column] = last, "".join(cells[column : column + 1])
            for column, (last, text) in spanning.items() if any(cells) else ():
                if number <= last:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            while cells and not cells[-1].strip():
                cells.pop()
            yield number, "\t".join(f'"{cell}"' for cell in cells) or "\t"


def _merged_downwards(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row, the column and last row of each cell that stands for several rows."""
    from openpyxl.utils import range_boundaries
    from openpyxl.xml.functions import iterparse

    merged = defaultdict(list)
    with sheet._get_source() as source:  # a sheet that is streamed does not list them
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                left, top, right, bottom = range_boundaries(element.get("ref"))
                if left == right:
                    merged[top].append((left - 1, bottom))
            element.clear()
    return merged


def _shown(cell: Any) -> str:
    """Format a cell as a spreadsheet does: 7 for 7.0, 007 under the format 000, "" for an error."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value % 1 == 0:
        is_padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(cell.number_format) if is_padded else 0)
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))
