"""Prefill attention: new tokens attend causally to each other and to their cached prefixes."""

import torch
from torch import Tensor

from deepspeed_rl.kernels import cpu_attention, reference_attention
from deepspeed_rl.kernels.custom_ops import define_op
from deepspeed_rl.kernels.packed_attention import packed_attention
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.kernels.varlen_attention import AttentionOptions, VarlenMetadata, varlen_forward


def attend_triton(
    q: Tensor,
    cache: Tensor,
    sinks: Tensor | None,
    metadata: VarlenMetadata,
    options: AttentionOptions,
) -> Tensor:
    k, v = cache.unbind(2)
    out, _lse = varlen_forward(q, k, v, sinks, metadata, options)
    return out


def attend_native(
    q: Tensor, cache: Tensor, metadata: VarlenMetadata, options: AttentionOptions
) -> Tensor:
    assert cache.is_contiguous()
    k, v = cache.unbind(2)
    out, _lse = cpu_attention.forward_native(q, k, v, metadata, options)
    return out


def attend_torch(
    q: Tensor,
    cache: Tensor,
    sinks: Tensor | None,
    metadata: VarlenMetadata,
    options: AttentionOptions,
) -> Tensor:
    k, v = cache.unbind(2)
    return reference_attention.attend_torch(q, k, v, sinks, metadata, options)


def attend_to_copies(
    q: Tensor,
    cache: Tensor,
    sinks: Tensor | None,
    metadata: VarlenMetadata,
    options: AttentionOptions,
) -> Tensor:
    """Copies the keys and values out of the cache, and attends to them as training does."""
    k, v = cache.index_select(0, metadata.kv_indices).unbind(2)
    metadata = metadata._replace(kv_indices=torch.arange(len(k), device=k.device))
    return packed_attention(q, k, v, sinks, metadata, options).contiguous()


def _prefill_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    new_slots: Tensor,
    sinks: Tensor | None,
    kv_indices: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_seqlen: int,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """Writes k and v to the cache at `new_slots`, and attends as `packed_attention` does.

    `cache` is [slots, KV heads, 2, head_dim], and `kv_indices` holds slots of it. A custom op takes
    no records, so the fields of `VarlenMetadata` and `AttentionOptions` are passed one by one.
    The result has the shape of `q`, [tokens, heads, head_dim].
    """
    cache.index_copy_(0, new_slots, torch.stack((k, v), 2))
    metadata = VarlenMetadata(kv_indices, query_offsets, key_offsets, max_seqlen)
    options = AttentionOptions(scale, window, softcap)
    if not q.is_cuda:
        is_on = active_paths().prefill_attention
        if is_on and cpu_attention.can_attend(q, sinks is not None, softcap):
            return attend_native(q, cache, metadata, options)
        return attend_torch(q, cache, sinks, metadata, options)
    if active_paths().prefill_attention:
        return attend_triton(q, cache, sinks, metadata, options)
    return attend_to_copies(q, cache, sinks, metadata, options)


def _prefill_attention_fake(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


prefill_attention = define_op(
    "prefill_attention", _prefill_attention, _prefill_attention_fake, mutates_args=("cache",)
)
