"""Causal attention over packed sequences in PyTorch: the kernels' reference and fallback."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from deepspeed_rl.kernels.gather import gather_rows
from deepspeed_rl.kernels.softcap import cap_scores
from deepspeed_rl.kernels.varlen_attention import AttentionOptions, VarlenMetadata

# With up to this many keys, a segment's mask is small enough to keep for the backward pass.
MAX_UNBLOCKED_KEYS = 1024
# A longer segment is computed in blocks of queries, each with about this many scores.
SCORES_PER_BLOCK = 1 << 24


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Takes the softmax over the last axis. A sink adds one term to its denominator."""
    if sinks is None:
        return scores.softmax(-1)
    lse = scores.logsumexp(-1, keepdim=True).logaddexp(sinks.float())
    return (scores - lse).exp()


def _attend_masked(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: AttentionOptions
) -> Tensor:
    """The inputs are [1, heads, tokens, head_dim], and the queries are the last tokens of k."""
    scale, window, softcap = options
    query_count = q.shape[2]
    key_count = k.shape[2]
    prefix_length = key_count - query_count
    mask = torch.ones(query_count, key_count, dtype=torch.bool, device=q.device).tril(prefix_length)
    if window:
        mask = mask.triu(prefix_length - window + 1)
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)

    q_per_kv = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(q_per_kv, 1)
    v = v.repeat_interleave(q_per_kv, 1)
    scores = cap_scores((q @ k.mT).float() * scale, softcap).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        sinks = sinks[:, None, None]
    return softmax_with_sinks(scores, sinks).to(q.dtype) @ v


def _attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Attends as `_attend_masked` does, in memory that is linear in the length.

    The masks and scores are made one block at a time, and again for the backward pass.
    """
    heads = q.shape[1]
    query_count = q.shape[2]
    key_count = k.shape[2]
    prefix_length = key_count - query_count
    # SDPA has no soft cap or sinks, and only on a CPU is it fused for every dtype and mask.
    is_fused = q.is_cpu and not options.softcap and sinks is None
    if is_fused and key_count <= MAX_UNBLOCKED_KEYS:
        return _attend_masked(q, k, v, sinks, options)
    window_hides_keys = 0 < options.window < key_count
    if is_fused and not prefix_length and not window_hides_keys:
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=options.scale, enable_gqa=True
        )

    # A fused kernel holds only the mask, which all heads share.
    scores_per_query = key_count if is_fused else key_count * heads
    block_size = max(16, SCORES_PER_BLOCK // scores_per_query)
    outputs = []
    for query_start in range(0, query_count, block_size):
        position = prefix_length + query_start
        key_start = max(0, position - options.window + 1) if options.window else 0
        key_end = min(key_count, position + block_size)
        block_q = q[:, :, query_start : query_start + block_size]
        block_k = k[:, :, key_start:key_end]
        block_v = v[:, :, key_start:key_end]
        out = checkpoint(
            _attend_masked, block_q, block_k, block_v, sinks, options, use_reentrant=False
        )
        outputs.append(out)
    return torch.cat(outputs, 2)


def _attend_segment(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: AttentionOptions
) -> Tensor:
    """The inputs and the result are [tokens, heads, head_dim]."""
    q = q.transpose(0, 1)[None]
    k = k.transpose(0, 1)[None]
    v = v.transpose(0, 1)[None]
    return _attend_in_blocks(q, k, v, sinks, options)[0].transpose(0, 1)


def copies_are_small(q: Tensor, k: Tensor, metadata: VarlenMetadata) -> bool:
    """Returns True if copies of the segments' prefixes would together be no larger than q."""
    tokens, heads, _ = q.shape
    copied_tokens = metadata.kv_indices.shape[0] - tokens
    return copied_tokens * k.shape[1] <= tokens * heads


# Tracing the loops over segments would recompile for every set of lengths.
@torch.compiler.disable
def attend_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    metadata: VarlenMetadata,
    options: AttentionOptions,
) -> Tensor:
    """Computes `packed_attention`, one segment at a time.

    Large copies of shared prefixes are not kept for the backward pass, which makes them again.
    """
    queries = q.split(metadata.query_offsets.diff().tolist())
    key_counts = metadata.key_offsets.diff().tolist()
    outputs = []

    if copies_are_small(q, k, metadata):
        keys = gather_rows(k, metadata.kv_indices).split(key_counts)
        values = gather_rows(v, metadata.kv_indices).split(key_counts)
        for segment_q, segment_k, segment_v in zip(queries, keys, values, strict=True):
            outputs.append(_attend_segment(segment_q, segment_k, segment_v, sinks, options))
        return torch.cat(outputs)

    if k.requires_grad or v.requires_grad:
        # The segments' gradients then add up in fp32.
        k = k.to(torch.promote_types(k.dtype, torch.float32))
        v = v.to(k.dtype)

    def gather_and_attend(segment_q: Tensor, indices: Tensor) -> Tensor:
        segment_k = k.index_select(0, indices).to(q.dtype)
        segment_v = v.index_select(0, indices).to(q.dtype)
        return _attend_segment(segment_q, segment_k, segment_v, sinks, options)

    for segment_q, indices in zip(queries, metadata.kv_indices.split(key_counts), strict=True):
        if torch.is_grad_enabled():
            out = checkpoint(
                gather_and_attend, segment_q, indices, use_reentrant=False, preserve_rng_state=False
            )
        else:
            out = gather_and_attend(segment_q, indices)
        outputs.append(out)
    return torch.cat(outputs)
