"""Reading the log that a run keeps beside its checkpoints."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"
LABELS = ("step", "split", "dataset", "task")
_LABEL_SET = set(LABELS)


def logged_lines(run: Path, name: str = METRICS) -> Iterator[dict[str, Any]]:
    """Yield the whole lines. A kill may have cut the last one, and a power cut may leave NULs."""
    with suppress(FileNotFoundError, NotADirectoryError), (run / name).open("rb") as file:
        for text in (text for line in file if line[-1:] == b"\n" for text in line.split(b"\0")):
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if isinstance(line, dict) and line.keys() >= _LABEL_SET:
                yield line


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return list(logged_lines(run))


def named_numbers(line: Mapping[str, Any]) -> dict[str, float]:
    """A line's figures, as `split/dataset/task/name`."""
    prefix = f"{line['split']}/{line['dataset']}/{line['task']}"
    return {f"{prefix}/{name}": value for name, value in line.items() if name not in LABELS}
