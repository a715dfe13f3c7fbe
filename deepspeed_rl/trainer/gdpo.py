"""Takes a group's summed rewards apart again, so that GDPO can standardize each one."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from deepspeed_rl.algorithms.advantages import overlong_penalty
from deepspeed_rl.algorithms.gdpo import RewardTerm, has_net_signal, sum_standardized
from deepspeed_rl.config.algorithm import AlgorithmSettings
from deepspeed_rl.types import Experience, Group, episode_reward

Episode = list[Experience]


def has_decoupled_signal(group: Group, epsilon: float) -> bool:
    """True if the rewards, without the overlong penalty, give any episode a real advantage."""
    return has_net_signal(_list_reward_terms(group), epsilon)


def compute_standardized_rewards(
    groups: Iterable[Group], settings: AlgorithmSettings, max_new_tokens: int
) -> Tensor:
    """Returns [episodes]: the weighted sums of the standardized rewards, group after group."""
    sums: list[float] = []
    for group in groups:
        terms = _list_reward_terms(group)
        if settings.overlong_penalty:
            terms.append(_build_overlong_term(group.episodes, settings, max_new_tokens))
        sums += sum_standardized(terms, settings.std_epsilon)
    return torch.tensor(sums, dtype=torch.float64)


def _list_reward_terms(group: Group) -> list[RewardTerm]:
    """Returns a term for each reward of the group's source, and one for the rest of the sums."""
    episodes = group.episodes
    totals = [episode_reward(episode) for episode in episodes]
    graded = {
        index: total
        for index, total in enumerate(totals)
        if total is not None and not episodes[index][-1].failure
    }
    # A reward that the workflow gave by itself can be compared only with the others' sums.
    if not graded or not all(episodes[index][-1].scores for index in graded):
        return [RewardTerm(1.0, totals)]

    terms = []
    weights = {label: weight for label, weight in group.task.reward.weights.items() if weight}
    for label, weight in weights.items():
        sign = math.copysign(1, weight)
        scores: list[float | None] = [None] * len(episodes)
        for index in graded:
            score = episodes[index][-1].scores[label]
            scores[index] = None if score is None else sign * score
        terms.append(RewardTerm(abs(weight), scores))
    terms.append(_build_rest_term(terms, graded, len(episodes)))

    # With `rl.reward_timeout_score`, a failed episode's sum may lie below all graded ones.
    lowest_total = min(graded.values())
    shortfalls: list[dict[int, float]] = [{} for _ in terms]
    for index, total in enumerate(totals):
        if total is not None and total < lowest_total:
            at_fault = _find_failed_reward(episodes[index], weights)
            shortfalls[at_fault][index] = (lowest_total - total) / terms[at_fault].weight
    return [_lower_failed(term, episodes, by) for term, by in zip(terms, shortfalls, strict=True)]


def _build_rest_term(
    terms: Sequence[RewardTerm], graded: Mapping[int, float], size: int
) -> RewardTerm:
    """Returns what an environment or a callback has added to the graded episodes' sums."""
    rests: list[float | None] = [None] * size
    magnitude = 0.0
    for index, total in graded.items():
        parts = [term.weight * (term.scores[index] or 0.0) for term in terms]
        rests[index] = total - math.fsum(parts)
        magnitude = max(magnitude, abs(total), *map(abs, parts))
    return RewardTerm(1.0, rests, magnitude)


def _find_failed_reward(episode: Episode, labels: Iterable[str]) -> int:
    """Returns the index of the first reward that failed on the episode, or -1 for the rest."""
    scores = episode[-1].scores
    return next((i for i, label in enumerate(labels) if math.isnan(scores.get(label) or 0)), -1)


def _build_overlong_term(
    episodes: Sequence[Episode], settings: AlgorithmSettings, max_new_tokens: int
) -> RewardTerm:
    buffer = settings.resolve_overlong_buffer(max_new_tokens)
    penalties: list[float | None] = []
    for episode in episodes:
        longest_turn = max(length for sequence in episode for length in sequence.turn_lengths)
        penalty = overlong_penalty(longest_turn, max_new_tokens, buffer)
        penalties.append(None if episode_reward(episode) is None else penalty)
    return _lower_failed(RewardTerm(settings.overlong_penalty, penalties), episodes, {})


def _lower_failed(
    term: RewardTerm, episodes: Sequence[Episode], shortfalls: Mapping[int, float]
) -> RewardTerm:
    """Gives each failed episode at most the worst graded score, minus its shortfall.

    Its sum then lies above no graded episode's, however the terms are scaled. The exception is a
    shortfall that pulls the mean down beside a None, which `lower_failed_advantages` corrects.
    """
    scores = list(term.scores)
    failed = [index for index, episode in enumerate(episodes) if episode[-1].failure]
    graded = [score for i, score in enumerate(scores) if score is not None and i not in failed]
    if not graded:
        return term
    for index in failed:
        worst = min(graded) - shortfalls.get(index, 0.0)
        own = scores[index]
        scores[index] = worst if own is None else min(own, worst)
    return term._replace(scores=scores)
