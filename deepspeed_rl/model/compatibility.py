"""Decides whether a model can run packed, by comparing it with its plain forward instead of trusting a list."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from ..errors import InputError, first_line, warn_once
from .attention import PACKED, attention, stock_attention
from .forward import logits, plain_logits
from .layouts import share_prefixes
from .limits import context_length
from .precise import exact_products, relative_error, widen
from .twin import replicate

EXACT, ROUGH = 1e-4, 0.1  # what rounding can explain of the logits, in fp32 and in 16 bits
_PROBE = f"{PACKED}_probe"
_SHORT_WINDOW = 5
_UNHANDLED_ARGUMENTS = {"s_aux": "attention sinks", "position_bias": "a position bias", "alibi": "ALiBi"}


class UnsupportedModel(ValueError):
    """The model cannot run with packed and paged attention; the message says why."""


class AttentionShape(NamedTuple):
    kv_heads: int
    head_dim: int
    dtype: torch.dtype


def _probe(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **kwargs: Any) -> Any:
    if "token_layout" not in kwargs:
        raise UnsupportedModel("its layers do not pass keyword arguments on to attention")
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise UnsupportedModel("its attention has a mask of its own")
    for name, feature in _UNHANDLED_ARGUMENTS.items():
        if kwargs.get(name) is not None:
            raise UnsupportedModel(f"its attention uses {feature}")
    if hasattr(module, "probed_shape"):
        raise UnsupportedModel("it calls one attention module several times")
    vars(module)["probed_shape"] = AttentionShape(k.shape[1], k.shape[3], v.dtype)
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


def _compare(model: PreTrainedModel) -> dict[str, AttentionShape]:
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

    probed, embedded = _with_short_windows(model, _PROBE), []

    def track(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    probed.get_input_embeddings().register_forward_hook(track)
    ours = logits(probed, packed)
    shapes = {name: vars(m)["probed_shape"] for name, m in probed.named_modules() if hasattr(m, "probed_shape")}
    if not shapes:
        raise UnsupportedModel("it does not use transformers' attention interface")
    # A gradient is exactly zero or it is not, however coarse the dtype.
    (influence,) = torch.autograd.grad(ours[places[0]].mean() + ours[places[2]].mean(), embedded[0])
    if influence.flatten(0, -2)[places[1]].nan_to_num().any():
        raise UnsupportedModel("some of its layers carry state from token to token outside attention")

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
    return shapes


def check_causal(model: PreTrainedModel) -> None:
    """No fallback helps a model that looks ahead: training would show each token its successors."""
    ids = torch.tensor([[4, 5, 6, 7, 8, 9], [4, 5, 6, 10, 11, 12]], device=model.device)
    with exact_products():
        replica = in_fp32(model, stock_attention(model)) or replicate(model, stock_attention(model))
        one, other = plain_logits(replica, ids)[:, :3]
    if not relative_error(one, other) < tolerance(replica):
        raise InputError(f"This {model.config.model_type} model sees later tokens. Choose a causal language model.")


def check_packed(model: PreTrainedModel) -> dict[str, AttentionShape]:
    """The shape of each attention module's keys, by module name, or `UnsupportedModel`. Needs whole weights."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return _compare(model)
    except (UnsupportedModel, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedModel(f"its packed forward fails with {type(error).__name__}: {first_line(error)}") from error


def checked_shapes(model: PreTrainedModel) -> dict[str, AttentionShape]:
    """As `check_packed`, unless the model descends from a replica that `remember_shapes` was given."""
    return vars(model).get("attention_shapes") or check_packed(model)


def remember_shapes(replica: PreTrainedModel, shapes: dict[str, AttentionShape] | None) -> None:
    vars(replica)["attention_shapes"] = shapes
