"""Causal attention over segments laid end to end, for prefill and training. A segment's queries are its last keys."""

import functools
import logging

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .softcap import cap_scores

try:
    from flash_attn import flash_attn_varlen_func
except ImportError:
    flash_attn_varlen_func = None

GPU_HAS_FLASH = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8


def _attend_capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = cap_scores((q @ k.mT).float() * scale, softcap).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1).to(q.dtype) @ v


@functools.cache
def _warn_of_fallback() -> None:
    logging.getLogger(__name__).warning(
        "Attention in training falls back to slower PyTorch code. FlashAttention needs an Ampere GPU or "
        "later, bf16 or fp16, and for a soft cap the flash-attn package."
    )


@torch.compiler.disable  # tracing this loop would compile again for every set of lengths
def attend_torch(
    q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor,
    scale: float, window: int, softcap: float,
) -> Tensor:  # fmt: skip
    if q.is_cuda and torch.is_grad_enabled():  # the start-up comparison runs here on purpose
        _warn_of_fallback()
    query_counts, key_counts = query_offsets.diff().tolist(), key_offsets.diff().tolist()
    out = []
    for segment in zip(q.split(query_counts), k.split(key_counts), v.split(key_counts), strict=True):
        queries, keys, values = (x.transpose(0, 1)[None] for x in segment)
        earlier = keys.shape[2] - queries.shape[2]
        mask = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool, device=q.device).tril(earlier)
        if window:
            mask = mask.triu(earlier - window + 1)
        if softcap:
            # Computed again in the backward pass, or every layer would keep its [heads, queries, keys] scores.
            result = checkpoint(_attend_capped, queries, keys, values, mask, scale, softcap, use_reentrant=False)
        else:
            result = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
        out.append(result[0].transpose(0, 1))
    return torch.cat(out)


def flash_can_run(q: Tensor) -> bool:
    return GPU_HAS_FLASH and not q.is_cpu and q.element_size() == 2 and q.shape[2] % 8 == 0 and q.shape[2] <= 256


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor, longest: int,
    scale: float, window: int, softcap: float,
) -> Tensor:  # fmt: skip
    """q is [queries, heads, D]; k and v are [keys, KV heads, D]. A `window` or `softcap` of 0 is off."""
    if flash_can_run(q) and flash_attn_varlen_func is not None:
        return flash_attn_varlen_func(
            q, k, v, query_offsets, key_offsets, longest, longest, softmax_scale=scale, causal=True,
            window_size=(window - 1, 0) if window else (-1, -1), softcap=softcap,
        )  # fmt: skip
    if flash_can_run(q) and not softcap:
        # FlashAttention-2 as built into torch. The public wrapper takes no grouped heads in torch 2.11.
        return torch.ops.aten._flash_attention_forward(
            q, k, v, query_offsets, key_offsets, longest, longest, 0.0, True, False, scale=scale,
            window_size_left=window - 1 if window else None, window_size_right=0 if window else None,
        )[0]  # fmt: skip
    return attend_torch(q, k, v, query_offsets, key_offsets, scale, window, softcap)
