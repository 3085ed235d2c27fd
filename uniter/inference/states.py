"""What the encoder makes of a sentence and an image: a match, vectors, and attention."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from uniter.inference.results import Embedding
from uniter.inference.runner import Runner, Sentence
from uniter_data import Batch, Row
from uniter_model.attention import SelfAttention, attention_weights
from uniter_model.objectives import match_scores


def match_probabilities(runner: Runner, sentences: Sequence[Sentence]) -> list[float]:
    model = runner.restored.model
    rows = [Row(runner.framed(s.ids), s.regions, np.array([0])) for s in sentences]
    return runner.map_rows(
        rows, lambda batch: match_scores(model, batch)[0].softmax(1)[:, 1].tolist()
    )


def embeddings(runner: Runner, sentences: Sequence[Sentence]) -> list[Embedding]:
    uniter = runner.restored.model.uniter

    def run(batch: Batch) -> list[Embedding]:
        rows = uniter.encode(batch).float().split(batch["row_lens"].tolist())
        return [
            Embedding(
                *(
                    v.float().cpu().numpy()
                    for v in (row[:text], row[text:], uniter.pooler(row[:1])[0])
                )
            )
            for row, text in zip(rows, batch["txt_lens"].tolist())
        ]

    return runner.map_rows([Row(runner.framed(s.ids), s.regions) for s in sentences], run)


def word_region_weights(
    runner: Runner, sentences: Sequence[Sentence], layer: int
) -> list[np.ndarray]:
    """For each sentence, (tokens, R): one layer's attention, averaged over its heads."""
    uniter = runner.restored.model.uniter
    attention = cast(SelfAttention, uniter.encoder.layer[layer].get_submodule("attention.self"))

    def run(batch: Batch) -> list[np.ndarray]:
        hidden, layout = uniter.embed(batch)
        for earlier in uniter.encoder.layer[:layer]:
            hidden = earlier(hidden, layout)
        query, key = attention.project(hidden, layout.keys, attention.query, attention.key)
        weights = attention_weights(query, key, layout.bias).mean(1).float().cpu().numpy()
        lens = zip(batch["txt_lens"].tolist(), batch["row_lens"].tolist())
        return [row[1 : text - 1, text:end] for row, (text, end) in zip(weights, lens)]

    return runner.map_rows([Row(runner.framed(s.ids), s.regions) for s in sentences], run)
