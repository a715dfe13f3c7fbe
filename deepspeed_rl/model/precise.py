"""Runs a 16-bit model in fp32, one weight at a time, so that a comparison can tell a wrong model from rounding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor is not None and tensor.dtype in (torch.bfloat16, torch.float16) else tensor


class _WidenedOnUse(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _widened(super().__getitem__(name))


def widen(replica: PreTrainedModel) -> PreTrainedModel:
    """In place. No fp32 copy of the whole model ever exists."""
    for module in replica.modules():
        # A model's `dtype` is that of its first parameter.
        first = nn.Parameter(torch.zeros(0, device=replica.device), requires_grad=False)
        marker = {"_dtype": first} if isinstance(module, PreTrainedModel) else {}
        module._parameters = _WidenedOnUse(marker | module._parameters)
        module._buffers = {name: _widened(buffer) for name, buffer in module._buffers.items()}
    return replica


@contextmanager
def exact_products() -> Iterator[None]:
    """Without TF32."""
    matmul = torch.backends.cuda.matmul
    with torch.no_grad(), ExitStack() as stack:
        if matmul.fp32_precision == "tf32":
            try:
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:  # the program uses torch's newer switch, and the two must not be mixed
                stack.callback(setattr, matmul, "fp32_precision", "tf32")
                matmul.fp32_precision = "ieee"
        yield


def relative_error(values: Tensor, expected: Tensor) -> float:
    return float((values.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12))
