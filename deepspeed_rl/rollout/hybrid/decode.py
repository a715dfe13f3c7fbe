"""Runs bursts of decode steps, like vLLM's multi-step scheduling.

The device samples and stops rows by itself, so the host reads results only once a burst.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.rollout.hybrid import graphs
from deepspeed_rl.rollout.hybrid.block_table import BlockTable
from deepspeed_rl.rollout.hybrid.decode_batch import DecodeBatch
from deepspeed_rl.rollout.hybrid.sequence import Sequence
from deepspeed_rl.rollout.sampler_state import has_repetition_penalty

if TYPE_CHECKING:
    from deepspeed_rl.rollout.hybrid.routed_experts import RoutedExpertsRecorder
    from deepspeed_rl.rollout.sampling_masks import MaskEncoder

GPU_BURST_STEPS = 8


class Burst:
    """Decode steps in flight. Their outputs are copied to the host as soon as the device has them.

    Attributes:
        num_prefill_passes: With routing replay, the prefill passes that were queued before it.
    """

    def __init__(
        self,
        sequences: list[Sequence],
        num_steps: int,
        outputs: list[Tensor],
        num_prefill_passes: int,
        has_masks: bool = False,
    ) -> None:
        self.sequences = sequences
        self.num_steps = num_steps
        self.num_prefill_passes = num_prefill_passes
        num_rows = len(sequences)
        self._host_outputs = [
            output[:num_rows, :num_steps].to("cpu", non_blocking=True, copy=True)
            for output in outputs
        ]
        self._mask_records = self._host_outputs.pop(2) if has_masks else None
        self._copied_event = None
        if outputs[0].is_cuda:
            self._copied_event = torch.cuda.current_stream().record_event()
        for sequence in sequences:
            sequence.device_length += num_steps

    def read(self) -> Iterator[tuple[Sequence, list[int], list[float], np.ndarray | None]]:
        """Waits for the device.

        Returns:
            Each sequence with its token ids, its log-probabilities and, with routing replay, its
            routed experts as [steps, width]. Values after a sequence's end mean nothing.
        """
        if self._copied_event:
            self._copied_event.synchronize()
        token_ids, logprobs, *optional = self._host_outputs
        routed_experts = optional[0].numpy() if optional else [None] * len(token_ids)
        return zip(
            self.sequences, token_ids.tolist(), logprobs.tolist(), routed_experts, strict=True
        )

    def read_sampling_masks(self) -> "MaskEncoder | None":
        """Returns the rows' masks, if they were recorded. Call it after `read`."""
        if self._mask_records is None:
            return None
        from deepspeed_rl.rollout.sampling_masks import MaskEncoder

        return MaskEncoder(self._mask_records.numpy())


class Decoder:
    """Queues bursts on the device.

    Each row's last token and position stay on the device, so a burst can start before the host has
    read the one before it.

    Attributes:
        burst_steps: The most decode steps in one burst.
        overlaps_bursts: True if the next burst should be queued before the last one is read.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        block_table_size: int,
        use_graphs: bool,
        max_burst_steps: int | None,
        experts_recorder: "RoutedExpertsRecorder | None",
        use_compile: bool,
        mask_width: int | None = None,
    ) -> None:
        is_gpu = graphs.can_capture(model.device)
        self.burst_steps = 1
        if is_gpu:
            self.burst_steps = min(GPU_BURST_STEPS, max_burst_steps or GPU_BURST_STEPS)
        self.overlaps_bursts = is_gpu and active_paths().overlapped_bursts
        self._model = model
        self._mask_width = mask_width
        self._use_compile = use_compile
        self._experts_recorder = experts_recorder
        self._graph_recorder = graphs.GraphRecorder() if use_graphs else None
        self._block_table = BlockTable(block_table_size, model.device)
        # Each padded batch size, with and without a repetition penalty, has its buffers and the
        # function that replays its graph.
        self._captured: dict[tuple[int, bool], tuple[DecodeBatch, graphs.DecodeStep]] = {}
        # These are the batch of the last burst, and its sequences by row.
        self._current: tuple[DecodeBatch, graphs.DecodeStep] | None = None
        self._sequences: list[Sequence] = []

    def start(self, sequences: list[Sequence]) -> Burst:
        """Queues a burst without waiting. Sequences that were in the last burst must come first."""
        if self._current is None or sequences != self._sequences:
            self._current = self._load_batch(sequences)
        batch, step = self._current
        self._block_table.upload_new_slots()
        num_steps = self._count_steps(sequences)
        for _ in range(num_steps):
            step()
        recorder = self._experts_recorder
        num_prefill_passes = recorder.num_prefill_passes if recorder else 0
        return Burst(
            sequences, num_steps, batch.outputs, num_prefill_passes, bool(self._mask_width)
        )

    def release(self) -> None:
        """Forgets the sequences, and frees the block table. The graphs stay valid."""
        self._sequences = []
        self._current = None
        self._block_table.release()

    def _count_steps(self, sequences: list[Sequence]) -> int:
        """A burst is short only if it takes all its sequences to their greatest length."""
        most_remaining = 0
        for sequence in sequences:
            most_remaining = max(most_remaining, sequence.max_length - sequence.device_length)
            if most_remaining >= self.burst_steps:
                return self.burst_steps
        return most_remaining

    def _load_batch(self, sequences: list[Sequence]) -> tuple[DecodeBatch, graphs.DecodeStep]:
        self._block_table.set_sequences(sequences)
        has_penalty = has_repetition_penalty(sequence.completion for sequence in sequences)
        batch, step = self._get_batch(len(sequences), has_penalty)
        previous_batch = self._current[0] if self._current else None
        previous_rows = {sequence: row for row, sequence in enumerate(self._sequences)}
        kept_rows = [previous_rows[sequence] for sequence in sequences if sequence in previous_rows]
        batch.load(sequences, previous_batch, kept_rows)
        self._sequences = sequences
        return batch, step

    def _get_batch(self, num_rows: int, has_penalty: bool) -> tuple[DecodeBatch, graphs.DecodeStep]:
        """Returns buffers for at least `num_rows` rows, and the function that runs one step."""
        if self._graph_recorder is None:
            batch = self._create_batch(num_rows, has_penalty)
            return batch, batch.step
        size = graphs.pad_batch_size(num_rows)
        if (size, has_penalty) not in self._captured:
            # All rows of a new batch are idle, so warming up the graph writes no KV.
            batch = self._create_batch(size, has_penalty)
            self._captured[size, has_penalty] = (batch, self._graph_recorder.capture(batch.step))
        return self._captured[size, has_penalty]

    def _create_batch(self, size: int, has_penalty: bool) -> DecodeBatch:
        return DecodeBatch(
            self._model,
            self._block_table,
            size,
            self.burst_steps,
            self._experts_recorder,
            has_penalty,
            self._use_compile,
            self._mask_width,
        )
