"""Which device a rank uses, and in which precision."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from uniter.distributed.base import Engine
from uniter_data import InputError
from uniter_data.errors import suggest

_DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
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

    @property
    def is_mixed(self) -> bool:
        return self.dtype != torch.float32

    @property
    def has_bf16(self) -> bool:
        """Whether the GPU has bfloat16. A CPU's does not count, as it is seldom faster."""
        return self.is_gpu and torch.cuda.get_device_capability(self.device) >= (8, 0)

    @contextmanager
    def products(self) -> Iterator[None]:
        """Float32 products round to TF32 only under that precision.

        torch allows it for convolutions by default, and NVIDIA's images for all products.
        """
        wanted, backends = self.precision == "tf32", torch.backends
        # Each is read by its newer name, which answers whichever of the two has set it.
        current = {
            backends.cuda.matmul: backends.cuda.matmul.fp32_precision == "tf32",
            backends.cudnn: cast(Any, backends.cudnn).conv.fp32_precision == "tf32",
        }
        changed: list[Any] = [
            b for b, allows in current.items() if self.is_gpu and allows != wanted
        ]
        try:
            for backend in changed:
                backend.allow_tf32 = wanted
            yield
        finally:
            for backend in changed:
                backend.allow_tf32 = not wanted

    @contextmanager
    def autocast(self, cache: bool = True) -> Iterator[None]:
        """Around a forward pass."""
        dtype = self.dtype if self.is_mixed else None
        with self.products(), torch.autocast(self.device.type, dtype, self.is_mixed, cache):
            yield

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


def compute_on(
    device: str | torch.device | None, precision: str = "auto", allow_mixed: bool = True
) -> Compute:
    """Choose where and how to compute. Without a `device`, take a GPU if there is one."""
    if precision not in ("auto", *_DTYPES):
        raise InputError(f"There is no precision {precision!r}. {suggest(precision, _DTYPES)}")
    compute = Compute(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    if compute.is_gpu:
        # For extractors and users' heads too: it plans anew for each shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if precision == "bf16" and not compute.has_bf16:
            raise InputError("This GPU has no bf16. Set precision to fp16 or auto.")
    if precision == "auto" and compute.is_gpu and allow_mixed:
        precision = "bf16" if compute.has_bf16 else "fp16"
    return replace(compute, precision="fp32" if precision == "auto" else precision)


def choose_compute(engine: Engine, precision: str = "auto", allow_mixed: bool = True) -> Compute:
    """Claim this rank's GPU, or its share of the cores."""
    if not torch.cuda.is_available():
        if engine.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(cores_per_rank(engine))
        keep_freed_memory()
        _keep_few_kernels()
        return compute_on("cpu", precision)
    if engine.local_rank >= torch.cuda.device_count():
        raise InputError(
            f"{engine.local_size} ranks run on a host with {torch.cuda.device_count()} GPUs. "
            "Start one rank for each GPU, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    torch.cuda.set_device(engine.local_rank)
    return compute_on(torch.device("cuda", engine.local_rank), precision, allow_mixed)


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
