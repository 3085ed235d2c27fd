"""Packed attention against its definition in float64, on a GPU or in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DEVICE, assert_near
from uniter_model.kernels.attention import attend
from uniter_model.kernels.packed_attention import PackedRows, packed_attention

pytestmark = pytest.mark.slow

LENS = [5, 0, 1, 64, 65, 512, 0]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no GPU")
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]


def rows_of(lens, order=None, fillers=0):
    tensor = torch.tensor(lens, device=DEVICE)
    return PackedRows.of(tensor, max(lens), sum(lens) + fillers, order, fillers > 0)


def by_definition(qkv, lens, heads, order=None, gains=None):
    """gains: for each row, what dropout multiplies its weights (heads, n, n) by."""
    parts, first = [], 0
    for number, row in enumerate(qkv[: sum(lens)].double().split(lens)):
        q, k, v = row.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
        scores = q @ k.mT / q.size(2) ** 0.5
        if order is not None:
            own = order[first : first + len(row)]
            scores = scores.masked_fill(own[None] > own[:, None], -torch.inf)
        weights = scores.softmax(2) * (1 if gains is None else gains[number])
        parts.append((weights @ v).transpose(0, 1).flatten(1))
        first += len(row)
    return torch.cat(parts)


def random_qkv(tokens, width, dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(tokens, 3 * width, device=DEVICE).to(dtype).requires_grad_()


def assert_same_with_gradient(found, expected, qkv):
    grad, tolerance = torch.randn_like(found), TOLERANCES[qkv.dtype]
    assert_near(found.double(), expected, tolerance)
    gradients = [torch.autograd.grad(y, qkv, grad.to(y.dtype))[0] for y in (found, expected)]
    assert_near(*gradients, 2 * tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("ordered", [False, True])
def test_the_kernel_matches_forward_and_backward(triton_kernels, dtype, ordered):
    qkv = random_qkv(sum(LENS), 64, dtype)
    # Many of these tokens see nothing in their row's first tile.
    order = torch.arange(sum(LENS), device=DEVICE).flip(0) // 7 if ordered else None
    rows = rows_of(LENS, order)
    assert rows.on_triton
    found = packed_attention(qkv, rows, 1, 0)
    assert_same_with_gradient(found, by_definition(qkv, LENS, 1, order), qkv)


@pytest.mark.parametrize("head_width", [4, 24, 128, 160])
def test_heads_of_any_width_and_fillers(triton_kernels, head_width):
    lens = [7, 40, 0]
    qkv = random_qkv(sum(lens) + 50, 3 * head_width)
    found = packed_attention(qkv, rows_of(lens, fillers=50), 3, 0)
    assert found.isfinite().all()
    assert_same_with_gradient(found[: sum(lens)], by_definition(qkv, lens, 3), qkv)


def dropout_gains(lens, heads, p, seed):
    """Read off the kernel: with equal scores, one-hot values show 64 of a row's keys at a time."""
    columns = torch.cat([torch.arange(n, device=DEVICE) for n in lens])
    shown = []
    for first in range(0, max(lens), 64):
        qkv = torch.zeros(sum(lens), 3, heads, 64, device=DEVICE, dtype=torch.float16)
        qkv[:, 2] = (columns[:, None] == first + torch.arange(64, device=DEVICE))[:, None]
        torch.manual_seed(seed)
        shown.append(packed_attention(qkv.flatten(1), rows_of(lens), heads, p).view(-1, heads, 64))
    kept = torch.cat(shown, dim=2).split(lens)
    return [(row[:, :, : len(row)].transpose(0, 1) > 0).double() / (1 - p) for row in kept]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_passes_drop_the_same_weights(triton_kernels, dtype):
    lens = [0, 1, 64, 65, 130]
    qkv, gains = random_qkv(sum(lens), 128, dtype), dropout_gains(lens, 2, 0.25, seed=1)
    torch.manual_seed(1)
    found = packed_attention(qkv, rows_of(lens), 2, 0.25)
    assert_same_with_gradient(found, by_definition(qkv, lens, 2, gains=gains), qkv)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_has_its_rate_and_no_pattern(triton_kernels, p):
    first, second = (torch.stack(dropout_gains([64] * 12, 2, p, seed)) == 0 for seed in (1, 2))
    assert float(first.float().mean()) == pytest.approx(p, abs=0.005)
    for other in (second, *(first.roll(1, axis) for axis in range(4))):  # row, head, query, key
        assert float((first & other).float().mean()) == pytest.approx(p * p, abs=0.005)


@given(st.lists(st.integers(0, 9), min_size=1).filter(any), st.booleans(), st.integers(0, 20))
def test_the_plain_form_matches(lens, ordered, fillers):
    qkv = random_qkv(sum(lens) + fillers, 16)
    order = torch.randint(3, (len(qkv),), device=DEVICE) if ordered else None
    found = packed_attention(qkv, rows_of(lens, order, fillers)._replace(on_triton=False), 2, 0)
    assert found.isfinite().all()
    assert_same_with_gradient(found[: sum(lens)], by_definition(qkv, lens, 2, order), qkv)


def test_sdpa_may_not_choose_cudnn(monkeypatch):
    def report_cudnn(*_, **__):
        return torch.backends.cuda.cudnn_sdp_enabled()

    torch.backends.cuda.enable_cudnn_sdp(True)
    monkeypatch.setattr(F, "scaled_dot_product_attention", report_cudnn)
    assert attend(*torch.zeros(4, 1, 1, 1, 1), p=0) is False
