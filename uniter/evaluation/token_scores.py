"""Scoring every token of a database, a bounded number of captions at a time."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from toolz import groupby
from torch import Tensor

from uniter.evaluation.conditions import Condition
from uniter.runtime.loop import EvalJob, Loop, Results
from uniter_data import Batch
from uniter_data.batching.gather import starts
from uniter_model import UniterForPretraining

GUESSES = 5
CHUNK_CAPTIONS = 2048
_CPU_LOGIT_ROWS = 512
_GROUP = 64


@dataclass
class Chunk:
    """Consecutive captions, with their T tokens in order, under C conditions."""

    first: int
    lens: np.ndarray  # (captions,)
    targets: np.ndarray  # (T,)
    nll: np.ndarray  # (C, T), in nats
    guesses: np.ndarray  # (C, T, GUESSES), best first
    probabilities: np.ndarray  # (C, T, GUESSES)

    def by_name(self, names: Sequence[str]) -> "Chunk":
        """Merge the runs that share a name, keeping their mean nll and the first one's guesses."""
        runs = rows_by_name(names).values()
        nll, firsts = np.stack([self.nll[rows].mean(0) for rows in runs]), [r[0] for r in runs]
        guessed = self.guesses[firsts], self.probabilities[firsts]
        return Chunk(self.first, self.lens, self.targets, nll, *guessed)


def rows_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    return groupby(names.__getitem__, range(len(names)))


@torch.no_grad()
def score_batch(model: UniterForPretraining, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """At a packed batch's outputs: the nll (N,), and the top ids and probabilities (N, GUESSES)."""
    hidden = model.uniter.encode(batch)
    rows = 8192 if hidden.is_cuda else _CPU_LOGIT_ROWS
    parts = []
    for states, targets in zip(hidden.split(rows), batch["targets"].split(rows)):
        logits = model.word_head(states).float()
        log_probs = torch.log_softmax(logits, 1, out=logits)
        top, ids = _top_k(log_probs, min(GUESSES, log_probs.size(1)))
        parts.append((-log_probs.gather(1, targets[:, None])[:, 0], ids, top.exp()))
    nll, ids, probabilities = map(torch.cat, zip(*parts))
    return nll, ids, probabilities


def _top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)` of (N, V), several times faster: only k groups can hold the top k."""
    whole = scores.size(1) // _GROUP * _GROUP
    if whole < k * _GROUP:
        return scores.topk(k)
    groups = scores[:, :whole].unflatten(1, (-1, _GROUP)).amax(2).topk(k).indices
    members = groups[:, :, None] * _GROUP + torch.arange(_GROUP, device=scores.device)
    rest = torch.arange(whole, scores.size(1), device=scores.device).expand(len(scores), -1)
    candidates = torch.cat([members.flatten(1), rest], dim=1)
    top, places = scores.gather(1, candidates).topk(k)
    return top, candidates.gather(1, places)


def score_chunks(
    conditions: Sequence[Condition], loop: Loop, title: str | None = None
) -> Generator[Chunk, None, None]:
    """Score every token under each condition. Every rank gets all. A `title` shows progress."""
    all_lens = conditions[0].dataset.txt_db.caption_lens
    jobs = [EvalJob(c.dataset, c.model, _read_tokens) for c in conditions]
    with closing(loop.chunks(jobs, CHUNK_CAPTIONS, title=title)) as chunks:
        for results in chunks:
            first = results[0].first
            lens = all_lens[first : first + CHUNK_CAPTIONS]
            table = np.stack([_in_order(of_condition, lens) for of_condition in results])
            ids = table[..., : 2 + GUESSES].astype(np.int64)
            yield Chunk(
                first, lens, ids[0, :, 0], table[..., 1], ids[..., 2:], table[..., -GUESSES:]
            )


def _read_tokens(model: UniterForPretraining, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each token's place in its caption (N,), and its target, nll, guesses and probabilities."""
    nll, ids, probabilities = score_batch(model, batch)
    columns = (batch["targets"][:, None], nll[:, None], ids, probabilities)
    table = torch.cat([column.double() for column in columns], 1)
    return batch["positions"].cpu().numpy() - 1, table.cpu().numpy()


def _in_order(results: Results, lens: np.ndarray) -> np.ndarray:
    """Sort the batches' rows into one table (tokens, columns). lens: (captions,)."""
    table, offsets = np.zeros((lens.sum(), 2 + 2 * GUESSES)), starts(lens)
    for indices, (places, rows) in results.batches:
        captions = indices - results.first
        table[np.repeat(offsets[captions], lens[captions]) + places] = rows
    return table
