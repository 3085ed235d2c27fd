"""What a model computes from sentences: scores, guesses at masks, vectors and attention."""

from collections.abc import Sequence
from itertools import islice
from typing import cast

import numpy as np

from uniter.checkpoints.restore import POOLER
from uniter.evaluation.token_scores import score_batch
from uniter.inference.results import Attention, Embedding, Guess, Score
from uniter.inference.runner import Runner, Sentence
from uniter_data import Batch, InputError, Row
from uniter_model.encoder import Layer
from uniter_model.kernels.attention import attention_weights
from uniter_model.pretraining import match_scores

METHODS = ("token", "word-l2r")


def score_sentences(runner: Runner, sentences: Sequence[Sentence], method: str) -> list[Score]:
    """Compute each sentence's pseudo-log-likelihood.

    `token` masks one token at a time (Salazar et al. 2020), and `word-l2r` also masks the later
    pieces of its word (Kauf and Ivanova 2023).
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
        scores.append(Score(runner.vocabulary.shown(sentence.ids), own, sum(own)))
    return scores


def fill_masks(
    runner: Runner, sentences: Sequence[Sentence], top_k: int
) -> list[list[list[Guess]]]:
    """Return the likeliest tokens for each mask of each sentence."""
    _require_mlm(runner)
    model, vocabulary = runner.restored.model, runner.vocabulary

    def run(batch: Batch) -> list[list[list[Guess]]]:
        probabilities = model(batch, "mlm", compute_loss=False).float().softmax(1)
        top = probabilities.topk(min(top_k, probabilities.size(1)))
        guesses = (
            [
                Guess(vocabulary.shown([id_])[0], id_, probability)
                for probability, id_ in zip(*of_mask)
            ]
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
    runner.restored.require_masks()
    if runner.vocabulary.mask < 0:
        raise InputError(
            f"The tokenizer {runner.vocabulary.name} has no mask token. Use `generate`."
        )


def match_probabilities(runner: Runner, sentences: Sequence[Sentence]) -> list[float]:
    model = runner.restored.model
    rows = [Row(runner.framed(s.ids), s.regions, np.array([0])) for s in sentences]
    return runner.map_rows(
        rows, lambda batch: match_scores(model, batch)[0].softmax(1)[:, 1].tolist()
    )


def embeddings(runner: Runner, sentences: Sequence[Sentence]) -> list[Embedding]:
    uniter = runner.restored.model.uniter
    has_pooler = POOLER not in runner.restored.description.untrained

    def run(batch: Batch) -> list[Embedding]:
        rows, embedded = uniter.encode(batch).float().split(batch["row_lens"].tolist()), []
        for row, text in zip(rows, batch["txt_lens"].tolist()):
            pooled = uniter.pooler(row[:1])[0].float().cpu().numpy() if has_pooler else None
            embedded.append(Embedding(row[:text].cpu().numpy(), row[text:].cpu().numpy(), pooled))
        return embedded

    return runner.map_rows([Row(runner.framed(s.ids), s.regions) for s in sentences], run)


def attentions(runner: Runner, sentences: Sequence[Sentence], layer: int) -> list[Attention]:
    """Return one layer's attention from words to regions, averaged over the heads: (tokens, R)."""
    uniter = runner.restored.model.uniter
    attention = cast(Layer, uniter.encoder.layer[layer]).attention

    def run(batch: Batch) -> list[np.ndarray]:
        hidden, layout = uniter.embed(batch)
        for earlier in uniter.encoder.layer[:layer]:
            hidden = earlier(hidden, layout)
        query, key, _, bias = attention.self.attention_inputs(attention.norm(hidden), layout)
        weights = attention_weights(query, key, bias).mean(1).float().cpu().numpy()
        lens = zip(batch["txt_lens"].tolist(), batch["row_lens"].tolist())
        return [row[1 : text - 1, text:end] for row, (text, end) in zip(weights, lens)]

    rows, shown = [Row(runner.framed(s.ids), s.regions) for s in sentences], runner.vocabulary.shown
    return [
        Attention(shown(s.ids), s.boxes.astype("f4"), weights, runner.images.photograph(s.image))
        for s, weights in zip(sentences, runner.map_rows(rows, run))
    ]
