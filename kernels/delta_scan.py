"""Triton kernels for the chunked gated delta rule over packed tokens, with its backward pass.

Take a chunk that starts from the state S. Let E be each token's decay since the chunk's start, F
its decay until the chunk's end, and D[i, j] the decay from token j to token i. With q and k
normalised:

    inverse = (I + beta * (k @ k.T) * D, below the diagonal) ** -1
    scores  = (q @ k.T) * D
    delta   = inverse @ (beta * (v - E * k @ S))
    out     = E * q @ S + scores @ delta
    next S  = E[-1] * S + k.T @ (F * delta)

The first two lines need no state, so all chunks compute them at once. A scan then goes through the
chunks of each node of the prefix tree, with one launch for each level. The backward pass computes
both again, scans in reverse, and then finds the gradients of all chunks at once.

Without IS_DELTA, the kernels compute Mamba-2's recurrence. There, delta is beta * v, and q and k
are not normalised.

Products take q and k as they are stored, and their norms scale the results. Each value is written
by one program, and is read only by later launches.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels import tiles
from deepspeed_rl.kernels.delta_tree import CACHED_PASSES, Segments, build_prefix_tree
from deepspeed_rl.kernels.padding import upload

TENSOR_CORE_CHUNK = 64
COLUMNS_PER_PROGRAM = 32
# A card with less shared memory than this cannot load a chunk while it computes the last one.
PIPELINE_BYTES = 160 << 10
NODE_FIELDS = tl.constexpr(7)
SCALE_FIELDS = tl.constexpr(5)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def _load_rows(
    ROWS: tl.tensor, is_token: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return tl.load(ROWS[:, None] + columns, mask=is_token[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def _store_rows(
    ROWS: tl.tensor, is_token: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    tl.store(ROWS[:, None] + columns, values, mask=is_token[:, None] & (columns < WIDTH))


@triton.jit
def _locate_heads(
    QKV: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to the tokens' q, k and v for one value head."""
    rows = QKV + token * (2 * KEY_HEADS * DK + HEADS * DV)
    q_rows = rows + head // (HEADS // KEY_HEADS) * DK
    return q_rows, q_rows + KEY_HEADS * DK, rows + 2 * KEY_HEADS * DK + head * DV


@triton.jit
def _invert_norms(x: tl.tensor, IS_DELTA: tl.constexpr) -> tl.tensor:
    if IS_DELTA:
        x = x.to(tl.float32)
        inverse_norms = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)
    else:
        inverse_norms = tl.full([x.shape[0]], 1.0, tl.float32)
    return inverse_norms


@triton.jit
def _compute_decays(g: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Returns E, F, D and the decay over the whole chunk. Padding must have a g of 0."""
    index = tl.arange(0, CHUNK)
    log_decay = tl.cumsum(g, 0)
    total = tl.sum(tl.where(index == CHUNK - 1, log_decay, 0.0), 0)
    log_pairs = tl.where(index[:, None] >= index, log_decay[:, None] - log_decay, -float("inf"))
    return tl.exp(log_decay), tl.exp(total - log_decay), tl.exp(log_pairs), tl.exp(total)


@triton.jit
def _invert_unit_triangle(
    lower: tl.tensor, CHUNK: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Inverts I + lower, by joining the inverses of diagonal blocks in pairs.

    A power series would take as many products, but its terms grow huge when keys repeat.
    """
    index = tl.arange(0, CHUNK)
    # Two indices are in the same block of size 2 ** n if this is below 2 ** n.
    distance = index[:, None] ^ index
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0))
    size = tl.full([], 2, tl.int32)
    while size < CHUNK:
        between = tl.where((distance >= size) & (distance < 2 * size), lower, 0.0)
        product = tl.dot(inverse, between, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit
def _delta_prepare_kernel(
    QKV: tl.tensor,
    G: tl.tensor,
    BETA: tl.tensor,
    CHUNK_BOUNDS: tl.tensor,
    MATRICES: tl.tensor,
    SCALES: tl.tensor,
    PRECISION: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DK_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> None:
    """A program has one chunk and one head. It writes what `_load_prepared` reads."""
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    index = tl.arange(0, CHUNK)
    token = tl.load(CHUNK_BOUNDS + 2 * chunk).to(tl.int64) + index
    is_token = token < tl.load(CHUNK_BOUNDS + 2 * chunk + 1)
    q_rows, k_rows, _v_rows = _locate_heads(QKV, token, head, HEADS, KEY_HEADS, DK, DV)
    q = _load_rows(q_rows, is_token, tl.arange(0, DK_TILE), DK)
    k = _load_rows(k_rows, is_token, tl.arange(0, DK_TILE), DK)
    q_scale = _invert_norms(q, IS_DELTA) * (DK**-0.5 if IS_DELTA else 1.0)
    k_scale = _invert_norms(k, IS_DELTA)
    g = tl.load(G + token * HEADS + head, mask=is_token, other=0.0).to(tl.float32)
    beta = tl.load(BETA + token * HEADS + head, mask=is_token, other=0.0).to(tl.float32)
    from_start, to_end, pair_decay, chunk_decay = _compute_decays(g, CHUNK)

    scales = SCALES + (chunk * HEADS + head) * SCALE_FIELDS * CHUNK + index
    tl.store(scales, from_start * q_scale)
    tl.store(scales + CHUNK, from_start * k_scale)
    tl.store(scales + 2 * CHUNK, to_end * k_scale)
    tl.store(scales + 3 * CHUNK, beta)
    tl.store(scales + 4 * CHUNK, tl.zeros([CHUNK], tl.float32) + chunk_decay)

    matrices = MATRICES + ((chunk * HEADS + head) * 2 * CHUNK + index[:, None]) * CHUNK + index
    pair_decay *= k_scale
    tl.store(matrices + CHUNK * CHUNK, _dot(q, tl.trans(k)) * q_scale[:, None] * pair_decay)
    if IS_DELTA:
        system = _dot(k, tl.trans(k)) * (beta * k_scale)[:, None] * pair_decay
        lower = tl.where(index[:, None] > index, system, 0.0)
        tl.store(matrices, _invert_unit_triangle(lower, CHUNK, PRECISION))


@triton.jit
def _load_prepared(
    MATRICES: tl.tensor, SCALES: tl.tensor, chunk_head: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """Returns the inverse, the scores, three scales, beta and the decay over the whole chunk.

    The scales are E over the norm of q, E over that of k, and F over that of k.
    """
    index = tl.arange(0, CHUNK)
    matrices = MATRICES + (chunk_head * 2 * CHUNK + index[:, None]) * CHUNK + index
    scales = SCALES + chunk_head * SCALE_FIELDS * CHUNK
    return (
        tl.load(matrices),
        tl.load(matrices + CHUNK * CHUNK),
        tl.load(scales + index)[:, None],
        tl.load(scales + CHUNK + index)[:, None],
        tl.load(scales + 2 * CHUNK + index)[:, None],
        tl.load(scales + 3 * CHUNK + index)[:, None],
        tl.load(scales + 4 * CHUNK),
    )


@triton.jit
def _locate_columns(
    DK: tl.constexpr, DV: tl.constexpr, DK_TILE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns a scan's node and columns, and the offsets and mask of its block of a state.

    The programs of one node and head are neighbours, so that they find q and k in the cache.
    """
    blocks = (DV + BLOCK - 1) // BLOCK
    dk = tl.arange(0, DK_TILE)[:, None]
    dv = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0) // blocks, dv, dk * DV + dv, (dk < DK) & (dv < DV)


@triton.jit(do_not_specialize=["first_node"])
def _delta_scan_kernel(
    QKV: tl.tensor,
    MATRICES: tl.tensor,
    SCALES: tl.tensor,
    NODES: tl.tensor,
    STATES: tl.tensor,
    CHUNK_STATES: tl.tensor,
    OUT: tl.tensor,
    first_node: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DK_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    IS_DELTA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has one node, one head, and a block of the state's columns. It writes the outputs.

    If it is given CHUNK_STATES, it writes there the state before each chunk, and delta to OUT.
    """
    node, dv, state_offsets, state_mask = _locate_columns(DK, DV, DK_TILE, BLOCK)
    head = tl.program_id(1)
    fields = NODES + (first_node + node) * NODE_FIELDS
    start = tl.load(fields)
    end = tl.load(fields + 1)
    first_chunk = tl.load(fields + 2).to(tl.int64)
    source = tl.load(fields + 3).to(tl.int64)
    target = tl.load(fields + 4).to(tl.int64)
    state = tl.zeros([DK_TILE, BLOCK], tl.float32)
    if source >= 0:
        initial = STATES + (source * HEADS + head) * DK * DV + state_offsets
        state = tl.load(initial, mask=state_mask, other=0.0)

    for step in range(tl.cdiv(end - start, CHUNK)):
        token = start.to(tl.int64) + step * CHUNK + tl.arange(0, CHUNK)
        is_token = token < end
        chunk_head = (first_chunk + step) * HEADS + head
        inverse, scores, q_from_start, k_from_start, k_to_end, beta, chunk_decay = _load_prepared(
            MATRICES, SCALES, chunk_head, CHUNK
        )
        q_rows, k_rows, v_rows = _locate_heads(QKV, token, head, HEADS, KEY_HEADS, DK, DV)
        k = _load_rows(k_rows, is_token, tl.arange(0, DK_TILE), DK)
        v = _load_rows(v_rows, is_token, dv, DV).to(tl.float32)
        rounded_state = state.to(k.dtype)
        if IS_DELTA:
            error = v - k_from_start * _dot(k, rounded_state)
            delta = _dot(inverse, (beta * error).to(k.dtype))
        else:
            delta = beta * v
        if CHUNK_STATES is None:
            q = _load_rows(q_rows, is_token, tl.arange(0, DK_TILE), DK)
            out = q_from_start * _dot(q, rounded_state) + _dot(scores, delta.to(k.dtype))
        else:
            chunk_state = CHUNK_STATES + chunk_head * DK * DV + state_offsets
            tl.store(chunk_state, rounded_state, mask=state_mask)
            out = delta
        _store_rows(OUT + (token * HEADS + head) * DV, is_token, dv, DV, out)
        state = state * chunk_decay + _dot(tl.trans(k), (k_to_end * delta).to(k.dtype))

    if target >= 0:
        tl.store(STATES + (target * HEADS + head) * DK * DV + state_offsets, state, mask=state_mask)


@triton.jit(do_not_specialize=["first_node"])
def _delta_reverse_scan_kernel(
    QKV: tl.tensor,
    MATRICES: tl.tensor,
    SCALES: tl.tensor,
    NODES: tl.tensor,
    GRAD: tl.tensor,
    STATE_GRADS: tl.tensor,
    CHUNK_STATE_GRADS: tl.tensor,
    WRITE_GRADS: tl.tensor,
    first_node: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DK_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    IS_DELTA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes its block of the state's gradient from a node's children to its start.

    It writes the gradients of the state after each chunk, and of beta * (v - E * k @ S).
    """
    node, dv, state_offsets, state_mask = _locate_columns(DK, DV, DK_TILE, BLOCK)
    node = (first_node + node).to(tl.int64)
    head = tl.program_id(1)
    fields = NODES + node * NODE_FIELDS
    start = tl.load(fields)
    end = tl.load(fields + 1)
    first_chunk = tl.load(fields + 2).to(tl.int64)
    first_child = tl.load(fields + 5).to(tl.int64)
    state_grad = tl.zeros([DK_TILE, BLOCK], tl.float32)
    for child in range(tl.load(fields + 6)):
        child_grad = STATE_GRADS + ((first_child + child) * HEADS + head) * DK * DV + state_offsets
        state_grad += tl.load(child_grad, mask=state_mask, other=0.0)

    steps = tl.cdiv(end - start, CHUNK)
    for steps_done in range(steps):
        step = steps - 1 - steps_done
        token = start.to(tl.int64) + step * CHUNK + tl.arange(0, CHUNK)
        is_token = token < end
        chunk_head = (first_chunk + step) * HEADS + head
        inverse, scores, q_from_start, k_from_start, k_to_end, beta, chunk_decay = _load_prepared(
            MATRICES, SCALES, chunk_head, CHUNK
        )
        q_rows, k_rows, _v_rows = _locate_heads(QKV, token, head, HEADS, KEY_HEADS, DK, DV)
        q = _load_rows(q_rows, is_token, tl.arange(0, DK_TILE), DK)
        k = _load_rows(k_rows, is_token, tl.arange(0, DK_TILE), DK)
        value_rows = (token * HEADS + head) * DV
        grad = _load_rows(GRAD + value_rows, is_token, dv, DV)
        rounded_grad = state_grad.to(k.dtype)
        chunk_grad = CHUNK_STATE_GRADS + chunk_head * DK * DV + state_offsets
        tl.store(chunk_grad, rounded_grad, mask=state_mask)
        delta_grad = k_to_end * _dot(k, rounded_grad) + _dot(tl.trans(scores), grad)
        write_grad = delta_grad
        if IS_DELTA:
            write_grad = _dot(tl.trans(inverse), delta_grad.to(k.dtype))
        _store_rows(WRITE_GRADS + value_rows, is_token, dv, DV, write_grad)
        state_grad *= chunk_decay
        state_grad += _dot(tl.trans(q), (q_from_start * grad.to(tl.float32)).to(k.dtype))
        if IS_DELTA:
            state_grad += _dot(tl.trans(k), (-k_from_start * beta * write_grad).to(k.dtype))

    has_parent = tl.load(fields + 3) >= 0
    if has_parent:
        initial = STATE_GRADS + (node * HEADS + head) * DK * DV + state_offsets
        tl.store(initial, state_grad, mask=state_mask)


@triton.jit
def _backpropagate_norm(
    grad: tl.tensor, x: tl.tensor, inverse_norm: tl.tensor, IS_DELTA: tl.constexpr
) -> tl.tensor:
    """Returns the gradient of x, from that of x * inverse_norm."""
    if IS_DELTA:
        unit = x.to(tl.float32) * inverse_norm[:, None]
        grad = (grad - unit * tl.sum(grad * unit, 1)[:, None]) * inverse_norm[:, None]
    return grad


@triton.jit
def _delta_gradient_kernel(
    QKV: tl.tensor,
    G: tl.tensor,
    BETA: tl.tensor,
    CHUNK_BOUNDS: tl.tensor,
    GRAD: tl.tensor,
    DELTAS: tl.tensor,
    WRITE_GRADS: tl.tensor,
    CHUNK_STATES: tl.tensor,
    CHUNK_STATE_GRADS: tl.tensor,
    QKV_GRAD: tl.tensor,
    G_GRAD: tl.tensor,
    BETA_GRAD: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DK_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    IS_DELTA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has one chunk and one head. QKV_GRAD has a q and a k for each value head.

    It goes through the values' columns three times, so that few sums are in registers at once.
    """
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    index = tl.arange(0, CHUNK)
    dk = tl.arange(0, DK_TILE)
    token = tl.load(CHUNK_BOUNDS + 2 * chunk).to(tl.int64) + index
    is_token = token < tl.load(CHUNK_BOUNDS + 2 * chunk + 1)
    token_head = token * HEADS + head
    state_rows = ((chunk * HEADS + head) * DK + dk) * DV
    q_rows, k_rows, v_rows = _locate_heads(QKV, token, head, HEADS, KEY_HEADS, DK, DV)
    q_grads, k_grads, v_grads = _locate_heads(QKV_GRAD, token, head, HEADS, HEADS, DK, DV)
    beta = tl.load(BETA + token_head, mask=is_token, other=0.0).to(tl.float32)

    # First come the products between the chunk's own tokens.
    scores_grad = tl.zeros([CHUNK, CHUNK], tl.float32)
    system_grad = tl.zeros([CHUNK, CHUNK], tl.float32)
    beta_grad = tl.zeros([CHUNK], tl.float32)
    for first in range(0, DV, BLOCK):
        dv = first + tl.arange(0, BLOCK)
        grad = _load_rows(GRAD + token_head * DV, is_token, dv, DV)
        delta = _load_rows(DELTAS + token_head * DV, is_token, dv, DV)
        write_grad = _load_rows(WRITE_GRADS + token_head * DV, is_token, dv, DV)
        scores_grad += _dot(grad, tl.trans(delta))
        if IS_DELTA:
            system_grad += _dot(write_grad, tl.trans(delta))
        v = _load_rows(v_rows, is_token, dv, DV)
        beta_grad += tl.sum(write_grad.to(tl.float32) * v.to(tl.float32), 1)
        _store_rows(v_grads, is_token, dv, DV, beta[:, None] * write_grad.to(tl.float32))

    g = tl.load(G + token_head, mask=is_token, other=0.0).to(tl.float32)
    from_start, to_end, pair_decay, chunk_decay = _compute_decays(g, CHUNK)
    q = _load_rows(q_rows, is_token, dk, DK)
    k = _load_rows(k_rows, is_token, dk, DK)
    q_scale = _invert_norms(q, IS_DELTA)
    k_scale = _invert_norms(k, IS_DELTA)
    is_earlier = index[:, None] > index
    q_factor = DK**-0.5 if IS_DELTA else 1.0
    scores_grad *= pair_decay * q_factor
    pair_grad = scores_grad * _dot(q, tl.trans(k)) * q_scale[:, None] * k_scale
    if IS_DELTA:
        system_grad = tl.where(is_earlier, -system_grad * pair_decay, 0.0)
        system_terms = system_grad * _dot(k, tl.trans(k)) * k_scale[:, None] * k_scale
        beta_grad += tl.sum(system_terms, 1)
        pair_grad += beta[:, None] * system_terms
        system_grad *= beta[:, None]
        k_by_k = ((system_grad + tl.trans(system_grad)) * k_scale).to(k.dtype)
    # The diagonal has no decay. Its terms would cancel, but not their rounding errors.
    pair_grad = tl.where(is_earlier, pair_grad, 0.0)
    log_decay_grad = tl.sum(pair_grad, 1) - tl.sum(pair_grad, 0)
    q_by_k = (scores_grad * k_scale).to(k.dtype)
    k_by_q = (scores_grad * q_scale[:, None]).to(k.dtype)

    # The queries read the state.
    q_grad = tl.zeros([CHUNK, DK_TILE], tl.float32)
    for first in range(0, DV, BLOCK):
        dv = first + tl.arange(0, BLOCK)
        grad = _load_rows(GRAD + token_head * DV, is_token, dv, DV)
        state = _load_rows(CHUNK_STATES + state_rows, dk < DK, dv, DV)
        q_grad += _dot(grad, tl.trans(state))
    q_grad *= (from_start * q_factor)[:, None]
    log_decay_grad += tl.sum(q_grad * q.to(tl.float32), 1) * q_scale
    q_grad += _dot(q_by_k, k)
    _store_rows(q_grads, is_token, dk, DK, _backpropagate_norm(q_grad, q, q_scale, IS_DELTA))

    # The keys read the state, and write to the next one.
    read_grad = tl.zeros([CHUNK, DK_TILE], tl.float32)
    k_grad = tl.zeros([CHUNK, DK_TILE], tl.float32)
    chunk_decay_grad = tl.zeros([DK_TILE], tl.float32)
    for first in range(0, DV, BLOCK):
        dv = first + tl.arange(0, BLOCK)
        delta = _load_rows(DELTAS + token_head * DV, is_token, dv, DV)
        state = _load_rows(CHUNK_STATES + state_rows, dk < DK, dv, DV)
        state_grad = _load_rows(CHUNK_STATE_GRADS + state_rows, dk < DK, dv, DV)
        if IS_DELTA:
            write_grad = _load_rows(WRITE_GRADS + token_head * DV, is_token, dv, DV)
            read_grad += _dot(write_grad, tl.trans(state))
        k_grad += _dot(delta, tl.trans(state_grad))
        chunk_decay_grad += tl.sum(state.to(tl.float32) * state_grad.to(tl.float32), 1)
    k_grad *= to_end[:, None]
    to_end_grad = tl.sum(k_grad * k.to(tl.float32), 1) * k_scale
    if IS_DELTA:
        read_grad *= -from_start[:, None]
        read_sums = tl.sum(read_grad * k.to(tl.float32), 1) * k_scale
        beta_grad += read_sums
        log_decay_grad += beta * read_sums
        k_grad += beta[:, None] * read_grad
        k_grad += _dot(k_by_k, k)
    k_grad += _dot(tl.trans(k_by_q), q)
    _store_rows(k_grads, is_token, dk, DK, _backpropagate_norm(k_grad, k, k_scale, IS_DELTA))
    tl.store(BETA_GRAD + token_head, beta_grad, mask=is_token)

    # A token's g is part of E from that token on, and of F for the tokens before it.
    g_grad = tl.sum(tl.where(is_earlier, to_end_grad[None, :], log_decay_grad[None, :]), 1)
    g_grad += chunk_decay * tl.sum(chunk_decay_grad, 0)
    tl.store(G_GRAD + token_head, g_grad, mask=is_token)


class _ScanSchedule(NamedTuple):
    """The nodes, in the order of their levels, and their chunks.

    A node's fields are its first token, its end, its first chunk, the rows of the states that it
    starts from and ends in (-1 for none), its first child, and its number of children.
    """

    nodes: Tensor  # [nodes, NODE_FIELDS]
    chunk_bounds: Tensor  # [chunks, 2]: each chunk's first token, and the end of its node
    level_offsets: list[int]


@functools.lru_cache(CACHED_PASSES)
def _make_schedule(
    segments: Segments, is_prefill: bool, chunk_size: int, device: torch.device
) -> _ScanSchedule:
    if is_prefill:
        starts = np.array(segments.offsets[:-1])
        ends = np.array(segments.offsets[1:])
        level_offsets = [0, len(starts)]
        sources = targets = np.array(segments.sources)
        first_children = child_counts = np.zeros_like(starts)
    else:
        levels = build_prefix_tree(segments)
        level_offsets = [0, *itertools.accumulate(map(len, levels))]
        starts, ends, parents = np.concatenate(levels).T
        # A row of the states belongs to the node with the same index.
        sources = parents + np.repeat([-1, *level_offsets[:-2]], np.diff(level_offsets))
        indices = np.arange(len(starts))
        first_children = np.searchsorted(sources, indices)
        child_counts = np.searchsorted(sources, indices, side="right") - first_children
        targets = np.where(child_counts > 0, indices, -1)

    chunk_counts = (ends - starts + chunk_size - 1) // chunk_size
    first_chunks = np.cumsum(chunk_counts) - chunk_counts
    owners = np.repeat(np.arange(len(starts)), chunk_counts)
    chunk_starts = starts[owners] + (np.arange(len(owners)) - first_chunks[owners]) * chunk_size
    fields = (starts, ends, first_chunks, sources, targets, first_children, child_counts)
    return _ScanSchedule(
        nodes=upload(np.stack(fields, 1), device, torch.int32),
        chunk_bounds=upload(np.stack((chunk_starts, ends[owners]), 1), device, torch.int32),
        level_offsets=level_offsets,
    )


def _choose_chunk_size(element_size: int, card: tiles.Card) -> int:
    """Without tensor cores, a product of large tiles takes too many registers."""
    has_tensor_cores = element_size == 2 and card.capability >= 80
    return TENSOR_CORE_CHUNK if has_tensor_cores else tiles.SMALLEST_TILE


def count_token_bytes(state_shape: tuple[int, ...], element_size: int) -> int:
    """Returns what the backward pass holds for each token, beside the gradients of its inputs."""
    heads, key_dim, value_dim = state_shape
    card = tiles.get_card(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    chunk_size = _choose_chunk_size(element_size, card)
    # There are two matrices and two states for each chunk, and two rows for each token.
    return 2 * heads * (chunk_size + key_dim * value_dim // chunk_size + value_dim) * element_size


class _Launcher:
    """Prepares the chunks of one layer's inputs, and launches the scans over them."""

    def __init__(
        self,
        qkv: Tensor,
        g: Tensor,
        beta: Tensor,
        segments: Segments,
        key_heads: int,
        key_dim: int,
        is_delta: bool,
        is_prefill: bool,
    ) -> None:
        heads = g.shape[1]
        value_dim = (qkv.shape[1] - 2 * key_heads * key_dim) // heads
        card = tiles.get_card(qkv.device)
        chunk_size = _choose_chunk_size(qkv.element_size(), card)
        self.block = min(tiles.tile_size(value_dim), COLUMNS_PER_PROGRAM)
        self.stages = 2 if card.shared_memory >= PIPELINE_BYTES else 1
        # Without tensor cores, four warps would run out of registers.
        warps = 4 if chunk_size == TENSOR_CORE_CHUNK else 8
        self._options = {"num_warps": warps, "num_stages": self.stages}
        self.state_shape = (heads, key_dim, value_dim)
        key_tile = tiles.tile_size(key_dim)
        self.constants = (heads, key_heads, key_dim, value_dim, key_tile, chunk_size, is_delta)
        self.schedule = _make_schedule(segments, is_prefill, chunk_size, qkv.device)

        chunks = len(self.schedule.chunk_bounds)
        matrices = qkv.new_empty(chunks, heads, 2, chunk_size, chunk_size)
        scales = qkv.new_empty(chunks, heads, SCALE_FIELDS.value, chunk_size, dtype=torch.float32)
        precision = "tf32" if qkv.element_size() == 2 else "ieee"
        _delta_prepare_kernel[chunks, heads](
            qkv, g, beta, self.schedule.chunk_bounds, matrices, scales, precision, *self.constants
        )
        self._inputs = (qkv, matrices, scales, self.schedule.nodes)

    def create_node_states(self) -> Tensor:
        nodes = self.schedule.nodes
        return nodes.new_empty(len(nodes), *self.state_shape, dtype=torch.float32)

    def _list_levels(self) -> list[tuple[tuple[int, int], int]]:
        """Returns the grid and the first node of each level."""
        heads, _, value_dim = self.state_shape
        blocks = triton.cdiv(value_dim, self.block)
        bounds = itertools.pairwise(self.schedule.level_offsets)
        return [(((end - first) * blocks, heads), first) for first, end in bounds]

    def scan(self, *tensors: Tensor | None) -> None:
        for grid, first_node in self._list_levels():
            _delta_scan_kernel[grid](
                *self._inputs,
                *tensors,
                first_node,
                *self.constants,
                self.block,
                **self._options,
            )

    def scan_in_reverse(self, *tensors: Tensor) -> None:
        for grid, first_node in reversed(self._list_levels()):
            _delta_reverse_scan_kernel[grid](
                *self._inputs,
                *tensors,
                first_node,
                *self.constants,
                self.block,
                **self._options,
            )


def scan_triton(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    key_heads: int,
    key_dim: int,
    is_delta: bool,
    states: Tensor | None = None,
) -> Tensor:
    """As `scan_torch`, for contiguous tensors."""
    launcher = _Launcher(
        qkv, g, beta, segments, key_heads, key_dim, is_delta, is_prefill=states is not None
    )
    heads, _, value_dim = launcher.state_shape
    if states is None:
        states = launcher.create_node_states()
    out = qkv.new_empty(len(qkv), heads, value_dim)
    launcher.scan(states, None, out)
    return out


def scan_backward_triton(
    grad: Tensor,
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    key_heads: int,
    key_dim: int,
    is_delta: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of qkv, g and beta. The order of each sum is fixed."""
    launcher = _Launcher(qkv, g, beta, segments, key_heads, key_dim, is_delta, is_prefill=False)
    heads, _, value_dim = launcher.state_shape
    chunk_bounds = launcher.schedule.chunk_bounds
    states = launcher.create_node_states()
    chunk_states = qkv.new_empty(len(chunk_bounds), *launcher.state_shape)
    deltas = torch.empty_like(grad)
    launcher.scan(states, chunk_states, deltas)

    # The nodes' states are no longer needed, so their gradients take the same memory.
    chunk_state_grads = torch.empty_like(chunk_states)
    write_grads = torch.empty_like(grad)
    launcher.scan_in_reverse(grad, states, chunk_state_grads, write_grads)

    qkv_grad = qkv.new_empty(len(qkv), heads * (2 * key_dim + value_dim))
    g_grad = torch.empty_like(g)
    beta_grad = torch.empty_like(beta)
    _delta_gradient_kernel[len(chunk_bounds), heads](
        qkv,
        g,
        beta,
        chunk_bounds,
        grad,
        deltas,
        write_grads,
        chunk_states,
        chunk_state_grads,
        qkv_grad,
        g_grad,
        beta_grad,
        *launcher.constants,
        launcher.block,
        num_warps=8,
        num_stages=launcher.stages,
    )
    if heads > key_heads:
        qk_grad, v_grad = qkv_grad.split([2 * heads * key_dim, heads * value_dim], 1)
        qk_grad = qk_grad.unflatten(1, (2 * key_heads, -1, key_dim)).sum(2)
        qkv_grad = torch.cat((qk_grad.flatten(1), v_grad), 1)
    return qkv_grad, g_grad, beta_grad
