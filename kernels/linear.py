"""Linear layers on a CPU. For few rows, a BLAS spends most of its time repacking the weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed_rl.compat.torch import cpu_has_bf16_matmul
from deepspeed_rl.kernels import matmul, native
from deepspeed_rl.kernels.autograd_context import AutogradContext
from deepspeed_rl.kernels.selection import active_paths

# With more rows than this, repacking the weight pays.
MAX_ROWS = 192
HAS_BF16_MATMUL = cpu_has_bf16_matmul()


def linear_native(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out_features, in_features = weight.shape
    rows = x.numel() // in_features
    y = x.new_empty(*x.shape[:-1], out_features)
    native.call("linear", x.dtype, x.contiguous(), weight, bias, y, rows, out_features, in_features)
    return y


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear`, without a gradient."""
    in_features = x.shape[-1]
    if x.dtype == torch.bfloat16:
        is_faster = not HAS_BF16_MATMUL
    else:
        is_faster = x.numel() // max(1, in_features) <= MAX_ROWS
    weight_fits = weight.dtype == x.dtype and weight.is_contiguous()
    bias_fits = bias is None or (bias.dtype == x.dtype and bias.is_contiguous())
    is_supported = weight_fits and bias_fits and in_features == weight.shape[1] > 0
    if is_faster and is_supported and active_paths().cpu_linear and native.can_run(x):
        return linear_native(x, weight, bias)
    if is_supported and matmul.prefers_native(rows := x.reshape(-1, in_features), weight.T):
        y = x.new_empty(*x.shape[:-1], len(weight))
        if bias is not None:
            y.copy_(bias)
        return matmul.matmul_native(rows, weight.T, y, accumulates=bias is not None)
    return F.linear(x, weight, bias)


def _linear_fake(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


# This avoids `custom_op`, whose autograd wrapper costs more than a small matrix product.
torch.library.define("deepspeed_rl::linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("deepspeed_rl::linear", "cpu", _linear)
torch.library.register_fake("deepspeed_rl::linear", _linear_fake)
linear = torch.ops.deepspeed_rl.linear.default


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen weight needs no input. ZeRO-3 frees and refills the weight that is saved here.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        # `F.linear` may return a view, which autograd would not let a model change in place.
        return linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: AutogradContext, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_rows = d_y.reshape(-1, d_y.shape[-1])
        d_x = None
        d_weight = None
        d_bias = None
        if ctx.needs_input_grad[0]:
            d_x = matmul.matmul(d_rows, weight).view(*d_y.shape[:-1], weight.shape[1])
        if ctx.needs_input_grad[1]:
            d_weight = matmul.matmul(d_rows.T, x.reshape(-1, x.shape[-1]))
        if ctx.needs_input_grad[2]:
            d_bias = d_rows.sum(0)
        return d_x, d_weight, d_bias


def differentiable_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear`. On a CPU in fp32, the products of both passes may run in C++."""
    is_supported = x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.numel() > 0
    if is_supported and not torch.is_autocast_enabled("cpu"):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)
