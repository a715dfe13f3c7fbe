"""Makes a replica's linear layers and norms use the C++ kernels, where it runs on a CPU."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_rl.kernels import matmul, rms_norm
from deepspeed_rl.kernels.linear import differentiable_linear, linear
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.model.forward_context import replace_forward


def patch_for_decoding(model: PreTrainedModel) -> None:
    """The replica then has no backward pass."""
    for module in model.modules():
        if type(module) is nn.Linear:
            replace_forward(module, _forward_linear)
    _patch_norms(model)


def patch_for_training(model: PreTrainedModel) -> None:
    if active_paths().cpu_linear and matmul.is_blas_slow():
        for module in model.modules():
            if type(module) is nn.Linear:
                replace_forward(module, _forward_differentiable_linear)
    _patch_norms(model)


def _forward_linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


def _forward_differentiable_linear(module: nn.Linear, x: Tensor) -> Tensor:
    return differentiable_linear(x, module.weight, module.bias)


def _patch_norms(model: PreTrainedModel) -> None:
    if not active_paths().cpu_norm:
        return
    for module in model.modules():
        if hasattr(module, "variance_epsilon") and _is_plain_rms_norm(type(module).forward):
            replace_forward(module, _forward_norm)


@functools.cache
def _is_plain_rms_norm(forward: Callable[..., Tensor]) -> bool:
    """Tries a class's forward, because many norms add 1 to the weight, or have a gate or a bias.

    It gets only a weight and an epsilon, so it fails if it depends on anything else.
    """
    if list(inspect.signature(forward).parameters) != ["self", "hidden_states"]:
        return False
    numbers = torch.arange(56, dtype=torch.float32, device="cpu").sin()
    x = numbers[:48].view(1, 2, 3, 8)
    stand_in = SimpleNamespace(weight=numbers[48:], variance_epsilon=0.1)
    try:
        result = forward(stand_in, x.clone())
        return torch.allclose(result, F.rms_norm(x, (8,), stand_in.weight, 0.1), atol=1e-6)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _forward_norm(module: Any, hidden_states: Tensor) -> Tensor:
    # The compiler fuses the model's own code, which in 16 bits also decides what is rounded.
    if torch.compiler.is_compiling() or not rms_norm.uses_native(hidden_states, module.weight):
        return type(module).forward(module, hidden_states)
    return rms_norm.rms_norm(hidden_states, module.weight, module.variance_epsilon)
