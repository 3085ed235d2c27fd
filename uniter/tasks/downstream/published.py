"""What UNITER's six downstream tasks share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

from torch import Tensor

from uniter.config.files import validated
from uniter.config.task_keys import TaskKeys
from uniter.tasks.downstream.base import DownstreamTask
from uniter.tasks.downstream.report_hooks import Outputs
from uniter.tasks.source import Source
from uniter_data import Batch, InputError, RowDataset, TxtTokLmdb
from uniter_data.storage.task_dbs import task_of
from uniter_model import UniterForPretraining
from uniter_model.downstream.heads import UniterHead


def task_keys(*names: str) -> dict[str, tuple[type, ...]]:
    """Declare these keys as a task's `options`. TaskKeys checks their values."""
    return dict.fromkeys(names, (object,))


class PublishedTask(DownstreamTask):
    heads: ClassVar[tuple[str, ...]] = ("uniter.pooler",)
    metric_names: ClassVar[tuple[str, ...]] = ("acc",)  # outputs whose means are the metrics
    best_metric = "acc"

    def keys(self, source: Source) -> TaskKeys:
        chosen = {
            name: v
            for name, v in source.options_among(self.options).items()
            if hasattr(TaskKeys, name)
        }
        return validated(chosen, TaskKeys, f"The options of {self.name}")

    def training_keys(self, sources: Sequence[Source]) -> TaskKeys:
        if not sources:
            raise InputError(f"{self.name} is validated, but not trained. Add training data.")
        return self.keys(sources[0])

    def own_text_db(self, source: Source) -> TxtTokLmdb:
        if (found := task_of(source.txt_db)) not in (None, self.name):
            raise InputError(
                f"{source.db} is a database for {found}, not {self.name}. Check the path and "
                f"--task, or make one with `uniter prepare-task {self.name}`."
            )
        return source.txt_db

    def head(self, model: UniterForPretraining) -> UniterHead:
        return cast(UniterHead, model.task_heads[self.name])

    def scores(self, model: UniterForPretraining, batch: Batch) -> Tensor:
        return self.head(model).scores(model.uniter, batch)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch["row_lens"])}

    def for_metrics(self, outputs: Outputs) -> Outputs:
        return {name: values for name, values in outputs.items() if values.ndim == 1}

    def metrics(self, outputs: Outputs) -> dict[str, float]:
        return {name: float(outputs[name].mean()) for name in self.metric_names}

    def baseline(self, outputs: Outputs) -> Outputs | None:
        return outputs | {"acc": outputs["baseline_acc"]} if "baseline_acc" in outputs else None


def with_labels(source: Source, build: Callable[[], Any]) -> RowDataset:
    """`build`'s dataset, which has `is_labelled`. Only predicting takes the other examples."""
    dataset = build()
    if source.predicting or dataset.is_labelled.all():
        return dataset
    if not (is_labelled := dataset.is_labelled).any():
        raise InputError(f"{source.db} has no labels, so it is only for predicting. Name another.")
    source.txt_db.keep(is_labelled)
    dataset = build()
    dataset.note = f"{source.db}: {(~is_labelled).sum():,} examples without a label are left out."
    return dataset
