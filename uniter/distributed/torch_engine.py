"""Ranks started by torchrun."""

import os
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from uniter.distributed.base import Engine, T, losing_ranks
from uniter.distributed.network import follow_nccl_interface, timeout_seconds
from uniter.terminal import warn
from uniter_data import InputError

_TIMEOUT_SECONDS = 1800  # the longest that rank 0 may keep the others waiting
_POLL_SECONDS = 0.02
_talking = partial(losing_ranks, RuntimeError)


class TorchEngine(Engine):
    name = "torch.distributed"

    def __init__(self) -> None:
        follow_nccl_interface()
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        timeout = timedelta(seconds=timeout_seconds(_TIMEOUT_SECONDS))
        try:
            with _talking():
                store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
                store.set_timeout(timeout)
                if _reuses_its_store():
                    store = dist.PrefixStore(_agree_on_prefix(store, rank, size), store)
                dist.init_process_group(backend, None, timeout, size, rank, store)
        except ValueError as error:
            raise InputError(
                f"WORLD_SIZE is set, but the ranks cannot meet ({error}). "
                "Launch with torchrun, or unset WORLD_SIZE."
            ) from None
        self.rank, self.world_size = rank, size
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.is_main and _reuses_its_store() and size > self.local_size:
            warn(
                "A node that joins this job later would hang. For --nnodes MIN:MAX, start "
                "every torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1."
            )

    def sum_async(self, tensor: Tensor, name: str) -> Callable[[], Any]:
        with _talking():
            work: Any = dist.all_reduce(tensor, async_op=True)
        return _talking()(work.wait)

    @_talking()
    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0)

    @_talking()
    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def close(self) -> None:
        dist.destroy_process_group()


def _reuses_its_store() -> bool:
    """Restarted ranks would then find the addresses of the dead ones."""
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS") or 0)
    return restarts > 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """One that no earlier attempt used. The nodes' counts of restarts may differ."""
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.set(f"{prefix}/{rank}", "")
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{own}/{other}"]):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} timed out")
            time.sleep(_POLL_SECONDS)
    return own
