"""Prepares a module's layers for training, and wraps it in a DeepSpeed engine."""

import copy
import functools
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.runtime import lr_schedules
from torch import Tensor, nn

from deepspeed_rl.config.deepspeed_part import MONITOR_BLOCKS
from deepspeed_rl.config.optimizer import ADAFACTOR, find_scheduler_class, offloads
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.zero import shard_module
from deepspeed_rl.model.alignment import has_odd_size, put_odd_sizes_last
from deepspeed_rl.model.forward import checkpoint_layers, compile_layers
from deepspeed_rl.model.io.tower import find_tower_modules
from deepspeed_rl.model.policy import ActionModel
from deepspeed_rl.model.structure import find_decoder_layers
from deepspeed_rl.trainer.learner import ModelEngine

if TYPE_CHECKING:
    from deepspeed_rl.model.layers.activation_offload import ActivationOffload


def build_engine(
    module: ActionModel,
    config: dict[str, Any],
    compiled: bool,
    checkpointed: bool = False,
    activation_offload: "ActivationOffload | None" = None,
    aligned: bool = True,
    undecayed: Collection[str] = (),
    has_dropout: bool = False,
) -> ModelEngine:
    """Returns DeepSpeed's engine around the module. All ranks call it.

    A module with nothing to train is returned as it is, unless ZeRO-3 must shard it.

    Args:
        module: The policy, the critic, or a frozen model.
        config: A resolved DeepSpeed config, which is not changed.
        compiled: If True, the decoder layers are compiled.
        checkpointed: If True, the decoder layers use activation checkpointing.
        activation_offload: Says when a long sequence's activations go to the host's memory.
        aligned: If True, parameters of odd sizes are laid out so that they shift no others. A
            checkpoint fits only the layout that it was saved with.
        undecayed: The names of the parameters that get a group without weight decay.
        has_dropout: If True, a layer that is computed again draws the same random numbers.
    """
    config = copy.deepcopy(config)
    # `Learner` sets the accumulation boundary itself, so these two are placeholders.
    config["train_micro_batch_size_per_gpu"] = 1
    config["gradient_accumulation_steps"] = 1
    # The run's reporter writes to the monitors, so the engine must not.
    for key in MONITOR_BLOCKS:
        config.pop(key, None)
    if not config.get("steps_per_print"):
        # Nothing would print this timer, which waits for the device before every forward pass.
        config.setdefault("timers", {"throughput": {"enabled": False}})
    zero_config = config["zero_optimization"]
    is_zero3 = zero_config.get("stage") == 3

    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if aligned and any(has_odd_size(parameter) for parameter in trainable):
        trainable = put_odd_sizes_last(trainable)
        # Only the optimizer of ZeRO-1 and ZeRO-2 can also pad them.
        zero_config.setdefault("parameter_alignment", True)

    # ZeRO-3 gathers and releases all parameters of a *leaf* module at once.
    leaves: list[nn.Module] = []
    if compiled and module.spec.can_pack:
        leaves += compile_layers(module.model)
    if leaves and is_zero3:
        # ZeRO-3's hooks and its own F.linear would break the compiled graphs. Without compilation
        # they stay, since the plain F.linear keeps each gathered matrix until the backward pass.
        zero_config["memory_efficient_linear"] = False
    if checkpointed and trainable:
        # As a leaf, a layer stays gathered while it is recomputed.
        leaves += checkpoint_layers(module.model, has_dropout)
    if activation_offload and module.spec.can_pack:
        from deepspeed_rl.model.layers.activation_offload import enable_activation_offload

        enable_activation_offload(module.model, activation_offload, checkpointed, has_dropout)
    leaves += _find_data_dependent_modules(module)
    for leaf in leaves:
        deepspeed.utils.set_z3_leaf_module(leaf, True)
    if leaves and trainable:
        # ZeRO-3 releases a leaf once its input has a gradient. With frozen embeddings, the first
        # leaf would be released too soon, and it would be compiled apart from the others.
        module.model.get_input_embeddings().register_forward_hook(_require_output_grad)
        # The same holds for a tower, whose embeddings are frozen beside an adapter.
        for leaf in find_tower_modules(module.model).intersection(leaves):
            if any(parameter.requires_grad for parameter in leaf.parameters()):
                leaf.register_forward_pre_hook(_require_input_grad)

    if is_zero3:
        _register_parameter_dicts(module)
        _keep_only_shards_gathered(config)
    if not trainable:
        if not is_zero3:
            return module
        zero_config.pop("offload_optimizer", None)
        config.pop("optimizer", None)
        config.pop("scheduler", None)
    # A rank may be late from loading, and the device's collectives would time out.
    collectives.barrier()
    if is_zero3 and module.model.device.type == "cpu":
        shard_module(module, config)
    _share_scheduler_rates(config)
    optimizer_factory = _pop_adafactor(config)
    scheduler_factory = _pop_torch_scheduler(config)
    engine, *_ = deepspeed.initialize(
        model=module,
        model_parameters=_group_parameters(module, trainable, undecayed) or None,
        optimizer=optimizer_factory,
        config=config,
    )
    if trainable and not engine.zero_optimization_stage():
        _undo_empty_step(engine)
    if scheduler_factory:
        # ZeRO builds Adagrad anew, so `basic_optimizer` may not be the one that steps.
        inner_optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
        engine.lr_scheduler = scheduler_factory(inner_optimizer)
    return engine


def _keep_only_shards_gathered(config: dict[str, Any]) -> None:
    """On one GPU, a shard is the whole weight, so keeping it gathered takes no memory.

    ZeRO-3 would otherwise wait for the device each time that it fetches a layer.
    """
    zero_config = config["zero_optimization"]
    is_alone = torch.cuda.is_available() and dist.get_world_size() == 1
    is_quantized = zero_config.get("zero_quantized_nontrainable_weights")
    if not is_alone or offloads(config, "param") or is_quantized:
        return
    # DeepSpeed reads the key with and without its prefix. The user's own threshold stays.
    if "param_persistence_threshold" not in zero_config:
        zero_config.setdefault("stage3_param_persistence_threshold", sys.maxsize)


def _undo_empty_step(engine: deepspeed.DeepSpeedEngine) -> None:
    """Without ZeRO and in 16 bits, DeepSpeed begins with a step on gradients of zero.

    The optimizer would count it, as in Adam's bias correction, and it decays the weights.
    """
    if engine.optimizer is not engine.basic_optimizer:
        engine.basic_optimizer.state.clear()
        engine.optimizer.refresh_fp32_params()


def _group_parameters(
    module: nn.Module, trainable: list[nn.Parameter], undecayed: Collection[str]
) -> list[nn.Parameter] | list[dict[str, Any]]:
    if not undecayed:
        return trainable
    spared = {parameter for name, parameter in module.named_parameters() if name in undecayed}
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trainable if parameter not in spared]},
        {
            "params": [parameter for parameter in trainable if parameter in spared],
            "weight_decay": 0.0,
        },
    ]
    return [group for group in groups if group["params"]]


def _share_scheduler_rates(config: dict[str, Any]) -> None:
    """A list has a rate or a momentum for each parameter group, and the user knows of one group."""
    params = config.get("scheduler", {}).get("params", {})
    for key, value in params.items():
        if isinstance(value, list) and len(value) == 1 and ("lr" in key or "mom" in key):
            params[key] = value[0]


def _find_data_dependent_modules(module: ActionModel) -> list[nn.Module]:
    """Returns the modules that may run different submodules for different tokens, as experts do.

    They must be leaves, because all ranks must gather the same parameters.
    """
    layers = find_decoder_layers(module.model)
    if layers:
        return list(layers)
    return [submodule for submodule in module.modules() if hasattr(submodule, "experts")]


def _register_parameter_dicts(module: nn.Module) -> None:
    """Tells ZeRO-3 of the weights that a module reads from a `ParameterDict`, as peft's do.

    ZeRO-3 would find each at its first use. The reference's come too late for its recorded order.
    """
    for parent in module.modules():
        for child in parent.children():
            if isinstance(child, nn.ParameterDict):
                for parameter in child.parameters():
                    deepspeed.zero.register_external_parameter(parent, parameter)


def _require_output_grad(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.requires_grad_()


def _require_input_grad(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not inputs or inputs[0].requires_grad or not torch.is_grad_enabled():
        return inputs
    return (inputs[0].detach().requires_grad_(), *inputs[1:])


def _pop_adafactor(config: dict[str, Any]) -> functools.partial | None:
    """DeepSpeed cannot build this optimizer by its name, so it gets a factory."""
    if config.get("optimizer", {}).get("type") != ADAFACTOR:
        return None
    return functools.partial(transformers.Adafactor, **config.pop("optimizer")["params"])


def _pop_torch_scheduler(config: dict[str, Any]) -> functools.partial | None:
    """Takes a scheduler that is not DeepSpeed's out of the config, and returns its factory.

    torch's schedulers refuse ZeRO's wrapper, so the factory needs the optimizer within it.
    """
    if "scheduler" not in config or hasattr(lr_schedules, config["scheduler"]["type"]):
        return None
    block = config.pop("scheduler")
    return functools.partial(find_scheduler_class(block["type"]), **block["params"])
