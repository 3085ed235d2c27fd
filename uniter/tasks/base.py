"""What a task is: its examples, its loss and its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from uniter.config.schema import TrainingConfig
from uniter.limits import check_not_empty
from uniter_data import (
    Batch,
    DetectFeatLmdb,
    ImageLmdbGroup,
    RowDataset,
    TxtTokLmdb,
    Vocabulary,
)
from uniter_model import UniterConfig, UniterForPretraining


@dataclass
class Source:
    """One `db` of a config's dataset, with the `img` that it pairs with."""

    db: Path
    img: Path | None
    training: bool
    max_txt_len: int
    images: ImageLmdbGroup
    options: dict[str, Any] = field(default_factory=dict)  # the dataset's `options`
    vocabulary: Vocabulary = field(init=False)  # the run's, set before tasks see the source

    @cached_property
    def txt_db(self) -> TxtTokLmdb:
        txt_db = TxtTokLmdb(self.db, self.max_txt_len)
        check_not_empty(txt_db)
        return txt_db

    @property
    def img_db(self) -> DetectFeatLmdb:
        assert self.img is not None, "the task must set uses_regions"
        return self.images[self.img]


class Task:
    """Subclass this, and register it under a name with `register_task`."""

    uses_regions: ClassVar[bool] = True
    masks_regions: ClassVar[bool] = False
    reads_text_db: ClassVar[bool] = True  # False where `db` names a file of the task's own
    heads: ClassVar[tuple[str, ...]] = ()  # the model's own modules that the loss goes through
    head_in_bert: ClassVar[str | None] = None  # what a BERT checkpoint calls the task's own head
    options: ClassVar[Mapping[str, tuple[type, ...]]] = {}  # of a dataset's `options`, with types

    def __init__(self, name: str, config: TrainingConfig) -> None:
        self.name, self.config = name, config

    def dataset(self, source: Source) -> RowDataset:
        raise NotImplementedError

    def chosen(self, source: Source) -> dict[str, Any]:
        """Those of the source's options that are this task's."""
        return {name: value for name, value in source.options.items() if name in self.options}

    def build_head(self, config: UniterConfig) -> nn.Module | None:
        """A new head, which is trained and saved as `model.task_heads[self.name]`."""
        return None

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        """Scalar sums over the batch's targets.

        `loss` and every name that ends in `_loss` add up to the objective; the rest are metrics.
        """
        raise NotImplementedError

    def evaluate(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        """The sums that validation reports."""
        return self.loss(model, batch)

    def counts(self, batch: Batch) -> dict[str, int]:
        """What each sum is divided by; one that is not named takes the count of `loss`."""
        return {"loss": len(batch["targets"])}

    def parameters(self, model: UniterForPretraining) -> list[nn.Parameter]:
        """What an update of this task may move, in the order of the forward pass."""
        modules = [
            model.uniter.embeddings,
            model.uniter.encoder,
            *map(model.get_submodule, self.heads),
        ]
        if self.uses_regions:
            modules.insert(1, model.uniter.img_embeddings)
        if self.name in model.task_heads:
            modules.append(model.task_heads[self.name])
        idle = None if self.masks_regions else model.uniter.img_embeddings.mask_embedding.weight
        return [p for p in nn.ModuleList(modules).parameters() if p is not idle]


def sum_over_targets(values: Tensor, batch: Batch) -> Tensor:
    """values: (N,), one for each target. The fillers of a static shape are left out."""
    return (values * batch["target_is_real"] if "target_is_real" in batch else values).sum()


def sum_over_rows(values: Tensor, batch: Batch) -> Tensor:
    """values: (B,), one for each row. The empty rows of a static shape are left out."""
    return (values * (batch["row_lens"] > 0)).sum()


def is_objective(name: str) -> bool:
    return name == "loss" or name.endswith("_loss")
