"""The transport plan and the vocabulary's product, on a GPU or in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_near
from uniter_model.kernels import transport, vocabulary_loss
from uniter_model.transport import alignment_distances


@pytest.mark.parametrize(
    "sizes", [[(20, 10), (1, 1), (0, 0), (3, 50)], [(32, 64), (33, 64), (64, 65), (65, 100)]]
)
def test_the_transport_kernel_matches_with_its_gradient(triton_kernels, monkeypatch, sizes):
    torch.manual_seed(0)
    words, regions = torch.tensor(sizes, device=DEVICE).T
    batch = {"txt_lens": words, "row_lens": words + regions}
    batch |= {"max_txt_len": int(words.max()), "max_num_bb": int(regions.max())}
    hidden = torch.randn(int(batch["row_lens"].sum()), 8, device=DEVICE, requires_grad=True)
    with monkeypatch.context() as patch:
        patch.delattr(transport, "plain_transport_plan")
        found = alignment_distances(hidden, batch)
    monkeypatch.setenv("UNITER_KERNELS", "plain")
    expected = alignment_distances(hidden, batch)
    assert_near(found, expected, 1e-5)
    assert_near(*(torch.autograd.grad(y.sum(), hidden) for y in (found, expected)), 1e-5)


def test_a_plan_too_large_for_registers_has_its_marginals(triton_kernels):
    cost = torch.rand(1, 512, 65, device=DEVICE)
    plan = transport.transport_plan(cost, cost[:, :, 0] >= 0, cost[:, 0] >= 0)
    assert_near(plan.sum(2), torch.full_like(cost[:, :, 0], 1 / 512), 1e-6)


def test_aligning_the_vocabulary_and_ignoring_targets(monkeypatch):
    monkeypatch.setattr(vocabulary_loss, "_needs_aligning", lambda weight: True)
    torch.manual_seed(0)
    inputs = [torch.randn(s, device=DEVICE, requires_grad=True) for s in ((4, 6), (50, 6), (50,))]
    logits, targets = F.linear(*inputs), torch.tensor([49, -100, 0, -100], device=DEVICE)
    assert_near(vocabulary_loss.vocabulary_logits(*inputs), logits)
    loss, correct = vocabulary_loss.vocabulary_loss(*inputs, targets)
    expected = F.cross_entropy(logits, targets, reduction="none")
    assert_near(loss, expected)
    assert torch.equal(correct, logits.argmax(1) == targets)
    assert_near(*(torch.autograd.grad(y.sum(), inputs) for y in (loss, expected)))
