"""Hands a module to DeepSpeed, and steps it."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import lr_schedules
from torch import Tensor

from ..model.forward import checkpoint_layers, compile_layers, decoder_layers
from ..model.policy import ActionModel
from ..model.zero import shard, unsharded_loss_scale
from ..output import monitors
from . import ranks


def build_engine(module: ActionModel, config: dict[str, Any], compiled: bool, checkpointed: bool = False) -> Any:
    """A module with nothing to train needs an engine only for ZeRO-3 to shard it; otherwise it is returned."""
    # The update sets the accumulation boundary itself, so the batch keys are placeholders.
    config = copy.deepcopy(config) | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    config = {key: value for key, value in config.items() if key not in monitors.BLOCKS}
    zero, trainable = config["zero_optimization"], [p for p in module.parameters() if p.requires_grad]
    leaves = compile_layers(module.model) if compiled and module.is_packed else []
    if leaves and zero.get("stage") == 3:
        # ZeRO-3's hooks and its own F.linear would break the compiled graphs. Only for compiled layers, though:
        # without them, the plain F.linear keeps every gathered matrix alive until the backward pass.
        zero["memory_efficient_linear"] = False
    if checkpointed and trainable:  # as a leaf, a layer stays gathered while it is computed again
        leaves += checkpoint_layers(module.model)
    # What runs within a layer may depend on the tokens, as experts do, and all ranks must gather the same parameters.
    leaves += decoder_layers(module.model) or [m for m in module.modules() if hasattr(m, "experts")]
    for leaf in leaves:
        deepspeed.utils.set_z3_leaf_module(leaf, True)
    if leaves and trainable:
        # ZeRO-3 releases a leaf once its input has a gradient. With frozen embeddings the first would go too soon,
        # and it would be compiled apart from the others.
        module.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    if not trainable:
        if zero.get("stage") != 3:
            return module
        zero.pop("offload_optimizer", None)
        config = {key: value for key, value in config.items() if key not in ("optimizer", "scheduler")}
    ranks.meet()
    if zero.get("stage") == 3 and module.model.device.type == "cpu":
        shard(module, config)
    scheduler = None
    if "scheduler" in config and not hasattr(lr_schedules, config["scheduler"]["type"]):
        block = config.pop("scheduler")  # torch's refuse ZeRO's wrapper; a function gets the optimizer inside it
        scheduler = functools.partial(getattr(torch.optim.lr_scheduler, block["type"]), **block["params"])
    engine, *_ = deepspeed.initialize(
        model=module, model_parameters=trainable or None, lr_scheduler=scheduler, config=config
    )
    return engine


def optimize(engine: Any, losses: Sequence[Callable[[], Tensor]]) -> float | None:
    """One optimizer step on the sum of the losses, over micro-batches and ranks. Returns the gradient's norm.

    If a loss or a gradient is not finite on any rank, all skip the step and get None.
    """
    scale = unsharded_loss_scale(engine)
    for compute in losses:
        engine.set_gradient_accumulation_boundary(compute is losses[-1])
        loss = compute()
        # DeepSpeed averages over ranks. A bad loss spoils its gradient, which all ranks then see without a sync.
        loss = loss * torch.where(loss.isfinite(), dist.get_world_size(), torch.nan)
        if scale != 1:  # DeepSpeed divides by it in `step`, but multiplies by it in `backward` only under ZeRO
            loss.register_hook(functools.partial(torch.full_like, fill_value=scale))
        engine.backward(loss, scale_wrt_gas=False)
    norm = None
    if not engine.zero_optimization_stage():  # DeepSpeed reports no norm there, and in fp32 it would take any step
        gradients = [p.grad.float() for p in engine.module.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients) / scale
        if not norm.isfinite() and not engine.fp16_enabled():
            engine.zero_grad()
            return None
    engine.step()
    return float(engine.get_global_grad_norm() if norm is None else norm) if engine.was_step_applied() else None
