"""Causal attention over packed sequences, for training.

It chooses among FlashAttention, our Triton and C++ kernels, and PyTorch. None of them keeps large
copies of a shared prefix for the backward pass.
"""

from typing import Protocol

import torch
from torch import Tensor

from deepspeed_rl.compat.torch import flash_attention_backward, flash_attention_forward
from deepspeed_rl.kernels import cpu_attention
from deepspeed_rl.kernels.autograd_context import AutogradContext
from deepspeed_rl.kernels.custom_ops import define_op
from deepspeed_rl.kernels.prefix_gradients import sum_copies
from deepspeed_rl.kernels.reference_attention import attend_torch, copies_are_small
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.kernels.tiles import get_card
from deepspeed_rl.kernels.varlen_attention import (
    AttentionOptions,
    VarlenMetadata,
    varlen_backward,
    varlen_forward,
)


def flash_can_run(q: Tensor, has_sinks: bool, softcap: float) -> bool:
    """True if the FlashAttention-2 that is built into torch handles this case."""
    if has_sinks or softcap or not q.is_cuda:
        return False
    head_dim = q.shape[2]
    is_supported = q.element_size() == 2 and head_dim % 8 == 0 and head_dim <= 256
    return is_supported and get_card(q.device).capability >= 80


def _uses_flash(
    q: Tensor, k: Tensor, has_sinks: bool, metadata: VarlenMetadata, options: AttentionOptions
) -> bool:
    """FlashAttention needs each segment's keys to be contiguous, so it gets temporary copies."""
    paths = active_paths()
    if not paths.flash_attention or not flash_can_run(q, has_sinks, options.softcap):
        return False
    return copies_are_small(q, k, metadata) or not paths.varlen_attention


def _flash_arguments(metadata: VarlenMetadata) -> tuple[Tensor, Tensor, int, int, float, bool]:
    dropout = 0.0
    is_causal = True
    return (
        metadata.query_offsets,
        metadata.key_offsets,
        metadata.max_seqlen,
        metadata.max_seqlen,
        dropout,
        is_causal,
    )


def _flash_keywords(options: AttentionOptions) -> dict[str, float]:
    if not options.window:
        return {"scale": options.scale}
    return {"scale": options.scale, "window_size_left": options.window - 1, "window_size_right": 0}


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, metadata: VarlenMetadata, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp of the scores as [heads, tokens]."""
    k = k.index_select(0, metadata.kv_indices)
    v = v.index_select(0, metadata.kv_indices)
    out, lse, *_ = flash_attention_forward(
        q, k, v, *_flash_arguments(metadata), False, **_flash_keywords(options)
    )
    return out, lse


def flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    metadata: VarlenMetadata,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    indices = metadata.kv_indices
    copied_k = k.index_select(0, indices)
    copied_v = v.index_select(0, indices)
    # The operation requires a random state for dropout, which it does not read here.
    dropout_state = (q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64))
    q_grad, k_grad, v_grad = flash_attention_backward(
        grad,
        q,
        copied_k,
        copied_v,
        out,
        lse,
        *_flash_arguments(metadata),
        *dropout_state,
        **_flash_keywords(options),
    )
    return q_grad, *sum_copies(k_grad, v_grad, metadata, k.shape[0])


# The choice between the two kernels depends on the micro-batch. It is made inside a custom op, so
# that torch.compile does not recompile when it changes.
def _choose_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_indices: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_seqlen: int,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    metadata = VarlenMetadata(kv_indices, query_offsets, key_offsets, max_seqlen)
    options = AttentionOptions(scale, window, softcap)
    if _uses_flash(q, k, sinks is not None, metadata, options):
        return flash_forward(q, k, v, metadata, options)
    return varlen_forward(q, k, v, sinks, metadata, options)


def _choose_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    has_sinks: bool,
    kv_indices: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_seqlen: int,
    key_ends: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    metadata = VarlenMetadata(
        kv_indices, query_offsets, key_offsets, max_seqlen, key_ends, positions
    )
    options = AttentionOptions(scale, window, softcap)
    grad = grad.contiguous()
    if _uses_flash(q, k, has_sinks, metadata, options):
        return flash_backward(grad, q, k, v, out, lse, metadata, options)
    return varlen_backward(grad, q, k, v, out, lse, metadata, options)


def _fake_forward(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    return out, lse


def _fake_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


_forward = define_op("packed_attention", _choose_forward, _fake_forward)
_backward = define_op("packed_attention_backward", _choose_backward, _fake_backward)


class _AttentionContext(AutogradContext, Protocol):
    max_seqlen: int
    options: AttentionOptions


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _AttentionContext,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        metadata: VarlenMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        kv_indices, query_offsets, key_offsets, max_seqlen, key_ends, positions = metadata
        out, lse = _forward(
            q, k, v, sinks, kv_indices, query_offsets, key_offsets, max_seqlen, *options
        )
        ctx.save_for_backward(
            q, k, v, sinks, out, lse, kv_indices, query_offsets, key_offsets, key_ends, positions
        )
        ctx.max_seqlen = max_seqlen
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: _AttentionContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Activation checkpointing allows the saved tensors to be read only once.
        q, k, v, sinks, out, lse, *index_tensors = ctx.saved_tensors
        kv_indices, query_offsets, key_offsets, key_ends, positions = index_tensors
        metadata = (kv_indices, query_offsets, key_offsets, ctx.max_seqlen, key_ends, positions)
        gradients = _backward(grad, q, k, v, out, lse, sinks is not None, *metadata, *ctx.options)
        sinks_grad = None
        if sinks is not None:
            delta = (grad.float() * out).sum(2)
            sinks_grad = -((sinks - lse.T).exp() * delta).sum(0).to(sinks.dtype)
        return *gradients, sinks_grad, None, None


def attend_with_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    metadata: VarlenMetadata,
    options: AttentionOptions,
) -> Tensor:
    q = q.contiguous()
    k = k.contiguous()
    v = v.contiguous()
    return _Attention.apply(q, k, v, sinks, metadata, options)


# The compiler can trace neither a call through ctypes nor the loops over segments.
@torch.compiler.disable
def _attend_on_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    metadata: VarlenMetadata,
    options: AttentionOptions,
) -> Tensor:
    has_sinks = sinks is not None
    if active_paths().varlen_attention and cpu_attention.can_attend(q, has_sinks, options.softcap):
        return cpu_attention.attend_native(q, k, v, metadata, options)
    return attend_torch(q, k, v, sinks, metadata, options)


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    metadata: VarlenMetadata,
    options: AttentionOptions,
) -> Tensor:
    """Computes causal attention over packed sequences. It is differentiable.

    Args:
        q: [tokens, heads, head_dim].
        k: [tokens, KV heads, head_dim].
        v: [tokens, KV heads, head_dim].
        sinks: [heads]. A sink is the score of a key that every query sees and that has no value.
        metadata: The rows of k and v that each query attends to.
        options: The scale, the sliding window and the soft cap.

    Returns:
        The attention output, [tokens, heads, head_dim].
    """
    if q.is_cpu:
        return _attend_on_cpu(q, k, v, sinks, metadata, options)
    paths = active_paths()
    if paths.varlen_attention:
        return attend_with_kernels(q, k, v, sinks, metadata, options)
    if paths.flash_attention and flash_can_run(q, sinks is not None, options.softcap):
        return attend_with_kernels(q, k, v, sinks, metadata, options)
    return attend_torch(q, k, v, sinks, metadata, options)
