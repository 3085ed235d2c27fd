"""The shapes that a table takes in JSON, each read as records."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.columns import (
    Column,
    as_text,
    has_required,
    is_sentence,
    merit,
    names_in,
    shape_of,
)
from uniter_data.readers.json_streams import JsonObject, json_entries, json_items, survey
from uniter_data.readers.lines import HEAD_LINES, TextFile
from uniter_data.readers.records import (
    EMPTY,
    MAP_KEY,
    TITLE,
    Broken,
    Events,
    Passed,
    Record,
    RecordSource,
)

_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=JsonObject.from_pairs)
_NO_IMAGE = "unlike the other keys, it names no image; if it is one, add its extension"
Labelled = Iterable[tuple[object, Any]]


def json_kind(head: Sequence[str]) -> str | None:
    """`lines`, `list` or `map` for a file that begins with these lines; None if it is not JSON."""
    start = "".join(line[:100].strip() for line in head[:3])
    if re.match(r'\[\s*([{\]]|\[\s*["\d])', start):
        return "list"
    is_braced = re.match(r'\{\s*["}]', start) is not None
    if len(head) > 1 and any(isinstance(_parse(line), dict) for line in head):
        return "lines" if not is_braced or head[1][0] == "{" or _parse(head[0]) else "map"
    return "map" if is_braced else None


def open_json(file: TextFile, kind: str, columns: Sequence[Column]) -> RecordSource:
    if kind == "lines":
        return RecordSource("JSON Lines", lambda: _lines(file), is_ragged=True)
    if kind == "list":
        return _source(file, "a JSON list", lambda: enumerate(json_items(file, "item"), 1))
    values, lengths = survey(file, HEAD_LINES)
    source = (
        _rows_under_keys(file, columns, values)
        or _columns_under_keys(file, columns, values, lengths)
        or _keyed_by_image(file, columns, values)
        or _map_of_rows(file, values)
    )
    if source.has_keys and any(column.chosen == (MAP_KEY,) for column in columns):
        source.events = partial(_with_keys_as_a_column, source.events)
    return source


def _with_keys_as_a_column(events: Callable[[], Events]) -> Events:
    for event in events():
        if isinstance(event, Record):
            event.fields.setdefault(MAP_KEY, event.key)
        yield event


def _source(
    file: TextFile, description: str, items: Callable[[], Labelled], has_keys: bool = False
) -> RecordSource:
    def events() -> Events:
        name = str(file)
        for label, item in items():
            yield _event(f"{name}, item {label!r}", item, str(label) if has_keys else None)

    return RecordSource(description, events, has_keys=has_keys, is_ragged=True)


def _event(where: str, item: Any, key: str | None = None) -> Record | Passed | Broken:
    if isinstance(item, list):  # a row without names, whose columns go by number
        item = {str(number): value for number, value in enumerate(item, 1)}
    if not isinstance(item, dict):
        return Broken(where, "it is not a JSON object")
    if repeated := getattr(item, "repeated", None):
        return Broken(where, f"it has the key {repeated!r} twice")
    return Record(where, item, key) if item else Passed(where, EMPTY, may_be_row=True)


def _parse(line: str) -> Any:
    try:
        return _DECODER.decode(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        return None


def _lines(file: TextFile) -> Events:
    name, is_at_top = str(file), True
    for number, line in file.lines():
        where = f"{name}, line {number}"
        if not line.strip():
            yield Passed(where, EMPTY)
        elif line.startswith(("#", "//", "```")):
            skip = f", or pass --skip_lines {number}" if is_at_top else ""
            raise InputError(f"{where} is a comment or a fence, which JSON lacks. Remove it{skip}.")
        elif is_at_top and not re.search('[{}]|":', line):
            yield Passed(where, TITLE, line)
        else:
            is_at_top = False
            yield _event(where, _parse(line))


def _items_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in _items_of(value):
            yield from _leaves(item)
    else:
        yield value


def _rows_under_keys(
    file: TextFile, columns: Sequence[Column], values: dict[str, Any]
) -> RecordSource | None:
    """{"data": [rows]}, or one such list for each split, or for each image."""
    if isinstance(names := values.get("columns"), list) and "data" in values:

        def split_rows() -> Labelled:
            for number, row in enumerate(json_items(file, "data.item"), 1):
                is_full = isinstance(row, list) and len(row) == len(names)
                yield number, dict(zip(map(str, names), row)) if is_full else None

        return _source(file, "a table that pandas split", split_rows)
    names_under = {key: names_in(_items_of(value)) for key, value in values.items()}
    merits = {k: merit(columns, n) for k, n in names_under.items() if has_required(columns, n)}
    if not merits or merit(columns, names_in(list(values.values()))) >= max(merits.values()):
        return None
    # Splits have the same texts and images, though a test split may lack labels.
    inputs = [column for column in columns if column.role in ("text", "image")]
    best = merit(inputs, names_under[max(merits, key=merits.__getitem__)])
    keys = [key for key in merits if merit(inputs, names_under[key]) == best]

    def under_one() -> Labelled:
        if isinstance(values[keys[0]], dict):
            return json_entries(file, keys[0])
        return enumerate(json_items(file, f"{keys[0]}.item"), 1)

    def under_each() -> Labelled:
        for key, value in json_entries(file, ""):
            if key in keys or key not in values:
                for number, row in enumerate(_items_of(value) or [None], 1):
                    if isinstance(row, dict) and row and len(values) < HEAD_LINES:
                        row.setdefault("split", key)
                    yield f"{key}/{number}", row

    if len(keys) == 1 and len(values) < HEAD_LINES:
        has_keys = isinstance(values[keys[0]], dict)
        return _source(file, f"the rows under {keys[0]!r}", under_one, has_keys)
    return _source(file, f"the rows under {keys[0]!r} and the keys like it", under_each)


def _columns_under_keys(
    file: TextFile, columns: Sequence[Column], values: dict[str, Any], lengths: dict[str, int]
) -> RecordSource | None:
    """Parallel lists, or pandas' map for each column."""
    inputs = (c for c in columns if c.required or c.role in ("text", "image"))
    ours = [name for column in inputs for name in column.candidates(list(values))]
    kinds = {type(values[name]) for name in ours}
    labels = (name for c in columns if c.role == "label" for name in c.candidates(list(values)))
    ours += [name for name in labels if type(values[name]) in kinds]
    if kinds == {dict}:

        def by_index() -> Labelled:
            maps = {key: cells for key, cells in json_entries(file, "") if isinstance(cells, dict)}
            for index in dict.fromkeys(chain(*(maps[name] for name in ours))):
                yield index, {name: cells.get(index) for name, cells in maps.items()}

        return _source(file, "a JSON map of columns", by_index)
    if kinds != {list}:
        return None
    length = lengths[ours[0]]
    lists = [name for name, value in values.items() if isinstance(value, list)]
    for name in lists:
        holds_urls = any(shape_of(as_text(value)) == "URL" for value in values[name])
        if lengths[name] != length and (name in ours or holds_urls):
            raise InputError(
                f"{file}: {ours[0]!r} has {length:,} items, but {name!r} has {lengths[name]:,}, "
                "so they cannot be paired. Make the lists equally long."
            )
    names = [name for name in lists if lengths[name] == length]

    def by_position() -> Labelled:
        rows = zip(*(json_items(file, f"{name}.item") for name in names))
        return enumerate((dict(zip(names, row)) for row in rows), 1)

    return _source(file, "parallel JSON lists", by_position)


def _keyed_by_image(
    file: TextFile, columns: Sequence[Column], values: dict[str, Any]
) -> RecordSource | None:
    """{image: caption}, where the caption may be a list, or stand in an object, or be a label."""
    roles = {column.role: column for column in columns}
    if not {"image", "text"} <= roles.keys() or roles["image"].chosen:
        return None
    if not (roles["image"].required or any(shape_of(key) == "file" for key in values)):
        return None
    # Hashes may lack digits, so only among these shapes is a plain word surely no image.
    named = sum(shape_of(key) in ("file", "URL", "number") for key in values) * 2 > len(values)

    def is_note(key: str) -> bool:
        return named and shape_of(key) in (None, "word")

    values = {key: value for key, value in values.items() if not is_note(key)}
    items = list(values.values())
    cells = [as_text(leaf) for leaf in _leaves(items)]
    if not items or any(shape_of(text) in ("file", "URL") for text in cells):
        return None  # the images are among the values, so the keys are something else
    if any(roles[role].candidates(list(values)) for role in ("image", "text")):
        return None
    if all(isinstance(item, dict) for item in items):
        if roles["image"].candidates(names_in(items)):
            return None

        def fields(key: str, value: Any) -> Any:
            return {"image": key, **value} if isinstance(value, dict) else value

    elif sum(shape_of(key) not in (None, "word") for key in values) * 2 > len(values) or all(
        " " in text for text in cells if text
    ):
        are_sentences = 2 * sum(map(is_sentence, cells)) > len(cells)
        name = "label" if "label" in roles and not are_sentences else "caption"

        def fields(key: str, value: Any) -> Any:
            return {"image": key, name: value}

    else:
        return None

    def events() -> Events:
        name = str(file)
        for key, value in json_entries(file, ""):
            where = f"{name}, item {key!r}"
            yield Broken(where, _NO_IMAGE) if is_note(key) else _event(where, fields(key, value))

    return RecordSource("a JSON map with images as its keys", events, is_ragged=True)


def _map_of_rows(file: TextFile, values: dict[str, Any]) -> RecordSource:
    """{id: row}, or failing that, one row. Rows that lack a column still lend their names."""

    def only_row() -> Iterator[Record | Passed | Broken]:
        return (_event(f"{file}, line 1", row) for row in json_items(file, ""))

    if 2 * sum(isinstance(value, dict) for value in values.values()) > len(values):
        return _source(file, "a JSON map", lambda: json_entries(file, ""), has_keys=True)
    source = RecordSource("one JSON object", only_row)
    inner = [item for value in values.values() if isinstance(value, list) for item in value]
    if names := names_in(inner):
        source.header = names + list(values)
    return source
