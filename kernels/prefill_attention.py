"""Causal attention of runs of new tokens over the paged KV cache, which holds their prefixes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .packed_attention import packed_attention
from .paged import attend_to_slots, keys_per_block, tile_size
from .tuning import TUNING


@triton.jit(do_not_specialize=["runs"])
def _attend_runs(
    Q: tl.tensor, CACHE: tl.tensor, SLOTS: tl.tensor, QUERY_OFFSETS: tl.tensor, KEY_OFFSETS: tl.tensor,
    SINKS: tl.tensor, OUT: tl.tensor, runs: tl.tensor, scale: tl.tensor,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    TILE: tl.constexpr, D_TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one KV head, and a tile of one run's tokens with that head's query heads."""
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    # Run r's tiles begin at offset * GROUP // TILE + r, which leaves each enough of them.
    run, above = tl.full([], 0, tl.int32), runs
    while above - run > 1:
        middle = (run + above) // 2
        is_later = tl.load(QUERY_OFFSETS + middle) * GROUP // TILE + middle > tile
        run, above = tl.where(is_later, run, middle), tl.where(is_later, middle, above)
    offset, key_offset = tl.load(QUERY_OFFSETS + run), tl.load(KEY_OFFSETS + run)
    count, key_count = tl.load(QUERY_OFFSETS + run + 1) - offset, tl.load(KEY_OFFSETS + run + 1) - key_offset
    begin = (tile - offset * GROUP // TILE - run) * TILE
    if begin >= count * GROUP:
        return

    i, d = begin + tl.arange(0, TILE), tl.arange(0, D_TILE)
    head = ((offset + i // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + i % GROUP
    real = (i < count * GROUP)[:, None] & (d < D)
    q = tl.load(Q + head[:, None] * D + d, mask=real, other=0.0)
    earlier = key_count - count
    first = tl.maximum(earlier + begin // GROUP - WINDOW + 1, 0) if WINDOW > 0 else 0
    end = tl.minimum(key_count, earlier + (begin + TILE - 1) // GROUP + 1)
    top, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    if SINKS is not None:
        top, total = tl.load(SINKS + kv_head * GROUP + i % GROUP).to(tl.float32), total + 1
    _, total, acc = attend_to_slots(
        q, top, total, tl.zeros([TILE, D_TILE], tl.float32),
        CACHE + kv_head * 2 * D, SLOTS + key_offset, first, end, earlier + i // GROUP, scale,
        True, WINDOW, SOFTCAP, KV_HEADS, D, D_TILE, BLOCK,
    )  # fmt: skip
    tl.store(OUT + head[:, None] * D + d, acc / tl.maximum(total, 1e-30)[:, None], mask=real)


def attend_in_place(
    q: Tensor, cache: Tensor, slots: Tensor, query_offsets: Tensor, key_offsets: Tensor, longest: int,
    scale: float, window: int, softcap: float, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    (tokens, heads, dim), kv_heads, runs = q.shape, cache.shape[1], len(query_offsets) - 1
    group, block = heads // kv_heads, keys_per_block(q)
    tile, out = 2 * block, q.new_empty(q.shape)
    _attend_runs[tokens * group // tile + runs, kv_heads](
        q.contiguous(), cache, slots, query_offsets, key_offsets, sinks, out, runs, scale,
        window, softcap, kv_heads, group, dim, tile, tile_size(dim), block, num_warps=8, num_stages=2,
    )  # fmt: skip
    return out


def attend_to_copies(
    q: Tensor, cache: Tensor, slots: Tensor, query_offsets: Tensor, key_offsets: Tensor, longest: int,
    scale: float, window: int, softcap: float, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    k, v = cache.index_select(0, slots).unbind(2)
    return packed_attention(q, k, v, query_offsets, key_offsets, longest, scale, window, softcap, sinks).contiguous()


# Opaque to torch.compile. The write to `cache` is not declared: nothing else in a layer reads it.
@torch.library.custom_op("deepspeed_rl::prefill_attention", mutates_args=())
def prefill_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, store: Tensor, slots: Tensor, query_offsets: Tensor,
    key_offsets: Tensor, longest: int, scale: float, window: int, softcap: float, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Writes the new keys and values to the slots `store`. `slots` lists each run's keys: its prefix, then its own."""
    cache.index_copy_(0, store, torch.stack((k, v), 2))
    attend = attend_in_place if q.is_cuda and TUNING.paged_prefill else attend_to_copies
    return attend(q, cache, slots, query_offsets, key_offsets, longest, scale, window, softcap, sinks)


prefill_attention.register_fake(lambda q, *_: q.new_empty(q.shape))
