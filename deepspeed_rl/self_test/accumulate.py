"""The probe of the additions that sum the gradients of micro-batches."""

import torch
from torch import Tensor

from deepspeed_rl.kernels import accumulate
from deepspeed_rl.self_test.probe import Inputs

# The last shape spans several of the chunks into which torch's kernel cuts a tensor.
SHAPES = ((1,), (30,), (16, 256), (300, 500))


def run_accumulation(inputs: Inputs) -> list[Tensor]:
    """Adds terms in the model's dtype to sums in fp32, which are views of one buffer."""
    sizes = [torch.Size(shape).numel() for shape in SHAPES]
    parts = inputs.normal(sum(sizes)).float().split(sizes)
    sums = [part.view(shape) for part, shape in zip(parts, SHAPES, strict=True)]
    terms = [inputs.normal(*shape) for shape in SHAPES]
    if inputs.device.type == "cpu":
        return [total + term for total, term in zip(sums, terms, strict=True)]
    return accumulate.add_together(sums, terms)
