"""Runs the built-in rewards that compare a reply with its answer, as kernels on the token ids."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from deepspeed_rl.kernels.last_number import ByteTable, Number, match_last_number
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.text_match import (
    ANY_DIGITS,
    OTHER_BOX_MARKERS,
    MatchMode,
    find_fragments,
    match_text,
)
from deepspeed_rl.rewards import builtin
from deepspeed_rl.rewards.answers import (
    parse_answer_number,
    parse_kernel_answer,
    read_stored_number,
)
from deepspeed_rl.rewards.replies import TAG_FRAGMENTS, decode_full_reply, find_reply_prefix
from deepspeed_rl.rewards.scorer import Sample, Score, Scorer
from deepspeed_rl.self_test.probe import run_probes
from deepspeed_rl.self_test.rewards import list_reward_probes
from deepspeed_rl.tokenization.vocabulary import Vocabulary

KERNEL_REWARDS = ("last_number", "gsm8k", "exact_match", "contains", "boxed")

# A reply that misses in the kernel may still be right if it has one of these: a box with markup,
# a fraction, or a unit such as cm^2.
_DOUBTFUL_MISSES = {
    "last_number": (b"/", b"frac", b"^"),
    "gsm8k": (b"/", b"frac", b"^"),
    "boxed": (b"\\boxed{",),
}

# A kernel takes token ids [rows, tokens], lengths [rows], the byte table, and one answer for each
# row. It returns 1.0 or 0.0 for each row.
_MatchKernel = Callable[[Tensor, Tensor, ByteTable, Sequence[Any]], Tensor]


class KernelScorer(Scorer):
    """Scores one of `KERNEL_REWARDS` on the device, without decoding the replies.

    The function of the same name in builtin.py defines the score. It is called for the replies of
    which the kernel cannot be sure: those with thinking or <answer> tags, and doubtful misses.
    """

    def __init__(self, name: str, vocabulary: Vocabulary, device: torch.device) -> None:
        self.name = name
        self.check_answer = self._parse_answer
        self._vocabulary = vocabulary
        self._device = device
        self._byte_table: ByteTable | None = None
        self._kernel: _MatchKernel
        if name == "last_number":
            self._kernel = match_last_number
        else:
            self._kernel = functools.partial(match_text, cast(MatchMode, name))

    def start(self) -> None:
        if self._device.type == "cuda":
            run_probes(list_reward_probes(self.name), self._device)

    def close(self) -> None:
        self._byte_table = None

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        if self._byte_table is None:
            self._byte_table = ByteTable.from_pieces(
                self._vocabulary.list_token_bytes(), self._device
            )
        replies = (*self._upload_replies(samples), self._byte_table)
        answers = [self._parse_answer(sample.task.answer) for sample in samples]
        matches = self._kernel(*replies, answers)

        unread = [fragment.encode() for fragment in TAG_FRAGMENTS]
        if self.name == "boxed":
            unread += OTHER_BOX_MARKERS
        found = find_fragments(*replies, [*unread, *_DOUBTFUL_MISSES.get(self.name, ())])
        # One copy brings both results, since each would wait for the device.
        results = torch.column_stack((matches, found)).cpu()
        values = results[:, 0].tolist()
        is_unread = results[:, 1 : 1 + len(unread)].any(1).tolist()
        is_doubtful = results[:, 1 + len(unread) :].any(1).tolist()
        if self.name == "boxed":
            # Plain digits have no other reading, so their miss of a number is certain.
            is_plain = self._kernel(*replies, [ANY_DIGITS] * len(samples)).tolist()
            for index, parsed in enumerate(answers):
                is_doubtful[index] &= not (is_plain[index] and isinstance(parsed, Number))
        for index, sample in enumerate(samples):
            answer = sample.task.answer
            if self.name == "exact_match":
                answer = _get_typed_answer(sample)
                is_doubtful[index] = read_stored_number(answer) is not None
            may_be_right = is_doubtful[index] and not values[index]
            if may_be_right or is_unread[index] or find_reply_prefix(sample, self._vocabulary):
                reply = decode_full_reply(sample, self._vocabulary)
                values[index] = getattr(builtin, self.name)([reply], [answer])[0]
        return [Score(value, {}) for value in values]

    def _parse_answer(self, answer: object) -> bytes | Number:
        if self.name == "last_number":
            return parse_answer_number(answer)
        return parse_kernel_answer(cast(MatchMode, self.name), answer)

    def _upload_replies(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Returns the right-padded token ids, [rows, tokens], and their lengths, [rows]."""
        lengths = [len(sample.token_ids) for sample in samples]
        padded = np.zeros((len(samples), max(lengths)), np.int64)
        for row, sample in zip(padded, samples, strict=True):
            row[: len(sample.token_ids)] = sample.token_ids
        return upload(padded, self._device), upload(lengths, self._device)


def _get_typed_answer(sample: Sample) -> object:
    """Returns the answer as a number if the data stores it so. `Task.answer` has it as text."""
    stored = sample.task.stored_answer
    return sample.task.answer if read_stored_number(stored) is None else stored
