"""Decode attention over cached latents. All heads read the same one, whose first `rank` numbers are also its value."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .paged import tile_size

HEAD_TILE = 16


@triton.jit
def _attend_latents(
    Q: tl.tensor, NEW: tl.tensor, CACHE: tl.tensor, SLOTS: tl.tensor, STARTS: tl.tensor, POSITIONS: tl.tensor,
    OUT: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr, RANK: tl.constexpr,
    RANK_TILE: tl.constexpr, REST_TILE: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one row, and a tile of its heads."""
    row, head = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    r, p = tl.arange(0, RANK_TILE), RANK + tl.arange(0, REST_TILE)
    own, is_head = (row * HEADS + head[:, None]).to(tl.int64), (head < HEADS)[:, None]
    q = tl.load(Q + own * D + r, mask=is_head & (r < RANK), other=0.0)
    q_rest = tl.load(Q + own * D + p, mask=is_head & (p < D), other=0.0)
    position, slots = tl.load(POSITIONS + row).to(tl.int32), SLOTS + tl.load(STARTS + row)

    # The new token seeds the online softmax, so no program reads what another writes.
    new = tl.load(NEW + row * D + r, mask=r < RANK, other=0.0)
    new_rest = tl.load(NEW + row * D + p, mask=p < D, other=0.0)
    top = tl.sum(q.to(tl.float32) * new.to(tl.float32), 1) + tl.sum(q_rest.to(tl.float32) * new_rest.to(tl.float32), 1)
    top, total = top * scale, tl.full([TILE], 1.0, tl.float32)
    acc = total[:, None] * new.to(tl.float32)
    if (tl.program_id(0) == 0) & (position >= 0):
        home = CACHE + tl.load(slots + position).to(tl.int64) * D
        tl.store(home + r, new, mask=r < RANK)
        tl.store(home + p, new_rest, mask=p < D)

    for start in range(0, position, BLOCK):
        t = start + tl.arange(0, BLOCK)
        at = CACHE + tl.load(slots + t, mask=t < position, other=0).to(tl.int64)[:, None] * D
        latent = tl.load(at + r, mask=(t < position)[:, None] & (r < RANK), other=0.0)
        rest = tl.load(at + p, mask=(t < position)[:, None] & (p < D), other=0.0)
        score = tl.dot(q, tl.trans(latent), input_precision="ieee")
        score += tl.dot(q_rest, tl.trans(rest), input_precision="ieee")
        score = tl.where(t < position, score * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(score, 1))
        weight, decay = tl.exp(score - higher[:, None]), tl.exp(top - higher)
        total = total * decay + tl.sum(weight, 1)
        acc = acc * decay[:, None] + tl.dot(weight.to(latent.dtype), latent, input_precision="ieee")
        top = higher
    tl.store(OUT + own * RANK + r, acc / total[:, None], mask=is_head & (r < RANK))


def attend_triton(
    q: Tensor, new: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, scale: float, rank: int
) -> Tensor:
    (rows, heads, dim), out = q.shape, q.new_empty(*q.shape[:2], rank)
    _attend_latents[triton.cdiv(heads, HEAD_TILE), rows](
        q.contiguous(), new.contiguous(), cache, slots, starts, positions, out, scale, heads, dim, rank,
        tile_size(rank), tile_size(dim - rank), HEAD_TILE, 64 // q.element_size(), num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


def attend_torch(
    q: Tensor, new: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, scale: float, rank: int
) -> Tensor:
    out = new[:, None, :rank].repeat(1, q.shape[1], 1)  # an idle row sees itself alone
    for row, (start, position) in enumerate(zip(starts.tolist(), positions.tolist(), strict=True)):
        if position >= 0:
            cache[slots[start + position]] = new[row]
            latents = cache[slots[start : start + position + 1]]
            out[row] = ((q[row] @ latents.T).float() * scale).softmax(1).to(q.dtype) @ latents[:, :rank]
    return out


def uses_triton(q: Tensor) -> bool:
    return q.is_cuda


# Opaque to torch.compile. The write to `cache` is not declared: nothing else in a layer reads it.
@torch.library.custom_op("deepspeed_rl::latent_attention", mutates_args=())
def latent_attention(
    q: Tensor, new: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, scale: float, rank: int
) -> Tensor:
    """[rows, heads, rank]. q is [rows, heads, D], new [rows, D] and cache [slots, D]. See `decode_attention`."""
    return (attend_triton if uses_triton(q) else attend_torch)(q, new, cache, slots, starts, positions, scale, rank)


latent_attention.register_fake(lambda q, *rest: q.new_empty(q.shape[0], q.shape[1], rest[-1]))
