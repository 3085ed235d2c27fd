"""`doctor`: what this machine has, what is wrong with it, and how fast its ranks talk."""

import importlib.util
import platform
import shutil
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from uniter.distributed.base import Engine
from uniter.distributed.network import addresses, gloo_interface
from uniter.errors import RunError
from uniter.runtime.device import choose_compute
from uniter.terminal import say

_ENOUGH_SHARED_MEMORY = 1 << 30  # for each GPU: 4 workers hold 8 batches of 30 MB, and NCCL more
_BUILD_HOROVOD = "Run scripts/install_horovod.sh with this Python, or launch with torchrun."
_ALL_REDUCE_BYTES, _ROUNDS = 64 << 20, 3


class Finding(NamedTuple):
    subject: str
    state: str
    fix: str = ""


def doctor(engine: Engine) -> None:
    findings = list(examine()) if engine.local_rank == 0 else []
    for host, of_host in engine.gather((socket.gethostname(), findings)):
        if of_host and engine.is_main:
            say(host)
            for finding in of_host:
                say(f"  {finding.subject:<14} {finding.state}")
                if finding.fix:
                    say(f"  {'':<14} Fix: {finding.fix}")
    if engine.world_size > 1:
        rate = all_reduce_rate(engine) / 1e9
        bus = rate * 2 * (engine.world_size - 1) / engine.world_size
        if engine.is_main:
            say(
                f"All-reduce of 64 MiB over {engine.world_size} ranks under {engine.name}: "
                f"correct, at {rate:.2f} GB/s (bus bandwidth {bus:.2f} GB/s)."
            )
    else:
        say("Run this under horovodrun or torchrun to test an all-reduce.")


def examine() -> Iterator[Finding]:
    yield Finding("Python", platform.python_version())
    yield Finding("torch", f"{torch.__version__}, {torch.get_num_threads()} threads")
    yield from _gpus()
    yield _triton()
    yield _horovod()
    yield _apex()
    yield _interface()
    yield _shared_memory()


def _gpus() -> Iterator[Finding]:
    if torch.version.cuda is None:
        yield Finding("CUDA", "not in this torch", "To use GPUs, install a CUDA build of torch.")
    else:
        yield Finding("CUDA", torch.version.cuda)
        if torch.distributed.is_nccl_available():
            yield Finding("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
    if not torch.cuda.is_available():
        fix = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES; in Docker, pass `--gpus all`."
        yield Finding("GPUs", "none; training runs on the CPU", fix if torch.version.cuda else "")
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        precision = "bf16" if gpu.major >= 8 else "fp16 only"
        yield Finding(
            f"GPU {number}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {precision}"
        )


def _triton() -> Finding:
    if importlib.util.find_spec("triton") is None:
        fix = "static_shapes is slower without it: install the version that this torch names."
        return Finding("Triton", "not installed", fix if torch.cuda.is_available() else "")
    return Finding("Triton", importlib.import_module("triton").__version__)


def _horovod() -> Finding:
    if importlib.util.find_spec("horovod") is None:
        return Finding("Horovod", "not installed", _BUILD_HOROVOD)
    try:
        import horovod
        import horovod.torch as hvd

        built = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    except (ImportError, AttributeError, OSError) as error:
        return Finding("Horovod", f"does not load in this torch ({error})", _BUILD_HOROVOD)
    back_ends = ", ".join(f"{name} {'yes' if has else 'no'}" for name, has in built.items())
    lacks_nccl = torch.cuda.is_available() and not built["NCCL"]
    fix = "For GPUs, run HOROVOD_GPU_OPERATIONS=NCCL scripts/install_horovod.sh."
    return Finding("Horovod", f"{horovod.__version__}: {back_ends}", fix if lacks_nccl else "")


def _apex() -> Finding:
    fix = "Only fused_adam and fused_lamb need it: use NVIDIA's PyTorch image, or optim adamw."
    if importlib.util.find_spec("apex") is None:
        return Finding("apex", "not installed", fix)
    try:
        importlib.import_module("apex.optimizers")
    except Exception:  # the PyPI package of that name fails in its own ways
        return Finding("apex", "not NVIDIA's, or broken", f"Run `pip uninstall apex`. {fix}")
    if importlib.util.find_spec("amp_C") is None:
        return Finding("apex", "built without its CUDA extensions", fix)
    return Finding("apex", "installed, with its CUDA extensions")


def _interface() -> Finding:
    (name, reason), known = gloo_interface(), addresses()
    others = ", ".join(other for other in known if other != "lo") or "an interface"
    fix = f"For several hosts, set NCCL_SOCKET_IFNAME, or GLOO_SOCKET_IFNAME, to one of: {others}."
    first = name.split(",")[0]
    state = f"{name} ({', '.join(known.get(first, ['not on this host']))}), from {reason}"
    return Finding("interface", state, fix if first == "lo" or first not in known else "")


def _shared_memory() -> Finding:
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:
        return Finding("shared memory", "there is no /dev/shm", "Set n_workers to 0.")
    is_short = free < _ENOUGH_SHARED_MEMORY * max(1, torch.cuda.device_count())
    fix = "Start Docker with `--ipc=host` or `--shm-size=16g`, or set n_workers to 0."
    return Finding("shared memory", f"{free / 2**30:.1f} GiB free", fix if is_short else "")


def all_reduce_rate(engine: Engine) -> float:
    """Bytes per second in the best round, on the device that training would use."""
    with engine.together():
        device = choose_compute(engine).device
    best, ranks = float("inf"), engine.world_size
    for _ in range(_ROUNDS):
        values = torch.full((_ALL_REDUCE_BYTES // 4,), engine.rank + 1.0, device=device)
        engine.gather(None)
        started = time.perf_counter()
        float(engine.sum(values)[-1])
        best = min(best, time.perf_counter() - started)
        with engine.together():
            if not (values == ranks * (ranks + 1) / 2).all():
                raise RunError("The all-reduce gave a wrong sum. Check the network and NCCL.")
    return _ALL_REDUCE_BYTES / best
