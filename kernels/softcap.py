"""cap · tanh(x / cap), which some models apply to attention scores and logits. A cap of 0 is off."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def cap_tile(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP > 0:
        x = CAP * (2 / (1 + tl.exp(x * (-2 / CAP))) - 1)
    return x


def cap_scores(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh() if cap else x
