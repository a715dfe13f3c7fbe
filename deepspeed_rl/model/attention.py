"""Our attention function, registered with transformers: packed for prefill and training, paged for decode."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from ..kernels.decode_attention import decode_attention
from ..kernels.packed_attention import packed_attention
from ..kernels.prefill_attention import prefill_attention
from .layouts import Decode, Segments

PACKED = "deepspeed_rl"


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    *, token_layout: Segments | Decode, scaling: float | None = None, sliding_window: int | None = None,
    softcap: float | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """transformers hands over [1, heads, tokens, D], and the forward's extra keyword arguments."""
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    value_dim = v.shape[2]
    if value_dim < k.shape[2]:  # latent attention; the kernels know one head size
        v = F.pad(v, (0, k.shape[2] - value_dim))
    options = q.shape[2] ** -0.5 if scaling is None else scaling, sliding_window or 0, softcap or 0.0
    if isinstance(token_layout, Decode):
        slots, starts, positions, shared, families = token_layout
        out = decode_attention(q, k, v, module.kv_cache, slots, starts, positions, *options, shared, families)
    else:
        visible, query_offsets, key_offsets, longest, store = token_layout
        if store is None:
            # Unlike k[visible], index_select has a deterministic backward on a CPU.
            k, v = k.index_select(0, visible), v.index_select(0, visible)
            out = packed_attention(q, k, v, query_offsets, key_offsets, longest, *options)
        else:
            cache = module.kv_cache
            out = prefill_attention(q, k, v, cache, store, visible, query_offsets, key_offsets, longest, *options)
    return out[None, :, :, :value_dim].contiguous(), None


def stock_attention(model: PreTrainedModel) -> str:
    """The fastest of transformers' own implementations that is right for this model. SDPA ignores a soft cap."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not capped else "eager"


AttentionInterface.register(PACKED, attention)
