"""Decides whether a model can run packed, by comparing it with its plain forward instead of trusting a list."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from ..errors import InputError, first_line, warn_once
from .attention import PACKED, attention, stock_attention
from .description import AttentionShape, Layer, ModelDescription, describe
from .forward import logits, plain_logits
from .layouts import Ints, Packed, share_prefixes
from .limits import context_length
from .precise import exact_products, relative_error, widen
from .twin import replicate

EXACT, ROUGH = 1e-4, 0.1  # what rounding can explain of the logits, in fp32 and in 16 bits
_PROBE = f"{PACKED}_probe"
_SHORT_WINDOW = 5
_STATE = "some of its layers carry state from token to token outside attention"
_UNHANDLED = {"s_aux": "attention sinks", "position_bias": "a position bias", "alibi": "ALiBi"}


class UnsupportedModel(ValueError):
    """The model cannot run with packed and paged attention; the message says why."""


def _probe(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **kwargs: Any) -> Any:
    """Attention that notes, on the module, its keys' shape and the first thing that it cannot do."""
    if "token_layout" not in kwargs:
        raise UnsupportedModel("its layers do not pass keyword arguments on to attention")
    obstacles = [f"its attention uses {what}" for name, what in _UNHANDLED.items() if kwargs.get(name) is not None]
    if attention_mask is not None or not getattr(module, "is_causal", True):
        obstacles.insert(0, "its attention has a mask of its own")
    if "probed" in vars(module):
        obstacles.append("it calls one attention module several times")
    vars(module)["probed"] = AttentionShape(k.shape[1], k.shape[3], v.dtype), next(iter(obstacles), None)
    return attention(module, q, k, v, None, **kwargs)


AttentionInterface.register(_PROBE, _probe)


def _with_short_windows(model: PreTrainedModel, implementation: str) -> PreTrainedModel:
    """A real window is longer than the test's input, and would hide a model that applies it only in its mask."""
    replica, context = replicate(model, implementation, Tensor.detach), context_length(model.config)
    for module in replica.modules():
        for owner in module, getattr(module, "config", None):
            for name in "sliding_window", "attention_chunk_size":
                if isinstance(size := getattr(owner, name, None), int) and 0 < size < context:
                    setattr(owner, name, _SHORT_WINDOW)
    return replica


def in_fp32(model: PreTrainedModel, implementation: str) -> PreTrainedModel | None:
    """A replica that computes in fp32. None for a model whose code insists on its own precision."""
    replica = widen(replicate(model, implementation, Tensor.detach))
    try:
        with torch.no_grad():
            if model.dtype.itemsize < 4:
                plain_logits(replica, torch.tensor([[4, 5]], device=model.device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warn_once(
            f"This model cannot run in fp32 ({first_line(error)}). As a fallback it is checked at its own precision, "
            f"where an error of up to {ROUGH:.0%} in the logits passes for rounding."
        )
        return None
    return replica


def tolerance(model: PreTrainedModel) -> float:
    """The relative error in the logits that rounding can explain, under `exact_products`."""
    return EXACT if model.dtype.itemsize >= 4 else ROUGH


def _leaks(output: Tensor, source: Tensor, places: list[Ints]) -> bool:
    """Whether the stranger's tokens reach the others. A gradient is exactly zero or not, however coarse the dtype."""
    own = output.flatten(0, -2)[np.concatenate((places[0], places[2]))]
    (influence,) = torch.autograd.grad(own.mean(), source, retain_graph=True)
    return bool(influence.flatten(0, -2)[places[1]].nan_to_num().any())


def _watch_layers(model: PreTrainedModel, layers: list[Layer], packed: Packed, places: list[Ints]) -> Tensor:
    """Runs the packed forward, fills in `layers`, and returns the logits."""
    probed, embedded, passes = _with_short_windows(model, _PROBE), [], {}

    def track(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if inputs:
            passes[module] = output[0] if isinstance(output, tuple | list) else output, inputs[0]

    probed.get_input_embeddings().register_forward_hook(track)
    modules = [probed.get_submodule(layer.name) for layer in layers]
    for module in modules:
        module.register_forward_hook(note)
    ours = logits(probed, packed)
    found = {name: vars(module)["probed"] for name, module in probed.named_modules() if "probed" in vars(module)}
    has_state = bool(found) and _leaks(ours, embedded[0], places)
    for name, (shape, obstacle) in found.items():
        i = next((i for i, layer in enumerate(layers) if name.startswith(f"{layer.name}.")), -1)
        layers[i].attention[name] = shape
        cached = sum(2 * each.kv_heads * each.head_dim for each in layers[i].attention.values())
        layers[i] = layers[i]._replace(cached=cached, obstacle=layers[i].obstacle or obstacle)
    for i, module in enumerate(modules if has_state else ()):
        if module in passes and _leaks(*passes[module], places):
            layers[i] = layers[i]._replace(obstacle=_STATE)
    if not found:
        raise UnsupportedModel("it does not use transformers' attention interface")
    if obstacle := next((layer.obstacle for layer in layers if layer.obstacle), _STATE if has_state else None):
        raise UnsupportedModel(obstacle)
    return ours


def _compare(model: PreTrainedModel, layers: list[Layer]) -> None:
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise UnsupportedModel("its head is not a plain linear layer")
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        raise UnsupportedModel("it scales queries by their place in the batch")
    # The first and the last share a prefix; the other one lies before them in the pack, and shares nothing.
    first, stranger, last = np.random.default_rng(0).integers(4, min(head.out_features, 1000), (3, 12))
    first[0], stranger[0] = 5, 4
    last[:4] = first[:4]
    packed, places = share_prefixes([first, stranger, last], model.device)
    ours = _watch_layers(model, layers, packed, places)

    ids, order = torch.from_numpy(np.stack((first, stranger, last))).to(model.device), np.concatenate(places)
    with exact_products():
        exact, plain = _with_short_windows(model, PACKED), _with_short_windows(model, "eager")
        errors = []
        if model.dtype.itemsize < 4:  # the kernels of that precision, which rounding hides all but gross errors in
            errors.append((relative_error(ours[order], plain_logits(plain, ids).flatten(0, 1)), ROUGH))
        if in_fp32(model, "eager"):
            expected = plain_logits(widen(plain), ids).flatten(0, 1)
            errors.append((relative_error(logits(widen(exact), packed)[order], expected), EXACT))
    for error, limit in reversed(errors):
        if not error < limit:
            raise UnsupportedModel(f"its packed logits differ from the plain forward's by {error:.2%}")


def check_causal(model: PreTrainedModel) -> None:
    """No fallback helps a model that looks ahead: training would show each token its successors."""
    ids = torch.tensor([[4, 5, 6, 7, 8, 9], [4, 5, 6, 10, 11, 12]], device=model.device)
    with exact_products():
        replica = in_fp32(model, stock_attention(model)) or replicate(model, stock_attention(model))
        one, other = plain_logits(replica, ids)[:, :3]
    if not relative_error(one, other) < tolerance(replica):
        raise InputError(f"This {model.config.model_type} model sees later tokens. Choose a causal language model.")


def examine(model: PreTrainedModel) -> ModelDescription:
    """Its description, with what a packed forward shows. It needs whole weights."""
    description, obstacle = describe(model), None
    try:
        with torch.inference_mode(False), torch.enable_grad():
            _compare(model, description.layers)
    except torch.OutOfMemoryError:
        raise
    except UnsupportedModel as reason:
        obstacle = str(reason)
    except Exception as error:
        obstacle = f"its packed forward fails with {type(error).__name__}: {first_line(error)}"
    return description._replace(overall_obstacle=obstacle)


def remember(replica: PreTrainedModel, description: ModelDescription) -> None:
    """Its twin inherits the description, and is not examined again."""
    vars(replica)["layer_description"] = description


def description_of(model: PreTrainedModel) -> ModelDescription:
    return vars(model).get("layer_description") or examine(model)
