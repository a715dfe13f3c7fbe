"""The stored form of sampling masks: for each sampled token, the tokens that the sampler kept.

It is a run of int32 values, with one entry for each token:

    ~position, token, top, dropped, *ids

`top` is LISTED if the ids are the set. Otherwise the set was the `top` likeliest tokens, and the
ids are those that were banned. `dropped` has the bits of an fp32 value: minus the log of the set's
probability, or NaN if that is unknown.

Only an entry's first value is negative, so entries are found without a loop, and two runs can be
joined. An entry names its token and that token's position, which shows whether a workflow has
edited the sequence since.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepspeed_rl.kernels.sampling_mask import DROPPED, HEADER_SIZE, POSITION, SIZE, TOKEN
from deepspeed_rl.rollout.base import MAX_EOS_IDS, Completion

LISTED = 0
ALL_TOKENS = 2**31 - 1
_FIRST_ID = HEADER_SIZE + MAX_EOS_IDS
_NAN_BITS = 0x7FC00000


def create_record_buffer(rows: int, steps: int, width: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, steps, _FIRST_ID + width, dtype=torch.int32, device=device)


def forget_probability(records: Tensor, is_unknown: Tensor) -> None:
    """Marks, in place, the rows whose sets have an unknown probability."""
    records[:, DROPPED] = records[:, DROPPED].masked_fill(is_unknown, _NAN_BITS)


class MaskEncoder:
    """Converts the sampler's records of some decode steps, [rows, steps, columns], all at once."""

    def __init__(self, records: np.ndarray) -> None:
        self._steps = records.shape[1]
        records = records.reshape(-1, records.shape[2])
        sizes = records[:, SIZE]
        is_listed = (sizes > 0) & (sizes <= records.shape[1] - _FIRST_ID)
        counts = sizes * is_listed
        words = records[:, : _FIRST_ID + counts.max()].copy()
        words[:, POSITION] = ~words[:, POSITION]
        words[:, SIZE] = np.where(is_listed, LISTED, np.where(sizes > 0, sizes, ALL_TOKENS))
        # Rounding can leave a value just below 0, whose sign would look like the start of an entry.
        words[:, DROPPED] &= 0x7FFFFFFF

        is_stored = np.arange(words.shape[1]) < _FIRST_ID + counts[:, None]
        has_ban = words[:, HEADER_SIZE:_FIRST_ID] >= 0
        is_stored[:, HEADER_SIZE:_FIRST_ID] = has_ban & ~is_listed[:, None]
        self._data = words[is_stored].tobytes()
        self._offsets = [0, *(is_stored.sum(1).cumsum() * words.itemsize).tolist()]

    def append(self, completion: Completion, row: int, num_tokens: int) -> None:
        """Gives a request the masks of the first tokens of its row. A greedy one has none."""
        if completion.sampling.temperature > 0:
            first = row * self._steps
            start = self._offsets[first]
            completion.sampling_masks += self._data[start : self._offsets[first + num_tokens]]


class MaskEntries(NamedTuple):
    """Decoded masks. Each array but `ids` is [entries]."""

    positions: NDArray[np.int32]
    tops: NDArray[np.int32]
    log_masses: NDArray[np.float32]
    counts: NDArray[np.int64]  # The number of an entry's ids.
    ids: NDArray[np.int32]  # Those of all entries, end to end.


def decode_masks(data: bytes, tokens: np.ndarray, action_mask: np.ndarray) -> MaskEntries:
    """Returns the entries that belong to the actions of this sequence, in their order.

    If any token is not where it was sampled, there are none. The rest may have moved too, and then
    those that still match do so by chance, as within a run of equal tokens.
    """
    words = np.frombuffer(data, np.int32, count=len(data) // 4)
    starts = np.flatnonzero(words < 0)
    lengths = np.diff(starts, append=len(words))
    positions = ~words[starts]
    is_used = (lengths >= HEADER_SIZE) & (positions < len(tokens))
    is_used[1:] &= positions[1:] > np.maximum.accumulate(positions)[:-1]
    used = positions[is_used]
    is_unedited = np.array_equal(tokens[used], words[starts[is_used] + TOKEN])
    is_used[is_used] = action_mask[used] & is_unedited

    starts = starts[is_used]
    counts = lengths[is_used] - HEADER_SIZE
    first_ids = starts + HEADER_SIZE - (counts.cumsum() - counts)
    ids = words[np.repeat(first_ids, counts) + np.arange(counts.sum())]
    log_masses = -words[starts + DROPPED].view(np.float32)
    return MaskEntries(positions[is_used], words[starts + SIZE], log_masses, counts, ids)
