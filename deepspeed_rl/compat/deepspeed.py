"""The private and undocumented names that we use of DeepSpeed.

The functions import DeepSpeed when they need it, so a rollout of a plain model never does.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:
    import torch
    from deepspeed import DeepSpeedEngine
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup


class _ZeroParameter(Protocol):
    """The attributes that ZeRO-3 adds to a parameter."""

    ds_tensor: Tensor
    ds_secondary_tensor: Tensor | None
    ds_shape: torch.Size
    ds_process_group: ProcessGroup
    convert_to_zero_parameters: Callable[[list[Tensor]], None]


def get_zero_shard(parameter: Tensor) -> Tensor | None:
    """Returns this rank's flat shard of a ZeRO-3 parameter, or None for any other parameter."""
    return getattr(parameter, "ds_tensor", None)


def get_zero_shape(parameter: Tensor) -> torch.Size | None:
    """Returns the full shape of a ZeRO-3 parameter, or None for any other parameter."""
    return getattr(parameter, "ds_shape", None)


def get_zero_process_group(parameter: Tensor) -> ProcessGroup | None:
    """Returns the ranks that hold a ZeRO-3 parameter's shards, or None for any other parameter."""
    return getattr(parameter, "ds_process_group", None)


def is_on_nvme(shard: Tensor) -> bool:
    return vars(shard)["final_location"] == "nvme"


def drop_secondary_shard(parameter: Tensor) -> None:
    """Frees the second shard that hierarchical partitioning (hpZ) keeps within a node."""
    cast(_ZeroParameter, parameter).ds_secondary_tensor = None


def get_hpz_process_group() -> ProcessGroup | None:
    """Returns the process group of hpZ, if one exists. DeepSpeed can make it only once."""
    from deepspeed.utils import groups

    return groups._get_zero_param_intra_parallel_group()


def shard_like(parameter: Tensor, sharded: Tensor) -> None:
    """Shards `parameter` with the `zero.Init` that has sharded `sharded`."""
    cast(_ZeroParameter, sharded).convert_to_zero_parameters([parameter])


def remove_from_forward_stack(modules: Container[nn.Module]) -> None:
    """Drops ZeRO-3's global references to modules, which a failed forward pass leaves behind."""
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    FWD_MODULE_STACK[:] = [module for module in FWD_MODULE_STACK if module not in modules]


def disable_shared_memory_collectives() -> None:
    """Keeps DeepSpeed from compiling its collectives for CPUs, which takes a minute."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def is_cuda_op_builder(builder: object) -> bool:
    """Returns True if the builder compiles its operation with nvcc."""
    from deepspeed.ops.op_builder.builder import CUDAOpBuilder

    return isinstance(builder, CUDAOpBuilder)


def get_loss_scale(engine: DeepSpeedEngine) -> float:
    """Returns the current loss scale of an fp16 engine without ZeRO."""
    return engine.optimizer.loss_scale_config.cur_scale


@contextmanager
def remove_gradient_hooks(engine: DeepSpeedEngine) -> Iterator[None]:
    """Takes ZeRO-2's hook off each parameter for a while."""
    hooks = engine.optimizer._grad_acc_hooks
    while hooks:
        hooks.pop().remove()
    try:
        yield
    finally:
        engine.optimizer.create_gradient_handling_hooks()


@contextmanager
def skip_gradient_reduction(engine: DeepSpeedEngine) -> Iterator[None]:
    """Keeps `backward` from ending with a reduction. ZeRO-2 refuses the public `no_sync`."""
    engine.enable_backward_allreduce = False
    try:
        yield
    finally:
        engine.enable_backward_allreduce = True


def allocate_gradient_partitions(engine: DeepSpeedEngine) -> dict[Tensor, Tensor]:
    """Gives ZeRO-2 on one rank flat gradients of zero, and returns each parameter's view."""
    optimizer = engine.optimizer
    views = {}
    for index, parameters in enumerate(optimizer.round_robin_bit16_groups):
        partition = optimizer._build_compact_grad_partition_buffer(index)
        optimizer.averaged_gradients[index] = partition
        offsets = optimizer.round_robin_bit16_offsets[index]
        for parameter, offset in zip(parameters, offsets, strict=True):
            values = partition.flat_partition.narrow(0, offset, parameter.numel())
            views[parameter] = values.view(parameter.shape)
    return views


def list_gradient_partitions(engine: DeepSpeedEngine) -> list[Tensor]:
    """Returns ZeRO-2's reduced gradients as a flat tensor for each parameter group.

    The list is empty unless DeepSpeed holds them in that form, on the device. All ranks agree.
    """
    if engine.zero_optimization_stage() != 2 or engine.optimizer.cpu_offload:
        return []
    # With Muon, the form depends on which parameters a rank has.
    if engine.optimizer_name() == "muon":
        return []
    groups = engine.optimizer.averaged_gradients.values()
    return [group.flat_partition for group in groups if hasattr(group, "flat_partition")]


@contextmanager
def supply_gradient_norm(engine: DeepSpeedEngine, norm: Tensor) -> Iterator[None]:
    """Makes ZeRO-2's step use this norm of the scaled gradient, and skip if it is not finite."""
    attributes = vars(engine.optimizer)
    attributes["has_overflow"] = lambda partition_gradients: not math.isfinite(norm)
    attributes["scaled_global_norm"] = lambda: norm
    try:
        yield
    finally:
        del attributes["has_overflow"], attributes["scaled_global_norm"]


@contextmanager
def keep_gradient_clipping(engine: DeepSpeedEngine) -> Iterator[None]:
    """Keeps the optimizer's clipping threshold, which loading a checkpoint overwrites."""
    attributes = vars(engine.optimizer)
    threshold = attributes.get("clip_grad")
    has_threshold = "clip_grad" in attributes
    yield
    if has_threshold:
        attributes["clip_grad"] = threshold


@contextmanager
def expect_universal_checkpoint(engine: DeepSpeedEngine) -> Iterator[None]:
    """Sets the config's switch for one load. Only the checkpoint tells whether it is needed."""
    engine._config.load_universal_checkpoint = True
    try:
        yield
    finally:
        engine._config.load_universal_checkpoint = False


def convert_to_universal(source: Path, target: Path) -> None:
    """Runs DeepSpeed's script `ds_to_universal` in this process."""
    from deepspeed.checkpoint import ds_to_universal

    arguments = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(target),
        strict=True,
        keep_temp_folder=False,
        inject_missing_state=False,
        # With more workers, the script would fork.
        num_extract_workers=1,
        num_merge_workers=1,
    )
    ds_to_universal.main(arguments)
