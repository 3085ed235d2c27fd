"""What a cell of labels means: a class, several classes, or a number."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.cells import parsed, without_numpy_types
from uniter_data.readers.columns import as_name, is_blank

SEPARATORS = "[,;|]"
_TRUTHS = {"1": True, "1.0": True, "1.": True, "true": True, "yes": True}
_TRUTHS |= {"0": False, "0.0": False, "0.": False, "false": False, "no": False}
_NO_NUMBER = ("na", "n/a", "nan", "null", "none", "#n/a")
_NUMERALS = re.compile(r"([-+]?\d[\d.]*|True|False)(\s+([-+]?\d[\d.]*|True|False))+")
_IN_THOUSANDS = r"[-+]?[1-9]\d{{0,2}}({}\d{{3}})+"


def as_label(value: Any) -> str:
    """Return a cell's label, or "" if it has none. ValueError says why a cell is no label."""
    label = str(value).lower() if isinstance(value, bool) else as_name(value)
    if not (label or is_blank(value)):
        raise ValueError("its label is neither text nor a number")
    return label


def as_truth(value: Any) -> bool | None:
    """Read 0 or 1, false or true, no or yes as a bool. Anything else gives None."""
    return _TRUTHS.get(str(value).lower() if isinstance(value, bool) else as_name(value).lower())


def is_list(value: Any) -> bool:
    """Whether a cell is a list or a map, or a printed one like [cat, dog]. "[unclear]" is not."""
    is_printed = isinstance(value, str) and re.fullmatch(
        r"""\[.*[,'"].*]|\[([\d.\s]|True|False)*]|\[np\..*]|[({]['"].*['"],?[)}]""", value.strip()
    )
    return isinstance(value, list | dict) or bool(is_printed)


def listed_labels(value: Any, separator: str | None = None) -> list[str]:
    """The items of a cell, in order. A map gives those of its keys that are marked true."""
    value = parsed(value)
    if isinstance(value, dict) and [type(item) for item in value.values()] == [list]:
        (value,) = value.values()  # as Label Studio's {"choices": [...]}
    if isinstance(value, dict):
        if None in (marks := list(map(as_truth, value.values()))):
            raise ValueError("its label is an object; --label_column COLUMN.KEY reads one key")
        value = [name for name, is_marked in zip(value, marks) if is_marked]
    elif isinstance(value, str):
        text = without_numpy_types(value.strip()) if value.strip() != "set()" else ""
        if is_bracketed := text[:1] + text[-1:] in ("[]", "{}", "()"):
            text = text[1:-1].strip()
        between = r"\s+" if _NUMERALS.fullmatch(text) else SEPARATORS
        value = re.split(re.escape(separator) if separator else between, text)
        value = [item.strip().strip("'\"") for item in value] if is_bracketed else value
    return list(filter(None, map(as_label, value if isinstance(value, list) else [value])))


class Numbers:
    """Reads one column's amounts, whose points must mean the same in every row."""

    def __init__(self, decimal_comma: bool, first_cells: Sequence[Any]) -> None:
        """`first_cells` may show that commas are between thousands, as 1,200.5 or 12.5 do."""
        telling = r"[-+]?(\d[\d,]*\.\d{1,2}|\d{1,3}(,\d{3}){2,})"
        self._commas_are_thousands = any(re.fullmatch(telling, as_name(c)) for c in first_cells)
        self._decimal_comma = decimal_comma
        self._with_decimal_point: str | None = None
        self._with_thousands: str | None = None

    def read(self, value: Any, where: str, is_from_a_sheet: bool) -> float | None:
        text = as_label(value).replace("−", "-")
        if not text or text.lower() in _NO_NUMBER:
            return None
        if not isinstance(value, int | float | Decimal):
            text = re.sub(r"(?<=\d)['\s](?=\d{3}\b)", "", text)
            text = self._with_point(text, where, is_from_a_sheet)
        try:
            if math.isfinite(number := float(text)):
                return number
        except ValueError:
            pass
        raise ValueError(f"its label {text[:40]!r} is not a number")

    def _with_point(self, text: str, where: str, is_from_a_sheet: bool) -> str:
        in_thousands = re.fullmatch(_IN_THOUSANDS.format(",") + r"(\.\d+)?", text)
        if in_thousands and ("." in text or text.count(",") > 1):
            self._with_decimal_point = text
            text = text.replace(",", "")
        elif in_thousands and self._commas_are_thousands and not is_from_a_sheet:
            if self._decimal_comma:
                raise InputError(
                    f"{where}: other rows have decimal points, so the comma in {text!r} could mark "
                    "thousands. Leave out --decimal_comma, or write all rows alike."
                )
            text = text.replace(",", "")
        elif not self._decimal_comma:
            if re.fullmatch(r"[-+]?[\d.]+(,[\d.]+)+", text):
                raise InputError(
                    f"{where}: the comma in {text!r} could mark decimals or thousands. Pass "
                    "--decimal_comma for decimals, or remove the commas between thousands."
                )
        elif re.fullmatch(_IN_THOUSANDS.format(r"\.") + r"(,\d+)?", text):
            if "," not in text:
                self._with_thousands = text
                if is_from_a_sheet:  # whose numeric cells are read with a point
                    self._with_decimal_point = text
            text = text.replace(".", "").replace(",", ".")
        elif "." in text:
            self._with_decimal_point = text
        else:
            text = text.replace(",", ".")
        if self._with_decimal_point and self._with_thousands:
            raise InputError(
                f"{where}: the point in {self._with_thousands!r} could mark decimals or thousands. "
                "Remove the points between thousands, or leave out --decimal_comma."
            )
        return text
