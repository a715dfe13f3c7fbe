"""What the empty GPU has counted in this process."""

import ctypes
import time

import torch
from torch import Tensor

Hook = ctypes.CFUNCTYPE(None)


class Counters(ctypes.Structure):
    """csrc/device.h explains the fields."""

    _fields_ = (
        ("launches", ctypes.c_long),
        ("captured_launches", ctypes.c_long),
        ("replays", ctypes.c_long),
        ("waits", ctypes.c_long),
        ("illegal_calls", ctypes.c_long),
        ("used_bytes", ctypes.c_long),
        ("peak_bytes", ctypes.c_long),
        ("mapped_bytes", ctypes.c_long),
        ("copies_values", ctypes.c_long),
        ("before_mapping", Hook),
        ("on_launch", Hook),
        ("on_wait", Hook),
    )


COUNTERS = Counters.in_dll(ctypes.CDLL("libcuda.so.1"), "empty_gpu_counters")


def read_upload(tensor: Tensor) -> Tensor:
    """Returns the values of a small tensor that was uploaded, and that no kernel has computed."""
    COUNTERS.copies_values = 1
    try:
        return tensor.cpu()
    finally:
        COUNTERS.copies_values = 0


class PeakMemory:
    """The most bytes that torch's tensors, the graphs' pools and the arenas have held at once.

    Attributes:
        seconds: The CPU time that watching has taken so far.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._peak = 0
        self._pool_bytes = 0
        COUNTERS.before_mapping = Hook(self._close_interval)

    def take(self) -> int:
        """Returns the peak since the last call."""
        self._close_interval()
        peak = self._peak
        self._peak = 0
        return peak

    def count_graph_pools(self) -> None:
        """Counts a captured graph's pool, which torch calls free though only graphs can use it."""
        self._close_interval()
        pools = [
            segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])
        ]
        self._pool_bytes = sum(
            segment["total_size"] - segment["allocated_size"] for segment in pools
        )

    def _close_interval(self) -> None:
        """Adds torch's peak to the arenas, which have kept their size since the last call."""
        start_time = time.thread_time()
        self._peak = max(
            self._peak, torch.cuda.max_memory_allocated() + self._pool_bytes + COUNTERS.mapped_bytes
        )
        torch.cuda.reset_peak_memory_stats()
        self.seconds += time.thread_time() - start_time
