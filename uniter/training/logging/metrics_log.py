"""What a run tells as it goes: metrics.jsonl, the trackers, the progress bar and the terminal."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from uniter.checkpoints.run_log import LABELS, METRICS, logged_lines, named_numbers
from uniter.config.schema import TrainingConfig
from uniter.errors import RunError
from uniter.tasks.totals import MetricTotals
from uniter.terminal import ProgressBar, say
from uniter.training.data import TaskDataset
from uniter.training.logging.meter import Meter
from uniter.training.logging.spikes import SPIKES, Spike
from uniter.training.logging.tracker_feed import Step, TrackerFeed
from uniter.training.logging.trackers import TRACKERS
from uniter_data import Vocabulary
from uniter_data.storage.staging import staged_file

_ANNOUNCED_SPIKES = 10


def _by_step(lines: Iterable[Mapping[str, Any]]) -> Iterator[Step]:
    for step, own in groupby(lines, lambda line: line["step"]):
        yield step, {name: value for line in own for name, value in named_numbers(line).items()}


def _cut_after(run: Path, name: str, step: int) -> list[dict[str, Any]]:
    kept = [line for line in logged_lines(run, name) if line["step"] <= step]
    with staged_file(run / name) as path:
        path.write_text("".join(json.dumps(line) + "\n" for line in kept))
    return kept


class MetricsLog:
    """Lines after `step` are dropped, as a resumed run is about to write them again."""

    def __init__(self, config: TrainingConfig, step: int) -> None:
        run = Path(config.output_dir)
        kept = _cut_after(run, METRICS, step)
        self._spikes = run / SPIKES
        if self._spikes.exists():
            _cut_after(run, SPIKES, step)
        self._file = (run / METRICS).open("a", buffering=1)
        self._of_this_step: list[dict[str, Any]] = []
        self._feeds = [
            TrackerFeed(name, run, asdict(config), step, _by_step(kept))
            for name in TRACKERS
            if name in config.report_to
        ]

    def write(self, line: dict[str, Any]) -> None:
        line = {name: line[name] for name in LABELS} | {
            name: value
            for name, value in line.items()
            if name not in LABELS and value is not None and math.isfinite(value)
        }
        with self._naming_failures():
            self._file.write(json.dumps(line) + "\n")
        self._of_this_step.append(line)

    def write_spike(self, line: dict[str, Any]) -> None:
        with self._naming_failures(), self._spikes.open("a") as file:
            file.write(json.dumps(line) + "\n")

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"{error.filename or self._file.name} cannot be written ({error.strerror}). Free "
                "some disk space or make it writable, and run the same command to continue."
            ) from None

    def end_step(self) -> None:
        """Trackers get a step whole or not at all, so that a resumed run knows where to go on."""
        for step in _by_step(self._of_this_step):
            for feed in self._feeds:
                feed.log(step)
        self._of_this_step.clear()

    def sync(self) -> None:
        """Flush the log to disk before a save, so that no checkpoint is ever ahead of it."""
        os.fsync(self._file.fileno())
        for feed in self._feeds:
            feed.flush()

    def close(self, is_finished: bool) -> None:
        with suppress(OSError):  # only a line whose failure has been reported is still unwritten
            self._file.close()
        if is_finished:
            self.end_step()
        for feed in self._feeds:
            feed.close(is_finished)


class Reporter:
    """A context manager that does nothing unless `is_main`."""

    def __init__(
        self, config: TrainingConfig, task_datasets: Sequence[TaskDataset], step: int, is_main: bool
    ) -> None:
        self._task_datasets, self._total = task_datasets, config.num_train_steps
        self.is_finished, self._spikes = False, 0
        self._epoch_examples = sum(len(each.dataset) for each in task_datasets)
        self._log = MetricsLog(config, step) if is_main else None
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
        common = {"examples": examples, "epoch": examples / self._epoch_examples, **figures}
        common |= meter.padding_figures()
        if "loss_scale" in figures:
            common["skipped"] = meter.skipped
        losses, weight_norms = [], meter.layer_norms.of_weights()
        for task_dataset in self._task_datasets:
            if task_dataset.name in meter.window:
                means = meter.window[task_dataset.name].means()
                own: dict[str, float] = {"task_examples": meter.examples[task_dataset.name]}
                own |= common | meter.norm_figures(task_dataset.name) | weight_norms
                self._log.write(_labels(step, "train", task_dataset) | means | own)
                losses.append(f"{task_dataset.name} {means['loss']:.3f}")
        status = f"loss {', '.join(losses)}  {figures['tokens_per_s']:,.0f} tokens/s"
        if common.get("plain_batches"):
            status += f"  {common['plain_batches']:,} batches on the plain path"
        self._bar.set_status(status)
        if not self._bar.is_drawn:
            left = timedelta(seconds=round((self._total - step) * figures["seconds_per_update"]))
            per_update = f"{examples / step:,.0f} examples/update"
            say(f"step {step}/{self._total}  {status}  {per_update}  {left} left")

    def spiked(self, spike: Spike, vocabulary: Vocabulary) -> None:
        if self._log is None:
            return
        labels = _labels(spike.update.step, "train", spike.update.task_dataset)
        self._log.write_spike(labels | spike.record(vocabulary))
        self._spikes += 1
        if self._spikes <= _ANNOUNCED_SPIKES:
            later = ", and has any later ones" if self._spikes == _ANNOUNCED_SPIKES else ""
            say(f"{spike}  ({SPIKES} names its examples{later})")

    def validated(self, step: int, task_dataset: TaskDataset, sums: MetricTotals) -> None:
        if self._log is None:
            return
        counts = {"examples": sums.counts["examples"], "targets": sums.counts["loss"]}
        self._log.write(_labels(step, "val", task_dataset) | sums.means() | counts)
        figures = "  ".join(f"{name} {mean:.4f}" for name, mean in sums.means().items())
        say(f"step {step}  validation {task_dataset.name}  {figures}")

    def end_step(self, is_finished: bool) -> None:
        self.is_finished = is_finished
        if self._log is not None:
            self._log.end_step()

    def sync(self) -> None:
        if self._log is not None:
            self._log.sync()


def _labels(step: int, split: str, task_dataset: TaskDataset) -> dict[str, Any]:
    return {
        "step": step,
        "split": split,
        "dataset": task_dataset.dataset_name,
        "task": task_dataset.task.name,
    }
