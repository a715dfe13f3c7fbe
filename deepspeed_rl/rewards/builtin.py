"""Built-in rewards, as functions of text and of token tensors."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from ..kernels.last_number import Number, read_last_number
from ..kernels.token_match import contains_run


def answer_number(answer: Any) -> Number:
    """The last number in an answer, so GSM8K's worked solutions serve as they are."""
    if isinstance(answer, float):
        answer = f"{Decimal(repr(answer)):f}"  # never with an exponent
    number = read_last_number(str(answer).encode(errors="replace")) if isinstance(answer, str | int) else None
    if number is None:
        raise ValueError(f"last_number needs an answer that holds a number; got {answer!r:.80}")
    return number


def last_number(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """1.0 where a completion's last number equals its answer. A completion is text, or a list of messages."""
    texts = (c if isinstance(c, str) else c[-1]["content"] for c in completions)
    return [
        float(read_last_number(text.encode(errors="replace")) == answer_number(wanted))
        for text, wanted in zip(texts, answer, strict=True)
    ]


def gpu_reward_simple(ids: Tensor, gt_ids: Tensor | Sequence[int], eos_token_id: int | Sequence[int] | None) -> Tensor:
    """1.0 where the answer's tokens occur in a row before the response's first EOS; 0.0 for an empty answer.

    `ids` is [rows, tokens], or [tokens] for one response, which gives a scalar. `gt_ids` is one answer for all rows,
    or [rows, tokens], each right-padded with a negative id or EOS. The result lies on the device of `ids`.
    """
    answers = torch.as_tensor(gt_ids, dtype=torch.int64, device=ids.device)
    rows = torch.atleast_2d(ids)
    if ids.dim() not in (1, 2) or answers.shape[:-1] not in ((), (1,), (len(rows),)):
        raise ValueError(f"ids {tuple(ids.shape)} and gt_ids {tuple(answers.shape)} must be [rows, tokens] or [tokens]")
    eos = torch.as_tensor([] if eos_token_id is None else eos_token_id, dtype=torch.int64, device=ids.device).flatten()

    def lengths(tokens: Tensor) -> Tensor:
        return (((tokens[:, :, None] == eos).any(2) | (tokens < 0)).cumsum(1) == 0).sum(1)

    answers = torch.atleast_2d(answers).expand(len(rows), -1)
    return contains_run(rows, answers, lengths(rows), lengths(answers)).view(ids.shape[:-1])
