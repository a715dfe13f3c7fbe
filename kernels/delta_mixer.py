"""The convolution and the recurrence of gated delta and Mamba-2 layers, over packed tokens.

The prefix tree differs from pass to pass. It is read inside custom ops, from a tensor in the host's
memory, so that torch.compile makes one graph of the layer for all trees.
"""

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from deepspeed_rl.kernels import delta_conv, delta_scan
from deepspeed_rl.kernels.autograd_context import AutogradContext
from deepspeed_rl.kernels.delta_chunks import scan_torch
from deepspeed_rl.kernels.delta_tree import CACHED_PASSES, Segments, find_history, read_segments
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.selection import active_paths


def _uses_triton(x: Tensor) -> bool:
    return not x.is_cpu and x.element_size() <= 4 and active_paths().gated_delta_chunks


def _create_output(qkv: Tensor, g: Tensor, key_heads: int, key_dim: int) -> Tensor:
    tokens, heads = g.shape
    return qkv.new_empty(tokens, heads, (qkv.shape[1] - 2 * key_heads * key_dim) // heads)


@torch.library.custom_op("deepspeed_rl::tree_conv", mutates_args=())
def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, segment_table: Tensor) -> Tensor:
    return delta_conv.convolve_triton(x, weight, bias, read_segments(segment_table))


@torch.library.custom_op("deepspeed_rl::tree_conv_backward", mutates_args=())
def _convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, segment_table: Tensor
) -> tuple[Tensor, Tensor]:
    segments = read_segments(segment_table)
    return delta_conv.convolve_backward_triton(grad.contiguous(), x, weight, bias, segments)


def _save_conv_inputs(ctx: AutogradContext, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backpropagate_conv(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, segment_table = ctx.saved_tensors
    x_grad, parameter_grads = _convolve_backward(grad, x, weight, bias, segment_table)
    weight_grad = parameter_grads[:-1].T.to(weight.dtype).contiguous()
    bias_grad = None if bias is None else parameter_grads[-1].to(bias.dtype)
    return x_grad, weight_grad, bias_grad, None


@_convolve.register_fake
def _convolve_fake(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@_convolve_backward.register_fake
def _convolve_backward_fake(
    grad: Tensor, x: Tensor, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    channels, taps = weight.shape
    return x.new_empty(x.shape), x.new_empty(taps + 1, channels, dtype=torch.float32)


_convolve.register_autograd(_backpropagate_conv, setup_context=_save_conv_inputs)


@torch.compiler.disable
def _convolve_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, segment_table: Tensor
) -> Tensor:
    inputs = (x, weight, bias, read_segments(segment_table))
    return checkpoint(
        delta_conv.convolve_torch, *inputs, use_reentrant=False, preserve_rng_state=False
    )


def convolve_prefix_tree(
    x: Tensor, weight: Tensor, bias: Tensor | None, segment_table: Tensor
) -> Tensor:
    """Applies the causal convolution and its SiLU in a training pass. It is differentiable.

    Args:
        x: [tokens, channels], as is the result.
        weight: [channels, taps].
        bias: [channels], contiguous.
        segment_table: The layout's `segments`.
    """
    if not _uses_triton(x):
        return _convolve_torch(x, weight, bias, segment_table)
    return _convolve(x.contiguous(), weight.contiguous(), bias, segment_table)


@torch.library.custom_op("deepspeed_rl::tree_scan", mutates_args=())
def _scan(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
    is_delta: bool,
) -> Tensor:
    segments = read_segments(segment_table)
    return delta_scan.scan_triton(qkv, g, beta, segments, key_heads, key_dim, is_delta)


@torch.library.custom_op("deepspeed_rl::tree_scan_backward", mutates_args=())
def _scan_backward(
    grad: Tensor,
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
    is_delta: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    segments = read_segments(segment_table)
    return delta_scan.scan_backward_triton(
        grad.contiguous(), qkv, g, beta, segments, key_heads, key_dim, is_delta
    )


class _ScanContext(AutogradContext, Protocol):
    options: tuple[int, ...]


def _save_scan_inputs(ctx: _ScanContext, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backpropagate_scan(ctx: _ScanContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_scan_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


@_scan.register_fake
def _scan_fake(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
    is_delta: bool,
) -> Tensor:
    return _create_output(qkv, g, key_heads, key_dim)


@_scan_backward.register_fake
def _scan_backward_fake(
    grad: Tensor, qkv: Tensor, g: Tensor, beta: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), g.new_empty(g.shape), beta.new_empty(beta.shape)


_scan.register_autograd(_backpropagate_scan, setup_context=_save_scan_inputs)


@torch.compiler.disable
def _scan_torch(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
    is_delta: bool,
) -> Tensor:
    return scan_torch(qkv, g, beta, read_segments(segment_table), key_heads, key_dim, is_delta)


def choose_scan_dtype(dtype: torch.dtype, is_delta: bool) -> torch.dtype:
    """Mamba-2 does not normalise q and k, so their products and the state could overflow fp16."""
    return torch.float32 if dtype == torch.float16 and not is_delta else dtype


def scan_prefix_tree(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
    is_delta: bool,
) -> Tensor:
    """Runs the recurrence in a training pass, once for a shared prefix. It is differentiable.

    Args:
        qkv: [tokens, channels], with all heads of q, then of k, then of v.
        g: The logarithm of the state's decay, [tokens, heads].
        beta: The strength of the update, [tokens, heads].
        segment_table: The layout's `segments`.
        key_heads: The number of heads of q, and of k.
        key_dim: The size of those heads.
        is_delta: True for the gated delta rule, and False for Mamba-2's recurrence.

    Returns:
        The outputs, [tokens, heads, value_dim], in the dtype that `choose_scan_dtype` gives.
    """
    scan = _scan if _uses_triton(qkv) else _scan_torch
    qkv = qkv.to(choose_scan_dtype(qkv.dtype, is_delta))
    inputs = (qkv.contiguous(), g.contiguous(), beta.contiguous())
    return scan(*inputs, segment_table, key_heads, key_dim, is_delta)


class _ConvStateIndices(NamedTuple):
    state_slots: Tensor
    last_tokens: Tensor  # [segments * history]
    # The inputs to store, among those tokens followed by the inputs that were stored. A segment
    # that is shorter than the history keeps some of the latter.
    kept_inputs: Tensor


@functools.lru_cache(CACHED_PASSES)
def _upload_conv_state_indices(
    segments: Segments, history_length: int, device: torch.device
) -> _ConvStateIndices:
    tokens = segments.offsets[-1]
    history = find_history(segments, history_length, is_prefill=True)
    last_inputs = history[1:, np.array(segments.offsets[1:]) - 1].T.ravel()
    count = len(last_inputs)
    kept_inputs = np.where(last_inputs < tokens, np.arange(count), count + last_inputs - tokens)
    return _ConvStateIndices(
        state_slots=upload(segments.sources, device),
        last_tokens=upload(np.minimum(last_inputs, tokens - 1), device),
        kept_inputs=upload(kept_inputs, device),
    )


@torch.library.custom_op(
    "deepspeed_rl::gated_delta_prefill", mutates_args=("conv_states", "states")
)
def mix_prefill(
    qkv: Tensor,
    conv_weight: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
    conv_states: Tensor,
    states: Tensor,
) -> Tensor:
    """Runs the convolution and the gated delta rule from each segment's states, and updates those.

    `conv_states` is [slots, taps - 1, channels], and `states` is [slots, heads, key_dim, value_dim]
    in fp32. No two segments may have the same slot.
    """
    segments = read_segments(segment_table)
    qkv, conv_weight, g, beta = (x.contiguous() for x in (qkv, conv_weight, g, beta))
    indices = _upload_conv_state_indices(segments, conv_states.shape[1], qkv.device)
    stored = conv_states.index_select(0, indices.state_slots)
    stored_rows = stored.flatten(0, 1)
    last_inputs = torch.cat((qkv.index_select(0, indices.last_tokens), stored_rows))
    kept_inputs = last_inputs.index_select(0, indices.kept_inputs)
    conv_states.index_copy_(0, indices.state_slots, kept_inputs.view_as(stored).to(stored.dtype))

    uses_triton = _uses_triton(qkv)
    convolve = delta_conv.convolve_triton if uses_triton else delta_conv.convolve_torch
    scan = delta_scan.scan_triton if uses_triton else scan_torch
    convolved = convolve(qkv, conv_weight, None, segments, stored_rows)
    return scan(convolved, g, beta, segments, key_heads, key_dim, is_delta=True, states=states)


@mix_prefill.register_fake
def _mix_prefill_fake(
    qkv: Tensor,
    conv_weight: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
    *_: Tensor,
) -> Tensor:
    return _create_output(qkv, g, key_heads, key_dim)
