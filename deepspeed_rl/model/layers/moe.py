"""Runs a mixture of experts as grouped matmuls over tokens that are sorted by expert.

No shape depends on the routing, so the layer can be compiled and captured in a CUDA graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_rl.compat.peft import has_swapped_features
from deepspeed_rl.compat.transformers import (
    apply_expert_gate,
    apply_post_expert_norm,
    has_silu_gate,
)
from deepspeed_rl.kernels.expert_sort import sort_choices
from deepspeed_rl.kernels.experts import expert_product
from deepspeed_rl.kernels.gather import gather_rows, permute_rows
from deepspeed_rl.model.forward_context import (
    LAYER_STATE_ATTRIBUTE,
    LayerState,
    PatchedModule,
    replace_forward,
    set_layer_state,
)
from deepspeed_rl.model.structure import (
    ParameterAdapter,
    unwrap_experts,
)

_SHARD_ATTRIBUTE = "expert_shard"


class ExpertShard(NamedTuple):
    """Says which experts a tensor-parallel rank holds. Each rank has an equal, contiguous range."""

    tp_rank: int
    all_reduce: Callable[[Tensor], Tensor]


@dataclass(eq=False)
class ExpertsState(LayerState):
    """The state of a module of fused experts."""

    shard: ExpertShard | None = None
    can_fuse_gate: bool = False  # True if the first product's kernel has the model's activation.
    is_recording: bool = False
    routed_experts: Tensor | None = None  # [tokens, top_k] of the latest pass, if it is recording


def set_expert_shard(module: nn.Module, shard: ExpertShard) -> None:
    """Marks a module that holds only some experts. Unlike layer state, replicas inherit this."""
    setattr(module, _SHARD_ATTRIBUTE, shard)


def patch_experts(module: nn.Module) -> None:
    _, experts = unwrap_experts(module)
    # A gated kernel reads a weight's rows out of order, which is slow if it is stored transposed.
    is_plain = experts.has_gate and not experts.has_bias and not experts.is_transposed
    can_fuse_gate = is_plain and has_silu_gate(experts)
    set_layer_state(module, ExpertsState(getattr(module, _SHARD_ATTRIBUTE, None), can_fuse_gate))
    replace_forward(module, _forward_experts)


def record_routed_experts(module: nn.Module) -> ExpertsState:
    """Makes patched experts keep each pass's routing, in the state that this returns."""
    state: ExpertsState = getattr(module, LAYER_STATE_ATTRIBUTE)
    state.is_recording = True
    return state


def _forward_experts(
    module: PatchedModule[ExpertsState],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Maps [tokens, hidden_size] to the same shape. The other inputs are [tokens, top_k]."""
    state = module.layer_state
    adapters, experts = unwrap_experts(module)
    num_local_experts = experts.down_proj.shape[0]
    shard = state.shard
    first_expert = 0 if shard is None else shard.tp_rank * num_local_experts
    local_experts = slice(first_expert, first_expert + num_local_experts)
    # The other ranks' experts sort last, and their rows are never computed.
    chosen, rows, order, offsets = sort_choices(top_k_index, first_expert, num_local_experts)
    if state.is_recording:
        state.routed_experts = chosen

    def list_row_experts() -> Tensor:
        indices = chosen.flatten().index_select(0, order) - first_expert
        return indices.clamp(0, num_local_experts - 1)

    def list_factors(name: str) -> list[tuple[Tensor, Tensor, float]]:
        return [
            factors
            for adapter in adapters
            if adapter.parameter_name == name
            for factors in _list_lora_factors(adapter, experts.is_transposed)
        ]

    def project(name: str, x: Tensor, *token_indices: Tensor) -> Tensor:
        weight = getattr(experts, name)
        if experts.is_transposed:
            weight = weight.mT
        y = expert_product(x, weight, offsets, *token_indices)
        for down, up, scale in list_factors(name):
            low_rank = expert_product(x, down[local_experts], offsets, *token_indices)
            y = y + expert_product(low_rank, up[local_experts], offsets) * scale
        if experts.has_bias:
            y = y + gather_rows(getattr(experts, f"{name}_bias"), list_row_experts())
        return y

    if state.can_fuse_gate and not torch.is_grad_enabled() and not list_factors("gate_up_proj"):
        x = expert_product(hidden_states, experts.gate_up_proj, offsets, order, rows, is_gated=True)
    elif experts.has_gate:
        x = apply_expert_gate(experts, project("gate_up_proj", hidden_states, order, rows))
    else:
        x = experts.act_fn(project("up_proj", hidden_states, order, rows))
    x = project("down_proj", x)
    if getattr(experts, "has_post_expert_norm", False):
        x = apply_post_expert_norm(experts, x, list_row_experts())

    x = permute_rows(x, rows.flatten(), order).view(*rows.shape, -1)
    x = x * top_k_weights[..., None]
    if shard is None:
        return x.sum(1).to(hidden_states.dtype)
    x = torch.where(rows[..., None] < offsets[-1], x, 0)
    return shard.all_reduce(x.sum(1).to(hidden_states.dtype))


def _list_active_adapters(adapter: ParameterAdapter) -> list[str]:
    if adapter.disable_adapters or adapter.merged:
        return []
    return [name for name in adapter.active_adapters if name in adapter.lora_A]


def _list_lora_factors(
    adapter: ParameterAdapter, is_transposed: bool
) -> list[tuple[Tensor, Tensor, float]]:
    """Returns each active LoRA as [experts, rank, inputs], [experts, outputs, rank] and a scale.

    peft's own forward would instead add the product of the two to the weights of all experts.
    """
    factors = []
    for name in _list_active_adapters(adapter):
        a = adapter.lora_A[name].weight.unflatten(0, (adapter.num_experts, -1))
        b = adapter.lora_B[name].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)
        a_reads_inputs = has_swapped_features(adapter) != is_transposed
        if a_reads_inputs:
            factors.append((a, b, adapter.scaling[name]))
        else:
            factors.append((b.mT, a.mT, adapter.scaling[name]))
    return factors


def patch_matrix_adapter(module: nn.Module) -> None:
    """Replaces the forward of peft's wrapper around one bare matrix, such as a router's.

    peft's own forward gives the wrapped module a new class at every call, so it never compiles.
    """
    replace_forward(module, _forward_matrix_adapter)


def _forward_matrix_adapter(adapter: ParameterAdapter, *args: Any, **kwargs: Any) -> Any:
    weight = adapter.get_param()
    for name in _list_active_adapters(adapter):
        weight = weight + adapter.get_delta_weight(name)
    replacements = {adapter.parameter_name: weight}
    return torch.func.functional_call(adapter.base_layer, replacements, args, kwargs)
