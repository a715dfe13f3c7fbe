"""A model, layer by layer. The engine, the packer and the memory plan all read this."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from . import zero
from .forward import decoder_layers

UNEXAMINED = "it has not been compared with its plain forward"


class AttentionShape(NamedTuple):
    kv_heads: int
    head_dim: int
    dtype: torch.dtype


class Layer(NamedTuple):
    """Sizes are counts of numbers for each token, estimated from its weights' shapes."""

    name: str
    cached: int  # keys and values, while decoding; exact once the model has been examined
    activations: int  # what training keeps for the backward pass
    attention: dict[str, AttentionShape]  # by module, once the model has been examined
    obstacle: str | None = None  # what it does that our attention cannot


class ModelDescription(NamedTuple):
    layers: list[Layer]
    width: int
    vocabulary: int
    weights: int
    trained: int  # weights that need a gradient
    adapter: int  # weights that LoRA adds for each unit of its rank
    can_checkpoint: bool
    overall_obstacle: str | None = UNEXAMINED  # one that lies in no layer

    @property
    def obstacle(self) -> str | None:
        return next((layer.obstacle for layer in self.layers if layer.obstacle), self.overall_obstacle)

    @property
    def can_pack(self) -> bool:
        return self.obstacle is None

    @property
    def can_decode(self) -> bool:
        """On the hybrid engine. Its attention handles the same layers as the packer's."""
        return self.obstacle is None


def describe(model: PreTrainedModel) -> ModelDescription:
    """From its modules alone, so it may be on the meta device. `compatibility.examine` adds what takes a forward."""
    head, width = model.get_output_embeddings(), zero.shape(next(model.get_input_embeddings().parameters()))[-1]
    stacks = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    decoder = set(model.get_decoder().modules())  # not a vision tower
    path, stack = max(stacks, key=lambda each: (each[1] in decoder, _count(each[1].parameters())), default=("", ()))
    linears = [module for module in model.modules() if isinstance(module, nn.Linear) and module is not head]
    modules = {f"{path}.{i}": layer for i, layer in enumerate(stack)} or {"": model}
    layers = [Layer(name, _cached(each, width), _activations(each, width), {}) for name, each in modules.items()]
    vocabulary, weights = model.config.get_text_config().vocab_size, _count(model.parameters())
    trained = _count(parameter for parameter in model.parameters() if parameter.requires_grad)
    adapter = sum(linear.in_features + linear.out_features for linear in linears)
    return ModelDescription(layers, width, vocabulary, weights, trained, adapter, bool(decoder_layers(model)))


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(zero.shape(parameter).numel() for parameter in parameters)


def _matrices(module: nn.Module) -> dict[str, torch.Size]:
    shapes = {name: zero.shape(parameter) for name, parameter in module.named_parameters()}
    return {name: shape for name, shape in shapes.items() if len(shape) > 1 and "lora_" not in name}


def _cached(layer: nn.Module, width: int) -> int:
    """Attention's last matrix reads all its heads, of which each group shares one key and one value."""
    for module in layer.modules():
        outputs = [shape for shape in _matrices(module).values() if shape[0] == width]
        if outputs and (hasattr(module, "is_causal") or type(module).__name__.endswith("Attention")):
            return 2 * outputs[-1][1] // getattr(module, "num_key_value_groups", 1)
    return 0


def _activations(layer: nn.Module, width: int) -> int:
    """Each product's input and output, a residual, and the widest of them once more."""
    top_k = max(vars(module).get("top_k") or 1 for module in layer.modules())  # a router's
    matrices = _matrices(layer).items()
    sides = [side * top_k if ".experts." in name else side for name, shape in matrices for side in shape[-2:]]
    return sum(sides) + width + max(sides, default=0)
