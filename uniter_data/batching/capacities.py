"""Choosing a static shape that holds nearly every batch of the plan, and little more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from uniter_data.batching.packing import Batch
from uniter_data.batching.plan import BUCKET_SIZE, plan_batches
from uniter_data.batching.static import Slot, StaticShape, token_count
from uniter_data.datasets.base import RowDataset, joint_bounds
from uniter_data.randomness import derive_seed

# Another batch exceeds the largest of this many about once in as many.
_PLANNED_BATCHES = 1000
_READ_BATCHES = 12
_MULTIPLE = 8
_TOKEN_MARGIN = 1.02  # for data that does not fill the budget
_ESTIMATE_MARGIN = 1.05


@dataclass(frozen=True)
class Survey:
    """The most that a dataset's planned batches take, which its lengths alone tell."""

    tokens: int
    rows: int
    longest: int
    samples: list[tuple[np.ndarray, int]]  # indices and seeds, from short rows to long
    bounds: dict[str, int]  # the dataset's `row_bounds`


def survey(
    dataset: RowDataset, budget: int, by_count: bool = False, unseen: np.ndarray | None = None
) -> Survey:
    """Measure planned batches. No run's seed is used, so all ranks and resumed runs agree.

    unseen: (N,), regions that count in a blind control's plan, but are not in its batches.
    """
    planned: list[tuple[int, int, np.ndarray, int]] = []
    for epoch in count():
        seed = derive_seed("survey", epoch)
        sizes = dataset.sizes(seed)
        counted = sizes if unseen is None else sizes + unseen
        in_a_batch = budget if by_count else budget / max(counted.mean(), 1)
        enough = BUCKET_SIZE + math.ceil(_PLANNED_BATCHES * in_a_batch)
        some = np.random.default_rng(seed).choice(len(sizes), min(enough, len(sizes)), False)
        for places in plan_batches(counted[some], budget, seed, by_count):
            indices = some[places]
            planned.append((int(sizes[indices].max()), int(sizes[indices].sum()), indices, seed))
        if len(planned) >= _PLANNED_BATCHES:
            break
    planned.sort(key=lambda batch: batch[:2])
    longest, tokens, batches, seeds = zip(*planned)
    chosen = np.linspace(0, len(planned) - 1, _READ_BATCHES).astype(int)
    samples = [(batches[number], seeds[number]) for number in chosen]
    most = math.ceil(_TOKEN_MARGIN * max(tokens))
    most, examples = most if by_count else min(budget, most), max(map(len, batches))
    if (rows := len(dataset.rows(batches[0][:1], seeds[0]))) == 1:
        return Survey(most, examples, max(longest), samples, dataset.row_bounds())
    # An example's size is then a sum, and perhaps an estimate, so the rows are measured.
    read = [dataset.rows(*sample) for sample in samples]
    lens = [[len(row.input_ids) + len(row.regions or ()) for row in batch] for batch in read]
    most = max(most, math.ceil(_ESTIMATE_MARGIN * max(map(sum, lens))))
    longest_row = max(*map(max, lens), max(longest) // rows)
    return Survey(most, examples * rows, _with_margin(longest_row), samples, {})


def shape_for(surveys: Sequence[Survey], samples: Sequence[Batch]) -> StaticShape:
    """Choose a static shape from the surveys, and from their `samples`, read and packed.

    Tokens cost the most, and get little margin. All else is cheap, known only from the samples, and
    gets a wide one.
    """
    first = max(samples, key=len)
    samples = [batch for batch in samples if batch.keys() == first.keys()]
    tokens = _round_up(max(*(s.tokens for s in surveys), *map(token_count, samples)) + 1)
    rows = _round_up(max(*(s.rows for s in surveys), *(len(b["row_lens"]) for b in samples)) + 1)
    longest = max(*(s.longest for s in surveys), *(batch["max_row_len"] for batch in samples))
    # Tensors whose lengths agree in every sample share an axis, and so a capacity.
    known = {
        tuple(len(batch["row_lens"]) for batch in samples): rows,
        tuple(map(token_count, samples)): tokens,
    }
    slots, maxima, bounds = {}, {}, joint_bounds([s.bounds for s in surveys])
    for name, value in first.items():
        values = [batch[name] for batch in samples]
        if not torch.is_tensor(value):
            maxima[name] = min(_with_margin(max(values)), longest) if any(values) else 0
            # A margin past the data's own bound could only push a kernel off its tile. A dataset
            # whose rows exceed its bound has added to them, and the bound tells nothing.
            if max(values) <= bounds.get(name, -1):
                maxima[name] = min(maxima[name], bounds[name])
            continue
        lens = tuple(map(len, values))
        capacity = known.get(lens) or _with_margin(max(lens))
        capacity = min(capacity, tokens) if max(lens) < tokens else capacity
        spread = int(value.max()) + 1 if value.dtype == torch.long and value.numel() else 1
        slots[name] = Slot(capacity, value.shape[1:], value.dtype, spread)
    return StaticShape(tokens, slots, maxima | {"max_row_len": longest})


def _with_margin(most: int) -> int:
    """Add four deviations of a random count, and a tenth for what the samples missed."""
    return _round_up(math.ceil(1.1 * most + 4 * math.sqrt(most)) + 1)


def _round_up(size: int) -> int:
    return -(-size // _MULTIPLE) * _MULTIPLE
