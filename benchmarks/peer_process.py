"""The peer in a process of its own, which our allocator settings do not reach."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.measure import seconds_of
from benchmarks.peer import PeerTrainer
from uniter.runtime.device import Compute
from uniter_data.batching.padding import PaddedBatch
from uniter_model import UniterConfig

_trainer: PeerTrainer


class PeerProcess(ProcessPoolExecutor):
    def __init__(self) -> None:
        """Make this before our trainer, whose environment the process would inherit."""
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.submit(int).result()

    def build(self, config: UniterConfig, img_dim: int, compute: Compute, *more: Any) -> None:
        """With PeerTrainer's arguments."""
        self.submit(_build, config, img_dim, compute, *more).result()

    def seconds_to_train(self, batches: list[PaddedBatch]) -> float:
        """Handing the batches over is not counted."""
        return self.submit(_train, batches).result()


def _build(*arguments: Any) -> None:
    global _trainer
    _trainer = PeerTrainer(*arguments)


def _train(shared: list[PaddedBatch]) -> float:
    batches = [{name: tensor.clone() for name, tensor in batch.items()} for batch in shared]
    return seconds_of(lambda: _trainer.train(batches))
