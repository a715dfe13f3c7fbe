"""Watches the CUDA graphs that the engine captures, on a real GPU or on the simulated one."""

import contextlib
import gc
import mmap

import simulated_gpu
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepspeed_rl.memory.arena import Arena


class OperationRecorder(TorchDispatchMode):
    """Records the addresses that a graph's operations read, and the shapes of their results."""

    def __init__(self):
        super().__init__()
        self.operand_addresses = set()
        self.result_shapes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        results = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.operand_addresses.update(tensor.data_ptr() for tensor in _list_tensors(args))
            self.result_shapes += [tensor.shape for tensor in _list_tensors(results)]
        return results


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def watch_graphs(setattr):
    """Returns a list to which each graph is appended when it is captured.

    A graph has a count of `replays`, and its `operations`. The layers must not be compiled, because
    a dispatch mode changes how they run.

    Args:
        setattr: It installs the patches. Pass `monkeypatch.setattr` to have them undone.
    """
    graphs = []
    plain_capture = torch.cuda.graph

    class CountedGraph(torch.cuda.CUDAGraph):
        replays = 0

        def replay(self):
            self.replays += 1
            super().replay()

    @contextlib.contextmanager
    def capture(graph, pool, capture_error_mode):
        assert pool
        assert capture_error_mode == "thread_local"
        assert not gc.isenabled()
        graphs.append(graph)
        graph.operations = OperationRecorder()
        with (
            plain_capture(graph, pool=pool, capture_error_mode=capture_error_mode),
            graph.operations,
        ):
            yield

    setattr(torch.cuda, "CUDAGraph", CountedGraph)
    setattr(torch.cuda, "graph", capture)
    if simulated_gpu.is_active():
        _guard_last_pages(setattr)
    return graphs


def _guard_last_pages(setattr):
    """Catches writes past an arena's mapped bytes within its last page.

    The simulated driver catches only those beyond that page.
    """
    plain_unmap = Arena.unmap

    def check_and_unmap(arena, wait=True):
        if arena.bytes.is_cuda:
            rest_of_page = -arena.mapped_bytes % mmap.PAGESIZE
            unmapped = arena.bytes[arena.mapped_bytes : arena.mapped_bytes + rest_of_page]
            assert unmapped.eq(0xFF).all(), "wrote to unmapped memory"
        plain_unmap(arena, wait)

    setattr(Arena, "unmap", check_and_unmap)
