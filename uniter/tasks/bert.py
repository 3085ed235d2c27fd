"""BERT's own objective: masked words and next-sentence prediction."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.tasks.base import Source, Task
from uniter.tasks.registry import register_task
from uniter_data import Batch, BertShardDataset, RowDataset
from uniter_model import UniterConfig, UniterForPretraining


@register_task("bert")
class BertTask(Task):
    uses_regions = reads_text_db = False
    heads = ("uniter.pooler", "cls")
    head_in_bert = "cls.seq_relationship"
    options = {"length": (int,)}

    def dataset(self, source: Source) -> RowDataset:
        return BertShardDataset(source.db, **self.chosen(source))

    def build_head(self, config: UniterConfig) -> nn.Module:
        return nn.Linear(config.hidden_size, 2)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        # Each row's outputs are CLS and then its masked words.
        hidden, words, targets = model.uniter.encode(batch), batch["words_of_row"], batch["targets"]
        rows = torch.arange(len(words), device=words.device)
        cls_places = words.cumsum(0) - words + rows
        row_of_word = rows.repeat_interleave(words, output_size=len(targets))
        word_places = torch.arange(len(targets), device=words.device) + row_of_word + 1
        loss, correct = model.word_head.loss(hidden.index_select(0, word_places), targets)
        scores = model.task_heads[self.name](
            model.uniter.pooler(hidden.index_select(0, cls_places))
        )
        return {
            "loss": loss.sum(),
            "accuracy": correct.sum(),
            "nsp_loss": F.cross_entropy(scores, batch["next_sentence"], reduction="sum"),
            "nsp_accuracy": (scores.argmax(1) == batch["next_sentence"]).sum(),
        }

    def counts(self, batch: Batch) -> dict[str, int]:
        rows = len(batch["next_sentence"])
        return {"loss": len(batch["targets"]), "nsp_loss": rows, "nsp_accuracy": rows}
