"""One decode step, and the fixed buffers that it reads and writes."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_rl.kernels.decode_attention import PREFIX_GROUP_SIZE
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.model.forward import compiler_settings, compute_logits
from deepspeed_rl.model.layouts import DecodeLayout, PackedInputs
from deepspeed_rl.rollout.hybrid import graphs
from deepspeed_rl.rollout.hybrid.block_table import BlockTable
from deepspeed_rl.rollout.hybrid.radix_cache import find_shared_prefix
from deepspeed_rl.rollout.hybrid.sequence import Sequence
from deepspeed_rl.rollout.sampler_state import SamplerState

if TYPE_CHECKING:
    from deepspeed_rl.rollout.hybrid.routed_experts import RoutedExpertsRecorder


class DecodeBatch:
    """The buffers of one batch size. They never move, so a CUDA graph can record `step`.

    Attributes:
        outputs: The burst's token ids and log-probabilities, each [size, burst_steps]. The records
            of any sampling masks follow, and then with routing replay the routed experts. Both
            are [size, burst_steps, width].
        step_index: [1]. The column of `outputs` that the next step writes.
        prefix_lengths: [size]. The number of tokens that a row shares with its prefix group.
        prefix_groups: [groups, PREFIX_GROUP_SIZE]. The rows of each group, padded with -1. Both
            are None without cascade attention.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        block_table: BlockTable,
        size: int,
        burst_steps: int,
        experts_recorder: "RoutedExpertsRecorder | None",
        has_penalty: bool = False,
        use_compile: bool = False,
        mask_width: int | None = None,
    ) -> None:
        device = block_table.slots.device
        self.model = model
        self._block_table = block_table
        # These are plain functions, because a bound method would keep its batch in a cycle.
        self._prepare = DecodeBatch._mask_idle_rows
        self._finish = DecodeBatch._sample_and_record
        if use_compile:
            self._prepare = torch.compile(self._prepare, dynamic=True)
            self._finish = torch.compile(self._finish, dynamic=True)
        self._experts_recorder = experts_recorder
        penalty_ids = model.config.get_text_config().vocab_size if has_penalty else 0
        self.sampler = SamplerState(size, device, penalty_ids, mask_width)
        row_inputs = torch.zeros(3, size, dtype=torch.int64, device=device)
        self._kv_starts, self._state_slots, self._position_offsets = row_inputs

        self.step_index = torch.zeros(1, dtype=torch.int64, device=device)
        self._burst_steps = burst_steps
        self.outputs = [
            torch.zeros(size, burst_steps, dtype=torch.int64, device=device),
            torch.zeros(size, burst_steps, dtype=torch.float32, device=device),
        ]
        if mask_width:
            from deepspeed_rl.rollout.sampling_masks import create_record_buffer

            self.outputs.append(create_record_buffer(size, burst_steps, mask_width, device))
        if experts_recorder:
            shape = (size, burst_steps, experts_recorder.width)
            self.outputs.append(torch.zeros(shape, dtype=experts_recorder.dtype, device=device))

        self.prefix_lengths: Tensor | None = None
        self.prefix_groups: Tensor | None = None
        if active_paths().cascade_attention and graphs.can_capture(device):
            groups_shape = (max(2, size // 2), PREFIX_GROUP_SIZE)
            self.prefix_lengths = torch.zeros(size, dtype=torch.int64, device=device)
            self.prefix_groups = torch.full(groups_shape, -1, dtype=torch.int32, device=device)

    def step(self) -> None:
        """Runs the model on each row's last token, and samples the next. It stays on the device."""
        with compiler_settings():
            positions, kv_positions, state_slots = self._prepare(self)
        layout = DecodeLayout(
            self._block_table.slots,
            self._kv_starts,
            kv_positions,
            self.prefix_lengths,
            self.prefix_groups,
            state_slots,
        )
        logits = compute_logits(self.model, PackedInputs(self.sampler.token, positions, layout))
        # This stays outside the compiled code, which would copy the layers' experts one by one.
        routed_experts = self._experts_recorder.get_last_pass() if self._experts_recorder else None
        with compiler_settings():
            self._finish(self, logits, routed_experts)

    def _mask_idle_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each row's position for the model, its position in the KV, and its state slot."""
        position = self.sampler.position
        is_idle = position >= self.sampler.end_position
        # An idle row writes no KV at position -1, and writes its state to the unused slot 0.
        kv_positions = position.masked_fill(is_idle, -1)
        state_slots = self._state_slots.masked_fill(is_idle, 0)
        return position + self._position_offsets, kv_positions, state_slots

    def _sample_and_record(self, logits: Tensor, routed_experts: Tensor | None) -> None:
        results = self.sampler.sample_next(logits)
        if routed_experts is not None:
            results += (routed_experts,)
        for output, result in zip(self.outputs, results, strict=True):
            output.index_copy_(1, self.step_index, result[:, None])
        # The index wraps around, so after a whole burst it is ready for the next.
        self.step_index.add_(1).remainder_(self._burst_steps)

    def load(
        self, sequences: list[Sequence], previous: "DecodeBatch | None", kept_rows: list[int]
    ) -> None:
        """Assigns one row to each sequence, and leaves the other rows idle.

        Args:
            sequences: The new rows. Those that were in the last burst come first.
            previous: The batch of the last burst, which may be this one.
            kept_rows: The rows that the first of `sequences` had in `previous`.
        """
        self.step_index.zero_()
        added = [sequence.completion for sequence in sequences[len(kept_rows) :]]
        self.sampler.load(added, previous.sampler if previous else None, kept_rows)

        kv_starts = [self._block_table.starts[sequence] for sequence in sequences]
        state_slots = [sequence.state_slot for sequence in sequences]
        position_offsets = [sequence.position_offset or 0 for sequence in sequences]
        device = self._kv_starts.device
        num_rows = len(sequences)
        self._kv_starts[:num_rows] = upload(kv_starts, device)
        self._state_slots[:num_rows] = upload(state_slots, device)
        self._position_offsets[:num_rows] = upload(position_offsets, device)
        self._load_prefix_groups(sequences)

    def _load_prefix_groups(self, sequences: list[Sequence]) -> None:
        """Groups the rows that share a prefix, so that cascade attention reads its KV once."""
        if self.prefix_lengths is None or self.prefix_groups is None:
            return
        rows_by_prefix = defaultdict(list)
        for row, sequence in enumerate(sequences):
            prefix = find_shared_prefix(sequence.prefix_node, sequence.prefix_length)
            rows_by_prefix[prefix].append(row)

        lengths = np.zeros(self.prefix_lengths.shape, np.int64)
        groups = np.full(self.prefix_groups.shape, -1)
        num_groups = 0
        for (_, length), rows in rows_by_prefix.items():
            if length == 0:
                continue
            # The range stops early because a single leftover row has nothing to share.
            for start in range(0, len(rows) - 1, PREFIX_GROUP_SIZE):
                group = rows[start : start + PREFIX_GROUP_SIZE]
                groups[num_groups, : len(group)] = group
                lengths[group] = length
                num_groups += 1
        device = self.prefix_lengths.device
        self.prefix_lengths.copy_(upload(lengths, device))
        self.prefix_groups.copy_(upload(groups, device, torch.int32))
