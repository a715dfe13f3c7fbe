"""The module that DeepSpeed trains: token sequences in, the log-probabilities of their actions out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..kernels.logprobs import LogitTransform, token_logprobs
from .attention import PACKED, stock_attention
from .forward import hidden_states, logit_transform, plain_logits
from .layouts import Ints, share_prefixes, upload
from .twin import replicate


class Row(NamedTuple):
    """The first token is never an action."""

    tokens: Ints
    action_mask: NDArray[np.bool_]


class _LogProbHead(nn.Module):
    """Shares the head's parameters, so that ZeRO-3 gathers them around this forward."""

    def __init__(self, head: nn.Linear, transform: LogitTransform) -> None:
        super().__init__()
        self.weight, self.bias, self.transform = head.weight, head.bias, transform

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return token_logprobs(hidden, self.weight, self.bias, targets, self.transform)


class Policy(nn.Module):
    """Shares `model`'s parameters and nothing else, so the model keeps its attention, its mode and its hooks."""

    def __init__(self, model: PreTrainedModel, temperature: float, is_packed: bool = True) -> None:
        super().__init__()
        self.model = replicate(model, PACKED if is_packed else stock_attention(model))
        self.temperature, self.is_packed = temperature, is_packed
        if is_packed:
            self.head = _LogProbHead(self.model.get_output_embeddings(), logit_transform(model, temperature))

    def train(self, mode: bool = True) -> "Policy":
        """The model stays in eval mode: with dropout, it would not be the one that sampled."""
        self.training = mode
        return self

    def forward(self, rows: Sequence[Row], device: torch.device) -> Tensor:
        """One value for each action, row after row."""
        return self._packed(rows, device) if self.is_packed else self._padded(rows, device)

    def _padded(self, rows: Sequence[Row], device: torch.device) -> Tensor:
        """The fallback: the model's own forward. No token sees the padding, which lies on the right."""
        shape = len(rows), max(len(row.tokens) for row in rows)
        ids, is_action = np.zeros(shape, np.int64), np.zeros(shape, np.bool_)
        for i, (tokens, action_mask) in enumerate(rows):
            ids[i, : len(tokens)], is_action[i, : len(tokens)] = tokens, action_mask
        logits = plain_logits(self.model, upload(ids[:, :-1].copy(), device))
        logits = logits.flatten(0, 1).index_select(0, upload(np.flatnonzero(is_action[:, 1:]), device))
        return -F.cross_entropy(logits.float() / self.temperature, upload(ids[is_action], device), reduction="none")

    def _packed(self, rows: Sequence[Row], device: torch.device) -> Tensor:
        packed, places = share_prefixes([row.tokens[:-1] for row in rows], device)
        before = np.concatenate([place[row.action_mask[1:]] for row, place in zip(rows, places, strict=True)])
        targets = np.concatenate([row.tokens[row.action_mask] for row in rows])
        # Samples that begin alike ask the head the same question.
        _, first, repeats = np.unique(before << 32 | targets, return_index=True, return_inverse=True)
        hidden = hidden_states(self.model, packed).index_select(0, upload(before[first], device))
        logprobs = self.head(hidden, upload(targets[first], device))
        return logprobs.index_select(0, upload(repeats, device))
