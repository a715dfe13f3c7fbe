"""Finds a model's attention modules, mixers and routers by watching one forward pass.

This needs no weights, so the model may be on the meta device.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedModel

from deepspeed_rl.model.attention import PACKED_ATTENTION
from deepspeed_rl.model.forward import compute_hidden_states
from deepspeed_rl.model.inference_model import replicate
from deepspeed_rl.model.layouts import share_prefixes
from deepspeed_rl.model.patching import patch_model
from deepspeed_rl.model.spec import AttentionShape, LayerSpec, Mixer, ModelSpec, Router
from deepspeed_rl.model.structure import find_cache_argument, find_fused_experts

_TRACING_ATTENTION = f"{PACKED_ATTENTION}_probe"
_UNSUPPORTED_OPTIONS = {"position_bias": "a position bias", "alibi": "ALiBi"}


class UnsupportedModel(ValueError):
    """Raised when a model cannot run with packed and paged attention. The message says why."""


@dataclass
class _ModuleCall:
    name: str
    top_k_calls: int = 0


class _TopKCall(NamedTuple):
    router: Router
    indices: Tensor


class _LatentExpansion(NamedTuple):
    keys: Tensor
    values: Tensor
    sizes: tuple[int, int]  # As in `AttentionShape.latent`.


class _Tracer(TorchFunctionMode):
    """Adds hooks to a replica, and records what its modules do, by their names."""

    def __init__(self, replica: PreTrainedModel) -> None:
        super().__init__()
        self.attention: dict[str, AttentionShape] = {}
        self.unsupported_reasons: dict[str, str] = {}
        # This has each module of experts, with None if its routing cannot be replayed.
        self.routers: dict[str, Router | None] = {}
        # This has the input of each module that takes transformers' cache.
        self.cache_user_inputs: dict[str, Tensor] = {}

        self._names = {module: name for name, module in replica.named_modules()}
        self._experts = set(find_fused_experts(replica).values())
        self._keys_and_values: dict[str, tuple[Tensor, Tensor]] = {}
        self._call_stack: list[_ModuleCall] = []
        self._last_top_k: _TopKCall | None = None
        self._last_expansion: _LatentExpansion | None = None
        for module in replica.modules():
            module.register_forward_pre_hook(self._enter_module, with_kwargs=True)
            module.register_forward_hook(self._exit_module)
            if hasattr(module, "expand_kv"):
                module.expand_kv = functools.partial(self._record_expansion, module)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, Tensor.topk) and args:
            call = self._call_stack[-1]
            indices = result[1]
            router = Router(call.name, call.top_k_calls, indices.shape[-1], args[0].shape[-1])
            self._last_top_k = _TopKCall(router, indices.clone())
            call.top_k_calls += 1
        return result

    def _enter_module(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        name = self._names[module]
        inputs = [*args, *kwargs.values()]
        self._call_stack.append(_ModuleCall(name))
        if inputs and isinstance(inputs[0], Tensor) and find_cache_argument(module):
            self.cache_user_inputs[name] = inputs[0]
        if module in self._experts:
            self._record_router(name, routed_experts=inputs[1])

    def _exit_module(self, *_: object) -> None:
        self._call_stack.pop()

    def _record_router(self, experts_name: str, routed_experts: Tensor) -> None:
        """Routing can be replayed if the experts run once, on the result of the latest top-k."""
        top_k = self._last_top_k
        self._last_top_k = None
        is_first_call = experts_name not in self.routers
        self.routers[experts_name] = None
        if top_k is None or not is_first_call or top_k.indices.numel() != routed_experts.numel():
            return
        if top_k.indices.is_meta or top_k.indices.flatten().equal(routed_experts.flatten()):
            self.routers[experts_name] = top_k.router

    def _record_expansion(self, module: Any, *inputs: Any) -> Any:
        """Replaces `expand_kv`, with which latent attention turns latents into keys and values."""
        result = type(module).expand_kv(module, *inputs)
        if len(inputs) == 2 and all(map(_is_single_head, inputs)):
            latent, rotary = inputs
            keys, values = result
            rank = latent.shape[3]
            self._last_expansion = _LatentExpansion(keys, values, (rank, rank + rotary.shape[3]))
        return result

    def record_attention(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        name = self._names[module]
        reason = self._find_unsupported_reason(module, mask, options)
        if reason:
            self.unsupported_reasons[name] = reason

        window = options.get("sliding_window") or 0
        softcap = options.get("softcap") or 0.0
        has_sinks = options.get("s_aux") is not None
        latent = None
        # The kernel for latent attention has none of these options.
        if not (window or softcap or has_sinks):
            latent = self._find_latent_sizes(k, v)
        kv_source = None if latent else self._find_kv_source(k, v, window)
        self._keys_and_values[name] = (k, v)
        self.attention[name] = AttentionShape(
            kv_heads=k.shape[1],
            head_dim=k.shape[3],
            dtype=v.dtype,
            window=window,
            kv_source=kv_source,
            latent=latent,
            value_dim=v.shape[3],
            heads=q.shape[1],
            softcap=softcap,
            has_sinks=has_sinks,
        )

    def _find_unsupported_reason(
        self, module: nn.Module, mask: Tensor | None, options: dict[str, Any]
    ) -> str | None:
        if mask is not None or not getattr(module, "is_causal", True):
            return "its attention has a mask of its own"
        for option, feature in _UNSUPPORTED_OPTIONS.items():
            if options.get(option) is not None:
                return f"its attention uses {feature}"
        if self._names[module] in self.attention:
            return "it calls one attention module several times"
        return None

    def _find_latent_sizes(self, k: Tensor, v: Tensor) -> tuple[int, int] | None:
        expansion = self._last_expansion
        if expansion is not None and k is expansion.keys and v is expansion.values:
            return expansion.sizes
        return None

    def _find_kv_source(self, k: Tensor, v: Tensor, window: int) -> str | None:
        """Returns the first module that had the same keys, values and window."""
        for name, (keys, values) in self._keys_and_values.items():
            if k is keys and v is values and self.attention[name].window == window:
                return name
        return None


def _is_single_head(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 4 and value.shape[1] == 1


_active_tracer: ContextVar[_Tracer] = ContextVar("active_tracer")


def _trace_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface. It records the call, and returns zeros."""
    _active_tracer.get().record_attention(module, q, k, v, attention_mask, options)
    return v.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None


AttentionInterface.register(_TRACING_ATTENTION, _trace_attention)


@torch.no_grad()
def trace_model(model: PreTrainedModel, spec: ModelSpec) -> ModelSpec:
    """Returns the spec from `describe_model` with each layer's attention, mixers and routers.

    Any exception from the model's own code is passed on.
    """
    replica = patch_model(replicate(model, _TRACING_ATTENTION, Tensor.detach), spec)
    packed, _ = share_prefixes([np.arange(4, 11)], model.device)
    tracer = _Tracer(replica)
    token = _active_tracer.set(tracer)
    try:
        with tracer:
            compute_hidden_states(replica, packed)
    finally:
        _active_tracer.reset(token)

    layers = [layer._replace(attention={}, mixers={}, routers={}) for layer in spec.layers]
    for name, shape in tracer.attention.items():
        layers[_find_layer_index(layers, name)].attention[name] = shape
    # In reverse order, each layer ends up with its first reason.
    for name, reason in reversed(tracer.unsupported_reasons.items()):
        index = _find_layer_index(layers, name)
        layers[index] = layers[index]._replace(unsupported_reason=reason)
    mixers = _find_mixers(replica, tracer)
    for name, mixer in mixers.items():
        layers[_find_layer_index(layers, name)].mixers[name] = mixer
    for name, router in _find_replayable_routers(tracer).items():
        layers[_find_layer_index(layers, name)].routers[name] = router

    if tracer.attention or mixers:
        for index, layer in enumerate(layers):
            kv_numel = sum(shape.kv_numel for shape in layer.attention.values())
            layers[index] = layer._replace(kv_numel=kv_numel)
    return spec._replace(layers=layers)


def _find_layer_index(layers: list[LayerSpec], module_name: str) -> int:
    """Returns the layer that contains a module. One outside all layers counts with the last."""
    for index, layer in enumerate(layers):
        if f"{module_name}.".startswith(f"{layer.name}."):
            return index
    return -1


def _find_mixers(replica: PreTrainedModel, tracer: _Tracer) -> dict[str, Mixer]:
    """Tries the innermost modules that take transformers' cache and are not attention."""
    ancestors = set()
    for name in [*tracer.cache_user_inputs, *tracer.attention]:
        while "." in name:
            name = name.rpartition(".")[0]
            ancestors.add(name)

    mixers = {}
    for name, hidden_states in tracer.cache_user_inputs.items():
        if name in ancestors or name in tracer.attention:
            continue
        from deepspeed_rl.model.layers.gated_delta import find_gated_delta_states
        from deepspeed_rl.model.layers.mamba2 import is_mamba2
        from deepspeed_rl.model.layers.ssm import describe_mixer

        module = replica.get_submodule(name)
        mixer = describe_mixer(module, hidden_states)
        if mixer:
            mixers[name] = mixer._replace(
                gated_delta_states=find_gated_delta_states(module, mixer.states),
                is_mamba2=is_mamba2(module, mixer.states),
            )
    return mixers


def _find_replayable_routers(tracer: _Tracer) -> dict[str, Router]:
    """Returns all routers if each module of experts has its own, and otherwise none."""
    routers = {name: router for name, router in tracer.routers.items() if router}
    router_names = {router.name for router in routers.values()}
    if len(router_names) == len(tracer.routers):
        return routers
    return {}
