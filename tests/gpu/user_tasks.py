"""A plugin whose losses know nothing of fillers, each in another way."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from uniter.tasks import Task, register_task, sum_over_targets
from uniter_data import DetectFeatTxtTokDataset, Row


class Parity(DetectFeatTxtTokDataset):
    def row(self, index, seed):
        tokens = self.tokens(index)
        label = np.array([len(tokens) % 2])
        return Row(self.framed(tokens), self.regions(index), np.array([0]), label)


class Classifies(Task):
    def dataset(self, source):
        return Parity(source.txt_db, source.img_db)

    def build_head(self, config):
        return nn.Linear(config.hidden_size, 2)

    def scores(self, model, batch):
        return model.task_heads[self.name](model.uniter.encode(batch))

    def loss(self, model, batch):
        scores = self.scores(model, batch)
        return {"loss": F.cross_entropy(scores, batch["targets"], reduction="sum")}


@register_task("aware")
class Aware(Classifies):
    heads = ("itm_output",)  # declared, and never used: it must not decay

    def loss(self, model, batch):
        errors = self.scores(model, batch)[:, 0] - batch["targets"]
        return {"loss": sum_over_targets(errors.square(), batch)}


@register_task("squared")
class Squared(Classifies):
    def loss(self, model, batch):
        return {"loss": (self.scores(model, batch)[:, 0] - batch["targets"]).square().sum()}


@register_task("gathers")
class Gathers(Classifies):
    def loss(self, model, batch):
        log_probs = self.scores(model, batch).log_softmax(1)
        return {"loss": -log_probs.gather(1, batch["targets"][:, None]).sum()}


@register_task("selects")
class Selects(Classifies):
    heads = Aware.heads

    def loss(self, model, batch):
        return {"loss": self.scores(model, batch)[batch["targets"] == 1].square().sum()}


@register_task("reads")
class Reads(Classifies):
    def scores(self, model, batch):
        return super().scores(model, batch) / max(batch["row_lens"].tolist())


@register_task("anneals")
class Anneals(Classifies):
    calls = 0

    def scores(self, model, batch):
        self.calls += model.training
        return super().scores(model, batch) / (1 + self.calls)


@register_task("normalises")
class Normalises(Classifies):
    def build_head(self, config):
        return nn.Sequential(super().build_head(config), nn.BatchNorm1d(2, eps=1))


@register_task("twice")
class Twice(Classifies):
    def scores(self, model, batch):
        blank = batch | {"token_ids": torch.ones_like(batch["token_ids"])}
        return super().scores(model, blank) - 2 * super().scores(model, batch)


@register_task("frozen")
class Frozen(Classifies):
    def scores(self, model, batch):
        return model.task_heads[self.name](model.uniter.encode(batch).detach())
