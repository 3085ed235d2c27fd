"""Image-text matching, with word-region alignment."""

from torch import Tensor

from uniter.tasks.base import Source, Task, sum_over_targets
from uniter.tasks.registry import register_task
from uniter_data import Batch, ItmDataset, RowDataset
from uniter_model import UniterForPretraining
from uniter_model.objectives import alignment_loss, label_loss, match_scores


@register_task("itm")
class ItmTask(Task):
    heads = ("uniter.pooler", "itm_output")

    def dataset(self, source: Source) -> RowDataset:
        aligns = self.config.itm_ot_lambda > 0
        return ItmDataset(source.txt_db, source.img_db, self.config.itm_neg_prob, aligns)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        (scores, distances), targets = match_scores(model, batch), batch["targets"]
        values = {"loss": label_loss(scores, targets), "accuracy": scores.argmax(1) == targets}
        if distances is not None:
            values["ot_loss"] = self.config.itm_ot_lambda * alignment_loss(distances, targets)
        return {name: sum_over_targets(value, batch) for name, value in values.items()}
