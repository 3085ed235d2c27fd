"""Parquet and Arrow files as records, a few rows at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from uniter_data.errors import first_line
from uniter_data.readers.containers import damaged, import_extra
from uniter_data.readers.records import Events, Record, RecordSource

_ROWS_AT_ONCE = 128  # few, as a row may hold a photograph
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def open_arrow(path: Path, container: str) -> RecordSource:
    arrow = import_extra("pyarrow", "parquet", path)
    parquet = import_extra("pyarrow.parquet", "parquet", path)

    @contextmanager
    def opened() -> Iterator[tuple[Any, Iterator[Any]]]:
        """The schema, and the batches of rows."""
        try:
            with arrow.OSFile(str(path)) as file:
                if container == "parquet":
                    reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                    yield reader.schema_arrow, _parquet_batches(reader, source)
                elif file.read_at(6, 0) == b"ARROW1":
                    reader = arrow.ipc.open_file(file)
                    yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
                else:
                    file.seek(0)
                    reader = arrow.ipc.open_stream(file)
                    yield reader.schema, _stream_batches(reader, file)
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise damaged(path, first_line(error)) from None

    def events() -> Events:
        number = 0
        with opened() as (_, batches):
            for batch in batches:
                batch = batch.select(_needed(batch.schema, source))
                batch.validate(full=True)  # wrong offsets would read beyond its memory
                types = [
                    field.with_type(_in_microseconds(arrow, field.type)) for field in batch.schema
                ]
                batch = batch.cast(arrow.schema(types), safe=False)
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for fields in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        yield Record(f"{path}, row {number}", fields)

    source = RecordSource("a Parquet table" if container == "parquet" else "an Arrow table", events)
    with opened() as (schema, _):
        source.class_names = _class_names(schema)
    return source


def _needed(schema: Any, source: RecordSource) -> list[str]:
    if source.needed is None:
        return schema.names
    outer = {name.partition(".")[0] for name in source.needed}
    return [name for name in schema.names if name in source.needed or name in outer]


def _parquet_batches(reader: Any, source: RecordSource) -> Iterator[Any]:
    rows, columns = 0, _needed(reader.schema_arrow, source)
    for batch in reader.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
        rows += len(batch)
        yield batch
    if rows != reader.metadata.num_rows:
        raise OSError(f"it has {rows:,} of {reader.metadata.num_rows:,} rows")


def _stream_batches(reader: Any, file: Any) -> Iterator[Any]:
    """Yield the batches, then check the end mark: pyarrow takes zeros or a cut for the end."""
    yield from reader
    if file.tell() != file.size() or file.read_at(8, file.size() - 8) != _END_OF_STREAM:
        raise OSError("its end is missing")


def _in_microseconds(arrow: Any, kind: Any) -> Any:
    """Change a type's nanoseconds to microseconds. Python has none, and pyarrow won't round."""

    def inner(field: Any) -> Any:
        return field.with_type(_in_microseconds(arrow, field.type))

    if "[ns" not in str(kind):
        return kind
    if arrow.types.is_struct(kind):
        return arrow.struct(map(inner, kind))
    if arrow.types.is_map(kind):
        return arrow.map_(inner(kind.key_field), inner(kind.item_field))
    if hasattr(kind, "value_field"):
        return arrow.large_list(inner(kind.value_field))
    if arrow.types.is_timestamp(kind):
        return arrow.timestamp("us", kind.tz)
    return arrow.duration("us") if arrow.types.is_duration(kind) else arrow.time64("us")


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Read each column's class names, which Hugging Face keeps in the schema."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return dict(_class_labels(features))
    return {}


def _class_labels(feature: Any, path: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yield each column with its class names. One inside an object is called `outer.inner`."""
    if isinstance(feature, list):
        yield from _class_labels(feature[0], path)
    elif not feature.keys() & {"_type", "feature"}:
        for name, inner in feature.items():
            yield from _class_labels(inner, f"{path}.{name}" if path else name)
    elif feature.get("_type") == "ClassLabel":
        yield path, list(map(str, feature["names"]))
    elif "feature" in feature:
        yield from _class_labels(feature["feature"], path)
