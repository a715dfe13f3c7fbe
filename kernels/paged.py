"""What the kernels over the paged KV cache share. The cache is [slots, KV heads, key or value, D]."""

import triton
import triton.language as tl
from torch import Tensor

from .softcap import cap_tile


def tile_size(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # tl.dot needs 16


def keys_per_block(q: Tensor) -> int:
    """Wide heads must fit shared memory."""
    return max(16, min(64, 16384 // (tile_size(q.shape[2]) * q.element_size())))


@triton.jit
def attend_to_slots(
    q: tl.tensor, top: tl.tensor, total: tl.tensor, acc: tl.tensor, keys: tl.tensor, slots: tl.tensor,
    first: tl.tensor, end: tl.tensor, positions: tl.tensor, scale: tl.tensor,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    D_TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the tokens in `slots[first:end]` to an online softmax. Only if CAUSAL do the queries' positions count."""
    d = tl.arange(0, D_TILE)
    for start in range(first, end, BLOCK):
        t = start + tl.arange(0, BLOCK)
        at = keys + tl.load(slots + t, mask=t < end, other=0).to(tl.int64)[:, None] * (KV_HEADS * 2 * D) + d
        there = (t < end)[:, None] & (d < D)
        k = tl.load(at, mask=there, other=0.0)
        v = tl.load(at + D, mask=there, other=0.0)
        score = cap_tile(tl.dot(q, tl.trans(k), input_precision="ieee") * scale, SOFTCAP)
        score = tl.where(t < end, score, float("-inf"))
        if CAUSAL:
            score = tl.where(t <= positions[:, None], score, float("-inf"))
            if WINDOW > 0:
                score = tl.where(t > positions[:, None] - WINDOW, score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1))
        p, decay = tl.exp(score - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(p, 1)
        acc = acc * decay[:, None] + tl.dot(p.to(v.dtype), v, input_precision="ieee")
        top = new_top
    return top, total, acc
