"""Ranks started by horovodrun or mpirun."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uniter.engines.base import Engine, T
from uniter_data import InputError

_POLL_SECONDS = 1e-3


class HorovodEngine(Engine):
    name = "Horovod"

    def __init__(self, expected_size: int) -> None:
        # We bucket gradients ourselves. Horovod fuses by timing, which would change the order
        # of sums from run to run.
        os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
        if not torch.cuda.is_available():  # negotiating every millisecond takes a tenth of a core
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "25")
        try:
            import horovod.torch as hvd

            hvd.init()
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"This process was launched as one of {expected_size} Horovod ranks, but Horovod "
                f"cannot be imported ({error}). Run scripts/install_horovod.sh with this Python, "
                "or launch with torchrun."
            ) from None
        if hvd.size() != expected_size:
            raise InputError(
                f"The launcher started {expected_size} ranks, but Horovod sees {hvd.size()}: "
                "it was built without MPI. Launch with `horovodrun --gloo` or torchrun."
            )
        self._hvd = hvd
        self.rank, self.world_size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()

    def sum_async(self, tensor: Tensor, name: str) -> Callable[[], Any]:
        # Horovod caches its negotiation by name, which must therefore fix the shape.
        name = f"{name}.{tensor.numel()}.{tensor.dtype}"
        handle = self._hvd.allreduce_async_(tensor, name=name, op=self._hvd.Sum)

        def wait() -> None:
            # Horovod's own wait spins, on the very cores that a CPU exchange needs.
            while not tensor.is_cuda and not self._hvd.poll(handle):
                time.sleep(_POLL_SECONDS)
            self._hvd.synchronize(handle)

        return wait

    def broadcast(self, tensor: Tensor) -> None:
        self._hvd.broadcast_(tensor.view(-1), root_rank=0)

    def gather(self, value: T) -> list[T]:
        # The default name is the value's type, and ranks that differ in it would wait for ever.
        return self._hvd.allgather_object(value, name="gather")

    def close(self) -> None:
        self._hvd.shutdown()
