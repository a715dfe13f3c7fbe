"""The floor's formula, which the dry run, the metrics and the benchmarks share.

A pass over many tokens is bound by its arithmetic. A decode step is bound by the bytes that it
reads, or by its products with the weights if those take longer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepspeed_rl.model.layouts import Ints, measure_common_prefix
from deepspeed_rl.speed.model_cost import AttentionCost, ModelCost
from deepspeed_rl.speed.rates import Rates

Floats = NDArray[np.float64]


class PassTokens(NamedTuple):
    """The tokens of a forward pass, as chunks that each continue a prefix."""

    starts: Ints  # The position of each chunk's first token.
    ends: Ints
    num_actions: int = 0  # Only these tokens go through the head.

    @property
    def num_tokens(self) -> int:
        return int((self.ends - self.starts).sum())


class Replies(NamedTuple):
    """Groups of replies that are decoded together. Those of a group share its prompt."""

    prompt_lengths: Ints  # [groups]
    groups: Ints  # [replies], each one's index into `prompt_lengths`
    lengths: Ints  # [replies]

    @property
    def prompts(self) -> PassTokens:
        return PassTokens(np.zeros_like(self.prompt_lengths), self.prompt_lengths)

    @property
    def sequences(self) -> PassTokens:
        """The pass that trains on them."""
        prompts = self.prompts
        starts = self.prompt_lengths[self.groups]
        return PassTokens(
            np.concatenate((prompts.starts, starts)),
            np.concatenate((prompts.ends, starts + self.lengths)),
            int(self.lengths.sum()),
        )

    def split_groups(self, size: int) -> "Replies":
        """Gives every `size` replies of a group a copy of its prompt. `groups` is sorted."""
        places = np.arange(len(self.groups)) - np.searchsorted(self.groups, self.groups)
        is_first = places % size == 0
        prompt_lengths = self.prompt_lengths[self.groups[is_first]]
        return Replies(prompt_lengths, is_first.cumsum() - 1, self.lengths)


def group_replies(lengths: Sequence[int], samples: int, prompt_length: int) -> Replies:
    """Gives every `samples` replies in turn one prompt."""
    groups = np.arange(len(lengths)) // samples
    return Replies(np.full(groups[-1] + 1, prompt_length), groups, np.array(lengths))


def find_distinct_tokens(sequences: Sequence[np.ndarray], num_actions: int = 0) -> PassTokens:
    """Returns the pass that computes each common prefix once."""
    ordered = sorted(sequences, key=np.ndarray.tobytes)
    starts = np.zeros(len(ordered), np.int64)
    starts[1:] = list(map(measure_common_prefix, ordered, ordered[1:]))
    return PassTokens(starts, np.array(list(map(len, ordered)), np.int64), num_actions)


def count_forward_flops(model: ModelCost, tokens: PassTokens) -> float:
    flops = model.token_flops * tokens.num_tokens + 2 * model.head_weights * tokens.num_actions
    for attention in model.attention:
        pairs = _count_pairs(tokens.ends, attention) - _count_pairs(tokens.starts, attention)
        flops += attention.pair_flops * float(pairs.sum())
    return flops


def count_training_flops(model: ModelCost, tokens: PassTokens) -> float:
    """The backward pass costs two forward passes, less the gradients of frozen weights."""
    frozen = (model.active_weights - model.trained_weights) * tokens.num_tokens
    if not model.trains_head:
        frozen += model.head_weights * tokens.num_actions
    return 3 * count_forward_flops(model, tokens) - 2 * frozen


def count_weight_bytes(model: ModelCost, tokens: float | Floats) -> Floats:
    """Returns what a pass over so many tokens reads. They choose their experts evenly."""
    touched_share = 1 - np.power(1 - model.chosen_share, tokens)
    return np.asarray(model.dense_bytes + touched_share * model.expert_bytes, np.float64)


def compute_decode_seconds(
    model: ModelCost, replies: Replies, rates: Rates, copies: int = 1
) -> float:
    """Returns the floor of decoding all replies at once.

    Args:
        copies: So many batches like this one share each reading of the weights, as with tensor
            parallelism or stale groups. The result is this batch's part of their time.
    """
    rows = _sum_running(replies.lengths)
    moved = count_weight_bytes(model, copies * rows) / copies
    moved += 2 * model.state_bytes * rows
    for attention in model.attention:
        moved += attention.kv_bytes * count_cached_tokens(replies, attention.window)
    flops = (model.token_flops + 2 * model.head_weights) * rows
    return float(np.maximum(moved / rates.bandwidth, flops / rates.flops).sum())


def _count_pairs(lengths: Ints, attention: AttentionCost) -> Floats:
    """Returns the pairs of a query and a key in causal sequences of these lengths."""
    seen = np.minimum(lengths, float(attention.window))
    return seen * (lengths - seen / 2)


def _sum_running(lengths: Ints, values: Ints | None = None) -> Floats:
    """Returns, for each decode step, the number of rows that run in it, or their values' sum."""
    ending = np.bincount(lengths, values)[1:]
    return ending[::-1].cumsum(dtype=np.float64)[::-1]


def count_cached_tokens(replies: Replies, window: float) -> Floats:
    """Returns the distinct tokens that each decode step attends to."""
    rows = _sum_running(replies.lengths)
    steps = np.arange(len(rows))
    group_lengths = np.zeros_like(replies.prompt_lengths)
    np.maximum.at(group_lengths, replies.groups, replies.lengths)
    if window >= len(steps) + replies.prompt_lengths.max(initial=0):
        return rows * steps + _sum_running(group_lengths, replies.prompt_lengths)

    tokens = rows * np.minimum(steps, window)
    # A prompt leaves the window as its replies grow.
    for prompt_length, length in zip(replies.prompt_lengths, group_lengths, strict=True):
        early_steps = steps[: min(length, int(window))]
        tokens[: len(early_steps)] += np.minimum(prompt_length, window - early_steps)
    return tokens
