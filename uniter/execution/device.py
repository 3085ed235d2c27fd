"""Which device a rank uses, and in which precision."""

import ctypes
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch

from uniter.engines.base import Engine
from uniter_data import InputError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str = "fp32"

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self, cache: bool = True) -> torch.autocast:
        mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if mixed else None, mixed, cache)

    def seed(self, seed: int) -> None:
        """Seed this device alone; torch.manual_seed visits every back end."""
        if self.is_gpu:
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def idle_test(self) -> Callable[[], bool]:
        """Tells, without waiting, whether the device has finished all that it has been given."""
        return torch.cuda.current_stream().record_event().query if self.is_gpu else lambda: True

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.is_gpu else "the CPU"
        return f"{name} in {self.precision}"


def choose_compute(engine: Engine, precision: str = "auto", allow_mixed: bool = True) -> Compute:
    """Claim this rank's GPU, or its share of the cores."""
    if not torch.cuda.is_available():
        if engine.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(cores_per_rank(engine))
        keep_freed_memory()
        _keep_few_kernels()
        return Compute(torch.device("cpu"), "fp32" if precision == "auto" else precision)
    if engine.local_rank >= torch.cuda.device_count():
        raise InputError(
            f"{engine.local_size} ranks run on a host with {torch.cuda.device_count()} GPUs. "
            "Start one rank for each GPU, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    torch.cuda.set_device(engine.local_rank)
    torch.backends.cuda.enable_cudnn_sdp(
        False
    )  # for users' heads too: it plans anew for each shape
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        raise InputError("This GPU has no bf16. Set precision to fp16 or auto.")
    if precision == "auto":
        precision = "fp32" if not allow_mixed else "bf16" if has_bf16 else "fp16"
    return Compute(torch.device("cuda", engine.local_rank), precision)


def cores_per_rank(engine: Engine) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // engine.local_size)


def keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel at once, so each step would fault them in anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def _keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each shape. Ours rarely repeat, and the kept ones pin the heap."""
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "16")
