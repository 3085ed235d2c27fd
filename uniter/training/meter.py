"""Training's running totals, read back from the device only for a log line or a save."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from uniter.engines.base import Engine
from uniter.errors import RunError
from uniter.tasks.base import Sums
from uniter.training.step import StepResult
from uniter.training.streams import Update

_NAMED_EXAMPLES = 8


class Meter:
    def __init__(self, engine: Engine, scales_loss: bool) -> None:
        self._engine, self._scales_loss = engine, scales_loss
        self._pending: list[tuple[Update, StepResult]] = []
        self.window: dict[str, Sums] = {}  # by pair, since the last log line, over all ranks
        self.examples: dict[str, int] = {}  # by pair, since the run began
        self.skipped = 0  # updates lost to fp16 overflows
        self.grad_norm: float | None = None
        self._padding: Counter[str] = Counter()  # under static_shapes, since the run began

    def record(self, update: Update, result: StepResult) -> None:
        self._pending.append((update, result))
        self.examples[update.pair.name] = self.examples.get(update.pair.name, 0) + update.examples

    def read_back(self) -> None:
        """Every rank must call this. It raises on all of them if a loss was not finite."""
        if not self._pending:
            return
        scalars = [
            scalar.double()
            for _, result in self._pending
            for scalar in (*(v for sums in result.sums for v in sums.values()), result.grad_norm)
        ]
        numbers = iter(torch.stack(scalars).tolist())
        own: list[tuple[str, Sums]] = []
        failures = []
        for update, result in self._pending:
            if result.failure:
                failures.append((update.step, -1, result.failure))
            for number, (sums, counts) in enumerate(zip(result.sums, result.counts)):
                values = {name: next(numbers) for name in sums}
                own.append((update.pair.name, Sums(values, dict(counts))))
                if not all(map(math.isfinite, values.values())):
                    failures.append((update.step, 0, _not_finite("loss", update, number)))
            norm = next(numbers)
            if math.isfinite(norm):
                self.grad_norm = norm
            elif self._scales_loss:
                self.skipped += 1
            else:
                failures.append((update.step, 1, _not_finite("gradient", update, 0)))
        paddings = [result.padding for _, result in self._pending]
        self._pending = []

        gathered = self._engine.gather((own, paddings, min(failures, default=None)))
        if first := min((failure for *_, failure in gathered if failure), default=None):
            with self._engine.together():
                raise RunError(first[2])
        for sums_of_rank, paddings_of_rank, _ in gathered:
            for padding in paddings_of_rank:
                self._padding.update(padding)
            for name, added in sums_of_rank:
                self.window.setdefault(name, Sums()).add(added)

    def padding_figures(self) -> dict[str, float]:
        """Nothing, unless the run has static shapes."""
        if not (counts := self._padding):
            return {}
        share = counts["fillers"] / (counts["fillers"] + counts["tokens"])
        return {"plain_batches": counts["plain_batches"], "filler_share": share}

    def state_dict(self) -> dict[str, Any]:
        window = {name: asdict(sums) for name, sums in self.window.items()}
        counters = {"examples": self.examples, "skipped": self.skipped, "grad_norm": self.grad_norm}
        return {"window": window, "padding": dict(self._padding), **counters}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.window = {name: Sums(**sums) for name, sums in state["window"].items()}
        self.examples, self.skipped = dict(state["examples"]), state["skipped"]
        self.grad_norm = state["grad_norm"]
        self._padding = Counter(state.get("padding", {}))


def _not_finite(what: str, update: Update, batch_number: int) -> str:
    request = update.requests[batch_number]
    dataset = update.pair.dataset

    def has_bad_features(index: int) -> bool:
        rows = dataset.rows(request.indices[request.indices == index], request.seed)
        return any(row.regions and not row.regions.is_finite() for row in rows)

    indices = request.indices.tolist()
    culprits = list(filter(has_bad_features, indices))
    named = ", ".join(map(dataset.describe, (culprits or indices)[:_NAMED_EXAMPLES]))
    cause = "These have non-finite features" if culprits else "Among them"
    return (
        f"The {what} is not finite at step {update.step}, task {update.pair.name}, in a batch of "
        f"{len(indices)} examples. {cause}: {named}. The last good checkpoint is kept. "
        "Run `uniter check` on the data, or start a new run with a lower learning_rate."
    )
