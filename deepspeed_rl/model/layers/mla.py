"""Multi-head latent attention (MLA), which caches latents in place of keys and values.

A decode step never expands the latents. It absorbs the expansion into the queries and the outputs.
"""

from dataclasses import dataclass
from types import MethodType
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed_rl.kernels.latent_attention import latent_attention
from deepspeed_rl.kernels.packed_attention import packed_attention
from deepspeed_rl.kernels.states import store_states
from deepspeed_rl.kernels.varlen_attention import AttentionOptions, VarlenMetadata
from deepspeed_rl.model.forward_context import Allocate
from deepspeed_rl.model.layouts import DecodeLayout, VarlenLayout
from deepspeed_rl.model.spec import AttentionShape


class LatentAttentionModule(Protocol):
    """An attention module of transformers that expands latents to keys and values."""

    def expand_kv(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]: ...


@dataclass(eq=False)
class LatentAttention:
    """The latent cache of one attention module, and the matrices that decoding absorbs."""

    module: LatentAttentionModule
    cache: Tensor  # [slots, latent_size], where the first `rank` elements precede the rotary ones
    key_weight: Tensor  # [heads, head_dim, latent_size]
    value_weight: Tensor  # [heads, rank, value_dim]

    @property
    def rank(self) -> int:
        return self.value_weight.shape[1]

    def refresh(self) -> None:
        """Recomputes the two matrices. Call this after the module's weights have changed."""
        # The expansion is linear, so expanding the identity gives its matrix, adapters included.
        latent_size = self.cache.shape[1]
        identity = torch.eye(latent_size, dtype=self.cache.dtype, device=self.cache.device)
        keys, values = self._expand(identity)
        self.key_weight.copy_(keys.permute(1, 2, 0))
        self.value_weight.copy_(values[: self.rank].transpose(0, 1))

    def attend(
        self, q: Tensor, latents: Tensor, layout: VarlenLayout | DecodeLayout, scale: float
    ) -> Tensor:
        """Caches the new latents, [tokens, latent_size], and returns [tokens, heads, value_dim]."""
        if isinstance(layout, DecodeLayout):
            q = (q.transpose(0, 1) @ self.key_weight).transpose(0, 1)
            out = latent_attention(
                q,
                latents,
                self.cache,
                layout.kv_indices,
                layout.kv_starts,
                layout.positions,
                scale,
                self.rank,
            )
            return (out.transpose(0, 1) @ self.value_weight).transpose(0, 1)

        assert layout.slot_mapping is not None
        store_states([self.cache], layout.slot_mapping, [latents])
        k, v = self._expand(self.cache.index_select(0, layout.kv_indices))
        value_dim = v.shape[2]
        v = F.pad(v, (0, k.shape[2] - value_dim))
        offsets = (layout.query_offsets, layout.key_offsets)
        out = _attend_to_expanded(q, k, v, *offsets, layout.metadata.max_seqlen, scale)
        return out[:, :, :value_dim]

    def _expand(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Returns keys and values, [tokens, heads, dim], from the module's original expansion."""
        latent = latents[None, None, :, : self.rank]
        rotary = latents[None, None, :, self.rank :]
        k, v = type(self.module).expand_kv(self.module, latent, rotary)
        return k[0].transpose(0, 1), v[0].transpose(0, 1)


# PyTorch's attention reads the offsets, which would break a compiled layer's graph outside an op.
@torch.library.custom_op("deepspeed_rl::attend_to_expanded", mutates_args=())
def _attend_to_expanded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_seqlen: int,
    scale: float,
) -> Tensor:
    """Attends to keys and values that have one row for each of a segment's keys, in order."""
    kv_indices = torch.arange(len(k), device=k.device)
    metadata = VarlenMetadata(kv_indices, query_offsets, key_offsets, max_seqlen)
    return packed_attention(q, k, v, None, metadata, AttentionOptions(scale)).contiguous()


@_attend_to_expanded.register_fake
def _attend_to_expanded_fake(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


def attach_latent_cache(
    module: LatentAttentionModule, shape: AttentionShape, allocate: Allocate
) -> LatentAttention:
    """Allocates a module's cache, and makes the module hand its latents to attention unexpanded."""
    assert shape.latent is not None
    rank, latent_size = shape.latent
    module.expand_kv = MethodType(_skip_expansion, module)  # type: ignore[method-assign]
    return LatentAttention(
        module,
        cache=allocate("kv_slot", (latent_size,), shape.dtype),
        key_weight=allocate("once", (shape.kv_heads, shape.head_dim, latent_size), shape.dtype),
        value_weight=allocate("once", (shape.kv_heads, rank, shape.value_dim), shape.dtype),
    )


def _skip_expansion(
    _module: LatentAttentionModule, latent: Tensor, rotary: Tensor
) -> tuple[Tensor, Tensor]:
    """Replaces `expand_kv`, so that attention gets the latents as the keys of a single head."""
    return torch.cat((latent, rotary), -1), latent
