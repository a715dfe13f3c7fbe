"""Writes recurrent states or latents into their slots of a cache, which is never copied."""

import torch
from torch import Tensor


@torch.library.custom_op("deepspeed_rl::store_states", mutates_args=("states",))
def store_states(states: list[Tensor], state_slots: Tensor, new_states: list[Tensor]) -> None:
    """Sets `states[i][state_slots] = new_states[i]` in place, for each kind of state i."""
    for state, new_state in zip(states, new_states, strict=True):
        state.index_copy_(0, state_slots, new_state.to(state.dtype))
