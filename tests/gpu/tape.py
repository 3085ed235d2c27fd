"""A stand-in for CUDA graphs on a CPU, with the same traps.

Capturing changes nothing. A replay runs no Python of ours: it repeats the recorded operators, with
their recorded numbers, on their recorded memory. It knows nothing of streams or memory pools.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from uniter.execution.graphs import Graphs
from uniter.execution.operators import OperatorLog


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


def pinned(values):
    """The same memory, under the shapes of this moment."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, values)


class Tape(OperatorLog):
    def __init__(self):
        super().__init__()
        self.steps, self.overwritten, self.own_memory = [], [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = pinned((args, kwargs or {}))
        named = dict(zip((a.name for a in op._schema.arguments), given[0])) | given[1]
        written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        for tensor in tensors_in([named.get(name) for name in written]):
            if memory_of(tensor) not in self.own_memory:
                self.overwritten.append((tensor, tensor.clone()))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op.namespace != "profiler" and torch.Tag.inplace_view not in op.tags:
            results = pinned(tensors_in(result))
            self.own_memory |= {*map(memory_of, results)} - {*map(memory_of, tensors_in(given))}
            self.steps.append((op, given, results))
        return result

    @torch.no_grad()
    def replay(self):
        for op, (args, kwargs), results in self.steps:
            for recorded, new in zip(results, tensors_in(op(*args, **kwargs))):
                if memory_of(recorded) != memory_of(new):
                    recorded.copy_(new)


class TapeGraphs(Graphs):
    captures = True

    def capture(self, work):
        with Tape() as tape:
            work()
        assert not tape.obstacles, f"the captured region {tape.obstacles[0]}"
        for tensor, before in reversed(tape.overwritten):
            tensor.copy_(before)
        return tape.replay


def stand_in(patch):
    """`patch` is a MonkeyPatch. The CPU's own dropout and products give way to a GPU's."""
    if not torch.cuda.is_available():
        patch.setattr("uniter.training.step.graphs_for", lambda device: TapeGraphs())
        patch.setattr("uniter_model.kernels.linear._HAS_ONEDNN", False)
        for module in ("dropout", "attention"):
            patch.setattr(f"uniter_model.kernels.{module}.draws_own_bits", lambda x: False)
