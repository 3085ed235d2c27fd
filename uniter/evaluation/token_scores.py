"""Scoring every token of a database, a bounded number of captions at a time."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee

import numpy as np
import torch
from torch import Tensor

from uniter.engines.base import Engine
from uniter.evaluation.conditions import Condition
from uniter.hardware.device import Compute
from uniter.hardware.loader import Request, checked, load_batches
from uniter.limits import ModelLimits
from uniter_data import Batch
from uniter_data.batching.gather import starts
from uniter_data.batching.plan import plan_in_order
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
    conditions: Sequence[Condition], budget: int, engine: Engine, compute: Compute, workers: int
) -> Generator[Chunk, None, None]:
    """Ranks share out each chunk's batches, and all of them get the whole chunk."""
    all_lens = conditions[0].dataset.txt_db.caption_lens
    plans, ahead = tee(_plan(conditions, budget, engine))
    batches = load_batches(
        [condition.dataset for condition in conditions],
        (request for _, requests in ahead for request in requests),
        ModelLimits.of(conditions[0].model),
        compute,
        workers,
    )
    for first, requests in plans:
        lens = all_lens[first : first + CHUNK_CAPTIONS]
        offsets = starts(lens)
        # Columns: target, nll, guesses, probabilities. Each token is filled in by one rank.
        table = torch.zeros(len(conditions), lens.sum(), 2 + 2 * GUESSES, dtype=torch.float64)
        with engine.together(), compute.autocast():
            for request, batch in zip(requests, map(checked, islice(batches, len(requests)))):
                nll, ids, probabilities = score_batch(conditions[request.dataset].model, batch)
                columns = (batch["targets"][:, None], nll[:, None], ids, probabilities)
                local = request.indices - first
                caption_starts = torch.from_numpy(np.repeat(offsets[local], lens[local]))
                places = caption_starts + batch["positions"].cpu() - 1
                table[request.dataset, places] = torch.cat([c.double() for c in columns], 1).cpu()
        summed = engine.sum(table).numpy()
        ids_of = summed[..., : 2 + GUESSES].astype(np.int64)
        yield Chunk(
            first, lens, ids_of[0, :, 0], summed[..., 1], ids_of[..., 2:], summed[..., -GUESSES:]
        )


def _plan(
    conditions: Sequence[Condition], budget: int, engine: Engine
) -> Iterator[tuple[int, list[Request]]]:
    sizes = [condition.dataset.sizes(0) for condition in conditions]
    for first in range(0, len(sizes[0]), CHUNK_CAPTIONS):
        indices = first + np.flatnonzero(sizes[0][first : first + CHUNK_CAPTIONS])
        requests = [
            Request(number, batch, 0)
            for number in range(len(conditions))
            for batch in plan_in_order(indices, sizes[number], budget)
        ]
        yield first, requests[engine.rank :: engine.world_size]
