"""Validation, with the same masks and negatives every time and on any number of ranks."""

from collections.abc import Sequence

import numpy as np
import torch

from uniter.config.schema import TrainingConfig
from uniter.engines.base import Engine
from uniter.hardware.device import Compute
from uniter.hardware.loader import Request, checked, load_batches, worker_count
from uniter.limits import ModelLimits
from uniter.training.data import Pair
from uniter.training.sums import Sums
from uniter_data.batching.plan import plan_in_order
from uniter_data.randomness import derive_seed
from uniter_model import UniterForPretraining

# Not the run's seed: two runs' curves then compare as well.
_SEED = derive_seed("validation")


@torch.no_grad()
def validate(
    model: UniterForPretraining,
    pairs: Sequence[Pair],
    config: TrainingConfig,
    engine: Engine,
    compute: Compute,
) -> list[Sums]:
    requests = []
    for number, pair in enumerate(pairs):
        sizes = pair.dataset.sizes(_SEED)
        batches = plan_in_order(np.arange(len(sizes)), sizes, config.val_batch_size)
        requests += [Request(number, indices, _SEED) for indices in batches]
    requests = requests[engine.rank :: engine.world_size]
    workers = min(worker_count(config.n_workers, engine, compute), len(requests) // 8)
    datasets, limits = [pair.dataset for pair in pairs], ModelLimits.of(model)

    own = [Sums() for _ in pairs]
    model.eval()
    with engine.together(), compute.autocast():
        loaded = load_batches(datasets, requests, limits, compute, workers, config.pin_mem)
        for batch, request in zip(map(checked, loaded), requests):
            task = pairs[request.dataset].task
            values = {name: float(value) for name, value in task.evaluate(model, batch).items()}
            counts = {**task.counts(batch), "examples": len(request.indices)}
            own[request.dataset].add(Sums(values, dict(counts)))
    model.train()

    totals = [Sums() for _ in pairs]
    for sums_of_rank in engine.gather(own):
        for total, sums in zip(totals, sums_of_rank):
            total.add(sums)
    return totals
