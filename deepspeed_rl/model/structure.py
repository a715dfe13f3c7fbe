"""Finds the parts of a transformers model by looking at its modules, without running it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from deepspeed_rl.distributed import zero

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


# These two classes are never instantiated. They declare what we use of other libraries' modules.


class FusedExperts(nn.Module):
    """transformers' experts interface: one module holds all experts' weights in 3D tensors."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    gate_up_proj: Tensor  # Only if it has a gate.
    down_proj: Tensor
    act_fn: Callable[[Tensor], Tensor]


class ParameterAdapter(nn.Module):
    """peft's `ParamWrapper`, which adds LoRA to one bare parameter of the module that it wraps."""

    base_layer: nn.Module
    parameter_name: str
    num_experts: int
    active_adapters: list[str]
    disable_adapters: bool
    merged: bool
    lora_A: Mapping[str, nn.Linear]
    lora_B: Mapping[str, nn.Linear]
    scaling: Mapping[str, float]
    get_param: Callable[[], Tensor]
    get_delta_weight: Callable[[str], Tensor]


def find_decoder_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the layers that transformers marks for activation checkpointing."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def unwrap_experts(module: Any) -> tuple[list[ParameterAdapter], FusedExperts]:
    """Returns peft's wrappers around a module, outermost first, and the module inside them.

    peft wraps a module once for each bare parameter that it adapts.
    """
    adapters = []
    while hasattr(module, "parameter_name"):
        adapters.append(module)
        module = module.base_layer
    return adapters, module


def find_fused_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the `FusedExperts` by name. Of adapted ones, it returns the outermost wrapper."""
    found = {}
    for name, module in model.named_modules():
        if name.endswith(".base_layer"):
            continue
        _, inner = unwrap_experts(module)
        if {"has_gate", "is_transposed"} <= vars(inner).keys():
            found[name] = module
    return found


def list_expert_shapes(model: nn.Module) -> list[tuple[int, int, bool, bool]]:
    """Returns each distinct expert matrix.

    An entry has its out features, its in features, whether it is stored transposed, and whether it
    is an expert's first.
    """
    shapes = []
    for module in find_fused_experts(model).values():
        _, experts = unwrap_experts(module)
        up_name = "gate_up_proj" if experts.has_gate else "up_proj"
        for name in (up_name, "down_proj"):
            _, rows, columns = zero.get_full_shape(getattr(experts, name))
            if experts.is_transposed:
                shapes.append((columns, rows, True, name == up_name))
            else:
                shapes.append((rows, columns, False, name == up_name))
    return list(dict.fromkeys(shapes))


def find_matrix_adapters(model: nn.Module) -> list[nn.Module]:
    """Returns peft's wrappers that each adapt a single bare matrix, such as a router's."""
    found = []
    for module in model.modules():
        if not hasattr(module, "parameter_name"):
            continue
        adapter = cast(ParameterAdapter, module)
        if adapter.num_experts == 1 and not hasattr(adapter.base_layer, "parameter_name"):
            found.append(module)
    return found


def find_feed_forwards(layer: nn.Module) -> list[nn.Module]:
    """Returns a layer's experts and MLPs, which process each token independently."""
    experts = find_fused_experts(layer).values()
    mlps = [module for module in layer.modules() if _is_mlp(module)]
    return [*experts, *mlps]


def _is_mlp(module: nn.Module) -> bool:
    """True if the module takes one tensor, and all its weights are in several linear layers."""
    children = [child for child in module.children() if list(child.parameters())]
    if len(children) < 2 or not all(hasattr(child, "in_features") for child in children):
        return False
    # The two parameters are `self` and the input.
    return len(inspect.signature(type(module).forward).parameters) == 2


def find_cache_argument(module: nn.Module) -> str | None:
    """Returns the name of the argument by which a module takes transformers' cache, if any."""
    parameters = inspect.signature(type(module).forward).parameters
    for name in _CACHE_ARGUMENTS:
        if name in parameters:
            return name
    return None


def count_active_experts(module: nn.Module) -> int:
    """Returns the most experts that a router in `module` gives a token, or 1 if it has none."""
    return max(vars(child).get("top_k") or 1 for child in module.modules())
