"""A run folder as an object: its config, its metrics and its model."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from uniter.checkpoints.folder import RECORD
from uniter.evaluation.prediction_files import METRICS as TEST_METRICS
from uniter.inference.model import Model, load
from uniter.training.metrics_log import named_numbers, read_metrics
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map
from uniter_data.storage.versions import check_format_version


class Run:
    """`history` has the lines of metrics.jsonl, and `metrics` the last value of each figure.

    A figure is named `split/dataset/task/name`; those of a fine-tuning run's test `test/name`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / RECORD).is_file():
            raise InputError(
                f"{self.path} is not a run, as it has no {RECORD}. Name an output_dir."
            )
        record = read_json_map(self.path / RECORD)
        check_format_version(record, self.path)
        if not all(isinstance(record.get(key), dict) for key in ("config", "outcome")):
            raise InputError(f"{self.path / RECORD} is not a run's. Name an output_dir.")
        self.config: dict[str, Any] = record["config"]
        self.fixed_settings: dict[str, Any] = record["outcome"]
        self.history = read_metrics(self.path)
        self.step: int = max((line["step"] for line in self.history), default=0)
        self.metrics = {n: v for line in self.history for n, v in named_numbers(line).items()}
        if (tested := self.path / "test" / TEST_METRICS).is_file():
            figures = read_json_map(tested).items()
            self.metrics |= {f"test/{n}": v for n, v in figures if isinstance(v, float)}
        self._folder = self.path.resolve()  # a notebook may change its directory

    @cached_property
    def model(self) -> Model:
        """What `uniter.load` makes of the run: its best checkpoint if fine-tuned, else its last."""
        return load(self._folder)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, step={self.step})"
