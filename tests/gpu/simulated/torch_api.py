"""Makes `torch.cuda` answer for the simulated device."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils import _foreach_utils

from tests.gpu.simulated import graphs, streams
from tests.gpu.simulated.tensors import Factories, GpuTensor

_CARD = SimpleNamespace(name="Simulated H100", major=9, minor=0, total_memory=80 << 30)
_CUDA = {
    "_lazy_init": lambda: None,
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "set_device": lambda device: None,
    "device": lambda device: nullcontext(),
    "device_of": lambda tensor: nullcontext(),
    "get_device_properties": lambda device=None: _CARD,
    "is_bf16_supported": lambda including_emulation=True: True,
    "manual_seed": torch.default_generator.manual_seed,
    "manual_seed_all": lambda seed: None,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: None,
    "Stream": streams.Stream,
    "stream": streams.using,
    "current_stream": lambda device=None: streams.host.stream,
    "default_stream": lambda device=None: streams.DEFAULT,
    "synchronize": lambda device=None: streams.wait_for_device("synchronize"),
    "set_sync_debug_mode": lambda mode: setattr(streams.host, "sync_debug_mode", mode),
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capturing,
    "graph_pool_handle": lambda: 0,
    "is_current_stream_capturing": lambda: streams.host.capture is not None,
}


def _convert_module(module, convert, recurse=True):
    """In place of `Module._apply`, which cannot set a parameter's data to another class."""
    for parameter in module.parameters():
        with torch.no_grad():
            converted = convert(parameter)
        if converted is not parameter:
            torch.utils.swap_tensors(
                parameter, torch.nn.Parameter(converted, parameter.requires_grad)
            )
    for part in module.modules():
        for name, buffer in part._buffers.items():
            part._buffers[name] = None if buffer is None else convert(buffer)
    return module


def install():
    for name, value in _CUDA.items():
        setattr(torch.cuda, name, value)
    torch.cuda.get_device_name = lambda device=None: _CARD.name
    torch.cuda.get_device_capability = lambda device=None: (_CARD.major, _CARD.minor)
    torch.cuda.max_memory_reserved = lambda device=None: _CARD.total_memory // 8
    torch.cuda.memory_reserved = lambda device=None: _CARD.total_memory // 16
    torch.cuda.mem_get_info = lambda device=None: (_CARD.total_memory // 2, _CARD.total_memory)
    torch.cuda.memory._record_memory_history = lambda enabled="all", max_entries=0: None
    torch.cuda.memory._snapshot = lambda *args, **options: {"segments": []}
    torch.accelerator.set_device_index = lambda index: None
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.current_stream = _CUDA["current_stream"]
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    torch.nn.Module._apply = _convert_module
    _foreach_utils._foreach_supported_types.append(GpuTensor)
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then makes a visible copy
    torch.autograd.set_multithreading_enabled(False)  # the mode below belongs to this thread
    Factories().__enter__()

    from uniter.training.logging import throughput

    throughput._measured_peak = lambda compute, threads: 1e12  # its products are a GPU's size
