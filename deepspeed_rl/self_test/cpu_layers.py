"""The probes of the CPU's linear layers and norms."""

from torch import Tensor

from deepspeed_rl.kernels.linear import MAX_ROWS, differentiable_linear, linear
from deepspeed_rl.kernels.rms_norm import BLOCK_ROWS, rms_norm
from deepspeed_rl.self_test.probe import Inputs


def run_linear(inputs: Inputs, in_features: int) -> list[Tensor]:
    x = inputs.normal(9, in_features)
    weight = inputs.normal(70, in_features)
    bias = inputs.normal(70)
    return [linear(x, weight, bias)]


def run_large_linear(inputs: Inputs, in_features: int, with_gradients: bool) -> list[Tensor]:
    x = inputs.normal(MAX_ROWS + 9, in_features)
    weight = inputs.normal(70, in_features)
    bias = inputs.normal(70)
    leaves = [x, weight, bias]
    return inputs.run(lambda: differentiable_linear(x, weight, bias), leaves, with_gradients)


def run_norm(inputs: Inputs, size: int, with_gradients: bool) -> list[Tensor]:
    x = inputs.normal(BLOCK_ROWS + 9, size)
    weight = inputs.normal(size)
    return inputs.run(lambda: rms_norm(x, weight, 0.01), [x, weight], with_gradients)
