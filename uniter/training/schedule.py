"""The learning rate of each update."""

import math
import re
from pathlib import Path

from uniter.config.schema import TrainingConfig
from uniter_data import InputError

_FINAL_RATE = 1e-8  # UNITER's rate where the linear decay reaches zero


def learning_rate(step: int, peak: float, warmup: int, total: int) -> float:
    """The rate of update `step`, counted from 1, under the linear decay."""
    if step <= warmup:
        return peak * step / warmup
    return max(peak * (total - step) / (total - warmup), min(peak, _FINAL_RATE))


def rate_at(step: int, config: TrainingConfig) -> float:
    peak, warmup, total = config.learning_rate, config.warmup_steps or 0, config.num_train_steps
    if step <= warmup or config.decay == "linear":
        return learning_rate(step, peak, warmup, total)
    if config.decay == "cosine":
        share = (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
        return max(peak * share, min(peak, _FINAL_RATE))
    start = decay_start(config)
    return peak if start is None or step <= start else learning_rate(step, peak, start, total)


def decay_start(config: TrainingConfig) -> int | None:
    """Under `wsd`, the last update at the full rate."""
    if config.decay != "wsd":
        return None
    if config.branch_from:
        return branch_step(config.branch_from)
    total = config.num_train_steps
    return min(total, max(config.warmup_steps or 0, total - round(config.decay_share * total)))


def branch_step(checkpoint: str) -> int:
    if not (match := re.fullmatch(r"step_(\d+)", Path(checkpoint).name)):
        raise InputError(
            f"branch_from is {checkpoint}. Name one of a run's checkpoints, as in "
            "RUN/checkpoints/step_1000."
        )
    return int(match[1])
