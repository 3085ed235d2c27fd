"""Pseudo-log-likelihood, and guesses at masks."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from uniter.evaluation.token_scores import score_batch
from uniter.inference.results import Guess, Score
from uniter.inference.runner import Runner, Sentence
from uniter_data import Batch, InputError, Row

METHODS = ("token", "word-l2r")


def score_sentences(runner: Runner, sentences: Sequence[Sentence], method: str) -> list[Score]:
    """`token` masks one token at a time (Salazar et al. 2020).

    `word-l2r` also masks the later pieces of its word (Kauf and Ivanova 2023).
    """
    if method not in METHODS:
        raise InputError(f"The method {method!r} is unknown. Choose from: {', '.join(METHODS)}.")
    _require_mlm(runner)
    rows = []
    for sentence in sentences:
        for position, id_ in enumerate(sentence.ids):
            later = sentence.words[position:].count(sentence.words[position])
            masked = runner.framed(sentence.ids)
            masked[position + 1 :][: later if method == "word-l2r" else 1] = runner.vocabulary.mask
            rows.append(Row(masked, sentence.regions, np.array([position + 1]), np.array([id_])))
    model = runner.restored.model
    log_probs = iter(runner.map_rows(rows, lambda batch: (-score_batch(model, batch)[0]).tolist()))
    scores = []
    for sentence in sentences:
        own = list(islice(log_probs, len(sentence.ids)))
        scores.append(Score(list(map(runner.vocabulary.token, sentence.ids)), own, sum(own)))
    return scores


def fill_masks(
    runner: Runner, sentences: Sequence[Sentence], top_k: int
) -> list[list[list[Guess]]]:
    """For each sentence, for each of its masks, the likeliest tokens."""
    _require_mlm(runner)
    model, vocabulary = runner.restored.model, runner.vocabulary

    def run(batch: Batch) -> list[list[list[Guess]]]:
        probabilities = model(batch, "mlm", compute_loss=False).float().softmax(1)
        top = probabilities.topk(min(top_k, probabilities.size(1)))
        guesses = (
            [Guess(vocabulary.token(id_), id_, probability) for probability, id_ in zip(*of_mask)]
            for of_mask in zip(top.values.tolist(), top.indices.tolist())
        )
        return [list(islice(guesses, count)) for count in batch["masks"].tolist()]

    rows = []
    for sentence in sentences:
        input_ids = runner.framed(sentence.ids)
        masks = np.flatnonzero(input_ids == vocabulary.mask)
        rows.append(
            Row(input_ids, sentence.regions, masks, extras={"masks": np.array([len(masks)])})
        )
    return runner.map_rows(rows, run)


def _require_mlm(runner: Runner) -> None:
    runner.restored.require("cls.predictions", "Use a checkpoint that was trained with mlm.")
    if runner.vocabulary.mask < 0:
        raise InputError(
            f"The tokenizer {runner.vocabulary.name} has no mask token. Use `generate`."
        )
