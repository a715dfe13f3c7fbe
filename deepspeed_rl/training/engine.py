"""Hands the policy to DeepSpeed."""

import copy
from typing import Any

import deepspeed

from ..model.forward import compile_layers
from ..model.policy import Policy


def build_engine(policy: Policy, config: dict[str, Any], compiled: bool) -> Any:
    # The update sets the accumulation boundary itself, so the batch keys are placeholders.
    config = copy.deepcopy(config) | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    layers = compile_layers(policy.model) if compiled else []
    if layers and config["zero_optimization"].get("stage") == 3:
        # ZeRO-3's hooks and its own F.linear would break the compiled graphs. Only for compiled layers, though:
        # without them, the plain F.linear keeps every gathered matrix alive until the backward pass.
        config["zero_optimization"]["memory_efficient_linear"] = False
        for layer in layers:
            deepspeed.utils.set_z3_leaf_module(layer, True)
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    engine, *_ = deepspeed.initialize(model=policy, model_parameters=trainable, config=config)
    return engine
