"""A task of your own: tell from CLS whether a caption's words were shuffled."""

import numpy as np
import torch.nn.functional as F
from torch import nn

from uniter.tasks import DownstreamTask, Source, register_task
from uniter_data import Batch, DetectFeatTxtTokDataset, Row
from uniter_model import UniterConfig, UniterForPretraining


class Shuffled(DetectFeatTxtTokDataset):
    def row(self, index: int, seed: int) -> Row:
        random = np.random.default_rng([seed, index])  # so that a resumed run draws the same
        label = random.integers(2, size=1)
        tokens = random.permutation(self.tokens(index)) if label[0] else self.tokens(index)
        return Row(self.framed(tokens), self.regions(index), outputs=np.array([0]), targets=label)


@register_task("word_order")
class WordOrder(DownstreamTask):
    best_metric = "accuracy"

    def dataset(self, source: Source) -> Shuffled:
        return Shuffled(source.txt_db, source.img_db)

    def build_head(self, config: UniterConfig) -> nn.Module:
        return nn.Linear(config.hidden_size, 2)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict:
        scores = model.task_heads[self.name](model.uniter.encode(batch))
        return {
            "loss": F.cross_entropy(scores, batch["targets"], reduction="sum"),
            "accuracy": (scores.argmax(1) == batch["targets"]).sum(),
        }

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict:
        scores = model.task_heads[self.name](model.uniter.encode(batch)).float()
        outputs = {"shuffled": scores.softmax(1)[:, 1]}
        if "targets" in batch:  # a sentence that comes from Python has none
            outputs["accuracy"] = scores.argmax(1) == batch["targets"]
        return outputs
