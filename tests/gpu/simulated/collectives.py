"""Real Horovod and torch.distributed for the simulated device: Gloo carries the twins.

The order of streams is that of each library with NCCL.
"""

import os
from functools import partial
from types import SimpleNamespace

import torch.distributed as dist

from tests.gpu.simulated import streams
from tests.gpu.simulated.tensors import GpuTensor

_NCCL = streams.Stream()


def _begin(collective, tensor, *args, **kwargs):
    """On NCCL's own stream, after the work that the current one has been given."""
    if not isinstance(tensor, GpuTensor):
        return collective(tensor, *args, **kwargs)
    _NCCL.wait_stream(streams.host.stream)
    with streams.using(_NCCL):
        streams.check_reads([tensor.twin], "a collective")
        streams.note_writes([tensor.twin])
    return collective(tensor.twin, *args, **kwargs)


def _for_horovod():
    import horovod.torch as hvd

    real_wait, real_sum, on_gpu = hvd.synchronize, hvd.allreduce_async_, set()

    def noting(collective, tensor, *args, **kwargs):
        handle = _begin(collective, tensor, *args, **kwargs)
        on_gpu.update([handle] if tensor.is_cuda else [])
        return handle

    def synchronize(handle):
        real_wait(handle)
        if handle in on_gpu and os.environ.get("HOROVOD_ENABLE_ASYNC_COMPLETION") == "1":
            streams.DEFAULT.wait_stream(_NCCL)
        elif handle in on_gpu:
            with streams.using(_NCCL):
                streams.wait_for_device("Horovod's synchronize")

    hvd.allreduce_async_, hvd.synchronize = partial(noting, real_sum), synchronize
    hvd.broadcast_ = lambda *args, **kwargs: synchronize(
        noting(hvd.broadcast_async_, *args, **kwargs)
    )
    hvd.nccl_built = lambda: True


def _for_torch():
    real_start, real_sum, real_broadcast = dist.init_process_group, dist.all_reduce, dist.broadcast

    def follow(work):
        work.wait()
        streams.host.stream.wait_stream(_NCCL)

    def all_reduce(tensor, async_op):
        work = _begin(real_sum, tensor, async_op=async_op)
        return SimpleNamespace(wait=partial(follow, work)) if tensor.is_cuda else work

    dist.init_process_group = lambda backend, *args: real_start("cpu:gloo", *args)
    dist.all_reduce = all_reduce
    dist.broadcast = lambda tensor, src: follow(_begin(real_broadcast, tensor, src, async_op=True))


def install():
    (_for_horovod if "HOROVOD_SIZE" in os.environ else _for_torch)()
