"""A CPU stand-in for CUDA graphs and unmapped memory.

Like a real graph it records operations, not Python: a replay runs the same operations on the same tensors, so a
value computed on the host is frozen and a buffer that has moved is missed. Memory that was given back holds NaN.
"""

import gc

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepspeed_rl.model.arena import Arena
from deepspeed_rl.rollout import graphs


def _waits(operation):
    return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)


class SyncDebug(TorchDispatchMode):
    """What `torch.cuda.set_sync_debug_mode("error")` turns on."""

    mode = 0

    def set(self, mode):
        self.__enter__() if mode == "error" else self.__exit__(None, None, None)
        self.mode = mode

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if _waits(operation):
            raise RuntimeError("called a synchronizing CUDA operation")
        return operation(*args, **(kwargs or {}))


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not _waits(operation), f"{operation} would make the host wait for the device"
        assert operation is not torch.ops.aten.lift_fresh.default, "a graph cannot copy from the host"
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, tree_leaves(result)))
        return result

    def replay(self):
        self.replays += 1
        for operation, args, kwargs, outputs in self.operations:
            for output, fresh in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output is not fresh:
                    output.copy_(fresh)


def install(setattr):
    """Replaces torch's own calls, so that all of our code around them runs."""
    captured, sync_debug = [], SyncDebug()

    def capturing(graph, pool, capture_error_mode):
        assert pool and capture_error_mode == "thread_local" and not gc.isenabled()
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
    setattr(torch.cuda, "graph_pool_handle", object)
    setattr(torch.cuda, "CUDAGraph", Graph)
    setattr(torch.cuda, "graph", capturing)
    setattr(torch.cuda, "get_sync_debug_mode", lambda: sync_debug.mode)
    setattr(torch.cuda, "set_sync_debug_mode", sync_debug.set)
    setattr(Arena, "back", back_with_garbage)
    setattr(Arena, "release", release_to_garbage)
    return captured
