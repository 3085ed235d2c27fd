"""Tasks that may score their labels by their words, in place of a head of their own."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import Tensor

from uniter.config.files import validated
from uniter.config.task_keys import TaskKeys
from uniter.tasks.downstream.base import DownstreamTask
from uniter.tasks.downstream.classifier import Classifier
from uniter.tasks.source import Source
from uniter_data import Batch, InputError, RowDataset, Vocabulary
from uniter_data.datasets.downstream.prompts import Prompt, PromptableDataset
from uniter_model import UniterForPretraining
from uniter_model.downstream.label_words import LabelWords

PROMPT_KEYS = ("prompt", "label_words")


def prompt_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The head_settings of a prompt among these options, if there is one."""
    given = {name: options[name] for name in PROMPT_KEYS if options.get(name) is not None}
    if isinstance(words := given.get("label_words"), Mapping):  # a label may be typed as a number
        given["label_words"] = {str(label): own for label, own in words.items()}
    elif isinstance(words, str) and not words.lstrip().startswith("{"):
        raise InputError(f'--label_words is {words}. Give a JSON map, as in \'{{"0": "none"}}\'.')
    keys = validated(given, TaskKeys, "The prompt's keys")
    if keys.prompt is None and given:
        raise InputError("--label_words needs --prompt. Pass both, or neither.")
    return {"prompt": keys.prompt, "label_words": keys.label_words or {}} if given else {}


class PromptableTask(DownstreamTask):
    @property
    def has_prompt(self) -> bool:
        return "prompt" in self.head_settings

    @property
    def heads(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("cls",) if self.has_prompt else ("uniter.pooler",)

    def label_names(self) -> Sequence[str]:
        raise NotImplementedError

    def as_classifier(self) -> Classifier:
        raise NotImplementedError

    @staticmethod
    def settings_of_labels(labels: Sequence[str]) -> dict[str, Any]:
        """The head_settings with which a model chooses among these labels, without training."""
        raise NotImplementedError

    def read_prompt(self, vocabulary: Vocabulary) -> Prompt:
        """Tokenize the labels. This comes before any batch is scored."""
        template, label_words = (self.head_settings[name] for name in PROMPT_KEYS)
        prompt = Prompt(template, self.label_names(), label_words, vocabulary)
        self._label_words, self._rows_of_an_example = (
            LabelWords(prompt.label_ids),
            len(prompt.lengths),
        )
        return prompt

    def _asked(self, dataset: RowDataset, source: Source) -> RowDataset:
        if self.has_prompt:
            prompt = self.read_prompt(source.vocabulary)
            cast(PromptableDataset, dataset).ask(prompt, source.positions or sys.maxsize)
        return dataset

    def _word_scores(
        self, model: UniterForPretraining, batch: Batch, normalised: bool = True
    ) -> Tensor:
        """(B, labels): the mean log-probability of each label's tokens, or else their logit."""
        logits = model.word_head(model.uniter.encode(batch)).float()
        return self._label_words.scores(logits.log_softmax(1) if normalised else logits)

    def _first_rows(self, batch: Batch) -> Batch:
        """The batch as `sum_over_rows` needs it, with one row for each example."""
        if not self.has_prompt:
            return batch
        return batch | {"row_lens": batch["row_lens"][:: self._rows_of_an_example]}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(self._first_rows(batch)["row_lens"])}
