"""Each row's sampling settings and progress, as the tensors that the sampler kernel reads."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.sampler import sample
from deepspeed_rl.rollout.base import MAX_EOS_IDS, Completion

NUM_INT_FIELDS = 6
# These are the temperature, top_p, min_p and repetition penalty of an idle row.
IDLE_FLOATS = (1.0, 1.0, 0.0, 1.0)
# A row has its EOS ids, the ids that it bans once it may end, and those that it bans before.
NUM_ID_LISTS = 3


def has_repetition_penalty(completions: Iterable[Completion]) -> bool:
    return any(completion.sampling.repetition_penalty != 1 for completion in completions)


class SamplerState:
    """Buffers that never move, so that a CUDA graph can use them. Most are [size].

    Args:
        size: The number of rows.
        device: The device of the buffers.
        penalty_ids: The vocabulary's size if any row has a repetition penalty, and otherwise 0.
        mask_width: If set, sampling masks are recorded, each with up to this many ids.

    Attributes:
        token: The row's last token.
        position: The index of that token in its sequence.
        end_position: The row is idle once `position` reaches this.
        eos_ids: [size, MAX_EOS_IDS], padded with -1.
        is_seen: [size, penalty_ids], or None. True for each token in the row's sequence.
    """

    def __init__(
        self, size: int, device: torch.device, penalty_ids: int = 0, mask_width: int | None = None
    ) -> None:
        self._sample: Callable[..., tuple[Tensor, ...]] = sample
        if mask_width:
            from deepspeed_rl.kernels.sampling_mask import sample_with_mask

            self._sample = functools.partial(sample_with_mask, width=mask_width)
        ints = torch.zeros(NUM_INT_FIELDS, size, dtype=torch.int64, device=device)
        floats = torch.ones(len(IDLE_FLOATS), size, dtype=torch.float32, device=device)
        ids = torch.full((size, NUM_ID_LISTS, MAX_EOS_IDS), -1, device=device)
        self.eos_ids, self._late_bans, self._early_bans = ids.unbind(1)
        self._ints = ints
        self.token, self.position, self.end_position = ints[:3]
        self.temperature, self.top_p, self.min_p, self._penalty = floats
        # These views have one row for each row of the batch, so three copies load everything.
        self._buffers = (ints.T, floats.T, ids)
        self.is_seen: Tensor | None = None
        if penalty_ids:
            self.is_seen = torch.zeros(size, penalty_ids, dtype=torch.bool, device=device)

    def load(
        self,
        added: Sequence[Completion],
        previous: "SamplerState | None" = None,
        kept_rows: Sequence[int] = (),
    ) -> None:
        """Fills the rows: first the kept ones, then the added ones. The rest are idle.

        Args:
            added: The requests that start decoding.
            previous: The state of the last burst, which may be this one.
            kept_rows: The rows of `previous` that go on. They are copied on the device, because
                the host may not have read their latest tokens yet.
        """
        device = self.token.device
        num_kept = len(kept_rows)
        host_values = _make_rows(added, len(self.token) - num_kept)
        if previous and kept_rows:
            row_indices = upload(kept_rows, device)
            for buffer, source in zip(self._buffers, previous._buffers, strict=True):
                buffer[:num_kept] = source[row_indices]
        for buffer, values in zip(self._buffers, host_values, strict=True):
            buffer[num_kept:] = upload(values, device, buffer.dtype)
        if self.is_seen is None:
            return
        # Without that buffer in `previous`, no kept row has a penalty.
        if previous and kept_rows and previous.is_seen is not None:
            self.is_seen[:num_kept] = previous.is_seen[row_indices]
        self.is_seen[num_kept:] = False
        for row, completion in enumerate(added, num_kept):
            token_ids = upload(completion.prompt_ids + completion.generated_ids, device)
            self.is_seen[row].index_fill_(0, token_ids, True)

    def sample_next(self, logits: Tensor) -> tuple[Tensor, ...]:
        """Samples a token for every row, and advances the rows that are not idle, without waiting.

        Args:
            logits: [size, vocab_size].

        Returns:
            The token ids and their log-probabilities, each [size]. With `mask_width`, the records
            of kernels/sampling_mask.py follow.
        """
        # The compiler cannot write to a tensor that it is also given views of, such as `token`.
        _, position, end_position, min_eos_position, seed, top_k = self._ints
        may_end = position >= min_eos_position
        banned_ids = torch.where(may_end[:, None], self._late_bans, self._early_bans)
        settings = (seed, position, self.temperature, top_k, self.top_p, banned_ids, self.min_p)
        if self.is_seen is None:
            token, logprob, *records = self._sample(logits, *settings)
        else:
            unpenalized, logprob = sample(logits, *settings)
            token, _, *records = self._sample(self._apply_penalty(logits, self.is_seen), *settings)
            if records:
                from deepspeed_rl.rollout.sampling_masks import forget_probability

                # That of the second draw includes the penalty.
                forget_probability(records[0], self._penalty != 1)
            self.is_seen.scatter_(1, token[:, None], True)
            # The trainer's log-probabilities have no penalty. The first draw gives their scale.
            chosen, other = logits.gather(1, torch.stack((token, unpenalized), 1)).float().unbind(1)
            logprob = logprob + (chosen - other) / self.temperature.where(self.temperature > 0, 1.0)
        position = position + (position < end_position)
        is_eos = (token[:, None] == self.eos_ids).any(1)
        self._ints[:3] = torch.stack((token, position, torch.where(is_eos, position, end_position)))
        return token, logprob, *records

    def _apply_penalty(self, logits: Tensor, is_seen: Tensor) -> Tensor:
        penalty = self._penalty[:, None]
        factors = torch.where(logits < 0, penalty, 1 / penalty).masked_fill_(~is_seen, 1.0)
        return factors.mul_(logits).to(logits.dtype)


def _make_rows(
    completions: Sequence[Completion], num_rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the integers, the floats and the id lists of the requests' rows and of idle ones."""
    ints = np.zeros((num_rows, NUM_INT_FIELDS), np.int64)
    floats = np.tile(IDLE_FLOATS, (num_rows, 1))
    ids = np.full((num_rows, NUM_ID_LISTS, MAX_EOS_IDS), -1)
    for row, completion in enumerate(completions):
        sampling = completion.sampling
        token = (completion.generated_ids or completion.prompt_ids)[-1]
        position = completion.num_tokens - 1
        end_position = position + completion.num_remaining_tokens
        min_eos_position = len(completion.prompt_ids) - 1 + sampling.min_new_tokens
        seed = sampling.seed or 0
        ints[row] = (token, position, end_position, min_eos_position, seed, sampling.top_k)
        floats[row] = (
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
        )
        eos_ids = sampling.eos_token_ids or ()
        ids[row, 0, : len(eos_ids)] = eos_ids
        if sampling.suppress_tokens:
            ids[row, 1, : len(sampling.suppress_tokens)] = sampling.suppress_tokens
        if sampling.min_new_tokens:
            early_bans = [*eos_ids, *sampling.suppress_tokens]
            ids[row, 2, : len(early_bans)] = early_bans
    return ints, floats, ids
