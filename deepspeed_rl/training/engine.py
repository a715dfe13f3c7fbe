"""Hands the policy to DeepSpeed."""

import copy
import ctypes
import platform
from typing import Any

import deepspeed
from torch import nn

from ..model.forward import compile_layers
from ..model.policy import Policy

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def keep_freed_memory() -> None:
    """For a CPU. glibc returns each large tensor to the system, and faulting it in again slows every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def build_engine(policy: Policy, config: dict[str, Any], compiled: bool) -> Any:
    # The update sets the accumulation boundary itself, so the batch keys are placeholders.
    config = copy.deepcopy(config) | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    layers = compile_layers(policy.model) if compiled and policy.is_packed else []
    if layers and config["zero_optimization"].get("stage") == 3:
        # ZeRO-3's hooks and its own F.linear would break the compiled graphs. Only for compiled layers, though:
        # without them, the plain F.linear keeps every gathered matrix alive until the backward pass.
        config["zero_optimization"]["memory_efficient_linear"] = False
        for layer in layers:
            deepspeed.utils.set_z3_leaf_module(layer, True)
    for module in policy.modules():
        # Ranks route to different experts, and under ZeRO-3 they must all gather the same parameters.
        if isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict):
            deepspeed.utils.set_z3_leaf_module(module, True)
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    engine, *_ = deepspeed.initialize(model=policy, model_parameters=trainable, config=config)
    return engine
