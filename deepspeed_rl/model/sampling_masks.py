"""The head's part of sampling masks: the sets of tokens of a micro-batch's actions."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from deepspeed_rl.kernels.logprobs import Head, LogitTransform, token_logprobs
from deepspeed_rl.kernels.masked_logprobs import (
    MaskedSoftmax,
    TokenSets,
    masked_forward_torch,
    upload_sets,
)
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.model.layouts import Ints


class BatchMasks:
    """One set for each action of a micro-batch, row after row."""

    def __init__(self, sets_by_row: Sequence[TokenSets]) -> None:
        self._sets = TokenSets(*map(np.concatenate, zip(*sets_by_row, strict=True)))

    def distinguish(self, keys: Ints) -> Ints:
        """Returns new keys [actions], which are equal only where the keys and the sets both are.

        Samples with the same prefix can have different sets, as when other weights drew them.
        """
        sets = self._sets
        sums = np.concatenate((np.zeros(1, np.uint64), _mix(sets.ids).cumsum()))
        ends = sets.counts.cumsum()
        hashes = sums[ends] - sums[ends - sets.counts]
        for column in (*sets.filters.view(np.int32).T, *sets.banned.T):
            hashes = _mix(hashes + column.astype(np.uint64))
        _, key_numbers = np.unique(keys, return_inverse=True)
        _, set_numbers = np.unique(hashes, return_inverse=True)
        return (key_numbers << 32) | set_numbers

    def select(self, indices: Ints) -> MaskedSoftmax:
        """Returns the mask of one pass of the head over the actions that have these indices."""
        return MaskedSoftmax(self._sets.select(indices))

    def score_states(self, states: Tensor, head: Head, targets: Tensor, indices: Ints) -> Tensor:
        """Returns `token_logprobs` with its third row, for the actions that have these indices."""
        weight, bias, transform, in_fp32, kept_rows = head
        mask = self.select(indices)
        return token_logprobs(
            states, weight, bias, targets, transform, in_fp32, kept_rows, mask=mask
        )

    def score_logits(self, logits: Tensor, actions: Ints, temperature: float) -> Tensor:
        """Returns [actions]: the log-probabilities within the sets, given all the logits."""
        transform = LogitTransform(temperature=temperature)
        sets = upload_sets(self._sets, logits, transform, uses_triton=False)
        return masked_forward_torch(logits, upload(actions, logits.device), sets, transform)[0]


def _mix(values: np.ndarray) -> np.ndarray:
    """Hashes integers to 64 bits, as SplitMix64 does."""
    mixed = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))
