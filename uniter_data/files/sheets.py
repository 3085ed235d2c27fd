"""A spreadsheet as lines of quoted cells, so that the rules for tables hold for it too."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError

MAX_UNPACKED_BYTES = 4 << 30


def sheet_lines(path: Path, name: str | None) -> Iterator[tuple[int, str]]:
    """Each row's number, and its cells between tabs."""
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles, which we do not read
    try:
        with path.open("rb") as file:
            if sum(part.file_size for part in zipfile.ZipFile(file).filelist) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} is over the limit of 4 GiB unpacked. Save it as CSV.")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                for number, row in enumerate(_chosen(book, name, path).iter_rows(), 1):
                    cells = [_shown(cell).replace('"', '""') for cell in row]
                    while cells and not cells[-1].strip():
                        cells.pop()
                    yield number, "\t".join(f'"{cell}"' for cell in cells) or "\t"
    except InputError:
        raise
    except Exception as error:  # zip, XML and openpyxl share no base class
        raise InputError(
            f"{path} cannot be read as an .xlsx workbook ({error}). Unpack it if it is an archive, "
            "or save it again as .xlsx or CSV."
        ) from None


def _chosen(book: Any, name: str | None, path: Path) -> Any:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some writers state too few rows, and the rest would be lost
    if name is None:
        visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        found = [sheet for sheet in visible if any(map(any, sheet.values))] or book.worksheets[:1]
    else:
        found = [sheet for sheet in book.worksheets if sheet.title.casefold() == name.casefold()]
    if len(found) != 1:
        titles = ", ".join(repr(sheet.title) for sheet in found or book.worksheets)
        raise InputError(
            f"{path} has the sheets {titles}. Choose one with --sheet, or save it alone."
        )
    return found[0]


def _shown(cell: Any) -> str:
    """As a spreadsheet shows it: 7 for 7.0, and 007 under the format 000. An error is empty."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value % 1 == 0:
        is_padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(cell.number_format) if is_padded else 0)
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))
