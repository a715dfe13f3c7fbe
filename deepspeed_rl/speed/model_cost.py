"""Counts what a token must read and compute in a model. This needs no weights."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from deepspeed_rl.distributed import zero
from deepspeed_rl.memory.shapes import ModelShapes
from deepspeed_rl.model.io.quantization import is_packed_layer
from deepspeed_rl.model.spec import RECURRENT, LayerSpec, ModelSpec
from deepspeed_rl.model.structure import count_active_experts

PACKED_WEIGHT_BYTES = 0.5


class AttentionCost(NamedTuple):
    """The sum of all attention layers that have one window."""

    window: float  # It is infinite for full attention.
    pair_flops: int  # For one query and one key.
    kv_bytes: int  # For one cached token.


class ModelCost(NamedTuple):
    """Sums over all layers. Adapters, embeddings and a vision tower are left out."""

    active_weights: float  # Those of the layers that one token is multiplied with.
    trained_weights: float  # Those among them that get a gradient.
    head_weights: int
    trains_head: bool
    dense_bytes: float  # The weights that every decode step reads, with the head's.
    expert_bytes: float
    chosen_share: float  # The share of the experts that a token reads.
    attention: list[AttentionCost]
    state_numel: int  # One sequence's recurrent states.
    state_bytes: int

    @property
    def token_flops(self) -> float:
        """A token's way through the layers, apart from attention. A state is rewritten and read."""
        return 2 * self.active_weights + 6 * self.state_numel


class _CountedWeight(NamedTuple):
    numel: int
    is_linear: bool
    is_trained: bool
    num_experts: int  # The number of experts that it belongs to or is one of, or 0.


def count_model_cost(
    shapes: ModelShapes, itemsize: int, is_frozen: bool = False, is_quantized: bool = False
) -> ModelCost:
    """Counts a model whose numbers have `itemsize` bytes.

    Args:
        is_frozen: True if the run will train an adapter instead of these weights.
        is_quantized: True if the run will load the linear layers in 4 bits.
    """
    spec = shapes.spec
    active = trained = experts = chosen = expert_bytes = 0.0
    dense_bytes = float(shapes.head_weights * itemsize)
    for layer in spec.layers:
        module = shapes.skeleton.get_submodule(layer.name)
        top_k = _find_top_k(layer, module)
        for weight in _list_weights(module):
            is_packed = is_quantized and weight.is_linear
            size = weight.numel * (PACKED_WEIGHT_BYTES if is_packed else itemsize)
            used = float(weight.numel)
            if weight.num_experts:
                used *= top_k / weight.num_experts
                experts += weight.numel
                chosen += used
                expert_bytes += size
            else:
                dense_bytes += size
            active += used
            if weight.is_trained and not is_frozen:
                trained += used

    states = []
    for mixer in spec.mixers.values():
        states += [state for key, state in mixer.cached_states.items() if key[0] == RECURRENT[0]]
    head = shapes.skeleton.get_output_embeddings()
    trains_head = head is not None and any(weight.is_trained for weight in _list_weights(head))
    return ModelCost(
        active_weights=active,
        trained_weights=trained,
        head_weights=shapes.head_weights,
        trains_head=trains_head and not is_frozen,
        dense_bytes=dense_bytes,
        expert_bytes=expert_bytes,
        chosen_share=chosen / experts if experts else 0,
        attention=_count_attention(spec, itemsize),
        state_numel=sum(math.prod(shape) for shape, _ in states),
        state_bytes=sum(math.prod(shape) * dtype.itemsize for shape, dtype in states),
    )


def _find_top_k(layer: LayerSpec, module: nn.Module) -> int:
    if layer.routers:
        return max(router.top_k for router in layer.routers.values())
    return count_active_experts(module)


def _list_weights(module: nn.Module, num_experts: int = 0) -> Iterator[_CountedWeight]:
    if isinstance(module, nn.Embedding):
        return
    for name, parameter in module.named_parameters(recurse=False):
        is_linear = isinstance(module, nn.Linear) and name == "weight"
        numel = zero.get_full_shape(parameter).numel()
        if is_linear and is_packed_layer(module):
            numel = module.in_features * module.out_features
        yield _CountedWeight(numel, is_linear, parameter.requires_grad, num_experts)
    for name, child in module.named_children():
        if name == "experts":
            yield from _list_weights(child, _count_experts(child))
        elif not name.startswith("lora_"):
            yield from _list_weights(child, num_experts)


def _count_experts(experts: nn.Module) -> int:
    """Experts are a list of modules, or one module whose weights have a further dimension."""
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return len(experts)
    shapes = map(zero.get_full_shape, experts.parameters())
    return next((shape[0] for shape in shapes if len(shape) == 3), 0)


def _count_attention(spec: ModelSpec, itemsize: int) -> list[AttentionCost]:
    if not spec.attention:
        # A model that could not be traced still has an estimate of its KV cache. Its heads are
        # taken to be as wide together as the model.
        num_layers = sum(layer.kv_numel > 0 for layer in spec.layers)
        flops = 4 * spec.hidden_size * num_layers
        return [AttentionCost(math.inf, flops, spec.cache_bytes(itemsize)[0])]
    pair_flops: Counter[float] = Counter()
    kv_bytes: Counter[float] = Counter()
    for shape in spec.attention.values():
        window = shape.window or math.inf
        pair_flops[window] += 2 * shape.heads * (shape.head_dim + shape.value_dim)
        kv_bytes[window] += shape.kv_numel * itemsize
    return [AttentionCost(window, pair_flops[window], kv_bytes[window]) for window in pair_flops]
