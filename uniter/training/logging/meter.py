"""Training's running totals, read back from the device only for a log line or a save."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch
from toolz import interleave
from torch import nn

from uniter.distributed.base import Engine
from uniter.errors import RunError
from uniter.tasks.totals import MetricTotals
from uniter.training.logging.health import Health
from uniter.training.logging.layer_norms import LayerNorms
from uniter.training.logging.spikes import Spike
from uniter.training.step import StepResult
from uniter.training.streams import Update

_NAMED_EXAMPLES = 8


class Meter:
    def __init__(self, model: nn.Module, engine: Engine, scales_loss: bool) -> None:
        self._engine, self._scales_loss = engine, scales_loss
        self._pending: list[tuple[Update, StepResult]] = []
        self.layer_norms = LayerNorms(model)
        # Since the last log line, by dataset and task.
        self.window: dict[str, MetricTotals] = {}
        self._norms: dict[str, list[float]] = {}  # their count, sum and largest
        self._by_layer: dict[str, dict[str, float]] = {}  # of the latest gradient
        self.health: dict[str, Health] = {}
        self.examples: dict[str, int] = {}  # by dataset and task, since the run began
        self.skipped = 0  # updates lost to fp16 overflows
        self._padding: Counter[str] = Counter()  # under static_shapes, since the run began

    def record(self, update: Update, result: StepResult) -> None:
        self._pending.append((update, result))
        name = update.task_dataset.name
        self.examples[name] = self.examples.get(name, 0) + update.examples

    def read_back(self) -> list[Spike]:
        """Add the pending results to the totals, on every rank. All raise on a non-finite loss."""
        if not self._pending:
            return []
        scalars = [
            scalar.double()
            for _, result in self._pending
            for scalar in (
                *(v for sums in result.sums for v in sums.values()),
                result.norms.values[0],
            )
        ]
        numbers = iter(torch.stack(scalars).tolist())
        own: list[list[MetricTotals]] = []  # for each update, this rank's batches
        failures, norms = [], []
        for update, result in self._pending:
            own.append([])
            if result.failure:
                failures.append((update.step, -1, result.failure))
            for number, (sums, counts) in enumerate(zip(result.sums, result.counts)):
                values = {name: next(numbers) for name in sums}
                own[-1].append(MetricTotals(values, dict(counts)))
                if not all(map(math.isfinite, values.values())):
                    failures.append((update.step, 0, _not_finite("loss", update, number)))
            norms.append(next(numbers))
            if not math.isfinite(norms[-1]) and not self._scales_loss:
                failures.append((update.step, 1, _not_finite("gradient", update, 0)))
        pending, self._pending = self._pending, []
        paddings = [result.padding for _, result in pending]

        gathered = self._engine.gather((own, paddings, min(failures, default=None)))
        if first := min((failure for *_, failure in gathered if failure), default=None):
            with self._engine.together():
                raise RunError(first[2])
        for padding in (padding for _, of_rank, _ in gathered for padding in of_rank):
            self._padding.update(padding)
        spikes, latest = [], {}
        for (update, result), norm, *by_rank in zip(pending, norms, *(own for own, *_ in gathered)):
            spikes.append(self._add(update, list(interleave(by_rank)), norm))
            if math.isfinite(norm):
                latest[update.task_dataset.name] = result.norms
        self._by_layer |= {name: self.layer_norms.of_gradient(n) for name, n in latest.items()}
        return list(filter(None, spikes))

    def _add(self, update: Update, batches: list[MetricTotals], norm: float) -> Spike | None:
        """`batches` are in the order of the update's `all_requests`."""
        name, total = update.task_dataset.name, MetricTotals()
        for batch in batches:
            total.add(batch)
        self.window.setdefault(name, MetricTotals()).add(total)
        if not math.isfinite(norm):
            self.skipped += 1
            return None
        count, summed, largest = self._norms.get(name, (0, 0, 0))
        self._norms[name] = [count + 1, summed + norm, max(largest, norm)]
        whole, *parts = ((each.means()["loss"], each.counts["loss"]) for each in (total, *batches))
        if not (
            usual := self.health.setdefault(name, Health()).add(update.step, norm, whole, parts)
        ):
            return None
        level = usual.get("loss", whole[0])
        rises = [(loss - level) * math.sqrt(targets) for loss, targets in parts]
        worst = rises.index(max(rises))
        values = {"loss": whole[0], "batch_loss": parts[worst][0], "grad_norm": norm}
        return Spike(update, update.all_requests[worst], values, usual)

    def norm_figures(self, name: str) -> dict[str, float]:
        """The gradient's norms for a dataset and task, unless all of its updates overflowed."""
        if name not in self._norms:
            return {}
        count, summed, largest = self._norms[name]
        return {"grad_norm": summed / count, "grad_norm_max": largest, **self._by_layer[name]}

    def begin_window(self) -> None:
        self.window, self._norms, self._by_layer = {}, {}, {}

    @property
    def recent_loss(self) -> float | None:
        """The smoothed training loss, as a mean over the datasets and tasks."""
        return fmean(health.loss for health in self.health.values()) if self.health else None

    def padding_figures(self) -> dict[str, float]:
        """Return how much static shapes have padded, or nothing for a run without them."""
        if not (counts := self._padding):
            return {}
        share = counts["fillers"] / (counts["fillers"] + counts["tokens"])
        return {"plain_batches": counts["plain_batches"], "filler_share": share}

    def state_dict(self) -> dict[str, Any]:
        window = {name: asdict(sums) for name, sums in self.window.items()}
        return {
            "window": window,
            "norms": self._norms,
            "by_layer": self._by_layer,
            "health": {name: asdict(health) for name, health in self.health.items()},
            "padding": dict(self._padding),
            "examples": self.examples,
            "skipped": self.skipped,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.window = {name: MetricTotals(**sums) for name, sums in state["window"].items()}
        self.examples, self.skipped = dict(state["examples"]), state["skipped"]
        self._norms, self._by_layer = dict(state.get("norms", {})), dict(state.get("by_layer", {}))
        self.health = {name: Health(**own) for name, own in state.get("health", {}).items()}
        self._padding = Counter(state.get("padding", {}))


def _not_finite(what: str, update: Update, batch_number: int) -> str:
    request = update.requests[batch_number]
    dataset = update.task_dataset.dataset

    def has_bad_features(index: int) -> bool:
        rows = dataset.rows(request.indices[request.indices == index], request.seed)
        return any(row.regions and not row.regions.is_finite() for row in rows)

    indices = request.indices.tolist()
    culprits = list(filter(has_bad_features, indices))
    named = ", ".join(map(dataset.describe, (culprits or indices)[:_NAMED_EXAMPLES]))
    cause = "These have non-finite features" if culprits else "Among them"
    return (
        f"The {what} is not finite at step {update.step}, task {update.task_dataset.name}, "
        f"in a batch of {len(indices)} examples. {cause}: {named}. The last good checkpoint is "
        "kept. Run `uniter check` on the data, or start a new run with a lower learning_rate."
    )
