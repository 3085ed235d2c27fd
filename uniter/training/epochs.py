"""From epochs to updates, and from updates to passes over the data."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from uniter.config.schema import TrainingConfig
from uniter.training.data import TaskDataset
from uniter_data.batching.plan import plan_batches

_PLANNED_EXAMPLES = 500_000  # a larger dataset is judged by a sample
_MANY_PASSES = 200


def counted_epochs(
    config: TrainingConfig,
    world_size: int,
    open_train: Callable[[], Sequence[TaskDataset]],
    record: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Work out the keys that are given in epochs. A run that has begun keeps its own count."""
    given = config.given.keys
    validates_each_epoch = config.validates_each_epoch and "valid_steps" not in given
    if not (config.num_train_epochs or validates_each_epoch):
        return {}
    train = open_train()
    in_an_update = draw_shares(train) @ _examples_in_an_update(config, train, world_size)
    epoch = round(sum(len(each.dataset) for each in train) / in_an_update, 9)
    counted: dict[str, Any] = {}
    if config.num_train_epochs:
        counted["num_train_steps"] = math.ceil(config.num_train_epochs * epoch)
    if validates_each_epoch:
        counted["valid_steps"] = math.ceil(epoch)
    earlier = record["config"] if record else {}
    if config.num_train_epochs and earlier.get("num_train_epochs") == config.num_train_epochs:
        kept = ["num_train_steps", *(["valid_steps"] if config.early_stopping else [])]
        counted |= {name: earlier[name] for name in kept if name in counted}
    if validates_each_epoch and "save_steps" not in given:
        counted["save_steps"] = counted["valid_steps"]
    return counted


def draw_shares(train: Sequence[TaskDataset]) -> np.ndarray:
    """The share of the updates that each gets."""
    weights = np.array([each.weight for each in train])
    return weights / weights.sum()


def _examples_in_an_update(
    config: TrainingConfig, train: Sequence[TaskDataset], world_size: int
) -> np.ndarray:
    """For each, the mean number of examples in one of its updates, over all ranks."""
    in_a_batch, budget = [], config.train_batch_size
    for each in train:
        if len(sizes := each.sizes(0)) > _PLANNED_EXAMPLES:
            sizes = sizes[np.random.default_rng(0).integers(len(sizes), size=_PLANNED_EXAMPLES)]
        batches = plan_batches(sizes.clip(max=budget), budget, 0, each.by_count)
        in_a_batch.append(max(1, len(sizes)) / max(1, len(batches)))
    return np.array(in_a_batch) * config.batches_in_an_update(world_size)


def passes_in_words(
    config: TrainingConfig, train: Sequence[TaskDataset], world_size: int
) -> Iterator[tuple[str, str | None]]:
    """For each dataset and task, a line on how often it is seen, and any warning about that."""
    updates = draw_shares(train) * config.num_train_steps
    for each, own, examples in zip(
        train, updates, _examples_in_an_update(config, train, world_size)
    ):
        passes = own * examples / len(each.dataset)
        shown = f"{passes:,.0f}" if passes >= 100 else f"{passes:.3g}"
        line = f"{each.name}: {len(each.dataset):,} examples, {examples:,.0f} in an update"
        warning = (
            f"The run would see each example of {each.name} {shown} times, and is likely to learn "
            "them by heart. Lower num_train_steps, or set num_train_epochs."
        )
        is_many = passes > _MANY_PASSES and not config.num_train_epochs
        yield f"{line}, {shown} passes in {own:,.0f} updates", warning if is_many else None
