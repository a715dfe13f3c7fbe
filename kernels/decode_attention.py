"""Attention of one new token a row over a paged KV cache. A page is one token, called a slot."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from . import native
from .packed_attention import softmax
from .paged import attend_to_slots, keys_per_block, tile_size
from .softcap import cap_scores, cap_tile

PROGRAMS_TO_FILL_A_GPU = 256
FAMILY_SIZE = 8  # rows that read their common prefix together
ROWS_FOR_FAMILIES = 64  # with fewer, the L2 cache holds the prompts, and one more kernel would only cost
PREFIX_SPLITS = 2


@triton.jit
def _attend_prefix(
    Q: tl.tensor, CACHE: tl.tensor, SLOTS: tl.tensor, STARTS: tl.tensor, SHARED: tl.tensor, FAMILIES: tl.tensor,
    OUT: tl.tensor, LSE: tl.tensor, scale: tl.tensor,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, FAMILY: tl.constexpr,
    TILE: tl.constexpr, D_TILE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one KV head, a tile of a family's query heads, one slice of the prefix that the family shares."""
    family, kv_head = FAMILIES + tl.program_id(0) * FAMILY, tl.program_id(1)
    tile, split = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    eldest = tl.load(family)
    if eldest < 0:
        return
    i, d = tile * TILE + tl.arange(0, TILE), tl.arange(0, D_TILE)
    row = tl.load(family + i // GROUP, mask=i < FAMILY * GROUP, other=-1)
    head = (row * KV_HEADS + kv_head) * GROUP + i % GROUP
    real = (row >= 0)[:, None] & (d < D)
    q = tl.load(Q + head[:, None] * D + d, mask=real, other=0.0)
    shared = tl.load(SHARED + eldest).to(tl.int32)
    span = tl.cdiv(tl.cdiv(shared, SPLITS), BLOCK) * BLOCK
    top, total, acc = attend_to_slots(
        q, tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32), tl.zeros([TILE, D_TILE], tl.float32),
        CACHE + kv_head * 2 * D, SLOTS + tl.load(STARTS + eldest), split * span, tl.minimum(shared, (split + 1) * span),
        i, scale, False, 0, SOFTCAP, KV_HEADS, D, D_TILE, BLOCK,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)
    tl.store(OUT + (head[:, None] * SPLITS + split) * D + d, acc / total[:, None], mask=real)
    tl.store(LSE + head * SPLITS + split, top + tl.log(total), mask=row >= 0)


@triton.jit
def _attend(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, CACHE: tl.tensor, SLOTS: tl.tensor, STARTS: tl.tensor,
    POSITIONS: tl.tensor, SHARED: tl.tensor, PREFIX: tl.tensor, PREFIX_LSE: tl.tensor, OUT: tl.tensor, LSE: tl.tensor,
    SINKS: tl.tensor, scale: tl.tensor, V_ROW: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    GROUP_TILE: tl.constexpr, D_TILE: tl.constexpr, SPLITS: tl.constexpr, PREFIX_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one row, one KV head with all its query heads, one slice of the row's own context."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    member, d = tl.arange(0, GROUP_TILE), tl.arange(0, D_TILE)
    head = (row * KV_HEADS + kv_head) * GROUP + member
    real = (member < GROUP)[:, None] & (d < D)
    q = tl.load(Q + head[:, None] * D + d, mask=real, other=0.0)
    position = tl.load(POSITIONS + row).to(tl.int32)
    slots = SLOTS + tl.load(STARTS + row)
    keys = CACHE + kv_head * 2 * D

    # The new token seeds the online softmax, so no program reads what another writes.
    k_new = tl.load(K + (row * KV_HEADS + kv_head) * D + d, mask=d < D, other=0.0)
    v_new = tl.load(V + row * V_ROW + kv_head * D + d, mask=d < D, other=0.0)
    top = cap_tile(tl.sum(q.to(tl.float32) * k_new.to(tl.float32), 1) * scale, SOFTCAP)
    total = tl.zeros([GROUP_TILE], tl.float32) + tl.where(split == 0, 1.0, 0.0)
    acc = total[:, None] * v_new.to(tl.float32)
    if (split == 0) & (position >= 0):
        home = keys + tl.load(slots + position).to(tl.int64) * (KV_HEADS * 2 * D) + d
        tl.store(home, k_new, mask=d < D)
        tl.store(home + D, v_new, mask=d < D)

    if SINKS is not None:
        sink = tl.load(
            SINKS + kv_head * GROUP + member, mask=member < tl.where(split == 0, GROUP, 0), other=float("-inf")
        )
        higher = tl.maximum(top, sink.to(tl.float32))
        total = total * tl.exp(top - higher) + tl.exp(sink.to(tl.float32) - higher)
        acc, top = acc * tl.exp(top - higher)[:, None], higher

    cached = tl.maximum(position, 0)
    first = tl.maximum(cached - WINDOW + 1, 0) if WINDOW > 0 else 0
    if PREFIX_PARTS > 0:
        first = tl.minimum(tl.load(SHARED + row).to(tl.int32), cached)
        has_prefix = member < tl.where((first > 0) & (split == 0), GROUP, 0)
        for part in tl.static_range(PREFIX_PARTS):
            place = head * PREFIX_PARTS + part
            lse = tl.load(PREFIX_LSE + place, mask=has_prefix, other=float("-inf"))
            seen = tl.load(PREFIX + place[:, None] * D + d, mask=has_prefix[:, None] & (d < D), other=0.0)
            higher = tl.maximum(top, lse)
            weight, decay = tl.exp(lse - higher), tl.exp(top - higher)
            total = total * decay + weight
            acc = acc * decay[:, None] + seen * weight[:, None]
            top = higher
    span = tl.cdiv(tl.cdiv(cached - first, SPLITS), BLOCK) * BLOCK
    top, total, acc = attend_to_slots(
        q, top, total, acc, keys, slots, first + split * span, tl.minimum(cached, first + (split + 1) * span),
        member, scale, False, 0, SOFTCAP, KV_HEADS, D, D_TILE, BLOCK,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)
    tl.store(OUT + (head[:, None] * SPLITS + split) * D + d, acc / total[:, None], mask=real)
    if SPLITS > 1:
        tl.store(LSE + head * SPLITS + split, top + tl.log(total), mask=member < GROUP)


@triton.jit
def _merge(
    PARTS: tl.tensor, LSE: tl.tensor, OUT: tl.tensor, D: tl.constexpr, D_TILE: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    head, split, d = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, D_TILE)
    lse = tl.load(LSE + head * SPLITS + split)
    weight = tl.exp(lse - tl.max(lse, 0))
    parts = tl.load(PARTS + (head * SPLITS + split[:, None]) * D + d, mask=(d < D)[None, :], other=0.0)
    tl.store(OUT + head * D + d, tl.sum(parts * weight[:, None], 0) / tl.sum(weight, 0), mask=d < D)


def attend_triton(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, positions: Tensor,
    scale: float, window: int, softcap: float, shared: Tensor | None = None, families: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    q, k = q.contiguous(), k.contiguous()
    v = v if v[0].is_contiguous() else v.contiguous()  # it may be a slice of a merged product
    (rows, heads, dim), kv_heads = q.shape, k.shape[1]
    group, dim_tile, block = heads // kv_heads, tile_size(dim), keys_per_block(q)
    prefix = prefix_lse = None
    if families is not None and not window and rows >= ROWS_FOR_FAMILIES:
        prefix = q.new_empty(rows, heads, PREFIX_SPLITS, dim, dtype=torch.float32)
        prefix_lse = q.new_empty(rows, heads, PREFIX_SPLITS, dtype=torch.float32)
        tile = min(block, tile_size(FAMILY_SIZE * group))
        _attend_prefix[len(families), kv_heads, triton.cdiv(FAMILY_SIZE * group, tile) * PREFIX_SPLITS](
            q, cache, slots, starts, shared, families, prefix, prefix_lse, scale,
            softcap, kv_heads, group, dim, FAMILY_SIZE, tile, dim_tile, PREFIX_SPLITS, block, num_warps=4, num_stages=3,
        )  # fmt: skip
    splits = min(16, triton.next_power_of_2(triton.cdiv(PROGRAMS_TO_FILL_A_GPU, rows * kv_heads)))
    out = torch.empty_like(q)
    parts = out if splits == 1 else q.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    lse = q.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend[rows, kv_heads, splits](
        q, k, v, cache, slots, starts, positions, shared, prefix, prefix_lse, parts, lse, sinks, scale, v.stride(0),
        window, softcap, kv_heads, group, dim, tile_size(group), dim_tile, splits,
        0 if prefix is None else PREFIX_SPLITS, block, num_warps=4, num_stages=3,
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](parts, lse, out, dim, dim_tile, splits)
    return out


def attend_native(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, positions: Tensor,
    scale: float, window: int, softcap: float, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    assert q.dtype == k.dtype == v.dtype == cache.dtype and slots.dtype == torch.int32
    (rows, heads, dim), kv_heads, out = q.shape, k.shape[1], q.new_empty(q.shape)
    native.call(
        "decode_attention", q.dtype, q.contiguous(), k.contiguous(), v.contiguous(), cache, slots, starts.long(),
        positions.long(), None if sinks is None else sinks.float().contiguous(), out, rows, kv_heads, heads // kv_heads,
        dim, window, float(scale), float(softcap),
    )  # fmt: skip
    return out


def attend_torch(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, positions: Tensor,
    scale: float, window: int, softcap: float, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = v.repeat_interleave(q.shape[1] // v.shape[1], 1).contiguous()  # an idle row sees itself alone
    live = (positions >= 0).nonzero()[:, 0]
    if not len(live):
        return out
    starts, positions = starts[live, None], positions[live, None]
    cache[slots[starts + positions][:, 0]] = torch.stack((k[live], v[live]), 2)
    longest = int(positions.max()) + 1
    seen = positions - torch.arange(min(longest, window or longest), device=q.device)
    keys, values = cache[slots[starts + seen.clamp(min=0)]].permute(3, 0, 2, 1, 4)  # [row, KV head, token, D]
    grouped, mask = q[live].unflatten(1, (k.shape[1], -1)), (seen >= 0)[:, None, None]
    if softcap or sinks is not None:
        scores = cap_scores((grouped @ keys.mT).float() * scale, softcap).masked_fill(~mask, -torch.inf)
        weights = softmax(scores, None if sinks is None else sinks.view(k.shape[1], -1, 1))
        out[live] = (weights.to(q.dtype) @ values).flatten(1, 2)
    else:
        out[live] = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)
    return out


def uses_triton(q: Tensor) -> bool:
    return q.is_cuda


# Opaque to torch.compile. The write to `cache` is not declared: nothing else in a layer reads it.
@torch.library.custom_op("deepspeed_rl::decode_attention", mutates_args=())
def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, starts: Tensor, positions: Tensor,
    scale: float, window: int, softcap: float, shared: Tensor | None = None, families: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Stores each row's new key and value, and attends to them and to the row's earlier tokens.

    q is [rows, heads, D]; k and v are [rows, KV heads, D]; cache is [slots, KV heads, 2, D].
    Token t of row r lies in slot `slots[starts[r] + t]`. A row at position -1 is idle and leaves the cache alone.
    A `window` or `softcap` of 0 is off. `sinks` is as in `packed_attention`.

    `families` is [n, FAMILY_SIZE]: rows, then -1. A family's rows have the same first `shared[row]` slots, which a GPU
    reads once for all. A row in no family has a `shared` of 0.
    """
    if uses_triton(q):
        return attend_triton(q, k, v, cache, slots, starts, positions, scale, window, softcap, shared, families, sinks)
    attend = attend_native if native.can_run(q) else attend_torch
    return attend(q, k, v, cache, slots, starts, positions, scale, window, softcap, sinks)


decode_attention.register_fake(lambda q, *_: q.new_empty(q.shape))
