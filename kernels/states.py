"""Writes rows of state to where they lie."""

import torch
from torch import Tensor


# Opaque to torch.compile, which might copy all the states for a declared write. The result keeps the call alive.
@torch.library.custom_op("deepspeed_rl::store_states", mutates_args=())
def store_states(result: Tensor, states: list[Tensor], places: Tensor, rows: list[Tensor]) -> Tensor:
    """Returns `result`, which must be all that is still needed of the old states."""
    for state, new in zip(states, rows, strict=True):
        state.index_copy_(0, places, new.to(state.dtype))
    return result.clone(memory_format=torch.contiguous_format)


store_states.register_fake(lambda result, *_: result.new_empty(result.shape))
