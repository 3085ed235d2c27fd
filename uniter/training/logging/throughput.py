"""Tokens per second, time spent waiting for data, and model FLOPs utilisation."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from uniter.distributed.base import Engine
from uniter.runtime.device import Compute
from uniter.tasks import Task
from uniter.tasks.base import predicts_words
from uniter_data import Batch
from uniter_data.batching.static import token_count
from uniter_model import UniterForPretraining
from uniter_model.kernels.linear import linear

# Dense 16-bit FLOP/s from NVIDIA's data sheets; the first name that matches counts.
_GPU_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "A100": 312e12,
}
_PEAK_SECONDS = 0.25


def peak_flops(compute: Compute) -> float:
    """From the data sheet of a known GPU, and otherwise the best of many matrix products."""
    if compute.is_gpu and compute.is_mixed:
        name = torch.cuda.get_device_name(compute.device)
        for known, peak in _GPU_PEAKS.items():
            if known in name:
                return peak
    with compute.products():
        return _measured_peak(compute, torch.get_num_threads())


@cache
def _measured_peak(compute: Compute, threads: int) -> float:
    """Time many short matrix products, as a shared machine would interrupt every long one."""
    sizes, dtype = ([8192], compute.dtype) if compute.is_gpu else ([512, 1024], torch.float32)
    best = 0.0
    for size in sizes:
        matrix = torch.ones(size, size, dtype=dtype, device=compute.device)
        tries, end = 0, time.perf_counter() + _PEAK_SECONDS
        while (started := time.perf_counter()) < end or tries < 3:
            float(linear(matrix, matrix, matrix[0])[0, 0])
            best, tries = max(best, 2 * size**3 / (time.perf_counter() - started)), tries + 1
    return best


def training_flops(model: UniterForPretraining, batch: Batch, predicts_words: bool) -> float:
    """The matrix products of a forward and backward pass, less padding and what we skip."""
    config, tokens = model.config, token_count(batch)
    width, outputs = config.hidden_size, len(batch["outputs"]) if "outputs" in batch else tokens
    mean_len = tokens / len(batch["row_lens"])
    per_token = 2 * width * (2 * width + config.intermediate_size + mean_len)
    products = ((config.num_hidden_layers - 1) * tokens + outputs) * per_token
    seen = model.word_head.seen
    classes = config.vocab_size if seen is None else len(seen) + 1
    if predicts_words:
        products += outputs * width * (width + classes)
    regions = len(batch.get("region_features", ())) * model.img_dim * width
    return 6 * products + 4 * regions  # features take no gradient


class Throughput:
    def __init__(self, model: UniterForPretraining, engine: Engine, compute: Compute) -> None:
        self._model, self._engine, self._peak = model, engine, peak_flops(compute)
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()
        self._updates = self._tokens = 0
        self._flops = self._waited = 0.0

    def add_update(self, task: Task, batches: Iterable[Batch], waited: float) -> None:
        self._updates += 1
        self._waited += waited
        for batch in batches:
            self._tokens += token_count(batch)
            self._flops += training_flops(self._model, batch, predicts_words(task))

    @contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._since += time.perf_counter() - started

    def report(self) -> dict[str, float]:
        """Over all ranks, since the last report. Every rank must call this."""
        seconds, ranks = time.perf_counter() - self._since, self._engine.world_size
        own = torch.tensor([self._tokens, self._flops, self._waited], dtype=torch.float64)
        tokens, flops, waited = self._engine.sum(own).tolist()
        report = {
            "tokens_per_s": tokens / seconds,
            "seconds_per_update": seconds / self._updates,
            "data_wait": waited / ranks / seconds,
            "mfu": flops / ranks / seconds / self._peak,
        }
        self.restart()
        return report
