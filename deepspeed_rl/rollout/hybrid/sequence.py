"""The records that the scheduler passes to the model runner."""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deepspeed_rl.rollout.base import Completion
from deepspeed_rl.rollout.hybrid.radix_cache import Node, Slots
from deepspeed_rl.types import PromptImage


@dataclass(eq=False)
class Sequence:
    """A running request and its slots.

    Its last token has no KV yet, because that token is the input of the next decode step.
    """

    completion: Completion
    # The sequence has locked the prefix that ends with this node of the radix tree.
    prefix_node: Node
    # The slots after this many are private to the sequence.
    prefix_length: int
    slots: Slots
    # The device reaches this length after all queued steps, unless the sequence ends earlier.
    device_length: int
    # The sequence ends at this length at the latest.
    max_length: int
    # Recurrent layers and sliding-window ring buffers keep the sequence's state here.
    state_slot: int = 0
    # Images can move the positions of later tokens by this much. It is computed on first use.
    position_offset: int | None = None


# This stands for the expert that an earlier pass chooses, which the host does not know yet.
PENDING_EXPERT = -2


class PrefillChunk(NamedTuple):
    """Consecutive tokens of one sequence whose KV must be computed."""

    token_ids: list[int]
    # These are the slots of all earlier tokens, followed by the slots of `token_ids`.
    slots: Slots
    # In a model with states, `source_state_slot` is copied to `state_slot`, and the tokens advance
    # the copy. A chunk without tokens only makes the copy.
    source_state_slot: int = 0
    state_slot: int = 0
    # These are the images of the whole sequence.
    images: abc.Sequence[PromptImage] = ()
    # [tokens, width]: the experts that `token_ids` must use, with -1 where the routers choose.
    routed_experts: np.ndarray | None = None

    def split_slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots of the tokens that have `PENDING_EXPERT`, and those of the others."""
        slots = np.asarray(self.slots)[len(self.slots) - len(self.token_ids) :]
        if self.routed_experts is None:
            return slots[:0], slots
        is_pending = self.routed_experts[:, 0] == PENDING_EXPERT
        return slots[is_pending], slots[~is_pending]


class SchedulerOutput(NamedTuple):
    """The work of one burst: first the prefills, in order, and then decoding."""

    prefills: list[PrefillChunk]
    sequences: list[Sequence]
    # So many slots of each kind, counted from 0, must have memory.
    num_kv_slots: int
    num_state_slots: int
