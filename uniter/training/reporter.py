"""What a run tells its user as it goes: the progress bar, the terminal lines and the logs."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from uniter.config.schema import TrainingConfig
from uniter.terminal import ProgressBar, say
from uniter.training.data import Pair
from uniter.training.meter import Meter
from uniter.training.metrics_log import MetricsLog
from uniter.training.sums import Sums


class Reporter:
    """A context manager that does nothing unless `is_main`."""

    def __init__(
        self, config: TrainingConfig, pairs: Sequence[Pair], step: int, is_main: bool
    ) -> None:
        self._pairs, self._total = pairs, config.num_train_steps
        self._log = MetricsLog(Path(config.output_dir), step) if is_main else None
        self._bar = ProgressBar("training", self._total, step, show=is_main, lines=False)

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__()
        if self._log is not None:
            self._log.close()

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

    def validated(self, step: int, pair: Pair, sums: Sums) -> None:
        if self._log is None:
            return
        counts = {"examples": sums.counts["examples"], "targets": sums.counts["loss"]}
        self._log.write(_labels(step, "val", pair) | sums.means() | counts)
        figures = "  ".join(f"{name} {mean:.4f}" for name, mean in sums.means().items())
        say(f"step {step}  validation {pair.name}  {figures}")

    def sync(self) -> None:
        if self._log is not None:
            self._log.sync()


def _labels(step: int, split: str, pair: Pair) -> dict[str, Any]:
    return {"step": step, "split": split, "dataset": pair.dataset_name, "task": pair.task.name}
