"""Maps of arrays as stored in image databases: msgpack-numpy's form, or a whole .npz file.

Nothing here unpickles. Decoding raises one of DECODE_ERRORS on a damaged record.
"""

import io
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgpack
import numpy as np

Arrays = dict[str, np.ndarray]
DECODE_ERRORS = (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)
MAX_RECORD_BYTES = 1 << 30
_HEADER_SLACK = 32  # a header's length varies a little with the array's shape
_SMALLEST_GAP = 8192  # reading over a smaller one is cheaper than a second request

# A name, then an array's map up to the first byte of its data, as msgpack-numpy writes it.
_ARRAY_HEADER = re.compile(
    rb"[\xa1-\xbf]\w+\x85\xc4\x02nd\xc3\xc4\x04type\xa3[<|][fiu]\d\xc4\x04kind(?:\xc4\x00|\xa0)"
    rb"\xc4\x05shape.{1,16}?\xc4\x04data(?:\xc4.|\xc5..|\xc6....)",
    re.DOTALL,
)


def encode_msgpack(arrays: Mapping[str, np.ndarray]) -> bytes:
    return msgpack.packb(
        {
            name: {
                b"nd": True,
                b"type": array.dtype.str,
                b"kind": b"",
                b"shape": array.shape,
                b"data": array.tobytes(),
            }
            for name, array in arrays.items()
        }
    )


def decode_msgpack(record: memoryview, names: Collection[str] | None = None) -> Arrays:
    """Read-only views on `record`. Given `names`, other arrays may be left out."""
    arrays = {}
    offset, seen = 1, 0
    while match := _ARRAY_HEADER.match(record, offset):
        name, dtype, shape, size = _parse_header(match.group())
        offset, seen = match.end(), seen + 1
        if names is None or name in names:
            arrays[name] = np.ndarray(shape, dtype, record, offset)
            if names is not None and len(arrays) == len(names):
                return arrays
        offset += size
    if offset == len(record) and record[0] == 0x80 + seen:
        return arrays
    return _decode_any_field_order(record)


class ArraySpan(NamedTuple):
    """The room that an array takes in a record."""

    name: str
    header_bytes: int
    row_bytes: int


def array_spans(record: memoryview) -> list[ArraySpan]:
    """List a record's arrays in order, or none if `decode_msgpack` could not view them."""
    spans, offset = [], 1
    while match := _ARRAY_HEADER.match(record, offset):
        name, dtype, shape, size = _parse_header(match.group())
        spans.append(ArraySpan(name, match.end() - offset, dtype.itemsize * math.prod(shape[1:])))
        offset = match.end() + size
    return spans if offset == len(record) else []


def likely_parts(
    spans: Sequence[ArraySpan], size: int, names: Collection[str], rows: int | None
) -> list[tuple[int, int]]:
    """Where a record of `size` bytes has the first `rows` of these arrays, if it is laid out as
    `spans` say. Each part is a first byte and an end, and holds the headers on the way too.
    """
    row_bytes = sum(span.row_bytes for span in spans)
    if not row_bytes:
        return [(0, size)]
    stored_rows = max(0, round((size - sum(span.header_bytes for span in spans)) / row_bytes))
    rows = stored_rows if rows is None else min(rows, stored_rows)
    parts, offset, unseen = [(0, 0)], 0, set(names)
    for span in spans:
        data = rows * span.row_bytes if span.name in names else 0
        first, end = offset - _HEADER_SLACK, offset + span.header_bytes + data + _HEADER_SLACK
        if first <= parts[-1][1] + _SMALLEST_GAP:
            first = parts.pop()[0]
        if first < size:
            parts.append((first, min(end, size)))
        offset += span.header_bytes + stored_rows * span.row_bytes
        unseen.discard(span.name)
        if not unseen:
            break
    return parts


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[str, np.dtype, tuple[int, ...], int]:
    unpacker = msgpack.Unpacker()
    unpacker.feed(header)
    name = unpacker.unpack()
    unpacker.read_map_header()
    fields = dict((unpacker.unpack(), unpacker.unpack()) for _ in range(4))  # noqa: C402
    dtype, shape = np.dtype(fields[b"type"]), tuple(fields[b"shape"])
    return name, dtype, shape, dtype.itemsize * math.prod(shape)


def _decode_any_field_order(record: memoryview) -> Arrays:
    arrays = {}
    for name, fields in dict(msgpack.unpackb(record, raw=True)).items():
        if isinstance(fields, dict) and fields.get(b"nd"):
            dtype = np.dtype(fields[b"type"])
            if dtype.kind not in "fiub":
                raise ValueError(f"{name.decode()!r} does not hold numbers")
            arrays[name.decode()] = np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"])
    return arrays


def encode_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def decode_npz(
    source: Path | IO[bytes], names: Collection[str] | None = None, scalars: Collection[str] = ()
) -> Arrays:
    """The arrays called `names` (default: all), less 0-d entries other than `scalars`."""
    arrays = {}
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if names is not None and name not in names:
                continue
            with archive.open(member) as file:
                shape, dtype = _read_npy_header(file)
                if not shape and name not in scalars:
                    continue
                if dtype.itemsize * math.prod(shape) > MAX_RECORD_BYTES:
                    raise ValueError(f"{name!r} is over the limit of 1 GiB for one image")
                file.seek(0)
                arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    return arrays


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return shape, dtype
