"""Patches a replica of a model to run on packed tokens, and gives it caches for decoding.

The user's own model is never changed. The code for experts, recurrent layers and latent attention
is imported only for a model that has them.
"""

from typing import TYPE_CHECKING

from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_rl.model.attention import AttentionState
from deepspeed_rl.model.forward_context import (
    Allocate,
    ForwardContext,
    create_forward_context,
    set_layer_state,
)
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.model.structure import find_fused_experts, find_matrix_adapters

if TYPE_CHECKING:
    from deepspeed_rl.model.layers.mla import LatentAttention


def patch_model(replica: PreTrainedModel, spec: ModelSpec) -> PreTrainedModel:
    """Makes a replica run on packed tokens, in place, and returns it.

    The replica must have been made with `PACKED_ATTENTION`.
    """
    context = create_forward_context(replica)
    replica.base_model.warn_if_padding_and_no_attention_mask = _skip_padding_check
    for name in spec.attention:
        set_layer_state(replica.get_submodule(name), AttentionState(context))
    _patch_mixers(replica, spec, context)
    _patch_experts(replica)
    _patch_routers(replica, spec)
    return replica


def _skip_padding_check(input_ids: Tensor, attention_mask: Tensor | None) -> None:
    """Replaces transformers' check, which syncs with the GPU and so cannot be in a CUDA graph.

    Packed tokens have no padding.
    """


def _patch_mixers(replica: PreTrainedModel, spec: ModelSpec, context: ForwardContext) -> None:
    if not spec.mixers:
        return
    from deepspeed_rl.model.layers.gated_delta import patch_gated_delta
    from deepspeed_rl.model.layers.mamba2 import patch_mamba2
    from deepspeed_rl.model.layers.ssm import patch_mixer

    for name, mixer in spec.mixers.items():
        module = replica.get_submodule(name)
        if mixer.gated_delta_states:
            patch_gated_delta(module, mixer, context)
        elif mixer.is_mamba2:
            patch_mamba2(module, mixer, context)
        else:
            patch_mixer(module, mixer, context)


def _patch_experts(replica: PreTrainedModel) -> None:
    experts = find_fused_experts(replica)
    adapters = find_matrix_adapters(replica)
    if not experts and not adapters:
        return
    from deepspeed_rl.model.layers.moe import patch_experts, patch_matrix_adapter

    for module in experts.values():
        patch_experts(module)
    for module in adapters:
        patch_matrix_adapter(module)


def _patch_routers(replica: PreTrainedModel, spec: ModelSpec) -> None:
    if not spec.routers:
        return
    from deepspeed_rl.model.layers.router_replay import patch_router

    for router in spec.routers.values():
        patch_router(replica.get_submodule(router.name), router)


def attach_caches(
    model: PreTrainedModel, spec: ModelSpec, allocate: Allocate, use_ring_buffers: bool
) -> list["LatentAttention"]:
    """Gives a patched model its KV caches and recurrent states. It can then no longer train.

    Args:
        model: The result of `patch_model`.
        spec: The model's spec.
        allocate: Provides the memory.
        use_ring_buffers: Whether sliding-window layers keep only their window.

    Returns:
        The layers with latent attention. Call their `refresh` whenever the weights have changed.
    """
    latent_layers = []
    windowed = {}
    for name, shape in spec.attention.items():
        module = model.get_submodule(name)
        state: AttentionState = module.layer_state
        if use_ring_buffers and shape.window:
            windowed[name] = shape
        elif shape.kv_source:
            state.kv_cache = model.get_submodule(shape.kv_source).layer_state.kv_cache
        elif shape.latent:
            from deepspeed_rl.model.layers.mla import attach_latent_cache

            state.latent_attention = attach_latent_cache(module, shape, allocate)
            latent_layers.append(state.latent_attention)
        else:
            state.kv_cache = allocate("kv_slot", (shape.kv_heads, 2, shape.head_dim), shape.dtype)

    if windowed:
        from deepspeed_rl.model.layers.sliding_window import create_ring_buffers

        for name, ring_buffer in create_ring_buffers(windowed, allocate).items():
            model.get_submodule(name).layer_state.ring_buffer = ring_buffer

    for name, mixer in spec.mixers.items():
        caches = model.get_submodule(name).layer_state.caches
        for key, (state_shape, dtype) in mixer.cached_states.items():
            caches[key] = allocate("state_slot", state_shape, dtype)
    return latent_layers
