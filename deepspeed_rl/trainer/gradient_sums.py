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


class _PartitionSums:
    """Adds gradients to the flat buffers that the optimizer reads.

    As in DeepSpeed, the buffers are allocated only when the first bucket is full. By then the
    backward pass has freed the logits and some of the activations.
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine
        self._accumulator = Accumulator()
        self._sums: dict[Tensor, Tensor] = {}
        self._bucket: list[tuple[Tensor, Tensor]] = []
        trained = sum(parameter.numel() for parameter in _list_trained(engine))
        self._room = min(engine.zero_reduce_bucket_size(), trained)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        if self._sums:
            self._accumulator.add(self._sums[parameter], gradient)
            return
        self._bucket.append((parameter, gradient))
        self._room -= gradient.numel()
        if self._room <= 0:
            self.flush()

    def flush(self) -> None:
        if not self._sums:
            self._sums = deepspeed_compat.allocate_gradient_partitions(self._engine)
        for parameter, gradient in self._bucket:
            self._accumulator.add(self._sums[parameter], gradient)
        self._bucket = []
        self._accumulator.flush()


@contextmanager
def sum_into_partitions(engine: DeepSpeedEngine) -> Iterator[None]:
    """On one rank, adds the gradients straight to the optimizer's, with nothing to reduce."""
    sums = _PartitionSums(engine)
    with deepspeed_compat.skip_gradient_reduction(engine), _take_gradients(engine, sums.add):
        yield
    sums.flush()


@contextmanager
def reduce_once(engine: DeepSpeedEngine) -> Iterator[None]:
    """Sums the gradients locally in fp32, and lets ZeRO-2 reduce them only at the end."""
    sums = {each: torch.zeros_like(each, dtype=torch.float32) for each in _list_trained(engine)}
    accumulator = Accumulator()

    def add(parameter: Tensor, gradient: Tensor) -> None:
        accumulator.add(sums[parameter], gradient)

    with engine.coalesce_grad_reduction():
        with _take_gradients(engine, add):
            yield
        accumulator.flush()
        for parameter in list(sums):
            parameter.grad = sums.pop(parameter).to(parameter.dtype)


def _list_trained(engine: DeepSpeedEngine) -> list[Tensor]:
    return [parameter for parameter in engine.module.parameters() if parameter.requires_grad]


@contextmanager
def _take_gradients(
    engine: DeepSpeedEngine, add: Callable[[Tensor, Tensor], None]
) -> Iterator[None]:
    """Hands each parameter and its gradient to `add`, as soon as the gradient is complete."""

    def take_gradient(parameter: Tensor) -> None:
        gradient = parameter.grad
        assert gradient is not None
        parameter.grad = None
        add(parameter, gradient)

    with deepspeed_compat.remove_gradient_hooks(engine), ExitStack() as hooks:
        for parameter in _list_trained(engine):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(take_gradient))
        yield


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
