"""CUDA graphs, with their traps.

Capturing changes nothing. A replay runs no Python of ours: it repeats the recorded operators, with
their recorded numbers, on their recorded memory.
"""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.simulated import streams


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Graph:
    def __init__(self):
        self._steps, self._written = [], []
        self._overwritten, self._own_memory = [], weakref.WeakSet()

    def remember(self, twins):
        """Before an operator writes to them, so that the end of the capture can undo that."""
        outside = (twin for twin in twins if twin.untyped_storage() not in self._own_memory)
        self._overwritten += [(twin, twin.clone()) for twin in outside]

    def record(self, kernel, args, kwargs, results, written):
        if not written:
            self._own_memory.update(result.untyped_storage() for result in results)
        # Detached, they keep the memory and the shapes of this moment.
        step = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, results))
        self._steps.append((kernel, *step))
        self._written += [*results, *written]

    @torch.no_grad()
    def undo_capture(self):
        while self._overwritten:
            twin, before = self._overwritten.pop()
            twin.copy_(before)

    def replay(self):
        with torch.no_grad(), _disable_current_modes(), torch.autocast("cpu", enabled=False):
            for kernel, args, kwargs, results in self._steps:
                streams.check_reads(tensors_in((args, kwargs)), "a replay")
                for recorded, new in zip(results, tensors_in(kernel(*args, **kwargs))):
                    if recorded.data_ptr() != new.data_ptr():
                        recorded.copy_(new)
            streams.note_writes(self._written)


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    streams.wait_for_device("the start of a capture")
    random_state = torch.get_rng_state()
    with streams.using(stream):
        streams.host.capture = graph
        try:
            yield
        finally:
            streams.host.capture = None
    graph.undo_capture()
    torch.set_rng_state(random_state)
