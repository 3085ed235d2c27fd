"""Compiles the Triton kernels for an NVIDIA card, with none at hand, and prints what each needs.

    python tests/kernels/build.py 90

The kernels are called as the model calls them, and everything happens but the launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from uniter_model.kernels import transport
from uniter_model.kernels.packed_attention import PackedRows, packed_attention

real_run = triton.JITFunction.run


def compile_only(kernel, *args, warmup, **kwargs):
    built = real_run(kernel, *args, warmup=True, **kwargs)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(built.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    needs = {"registers": int(usage[1]), "spilled": int(usage[2]), "shared": built.metadata.shared}
    target = re.search(r"\.target sm_(\d+)", built.asm["ptx"])[1]
    print(json.dumps({"kernel": built.name, "sm": target, "type": str(args[0].dtype), **needs}))


def call_kernels():
    for dtype, head_width, order, p in (
        (torch.bfloat16, 64, None, 0.1),
        (torch.float16, 64, torch.arange(4), 0.1),
        (torch.float32, 64, None, 0),
        (torch.bfloat16, 8, None, 0),
    ):
        qkv = torch.zeros(4, 3 * 12 * head_width, dtype=dtype, requires_grad=True)
        rows = PackedRows(torch.tensor([0, 4]), 4, order, has_fillers=False, on_triton=True)
        packed_attention(qkv, rows, 12, p).sum().backward()
    for words, regions in ((70, 100), (9, 4)):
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
    call_kernels()
