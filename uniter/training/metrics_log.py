"""metrics.jsonl and TensorBoard."""

import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from uniter.errors import RunError
from uniter_data.storage.staging import staged_file

METRICS = "metrics.jsonl"
_LABELS = ("step", "split", "dataset", "task")


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """Whole lines only: a kill may have cut the last one, and a power cut left NULs for any."""
    path = run / METRICS
    whole = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""
    lines = []
    for text in re.split(rb"[\n\0]+", whole):
        with suppress(ValueError):
            if isinstance(line := json.loads(text), dict) and line.keys() >= set(_LABELS):
                lines.append(line)
    return lines


class MetricsLog:
    """Lines after `step` are dropped, as a resumed run is about to write them again."""

    def __init__(self, run: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        kept = [line for line in read_metrics(run) if line["step"] <= step]
        with staged_file(run / METRICS) as path:
            path.write_text("".join(json.dumps(line) + "\n" for line in kept))
        self._file = (run / METRICS).open("a", buffering=1)
        self._board = SummaryWriter(str(run / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def write(self, line: dict[str, Any]) -> None:
        numbers = {
            name: value
            for name, value in line.items()
            if name not in _LABELS and value is not None and math.isfinite(value)
        }
        try:
            self._file.write(json.dumps({name: line[name] for name in _LABELS} | numbers) + "\n")
        except OSError as error:
            raise RunError(
                f"{self._file.name} cannot be written ({error.strerror}). Free some disk space or "
                "make it writable, and run the same command to continue."
            ) from None
        for name, value in numbers.items():
            tag = f"{line['split']}/{line['dataset']}/{line['task']}/{name}"
            self._board.add_scalar(tag, value, line["step"])

    def sync(self) -> None:
        """Before a save, so that no checkpoint is ever ahead of its log."""
        os.fsync(self._file.fileno())
        self._board.flush()

    def close(self) -> None:
        with suppress(OSError):  # only a line whose failure has been reported is still unwritten
            self._file.close()
        self._board.close()
