"""A model in two parts, trunk and head, run on packed tokens."""

from types import MethodType

import torch
import torch.fx.experimental._config as shape_config
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..kernels.linear import linear
from ..kernels.logprobs import LogitTransform
from .layouts import Packed


def hidden_states(model: PreTrainedModel, packed: Packed) -> Tensor:
    """[tokens, width]"""
    # With duck shapes, two sizes that happen to be equal at first would be compiled as always equal.
    with shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        out = model.base_model(
            input_ids=packed.tokens[None],
            position_ids=packed.positions[None],
            use_cache=False,
            return_dict=True,
            token_layout=packed.layout,
        )
    return out.last_hidden_state[0]


def logit_transform(model: PreTrainedModel, temperature: float = 1.0) -> LogitTransform:
    """What the model does to the head's output. The start-up comparison catches any other way of doing it."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return LogitTransform(scale, float(getattr(config, "final_logit_softcapping", None) or 0), float(temperature))


def logits(model: PreTrainedModel, packed: Packed) -> Tensor:
    """[tokens, vocabulary]"""
    return logit_transform(model).apply(model.get_output_embeddings()(hidden_states(model, packed)))


def plain_logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """[rows, tokens, vocabulary], from the model's own forward with transformers' own attention."""
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits


def use_decode_products(model: PreTrainedModel) -> None:
    """For a twin on a CPU."""
    for module in model.modules():
        if type(module) is nn.Linear:
            vars(module)["forward"] = MethodType(_linear_forward, module)


def _linear_forward(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def compile_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Compiles once for all layers and lengths, and returns the layers that it compiled.

    Layers with experts are left alone: their shapes depend on the routing.
    """
    dense = [layer for layer in decoder_layers(model) if not any(hasattr(m, "experts") for m in layer.modules())]
    for layer in dense:
        layer.forward = torch.compile(layer.forward, dynamic=True)
    return dense
