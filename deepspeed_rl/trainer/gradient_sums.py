"""Sums the gradients of an update's micro-batches under ZeRO-2, in place of DeepSpeed's hooks.

After every micro-batch, those would copy each gradient into a bucket, reduce it, and copy it out
again, even on one rank.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

from deepspeed_rl.compat import deepspeed as deepspeed_compat
from deepspeed_rl.kernels.accumulate import Accumulator

# A norm is taken over rows of this many elements first. In fp32, a CPU's longer sums lose digits.
NORM_ROW = 4096


@contextmanager
def sum_into_partitions(engine: DeepSpeedEngine) -> Iterator[None]:
    """On one rank, adds the gradients straight to the flat buffers that the optimizer reads."""
    sums: dict[Tensor, Tensor] = {}

    def get_sum(parameter: Tensor) -> Tensor:
        if not sums:
            # By the first gradient, the head has freed its logits.
            sums.update(deepspeed_compat.allocate_gradient_partitions(engine))
        return sums[parameter]

    with deepspeed_compat.skip_gradient_reduction(engine), _sum_gradients(engine, get_sum):
        yield
    if not sums:
        deepspeed_compat.allocate_gradient_partitions(engine)


@contextmanager
def reduce_once(engine: DeepSpeedEngine) -> Iterator[None]:
    """Sums the gradients locally in fp32, and lets ZeRO-2 reduce them only at the end."""
    sums = {each: torch.zeros_like(each, dtype=torch.float32) for each in _list_trained(engine)}
    with engine.coalesce_grad_reduction():
        with _sum_gradients(engine, sums.__getitem__):
            yield
        for parameter in list(sums):
            parameter.grad = sums.pop(parameter).to(parameter.dtype)


def _list_trained(engine: DeepSpeedEngine) -> list[Tensor]:
    return [parameter for parameter in engine.module.parameters() if parameter.requires_grad]


@contextmanager
def _sum_gradients(engine: DeepSpeedEngine, get_sum: Callable[[Tensor], Tensor]) -> Iterator[None]:
    accumulator = Accumulator()

    def move_gradient_to_sum(parameter: Tensor) -> None:
        gradient = parameter.grad
        assert gradient is not None
        parameter.grad = None
        accumulator.add(get_sum(parameter), gradient)

    with deepspeed_compat.remove_gradient_hooks(engine), ExitStack() as hooks:
        for parameter in _list_trained(engine):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(move_gradient_to_sum))
        yield
    accumulator.flush()


@contextmanager
def use_flat_norm(engine: DeepSpeedEngine) -> Iterator[None]:
    """Gives ZeRO-2's step the gradient's norm from one pass, if its partitions are flat buffers.

    DeepSpeed would read each parameter's gradient twice for overflow, and copy it to fp64.
    """
    partitions = deepspeed_compat.list_gradient_partitions(engine)
    if not partitions:
        yield
        return
    norm = _compute_norm(partitions)
    # The step frees each partition once it has used it.
    del partitions
    with deepspeed_compat.supply_gradient_norm(engine, norm):
        yield


def _compute_norm(partitions: Sequence[Tensor]) -> Tensor:
    """Returns the norm of all ranks' partitions. It is not finite if any element is not."""
    row_norms = []
    for partition in partitions:
        rest = len(partition) % NORM_ROW
        rows, last_row = partition.split([len(partition) - rest, rest])
        for matrix in rows.view(-1, NORM_ROW), last_row[None]:
            row_norms.append(torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32))
    squares = torch.cat(row_norms).double().square().sum().float()
    dist.all_reduce(squares)
    return squares.sqrt()
