"""Runs bursts of decode steps. The device samples and stops rows by itself; the host looks once a burst."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model.arena import Arena
from ..model.forward import logits
from ..model.layouts import Decode, Packed, upload
from . import graphs
from .rows import Rows
from .scheduler import Sequence, remaining

GPU_BURST = 16


class _Batch:
    """One batch size: its buffers, and the step that a graph records."""

    def __init__(self, model: PreTrainedModel, slots: Tensor, size: int, burst: int) -> None:
        self.model, self.slots, device = model, slots, slots.device
        self.rows = Rows(size, device)
        self.starts = torch.zeros(size, dtype=torch.int64, device=device)
        self.turn = torch.zeros(1, dtype=torch.int64, device=device)
        self.tokens = torch.zeros(size, burst, dtype=torch.int64, device=device)
        self.logprobs = torch.zeros(size, burst, dtype=torch.float32, device=device)

    def step(self) -> None:
        rows = self.rows
        layout = Decode(self.slots, self.starts, rows.position.masked_fill(rows.position >= rows.end, -1))
        token, logprob = rows.draw(logits(self.model, Packed(rows.token, rows.position, layout)))
        self.tokens.index_copy_(1, self.turn, token[:, None])
        self.logprobs.index_copy_(1, self.turn, logprob[:, None])
        self.turn.add_(1).remainder_(self.tokens.shape[1])


class Decoder:
    """Keeps no request between bursts, so rows can come and go freely."""

    def __init__(self, model: PreTrainedModel, max_slots: int, use_graphs: bool, max_burst: int | None) -> None:
        """`max_slots` bounds the summed lengths of the rows."""
        self.model, self.device = model, model.device
        self.burst = min(GPU_BURST, max_burst or GPU_BURST) if graphs.can_capture(self.device) else 1
        self._recorder = graphs.Recorder() if use_graphs else None
        self._captured: dict[int, tuple[_Batch, graphs.Step]] = {}
        self._arena = Arena(4 * max_slots, self.device)
        self._slots = self._arena.bytes.view(torch.int32)

    def run(self, sequences: list[Sequence]) -> Iterator[tuple[list[int], list[float]]]:
        """New tokens and log-probabilities for each sequence. Those after its end are noise."""
        *starts, total = itertools.accumulate((len(s.slots) for s in sequences), initial=0)
        self._arena.back(4 * total)
        self._slots[:total] = upload(np.concatenate([s.slots for s in sequences]), self.device, torch.int32)
        batch, step = self._batch(len(sequences))
        batch.rows.load([s.completion for s in sequences])
        batch.starts[: len(starts)] = upload(starts, self.device)
        batch.turn.zero_()
        steps = min(self.burst, max(remaining(s.completion) for s in sequences))
        for _ in range(steps):
            step()
        tokens, logprobs = (x[: len(sequences), :steps].tolist() for x in (batch.tokens, batch.logprobs))
        return zip(tokens, logprobs, strict=True)

    def release(self) -> None:
        self._arena.release()

    def _batch(self, rows: int) -> tuple[_Batch, graphs.Step]:
        if self._recorder is None:
            batch = _Batch(self.model, self._slots, rows, self.burst)
            return batch, batch.step
        size = graphs.padded_size(rows)
        if size not in self._captured:
            batch = _Batch(self.model, self._slots, size, self.burst)  # all idle, so warming up writes no KV
            self._captured[size] = batch, self._recorder.capture(batch.step)
        return self._captured[size]
