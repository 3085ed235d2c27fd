"""Compiles the Triton kernels for an NVIDIA card, with none at hand, and prints what each needs.

    python tests/kernels/build.py 90 [--quick]

The kernels are called as the model calls them, and everything happens but the launch. `--quick`
takes only the two widest heads, and stops before machine code, when shared memory is known.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from uniter_model.kernels import transport
from uniter_model.kernels.packed_attention import PackedRows, packed_attention

real_run = triton.JITFunction.run


def compile_only(kernel, *args, warmup, **kwargs):
    built = real_run(kernel, *args, warmup=True, **kwargs)
    needs = {"shared": built.metadata.shared}
    if built.asm["cubin"]:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(built.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            printed = subprocess.check_output(command, text=True)
        usage = re.search(r"REG:(\d+) STACK:(\d+)", printed)
        needs |= {"registers": int(usage[1]), "spilled": int(usage[2])}
    target = re.search(r"\.target sm_(\d+)", built.asm["ptx"])[1]
    case = {"type": str(args[0].dtype), "width": kwargs.get("D")}
    print(json.dumps({"kernel": built.name, "sm": target, **case, **needs}))


def call_kernels(widths):
    """Attention at these padded widths, with all that it can be asked for, and with none."""
    most, none = (torch.arange(4), 0.1), (None, 0)
    cases = list(product((torch.bfloat16, torch.float32), widths, [most]))
    for dtype, head_width, (order, p) in [*cases, (torch.float16, 64, none)]:
        qkv = torch.zeros(4, 3 * 12 * head_width, dtype=dtype, requires_grad=True)
        rows = PackedRows(torch.tensor([0, 4]), 4, order, has_fillers=False, on_triton=True)
        packed_attention(qkv, rows, 12, p).sum().backward()
    for words, regions in ((128, 128), (9, 4)):
        cost = torch.zeros(2, words, regions)
        transport._triton_plan(cost, cost[:, :, 0] == 0, cost[:, 0] == 0)


if __name__ == "__main__":
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
    triton.runtime.driver.set_active(card)
    triton.JITFunction.run = compile_only
    if "--quick" in sys.argv:
        CUDABackend.make_cubin = lambda *args: b""
        triton.knobs.cache.dir += "-without-machine-code"  # which must never be launched
    call_kernels((64, 128) if "--quick" in sys.argv else (16, 32, 64, 128))
