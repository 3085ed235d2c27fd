"""Capturing work as CUDA graphs, so that one launch replaces a thousand."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from uniter.errors import RunError, memory_failures

Work = Callable[[], None]


class Graphs:
    """The base class captures nothing: work runs from Python every time."""

    captures = False

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Everything that is captured, or that touches the same parameters, runs in here."""
        yield

    def capture(self, work: Work) -> Work:
        """Without doing `work`, returns what repeats its operators on the same tensors."""
        return work


class CudaGraphs(Graphs):
    """All graphs share their memory, so a result lasts only until other work is replayed."""

    captures = True

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    @contextmanager
    def stream(self) -> Iterator[None]:
        # The default stream cannot be captured, and autograd remembers a parameter's stream.
        outer = torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            yield
        outer.wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an earlier run's graphs would end the capture
        try:
            # The loader's pinning thread calls CUDA too, which the default mode forbids.
            capturing = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
            with memory_failures(), capturing:
                work()
        except RunError:
            raise
        except RuntimeError as error:
            raise RunError(
                f"The update could not be captured as a CUDA graph ({error}). "
                "Set static_shapes to false."
            ) from error
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay


def graphs_for(device: torch.device) -> Graphs:
    return CudaGraphs(device) if device.type == "cuda" else Graphs()


class Stages:
    """Work in parts. Its first round runs from Python, as the warm-up that capturing needs.

    That round is a real one, so nothing has to be undone. The parts are given anew with each call:
    kept here, methods would tie their owner, and so a whole model, into a reference cycle.
    """

    def __init__(self, graphs: Graphs) -> None:
        self._graphs, self._is_warm = graphs, False
        self._replays: list[Work] = []

    def prepare(self, parts: Sequence[Work]) -> None:
        """Call this before each round."""
        if self._graphs.captures and self._is_warm and not self._replays:
            self._replays = list(map(self._graphs.capture, parts))

    def run(self, parts: Sequence[Work], number: int) -> None:
        (self._replays or parts)[number]()
        self._is_warm |= number == len(parts) - 1
