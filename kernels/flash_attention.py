"""Packed attention with a backward pass, for what torch's FlashAttention lacks: sinks, a soft cap, very wide heads."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .paged import keys_per_block, tile_size
from .softcap import cap_tile


@triton.jit
def _segment(QUERY_OFFSETS: tl.tensor, KEY_OFFSETS: tl.tensor) -> tl.tensor:
    """Where this program's queries begin and their count, and the same of its keys."""
    queries, keys = QUERY_OFFSETS + tl.program_id(1), KEY_OFFSETS + tl.program_id(1)
    query_start, key_start = tl.load(queries), tl.load(keys)
    return query_start, tl.load(queries + 1) - query_start, key_start, tl.load(keys + 1) - key_start


@triton.jit
def _tile(start: tl.tensor, t: tl.tensor, count: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr,
          D_TILE: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The places of one head's tokens `t` in a [tokens, HEADS, D] tensor, and which of them exist."""
    d = tl.arange(0, D_TILE)
    return ((start + t[:, None]).to(tl.int64) * HEADS + head) * D + d, (t < count)[:, None] & (d < D)


@triton.jit
def _scores(q: tl.tensor, k: tl.tensor, positions: tl.tensor, t: tl.tensor, scale: tl.tensor, WINDOW: tl.constexpr,
            SOFTCAP: tl.constexpr) -> tl.tensor:  # fmt: skip
    """With -inf for the keys that a query does not see, and their derivative by the products."""
    score = cap_tile(tl.dot(q, tl.trans(k), input_precision="ieee") * scale, SOFTCAP)
    slope = scale * (1 - score * score / (SOFTCAP * SOFTCAP)) if SOFTCAP > 0 else scale
    is_seen = t <= positions[:, None]
    if WINDOW > 0:
        is_seen &= t > positions[:, None] - WINDOW
    return tl.where(is_seen, score, float("-inf")), slope


@triton.jit
def _by_queries(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, SINKS: tl.tensor, QUERY_OFFSETS: tl.tensor, KEY_OFFSETS: tl.tensor,
    LSE: tl.tensor, GRAD: tl.tensor, DOTS: tl.tensor, OUT: tl.tensor, scale: tl.tensor,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    D_TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one head, and a block of one segment's queries. It writes their output or, with GRAD, gradient."""
    query_start, queries, key_start, keys = _segment(QUERY_OFFSETS, KEY_OFFSETS)
    begin, head = tl.program_id(0) * BLOCK, tl.program_id(2)
    if begin >= queries:
        return
    i = begin + tl.arange(0, BLOCK)
    own, real = _tile(query_start, i, queries, head, HEADS, D, D_TILE)
    q, row = tl.load(Q + own, mask=real, other=0.0), (query_start + i) * HEADS + head
    top, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    if GRAD is not None:
        grad, dots = tl.load(GRAD + own, mask=real, other=0.0), tl.load(DOTS + row, mask=i < queries, other=0.0)
        top = tl.load(LSE + row, mask=i < queries, other=float("inf"))
    elif SINKS is not None:
        top, total = total + tl.load(SINKS + head).to(tl.float32), total + 1
    acc, earlier = tl.zeros([BLOCK, D_TILE], tl.float32), keys - queries
    first = tl.maximum(earlier + begin - WINDOW + 1, 0) if WINDOW > 0 else 0
    for start in range(first, tl.minimum(keys, earlier + begin + BLOCK), BLOCK):
        t = start + tl.arange(0, BLOCK)
        at, there = _tile(key_start, t, keys, head // (HEADS // KV_HEADS), KV_HEADS, D, D_TILE)
        k, v = tl.load(K + at, mask=there, other=0.0), tl.load(V + at, mask=there, other=0.0)
        score, slope = _scores(q, k, earlier + i, t, scale, WINDOW, SOFTCAP)
        if GRAD is not None:
            pull = tl.dot(grad, tl.trans(v), input_precision="ieee") - dots[:, None]
            acc += tl.dot((tl.exp(score - top[:, None]) * pull * slope).to(k.dtype), k, input_precision="ieee")
        else:
            higher = tl.maximum(top, tl.max(score, 1))
            weight, decay = tl.exp(score - higher[:, None]), tl.exp(top - higher)
            total = total * decay + tl.sum(weight, 1)
            acc = acc * decay[:, None] + tl.dot(weight.to(v.dtype), v, input_precision="ieee")
            top = higher
    if GRAD is None:
        acc /= total[:, None]
        tl.store(LSE + row, top + tl.log(total), mask=i < queries)
    tl.store(OUT + own, acc, mask=real)


@triton.jit
def _by_keys(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, QUERY_OFFSETS: tl.tensor, KEY_OFFSETS: tl.tensor, LSE: tl.tensor,
    GRAD: tl.tensor, DOTS: tl.tensor, K_GRAD: tl.tensor, V_GRAD: tl.tensor, scale: tl.tensor,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    D_TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one KV head, and the gradients of a block of one segment's keys and values."""
    query_start, queries, key_start, keys = _segment(QUERY_OFFSETS, KEY_OFFSETS)
    begin, kv_head = tl.program_id(0) * BLOCK, tl.program_id(2)
    if begin >= keys:
        return
    t, earlier = begin + tl.arange(0, BLOCK), keys - queries
    at, there = _tile(key_start, t, keys, kv_head, KV_HEADS, D, D_TILE)
    k, v = tl.load(K + at, mask=there, other=0.0), tl.load(V + at, mask=there, other=0.0)
    k_grad, v_grad = tl.zeros([BLOCK, D_TILE], tl.float32), tl.zeros([BLOCK, D_TILE], tl.float32)
    end = tl.minimum(queries, begin + BLOCK + WINDOW - 1 - earlier) if WINDOW > 0 else queries
    for member in range(HEADS // KV_HEADS):
        head = kv_head * (HEADS // KV_HEADS) + member
        for start in range(tl.maximum(begin - earlier, 0), end, BLOCK):
            i = start + tl.arange(0, BLOCK)
            own, real = _tile(query_start, i, queries, head, HEADS, D, D_TILE)
            q, grad = tl.load(Q + own, mask=real, other=0.0), tl.load(GRAD + own, mask=real, other=0.0)
            row = (query_start + i) * HEADS + head
            score, slope = _scores(q, k, earlier + i, t, scale, WINDOW, SOFTCAP)
            weight = tl.exp(score - tl.load(LSE + row, mask=i < queries, other=float("inf"))[:, None])
            pull = tl.dot(grad, tl.trans(v), input_precision="ieee")
            pull -= tl.load(DOTS + row, mask=i < queries, other=0.0)[:, None]
            v_grad += tl.dot(tl.trans(weight.to(v.dtype)), grad, input_precision="ieee")
            k_grad += tl.dot(tl.trans((weight * pull * slope).to(k.dtype)), q, input_precision="ieee")
    tl.store(K_GRAD + at, k_grad, mask=there)
    tl.store(V_GRAD + at, v_grad, mask=there)


def _launch(kernel: Any, q: Tensor, k: Tensor, grid: tuple[int, int, int], *arguments: Any) -> None:
    """`grid` has the most tokens of a segment, the segments and the heads."""
    block, (tokens, *others) = keys_per_block(q), grid
    sizes = q.shape[1], k.shape[1], q.shape[2], tile_size(q.shape[2]), block
    kernel[(triton.cdiv(tokens, block), *others)](q, k, *arguments, *sizes, num_warps=8, num_stages=2)


@torch.library.custom_op("deepspeed_rl::flash_attention", mutates_args=())
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, query_offsets: Tensor, key_offsets: Tensor, longest: int,
    scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """As `packed_attention`. It also returns the logarithm of each softmax's denominator."""
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    _launch(
        _by_queries, q.contiguous(), k.contiguous(), (longest, len(query_offsets) - 1, q.shape[1]), v.contiguous(),
        sinks, query_offsets, key_offsets, lse, None, None, out, scale, window, softcap,
    )  # fmt: skip
    return out, lse


@torch.library.custom_op("deepspeed_rl::flash_attention_gradients", mutates_args=())
def attention_gradients(
    q: Tensor, k: Tensor, v: Tensor, query_offsets: Tensor, key_offsets: Tensor, lse: Tensor, grad: Tensor,
    dots: Tensor, longest: int, scale: float, window: int, softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    q, k, v, lse, grad, dots = (x.contiguous() for x in (q, k, v, lse, grad, dots))
    q_grad, k_grad, v_grad = map(torch.empty_like, (q, k, v))
    known, options = (query_offsets, key_offsets, lse, grad, dots), (scale, window, softcap)
    segments = len(query_offsets) - 1
    _launch(_by_queries, q, k, (longest, segments, q.shape[1]), v, None, *known, q_grad, *options)
    _launch(_by_keys, q, k, (longest, segments, k.shape[1]), v, *known, k_grad, v_grad, *options)
    return q_grad, k_grad, v_grad


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.options = inputs[6:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, query_offsets, key_offsets, out, lse = ctx.saved_tensors
    dots = (grad.float() * out).sum(2)
    gradients = attention_gradients(q, k, v, query_offsets, key_offsets, lse, grad, dots, *ctx.options)
    sinks_grad = None if sinks is None else -((sinks - lse).exp() * dots).sum(0).to(sinks.dtype)
    return *gradients, sinks_grad, *[None] * 6


flash_attention.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)))
flash_attention.register_autograd(_backward, setup_context=_keep)
attention_gradients.register_fake(lambda q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
