"""Masked language modelling."""

from torch import Tensor

from uniter.tasks.base import Source, Task
from uniter.tasks.registry import register_task
from uniter_data import Batch, BlindMlmDataset, MlmDataset, RowDataset
from uniter_model import UniterForPretraining
from uniter_model.objectives import word_loss


class WordTask(Task):
    """Any task whose targets are tokens, predicted through the MLM head."""

    heads = ("cls",)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        loss, correct = word_loss(model, batch)
        return {"loss": loss.sum(), "accuracy": correct.sum()}


@register_task("mlm")
class MlmTask(WordTask):
    def dataset(self, source: Source) -> RowDataset:
        return MlmDataset(source.txt_db, source.img_db, self.config.mlm_prob)


@register_task("blind_mlm")
class BlindMlmTask(WordTask):
    uses_regions = False

    def dataset(self, source: Source) -> RowDataset:
        return BlindMlmDataset(source.txt_db, self.config.mlm_prob)
