"""Our Triton kernels against the libraries', forward and backward, on one batch of `base`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.data import caption_lengths, region_counts
from benchmarks.measure import Setting, interleaved, ratio
from uniter_model.kernels.attention import attend
from uniter_model.kernels.choice import triton_unsupported_reason
from uniter_model.kernels.packed_attention import PackedRows, packed_attention
from uniter_model.kernels.transport import plain_transport_plan, transport_plan
from uniter_model.layout import Layout, RowGrid

_HEADS, _DROPOUT, _CALLS = 12, 0.1, 20


def run(setting: Setting) -> list[str]:
    device = torch.device(setting.device)
    if reason := triton_unsupported_reason(device):
        return [f"not run: {reason}"]
    count, heads = (3, 1) if setting.rehearses else (200, _HEADS)
    words = torch.tensor(caption_lengths(count) + 2, device=device)
    regions = torch.tensor(region_counts(count), device=device)
    cost = torch.rand(count, int(words.max()), int(regions.max()), device=device)
    masks = [torch.arange(int(n.max()), device=device) < n[:, None] for n in (words, regions)]
    transport: dict[str, Callable[[], object]] = {
        "ours": partial(transport_plan, cost, masks[0], masks[1], static=True),
        "PyTorch's operators": partial(plain_transport_plan, cost, *masks),
    }
    lines = []
    for name, works in (("attention", _attentions(words + regions, heads)), ("IPOT", transport)):
        times = interleaved({k: _replayed(work, setting) for k, work in works.items()}, 5)
        ours = times.pop("ours")
        lines += [f"{name}: {ratio(theirs, ours)} as fast as {k}" for k, theirs in times.items()]
    return lines


def _attentions(lens: Tensor, heads: int) -> dict[str, Callable[[], object]]:
    longest, total = int(lens.max()), int(lens.sum())
    dtype = torch.bfloat16 if lens.is_cuda else torch.float32
    values = torch.randn(total, 3, heads, 64, dtype=dtype, device=lens.device)
    rows = PackedRows.of(lens, longest, total, None, False)._replace(on_triton=True)
    layout, bounds = Layout.of(RowGrid.of(lens, longest, total)), rows.bounds.int()

    def on_a_grid(qkv: Tensor) -> Tensor:
        query, key, value = layout.keys.pad(qkv).permute(2, 0, 3, 1, 4)
        return layout.keys.unpad(attend(query, key, value, layout.bias, _DROPOUT).transpose(1, 2))

    def flash(qkv: Tensor) -> Tensor:  # the public varlen_attn has no dropout
        sizes = bounds, bounds, longest, longest, _DROPOUT, False, False
        return torch.ops.aten._flash_attention_forward(*qkv.unbind(1), *sizes)[0]

    def both_passes(forward: Callable[[Tensor], Tensor]) -> None:
        qkv = values.detach().requires_grad_()
        context = forward(qkv)
        torch.autograd.grad(context, qkv, context.detach())

    forms: dict[str, Callable[[Tensor], Tensor]] = {
        "ours": lambda qkv: packed_attention(qkv.flatten(1), rows, heads, _DROPOUT),
        "SDPA on a padded grid": on_a_grid,
    }
    if lens.is_cuda:
        forms["FlashAttention on packed rows"] = flash
    return {name: partial(both_passes, form) for name, form in forms.items()}


def _replayed(work: Callable[[], object], setting: Setting) -> Callable[[], object]:
    """As a graph, so that Python's time is left out."""
    if not setting.is_gpu:
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS):
            work()
    return graph.replay
