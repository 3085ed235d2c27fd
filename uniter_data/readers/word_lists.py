"""Users' lists of words, and of classes of words."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.columns import as_text, plain
from uniter_data.readers.delimited import splitter
from uniter_data.readers.lines import NotTextError, TextFile

MAX_WORDS, MAX_CLASSES = 1_000_000, 200
# Best first, where a table has several.
_WORD_NAMES = ("word", "words", "token", "term", "phrase", "lemma", "text")
_CLASS_NAMES = ("class", "classes", "wordclass", "category", "label", "type", "group", "pos", "tag")
_NAMED_LIST = re.compile(r"\s*([^,;|\t:{\[]+):\s*(\S.*)")
_SEPARATOR = re.compile(r"[,;|\t]")
Rows = list[tuple[int, list[str]]]  # each line's number and cells


def read_words(path: Path) -> list[str]:
    """Read words or phrases: one to a line, between separators, in a column, or a JSON list."""
    content = _content(path)
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list)]
        return _some(chain(*lists) if lists else content, path)
    if found := _word_column(content):
        rows, column = found
        return _some((cell for _, cells in rows for cell in cells[column:][:1]), path)
    # Two words alone are a phrase, such as "fire truck".
    every = [cell for _, cells in content for cell in cells]
    if len(every) == 1 and len(every[0].split()) > 2:
        return _some(every[0].split(), path)
    # A number beside a word is its count or its rank.
    beside = (cell for _, cells in content for cell in _without_numbers(cells) or cells)
    return _some(beside, path)


def _word_column(rows: Rows) -> tuple[Rows, int] | None:
    """The rows below a header, and the number of their column of words, if there is a header."""
    # Only a title, which has several words, may stand above one.
    place = _header(rows[:-1], _WORD_NAMES[:2])
    if place is None or not all(" " in cells[0] for _, cells in rows[:place]):
        return None
    names, below = list(map(plain, rows[place][1])), rows[place + 1 :]
    column, has_numbers = _column(names, _WORD_NAMES), _without_numbers(below[0][1]) != below[0][1]
    # Among other words, "word" is just one more.
    return (below, column) if not column or has_numbers or {*names} & {*_CLASS_NAMES} else None


def _column(names: Sequence[str], wanted: Sequence[str]) -> int:
    return names.index(next(filter(names.__contains__, wanted)))


def read_word_classes(path: Path) -> dict[str, list[str]]:
    """Read each class's words: from a table, a JSON map, or lines such as `colour: red, blue`."""
    content, classes = _content(path), defaultdict(list)
    names: dict[str, str] = {}  # a class keeps its first spelling
    for name, word in _map_pairs(content) if isinstance(content, dict) else _pairs(content, path):
        if as_text(name) and as_text(word):
            folded = unicodedata.normalize("NFKC", as_text(name)).casefold().rstrip(".")
            classes[names.setdefault(folded, as_text(name))].append(as_text(word))
    if not 0 < len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{path} has {len(classes):,} classes of words. Give from 1 to {MAX_CLASSES}, as a "
            "table with the columns word and class."
        )
    return dict(classes)


def _lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines, without empty rows and comments."""
    try:
        lines = list(islice(TextFile(path).lines(), MAX_WORDS + 1))
    except NotTextError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(lines) > MAX_WORDS:
        raise InputError(f"{path} is over the limit of {MAX_WORDS:,} lines. Name a list of words.")
    return [(n, line) for n, line in lines if line.strip(" \t,;|") and not line.startswith("# ")]


def _content(path: Path) -> Rows | dict[str, Any]:
    lines = _lines(path)
    named = list(filter(None, (_NAMED_LIST.fullmatch(line) for _, line in lines)))
    if len(named) == len(lines) > 0:
        has_separators = any(_SEPARATOR.search(match[2]) for match in named)
        lists: dict[str, list[str]] = defaultdict(list)
        for name, words in (match.groups() for match in named):
            lists[name] += _SEPARATOR.split(words) if has_separators else words.split()
        return lists
    if not lines or not re.match(r'\s*[\[{]\s*(["{]|$)', lines[0][1]):
        separator = max("\t;|,", key=lambda sign: sum(sign in line for _, line in lines))
        return [(number, cells) for number, line in lines if (cells := _cells(line, separator))]
    try:
        texts = [line.strip() for _, line in lines]
        is_json_lines = len(texts) > 1 and all(text[0] + text[-1] == "{}" for text in texts)
        value = list(map(json.loads, texts)) if is_json_lines else json.loads(" ".join(texts))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it.") from None
    if isinstance(value, dict):
        return value
    if all(isinstance(item, dict) for item in value) and value:
        value = [list(value[0]), *([item.get(name) for name in value[0]] for item in value)]
    rows = (item if isinstance(item, list) else [item, ""] for item in value)
    return [(number, list(map(as_text, row))) for number, row in enumerate(rows, 1)]


def _cells(line: str, separator: str = ",") -> list[str]:
    cells = [cell.strip() for cell in splitter(separator).split(line)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _without_numbers(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell and not re.fullmatch(r"[\d.]+", cell)]


def _header(rows: Rows, *wanted: Sequence[str]) -> int | None:
    """Find the header, which may stand below a title."""
    names = (set(map(plain, cells)) for _, cells in rows[:5])
    return next((n for n, own in enumerate(names) if all(map(own.intersection, wanted))), None)


def _some(words: Any, path: Path) -> list[str]:
    if not (found := list(dict.fromkeys(filter(None, map(as_text, words))))):
        raise InputError(f"{path} holds no words. Write one on each line.")
    return found


def _map_pairs(content: dict[str, Any]) -> list[tuple[Any, Any]]:
    """A list belongs to its class's name, and a single value is the class of its word."""
    if any(isinstance(value, str) and "," in value for value in content.values()):
        content = {key: v.split(",") if isinstance(v, str) else v for key, v in content.items()}
    return [
        pair
        for key, value in content.items()
        for pair in ([(key, word) for word in value] if isinstance(value, list) else [(value, key)])
    ]


def _pairs(rows: Rows, path: Path) -> list[tuple[Any, Any]]:
    """Return (class, word) for each word of a table."""
    if (header := _header(rows, _WORD_NAMES, _CLASS_NAMES)) is not None:
        names = list(map(plain, rows[header][1]))
        columns = [_column(names, wanted) for wanted in (_CLASS_NAMES, _WORD_NAMES)]
        pairs = []
        for number, cells in rows[header + 1 :]:
            if len(cells) <= max(columns) or not all(cells[n] for n in columns):
                raise InputError(f"{path}, line {number} lacks its word or its class. Add it.")
            if (more := cells[len(names) :]) and columns[1] != len(names) - 1:
                raise InputError(f"{path}, line {number} has more cells than its header. Quote it.")
            pairs += [(cells[columns[0]], word) for word in (*_cells(cells[columns[1]]), *more)]
        return pairs
    table = [cells if len(cells) > 1 else cells[0].rsplit(None, 1) for _, cells in rows]
    if all(len(cells) == 2 for cells in table):
        # Classes repeat, and words hardly do.
        left, right = (len(set(column)) for column in zip(*table))
        if left != right:
            return [(b, a) if right < left else (a, b) for a, b in table]
    raise InputError(
        f"{path} does not say which are its words and which their classes. Give it the header "
        "word,class, or write lines such as `colour: red, blue`."
    )
