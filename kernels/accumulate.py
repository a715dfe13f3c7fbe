"""Adds many small tensors to their sums with a few launches."""

import torch
from torch import Tensor

from deepspeed_rl.compat.torch import foreach_add, foreach_copy
from deepspeed_rl.kernels.selection import active_paths

# A tensor of this many elements keeps a GPU busy for as long as its launch takes the host.
LARGE_TENSOR = 1 << 20
# Smaller tensors wait until they have this many elements together.
BATCH_ELEMENTS = 1 << 24


def add_together(sums: list[Tensor], terms: list[Tensor]) -> list[Tensor]:
    """Adds each term to its sum in place, and returns the sums. No two of them may overlap."""
    if terms[0].dtype != sums[0].dtype:
        # torch would add tensors of two dtypes one by one, but it converts them together.
        converted = [torch.empty_like(each) for each in sums]
        foreach_copy(converted, terms)
        terms = converted
    foreach_add(sums, terms)
    return sums


class Accumulator:
    """Adds terms to their sums in place. A sum is complete only after `flush`."""

    def __init__(self) -> None:
        self._batches_terms = active_paths().foreach_gradients
        self._waiting: dict[Tensor, Tensor] = {}
        self._waiting_elements = 0

    def add(self, total: Tensor, term: Tensor) -> None:
        elements = term.numel()
        if elements >= LARGE_TENSOR or term.is_cpu or not self._batches_terms:
            total.add_(term)
            return
        # Two additions to one sum would race within a launch.
        if total in self._waiting or self._waiting_elements + elements > BATCH_ELEMENTS:
            self.flush()
        self._waiting[total] = term
        self._waiting_elements += elements

    def flush(self) -> None:
        if self._waiting:
            add_together(list(self._waiting), list(self._waiting.values()))
        self._waiting = {}
        self._waiting_elements = 0
