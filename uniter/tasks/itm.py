"""Image-text matching, with word-region alignment."""

import torch.nn.functional as F
from torch import Tensor

from uniter.tasks.base import Source, Task
from uniter.tasks.registry import register_task
from uniter_data import Batch, ItmDataset, RowDataset
from uniter_model import UniterForPretraining
from uniter_model.objectives import match_scores


@register_task("itm")
class ItmTask(Task):
    heads = ("uniter.pooler", "itm_output")

    def dataset(self, source: Source) -> RowDataset:
        aligns = self.config.itm_ot_lambda > 0
        return ItmDataset(source.txt_db, source.img_db, self.config.itm_neg_prob, aligns)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        (scores, distances), targets = match_scores(model, batch), batch["targets"]
        sums = {
            "loss": F.cross_entropy(scores, targets, reduction="sum"),
            "accuracy": (scores.argmax(1) == targets).sum(),
        }
        if distances is not None:
            sums["ot_loss"] = self.config.itm_ot_lambda * (distances * (2 * targets - 1)).sum()
        return sums
