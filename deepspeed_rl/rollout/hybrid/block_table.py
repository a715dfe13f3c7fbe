"""The block table: each running sequence's list of KV slots, on the device."""

import numpy as np
import torch

from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.memory.arena import Arena
from deepspeed_rl.rollout.hybrid.radix_cache import empty_slots
from deepspeed_rl.rollout.hybrid.sequence import Sequence

ENTRY_BYTES = torch.int32.itemsize


class BlockTable:
    """One flat table, in which each sequence reserves a range for its greatest length.

    A burst therefore uploads only the slots that it adds. The table is compacted when more than
    half of it belongs to sequences that have left.

    Attributes:
        slots: [size] int32. Token `i` of a sequence has its KV in `slots[starts[sequence] + i]`.
        starts: The index at which each sequence's range begins.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        """`size` bounds the summed lengths of the sequences that run together."""
        self._arena = Arena(ENTRY_BYTES * size, device)
        self.slots = self._arena.bytes.view(torch.int32)
        self.starts: dict[Sequence, int] = {}
        self._num_uploaded: dict[Sequence, int] = {}
        self._end = 0

    def set_sequences(self, sequences: list[Sequence]) -> None:
        """Reserves a range for each new sequence, and forgets those that are not listed."""
        added = _sum_lengths([sequence for sequence in sequences if sequence not in self.starts])
        if added and self._end + added > min(len(self.slots), 2 * _sum_lengths(sequences)):
            self._clear()

        starts = {}
        num_uploaded = {}
        for sequence in sequences:
            if sequence in self.starts:
                starts[sequence] = self.starts[sequence]
                num_uploaded[sequence] = self._num_uploaded[sequence]
            else:
                starts[sequence] = self._end
                num_uploaded[sequence] = 0
                self._end += sequence.completion.max_kv_tokens
        self.starts = starts
        self._num_uploaded = num_uploaded
        self._arena.map(ENTRY_BYTES * self._end)

    def upload_new_slots(self) -> None:
        """Writes the slots that the sequences have gained since the last call, in one scatter."""
        new_slots = empty_slots()
        # A sequence's offset leads from an index in `new_slots` to the index in the table.
        offsets = []
        counts = []
        for sequence, num_uploaded in self._num_uploaded.items():
            if len(sequence.slots) == num_uploaded:
                continue
            offsets.append(self.starts[sequence] + num_uploaded - len(new_slots))
            counts.append(len(sequence.slots) - num_uploaded)
            new_slots += sequence.slots[num_uploaded:]
            self._num_uploaded[sequence] = len(sequence.slots)
        if not new_slots:
            return
        device = self.slots.device
        indices = upload(np.repeat(offsets, counts) + np.arange(len(new_slots)), device)
        values = upload(np.asarray(new_slots), device, torch.int32)
        self.slots.index_copy_(0, indices, values)

    def release(self) -> None:
        """Forgets all sequences, and frees the table's memory."""
        self._clear()
        self._arena.unmap()

    def _clear(self) -> None:
        self.starts = {}
        self._num_uploaded = {}
        self._end = 0


def _sum_lengths(sequences: list[Sequence]) -> int:
    return sum(sequence.completion.max_kv_tokens for sequence in sequences)
