"""The tasks that generate text, all as one prefix language model."""

import torch
from torch import Tensor

from uniter.tasks.base import Source, sum_over_rows
from uniter.tasks.pretraining.mlm import WordTask
from uniter.tasks.registry import register_task
from uniter_data import (
    Batch,
    CaptionDataset,
    NliDataset,
    RegionCaptionDataset,
    RowDataset,
    Seq2SeqDataset,
)
from uniter_model import UniterForPretraining
from uniter_model.objectives import word_loss


class PrefixTask(WordTask):
    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        """`exact_match` counts the targets that greedy decoding would give, token for token."""
        loss, correct = word_loss(model, batch)
        lens, is_wrong = batch["row_lens"], ~correct & (batch["targets"] >= 0)
        row_of = torch.searchsorted(lens.cumsum(0), batch["outputs"], right=True) % len(lens)
        mistakes = torch.zeros_like(lens).index_add_(0, row_of, is_wrong.long())
        exact = sum_over_rows(mistakes == 0, batch)
        return {"loss": loss.sum(), "accuracy": correct.sum(), "exact_match": exact}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch["targets"]), "exact_match": len(batch["row_lens"])}


@register_task("caption")
class CaptionTask(PrefixTask):
    def dataset(self, source: Source) -> RowDataset:
        return CaptionDataset(source.txt_db, source.img_db)


@register_task("region_caption")
class RegionCaptionTask(PrefixTask):
    reads_text_db = False
    options = {"begin_token": (str, int), "image_data": (str,), "skip_broken": (bool,)}

    def dataset(self, source: Source) -> RowDataset:
        return RegionCaptionDataset(
            source.db, source.img_db, source.vocabulary, **self.chosen(source)
        )


@register_task("seq2seq")
class Seq2SeqTask(PrefixTask):
    uses_regions = reads_text_db = False
    options = dict.fromkeys(["source_column", "target_column", "encoding", "delimiter"], (str,)) | {
        "begin_token": (str, int)
    }

    def dataset(self, source: Source) -> RowDataset:
        return Seq2SeqDataset(source.db, source.vocabulary, **self.chosen(source))


@register_task("nli")
class NliTask(PrefixTask):
    uses_regions = reads_text_db = False
    options = dict.fromkeys(["encoding", "delimiter"], (str,))

    def dataset(self, source: Source) -> RowDataset:
        # No blocks are needed: a batch is packed end to end already, up to its token budget.
        return NliDataset(source.db, source.vocabulary, source.training, **self.chosen(source))
