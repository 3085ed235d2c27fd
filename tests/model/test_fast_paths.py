"""Each shortcut against the plain computation."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_near
from uniter.evaluation.token_scores import _top_k
from uniter_model import UniterConfig
from uniter_model.attention import SelfAttention
from uniter_model.heads import WordHead
from uniter_model.kernels.attention import attend, attention_weights
from uniter_model.kernels.dropout import dropout
from uniter_model.kernels.linear import linear
from uniter_model.kernels.vocabulary_loss import vocabulary_loss
from uniter_model.layout import Layout, RowGrid


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    ones = torch.ones(1000, 501, requires_grad=True)
    dropped = dropout(ones, 0.1)
    assert float((dropped == 0).float().mean()) == pytest.approx(0.1, abs=0.002)
    assert float(dropped.detach().mean()) == pytest.approx(1, abs=0.003)
    dropped.sum().backward()
    assert_near(ones.grad, dropped.detach())
    assert not torch.equal(dropout(ones, 0.1), dropped)
    torch.manual_seed(0)
    assert_near(dropout(ones, 0.1, residual=ones), dropped + 1)


def test_written_out_attention_equals_sdpa():
    query, key, value = torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    bias = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, -torch.inf, -torch.inf]])[:, None, None]
    expected = attend(query, key, value, bias, p=0)
    assert_near(attention_weights(query, key, bias) @ value, expected)
    assert_near(attend(query, key, value, bias, p=1e-9), expected)


@pytest.mark.parametrize("scale", [1, 60])
def test_the_fused_loss_equals_cross_entropy(scale):
    torch.manual_seed(0)
    inputs = [
        (torch.randn(shape) * s).requires_grad_()
        for shape, s in (((9, 6), scale), ((50, 6), 1), ((50,), 1))
    ]
    logits = F.linear(*inputs)
    targets, weights = torch.cat([logits[:4].argmax(1), torch.arange(5)]), torch.rand(9)
    expected = F.cross_entropy(logits, targets, reduction="none")
    loss, correct = vocabulary_loss(*inputs, targets)
    assert_near(loss, expected)
    assert torch.equal(correct, logits.argmax(1) == targets)
    assert_near(
        torch.autograd.grad(loss @ weights, inputs), torch.autograd.grad(expected @ weights, inputs)
    )


@pytest.mark.parametrize("width", [7, 320, 1001])
def test_grouped_top_k_equals_top_k(width):
    scores = torch.randn(40, width, generator=torch.Generator().manual_seed(0))
    scores[0, -5:] += 9
    assert_near(tuple(_top_k(scores, 5)), tuple(scores.topk(5)), 0)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=6).filter(any))
def test_a_grid_pads_and_unpads(lens):
    flat = torch.arange(sum(lens))
    grid = RowGrid.of(torch.tensor(lens), max(lens), sum(lens))
    assert grid.is_real.sum(1).tolist() == lens
    assert torch.equal(grid.pad(flat)[grid.is_real], flat)
    assert torch.equal(grid.unpad(grid.pad(flat)), flat)


def test_pooling_unseen_tokens_is_exact_while_they_are_alike():
    torch.manual_seed(0)
    head, seen = WordHead(torch.nn.Embedding(20, 6)), torch.tensor([2, 3, 11, 19])
    with torch.no_grad():
        head.decoder["weight"][~torch.isin(torch.arange(20), seen)] = torch.randn(6)
    hidden, results = torch.randn(4, 6), []
    for _ in range(2):
        loss, _ = head.loss(hidden, seen)
        results.append((loss, torch.autograd.grad(loss.sum(), list(head.parameters()))))
        head.pool_unseen(seen)
    assert_near(*results)


@pytest.mark.parametrize("mkl_is_slow", [False, True])
@pytest.mark.parametrize("width", [5, 520])
def test_our_linear_equals_torchs(monkeypatch, mkl_is_slow, width):
    monkeypatch.setattr("uniter_model.kernels.linear._MKL_IS_SLOW", mkl_is_slow)
    torch.manual_seed(0)
    shapes = (9, width + 1), (width, width + 1), (width,)
    inputs = [(torch.randn(shape) / width**0.25).requires_grad_() for shape in shapes]
    expected = F.linear(*inputs)
    gradients = [torch.autograd.grad(y.sum(), inputs) for y in (linear(*inputs), expected)]
    assert_near(*gradients, 1e-5)
    with torch.no_grad():
        assert_near(linear(*inputs), expected, 1e-5)


@given(st.lists(st.integers(12, 20), min_size=1, max_size=4), st.booleans(), st.integers(0, 99))
def test_a_few_queries_get_what_all_queries_get(lens, ordered, seed):
    torch.manual_seed(seed)
    attention, total = SelfAttention(UniterConfig(9, 32, 1, 2, 8)).eval(), sum(lens)
    hidden = torch.randn(total, 32, requires_grad=True)
    order, chosen = torch.randint(4, (total,)) if ordered else None, torch.randperm(total)[:2]
    whole = Layout.of(RowGrid.of(torch.tensor(lens), max(lens), total), order)
    few = whole.select(chosen := chosen.sort().values, 2, order)
    results = attention(hidden, few), attention(hidden, whole)[chosen]
    inputs = [hidden, *attention.parameters()]
    assert_near(*results, 1e-5)
    assert_near(*(torch.autograd.grad(y.square().sum(), inputs) for y in results), 1e-5)


def test_a_few_queries_drop_the_bias_of_a_value_with_its_weight():
    torch.manual_seed(0)
    attention = SelfAttention(UniterConfig(9, 32, 1, 2, 8, attention_probs_dropout_prob=0.5))
    torch.nn.init.ones_(attention.value.bias)
    hidden, chosen = torch.zeros(200 * 16, 32), torch.arange(200) * 16
    layout = Layout.of(RowGrid.of(torch.full((200,), 16), 16, len(hidden))).select(chosen, 1)
    kept = attention(hidden, layout).detach()  # 2/16 for each of 16 coin flips
    assert [float(kept.mean()), float(kept.std())] == pytest.approx([1, 0.25], abs=0.04)
