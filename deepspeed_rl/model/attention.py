"""The attention function that we register with transformers.

It runs varlen attention in training and prefill, and paged attention in decode.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from deepspeed_rl.compat.transformers import supports_sdpa
from deepspeed_rl.kernels.decode_attention import decode_attention
from deepspeed_rl.kernels.packed_attention import packed_attention
from deepspeed_rl.kernels.prefill_attention import prefill_attention
from deepspeed_rl.kernels.varlen_attention import AttentionOptions
from deepspeed_rl.model.forward_context import ForwardContext, LayerState, PatchedModule
from deepspeed_rl.model.layouts import DecodeLayout, VarlenLayout

if TYPE_CHECKING:
    from deepspeed_rl.model.layers.mla import LatentAttention
    from deepspeed_rl.model.layers.sliding_window import RingBuffer

PACKED_ATTENTION = "deepspeed_rl"


@dataclass(eq=False)
class AttentionState(LayerState):
    """The state of an attention module. `attach_caches` gives it one of the three caches."""

    context: ForwardContext
    kv_cache: Tensor | None = None  # [slots, KV heads, 2, head_dim]
    ring_buffer: "RingBuffer | None" = None
    latent_attention: "LatentAttention | None" = None


def compute_attention(
    module: PatchedModule[AttentionState],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface for the layout in the forward context.

    Args:
        query, key, value: [1, heads, tokens, head_dim].
        attention_mask: Unused, because the layout says which keys each token attends to.
        s_aux: [heads], the logits of the attention sinks.

    Returns:
        The output, [1, tokens, heads, value_dim], and None in place of the attention weights.
    """
    state = module.layer_state
    layout = state.context.layout
    # Unlike indexing, `squeeze` has a backward pass that copies nothing.
    q = query.squeeze(0).transpose(0, 1).to(value.dtype)
    k = key.squeeze(0).transpose(0, 1).to(value.dtype)
    v = value.squeeze(0).transpose(0, 1)
    if scaling is None:
        scaling = q.shape[2] ** -0.5
    options = AttentionOptions(scaling, sliding_window or 0, softcap or 0.0)

    if state.latent_attention is not None:
        out = state.latent_attention.attend(q, k[:, 0], layout, scaling)
        return out[None].contiguous(), None

    # The kernels need keys and values of the same size.
    value_dim = v.shape[2]
    if value_dim < k.shape[2]:
        v = F.pad(v, (0, k.shape[2] - value_dim))

    if state.ring_buffer is not None:
        out = state.ring_buffer.attend(q, k, v, s_aux, layout, options)
    elif isinstance(layout, DecodeLayout):
        assert state.kv_cache is not None
        out = decode_attention(
            q,
            k,
            v,
            state.kv_cache,
            layout.kv_indices,
            layout.kv_starts,
            layout.positions,
            *options,
            layout.prefix_lengths,
            layout.prefix_groups,
            s_aux,
        )
    else:
        out = _attend_varlen(q, k, v, s_aux, state.kv_cache, layout, options)
        if layout.image_blocks:
            from deepspeed_rl.model.image_embeddings import attend_bidirectionally

            if state.kv_cache is not None:
                k, v = state.kv_cache.unbind(2)
            out = attend_bidirectionally(
                out, q, k, v, layout.image_blocks, options.scale, options.window
            )
    return out[None, :, :, :value_dim].contiguous(), None


def _attend_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_cache: Tensor | None,
    layout: VarlenLayout,
    options: AttentionOptions,
) -> Tensor:
    """Attends within the pass in training, and through the KV cache in prefill."""
    metadata = layout.metadata
    if layout.slot_mapping is None:
        return packed_attention(q, k, v, sinks, metadata, options)
    assert kv_cache is not None
    return prefill_attention(
        q,
        k,
        v,
        kv_cache,
        layout.slot_mapping,
        sinks,
        metadata.kv_indices,
        metadata.query_offsets,
        metadata.key_offsets,
        metadata.max_seqlen,
        *options,
    )


def choose_stock_attention(model: PreTrainedModel) -> str:
    """Returns the fastest of transformers' own implementations that is correct for the model."""
    # SDPA ignores a soft cap.
    has_softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    if supports_sdpa(model) and not has_softcap:
        return "sdpa"
    return "eager"


AttentionInterface.register(PACKED_ATTENTION, compute_attention)
