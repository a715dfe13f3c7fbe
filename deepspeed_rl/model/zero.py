"""ZeRO's shards and switches, through DeepSpeed's private attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


def is_sharded(parameter: Tensor) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def shape(parameter: Any) -> torch.Size:
    """Of the whole weight."""
    packed = getattr(parameter, "quant_state", None)
    return parameter.ds_shape if is_sharded(parameter) else (packed or parameter).shape


def stored(parameter: Any) -> Tensor:
    """What this rank keeps of a parameter: its ZeRO-3 shard, or all of it."""
    return parameter.ds_tensor.data if is_sharded(parameter) else parameter.data


def gathered_numel(parameter: Any, device: torch.device) -> int:
    """The size of the buffer that `gather` needs, or 0 where the whole weight lies on `device` already."""
    if not is_sharded(parameter):
        return 0
    shard, ranks = parameter.ds_tensor, dist.get_world_size(parameter.ds_process_group)
    if shard.final_location == "nvme" or shard.dtype != parameter.dtype:
        raise ValueError("Decoding cannot read weights that are quantized or offloaded to NVMe. Offload them to 'cpu'.")
    return 0 if ranks == 1 and shard.device == device else ranks * shard.numel()


def whole(parameter: Any, buffer: Tensor | None) -> Tensor:
    """The full weight, as a view of the gather buffer or, without one, of DeepSpeed's own storage."""
    if not is_sharded(parameter):
        return parameter.data
    return (stored(parameter) if buffer is None else buffer)[: parameter.ds_numel].view(parameter.ds_shape)


def gather(parameter: Any, buffer: Tensor) -> None:
    """A collective. It reads the shards directly, so DeepSpeed's prefetching and hooks never notice."""
    shard = stored(parameter)
    if shard.numel() == buffer.numel():
        buffer.copy_(shard, non_blocking=True)
    else:
        dist.all_gather_into_tensor(buffer, shard.to(buffer.device, non_blocking=True), parameter.ds_process_group)


def shard(module: nn.Module, config: dict[str, Any]) -> None:
    """A collective. One parameter at a time is whole, in a copy: the broadcast would write to a mapped file's pages."""
    import deepspeed  # a rollout on a plain model never needs it

    first: Any = None
    for parameter in module.parameters():
        parameter.data = parameter.data.to(deepspeed.get_accelerator().current_device_name(), copy=True)
        if first is None:
            first, group = parameter, deepspeed.utils.groups._get_zero_param_intra_parallel_group()  # hpZ's, made once
            is_wanted = config["zero_optimization"].get("zero_hpz_partition_size", 1) > 1
            group = group if is_wanted else None
            deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=config, zero_param_parallel_group=group)
        else:
            first.convert_to_zero_parameters([parameter])


@contextmanager
def plain_linear() -> Iterator[None]:
    """ZeRO-3 replaces `F.linear` for the whole process, with a function that breaks compiled graphs."""
    replaced, F.linear = F.linear, torch._C._nn.linear
    try:
        yield
    finally:
        F.linear = replaced


@contextmanager
def loading_universal(engine: Any) -> Iterator[None]:
    """The config's switch, for one load. Whether it is needed is known only from the checkpoint."""
    engine._config.load_universal_checkpoint = True
    try:
        yield
    finally:
        engine._config.load_universal_checkpoint = False


def unsharded_loss_scale(engine: Any) -> float:
    """What fp16's optimizer will divide the gradients by in stage 0. Otherwise 1."""
    if engine.zero_optimization_stage() or not engine.fp16_enabled():
        return 1.0
    return engine.optimizer.loss_scale_config.cur_scale
