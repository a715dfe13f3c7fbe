"""The device memory behind the KV slots and the state slots.

The tensors' addresses never change, so CUDA graphs stay valid. Memory is mapped to them as slots
are first used, and is freed for training.
"""

import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_rl.config.rollout import RolloutConfig
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.memory.arena import CPU_LIMIT, CPU_SHARE, GPU_SHARE, Arena, is_allocated_whole
from deepspeed_rl.memory.decoding import (
    CACHE_GROWTH,
    SMALLEST_SLOT,
    STATE_SHARE,
    STATE_SLOTS_PER_ROW,
)
from deepspeed_rl.memory.usage import free_bytes, ranks_on_this_machine
from deepspeed_rl.model.patching import attach_caches
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.rollout.hybrid.sequence import PrefillChunk

# Slot 0 is the empty state. Starting one sequence can need four more: the cached state that it
# resumes from, the state where it leaves a common prefix, its prompt's state, and its own.
MIN_STATE_SLOTS = 5


class _TensorStore:
    """Tensors that have one row for each slot, and that get memory for their first rows."""

    def __init__(self, max_rows: int, device: torch.device) -> None:
        self.tensors: list[Tensor] = []
        self._max_rows = max_rows
        self._device = device
        self._arenas: list[Arena] = []
        self._mapped = 0
        self._used = 0
        self._used_before_release = 0

    def add_tensor(self, row_shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a new tensor [max_rows, *row_shape] that has addresses but no memory yet."""
        arena = Arena(self._max_rows * math.prod(row_shape) * dtype.itemsize, self._device)
        tensor = arena.bytes.view(dtype).view(self._max_rows, *row_shape)
        self._arenas.append(arena)
        self.tensors.append(tensor)
        return tensor

    def map_rows(self, num_rows: int, limit: int) -> None:
        """Gives memory to at least `num_rows` rows of each tensor, and to at most `limit`."""
        self._used = num_rows
        if num_rows <= self._mapped:
            return
        # Mapping memory is slow, so the store grows in a few large steps.
        wanted = max(num_rows, int(CACHE_GROWTH * self._mapped), self._used_before_release)
        self._mapped = min(limit, wanted)
        for arena, tensor in zip(self._arenas, self.tensors, strict=True):
            arena.map(self._mapped * tensor[0].nbytes)

    def release(self) -> None:
        self._used_before_release = self._used
        self._used = 0
        self._mapped = 0
        for arena in self._arenas:
            arena.unmap(wait=arena is self._arenas[0])


class KVCache:
    """Allocates the cache tensors of a model's layers, and attaches them to its modules.

    Attributes:
        num_kv_slots: The number of tokens that fit. `wake` sets it from the free memory.
        num_state_slots: The number of states that fit, or 0 if the model keeps none.
        max_kv_slots: An upper bound on `num_kv_slots`, for which addresses are reserved.
        can_compile_prefill: False if a layer's prefill is Python code that differs from pass to
            pass, as with a ring buffer, or a mixer that runs its own code.
    """

    def __init__(
        self, model: PreTrainedModel, spec: ModelSpec, config: RolloutConfig, ring_size: int
    ) -> None:
        """With a `ring_size`, sliding-window layers keep only their window, in a ring buffer."""
        self.device = model.device
        self._configured_kv_slots = config.kv_cache_tokens
        uses_rings = ring_size > 0
        token_bytes, state_bytes = spec.cache_bytes(model.dtype.itemsize, uses_rings)
        self._kv_slot_bytes = max(token_bytes, SMALLEST_SLOT)
        self._state_slot_bytes = state_bytes
        self._max_bytes = CPU_LIMIT
        if self.device.type == "cuda":
            self._max_bytes = torch.cuda.get_device_properties(self.device).total_memory

        self.max_kv_slots = config.kv_cache_tokens or self._max_bytes // self._kv_slot_bytes
        extra_state_slots = int(STATE_SLOTS_PER_ROW * config.max_batch_size)
        if uses_rings and config.kv_cache_tokens:
            # The ring buffers take no more than `kv_cache_tokens` would give those layers.
            extra_state_slots = min(extra_state_slots, config.kv_cache_tokens // ring_size)
        self._max_state_slots = MIN_STATE_SLOTS + extra_state_slots

        self.num_kv_slots = 0
        self.num_state_slots = 0
        # Where an arena takes all its memory at once, the size must be final from the start.
        self._has_fixed_size = is_allocated_whole(self.device)
        if self._has_fixed_size:
            self._fit_to_free_memory()
            self.max_kv_slots = self.num_kv_slots
            self._max_state_slots = self.num_state_slots

        self._stores = {
            "kv_slot": _TensorStore(self.max_kv_slots, self.device),
            "state_slot": _TensorStore(self._max_state_slots, self.device),
            "once": _TensorStore(1, self.device),
        }
        self._mla_layers = attach_caches(model, spec, self._allocate_tensor, uses_rings)
        has_general_mixers = any(not mixer.gated_delta_states for mixer in spec.mixers.values())
        self.can_compile_prefill = not (uses_rings or has_general_mixers)

    def wake(self) -> None:
        """Recomputes what derives from the weights, and sizes the cache for the free memory."""
        self._stores["once"].map_rows(1, limit=1)
        for layer in self._mla_layers:
            layer.refresh()
        if not self._has_fixed_size:
            self._fit_to_free_memory()

    def map_slots(self, num_kv_slots: int, num_state_slots: int) -> None:
        """Makes sure that so many slots of each kind, counted from 0, have memory."""
        self._stores["kv_slot"].map_rows(num_kv_slots, limit=self.num_kv_slots)
        self._stores["state_slot"].map_rows(num_state_slots, limit=self.num_state_slots)

    def copy_states(self, chunks: list[PrefillChunk]) -> None:
        """Copies the state in each chunk's `source_state_slot` to its `state_slot`."""
        copies = [
            (chunk.source_state_slot, chunk.state_slot)
            for chunk in chunks
            if chunk.source_state_slot != chunk.state_slot
        ]
        if not copies:
            return
        sources, targets = upload(copies, self.device).T
        for states in self._stores["state_slot"].tensors:
            # Slot 0 must be the empty state, but idle rows of a decode batch write to it.
            states[0].zero_()
            states.index_copy_(0, targets, states.index_select(0, sources))

    def release(self) -> None:
        """Frees the memory. The tensors keep their addresses."""
        for store in self._stores.values():
            store.release()

    def _fit_to_free_memory(self) -> None:
        is_gpu = self.device.type == "cuda"
        share = GPU_SHARE if is_gpu else CPU_SHARE / ranks_on_this_machine()
        budget = min(self._max_bytes, int(share * free_bytes(self.device)))
        if self._state_slot_bytes:
            affordable = int(STATE_SHARE * budget) // self._state_slot_bytes
            self.num_state_slots = min(self._max_state_slots, max(MIN_STATE_SLOTS, affordable))
        kv_budget = max(0, budget - self.num_state_slots * self._state_slot_bytes)
        self.num_kv_slots = self._configured_kv_slots or kv_budget // self._kv_slot_bytes

    def _allocate_tensor(self, kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self._stores[kind].add_tensor(shape, dtype)
        return tensor[0] if kind == "once" else tensor
