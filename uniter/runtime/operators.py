"""Watching the operators that Python issues, for those that a CUDA graph could not repeat."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_MASKED_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_HOST_COPIES = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__, Tensor.__repr__)


class OperatorLog(TorchDispatchMode):
    """A context manager. It finds the same on a CPU as on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []  # each operator, with its shapes and numbers
        self.unsupported_reasons: list[str] = []
        self._host_copies = _HostCopies(self.unsupported_reasons)

    def __enter__(self) -> "OperatorLog":
        self._host_copies.__enter__()
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._host_copies.__exit__(*failure)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "profiler":
            given = tree_leaves([args, kwargs])
            self.calls.append((op, *(v.shape if isinstance(v, Tensor) else v for v in given)))
        if reason := _unsupported_reason(op, args, kwargs or {}):
            self.unsupported_reasons.append(reason)
        return op(*args, **(kwargs or {}))


def _unsupported_reason(op: Any, args: Any, kwargs: Any) -> str | None:
    if torch.Tag.data_dependent_output in op.tags:
        return "reads a value back"
    if op.overloadpacket is _aten.lift_fresh:
        return "makes a tensor from Python values"
    if op.overloadpacket in _MASKED_INDEXING:
        varies = any(index is not None and index.dtype.itemsize == 1 for index in args[1])
    else:
        varies = torch.Tag.dynamic_output_shape in op.tags and not kwargs.get("output_size")
    return "has a shape that depends on the data" if varies else None


class _HostCopies(TorchFunctionMode):
    """On a CPU these read memory without any operator."""

    def __init__(self, unsupported_reasons: list[str]) -> None:
        self._reasons = unsupported_reasons

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_COPIES:
            self._reasons.append("reads a value back")
        return func(*args, **(kwargs or {}))
