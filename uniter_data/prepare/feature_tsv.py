"""Region features as lines of base64, as bottom-up-attention, LXMERT and VinVL publish them."""

import base64
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from uniter_data.errors import InputError
from uniter_data.prepare.feature_arrays import image_arrays, role_of
from uniter_data.prepare.sources import ImageEvents, ImageRecord, ImageSource, Wanted, identity_of
from uniter_data.readers.image_keys import path_of
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import EMPTY, HEADER, TITLE, Broken, Passed
from uniter_data.storage.array_records import Arrays
from uniter_data.storage.origins import Origin

_MAX_LINE = 100_000_000
_HEAD_ROWS = 20
_FEWEST_DISTINCT = 6  # a few numbers may be alike by chance
_LONGEST_HEADER = 2000
_LAYOUTS = {
    2: ("VinVL", "id json"),
    3: ("Oscar", "id count features"),
    6: ("bottom-up-attention", "id width height count boxes features"),
    7: ("bottom-up-attention", "id width height count boxes features soft_labels"),
    10: ("LXMERT", "id height width classes conf attributes attribute_conf count boxes features"),
}
_FLOATS = {2: "<f2", 4: "<f4", 8: "<f8"}


def tsv_source(file: TextFile, given_dtype: str | None = None) -> ImageSource:
    """Open a TSV of features. It names no type, so float32 is assumed unless they look wrong."""
    rows = (fields for _, line in file.lines(_MAX_LINE) if (fields := _fields(line)))
    head = list(islice(rows, _HEAD_ROWS))
    layout, roles = _layout(file, head)
    dtype = given_dtype or "float32"
    if given_dtype is None and (likely := _likely_dtype(head, roles)) != dtype:
        raise InputError(
            f"The features of {file} look like {likely}, and the file does not say. Pass "
            f"--feature_dtype {likely}, or else --feature_dtype {dtype}."
        )
    widths: Counter[int] = Counter()
    for fields in head:
        with suppress(ValueError):
            widths[_arrays(fields, roles, dtype)["features"].shape[1]] += 1
    width = max(widths, key=lambda each: (widths[each], each), default=0)

    def events(wanted: Wanted) -> ImageEvents:
        ids: set[str] = set()
        columns, source, has_begun = roles, str(file.path.absolute()), False
        for number, line in file.lines(_MAX_LINE):
            fields, where = _fields(line), f"{file}, line {number}"
            if not fields:
                yield Passed(where, EMPTY)
            elif header := _header(fields):
                columns = header
                yield Passed(where, HEADER)
            elif not has_begun and len(fields) == 1 and not fields[0].isdecimal():
                yield Passed(where, TITLE, line)
            else:
                has_begun = True
                try:
                    name = _row(fields, columns)["id"]
                    if (key := path_of(name)) in ids:
                        raise InputError(f"{where} repeats the image {name!r}. Remove one of them.")
                    if wanted(number, key):
                        arrays = _arrays(fields, columns, dtype, width)
                        # These files hold the boxes that their makers chose, so all are in use.
                        count = len(arrays["features"])
                        yield ImageRecord(where, key, arrays, count, Origin(source, name))
                    ids.add(key)
                except InputError:
                    raise
                except ValueError as error:
                    yield Broken(where, str(error))

    return ImageSource(
        f"a TSV in {layout}, with features of {dtype}, {width:,} wide",
        identity_of([file.path]) + ("" if dtype == "float32" else dtype),
        None,
        events,
        is_imported=True,
        hint=f"Features were read as {dtype}, {width:,} wide; --feature_dtype names another type.",
    )


def _likely_dtype(head: Sequence[Sequence[str]], roles: Sequence[str]) -> str:
    """Guess the features' type. Read as too narrow a one, every second number is noise."""
    payloads = []
    for fields in head:
        with suppress(ValueError, KeyError):
            payloads.append(_bytes(_unpacked_row(fields, roles)["features"]))
    for size, dtype in _FLOATS.items():
        whole = [payload for payload in payloads if len(payload) % (2 * size) == 0]
        pairs = np.frombuffer(b"".join(whole), dtype).reshape(-1, 2)
        if len(pairs) and np.isfinite(pairs).all() and _are_alike(*pairs.T):
            return np.dtype(dtype).name
    return "float32"


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two (n,) are of one order of magnitude, as an extractor's numbers are."""
    bits = [np.log2(np.abs(values[values != 0]).astype(float)) for values in (first, second)]
    if min(map(len, bits)) == 0 or len(np.unique(first)) < _FEWEST_DISTINCT:
        return False
    return bool(max(map(np.std, bits)) < 3.5 and abs(bits[0].mean() - bits[1].mean()) < 2)


def _fields(line: str) -> list[str]:
    fields = [field.strip(' "') for field in line.rstrip().split("\t")]
    return fields if any(fields) else []


def _header(fields: Sequence[str]) -> list[str] | None:
    if sum(map(len, fields)) > _LONGEST_HEADER:
        return None
    roles = [role_of(field) or field for field in fields]
    return roles if "features" in roles and len(roles) > 1 else None


def _layout(file: TextFile, head: Sequence[Sequence[str]]) -> tuple[str, list[str]]:
    if roles := next(filter(None, map(_header, head)), None):
        has_boxes = "boxes" in roles or "norm_bb" in roles
        if "id" not in roles or (not has_boxes and len(roles) > 3):
            raise InputError(
                f"{file}: its header lacks a column. Call them image_id, image_w, image_h, "
                "num_boxes, boxes and features, in any order."
            )
        return "the layout of its header", roles
    sizes = Counter(
        len(row)
        for row in head
        if len(row) > 3 or row[-1][:2] == '{"' or (row[1:2] and row[1].isdecimal())
    )
    if size := max(sizes.keys() & _LAYOUTS, key=lambda each: (sizes[each], each), default=0):
        name, names = _LAYOUTS[size]
        return f"the {name} layout", names.split()
    raise InputError(
        f"{file} is not a TSV of features, which has a header, or 6 or 7 columns "
        "(bottom-up-attention), 10 (LXMERT) or 2 (VinVL). Name such a file, or a folder of "
        "photographs or .npz files."
    )


def _row(fields: Sequence[str], roles: Sequence[str]) -> dict[str, str]:
    if len(fields) != len(roles):
        raise ValueError(f"it has {len(fields)} fields, not {len(roles)}")
    row = dict(zip(roles, fields))
    if not row.get("id"):
        raise ValueError("it has no image id")
    return row


def _arrays(fields: Sequence[str], roles: Sequence[str], dtype: str, width: int = 0) -> Arrays:
    """Decode one line's arrays. Features narrower than `width` mean that it was cut short."""
    row = _unpacked_row(fields, roles)
    boxes = next((_bytes(row[role]) for role in ("boxes", "norm_bb") if role in row), None)
    count = int(float(row["count"]) % 2**31) if "count" in row else len(boxes or b"") // 16
    if count < 1:
        raise ValueError("its number of boxes must be positive")
    named: dict[str, object] = {
        role: float(row[role]) for role in ("width", "height") if role in row
    }
    features = _floats(_bytes(row["features"]), count, np.dtype(dtype).newbyteorder("<"))
    if boxes is None:  # the last 6 numbers of each region are its box
        features, named["norm_bb"] = features[:, :-6], features[:, -6:]
    elif "boxes" in row:
        named["boxes"] = _floats(boxes, count, _FLOATS.get(len(boxes) // (4 * count), "<f4"))
    else:
        named["norm_bb"] = _floats(boxes, count, "<f4")
    if features.shape[1] < max(width, 1):
        raise ValueError(f"it is cut short: its features are {features.shape[1]} wide, not {width}")
    if "conf" in row:
        conf = _bytes(row["conf"])
        named["conf"] = _floats(conf, count, _FLOATS.get(len(conf) // count, "<f4"))
        if len(conf) // count not in _FLOATS:
            raise ValueError("it has not one confidence for each box")
    if "soft_labels" in row:
        named["soft_labels"] = _probabilities(_bytes(row["soft_labels"]), count, dtype)
    return image_arrays({**named, "features": features})


def _unpacked_row(fields: Sequence[str], roles: Sequence[str]) -> dict[str, str]:
    """Return a line's fields by role, and unpack the JSON object that holds VinVL's."""
    row = _row(fields, roles)
    if "json" not in row and not row["features"].startswith("{"):
        return row
    try:
        content = json.loads(row.get("json") or row["features"])
        return {"count": str(content["num_boxes"]), "features": str(content["features"])}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError("it is not a JSON object with num_boxes and features") from None


def _bytes(text: str) -> bytes:
    # Python 3 writers often leave the b'...' of a bytes object around the text.
    return base64.b64decode(text[2:-1] if text.startswith("b'") else text, validate=True)


def _floats(payload: bytes, count: int, dtype: np.dtype | str) -> np.ndarray:
    """Decode `payload` as an array of `count` rows."""
    if not payload or len(payload) % (count * np.dtype(dtype).itemsize):
        raise ValueError(f"{len(payload):,} bytes are no {count} rows of {np.dtype(dtype).name}")
    return np.frombuffer(payload, dtype).reshape(count, -1)


def _probabilities(payload: bytes, count: int, dtype: str) -> np.ndarray:
    """Decode class probabilities as float32 if they then sum to 1, and else as `dtype`."""
    if dtype != "float32" and len(payload) % (4 * count) == 0:
        single = _floats(payload, count, "<f4")
        if np.allclose(single.sum(1), 1, atol=0.05):
            return single
    return _floats(payload, count, dtype)
