"""Faults that are planted on purpose, which the simulated device must notice and a CPU cannot."""

from contextlib import contextmanager

import pytest
import torch

from tests.gpu import simulated
from tests.gpu.conftest import train_for
from tests.support import DEVICE
from uniter.runtime.graphs import CudaGraphs
from uniter.training.optimizer import Optimizer
from uniter_model import layout

pytestmark = pytest.mark.skipif(not simulated.is_wanted(), reason="these test the simulated GPU")


@contextmanager
def stream_that_does_not_wait(graphs):
    with torch.cuda.stream(graphs._stream):
        yield


def starts_from_the_host(lens):
    return layout.run_starts(lens) + torch.zeros(len(lens), dtype=torch.long)


def step_that_reads_back(optimizer, moving):
    optimizer._norms.fill_(optimizer._apply(moving)[0].item())


FAULTS = {
    "same device": ("uniter_model.transport.run_starts", starts_from_the_host),
    "race between streams": (CudaGraphs, "stream", stream_that_does_not_wait),
    "not permitted when stream is capturing": (Optimizer, "_apply_in_place", step_that_reads_back),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_caught(make_uneven, monkeypatch, message):
    config = make_uneven(tasks=["itm"], static_shapes=True)
    train_for(config, 2)
    with pytest.raises(Exception, match=message):
        train_for(config, 2, before=lambda: monkeypatch.setattr(*FAULTS[message]))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: float(x.sum()),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x + torch.tensor([1.0, 2.0], device=x.device),
    ],
)
def test_a_capture_refuses_what_a_graph_cannot_repeat(work):
    values = torch.ones(2, device=DEVICE)
    work(values)
    with pytest.raises(RuntimeError, match="could not be captured"):
        CudaGraphs(DEVICE).capture(lambda: work(values))


def test_a_capture_does_nothing_and_a_replay_repeats_old_numbers():
    graphs, total, step = CudaGraphs(DEVICE), torch.zeros((), device=DEVICE), [1]
    with graphs.stream():
        replay = graphs.capture(lambda: total.add_(step[0]))
        assert total.item() == 0
        step[0] = 10
        replay(), replay()
    assert total.item() == 2
