"""The causal convolution of a gated delta or Mamba-2 layer, with its SiLU, over packed tokens.

A token's taps are the tokens before it in its own sequence, which need not be its neighbours in the
pass.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels.delta_tree import CACHED_PASSES, Segments, find_history
from deepspeed_rl.kernels.gather import gather_rows
from deepspeed_rl.kernels.padding import upload

TOKENS_PER_PROGRAM = 32
CHANNELS_PER_PROGRAM = 128
TILE_OPTIONS = {"ROWS": TOKENS_PER_PROGRAM, "COLUMNS": CHANNELS_PER_PROGRAM, "num_warps": 8}


def convolve_taps(taps: Sequence[Tensor], weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Taps are [tokens, channels], oldest first, and `weight` is [channels, taps].

    The sum is in fp32, as in PyTorch's convolution.
    """
    weights = weight.T.float().contiguous()
    total = taps[0] * weights[0]
    for index in range(1, len(taps)):
        total = torch.addcmul(total, taps[index], weights[index])
    if bias is not None:
        total = total + bias
    return F.silu(total.to(taps[0].dtype))


def convolve_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, stored: Tensor | None = None
) -> Tensor:
    """Maps [tokens, channels] to the same shape.

    In prefill, `stored` has the inputs before each segment, as [segments * (taps - 1), channels].
    """
    history = find_history(segments, weight.shape[1] - 1, is_prefill=stored is not None)
    if stored is None:
        stored = x.new_zeros(1, x.shape[1])
    inputs = torch.cat((x, stored))
    earlier_taps = [gather_rows(inputs, indices) for indices in upload(history[:-1], x.device)]
    return convolve_taps([*earlier_taps, x], weight, bias)


@triton.jit
def _locate_tile(
    tokens: tl.tensor, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Returns this program's tokens and channels, their offsets, and which of those exist."""
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets = token.to(tl.int64)[:, None] * CHANNELS + channel
    return token, channel, offsets, (token < tokens)[:, None] & (channel < CHANNELS)


@triton.jit
def _load_tap(
    X: tl.tensor,
    STORED: tl.tensor,
    TAP_SOURCES: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    source = tl.load(TAP_SOURCES + token, mask=token < tokens, other=0).to(tl.int64)[:, None]
    x = tl.load(X + source * CHANNELS + channel, mask=mask & (source < tokens), other=0.0)
    x = x.to(tl.float32)
    if STORED is not None:
        pointers = STORED + (source - tokens) * CHANNELS + channel
        x += tl.load(pointers, mask=mask & (source >= tokens), other=0.0).to(tl.float32)
    return x


@triton.jit
def _load_weight(
    WEIGHT: tl.tensor,
    tap: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    return tl.load(WEIGHT + channel * TAPS + tap, mask=channel < CHANNELS, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _convolve_kernel(
    X: tl.tensor,
    STORED: tl.tensor,
    WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    HISTORY: tl.tensor,
    GRAD: tl.tensor,
    WEIGHT_GRADS: tl.tensor,
    OUT: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program writes a tile of the output.

    If it is given the output's gradient in GRAD, it writes the gradient before the SiLU instead,
    and its tokens' share of the gradients of each tap's weight, and then of the bias.
    """
    token, channel, offsets, mask = _locate_tile(tokens, CHANNELS, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        x = _load_tap(X, STORED, HISTORY + tap * tokens, token, channel, mask, tokens, CHANNELS)
        total += x * _load_weight(WEIGHT, tap, channel, CHANNELS, TAPS)
    if BIAS is not None:
        total += tl.load(BIAS + channel, mask=channel < CHANNELS, other=0.0).to(tl.float32)
    gate = tl.sigmoid(total)
    if GRAD is None:
        tl.store(OUT + offsets, total * gate, mask=mask)
    else:
        grad = tl.load(GRAD + offsets, mask=mask, other=0.0).to(tl.float32)
        grad *= gate * (1 + total * (1 - gate))
        shares = WEIGHT_GRADS + tl.program_id(0).to(tl.int64) * (TAPS + 1) * CHANNELS + channel
        for tap in tl.static_range(TAPS):
            x = _load_tap(X, STORED, HISTORY + tap * tokens, token, channel, mask, tokens, CHANNELS)
            tl.store(shares + tap * CHANNELS, tl.sum(grad * x, 0), mask=channel < CHANNELS)
        tl.store(shares + TAPS * CHANNELS, tl.sum(grad, 0), mask=channel < CHANNELS)
        tl.store(OUT + offsets, grad, mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def _convolve_input_grad_kernel(
    GRAD: tl.tensor,
    WEIGHT: tl.tensor,
    HISTORY: tl.tensor,
    BRANCH_READS: tl.tensor,
    BRANCH_OFFSETS: tl.tensor,
    X_GRAD: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums, for a tile of inputs, the gradients of all tokens that have read them."""
    token, channel, offsets, mask = _locate_tile(tokens, CHANNELS, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        reader = token + (TAPS - 1 - tap)
        source = tl.load(HISTORY + tap * tokens + reader, mask=reader < tokens, other=-1)
        pointers = GRAD + offsets + (TAPS - 1 - tap) * CHANNELS
        grad = tl.load(pointers, mask=mask & (source == token)[:, None], other=0.0)
        total += grad.to(tl.float32) * _load_weight(WEIGHT, tap, channel, CHANNELS, TAPS)

    first_read = tl.load(BRANCH_OFFSETS + tl.program_id(0))
    for read in range(first_read, tl.load(BRANCH_OFFSETS + tl.program_id(0) + 1)):
        index = tl.load(BRANCH_READS + read)
        row = GRAD + (index % tokens).to(tl.int64) * CHANNELS
        row_grad = tl.load(row + channel, mask=channel < CHANNELS, other=0.0).to(tl.float32)
        row_grad *= _load_weight(WEIGHT, index // tokens, channel, CHANNELS, TAPS)
        total += tl.where((token == tl.load(HISTORY + index))[:, None], row_grad[None, :], 0.0)
    tl.store(X_GRAD + offsets, total, mask=mask)


@functools.lru_cache(CACHED_PASSES)
def _upload_history(
    segments: Segments, taps: int, is_prefill: bool, device: torch.device
) -> Tensor:
    return upload(find_history(segments, taps - 1, is_prefill), device, torch.int32)


class _BranchReads(NamedTuple):
    """The taps that reach from a branch of the prefix tree back into its prefix."""

    indices: Tensor  # Flat indices into the history, in the order of the tokens that are read.
    offsets: Tensor  # Where those of each program's tokens start.


@functools.lru_cache(CACHED_PASSES)
def _upload_branch_reads(segments: Segments, taps: int, device: torch.device) -> _BranchReads:
    history = find_history(segments, taps - 1, is_prefill=False)
    tokens = history.shape[1]
    neighbours = np.arange(tokens) - np.arange(taps)[::-1, None]
    indices = np.flatnonzero((history != neighbours) & (history < tokens))
    sources = history.ravel()[indices]
    order = np.argsort(sources, kind="stable")
    tile_starts = np.arange(0, tokens + TOKENS_PER_PROGRAM, TOKENS_PER_PROGRAM)
    offsets = np.searchsorted(sources[order], tile_starts)
    # The extra entry gives the tensor an address, even if nothing branches.
    indices = np.append(indices[order], 0)
    return _BranchReads(upload(indices, device, torch.int32), upload(offsets, device, torch.int32))


def _get_grid(x: Tensor) -> tuple[int, int]:
    tokens, channels = x.shape
    return triton.cdiv(tokens, TOKENS_PER_PROGRAM), triton.cdiv(channels, CHANNELS_PER_PROGRAM)


def convolve_triton(
    x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, stored: Tensor | None = None
) -> Tensor:
    """As `convolve_torch`, for contiguous tensors."""
    channels, taps = weight.shape
    history = _upload_history(segments, taps, stored is not None, x.device)
    out = torch.empty_like(x)
    _convolve_kernel[_get_grid(x)](
        x, stored, weight, bias, history, None, None, out, len(x), channels, taps, **TILE_OPTIONS
    )
    return out


def convolve_backward_triton(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of x, and [taps + 1, channels] in fp32 for the weight and the bias.

    The order of each sum is fixed.
    """
    channels, taps = weight.shape
    history = _upload_history(segments, taps, False, x.device)
    grid = _get_grid(x)
    sizes = (len(x), channels, taps)
    inner_grad = torch.empty_like(x)
    weight_grads = x.new_empty(grid[0], taps + 1, channels, dtype=torch.float32)
    _convolve_kernel[grid](
        x, None, weight, bias, history, grad, weight_grads, inner_grad, *sizes, **TILE_OPTIONS
    )
    x_grad = torch.empty_like(x)
    branch_reads = _upload_branch_reads(segments, taps, x.device)
    _convolve_input_grad_kernel[grid](
        inner_grad, weight, history, *branch_reads, x_grad, *sizes, **TILE_OPTIONS
    )
    return x_grad, weight_grads.sum(0)
