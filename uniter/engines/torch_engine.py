"""Ranks started by torchrun."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from uniter.engines.base import Engine, T
from uniter_data import InputError


class TorchEngine(Engine):
    name = "torch.distributed"

    def __init__(self) -> None:
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        except ValueError as error:
            raise InputError(
                f"WORLD_SIZE is set, but the ranks cannot meet ({error}). "
                "Launch with torchrun, or unset WORLD_SIZE."
            ) from None
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def sum_async(self, tensor: Tensor, name: str) -> Callable[[], Any]:
        work: Any = dist.all_reduce(tensor, async_op=True)
        return work.wait

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def close(self) -> None:
        dist.destroy_process_group()
