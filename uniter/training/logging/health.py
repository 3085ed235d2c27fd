"""Telling a spike, and a run that has diverged, from a task's noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

_REMEMBERED, _NEEDED, _SMOOTHED = 50, 10, 10  # updates
_SPIKE_DEVIATIONS, _SPIKE_NORM_FACTOR = 5, 4
# A loss near zero jumps by many times its size, and means nothing by it. So a rise must also be
# this share of the loss that the task began with.
_SPIKE_SHARE, _DIVERGED_SHARE = 0.05, 0.1
_DIVERGED_RISE, _DIVERGED_DEVIATIONS = 0.3, 2
_FIRST_DEVIATION = 0.5  # of the loss, at most

Scored = tuple[float, float]  # a mean loss, and the number of its targets


def _deviation(values: Sequence[float]) -> float:
    """The standard deviation from one update to the next. Neither trends nor spikes move it."""
    steps = [abs(later - earlier) for earlier, later in pairwise(values)]
    return 1.05 * median(steps) if len(values) >= _NEEDED else 0.0


@dataclass
class Health:
    """One dataset and task's recent updates. This is part of a run's state, and so is JSON."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)
    first_loss: float = 0.0
    first_norm: float = 0.0  # a median, as the very first is often huge
    lowest: float | None = None  # of the smoothed loss
    lowest_step: int = 0
    lowest_deviation: float = 0.0
    spiking: list[str] = field(default_factory=list)  # what the latest update spiked in

    @property
    def loss(self) -> float:
        return median(self.losses[-_SMOOTHED:])

    def add(
        self, step: int, norm: float, update: Scored, batches: Sequence[Scored]
    ) -> dict[str, float]:
        """Returns the usual value of the loss, the norm or both, if a spike in one begins here."""
        usual = self._spiking(norm, update, batches) if len(self.losses) >= _NEEDED else {}
        begins, self.spiking = usual.keys() - set(self.spiking), list(usual)
        loss, targets = update
        self.first_loss = self.first_loss if self.losses else loss
        for recent, value in ((self.losses, loss), (self.norms, norm), (self.targets, targets)):
            recent[:] = [*recent[1 - _REMEMBERED :], value]
        if len(self.norms) == _NEEDED:
            self.first_norm = median(self.norms)
        if self.lowest is None or self.loss < self.lowest:
            self.lowest, self.lowest_step = self.loss, step
            self.lowest_deviation = _deviation(self.losses)
        # The very first losses have no known noise. What follows them may be an explosion's.
        if len(self.losses) <= _NEEDED:
            most = _FIRST_DEVIATION * abs(self.lowest)
            self.lowest_deviation = min(most, _deviation(self.losses) or most)
        return usual if begins else {}

    def _spiking(self, norm: float, update: Scored, batches: Sequence[Scored]) -> dict[str, float]:
        usual, usual_norm, usual_targets = {}, median(self.norms), median(self.targets)

        def noise_of(targets: float) -> float:
            return math.sqrt(max(1, usual_targets / max(1, targets)))

        # One bad batch may be lost in a large update. Fewer targets are noisier, though.
        usual_loss, noise = self.loss, noise_of(update[1])
        rise = max((loss - usual_loss) / noise_of(targets) for loss, targets in (update, *batches))
        if rise > _SPIKE_SHARE * abs(self.first_loss) and (
            rise > _SPIKE_DEVIATIONS * _deviation(self.losses)
        ):
            usual["loss"] = usual_loss
        if norm / noise > max(_SPIKE_NORM_FACTOR * usual_norm, 2 * self.first_norm) and (
            norm - usual_norm > _SPIKE_DEVIATIONS * _deviation(self.norms)
        ):
            usual["grad_norm"] = usual_norm
        return usual

    def divergence(self) -> str | None:
        """Say how the loss has risen, if all of the last updates lie far above its lowest."""
        if self.lowest is None or len(self.losses) < _SMOOTHED // 2:
            return None
        last = self.losses[-min(_SMOOTHED, len(self.losses) // 2 + 1) :]
        needed = max(
            _DIVERGED_RISE * abs(self.lowest),
            _DIVERGED_SHARE * abs(self.first_loss),
            _DIVERGED_DEVIATIONS * self.lowest_deviation,
        )
        if min(last) - self.lowest <= needed:
            return None
        return f"rose from {self.lowest:.3g} at step {self.lowest_step:,} to {median(last):.3g}"
