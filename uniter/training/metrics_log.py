"""What a run tells as it goes: metrics.jsonl, the trackers, the progress bar and the terminal."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from uniter.config.schema import TrainingConfig
from uniter.errors import RunError
from uniter.tasks.base import Sums
from uniter.terminal import ProgressBar, say
from uniter.training.data import TaskDataset
from uniter.training.meter import Meter
from uniter.training.tracker_feed import Step, TrackerFeed
from uniter.training.trackers import TRACKERS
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


def named_numbers(line: Mapping[str, Any]) -> dict[str, float]:
    """A line's figures, as `split/dataset/task/name`."""
    prefix = f"{line['split']}/{line['dataset']}/{line['task']}"
    return {f"{prefix}/{name}": value for name, value in line.items() if name not in _LABELS}


def _by_step(lines: Iterable[Mapping[str, Any]]) -> Iterator[Step]:
    for step, own in groupby(lines, lambda line: line["step"]):
        yield step, {name: value for line in own for name, value in named_numbers(line).items()}


class MetricsLog:
    """Lines after `step` are dropped, as a resumed run is about to write them again."""

    def __init__(self, run: Path, step: int, config: TrainingConfig | None = None) -> None:
        kept = [line for line in read_metrics(run) if line["step"] <= step]
        with staged_file(run / METRICS) as path:
            path.write_text("".join(json.dumps(line) + "\n" for line in kept))
        self._file = (run / METRICS).open("a", buffering=1)
        self._of_this_step: list[dict[str, Any]] = []
        self._feeds = [
            TrackerFeed(name, run, asdict(config) if config else {}, step, _by_step(kept))
            for name in TRACKERS
            if name in (config.report_to if config else ["tensorboard"])
        ]

    def write(self, line: dict[str, Any]) -> None:
        line = {name: line[name] for name in _LABELS} | {
            name: value
            for name, value in line.items()
            if name not in _LABELS and value is not None and math.isfinite(value)
        }
        try:
            self._file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise RunError(
                f"{self._file.name} cannot be written ({error.strerror}). Free some disk space or "
                "make it writable, and run the same command to continue."
            ) from None
        self._of_this_step.append(line)

    def end_step(self) -> None:
        """Trackers get a step whole or not at all, so that a resumed run knows where to go on."""
        for step in _by_step(self._of_this_step):
            for feed in self._feeds:
                feed.log(step)
        self._of_this_step.clear()

    def sync(self) -> None:
        """Before a save, so that no checkpoint is ever ahead of its log."""
        os.fsync(self._file.fileno())
        for feed in self._feeds:
            feed.flush()

    def close(self, is_finished: bool = True) -> None:
        with suppress(OSError):  # only a line whose failure has been reported is still unwritten
            self._file.close()
        if is_finished:
            self.end_step()
        for feed in self._feeds:
            feed.close(is_finished)


class Reporter:
    """A context manager that does nothing unless `is_main`."""

    def __init__(
        self, config: TrainingConfig, pairs: Sequence[TaskDataset], step: int, is_main: bool
    ) -> None:
        self._pairs, self._total, self.is_finished = pairs, config.num_train_steps, False
        self._log = MetricsLog(Path(config.output_dir), step, config) if is_main else None
        self._bar = ProgressBar("training", self._total, step, show=is_main, lines=False)

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__()
        if self._log is not None:
            self._log.close(self.is_finished)

    def advance(self) -> None:
        self._bar.advance()

    def trained(self, step: int, meter: Meter, figures: dict[str, float]) -> None:
        if self._log is None:
            return
        examples = sum(meter.examples.values())
        common = {"examples": examples, "grad_norm": meter.grad_norm, **figures}
        common |= meter.padding_figures()
        if "loss_scale" in figures:
            common["skipped"] = meter.skipped
        losses = []
        for pair in self._pairs:
            if pair.name in meter.window:
                means = meter.window[pair.name].means()
                own = {"task_examples": meter.examples[pair.name]}
                self._log.write(_labels(step, "train", pair) | means | own | common)
                losses.append(f"{pair.name} {means['loss']:.3f}")
        status = f"loss {', '.join(losses)}  {figures['tokens_per_s']:,.0f} tokens/s"
        if common.get("plain_batches"):
            status += f"  {common['plain_batches']:,} batches on the plain path"
        self._bar.set_status(status)
        if not self._bar.is_drawn:
            left = timedelta(seconds=round((self._total - step) * figures["seconds_per_update"]))
            per_update = f"{examples / step:,.0f} examples/update"
            say(f"step {step}/{self._total}  {status}  {per_update}  {left} left")

    def validated(self, step: int, pair: TaskDataset, sums: Sums) -> None:
        if self._log is None:
            return
        counts = {"examples": sums.counts["examples"], "targets": sums.counts["loss"]}
        self._log.write(_labels(step, "val", pair) | sums.means() | counts)
        figures = "  ".join(f"{name} {mean:.4f}" for name, mean in sums.means().items())
        say(f"step {step}  validation {pair.name}  {figures}")

    def end_step(self, is_finished: bool) -> None:
        self.is_finished = is_finished
        if self._log is not None:
            self._log.end_step()

    def sync(self) -> None:
        if self._log is not None:
            self._log.sync()


def _labels(step: int, split: str, pair: TaskDataset) -> dict[str, Any]:
    return {"step": step, "split": split, "dataset": pair.dataset_name, "task": pair.task.name}
