"""Checks the blocks "optimizer" and "scheduler" of ds.json, and fills in their defaults."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS
from torch.optim.lr_scheduler import LRScheduler

from deepspeed_rl.config.auto_values import DEFAULT_LR
from deepspeed_rl.config.reading import check_keys
from deepspeed_rl.errors import InputError, first_line, suggest

# DeepSpeed takes these out of Adam's parameters, and does not pass them on.
DEEPSPEED_ADAM_KEYS = ("torch_adam", "adam_w_mode")
# This optimizer is neither DeepSpeed's nor torch's, whose Adafactor has another formula.
ADAFACTOR = "transformers.Adafactor"
# A scheduler with one of these parameters never reads the optimizer's learning rate.
SCHEDULER_RATE_KEYS = (
    "warmup_max_lr",
    "cycle_max_lr",
    "cycle_min_lr",
    "lr_range_test_min_lr",
    "max_lr",
    "base_lr",
)


def offloads(config: dict[str, Any], what: str) -> bool:
    """Returns True if ZeRO keeps `what`, which is "optimizer" or "param", off the device."""
    zero_config = config["zero_optimization"]
    offload = zero_config.get(f"offload_{what}")
    if isinstance(offload, dict) and offload.get("device", "none") != "none":
        return True
    deprecated_key = "cpu_offload" if what == "optimizer" else "cpu_offload_param"
    return zero_config.get(deprecated_key) is True


def sums_gradients_in_place(config: dict[str, Any], ranks: int) -> bool:
    """Returns True if gradients can go straight into ZeRO-2's partition, with nothing to reduce."""
    # Offloading and Muon do their work within DeepSpeed's reduction.
    is_muon = config.get("optimizer", {}).get("type", "").lower() == "muon"
    is_zero2 = config["zero_optimization"].get("stage") == 2
    return is_zero2 and ranks == 1 and not offloads(config, "optimizer") and not is_muon


def find_scheduler_class(name: str) -> Callable[..., LRScheduler]:
    """Returns what builds the scheduler of this type from an optimizer and `scheduler.params`."""
    if name == "transformers":
        return _build_transformers_scheduler
    if name == "table":
        return _build_table_scheduler
    scheduler_class = getattr(lr_schedules, name, None)
    if scheduler_class is None:
        scheduler_class = getattr(torch.optim.lr_scheduler, name, None)
    if not isinstance(scheduler_class, type):
        raise InputError(
            f"Unknown scheduler.type {name!r}. {suggest(name, lr_schedules.VALID_LR_SCHEDULES)}"
        )
    return scheduler_class


def _build_transformers_scheduler(
    optimizer: torch.optim.Optimizer,
    name: str,
    num_warmup_steps: int,
    num_training_steps: int,
    scheduler_specific_kwargs: dict[str, Any] | None = None,
) -> LRScheduler:
    return transformers.get_scheduler(
        name, optimizer, num_warmup_steps, num_training_steps, scheduler_specific_kwargs
    )


def _build_table_scheduler(optimizer: torch.optim.Optimizer, rates: list[float]) -> LRScheduler:
    """`rates` has each update's learning rate. The last one goes on."""
    lr = optimizer.param_groups[0]["lr"]
    if not rates or not lr:
        raise ValueError("it needs rates, and an optimizer whose lr is not 0")
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda update: rates[min(update, len(rates) - 1)] / lr
    )


def _read_type_and_params(config: dict[str, Any], name: str) -> tuple[str, dict[str, Any]]:
    """Reads the block "optimizer" or "scheduler". The params are the block's own dict."""
    block = config[name]
    check_keys(block, ("type", "params", "legacy_fusion"), f"{name}.")
    type_name = block.get("type")
    params = block.setdefault("params", {})
    if not isinstance(type_name, str) or not isinstance(params, dict):
        raise InputError(f'{name} must look like {{"type": "...", "params": {{...}}}}.')
    return type_name, params


def resolve_optimizer(config: dict[str, Any], device: torch.device) -> None:
    block = config.setdefault("optimizer", {})
    block.setdefault("type", "AdamW")
    type_name, params = _read_type_and_params(config, "optimizer")
    params.setdefault("lr", DEFAULT_LR)
    config.setdefault("zero_allow_untested_optimizer", True)
    if type_name.lower() in ("adam", "adamw"):
        _resolve_adam(config, type_name, params, device)
    elif type_name == ADAFACTOR:
        if config["zero_optimization"].get("stage"):
            raise InputError(
                f"{ADAFACTOR} needs whole matrices, and ZeRO flattens them. "
                "Set zero_optimization.stage to 0."
            )
        _check_optimizer_params(transformers.Adafactor, type_name, params)
    elif type_name.lower() not in DEEPSPEED_OPTIMIZERS:
        _check_optimizer_params(_find_torch_optimizer(type_name), type_name, params)


def _resolve_adam(
    config: dict[str, Any], type_name: str, params: dict[str, Any], device: torch.device
) -> None:
    # torch's Adam always corrects the bias, and has no such argument.
    if params.get("bias_correction") is True:
        del params["bias_correction"]
    _check_optimizer_params(torch.optim.AdamW, type_name, params, DEEPSPEED_ADAM_KEYS)
    # torch's fused Adam is as fast as DeepSpeed's, and needs no compiler. Only offloading from a
    # GPU keeps DeepSpeed's.
    if offloads(config, "optimizer") and device.type == "cuda":
        return
    params.setdefault("torch_adam", True)
    if params["torch_adam"]:
        params.setdefault("fused", True)
        # This is DeepSpeed's default. torch's is 0.01.
        params.setdefault("weight_decay", 0.0)


def _find_torch_optimizer(type_name: str) -> type:
    classes = {
        name: value
        for name, value in vars(torch.optim).items()
        if isinstance(value, type) and name != "Optimizer"
    }
    if type_name not in classes:
        hint = suggest(type_name, [*classes, "Lion", "Lamb"])
        raise InputError(f"Unknown optimizer.type {type_name!r}. {hint}")
    return classes[type_name]


def _check_optimizer_params(
    optimizer_class: type, type_name: str, params: dict[str, Any], extra_keys: tuple[str, ...] = ()
) -> None:
    """Builds the optimizer once, on a tiny tensor. It does not get the `extra_keys`."""
    accepted_keys = [*inspect.signature(optimizer_class).parameters, *extra_keys]
    check_keys(params, accepted_keys, "optimizer.params.")
    arguments = {key: value for key, value in params.items() if key not in extra_keys}
    try:
        optimizer_class([torch.zeros(2, 2)], **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"optimizer.params {params} do not suit {type_name}: {first_line(error)}."
        ) from None


def resolve_scheduler(config: dict[str, Any], has_own_lr: bool) -> None:
    """`has_own_lr` is True if the user has written the optimizer's learning rate."""
    type_name, params = _read_type_and_params(config, "scheduler")
    scheduler_class = find_scheduler_class(type_name)
    check_keys(params, inspect.signature(scheduler_class).parameters, "scheduler.params.")
    lr = config["optimizer"]["params"]["lr"]
    if type_name == "WarmupDecayLR":
        # DeepSpeed's default is 0.001, whatever the optimizer's rate is.
        params.setdefault("warmup_max_lr", lr)
    try:
        scheduler_class(torch.optim.Adam([torch.zeros(1)], lr), **copy.deepcopy(params))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"scheduler.params do not suit {type_name}: {first_line(error)}."
        ) from None

    own_rates = list_rate_keys(params)
    if has_own_lr and own_rates and not any(params[key] in (lr, [lr]) for key in own_rates):
        raise InputError(
            f"optimizer.params.lr has no effect, since scheduler.params.{own_rates[0]} replaces "
            "it. Make them equal, or remove the first."
        )


def list_rate_keys(scheduler_params: dict[str, Any]) -> list[str]:
    return [key for key in SCHEDULER_RATE_KEYS if scheduler_params.get(key) not in (None, "auto")]
