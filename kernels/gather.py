"""Gathers rows, and sums the gradients of a repeated row in fp32.

The backward pass of `index_select` adds them one by one in the tensor's own dtype. In bf16, that
sum stops growing after a few hundred terms.
"""

from typing import Protocol

import torch
from torch import Tensor

from deepspeed_rl.kernels.autograd_context import AutogradContext


def sum_rows(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    """Returns `count` sums. Row i is added to the sum `indices[i]`."""
    sums = rows.new_zeros(count, *rows.shape[1:], dtype=torch.float32)
    return sums.index_add_(0, indices, rows.float()).to(rows.dtype)


class _GatherContext(AutogradContext, Protocol):
    row_count: int


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _GatherContext, x: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.row_count = x.shape[0]
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: _GatherContext, d_out: Tensor) -> tuple[Tensor, None]:
        (indices,) = ctx.saved_tensors
        return sum_rows(d_out, indices, ctx.row_count), None


def gather_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Returns `x[indices]`. Use it wherever an index may repeat in a pass that needs gradients."""
    if x.element_size() >= 4 or not x.requires_grad:
        # Unlike `x[indices]`, this has a deterministic backward pass on a CPU.
        return x.index_select(0, indices)
    return _GatherRows.apply(x, indices)


class _PermuteRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, indices)

    @staticmethod
    def backward(ctx: AutogradContext, d_out: Tensor) -> tuple[Tensor, None, None]:
        (inverse,) = ctx.saved_tensors
        return d_out.index_select(0, inverse), None, None


def permute_rows(x: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
    """Returns `x[indices]` for a permutation. Its backward pass only gathers, and adds nothing."""
    return _PermuteRows.apply(x, indices, inverse)
