"""Masked region modelling."""

from torch import Tensor

from uniter.tasks.base import Task, sum_over_targets
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, MrcDataset, MrfrDataset, RowDataset
from uniter_model import UniterForPretraining
from uniter_model.losses import class_divergence, class_loss, likeliest_class


@register_task("mrfr")
class MrfrTask(Task):
    masks_regions = True
    traits = Traits(loss_keys=("mrm_prob",))
    options = {"mrm_prob": (object,)}  # the config's own rules check it
    heads = ("feat_regress",)

    def dataset(self, source: Source) -> RowDataset:
        return MrfrDataset(source.masking(self.config).mrm_prob, source.txt_db, source.img_db)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        return {"loss": sum_over_targets(model(batch, "mrfr").mean(1), batch)}


@register_task("mrc")
class MrcTask(Task):
    masks_regions = True
    traits = Traits(loss_keys=("mrm_prob",))
    options = {"mrm_prob": (object,)}  # the config's own rules check it
    heads = ("region_classifier",)

    def dataset(self, source: Source) -> RowDataset:
        return MrcDataset(source.masking(self.config).mrm_prob, source.txt_db, source.img_db)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        scores, labels = model(batch, "mrc", compute_loss=False), batch["targets"]
        return {
            "loss": sum_over_targets(self.region_losses(scores, labels, model.training), batch),
            "accuracy": sum_over_targets(likeliest_class(scores) == likeliest_class(labels), batch),
        }

    def region_losses(self, scores: Tensor, labels: Tensor, training: bool) -> Tensor:
        """scores, labels: (N, classes). Returns (N,)."""
        return class_loss(scores, labels)


@register_task("mrckl")
@register_task("mrc-kl")
class MrcKlTask(MrcTask):
    def region_losses(self, scores: Tensor, labels: Tensor, training: bool) -> Tensor:
        # As in UNITER, training takes the mean over classes, and validation reports their sum.
        divergence = class_divergence(scores, labels)
        return divergence.mean(1) if training else divergence.sum(1)
