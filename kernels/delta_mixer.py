"""A gated delta layer's convolution and recurrence over packed tokens, for training and prefill.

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


@torch.library.custom_op("deepspeed_rl::gated_delta", mutates_args=())
def _mix(
    qkv: Tensor,
    conv_weight: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the convolution's for the backward pass."""
    segments = read_segments(segment_table)
    convolved = delta_conv.convolve_triton(qkv, conv_weight, segments)
    return delta_scan.scan_triton(convolved, g, beta, segments, key_heads, key_dim), convolved


@torch.library.custom_op("deepspeed_rl::gated_delta_backward", mutates_args=())
def _mix_backward(
    grad: Tensor,
    convolved: Tensor,
    qkv: Tensor,
    conv_weight: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    segments = read_segments(segment_table)
    convolved_grad, g_grad, beta_grad = delta_scan.scan_backward_triton(
        grad.contiguous(), convolved, g, beta, segments, key_heads, key_dim
    )
    qkv_grad, weight_grad = delta_conv.convolve_backward_triton(
        convolved_grad, qkv, conv_weight, segments
    )
    return qkv_grad, weight_grad, g_grad, beta_grad


class _MixContext(AutogradContext, Protocol):
    key_shape: tuple[int, int]

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _save_inputs(ctx: _MixContext, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, key_heads, key_dim = inputs
    _, convolved = output
    ctx.save_for_backward(convolved, *tensors)
    ctx.key_shape = (key_heads, key_dim)
    # Autograd would otherwise fill a gradient of that size with zeros.
    ctx.mark_non_differentiable(convolved)
    ctx.set_materialize_grads(False)


def _backward(ctx: _MixContext, grad: Tensor, _convolved_grad: None) -> tuple[Tensor | None, ...]:
    return *_mix_backward(grad, *ctx.saved_tensors, *ctx.key_shape), None, None, None


@_mix.register_fake
def _mix_fake(
    qkv: Tensor,
    conv_weight: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
) -> tuple[Tensor, Tensor]:
    return _create_output(qkv, g, key_heads, key_dim), qkv.new_empty(qkv.shape)


@_mix_backward.register_fake
def _mix_backward_fake(grad: Tensor, convolved: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:4])


_mix.register_autograd(_backward, setup_context=_save_inputs)


@torch.compiler.disable
def _mix_torch(
    qkv: Tensor,
    conv_weight: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
) -> Tensor:
    segments = read_segments(segment_table)
    convolved = checkpoint(
        delta_conv.convolve_torch,
        qkv,
        conv_weight,
        segments,
        use_reentrant=False,
        preserve_rng_state=False,
    )
    return scan_torch(convolved, g, beta, segments, key_heads, key_dim)


def mix_prefix_tree(
    qkv: Tensor,
    conv_weight: Tensor,
    g: Tensor,
    beta: Tensor,
    segment_table: Tensor,
    key_heads: int,
    key_dim: int,
) -> Tensor:
    """Runs a training pass, in which a shared prefix is computed once. It is differentiable.

    Args:
        qkv: [tokens, channels], with all heads of q, then of k, then of v, not yet convolved.
        conv_weight: [channels, taps].
        g: The logarithm of the state's decay, [tokens, heads].
        beta: The strength of the update, [tokens, heads].
        segment_table: The layout's `segments`.
        key_heads: The number of heads of q, and of k.
        key_dim: The size of those heads.

    Returns:
        The outputs, [tokens, heads, value_dim].
    """
    inputs = (qkv, conv_weight, g, beta)
    if not _uses_triton(qkv):
        return _mix_torch(*inputs, segment_table, key_heads, key_dim)
    out, _convolved = _mix(*[x.contiguous() for x in inputs], segment_table, key_heads, key_dim)
    return out


class _PrefillIndices(NamedTuple):
    state_slots: Tensor
    last_tokens: Tensor  # [segments * history]
    # The inputs to store, among those tokens followed by the inputs that were stored. A segment
    # that is shorter than the history keeps some of the latter.
    kept_inputs: Tensor


@functools.lru_cache(CACHED_PASSES)
def _upload_prefill_indices(
    segments: Segments, history_length: int, device: torch.device
) -> _PrefillIndices:
    tokens = segments.offsets[-1]
    history = find_history(segments, history_length, is_prefill=True)
    last_inputs = history[1:, np.array(segments.offsets[1:]) - 1].T.ravel()
    count = len(last_inputs)
    kept_inputs = np.where(last_inputs < tokens, np.arange(count), count + last_inputs - tokens)
    return _PrefillIndices(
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
    """As `mix_prefix_tree`, but each segment continues the states in its slot, and updates them.

    `conv_states` is [slots, taps - 1, channels], and `states` is [slots, heads, key_dim, value_dim]
    in fp32. No two segments may have the same slot.
    """
    segments = read_segments(segment_table)
    qkv, conv_weight, g, beta = (x.contiguous() for x in (qkv, conv_weight, g, beta))
    indices = _upload_prefill_indices(segments, conv_states.shape[1], qkv.device)
    stored = conv_states.index_select(0, indices.state_slots)
    stored_rows = stored.flatten(0, 1)
    last_inputs = torch.cat((qkv.index_select(0, indices.last_tokens), stored_rows))
    kept_inputs = last_inputs.index_select(0, indices.kept_inputs)
    conv_states.index_copy_(0, indices.state_slots, kept_inputs.view_as(stored).to(stored.dtype))

    uses_triton = _uses_triton(qkv)
    convolve = delta_conv.convolve_triton if uses_triton else delta_conv.convolve_torch
    scan = delta_scan.scan_triton if uses_triton else scan_torch
    convolved = convolve(qkv, conv_weight, segments, stored_rows)
    return scan(convolved, g, beta, segments, key_heads, key_dim, states)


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
