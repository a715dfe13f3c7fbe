"""`ModelSpec` describes a model layer by layer, for the engine, the packer and the memory plan."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from deepspeed_rl.distributed import zero
from deepspeed_rl.model.structure import (
    count_active_experts,
    find_decoder_layers,
    find_feed_forwards,
    find_fused_experts,
)

if TYPE_CHECKING:
    from deepspeed_rl.model.image_embeddings import VisionSpec

_NOT_VERIFIED = "it has not been compared with its plain forward"

# A recurrent layer's states are keyed by their kind and their index among those of that kind.
StateKey = tuple[str, int]
CONV: StateKey = ("conv", 0)
RECURRENT: StateKey = ("recurrent", 0)
# The shape and dtype of each state, for one sequence.
StateShapes = dict[StateKey, tuple[tuple[int, ...], torch.dtype]]


class AttentionShape(NamedTuple):
    """Describes one attention module."""

    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    window: int = 0  # The sliding window, or 0 for full attention.
    kv_source: str | None = None  # The module whose keys and values it reuses.
    # With multi-head latent attention: the latent's rank, and its size with the rotary part.
    latent: tuple[int, int] | None = None
    value_dim: int = 0
    heads: int = 0  # Query heads.
    softcap: float = 0.0
    has_sinks: bool = False

    @property
    def kv_numel(self) -> int:
        """The elements that it caches for each token."""
        if self.kv_source:
            return 0
        if self.latent:
            return self.latent[1]
        return 2 * self.kv_heads * self.head_dim


class Mixer(NamedTuple):
    """Describes a module that carries state from token to token, such as a Mamba mixer."""

    states: StateShapes  # As transformers' cache holds them.
    cache_argument: str
    # True if it ignores its recurrent state when it is given several tokens, as Mamba 1 does.
    ignores_state_in_prefill: bool = False
    # The states of the gated delta kernels, if it runs on them.
    gated_delta_states: StateShapes | None = None
    # True if it trains on those kernels as a Mamba-2 mixer, but decodes with its own code.
    is_mamba2: bool = False

    @property
    def trains_on_prefix_tree(self) -> bool:
        """False if training runs its own code, which repeats a shared prefix."""
        return self.is_mamba2 or self.gated_delta_states is not None

    @property
    def cached_states(self) -> StateShapes:
        """The states that decoding keeps."""
        return self.gated_delta_states or self.states


class Router(NamedTuple):
    """Describes the router of a mixture of experts."""

    name: str  # The module that calls top-k.
    top_k_call: int  # The index of the call that chooses the experts, among that module's calls.
    top_k: int
    num_experts: int


class LayerSpec(NamedTuple):
    """Describes a decoder layer. Sizes are elements per token, estimated from weight shapes."""

    name: str
    kv_numel: int  # The KV cache. This is exact once the model has been traced.
    activations: int  # What training saves for the backward pass.
    # `trace_model` fills these three. They are keyed by module name, a router by its experts'.
    attention: dict[str, AttentionShape]
    mixers: dict[str, Mixer]
    routers: dict[str, Router]
    unsupported_reason: str | None = None  # Why the layer cannot run on packed tokens.
    untiled_activations: int = 0  # The activations outside its feed-forward modules.


class ModelSpec(NamedTuple):
    """Describes a model. `describe_model` makes one, and `verify_model` completes it."""

    layers: list[LayerSpec]
    hidden_size: int
    vocab_size: int
    num_parameters: int
    num_trainable: int  # The parameters that need a gradient.
    lora_parameters_per_rank: int  # The parameters that LoRA adds for each unit of its rank.
    can_checkpoint: bool
    # Why the model cannot run on packed tokens, if the cause is not in one layer.
    overall_unsupported_reason: str | None = _NOT_VERIFIED
    vision: "VisionSpec | None" = None  # Only a run with images has this.

    @property
    def unsupported_reason(self) -> str | None:
        for layer in self.layers:
            if layer.unsupported_reason:
                return layer.unsupported_reason
        return self.overall_unsupported_reason

    @property
    def can_pack(self) -> bool:
        """True if the model can train on packed tokens."""
        return self.unsupported_reason is None

    @property
    def can_decode(self) -> bool:
        """True if the hybrid engine can run the model. It supports the same layers as packing."""
        return self.unsupported_reason is None

    @property
    def attention(self) -> dict[str, AttentionShape]:
        return {name: shape for layer in self.layers for name, shape in layer.attention.items()}

    @property
    def mixers(self) -> dict[str, Mixer]:
        return {name: mixer for layer in self.layers for name, mixer in layer.mixers.items()}

    @property
    def routers(self) -> dict[str, Router]:
        return {name: router for layer in self.layers for name, router in layer.routers.items()}

    def choose_ring_size(self, max_seqlen: int) -> int:
        """Returns the widest sliding window if ring buffers save memory at this length, else 0."""
        if self.vision and self.vision.is_bidirectional:
            return 0
        widest = max((shape.window for shape in self.attention.values()), default=0)
        if max_seqlen > 2 * widest:
            return widest
        return 0

    def cache_bytes(self, itemsize: int, use_ring_buffers: bool = False) -> tuple[int, int]:
        """Returns the bytes that decoding caches for each token, and for each sequence.

        Args:
            itemsize: The bytes of one element of a key or a value.
            use_ring_buffers: Whether sliding-window layers keep only their window.
        """
        token_bytes = itemsize * sum(layer.kv_numel for layer in self.layers)
        sequence_bytes = 0
        for attention in self.attention.values():
            if use_ring_buffers and attention.window:
                token_bytes -= itemsize * attention.kv_numel
                sequence_bytes += itemsize * attention.kv_numel * attention.window
        for mixer in self.mixers.values():
            for shape, dtype in mixer.cached_states.values():
                sequence_bytes += dtype.itemsize * math.prod(shape)
        return token_bytes, sequence_bytes


def describe_model(model: PreTrainedModel) -> ModelSpec:
    """Describes a model from its modules alone, so it may be on the meta device.

    `trace_model` adds what only a forward pass shows.
    """
    embedding = next(model.get_input_embeddings().parameters())
    hidden_size = zero.get_full_shape(embedding)[-1]
    layers = [
        _describe_layer(name, layer, hidden_size) for name, layer in _find_layers(model).items()
    ]
    head = model.get_output_embeddings()
    linears = [
        module for module in model.modules() if isinstance(module, nn.Linear) and module is not head
    ]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return ModelSpec(
        layers=layers,
        hidden_size=hidden_size,
        vocab_size=model.config.get_text_config().vocab_size,
        num_parameters=_count_elements(model.parameters()),
        num_trainable=_count_elements(trainable),
        lora_parameters_per_rank=_count_lora_weights_per_rank(model, linears),
        can_checkpoint=bool(find_decoder_layers(model)),
    )


def _find_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the members of the largest `ModuleList` by name, or else the model as one layer."""
    decoder_modules = set(model.get_decoder().modules())
    stacks = {
        name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)
    }

    def rank_stack(name: str) -> tuple[bool, int]:
        # A vision tower may be larger than the decoder.
        return stacks[name] in decoder_modules, _count_elements(stacks[name].parameters())

    layers = {}
    if stacks:
        path = max(stacks, key=rank_stack)
        layers = {f"{path}.{index}": layer for index, layer in enumerate(stacks[path])}
    return layers or {"": model}


def _describe_layer(name: str, layer: nn.Module, hidden_size: int) -> LayerSpec:
    return LayerSpec(
        name=name,
        kv_numel=_estimate_kv_numel(layer, hidden_size),
        activations=_estimate_activations(layer, hidden_size),
        attention={},
        mixers={},
        routers={},
        untiled_activations=_estimate_activations(layer, hidden_size, find_feed_forwards(layer)),
    )


def _count_elements(parameters: Iterable[nn.Parameter]) -> int:
    return sum(zero.get_full_shape(parameter).numel() for parameter in parameters)


def _count_lora_weights_per_rank(model: PreTrainedModel, linears: list[nn.Linear]) -> int:
    count = sum(linear.in_features + linear.out_features for linear in linears)
    for experts in find_fused_experts(model).values():
        for shape in _get_matrix_shapes(experts).values():
            if len(shape) == 3:
                num_experts, rows, columns = shape
                count += num_experts * (rows + columns)
    return count


def _get_matrix_shapes(module: nn.Module) -> dict[str, torch.Size]:
    """Returns the shapes of the weights that have two or more dimensions, apart from LoRA's."""
    shapes = {name: zero.get_full_shape(parameter) for name, parameter in module.named_parameters()}
    return {name: shape for name, shape in shapes.items() if len(shape) > 1 and "lora_" not in name}


def _estimate_kv_numel(layer: nn.Module, hidden_size: int) -> int:
    """Estimates from the output projection, which reads all query heads."""
    for module in layer.modules():
        is_attention = hasattr(module, "is_causal") or type(module).__name__.endswith("Attention")
        if not is_attention:
            continue
        shapes = _get_matrix_shapes(module).values()
        output_shapes = [shape for shape in shapes if shape[0] == hidden_size]
        if output_shapes:
            query_numel = output_shapes[-1][1]
            # Each group of query heads shares one key and one value.
            return 2 * query_numel // getattr(module, "num_key_value_groups", 1)
    return 0


def _estimate_activations(
    layer: nn.Module, hidden_size: int, excluded: Iterable[nn.Module] = ()
) -> int:
    """Counts each matmul's input and output, each norm's input, and the widest tensor again."""
    top_k = count_active_experts(layer)
    excluded_parameters = {parameter for module in excluded for parameter in module.parameters()}
    parameters = dict(layer.named_parameters())
    sizes = []
    for name, shape in _get_matrix_shapes(layer).items():
        if parameters[name] in excluded_parameters:
            continue
        copies = top_k if ".experts." in name else 1
        sizes += [copies * size for size in shape[-2:]]
    num_norms = sum(type(child).__name__.endswith("Norm") for child in layer.children())
    norm_inputs = max(1, 2 * num_norms - 3) * hidden_size
    return sum(sizes) + norm_inputs + max(sizes, default=0)
