"""The tasks that generate text, all as one prefix language model."""

import torch
from torch import Tensor

from uniter.tasks.base import sum_over_rows
from uniter.tasks.pretraining.mlm import WordTask
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import (
    Batch,
    CaptionDataset,
    NliDataset,
    RegionCaptionDataset,
    RowDataset,
    Seq2SeqDataset,
)
from uniter_data.readers.options import TABLE_OPTIONS
from uniter_model import UniterForPretraining

AN_IMAGE, A_BOX, A_TEXT = "an image", "a box", "a text"


class PrefixTask(WordTask):
    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        """`exact_match` counts the targets that greedy decoding would give, token for token."""
        loss, correct = self.word_losses(model, batch)
        lens, is_wrong = batch["row_lens"], ~correct & (batch["targets"] >= 0)
        row_of = torch.searchsorted(lens.cumsum(0), batch["outputs"], right=True) % len(lens)
        mistakes = torch.zeros_like(lens).index_add_(0, row_of, is_wrong.long())
        exact = sum_over_rows(mistakes == 0, batch)
        return {"loss": loss.sum(), "accuracy": correct.sum(), "exact_match": exact}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch["targets"]), "exact_match": len(batch["row_lens"])}


@register_task("caption")
class CaptionTask(PrefixTask):
    traits = Traits(generates_from=AN_IMAGE)

    def dataset(self, source: Source) -> RowDataset:
        return CaptionDataset(source.txt_db, source.img_db)


@register_task("region_caption")
class RegionCaptionTask(PrefixTask):
    traits = Traits(reads_text_db=False, generates_from=A_BOX)
    options = {"begin_token": (str, int), "image_data": (str,), "skip_broken": (bool,)}

    def dataset(self, source: Source) -> RowDataset:
        return RegionCaptionDataset(
            source.db, source.img_db, source.vocabulary, **source.options_among(self.options)
        )


@register_task("seq2seq")
class Seq2SeqTask(PrefixTask):
    traits = Traits(reads_text_db=False, generates_from=A_TEXT)
    uses_regions = False
    options = {
        "source_column": (str,),
        "target_column": (str,),
        "begin_token": (str, int),
        **TABLE_OPTIONS,
    }

    def dataset(self, source: Source) -> RowDataset:
        return Seq2SeqDataset(source.db, source.vocabulary, **source.options_among(self.options))


@register_task("nli")
class NliTask(PrefixTask):
    traits = Traits(reads_text_db=False, generates_from=A_TEXT)
    uses_regions = False
    options = TABLE_OPTIONS

    def dataset(self, source: Source) -> RowDataset:
        # No blocks are needed: a batch is packed end to end already, up to its token budget.
        return NliDataset(
            source.db, source.vocabulary, source.training, **source.options_among(self.options)
        )
