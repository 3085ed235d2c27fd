"""BERT's own objective: masked words and next-sentence prediction."""

from torch import Tensor, nn

from uniter.tasks import uniter_heads
from uniter.tasks.base import Task, sum_over_rows
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, BertShardDataset, RowDataset
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.losses import label_loss
from uniter_model.pretraining import sentence_and_word_states


@register_task("bert")
class BertTask(Task):
    uses_regions = False
    heads = ("uniter.pooler", "cls")
    traits = Traits(reads_text_db=False, head_format=uniter_heads.NEXT_SENTENCE)
    options = {"length": (int,)}

    def dataset(self, source: Source) -> RowDataset:
        return BertShardDataset(source.db, **source.options_among(self.options))

    def build_head(self, config: UniterConfig) -> nn.Module:
        return nn.Linear(config.hidden_size, 2)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        sentences, words = sentence_and_word_states(model, batch)
        loss, correct = model.word_head.loss(words, batch["targets"])
        scores, labels = model.task_heads[self.name](sentences), batch["next_sentence"]
        return {
            "loss": loss.sum(),
            "accuracy": (correct & (batch["targets"] != self.unknown_token)).sum(),
            "nsp_loss": sum_over_rows(label_loss(scores, labels), batch),
            "nsp_accuracy": sum_over_rows(scores.argmax(1) == labels, batch),
        }

    def counts(self, batch: Batch) -> dict[str, int]:
        rows = len(batch["next_sentence"])
        return {"loss": len(batch["targets"]), "nsp_loss": rows, "nsp_accuracy": rows}
