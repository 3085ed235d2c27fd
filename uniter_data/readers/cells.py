"""What one cell holds: a text, a list or an object, each maybe printed as text."""

import ast
import json
import re
import warnings
from functools import partial
from typing import Any

from uniter_data.readers.columns import plain

_TEXT_KEYS = ("caption", "captions", "raw", "text", "sentence", "sent", "value", "content")
_ANSWERING = ("gpt", "assistant")
_QUOTED = r"""u?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# As Python or numpy prints strings; numpy puts no commas between them.
_PRINTED_LIST = re.compile(rf"\[(?:\s*+{_QUOTED}\s*+,?)++\s*+]|\((?:\s*+{_QUOTED}\s*+,?){{2,}}+\)")
_BEGINS_AS_LIST = re.compile(rf"""\[\s*+(?:{_QUOTED}\s*+,?\s*+['"]|\{{\s*+['"])""")
_NUMPY_SCALAR = re.compile(rf"\bnp\.(?:\w+\(({_QUOTED}|[^()]*+)\)|(True|False)_)")
_LONGEST_PARSED = 1_000_000
_DEEPEST = 8


def texts_in(value: Any, depth: int = 0) -> list[Any]:
    """List the texts in a text, a list or a conversation. ValueError says why it has none."""
    if depth > _DEEPEST:
        raise ValueError(f"its captions are nested over the limit of {_DEEPEST} levels")
    if isinstance(value, str):
        value = value if depth else parsed(value)
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item, depth + 1)]
    if not isinstance(value, dict):
        return [value]
    fields = {plain(str(key)): item for key, item in value.items()}
    if str(fields.get("from", fields.get("role", "gpt"))).casefold() not in _ANSWERING:
        return []
    if key := next((key for key in _TEXT_KEYS if key in fields), None):
        return texts_in(fields[key], depth + 1)
    if all(isinstance(item, list) for item in fields.values()):  # as LXMERT's, by their source
        return texts_in(list(fields.values()), depth + 1)
    raise ValueError(
        f"its caption is an object with the key {next(iter(value))!r}; "
        "--caption_column COLUMN.KEY reads one key"
    )


def parsed(cell: Any) -> Any:
    """The list or object that a cell spells, or else the cell: "[music]" is a caption."""
    text = cell.strip() if isinstance(cell, str) else ""
    if text[:1] not in ("[", "(", "{") or len(text) > _LONGEST_PARSED:
        return cell
    text = without_numpy_types(text)
    with warnings.catch_warnings(action="ignore"):  # of backslashes that escape nothing
        for parse in (
            partial(json.loads, strict=False),
            _printed_list,
            ast.literal_eval,
            _printed_objects,
        ):
            try:
                value = parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(value, dict) or (
                isinstance(value, list)
                and (not value or any(isinstance(item, str | dict | list) for item in value))
            ):
                return value
    if _BEGINS_AS_LIST.match(text):
        raise ValueError("its list is cut short or misquoted")
    return cell


def without_numpy_types(text: str) -> str:
    """Remove the types from a list that numpy 2 printed, where 1 is np.int64(1)."""
    return _NUMPY_SCALAR.sub(lambda match: match[1] or match[2] or "", text)


def _printed_objects(text: str) -> Any:
    return ast.literal_eval(re.sub(r"}\s+{", "}, {", text))


def _printed_list(text: str) -> list[str]:
    if not _PRINTED_LIST.fullmatch(text):
        raise ValueError
    return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
