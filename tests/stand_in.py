"""A CPU stand-in for CUDA graphs and unmapped memory.

Like a real graph it records operations, not Python: a replay runs the same operations on the same tensors, so a
value computed on the host is frozen and a buffer that has moved is missed. Memory that was given back holds NaN.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepspeed_rl.model.arena import Arena
from deepspeed_rl.rollout import graphs


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        assert not waits, f"{operation} would make the host wait for the device"
        assert operation is not torch.ops.aten.lift_fresh.default, "a graph cannot copy from the host"
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, tree_leaves(result)))
        return result

    def __call__(self):
        self.replays += 1
        for operation, args, kwargs, outputs in self.operations:
            for output, fresh in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output is not fresh:
                    output.copy_(fresh)


def install(setattr):
    captured = []

    class Recorder:
        def capture(self, step):
            step()
            with Graph() as graph:
                step()
            captured.append(graph)
            return graph

    back, release = Arena.back, Arena.release

    def back_with_garbage(arena, size):
        assert size <= len(arena.bytes)
        arena.bytes[arena.backed : size] = 255
        back(arena, size)

    def release_to_garbage(arena):
        size = arena.backed
        assert not arena.bytes[max(size, getattr(arena, "peak", 0)) :][:65536].any(), "wrote to unbacked memory"
        arena.peak = max(size, getattr(arena, "peak", 0))
        release(arena)
        arena.bytes[: arena.peak] = 255

    setattr(graphs, "can_capture", lambda device: True)
    setattr(graphs, "Recorder", Recorder)
    setattr(Arena, "back", back_with_garbage)
    setattr(Arena, "release", release_to_garbage)
    return captured
