"""Searches each row of ids for a contiguous subsequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels.selection import active_paths

BLOCK_SIZE = 256


@triton.jit
def _contains_kernel(
    IDS: tl.tensor,
    PATTERNS: tl.tensor,
    LENGTHS: tl.tensor,
    PATTERN_LENGTHS: tl.tensor,
    OUT: tl.tensor,
    width: tl.tensor,
    pattern_width: tl.tensor,
    SHARES_PATTERNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has one row and one pattern, and tries a block of start positions at a time."""
    row = tl.program_id(0).to(tl.int64)
    pattern = tl.program_id(1) if SHARES_PATTERNS else row
    pattern_length = tl.load(PATTERN_LENGTHS + pattern).to(tl.int32)
    length = tl.load(LENGTHS + row).to(tl.int32)
    start_count = tl.where(pattern_length > 0, length - pattern_length + 1, 0)
    is_found = tl.zeros([BLOCK], tl.int1)
    for block_start in range(0, start_count, BLOCK):
        start = block_start + tl.arange(0, BLOCK)
        is_match = start < start_count
        for i in range(0, pattern_length):
            token = tl.load(IDS + row * width + start + i, mask=is_match, other=0)
            is_match = is_match & (token == tl.load(PATTERNS + pattern * pattern_width + i))
        is_found = is_found | is_match
    tl.store(OUT + row * tl.num_programs(1) + tl.program_id(1), tl.max(is_found.to(tl.float32), 0))


def contains_pattern_triton(
    ids: Tensor,
    patterns: Tensor,
    lengths: Tensor,
    pattern_lengths: Tensor,
    shares_patterns: bool = False,
) -> Tensor:
    """With `shares_patterns`, each row is searched for all, and the result is [rows, patterns]."""
    rows, width = ids.shape
    shape = (rows, len(patterns)) if shares_patterns else (rows,)
    out = ids.new_empty(shape, dtype=torch.float32)
    _contains_kernel[shape](
        ids.contiguous(),
        patterns.contiguous(),
        lengths.contiguous(),
        pattern_lengths.contiguous(),
        out,
        width,
        patterns.shape[1],
        SHARES_PATTERNS=shares_patterns,
        BLOCK=BLOCK_SIZE,
    )
    return out


def contains_pattern_torch(
    ids: Tensor, patterns: Tensor, lengths: Tensor, pattern_lengths: Tensor
) -> Tensor:
    start = torch.arange(ids.shape[1], device=ids.device)
    pattern_lengths = pattern_lengths[:, None]
    is_match = (start + pattern_lengths <= lengths[:, None]) & (pattern_lengths > 0)
    for i in range(patterns.shape[1]):
        is_equal = ids.roll(-i, 1) == patterns[:, i, None]
        is_match &= is_equal | (i >= pattern_lengths)
    return is_match.any(1).float()


def contains_pattern(
    ids: Tensor, patterns: Tensor, lengths: Tensor, pattern_lengths: Tensor
) -> Tensor:
    """Returns [rows], with 1.0 where a row's pattern is not empty and occurs in its ids.

    `ids` and `patterns` are right-padded, and the two lengths, each [rows], say how much counts.
    """
    if ids.is_cuda and active_paths().reward_kernels and ids.numel() and patterns.numel():
        return contains_pattern_triton(ids, patterns, lengths, pattern_lengths)
    return contains_pattern_torch(ids, patterns, lengths, pattern_lengths)
