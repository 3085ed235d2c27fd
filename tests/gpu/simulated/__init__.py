"""A simulated CUDA device for a CPU build of torch. `install` must come before torch is imported.

Tensors have the device cuda:0 and keep their numbers in a twin on the CPU. So CUDA's autocast
rules, every `is_cuda` branch, the copies ahead and the real CudaGraphs class all run. It raises on
mixed devices, on races between streams, and on what a capture forbids. It knows nothing of CUDA's
kernels, of memory pools or of NCCL.
"""

import ctypes
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

VARIABLE = "UNITER_SIMULATED_GPU"
_SOURCE = Path(__file__).with_name("device_guard.cpp")


def is_wanted():
    return os.environ.get(VARIABLE) == "1"


def unsupported_reason():
    if any(_torch_folder().glob("lib/libc10_cuda*")):
        return "the simulated GPU needs a CPU build of torch, and this is a CUDA build"
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    return None


def install():
    assert "torch" not in sys.modules, "torch has already decided that there is no CUDA"
    ctypes.CDLL(str(_device_guard()))
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("UNITER_KERNELS", "plain")  # the interpreter is too slow for every test
    from tests.gpu.simulated import torch_api

    torch_api.install()


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _device_guard():
    """Built once for each torch."""
    version, torch = importlib.metadata.version("torch"), _torch_folder()
    library = Path(__file__).parents[3] / "build" / f"device_guard-{version}.so"
    if not library.exists() or library.stat().st_mtime < _SOURCE.stat().st_mtime:
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", _SOURCE]
        command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
        unfinished.replace(library)
    return library
