"""Runs a model in exact fp32, so that a comparison can tell a wrong result from rounding."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers  # Its modeling code is imported on first use, which a reward never makes.
from torch import Tensor, nn

from deepspeed_rl.compat.torch import (
    disable_cudnn,
    get_buffer_table,
    get_parameter_table,
    set_parameter_table,
)
from deepspeed_rl.compat.transformers import without_package_kernels


def _upcast(tensor: Tensor | None) -> Tensor | None:
    if tensor is not None and tensor.dtype in (torch.bfloat16, torch.float16):
        return tensor.float()
    return tensor


class _UpcastingParameters(dict[str, Any]):
    """Replaces a module's table of parameters, and upcasts each one when it is looked up."""

    def __getitem__(self, name: str) -> Tensor | None:
        return _upcast(super().__getitem__(name))


def upcast_to_fp32(replica: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
    """Makes a replica compute in fp32, in place, and returns it.

    Each weight is upcast when it is used, so no fp32 copy of the whole model ever exists.
    """
    for module in replica.modules():
        parameters = _UpcastingParameters()
        if isinstance(module, transformers.PreTrainedModel):
            # A model reports the dtype of its first parameter as its own.
            marker = torch.zeros(0, dtype=torch.float32, device=replica.device)
            parameters["_dtype"] = nn.Parameter(marker, requires_grad=False)
        parameters.update(dict.items(get_parameter_table(module)))
        set_parameter_table(module, parameters)
        buffers = get_buffer_table(module)
        for name, buffer in buffers.items():
            buffers[name] = _upcast(buffer)
    return replica


@contextmanager
def exact_matmuls() -> Iterator[None]:
    """Turns off gradients and TF32, and also cuDNN and the kernel packages, which may use TF32."""
    with torch.no_grad(), without_package_kernels(), disable_cudnn(), without_tf32():
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turns TF32 off in matrix products, and restores the program's choice afterwards."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        if matmul.fp32_precision == "tf32":
            try:
                precision = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:
                # The program uses torch's newer switch, and the two must not be mixed.
                stack.callback(setattr, matmul, "fp32_precision", "tf32")
                matmul.fp32_precision = "ieee"
        yield


def compute_relative_error(values: Tensor, expected: Tensor) -> float:
    """Returns the norm of the difference over the norm of `expected`."""
    expected = expected.float()
    difference = values.float() - expected
    return float(difference.norm() / expected.norm().clamp(min=1e-12))
