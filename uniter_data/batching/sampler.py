"""The token-budget sampler for users' own loops."""

import os
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

from uniter_data.batching.plan import SIZE_MULTIPLE, plan_epoch
from uniter_data.randomness import derive_seed, fresh_seed

_WORLD_SIZE_VARIABLES = ("HOROVOD_SIZE", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class TokenBucketSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold at most `batch_size` tokens, padding included.

    `lens` are a dataset's, which leave out the `special_tokens` CLS and SEP; the budget counts
    them. With a `seed` or several ranks the order changes only through `set_epoch`.
    """

    def __init__(
        self,
        lens: Sequence[int],
        bucket_size: int,
        batch_size: int,
        droplast: bool = False,
        size_multiple: int = SIZE_MULTIPLE,
        *,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int = 1,
        special_tokens: int = 2,
    ) -> None:
        if rank is None and (world_size > 1 or _launched_on_several_ranks()):
            warnings.warn(
                "TokenBucketSampler was given no rank, so every rank will draw the same share of "
                "the data. Pass rank and world_size.",
                stacklevel=2,
            )
        self._rank, self._world_size = rank or 0, world_size
        if not 0 <= self._rank < world_size:
            raise ValueError(f"rank {rank} is outside a world_size of {world_size}")
        self._lens, self._special_tokens = lens, special_tokens
        self._bucket_size, self._budget = bucket_size, batch_size
        self._droplast, self._size_multiple = droplast, size_multiple
        self._reshuffles = seed is None and world_size == 1
        self._seed = fresh_seed() if self._reshuffles else seed or 0
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._plan())

    def __iter__(self) -> Iterator[list[int]]:
        batches = self._plan()
        if self._reshuffles:
            self._seed = fresh_seed()
        for batch in batches:
            yield batch.tolist()

    def _plan(self) -> list[np.ndarray]:
        batches = plan_epoch(
            np.asarray(self._lens, np.int64) + self._special_tokens,
            self._budget,
            derive_seed(self._seed, self._epoch),
            self._bucket_size,
            self._size_multiple,
            self._droplast,
        )
        # Ranks that took different numbers of steps would hang in the gradient exchange.
        while len(batches) % self._world_size:
            largest = max(range(len(batches)), key=lambda number: len(batches[number]))
            if self._droplast:
                batches.pop()
            elif len(batches[largest]) > 1:
                batches[largest : largest + 1] = np.array_split(batches[largest], 2)
            else:
                break
        return batches[self._rank :: self._world_size]


def _launched_on_several_ranks() -> bool:
    return any(os.environ.get(name, "1") != "1" for name in _WORLD_SIZE_VARIABLES)
