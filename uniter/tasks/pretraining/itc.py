"""Image-text contrast: the encoder reads a caption or an image alone, and gives it a vector."""

from typing import cast

from torch import Tensor, nn

from uniter.tasks.base import OTHER_BATCHES, Task
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, RowDataset
from uniter_data.datasets.pretraining.itc import ItcDataset
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.contrast import ContrastHead, Pairs, contrastive_loss, row_means


@register_task("itc")
class ItcTask(Task):
    traits = Traits(loss_keys=("val_batch_size",), compares_batches=True)

    def dataset(self, source: Source) -> RowDataset:
        return ItcDataset(source.txt_db, source.img_db)

    def build_head(self, config: UniterConfig) -> nn.Module:
        return ContrastHead(config.hidden_size)

    def shared_values(self, model: UniterForPretraining, batch: Batch) -> Pairs:
        means = row_means(model.uniter.encode(batch), batch["row_lens"])
        head = model.task_heads[self.name]
        texts, images = head(means[::2], is_image=False), head(means[1::2], is_image=True)
        return Pairs(texts, images, batch["image_ids"][::2])

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        others = (batch := batch.copy()).pop(OTHER_BATCHES, None)
        scale = cast(ContrastHead, model.task_heads[self.name]).scale
        own = self.shared_values(model, batch)
        loss, hits = contrastive_loss(own, others and Pairs(*others), scale)
        return {"loss": loss, "accuracy": hits}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch["row_lens"]) // 2}
