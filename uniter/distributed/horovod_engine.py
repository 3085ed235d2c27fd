"""Ranks started by horovodrun or mpirun."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from uniter.distributed.base import Engine, RankLostError, T, losing_ranks
from uniter.distributed.network import Connection, hang_up, tcp_connections, timeout_seconds
from uniter.terminal import warn
from uniter_data import InputError

_POLL_SECONDS = 1e-3


class HorovodEngine(Engine):
    name = "Horovod"

    def __init__(self, expected_size: int) -> None:
        self.is_elastic = os.environ.get("HOROVOD_ELASTIC") == "1"
        _set_defaults(self.is_elastic)
        try:
            import horovod.torch as hvd
            from horovod.common.elastic import notification_manager
            from horovod.common.exceptions import HorovodInternalError

            self._hvd, self._start = hvd, hvd.init  # a broken build has no `init`
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"This process was launched as one of {expected_size} Horovod ranks, but Horovod "
                f"cannot be imported ({error}). Run scripts/install_horovod.sh with this Python, "
                "or launch with torchrun."
            ) from None
        # Once its thread has ended, Horovod raises ValueError for not being initialised.
        self._failures = (HorovodInternalError, RuntimeError, ValueError)
        self._to_other_ranks: set[Connection] = set()
        if self.is_elastic:
            notification_manager.init()
            notification_manager.register_listener(self)
        self._join()
        if not self.is_elastic and self.world_size != expected_size:
            raise InputError(
                f"The launcher started {expected_size} ranks, but Horovod sees {hvd.size()}: "
                "it was built without MPI. Launch with `horovodrun --gloo` or torchrun."
            )
        if self.is_main and torch.cuda.is_available() and not hvd.nccl_built():
            warn(
                "This Horovod has no NCCL, so gradients will travel slowly through the CPU. Run "
                "HOROVOD_GPU_OPERATIONS=NCCL scripts/install_horovod.sh, or launch with torchrun."
            )

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            with losing_ranks(*self._failures):
                yield
        except RankLostError:
            # Even Horovod's shutdown leaves these open, so a rank that waits for this one, and not
            # for the dead one, would hear of nothing until its timeout.
            hang_up(self._to_other_ranks)
            raise

    def _join(self) -> None:
        earlier = tcp_connections() if self.is_elastic else set()
        with self._talking():
            self._start()
            self.rank, self.world_size = self._hvd.rank(), self._hvd.size()
            self.local_rank, self.local_size = self._hvd.local_rank(), self._hvd.local_size()
        if self.is_elastic:
            self._to_other_ranks = tcp_connections() - earlier

    def on_hosts_updated(self, *_: object) -> None:
        """Horovod calls this on rank 0, from another thread."""
        self.hosts_changed = True

    def rejoin(self) -> None:
        self.hosts_changed = False
        self._hvd.shutdown()
        self._join()

    def sum_async(self, tensor: Tensor, name: str) -> Callable[[], Any]:
        # Horovod caches its negotiation by name, which must therefore fix the shape.
        name = f"{name}.{tensor.numel()}.{tensor.dtype}"
        with self._talking():
            handle = self._hvd.allreduce_async_(tensor, name=name, op=self._hvd.Sum)

        @self._talking()
        def wait() -> None:
            # Horovod's own wait spins, on the very cores that a CPU exchange needs.
            while not tensor.is_cuda and not self._hvd.poll(handle):
                time.sleep(_POLL_SECONDS)
            self._hvd.synchronize(handle)
            _follow_default_stream(tensor)

        return wait

    def broadcast(self, tensor: Tensor) -> None:
        # The default name counts this process's calls, and ranks may have joined at other times.
        name = f"broadcast.{tensor.numel()}.{tensor.dtype}.{tensor.device.type}"
        with self._talking():
            self._hvd.broadcast_(tensor.view(-1), root_rank=0, name=name)
        _follow_default_stream(tensor)

    def gather(self, value: T) -> list[T]:
        # The default name is the value's type, and ranks that differ in it would wait for ever.
        with self._talking():
            return self._hvd.allgather_object(value, name="gather")

    def close(self) -> None:
        self._hvd.shutdown()


def _follow_default_stream(tensor: Tensor) -> None:
    """Horovod returns once it has queued its work, and has only the default stream wait for it."""
    if tensor.is_cuda:
        device = tensor.device
        torch.cuda.current_stream(device).wait_stream(torch.cuda.default_stream(device))


def _set_defaults(is_elastic: bool) -> None:
    # We bucket gradients ourselves. Horovod fuses by timing, which would change the order of sums
    # from run to run. On a CPU, its negotiating every millisecond takes a tenth of a core.
    tuned = {"HOROVOD_FUSION_THRESHOLD": "0", "HOROVOD_CYCLE_TIME": "25"}
    for name in list(tuned)[: 1 if torch.cuda.is_available() else 2]:
        # With both of these set, Horovod crashes when it starts for the second time.
        if not (is_elastic and tuned.keys() & os.environ.keys()):
            os.environ.setdefault(name, tuned[name])
    # Otherwise the host waits for the GPU in every update. That wait is also where Horovod notices
    # a lost rank, which an elastic job must, as no launcher ends the others.
    if not is_elastic:
        os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "1")
    # Horovod's own thread answers for a busy rank, so only a slow start needs this long.
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(timeout_seconds(300)))
    os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", "1800")
