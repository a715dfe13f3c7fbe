"""RMSNorm in C++, for a CPU, where the layers are not compiled."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed_rl.kernels import native
from deepspeed_rl.kernels.autograd_context import AutogradContext
from deepspeed_rl.kernels.selection import active_paths

# The weight's gradient is summed over blocks of this many rows, whatever the number of threads.
BLOCK_ROWS = 64


def forward_native(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    y = x.new_empty(x.shape)
    size = len(weight)
    native.call("rms_norm", x.dtype, x.contiguous(), weight, y, x.numel() // size, size, epsilon)
    return y


class _NormContext(AutogradContext, Protocol):
    epsilon: float


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _NormContext, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return forward_native(x, weight, epsilon)

    @staticmethod
    def backward(ctx: _NormContext, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        size = x.shape[-1]
        assert weight.shape == (size,)
        rows = x.numel() // size
        d_x = x.new_empty(x.shape)
        d_weights = x.new_zeros(-(-rows // BLOCK_ROWS), size)
        tensors = (d_y.contiguous(), x.contiguous(), weight, d_x, d_weights)
        native.call("rms_norm_backward", x.dtype, *tensors, rows, size, BLOCK_ROWS, ctx.epsilon)
        return d_x, d_weights.sum(0), None


def uses_native(x: Tensor, weight: Tensor) -> bool:
    if weight.shape != x.shape[-1:] or weight.dtype != x.dtype:
        return False
    weight_fits = weight.is_cpu and weight.is_contiguous()
    return weight_fits and active_paths().cpu_norm and native.can_run_in_fp32(x)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalizes the last axis, as `F.rms_norm` does. It is differentiable."""
    if not uses_native(x, weight):
        return F.rms_norm(x, weight.shape, weight, epsilon)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(x, weight, float(epsilon))
    return forward_native(x, weight, float(epsilon))
