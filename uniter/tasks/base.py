"""What a task is: its examples, its loss and its metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast

from torch import Tensor, nn

from uniter.config.schema import TrainingConfig
from uniter.execution.limits import check_not_empty
from uniter.execution.loop import Results
from uniter_data import (
    Batch,
    DetectFeatLmdb,
    ImageLmdbGroup,
    RowDataset,
    TxtTokLmdb,
    Vocabulary,
)
from uniter_data.errors import InputError
from uniter_data.storage.joined_images import JoinedImages, image_folders
from uniter_data.storage.task_dbs import is_vcr, open_captions
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.weights import State

OpenText = Callable[[Path, int], TxtTokLmdb]  # from a folder and max_txt_len


@dataclass
class Source:
    """One `db` of a config's dataset, with the `img` that it pairs with."""

    db: Path
    img: Path | None
    training: bool
    max_txt_len: int
    images: ImageLmdbGroup
    options: dict[str, Any] = field(default_factory=dict)  # the dataset's `options`
    positions: int | None = None  # the model's, where longer text is to be cut
    predicting: bool = False  # for `predict`, where labels may be absent or new
    open_text: OpenText | None = None  # by default, as captions
    vocabulary: Vocabulary = field(init=False)  # the run's, set before tasks see the source

    @cached_property
    def txt_db(self) -> TxtTokLmdb:
        txt_db = (self.open_text or open_captions)(self.db, self.max_txt_len)
        check_not_empty(txt_db)
        if self.positions is not None:
            txt_db.cut_to(self.positions - 2)
        return txt_db

    @property
    def img_dbs(self) -> list[DetectFeatLmdb]:
        """One, or the two of "annotated;detected"."""
        assert self.img is not None, "the task must set uses_regions"
        return [self.images[folder] for folder in image_folders(self.img)]

    @property
    def img_db(self) -> DetectFeatLmdb:
        if is_vcr(self.db):
            return cast(DetectFeatLmdb, JoinedImages(self.img_dbs, self.txt_db.image_index[0][0]))
        if len(self.img_dbs) != 1:
            raise InputError(
                f"{self.img} names two folders, which only VCR's data takes. Name one."
            )
        return self.img_dbs[0]


class Task:
    """Subclass this, and register it under a name with `register_task`."""

    uses_regions: ClassVar[bool] = True
    masks_regions: ClassVar[bool] = False
    reads_text_db: ClassVar[bool] = True  # False where `db` names a file of the task's own
    heads: ClassVar[tuple[str, ...]] = ()  # the model's own modules that the loss goes through
    head_in_bert: ClassVar[str | None] = None  # what a BERT checkpoint calls the task's own head
    head_parts: ClassVar[tuple[str, ...]] = ()  # its head's names at the top of UNITER's files
    text_db_class: ClassVar[type[TxtTokLmdb] | None] = None  # where its database is no plain one
    counts_examples: ClassVar[tuple[str, ...]] = ()  # `finetune`'s batch sizes that are not tokens
    options: ClassVar[Mapping[str, tuple[type, ...]]] = {}  # of a dataset's `options`, with types
    cuts_long_text: ClassVar[bool] = False  # to the model's positions, in place of refusing it
    best_metric = "loss"  # of validation's figures, the one that picks the best checkpoint
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)
    # What the data decides of the head, such as its labels. It is JSON, and kept in checkpoints.
    head_settings: Mapping[str, Any] = {}

    def __init__(self, name: str, config: TrainingConfig) -> None:
        self.name, self.config = name, config

    @property
    def predicts_words(self) -> bool:
        return "cls" in self.heads

    @property
    def predicts_region_classes(self) -> bool:
        return "region_classifier" in self.heads

    def needs_regions(self, options: Mapping[str, Any]) -> bool:
        """For a dataset with these options."""
        return self.uses_regions

    def fit_head_settings(self, sources: Sequence[Source]) -> Mapping[str, Any]:
        """`head_settings`, from the training data. This comes before `dataset`."""
        return {}

    @classmethod
    def finetuning_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """A `finetune` config's values, with this task's own defaults."""
        return dict(values)

    @classmethod
    def settings_of_head(cls, head: State, weights: State, file: Path) -> Mapping[str, Any] | None:
        """For the `head_parts` among a bare file's `weights`; None if they are another task's."""
        return None

    def fits_head(self, settings: Mapping[str, Any]) -> bool:
        """Whether a head that was trained with these settings can be trained on."""
        return settings == self.head_settings

    def adapt_model(self, model: UniterForPretraining) -> None:
        """Once a run's first weights are loaded, as to call `model.grow_embeddings`."""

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

    def read_for_validation(self, model: UniterForPretraining, batch: Batch) -> Any:
        values = {name: float(value) for name, value in self.evaluate(model, batch).items()}
        return Sums(values, dict(self.counts(batch)))

    def sum_up_validation(self, results: Results) -> "Sums":
        total = Sums(counts={"examples": sum(len(indices) for indices, _ in results.batches)})
        for _, sums in results.batches:
            total.add(sums)
        return total

    def validation_score(self, figures: Mapping[str, float]) -> float:
        """The higher, the better."""
        name = self.best_metric if self.best_metric in figures else "loss"
        return -figures[name] if name in self.lower_is_better else figures[name]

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
        if self.needs_regions(self.head_settings):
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


def divisor(counts: Mapping[str, Any], name: str) -> Any:
    return max(counts.get(name, counts["loss"]), 1)


@dataclass
class Sums:
    values: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, other: "Sums") -> None:
        for own, added in ((self.values, other.values), (self.counts, other.counts)):
            for name, value in added.items():
                own[name] = own.get(name, 0) + value

    def means(self) -> dict[str, float]:
        """`loss` becomes the whole objective."""
        means = {name: value / divisor(self.counts, name) for name, value in self.values.items()}
        return means | {"loss": sum(mean for name, mean in means.items() if is_objective(name))}
