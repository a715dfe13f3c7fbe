"""A fast path for training Mamba-2 mixers, as in Granite 4 and Nemotron-H.

Their recurrence is the gated delta rule without its correction, so they share its kernels, and a
shared prefix is computed once. Prefill and decoding take the general path in `ssm.py`.
"""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed_rl.kernels.delta_mixer import convolve_prefix_tree, scan_prefix_tree
from deepspeed_rl.model.forward_context import ForwardContext, replace_forward, set_layer_state
from deepspeed_rl.model.layers.ssm import MixerState, forward_mixer
from deepspeed_rl.model.layouts import DecodeLayout
from deepspeed_rl.model.spec import CONV, RECURRENT, Mixer, StateShapes


class Mamba2Mixer(Protocol):
    """The parts of transformers' Mamba-2 modules that this file uses."""

    layer_state: MixerState
    in_proj: nn.Module
    conv1d: nn.Conv1d
    A_log: Tensor
    dt_bias: Tensor
    D: Tensor
    norm: nn.Module
    out_proj: nn.Module
    num_heads: int
    head_dim: int
    n_groups: int
    ssm_state_size: int
    time_step_limit: tuple[float, float]

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...


def is_mamba2(module: nn.Module, states: StateShapes) -> bool:
    """Goes by attribute names alone. `verify_model` checks the results."""
    # Falcon-H1 has all the attributes, but it scales its projections by this vector.
    if hasattr(module, "mup_vector") or states.keys() != {CONV, RECURRENT}:
        return False
    names = Mamba2Mixer.__annotations__.keys() - {"layer_state"}
    return all(hasattr(module, name) for name in names)


def patch_mamba2(module: nn.Module, mixer: Mixer, context: ForwardContext) -> None:
    set_layer_state(module, MixerState(context, mixer))
    replace_forward(module, _forward_mamba2)


def _forward_mamba2(module: Mamba2Mixer, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
    """Maps [1, tokens, hidden_size] to the same shape."""
    layout = module.layer_state.context.layout
    if isinstance(layout, DecodeLayout) or layout.slot_mapping is not None:
        return forward_mixer(module, hidden_states)

    value_width = module.num_heads * module.head_dim
    key_width = module.n_groups * module.ssm_state_size

    def reorder(channels: Tensor, dim: int) -> Tensor:
        """Mamba's x, B and C are the kernels' v, k and q."""
        v, k, q = channels.split([value_width, key_width, key_width], dim)
        return torch.cat((q, k, v), dim)

    projected = module.in_proj(hidden_states).squeeze(0)
    widths = [value_width, value_width + 2 * key_width, module.num_heads]
    gate, conv_inputs, time_step = projected.split(widths, 1)
    weight = reorder(module.conv1d.weight.squeeze(1), 0)
    bias = module.conv1d.bias
    if bias is not None:
        bias = reorder(bias, 0)
    qkv = convolve_prefix_tree(reorder(conv_inputs, 1), weight, bias, layout.segments)

    time_step = F.softplus(time_step.float() + module.dt_bias).clamp(*module.time_step_limit)
    g = -module.A_log.float().exp() * time_step
    key_shape = (module.n_groups, module.ssm_state_size)
    out = scan_prefix_tree(qkv, g, time_step, layout.segments, *key_shape, is_delta=False)
    v = qkv[:, 2 * key_width :].unflatten(1, (module.num_heads, module.head_dim))
    out = out.float() + module.D.float()[:, None] * v
    out = module.norm(out.flatten(1)[None], gate[None])
    return module.out_proj(out.to(hidden_states.dtype))
