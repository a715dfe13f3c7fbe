"""The memory behind the slots. It grows as slots are first used, and is given back for training."""

import torch
from transformers import PreTrainedModel

from ..model.arena import CPU_LIMIT, CPU_SHARE, GPU_SHARE, Arena
from ..model.description import ModelDescription
from ..runtime.memory import free_bytes, ranks_on_this_machine


class KVCache:
    """Gives each attention module a `kv_cache` of [slots, KV heads, key or value, D]."""

    def __init__(self, model: PreTrainedModel, description: ModelDescription, tokens: int | None) -> None:
        shapes = {name: shape for layer in description.layers for name, shape in layer.attention.items()}
        self.device, self._tokens = model.device, tokens
        self._slot_sizes = [2 * heads * dim * dtype.itemsize for heads, dim, dtype in shapes.values()]
        most = torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else CPU_LIMIT
        self.max_slots = tokens or most // sum(self._slot_sizes)
        self._arenas = [Arena(self.max_slots * size, self.device) for size in self._slot_sizes]
        for (name, (heads, dim, dtype)), arena in zip(shapes.items(), self._arenas, strict=True):
            vars(model.get_submodule(name))["kv_cache"] = arena.bytes.view(dtype).view(-1, heads, 2, dim)
        self.capacity = self._backed = self._used = self._used_last_time = 0

    def wake(self) -> None:
        share = GPU_SHARE if self.device.type == "cuda" else CPU_SHARE / ranks_on_this_machine()
        affordable = int(share * free_bytes(self.device)) // sum(self._slot_sizes)
        self.capacity = self._tokens or min(self.max_slots, affordable)

    def back(self, slots: int) -> None:
        self._used = slots
        if slots > self._backed:  # mapping memory is slow, so do it in few steps
            self._backed = min(self.capacity, max(slots, 2 * self._backed, self._used_last_time))
            for arena, size in zip(self._arenas, self._slot_sizes, strict=True):
                arena.back(self._backed * size)

    def release(self) -> None:
        self._used_last_time, self._used, self._backed = self._used, 0, 0
        for arena in self._arenas:
            arena.release()
