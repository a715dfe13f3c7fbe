"""Causal attention over segments laid end to end, for prefill and training. A segment's queries are its last keys."""

import functools
import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .flash_attention import flash_attention
from .softcap import cap_scores

try:
    from flash_attn import flash_attn_varlen_func
except ImportError:
    flash_attn_varlen_func = None

GPU_HAS_FLASH = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8


SHORT = 1024  # keys, up to which a mask may stay for the backward pass
SCORES_AT_ONCE = 1 << 24


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink adds one term to the denominator."""
    if sinks is None:
        return scores.softmax(-1)
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks.float())).exp()


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float, sinks: Any) -> Tensor:
    """[1, heads, tokens, D]. The queries are the last of the keys."""
    earlier = k.shape[2] - q.shape[2]
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(earlier)
    if window:
        mask = mask.triu(earlier - window + 1)
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = cap_scores((q @ k.mT).float() * scale, softcap).masked_fill(~mask, -torch.inf)
    return softmax(scores, None if sinks is None else sinks[:, None, None]).to(q.dtype) @ v


def _attend_segment(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float, sinks: Any) -> Tensor:
    """Memory is linear in the length: masks and scores are made by blocks, and again for the backward pass."""
    queries, keys = q.shape[2], k.shape[2]
    makes_scores = bool(softcap) or sinks is not None or not q.is_cpu  # only a CPU has a fused kernel for every case
    if keys <= SHORT and not makes_scores:
        return _attend_masked(q, k, v, scale, window, softcap, sinks)
    if queries == keys and not (makes_scores or 0 < window < keys):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    block, parts = max(16, SCORES_AT_ONCE // (keys * (q.shape[1] if makes_scores else 1))), []
    for first in range(0, queries, block):
        start = max(0, keys - queries + first - window + 1) if window else 0
        end = min(keys, keys - queries + first + block)
        inputs = q[:, :, first : first + block], k[:, :, start:end], v[:, :, start:end]
        parts.append(checkpoint(_attend_masked, *inputs, scale, window, softcap, sinks, use_reentrant=False))
    return torch.cat(parts, 2)


@functools.cache
def _warn_of_fallback() -> None:
    logging.getLogger(__name__).warning(
        "Attention in training falls back to slower PyTorch code. The fast kernels need an Ampere GPU or later, and "
        "bf16 or fp16."
    )


@torch.compiler.disable  # tracing this loop would compile again for every set of lengths
def attend_torch(
    q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor,
    scale: float, window: int, softcap: float, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if q.is_cuda and torch.is_grad_enabled():  # the start-up comparison runs here on purpose
        _warn_of_fallback()
    query_counts, key_counts = query_offsets.diff().tolist(), key_offsets.diff().tolist()
    out = []
    for segment in zip(q.split(query_counts), k.split(key_counts), v.split(key_counts), strict=True):
        queries, keys, values = (x.transpose(0, 1)[None] for x in segment)
        out.append(_attend_segment(queries, keys, values, scale, window, softcap, sinks)[0].transpose(0, 1))
    return torch.cat(out)


def uses_triton(q: Tensor) -> bool:
    return GPU_HAS_FLASH and not q.is_cpu and q.element_size() == 2


def flash_can_run(q: Tensor) -> bool:
    return uses_triton(q) and q.shape[2] % 8 == 0 and q.shape[2] <= 256


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor, longest: int,
    scale: float, window: int, softcap: float, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """q is [queries, heads, D]; k and v are [keys, KV heads, D]. A `window` or `softcap` of 0 is off.

    `sinks` has a score for each head, of a key that every query sees and that has no value.
    """
    if flash_can_run(q) and sinks is None and flash_attn_varlen_func is not None:
        return flash_attn_varlen_func(
            q, k, v, query_offsets, key_offsets, longest, longest, softmax_scale=scale, causal=True,
            window_size=(window - 1, 0) if window else (-1, -1), softcap=softcap,
        )  # fmt: skip
    if flash_can_run(q) and sinks is None and not softcap:
        # FlashAttention-2 as built into torch. The public wrapper takes no grouped heads in torch 2.11.
        return torch.ops.aten._flash_attention_forward(
            q, k, v, query_offsets, key_offsets, longest, longest, 0.0, True, False, scale=scale,
            window_size_left=window - 1 if window else None, window_size_right=0 if window else None,
        )[0]  # fmt: skip
    if uses_triton(q):
        return flash_attention(q, k, v, sinks, query_offsets, key_offsets, longest, scale, window, softcap)[0]
    return attend_torch(q, k, v, query_offsets, key_offsets, scale, window, softcap, sinks)
