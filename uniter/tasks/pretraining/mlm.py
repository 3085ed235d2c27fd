"""Masked language modelling."""

import numpy as np
from torch import Tensor

from uniter.config.masking import WORD_KEYS, scheme_of
from uniter.runtime.limits import evenly_spaced
from uniter.tasks.base import Task
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, BlindMlmDataset, InputError, MlmDataset, RowDataset
from uniter_data.datasets.pretraining.mlm import MaskedCaptions
from uniter_model import UniterForPretraining

_SAMPLED_CAPTIONS = 20_000


class WordTask(Task):
    """Any task whose targets are tokens, predicted through the MLM head."""

    heads = ("cls",)

    def word_losses(self, model: UniterForPretraining, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each target's loss (N,), and whether it was the top guess (N,)."""
        loss, correct = model.word_head.loss(model.uniter.encode(batch), batch["targets"])
        return loss, correct & (batch["targets"] != self.unknown_token)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        loss, correct = self.word_losses(model, batch)
        return {"loss": loss.sum(), "accuracy": correct.sum()}


@register_task("mlm")
class MlmTask(WordTask):
    traits = Traits(loss_keys=WORD_KEYS)
    options = dict.fromkeys(WORD_KEYS, (object,))  # the config's own rules check them

    def dataset(self, source: Source) -> RowDataset:
        keys = source.masking(self.config)
        masking = keys.mlm_prob, scheme_of(keys, source.vocabulary)
        dataset = (
            MlmDataset(source.txt_db, source.img_db, *masking)
            if self.uses_regions
            else BlindMlmDataset(source.txt_db, *masking)
        )
        if keys.mask_words:
            dataset.note = _note_on_listed_words(dataset, keys.mask_words)
        return dataset


@register_task("blind_mlm")
class BlindMlmTask(MlmTask):
    uses_regions = False
    traits = Traits(loss_keys=WORD_KEYS, control_of="mlm")


def _note_on_listed_words(dataset: MaskedCaptions, name: str) -> str:
    """Say how common the listed words are. A list that finds none would change nothing."""
    words, listed = dataset.scheme.words, dataset.scheme.listed
    assert words is not None and listed is not None
    captions = list(map(dataset.tokens, evenly_spaced(len(dataset), _SAMPLED_CAPTIONS).tolist()))
    lens = np.array(list(map(len, captions)))
    tokens = np.array([id_ for caption in captions for id_ in caption], np.int64)
    firsts = words.firsts(tokens, lens)
    found, db = listed.finds(tokens, lens, firsts), dataset.txt_db.db_dir
    if not found.any():
        raise InputError(
            f"No word of mask_words {name} is in {len(lens):,} captions from across {db}. Write "
            "one word on each line, or set mask_words to null in that dataset's options."
        )
    having = len(np.unique(lens.cumsum().searchsorted(firsts[found], side="right"))) / len(lens)
    return (
        f"{db}: mask_words {name} holds {found.mean():.1%} of the words. {having:.0%} of the "
        "captions have one of them, and any others are masked as usual."
    )
