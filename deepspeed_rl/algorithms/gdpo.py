"""GDPO's first half: each reward is standardized within its group, and the results are summed.

`decoupled_advantages` in advantages.py then scales these sums over the whole step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# A difference that is at most this share of the numbers behind it is a rounding error.
_ROUNDING = 1e-12
# Rewards that cancel leave about epsilon / std of their size. Up to this share, that is no signal.
_MIN_SIGNAL = 0.01


class RewardTerm(NamedTuple):
    """One reward's part in one group.

    Attributes:
        weight: It is above 0. The sign of a negative weight goes into `scores`.
        scores: One for each episode, or None where the reward does not apply. Higher is better.
        magnitude: If the scores are differences, the size of the numbers that were subtracted.
    """

    weight: float
    scores: Sequence[float | None]
    magnitude: float = 0.0


def sum_standardized(terms: Sequence[RewardTerm], epsilon: float) -> list[float]:
    """Returns each episode's weighted sum of standardized scores. There is at least one term.

    A sum is exactly 0 where only rounding errors remain, so that it needs no forward pass.
    """
    columns = [_standardize(term, epsilon) for term in terms]
    sums = []
    for parts in zip(*columns, strict=True):
        total = math.fsum(parts)
        has_cancelled = abs(total) <= _ROUNDING * max(map(abs, parts))
        sums.append(0.0 if has_cancelled else total)
    return sums


def has_net_signal(terms: Sequence[RewardTerm], epsilon: float) -> bool:
    """True if the standardized scores are not all 0, and do not cancel in every episode."""
    columns = [_standardize(term, epsilon) for term in terms]
    return any(
        abs(math.fsum(parts)) > _MIN_SIGNAL * max(map(abs, parts))
        for parts in zip(*columns, strict=True)
    )


def _standardize(term: RewardTerm, epsilon: float) -> list[float]:
    """Returns the standardized scores times the weight. A None is left out, and becomes 0."""
    known = [score for score in term.scores if score is not None]
    if len(known) < 2:
        return [0.0] * len(term.scores)
    mean = math.fsum(known) / len(known)
    noise = _ROUNDING * max(term.magnitude, *map(abs, known))
    std = math.hypot(*(score - mean for score in known)) / math.sqrt(len(known) - 1)
    standardized = []
    for score in term.scores:
        if score is None or abs(score - mean) <= noise:
            standardized.append(0.0)
        else:
            standardized.append(term.weight * (score - mean) / (std + epsilon))
    return standardized
