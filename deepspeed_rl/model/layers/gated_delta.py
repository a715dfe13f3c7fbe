"""A fast path for Gated DeltaNet mixers, as in Qwen3.5.

Unlike the general path in `ssm.py`, it updates states in place, and computes a shared prefix once.
"""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed_rl.kernels.delta_chunks import split_heads
from deepspeed_rl.kernels.delta_conv import convolve_taps
from deepspeed_rl.kernels.delta_mixer import convolve_prefix_tree, mix_prefill, scan_prefix_tree
from deepspeed_rl.kernels.delta_step import delta_step
from deepspeed_rl.kernels.states import store_states
from deepspeed_rl.model.forward_context import ForwardContext, replace_forward, set_layer_state
from deepspeed_rl.model.layers.ssm import MixerState
from deepspeed_rl.model.layouts import DecodeLayout
from deepspeed_rl.model.spec import CONV, RECURRENT, Mixer, StateShapes

_REQUIRED_ATTRIBUTES = (
    "conv1d",
    "A_log",
    "dt_bias",
    "norm",
    "out_proj",
    "head_k_dim",
    "head_v_dim",
    "key_dim",
    "value_dim",
)


class GatedDeltaNet(Protocol):
    """The parts of transformers' Gated DeltaNet modules that this file uses."""

    layer_state: MixerState
    conv1d: nn.Conv1d
    A_log: Tensor
    dt_bias: Tensor
    norm: nn.Module
    out_proj: nn.Module
    head_k_dim: int
    head_v_dim: int
    key_dim: int
    value_dim: int
    # Qwen3.5 has these four input projections.
    in_proj_qkv: nn.Module
    in_proj_z: nn.Module
    in_proj_b: nn.Module
    in_proj_a: nn.Module
    # Qwen3-Next has these two, and a method that separates their outputs.
    in_proj_qkvz: nn.Module
    in_proj_ba: nn.Module
    fix_query_key_value_ordering: Callable[[Tensor, Tensor], tuple[Tensor, ...]]


def find_gated_delta_states(module: nn.Module, states: StateShapes) -> StateShapes | None:
    """Returns the states that this path keeps, or None if the mixer is not a Gated DeltaNet.

    It goes by attribute names alone. `verify_model` checks the results.
    """
    if not (hasattr(module, "in_proj_qkv") or hasattr(module, "in_proj_qkvz")):
        return None
    if not all(hasattr(module, name) for name in _REQUIRED_ATTRIBUTES):
        return None
    if states.keys() != {CONV, RECURRENT}:
        return None
    (channels, kernel_size), conv_dtype = states[CONV]
    recurrent_shape, _ = states[RECURRENT]
    return {
        CONV: ((kernel_size - 1, channels), conv_dtype),
        RECURRENT: (recurrent_shape, torch.float32),
    }


def patch_gated_delta(module: nn.Module, mixer: Mixer, context: ForwardContext) -> None:
    set_layer_state(module, MixerState(context, mixer))
    replace_forward(module, _forward_gated_delta)


def _forward_gated_delta(
    module: GatedDeltaNet, hidden_states: Tensor, *_: object, **__: object
) -> Tensor:
    """Maps [1, tokens, hidden_size] to the same shape."""
    layout = module.layer_state.context.layout
    qkv, output_gate, beta_logits, decay = _project_inputs(module, hidden_states)
    # As in the paper, g is the log of the state's decay, and beta is the strength of the update.
    g = -module.A_log.float().exp() * F.softplus(decay.float() + module.dt_bias)
    beta = beta_logits.sigmoid()
    conv_weight = module.conv1d.weight.squeeze(1)
    inputs = (qkv, conv_weight, g, beta)
    key_shape = (module.key_dim // module.head_k_dim, module.head_k_dim)
    caches = module.layer_state.caches
    if isinstance(layout, DecodeLayout):
        assert layout.state_slots is not None
        out = _decode_step(*inputs, layout.state_slots, *key_shape, caches[CONV], caches[RECURRENT])
    elif layout.slot_mapping is not None:
        out = mix_prefill(*inputs, layout.segments, *key_shape, caches[CONV], caches[RECURRENT])
    else:
        qkv = convolve_prefix_tree(qkv, conv_weight, None, layout.segments)
        out = scan_prefix_tree(qkv, g, beta, layout.segments, *key_shape, is_delta=True)
    out = module.norm(out.flatten(0, 1), output_gate.reshape(-1, module.head_v_dim))
    return module.out_proj(out.view(1, -1, module.value_dim))


def _project_inputs(module: GatedDeltaNet, x: Tensor) -> list[Tensor]:
    """Returns transformers' qkv, z, b and a, without the batch dimension."""
    if hasattr(module, "in_proj_qkv"):
        projections = (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
        return [projection(x).squeeze(0) for projection in projections]
    qkvz = module.in_proj_qkvz(x)
    ba = module.in_proj_ba(x)
    q, k, v, z, b, a = module.fix_query_key_value_ordering(qkvz, ba)
    qkv = torch.cat([part[0].flatten(1) for part in (q, k, v)], 1)
    return [qkv, z[0], b[0], a[0]]


def _decode_step(
    qkv: Tensor,
    conv_weight: Tensor,
    g: Tensor,
    beta: Tensor,
    state_slots: Tensor,
    key_heads: int,
    key_dim: int,
    conv_states: Tensor,
    states: Tensor,
) -> Tensor:
    window = torch.cat((conv_states.index_select(0, state_slots), qkv[:, None]), 1)
    convolved = convolve_taps(window.unbind(1), conv_weight)
    store_states([conv_states], state_slots, [window[:, 1:]])
    q, k, v = split_heads(convolved, g.shape[1], key_heads, key_dim)
    return delta_step(q, k, v, g, beta, states, state_slots)
