"""Image-text matching, with word-region alignment."""

from torch import Tensor

from uniter.tasks.base import Task, sum_over_targets
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, ItmDataset, RowDataset
from uniter_model import UniterForPretraining
from uniter_model.losses import alignment_loss, label_loss
from uniter_model.pretraining import match_scores


@register_task("itm")
class ItmTask(Task):
    heads = ("uniter.pooler", "itm_output")
    traits = Traits(loss_keys=("itm_neg_prob", "itm_ot_lambda"), aligns_words=True)

    def dataset(self, source: Source) -> RowDataset:
        aligns = self.config.itm_ot_lambda > 0
        return ItmDataset(
            source.txt_db, source.img_db, source.rate("itm_neg_prob", self.config), aligns
        )

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        (scores, distances), targets = match_scores(model, batch), batch["targets"]
        values = {"loss": label_loss(scores, targets), "accuracy": scores.argmax(1) == targets}
        if distances is not None:
            values["ot_loss"] = self.config.itm_ot_lambda * alignment_loss(distances, targets)
        return {name: sum_over_targets(value, batch) for name, value in values.items()}
