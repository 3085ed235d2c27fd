"""What a task must say: its examples, its head, its loss and its metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from toolz import unique
from torch import Tensor, nn

from uniter.config.schema import TrainingConfig
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, InputError, RowDataset
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.pretraining import HEADS

OTHER_BATCHES = "other_batches"


class Task:
    """Subclass this, and register it under a name with `register_task`."""

    uses_regions: ClassVar[bool] = True
    masks_regions: ClassVar[bool] = False
    heads: ClassVar[tuple[str, ...]] = ()  # the model's own heads that the loss goes through
    options: ClassVar[Mapping[str, tuple[type, ...]]] = {}  # a dataset's options, with their types
    counts_examples: ClassVar[tuple[str, ...]] = ()  # `finetune`'s batch sizes that are not tokens
    best_metric = "loss"  # the figure of validation that picks the best checkpoint
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)
    traits: ClassVar[Traits] = Traits()
    # What the data decides of the head, such as its labels. It is JSON, and kept in checkpoints.
    head_settings: Mapping[str, Any] = {}

    def __init__(self, name: str, config: TrainingConfig) -> None:
        self.name, self.config = name, config
        self.unknown_token = -1  # the id of [UNK] in the run, which is never a right answer

    @classmethod
    def finetuning_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a `finetune` config's values, with this task's own defaults added."""
        return dict(values)

    def needs_regions(self, options: Mapping[str, Any]) -> bool:
        """Whether a dataset with these options needs images."""
        return self.uses_regions

    def fit_head_settings(self, sources: Sequence[Source]) -> Mapping[str, Any]:
        """Derive `head_settings` from the training data. This is called before `dataset`."""
        return {}

    def dataset(self, source: Source) -> RowDataset:
        raise NotImplementedError

    def build_head(self, config: UniterConfig) -> nn.Module | None:
        """Return a new head, which is trained and saved as `model.task_heads[self.name]`."""
        return None

    def adapt_model(self, model: UniterForPretraining) -> None:
        """Change the network in place, after a run's initial weights and before its own."""

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        """Return scalar sums over the batch's targets.

        `loss` and every name that ends in `_loss` add up to the objective; the rest are metrics.
        """
        raise NotImplementedError

    def shared_values(self, model: UniterForPretraining, batch: Batch) -> Sequence[Tensor]:
        """With `traits.compares_batches`: tensors (B, ...) that the update's other batches need.

        `loss` then finds those of all ranks' other batches, joined, in `batch[OTHER_BATCHES]`.
        """
        raise NotImplementedError

    def counts(self, batch: Batch) -> dict[str, int]:
        """Return what each sum is divided by. One that is not named takes the count of `loss`."""
        return {"loss": len(batch["targets"])}


def predicts_words(task: Task) -> bool:
    return any(head.split(".")[0] == "cls" for head in task.heads)


def trained_parameters(task: Task, model: UniterForPretraining) -> list[nn.Parameter]:
    """What an update of this task may move, in about the order of the forward pass."""
    regions = model.uniter.img_embeddings
    idle = [] if task.masks_regions else list(regions.mask_embedding.parameters())
    if not task.needs_regions(task.head_settings):
        idle = list(regions.parameters())
    try:
        heads = nn.ModuleList(map(model.get_submodule, task.heads))
    except AttributeError:
        raise InputError(
            f"`heads` of the task {task.name} is {task.heads!r}. Make it a tuple of the model's "
            f'heads, which are {", ".join(HEADS)}. A task that predicts words needs ("cls",).'
        ) from None
    if task.name in model.task_heads:
        heads.append(model.task_heads[task.name])
    idle_ids = set(map(id, idle))
    shared = (p for p in model.shared_parameters() if id(p) not in idle_ids)
    return list(unique([*shared, *heads.parameters()], key=id))


def sum_over_targets(values: Tensor, batch: Batch) -> Tensor:
    """values: (N,), one for each target. The fillers of a static shape are left out."""
    return (values * batch["target_is_real"] if "target_is_real" in batch else values).sum()


def sum_over_rows(values: Tensor, batch: Batch) -> Tensor:
    """values: (B,), one for each row. The empty rows of a static shape are left out."""
    return (values * (batch["row_lens"] > 0)).sum()


def is_objective(name: str) -> bool:
    return name == "loss" or name.endswith("_loss")


def divisor(counts: Mapping[str, Any], name: str) -> Any:
    return max(counts.get(name, counts["loss"]), 1)
