"""Sums the gradients of the copies of a shared prefix's keys and values, in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels.gather import sum_rows
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.kernels.varlen_attention import VarlenMetadata

BLOCK = 256


@triton.jit(do_not_specialize=["segments"])
def _sum_copies_kernel(
    K_GRAD: tl.tensor,
    V_GRAD: tl.tensor,
    QUERY_OFFSETS: tl.tensor,
    KEY_OFFSETS: tl.tensor,
    KEY_ENDS: tl.tensor,
    POSITIONS: tl.tensor,
    K_SUMS: tl.tensor,
    V_SUMS: tl.tensor,
    segments: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns some columns of one token, so its sums need no atomics."""
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_column = columns < WIDTH

    segment = tl.full([], 0, tl.int32)
    upper_bound = segments
    while upper_bound - segment > 1:
        middle = (segment + upper_bound) // 2
        is_later = tl.load(QUERY_OFFSETS + middle) > token
        segment = tl.where(is_later, segment, middle)
        upper_bound = tl.where(is_later, middle, upper_bound)

    # The token's own segment and those up to its `key_end` have it at the same position.
    key_end = tl.load(KEY_ENDS + token)
    position = tl.load(POSITIONS + token)
    k_sum = tl.zeros([BLOCK], tl.float32)
    v_sum = tl.zeros([BLOCK], tl.float32)
    while tl.load(QUERY_OFFSETS + segment) < key_end:
        copy = (tl.load(KEY_OFFSETS + segment) + position).to(tl.int64) * WIDTH + columns
        k_sum += tl.load(K_GRAD + copy, mask=is_column, other=0.0).to(tl.float32)
        v_sum += tl.load(V_GRAD + copy, mask=is_column, other=0.0).to(tl.float32)
        segment += 1
    row = token.to(tl.int64) * WIDTH + columns
    tl.store(K_SUMS + row, k_sum.to(K_SUMS.dtype.element_ty), mask=is_column)
    tl.store(V_SUMS + row, v_sum.to(V_SUMS.dtype.element_ty), mask=is_column)


def sum_triton(
    k_grad: Tensor, v_grad: Tensor, metadata: VarlenMetadata, tokens: int
) -> tuple[Tensor, Tensor]:
    _, kv_heads, head_dim = k_grad.shape
    width = kv_heads * head_dim
    k_sums = k_grad.new_empty(tokens, kv_heads, head_dim)
    v_sums = torch.empty_like(k_sums)
    _sum_copies_kernel[tokens, -(-width // BLOCK)](
        k_grad.contiguous(),
        v_grad.contiguous(),
        metadata.query_offsets,
        metadata.key_offsets,
        metadata.key_ends,
        metadata.positions,
        k_sums,
        v_sums,
        metadata.query_offsets.shape[0] - 1,
        WIDTH=width,
        BLOCK=BLOCK,
        num_warps=1,
    )
    return k_sums, v_sums


def sum_copies(
    k_grad: Tensor, v_grad: Tensor, metadata: VarlenMetadata, tokens: int
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of k and v, given those of their rows at `metadata.kv_indices`."""
    if active_paths().prefix_gradients:
        return sum_triton(k_grad, v_grad, metadata, tokens)
    indices = metadata.kv_indices
    return sum_rows(k_grad, indices, tokens), sum_rows(v_grad, indices, tokens)
