"""Tensors on the simulated device, and what each operator does with them."""

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.gpu.simulated import streams
from tests.gpu.simulated.graphs import tensors_in

aten = torch.ops.aten
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, twin):
        layout = {"strides": twin.stride(), "storage_offset": twin.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, twin.shape, dtype=twin.dtype, device=GPU, **layout)
        tensor.twin = twin
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    def data_ptr(self):
        return self.twin.data_ptr()

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def record_stream(self, stream):
        """Memory is never reused here."""

    def __repr__(self):
        return f"cuda {self.twin!r}"

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        raise RuntimeError("a CUDA tensor is pickled")

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy


class Factories(TorchDispatchMode):
    """Catches the operators that name the device but take no tensor of it, such as `zeros`."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def _twins(tensors):
    return [tensor.twin for tensor in tensors if isinstance(tensor, GpuTensor)]


def dispatch(op, args, kwargs):
    given = [] if op.namespace == "profiler" else tensors_in((args, kwargs))
    read, device = _twins(given), kwargs.get("device")
    ends_on_gpu = bool(read) if device is None else device.type == "cuda"
    if not (read or ends_on_gpu):
        return op(*args, **kwargs)
    if op.overloadpacket is aten.copy_:
        ends_on_gpu = isinstance(args[0], GpuTensor)
    _obey_cuda(op, args, kwargs, [t for t in given if not isinstance(t, GpuTensor)], ends_on_gpu)

    written = _written_by(op, args, kwargs)
    twin_args, twin_kwargs = tree_map_only(GpuTensor, lambda t: t.twin, (args, kwargs))
    if device is not None:
        twin_kwargs["device"] = CPU
    kernel, capture = _cpu_kernel(op, twin_args), streams.host.capture
    computes = not (op.is_view or op.overloadpacket is aten._unsafe_view)
    if computes:
        streams.check_reads(read, op)
    if capture is not None:
        capture.remember(_twins(written))
    result = kernel(*twin_args, **twin_kwargs)
    if computes and ends_on_gpu:
        streams.note_writes(tensors_in(result) + _twins(written))
        if capture is not None and torch.Tag.inplace_view not in op.tags:
            capture.record(kernel, twin_args, twin_kwargs, tensors_in(result), _twins(written))

    for tensor in written:
        _follow_twin(tensor)
    originals = {id(getattr(tensor, "twin", tensor)): tensor for tensor in written}

    def wrapped(twin):
        if id(twin) in originals:
            return originals[id(twin)]
        return GpuTensor(twin) if ends_on_gpu else twin

    return tree_map_only(torch.Tensor, wrapped, result)


def _obey_cuda(op, args, kwargs, on_host, ends_on_gpu):
    """Raises where CUDA would, and waits where it would."""
    name = op.overloadpacket
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in (aten._to_copy, aten.copy_):
        is_async = kwargs.get("non_blocking") or args[2:3] == (True,)
        if not ends_on_gpu:
            streams.wait_for_device("a copy to the host")
        elif on_host and (streams.host.capture is not None or not is_async):
            streams.wait_for_device("a copy from the host")
    elif name in _INDEXING and isinstance(args[0], GpuTensor):
        _obey_indexing(op, args, on_host)
    elif kwargs.get("device") is None and _mixes_devices(name, on_host):
        raise _mixed_devices(op)
    elif torch.Tag.data_dependent_output in op.tags or (
        torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    ):
        streams.wait_for_device(str(name))


def _obey_indexing(op, args, on_host):
    indices = [index for index in args[1] if index is not None]
    has_host_values = len(args) > 2 and not isinstance(args[2], GpuTensor)
    if has_host_values and args[2].dim():
        raise _mixed_devices(op)
    is_masked_fill = has_host_values and [index.dtype for index in indices] == [torch.bool]
    if not is_masked_fill and (on_host or any(index.dtype.itemsize == 1 for index in indices)):
        streams.wait_for_device("indexing by a mask or from the host")


def _mixes_devices(name, on_host):
    """Most operators take a single number from the host."""
    takes_numbers = name not in (aten.stack, aten.cat, *_INDEXING)
    return any(tensor.dim() or not takes_numbers for tensor in on_host)


def _mixed_devices(op):
    return RuntimeError(f"Expected all tensors to be on the same device, cuda:0 or cpu ({op})")


def _written_by(op, args, kwargs):
    if not op._schema.is_mutable:
        return []
    arguments = op._schema.arguments
    named = dict(zip((argument.name for argument in arguments), args)) | kwargs
    return tensors_in(
        [named.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    )


def _cpu_kernel(op, args):
    """`op`, unless CUDA's form of it takes other types or rounds otherwise."""
    name = op.overloadpacket
    if name in (aten._softmax, aten._log_softmax) and args[2]:
        return lambda x, dim, half_to_float: op(x.float(), dim, False)
    if name in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        return lambda grad, y, dim, dtype: op(grad, y, dim, grad.dtype).to(dtype)
    is_product = name in (aten.mm, aten.addmm, aten.bmm) and args[-1].dtype == torch.float32
    if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return lambda *given, **options: op(*given[:-2], *map(_as_tf32, given[-2:]), **options)
    return op


def _as_tf32(values):
    """Rounded to ten bits of mantissa."""
    return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _follow_twin(tensor):
    """After an operator that changes a shape in place."""
    twin = getattr(tensor, "twin", tensor)
    if (tensor.shape, tensor.stride()) != (twin.shape, twin.stride()):
        as_meta = torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta)
        with no_dispatch(), as_meta, torch.no_grad():
            tensor.as_strided_(twin.shape, twin.stride(), twin.storage_offset())
