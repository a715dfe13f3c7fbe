"""Probes of the kernels for packed, prefill and decode attention."""

import numpy as np
import torch
from torch import Tensor

from deepspeed_rl.kernels.decode_attention import (
    MIN_CASCADE_ROWS,
    PREFIX_GROUP_SIZE,
    decode_attention,
)
from deepspeed_rl.kernels.packed_attention import packed_attention
from deepspeed_rl.kernels.prefill_attention import prefill_attention
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.kernels.varlen_attention import AttentionOptions
from deepspeed_rl.model.layouts import VarlenLayout, pack_chunks, share_prefixes
from deepspeed_rl.model.spec import AttentionShape
from deepspeed_rl.self_test.probe import Inputs

# The prompt is longer than one block of keys.
PROMPT_TOKENS = 70
REPLY_TOKENS = (1, 9, 67, 20)
# A real window is longer than these sequences, and would hide nothing.
MAX_WINDOW = 37


def _choose_options(shape: AttentionShape) -> AttentionOptions:
    return AttentionOptions(shape.head_dim**-0.5, min(shape.window, MAX_WINDOW), shape.softcap)


def _draw_qkv(
    inputs: Inputs, shape: AttentionShape, tokens: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns q, k and v, and the sinks if the model has any."""
    q = inputs.normal(tokens, shape.heads, shape.head_dim)
    k = inputs.normal(tokens, shape.kv_heads, shape.head_dim)
    v = inputs.normal(tokens, shape.kv_heads, shape.head_dim)
    sinks = inputs.cast(inputs.draw(shape.heads) + 3) if shape.has_sinks else None
    return q, k, v, sinks


def _draw_slots(inputs: Inputs, lengths: list[int]) -> list[np.ndarray]:
    """Returns scattered, distinct slots for sequences of these lengths."""
    slots = inputs.permute(sum(lengths)).numpy()
    return np.split(slots, np.cumsum(lengths[:-1]))


def run_packed_attention(
    inputs: Inputs, shape: AttentionShape, with_gradients: bool
) -> list[Tensor]:
    """The samples share a prompt, two of them share more than that, and one shares nothing."""
    prompt = np.zeros(PROMPT_TOKENS, np.int64)
    sequences = []
    for token, length in enumerate(REPLY_TOKENS, start=1):
        sequences.append(np.concatenate((prompt, np.full(length, token))))
    sequences.append(np.concatenate((sequences[-1][:-5], prompt[:3])))
    sequences.append(np.full(5, 9))
    packed, _ = share_prefixes(sequences, inputs.device)
    assert isinstance(packed.layout, VarlenLayout)
    metadata = packed.layout.metadata
    q, k, v, sinks = _draw_qkv(inputs, shape, len(packed.tokens))

    def attend() -> Tensor:
        return packed_attention(q, k, v, sinks, metadata, _choose_options(shape))

    leaves = [q, k, v] if sinks is None else [q, k, v, sinks]
    return inputs.run(attend, leaves, with_gradients)


def run_prefill_attention(inputs: Inputs, shape: AttentionShape) -> list[Tensor]:
    """All sequences but the first continue a cached prompt."""
    prompt_slots, *new_slots = _draw_slots(inputs, [PROMPT_TOKENS, *REPLY_TOKENS])
    key_slots = [new_slots[0]]
    for slots in new_slots[1:]:
        key_slots.append(np.concatenate((prompt_slots, slots)))
    packed = pack_chunks(new_slots, key_slots, inputs.device, state_slots=range(len(new_slots)))
    layout = packed.layout
    assert isinstance(layout, VarlenLayout) and layout.slot_mapping is not None
    cache = inputs.normal(PROMPT_TOKENS + sum(REPLY_TOKENS), shape.kv_heads, 2, shape.head_dim)
    q, k, v, sinks = _draw_qkv(inputs, shape, sum(REPLY_TOKENS))
    out = prefill_attention(
        q, k, v, cache, layout.slot_mapping, sinks, *layout.metadata[:4], *_choose_options(shape)
    )
    return [out, cache]


def draw_block_table(inputs: Inputs, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns slots, starts and positions. All rows share a prompt, and the last one is idle."""
    reply_lengths = list(REPLY_TOKENS) + [2] * (rows - len(REPLY_TOKENS))
    prompt_slots, *reply_slots = _draw_slots(inputs, [PROMPT_TOKENS, *reply_lengths])
    row_slots = [np.concatenate((prompt_slots, slots)) for slots in reply_slots]
    lengths = PROMPT_TOKENS + np.array(reply_lengths)
    starts = np.cumsum(lengths) - lengths
    positions = lengths - 1
    positions[-1] = -1
    slots = inputs.upload(np.concatenate(row_slots), torch.int32)
    return slots, inputs.upload(starts), inputs.upload(positions)


def _run_decode_step(inputs: Inputs, shape: AttentionShape, rows: int) -> list[Tensor]:
    slots, starts, positions = draw_block_table(inputs, rows)
    slot_count = PROMPT_TOKENS + sum(REPLY_TOKENS) + 2 * rows
    cache = inputs.normal(slot_count, shape.kv_heads, 2, shape.head_dim)
    q, k, v, sinks = _draw_qkv(inputs, shape, rows)
    prefix_lengths = None
    prefix_groups = None
    if active_paths().cascade_attention:
        prefix_lengths = inputs.upload([PROMPT_TOKENS] * rows)
        prefix_groups = inputs.upload(np.arange(rows).reshape(-1, PREFIX_GROUP_SIZE), torch.int32)
    options = _choose_options(shape)
    out = decode_attention(
        q, k, v, cache, slots, starts, positions, *options, prefix_lengths, prefix_groups, sinks
    )
    # The last row is idle, so its output does not matter.
    return [out[:-1], cache]


def run_decode_attention(
    inputs: Inputs, shape: AttentionShape, with_large_batch: bool
) -> list[Tensor]:
    """A GPU uses split-KV for a small batch and cascade attention for a large one, so try both."""
    results = _run_decode_step(inputs, shape, PREFIX_GROUP_SIZE)
    if with_large_batch:
        results += _run_decode_step(inputs, shape, MIN_CASCADE_ROWS)
    return results
