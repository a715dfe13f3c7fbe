"""Causal attention over packed sequences in C++, for training and prefill on a CPU."""

from typing import Protocol

import torch
from torch import Tensor

from deepspeed_rl.kernels import native
from deepspeed_rl.kernels.autograd_context import AutogradContext
from deepspeed_rl.kernels.varlen_attention import AttentionOptions, VarlenMetadata


def can_attend(q: Tensor, has_sinks: bool, softcap: float) -> bool:
    return not has_sinks and not softcap and native.can_run_in_fp32(q)


def _list_inputs(
    q: Tensor, k: Tensor, v: Tensor, metadata: VarlenMetadata, options: AttentionOptions
) -> list[native.Argument]:
    """k and v are contiguous, or else they are the two halves of a KV cache."""
    _, kv_heads, head_dim = k.shape
    assert q.dtype == k.dtype == v.dtype and q.shape[2] == head_dim == v.shape[2]
    assert metadata.query_offsets.dtype == metadata.key_offsets.dtype == torch.int32
    return [
        q,
        # The kernel takes the address of the first head, and the distance to the next.
        k[0, 0],
        v[0, 0],
        metadata.kv_indices.long(),
        metadata.query_offsets,
        metadata.key_offsets,
        len(metadata.query_offsets) - 1,
        kv_heads,
        q.shape[1] // kv_heads,
        head_dim,
        head_dim if k.is_contiguous() else 2 * head_dim,
        options.window,
        float(options.scale),
    ]


def forward_native(
    q: Tensor, k: Tensor, v: Tensor, metadata: VarlenMetadata, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp of the scores as [tokens, heads]."""
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:2])
    inputs = _list_inputs(q.contiguous(), k, v, metadata, options)
    native.call("varlen_attention", q.dtype, *inputs, out, lse)
    return out, lse


class _NativeAttentionContext(AutogradContext, Protocol):
    segments: VarlenMetadata
    options: AttentionOptions


class _NativeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _NativeAttentionContext,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        metadata: VarlenMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        out, lse = forward_native(q, k, v, metadata, options)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments = metadata
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: _NativeAttentionContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        metadata = ctx.segments
        assert metadata.key_ends is not None and metadata.positions is not None
        gradients = [each.new_empty(each.shape) for each in (q, k, v)]
        native.call(
            "varlen_attention_backward",
            q.dtype,
            *_list_inputs(q, k, v, metadata, ctx.options),
            grad.contiguous(),
            out,
            lse,
            metadata.key_ends,
            metadata.positions,
            *gradients,
        )
        return *gradients, None, None


def attend_native(
    q: Tensor, k: Tensor, v: Tensor, metadata: VarlenMetadata, options: AttentionOptions
) -> Tensor:
    """Computes `packed_attention` where `can_attend` holds."""
    return _NativeAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), metadata, options)
