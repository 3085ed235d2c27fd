"""A run folder as an object: its config, its metrics and its model."""

import math
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from uniter.checkpoints.folder import RECORD, best_checkpoints, checkpoints_of, step_of
from uniter.checkpoints.run_log import logged_lines, named_numbers, read_metrics
from uniter.config.records import is_record, keys_to_repeat, recorded_keys
from uniter.inference.model import Model, load
from uniter.outputs import METRICS as TEST_METRICS
from uniter.training.recorded import ValidationRecord
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map
from uniter_data.storage.versions import check_format_version

Line = dict[str, Any]


class RunSummary:
    """A run's config and final figures, without its log. `on_line` sees each current line once."""

    def __init__(
        self, path: str | os.PathLike[str], on_line: Callable[[Line], None] = lambda line: None
    ) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / RECORD).is_file():
            raise InputError(
                f"{self.path} is not a run, as it has no {RECORD}. Name an output_dir."
            )
        record = read_json_map(self.path / RECORD)
        check_format_version(record, self.path)
        if not is_record(record):
            raise InputError(f"{self.path / RECORD} is not a run's. Name an output_dir.")
        self.config: dict[str, Any] = recorded_keys(record)
        # Those that the run worked out from other keys.
        self.derived_keys = self.config.keys() - keys_to_repeat(record).keys()
        self.fixed_settings: dict[str, Any] = record["outcome"]
        self.step, self.validation = 0, ValidationRecord.read(record)
        best = best_checkpoints(checkpoints_of(self.path), "score")
        stands_for = step_of(best[0]) if best else math.inf
        finals: dict[tuple[str, ...], Line] = {}
        for line in logged_lines(self.path):
            self.step = max(self.step, line["step"])
            if self._is_current(line):
                on_line(line)
                if line["step"] <= stands_for:
                    finals.setdefault((line["split"], line["dataset"], line["task"]), {}).update(
                        line
                    )
        self.metrics = {n: v for line in finals.values() for n, v in named_numbers(line).items()}
        if (tested := self.path / "test" / TEST_METRICS).is_file():
            figures = read_json_map(tested).items()
            self.metrics |= {f"test/{n}": v for n, v in figures if isinstance(v, float)}

    def _is_current(self, line: Line) -> bool:
        """A validation is not, if its data has since been changed."""
        return line["split"] != "val" or line["step"] > self.validation.since


class Run(RunSummary):
    """`history` has the lines of metrics.jsonl, and `metrics` each figure's value for `model`.

    A figure is named `split/dataset/task/name`; those of a fine-tuning run's test `test/name`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.history = read_metrics(self.path)
        self._folder = self.path.resolve()  # a notebook may change its directory

    @property
    def current_history(self) -> list[dict[str, Any]]:
        return list(filter(self._is_current, self.history))

    @cached_property
    def model(self) -> Model:
        """What `uniter.load` makes of the run: its best checkpoint if fine-tuned, else its last."""
        return load(self._folder)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, step={self.step})"
