"""Chunked prefill: short prompts share a forward pass, and long ones are split over several."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers import PreTrainedModel

from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.model.forward import compute_hidden_states
from deepspeed_rl.model.layouts import pack_chunks
from deepspeed_rl.rollout.hybrid.kv_cache import KVCache
from deepspeed_rl.rollout.hybrid.sequence import PrefillChunk

if TYPE_CHECKING:
    from deepspeed_rl.rollout.hybrid.images import ImageEncoder
    from deepspeed_rl.rollout.hybrid.routed_experts import RoutedExpertsRecorder

# On a CPU, a pass copies all the keys that it attends to. So a pass is also full once it has this
# many keys, cached prefixes included, for each token of its budget.
KEYS_PER_TOKEN = 16


def run_prefills(
    model: PreTrainedModel,
    cache: KVCache,
    prefills: list[PrefillChunk],
    token_budget: int,
    experts_recorder: "RoutedExpertsRecorder | None",
    image_encoder: "ImageEncoder | None",
) -> None:
    """Writes the prefills' KV and states to the cache, about `token_budget` tokens a pass.

    No logits are computed, because a prompt's last token goes through the decode step.
    """
    for batch in _split_into_batches(prefills, token_budget):
        cache.copy_states(batch)
        token_ids = [np.asarray(chunk.token_ids) for chunk in batch]
        kv_indices = [np.asarray(chunk.slots) for chunk in batch]
        state_slots = [chunk.state_slot for chunk in batch]
        replay: AbstractContextManager[None] = nullcontext()
        if experts_recorder and _replays_experts(batch):
            replay = experts_recorder.replay(batch)
        with _choose_compiler_stance(cache, batch), replay:
            inputs = pack_chunks(token_ids, kv_indices, model.device, state_slots)
            if image_encoder:
                inputs = image_encoder.add_images(inputs, batch)
            compute_hidden_states(model, inputs)
        if experts_recorder:
            experts_recorder.record_prefill(batch)
    cache.copy_states([chunk for chunk in prefills if not chunk.token_ids])


def _replays_experts(batch: list[PrefillChunk]) -> bool:
    return any(chunk.routed_experts is not None for chunk in batch)


def _choose_compiler_stance(
    cache: KVCache, batch: list[PrefillChunk]
) -> AbstractContextManager[object]:
    # For a length of 1 and for replay, torch.compile would compile once more, after the self-test.
    is_usual = sum(len(chunk.token_ids) for chunk in batch) > 1 and not _replays_experts(batch)
    if active_paths().compiled_prefill and cache.can_compile_prefill and is_usual:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def _split_into_batches(
    prefills: list[PrefillChunk], token_budget: int
) -> Iterator[list[PrefillChunk]]:
    """Yields the chunks of each forward pass. Prefills without tokens are left out."""
    batch: list[PrefillChunk] = []
    num_tokens = 0
    num_keys = 0
    for prefill in prefills:
        source_slot = prefill.source_state_slot
        # `first`, `start` and `end` are indices in the whole sequence.
        first = len(prefill.slots) - len(prefill.token_ids)
        start = first
        while start < len(prefill.slots):
            is_full = num_tokens >= token_budget or num_keys >= KEYS_PER_TOKEN * token_budget
            if is_full or _writes_state(batch, source_slot) or _chooses_experts(batch, prefill):
                yield batch
                batch = []
                num_tokens = 0
                num_keys = 0
            end = _find_chunk_end(prefill, start + token_budget - num_tokens)
            token_ids = prefill.token_ids[start - first : end - first]
            slots = prefill.slots[:end]
            chunk = PrefillChunk(token_ids, slots, source_slot, prefill.state_slot, prefill.images)
            if prefill.routed_experts is not None:
                routed_experts = prefill.routed_experts[start - first : end - first]
                chunk = chunk._replace(routed_experts=routed_experts)
            batch.append(chunk)
            num_tokens += len(token_ids)
            num_keys += len(slots)
            source_slot = prefill.state_slot
            start = end
    if batch:
        yield batch


def _writes_state(batch: list[PrefillChunk], state_slot: int) -> bool:
    """True if the batch computes this state, so that only a later pass can continue from it."""
    return state_slot != 0 and any(chunk.state_slot == state_slot for chunk in batch)


def _chooses_experts(batch: list[PrefillChunk], prefill: PrefillChunk) -> bool:
    """True if the batch chooses experts that the prefill must replay, as only a later pass can."""
    if prefill.routed_experts is None or not batch:
        return False
    pending, _ = prefill.split_slots()
    if not len(pending):
        return False
    return bool(np.isin(pending, np.concatenate([each.split_slots()[1] for each in batch])).any())


def _find_chunk_end(prefill: PrefillChunk, budget_end: int) -> int:
    """Returns where a chunk ends. An image stays whole, even if that exceeds the budget."""
    end = budget_end
    for image in prefill.images:
        if image.start < budget_end < image.end:
            end = image.end
            break
    return min(end, len(prefill.slots))
