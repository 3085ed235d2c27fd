"""Parquet and Arrow files as records, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.files.containers import import_extra
from uniter_data.files.records import Events, Record, RecordSource

_ROWS_AT_ONCE = 128  # few, as a row may hold a photograph


def open_arrow(path: Path, container: str) -> RecordSource:
    arrow = import_extra("pyarrow", "parquet", path)

    def batches() -> Iterator[Any]:
        with arrow.OSFile(str(path)) as file:
            if container == "parquet":
                parquet = import_extra("pyarrow.parquet", "parquet", path)
                reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                yield from reader.iter_batches(
                    _ROWS_AT_ONCE, columns=chosen(reader.schema_arrow), use_threads=False
                )
            elif file.read_at(6, 0) == b"ARROW1":
                reader = arrow.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                file.seek(0)
                yield from arrow.ipc.open_stream(file)

    def chosen(schema: Any) -> list[str]:
        if source.needed is None:
            return schema.names
        outer = {name.partition(".")[0] for name in source.needed}
        return [name for name in schema.names if name in source.needed or name in outer]

    def events() -> Events:
        number = 0
        try:
            for batch in batches():
                batch = batch.select(chosen(batch.schema))
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for fields in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        yield Record(f"{path}, row {number}", fields)
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} is cut short or damaged ({cause}). Copy it again.") from None

    source = RecordSource(f"a{' Parquet' if container == 'parquet' else 'n Arrow'} table", events)
    return source
