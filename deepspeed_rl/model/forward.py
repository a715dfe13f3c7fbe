"""Runs a model on packed tokens, and sets up how its layers run: compiled or checkpointed."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from deepspeed_rl.compat.torch import (
    inductor_has_option,
    patch_duck_shapes_off,
    patch_recompile_limit,
)
from deepspeed_rl.errors import InputError
from deepspeed_rl.kernels.logprobs import LogitTransform, compute_head_logits
from deepspeed_rl.model.alignment import wrap_with_alignment
from deepspeed_rl.model.forward_context import get_forward_context
from deepspeed_rl.model.layouts import PackedInputs
from deepspeed_rl.model.structure import find_decoder_layers, find_fused_experts

# This is Dynamo's recompile limit. It counts all variants of a layer's forward together: those of
# each model, for decoding and training, with and without gradients and adapters.
LAYER_VARIANTS = 64


@functools.lru_cache(maxsize=64)
def _get_compiler_patches(
    _thread_id: int, recompile_limit: int
) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Creates the patches once for each thread, because each one leaks a context variable."""
    # With duck shapes, two sizes that happen to be equal at first are compiled as always equal.
    return patch_duck_shapes_off(), patch_recompile_limit(recompile_limit)


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Compiled functions run in this context, so that one graph serves all sizes."""
    no_duck_shapes, recompile_limit = _get_compiler_patches(threading.get_ident(), LAYER_VARIANTS)
    with no_duck_shapes, recompile_limit:
        yield


def compute_hidden_states(model: PreTrainedModel, packed: PackedInputs) -> Tensor:
    """Runs a patched model without its head, and returns [tokens, hidden_size]."""
    get_forward_context(model).layout = packed.layout
    inputs: dict[str, Any]
    with compiler_settings():
        if packed.image_features is None:
            decoder = model.base_model
            inputs = {"input_ids": packed.tokens[None], "position_ids": packed.positions[None]}
        else:
            from deepspeed_rl.model.image_embeddings import build_decoder_inputs

            decoder = model.get_decoder()
            inputs = build_decoder_inputs(model, packed)
        output = decoder(**inputs, use_cache=False, return_dict=True)
    # Some models keep their residual stream in fp32.
    return output.last_hidden_state[0].to(model.dtype)


def get_logit_transform(model: PreTrainedModel) -> LogitTransform:
    """Returns the scale and soft cap that the model's config applies to the head's output.

    `verify_model` catches a model that changes its logits in any other way.
    """
    config = model.config.get_text_config()
    multiplier = getattr(config, "logit_scale", None) or 1
    divisor = getattr(config, "logits_scaling", None) or 1
    softcap = getattr(config, "final_logit_softcapping", None) or 0
    return LogitTransform(multiplier / divisor, float(softcap))


def compute_logits(model: PreTrainedModel, packed: PackedInputs) -> Tensor:
    """Runs a patched model, and returns [tokens, vocab_size]."""
    hidden_states = compute_hidden_states(model, packed)
    head = model.get_output_embeddings()
    return get_logit_transform(model).apply(head(hidden_states))


def compute_plain_logits(model: PreTrainedModel, input_ids: Tensor) -> Tensor:
    """Runs transformers' own forward on [rows, tokens], and returns [rows, tokens, vocab_size]."""
    attention_mask = torch.ones_like(input_ids)
    return model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


class _Fp32Head(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return compute_head_logits(input, self.weight, self.bias, in_fp32=True)


def use_fp32_head(model: PreTrainedModel) -> None:
    """Makes a replica compute its logits in fp32.

    Rounding the logits to 16 bits is the largest source of error in a log-probability.
    """
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        # A patched forward would hide that of the new class.
        vars(head).pop("forward", None)
        head.__class__ = _Fp32Head
    elif not isinstance(head, _Fp32Head):
        raise InputError("fp32_head needs a model whose head is a plain linear layer. Turn it off.")


@functools.cache
def _choose_compiler_options(has_experts: bool) -> dict[str, Any]:
    # These reductions guard on the number of tokens, so a short micro-batch would recompile.
    options = {"triton.mix_order_reduction": False}
    if has_experts:
        # A router's top-k then joins the kernel that computes its scores.
        options["triton.decompose_sort_ops"] = True
    return {name: value for name, value in options.items() if inductor_has_option(name)}


def _compile_module(module: nn.Module) -> None:
    arguments: dict[str, Any] = {}
    if torch.cuda.is_available():
        arguments["options"] = _choose_compiler_options(bool(find_fused_experts(module)))
    compiled = torch.compile(module.forward, dynamic=True, **arguments)
    module.forward = wrap_with_alignment(module, compiled)


def compile_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Compiles the decoder layers, with one graph for all layers and lengths.

    Returns:
        The layers that were compiled.
    """
    layers = [layer for layer in find_decoder_layers(model.get_decoder()) if _can_compile(layer)]
    for layer in layers:
        _compile_module(layer)
    return layers


def compile_norms_and_rotary(model: PreTrainedModel) -> None:
    """Compiles the modules around the decoder layers that would each launch many tiny kernels."""
    for module in model.get_decoder().children():
        if type(module).__name__.endswith(("RMSNorm", "RotaryEmbedding")):
            _compile_module(module)


def _can_compile(layer: nn.Module) -> bool:
    """False if the model's own code loops over the experts, whose shapes depend on the routing."""
    if find_fused_experts(layer):
        return True
    return not any(hasattr(module, "experts") for module in layer.modules())


def run_checkpointed(
    forward: Callable[..., Any], has_dropout: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `forward`, which the backward pass calls again, with the same masks for any dropout."""
    if not has_dropout:
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    def forward_on_device(_tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    # torch keeps the random state only of the devices that a positional argument is on.
    tensor = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    return checkpoint(forward_on_device, tensor, *args, use_reentrant=False, **kwargs)


def checkpoint_layers(model: PreTrainedModel, has_dropout: bool = False) -> list[nn.Module]:
    """Turns on activation checkpointing for each decoder layer, and returns the layers.

    transformers' own switch does nothing in eval mode, which is the mode that we train in.
    """
    layers = find_decoder_layers(model)
    if not layers:
        raise InputError(
            f"transformers marks no layers of {model.config.model_type} "
            "for activation checkpointing."
        )
    for layer in layers:
        layer.forward = functools.partial(run_checkpointed, layer.forward, has_dropout)
    return layers
