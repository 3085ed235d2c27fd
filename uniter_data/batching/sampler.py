"""The token-budget sampler for users' own loops."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

from uniter_data.batching.plan import SIZE_MULTIPLE, plan_epoch
from uniter_data.errors import InputError
from uniter_data.randomness import derive_seed, fresh_seed

_LAUNCHERS_VARIABLES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class TokenBucketSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold at most `batch_size` tokens, padding included.

    `lens` are a dataset's, which leave out the `special_tokens` CLS and SEP; the budget counts
    them. `rank` and `world_size` default to the launcher's. Each pass has a new order, unless a
    `seed` or a `rank` is given or `set_epoch` is called: then only `set_epoch` changes it.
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
        world_size: int | None = None,
        special_tokens: int = 2,
    ) -> None:
        self._rank, self._world_size = _share(rank, world_size)
        self._lens, self._special_tokens = lens, special_tokens
        self._bucket_size, self._budget = bucket_size, batch_size
        self._droplast, self._size_multiple = droplast, size_multiple
        self._counts_epochs = seed is None and (rank is None or self._world_size == 1)
        self._seed = fresh_seed() if seed is None and self._world_size == 1 else seed or 0
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._counts_epochs = epoch, False

    def __len__(self) -> int:
        return len(self._plan())

    def __iter__(self) -> Iterator[list[int]]:
        batches = self._plan()
        if self._counts_epochs:
            self._epoch += 1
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


def _share(rank: int | None, world_size: int | None) -> tuple[int, int]:
    launched = (
        (int(os.environ[own]), int(os.environ[size]))
        for own, size in _LAUNCHERS_VARIABLES
        if os.environ.get(own) and os.environ.get(size)
    )
    launchers_rank, launchers_size = next(launched, (0, 1))
    world_size = launchers_size if world_size is None else world_size
    if rank is None and world_size not in (1, launchers_size):
        raise InputError(f"No launcher tells which of {world_size} ranks this is. Pass rank.")
    if rank is None:
        rank = 0 if world_size == 1 else launchers_rank
    if not 0 <= rank < world_size:
        raise InputError(f"rank {rank} is outside a world_size of {world_size}. Pass both.")
    return rank, world_size
