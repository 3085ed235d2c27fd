"""Generation from a prefix, with cached keys and values: greedy, by beam search, or by sampling.

In a batch, a row is a prefix and a begin token, its one output. Each function returns every row's
tokens before `end`. A row also stops where the model's positions run out.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from uniter_model.attention import KeyValueCache
from uniter_model.layout import Layout, RowGrid
from uniter_model.padded import Batch
from uniter_model.pretraining import UniterForPretraining


class _Continuations:
    """B texts in the making, and the `logits` (B, V) of their next tokens."""

    def __init__(self, model: UniterForPretraining, batch: Batch) -> None:
        self._model, self._positions = model, batch["txt_lens"]
        self._caches = [KeyValueCache() for _ in model.uniter.encoder.layer]
        hidden, layout = model.uniter.embed(batch)
        last = layout.select(batch["outputs"], 1, batch["attention_order"])
        self._bias, self._uses_positions = last.bias, layout.positions is not None
        self._run(hidden, [layout] * (len(self._caches) - 1) + [last])

    @property
    def is_full(self) -> Tensor:
        """Whether each text (B,) has used up the model's positions."""
        return self._positions >= self._model.config.max_position_embeddings

    def select(self, rows: Tensor) -> None:
        """rows: (N,), the texts to go on with. They may repeat."""
        self._positions, self._bias = self._positions[rows], self._bias[rows]
        for cache in self._caches:
            cache.select(rows)

    def append(self, tokens: Tensor) -> None:
        """tokens: (B,)."""
        ones, positions = torch.ones_like(tokens), self._positions.masked_fill(self.is_full, 0)
        self._positions, self._bias = self._positions + 1, F.pad(self._bias, (0, 1))
        one_per_row = RowGrid.of(ones, 1, len(tokens))
        known = positions if self._uses_positions else None
        layouts = [Layout(one_per_row, one_per_row, None, self._bias, known)] * len(self._caches)
        self._run(self._model.uniter.embeddings(tokens, positions, ones), layouts)

    def _run(self, hidden: Tensor, layouts: list[Layout]) -> None:
        for layer, layout, cache in zip(self._model.uniter.encoder.layer, layouts, self._caches):
            hidden = layer(hidden, layout, cache)
        hidden = self._model.uniter.encoder.final_norm(hidden)
        self.logits: Tensor = self._model.word_head(hidden).float()


def greedy_decode(
    model: UniterForPretraining, batch: Batch, end: int, max_new_tokens: int
) -> list[list[int]]:
    return _decode(model, batch, end, max_new_tokens, lambda logits, _: logits.argmax(1))


def sample_decode(
    model: UniterForPretraining,
    batch: Batch,
    end: int,
    draws: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> list[list[int]]:
    """draws: (B, most new tokens), uniform below 1, so that a text owes nothing to its batch."""

    def choose(logits: Tensor, step: int) -> Tensor:
        return drawn_tokens(logits / temperature, draws[:, step], top_k, top_p)

    return _decode(model, batch, end, draws.size(1), choose)


def drawn_tokens(logits: Tensor, draws: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """logits: (B, V). draws: (B,). Returns (B,), from the fewest tokens that reach `top_p`."""
    logits, tokens = logits.topk(min(top_k or logits.size(1), logits.size(1)))
    reached = logits.double().softmax(1).cumsum(1)
    kept = reached.gather(1, torch.searchsorted(reached, top_p * reached[:, -1:]))
    return tokens.gather(1, torch.searchsorted(reached, draws[:, None] * kept))[:, 0]


@torch.no_grad()
def _decode(
    model: UniterForPretraining,
    batch: Batch,
    end: int,
    max_new_tokens: int,
    choose: Callable[[Tensor, int], Tensor],
) -> list[list[int]]:
    texts, steps = _Continuations(model, batch), []
    done = torch.zeros_like(texts.is_full)
    for step in range(max_new_tokens):
        steps.append(choose(texts.logits, step).masked_fill(done, end))
        done = (steps[-1] == end) | texts.is_full
        if done.all():
            break
        texts.append(steps[-1])
    return _before(end, torch.stack(steps, dim=1))


@torch.no_grad()
def beam_decode(
    model: UniterForPretraining,
    batch: Batch,
    end: int,
    max_new_tokens: int,
    beams: int,
    length_penalty: float = 1.0,
) -> list[list[int]]:
    """Keeps the `beams` likeliest texts, ended ones among them.

    Of the last ones, the best has the highest log-probability over length ** `length_penalty`.
    """
    texts = _Continuations(model, batch)
    rows, done = len(texts.logits), torch.zeros_like(texts.is_full)
    scores, lengths = texts.logits.new_zeros(2, rows)
    tokens = torch.zeros_like(batch["txt_lens"])[:, None][:, :0]
    for _ in range(max_new_tokens):
        top, options = texts.logits.topk(min(beams, texts.logits.size(1)))
        added = top - texts.logits.logsumexp(1, keepdim=True)
        added[done], options[done] = -torch.inf, end
        added[done, 0] = 0  # an ended text has one way on, which costs nothing
        totals = (scores[:, None] + added).view(rows, -1)
        scores, places = totals.topk(min(beams, totals.size(1)))
        places = places + torch.arange(rows, device=places.device)[:, None] * totals.size(1)
        chosen, parents = options.flatten()[places.flatten()], places.flatten() // options.size(1)
        scores, lengths = scores.flatten(), (lengths + ~done)[parents]
        tokens = torch.cat([tokens[parents], chosen[:, None]], dim=1)
        texts.select(parents)
        done = (chosen == end) | texts.is_full
        if done.all():
            break
        texts.append(chosen)
    best = (scores / lengths**length_penalty).view(rows, -1).argmax(1)
    return _before(end, tokens.unflatten(0, (rows, -1))[range(rows), best])


def _before(end: int, tokens: Tensor) -> list[list[int]]:
    """tokens: (B, steps)."""
    return [row[: row.index(end)] if end in row else row for row in tokens.tolist()]
