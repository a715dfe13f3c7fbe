"""Computes the metrics of an evaluation.

A sample that timed out or failed counts as wrong, so that losing samples cannot raise a score.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from deepspeed_rl.config.settings import EvalSettings
from deepspeed_rl.errors import warn_once
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.monitoring.metrics import average_experience_metrics, count_timeouts
from deepspeed_rl.types import Experience, Group, episode_reward
from deepspeed_rl.workflows.sources import Source

# The weighted sum of a sample's scores has this label.
TOTAL = ""
# A weighted sum may fall short of `pass_reward` through rounding alone.
_PASS_TOLERANCE = 1e-9

# These are one sample's scores by label. NaN marks a score that timed out or failed.
SampleScores = dict[str, float]


class _ScoredGroup(NamedTuple):
    group: Group
    samples: list[SampleScores]
    # The scores that decide which samples pass. A sample whose reward does not apply has none.
    deciding_scores: list[float]


def estimate_pass_at_k(k: int, num_samples: int, num_passed: int) -> float:
    """Returns the probability that k samples, drawn without replacement, include a passing one."""
    return 1 - math.comb(num_samples - num_passed, k) / math.comb(num_samples, k)


def compute_eval_metrics(
    groups: Sequence[Group], sources: Sequence[Source], settings: EvalSettings
) -> Metrics:
    """Returns the `eval/` metrics: overall, and for each named source and evaluation set.

    Args:
        groups: One group for each evaluation task, in the order of the sources and their sets.
        sources: The run's sources of tasks.
        settings: The value of `rl.eval`.
    """
    scored_groups = [_score_group(group, sources[group.source], settings) for group in groups]
    metrics = _summarize_groups(scored_groups, "eval/", settings)
    metrics["eval/failed"] = sum(not group.status.ok for group in groups)
    metrics["eval/timeouts"] = count_timeouts(groups)
    for name, subset in _split_by_name(scored_groups, sources).items():
        metrics |= _summarize_groups(subset, f"eval/{name}/", settings)
        metrics[f"eval/{name}/groups"] = len(subset)
    return metrics


def _read_episode_scores(episode: list[Experience], weights: Mapping[str, float]) -> SampleScores:
    last = episode[-1]
    if last.failure and not last.scores:
        return dict.fromkeys([TOTAL, *weights], math.nan)
    scores = {label: score for label, score in last.scores.items() if score is not None}
    total = episode_reward(episode)
    # A failed sample's reward only ranks it in training, and may be that of a right reply.
    if any(math.isnan(score) and weights.get(label, 1) for label, score in scores.items()):
        scores[TOTAL] = math.nan
    elif total is not None:
        scores[TOTAL] = total
    return scores


def _read_group_scores(group: Group, source: Source, group_size: int) -> list[SampleScores]:
    weights = source.reward.weights if source.reward else {}
    if not group.status.ok:
        return [dict.fromkeys([TOTAL, *weights], math.nan)] * group_size
    samples = [_read_episode_scores(episode, weights) for episode in group.episodes]
    has_total = [TOTAL in scores for scores in samples]
    if any(has_total) and not all(has_total):
        warn_once(
            "In evaluation, some samples of a prompt got the reward None and others did not. They "
            "are left out of eval/reward, which flatters it if they were wrong. Return 0 for those."
        )
    return samples


def _choose_pass_label(samples: list[SampleScores], source: Source, settings: EvalSettings) -> str:
    """Returns the first name in `pass_on` that applies to a group, or TOTAL for another source."""
    labels = source.reward.weights if source.reward else {}
    names = [name for name in settings.pass_on_names if name in labels] or [TOTAL]
    # One data set may hold several kinds of rows, each with None from the others' rewards. A sample
    # whose workflow has failed has NaN from all of them, so it does not show which one applies.
    graded = [scores for scores in samples if not all(map(math.isnan, scores.values()))] or samples
    return next((name for name in names if any(name in scores for scores in graded)), names[0])


def _score_group(group: Group, source: Source, settings: EvalSettings) -> _ScoredGroup:
    samples = _read_group_scores(group, source, settings.sampling.n_samples_per_prompt)
    return _ScoredGroup(group, samples, _select_deciding_scores(group, samples, source, settings))


def find_passed_samples(group: Group, source: Source, settings: EvalSettings) -> list[bool]:
    """Returns whether each training sample passes.

    It leaves out those to which the reward does not apply, and those that a rank would decide.
    """
    weights = source.reward.weights if source.reward else {}
    samples = [_read_episode_scores(episode, weights) for episode in group.episodes]
    label = _choose_pass_label(samples, source, settings)
    reward = source.reward
    if reward and (reward.rank_weights if label == TOTAL else reward.is_rank(label)):
        # Even a group of wrong replies has a winner.
        return []
    scores = _select_deciding_scores(group, samples, source, settings)
    return [score >= settings.pass_reward - _PASS_TOLERANCE for score in scores]


def _select_deciding_scores(
    group: Group, samples: list[SampleScores], source: Source, settings: EvalSettings
) -> list[float]:
    label = _choose_pass_label(samples, source, settings)
    if group.status.ok and not any(episode[-1].scores for episode in group.episodes):
        # The workflow has given the rewards itself.
        label = TOTAL
    return [scores[label] for scores in samples if label in scores]


def _split_by_name(
    groups: Sequence[_ScoredGroup], sources: Sequence[Source]
) -> dict[str, list[_ScoredGroup]]:
    """Returns the groups of each named source, and of each named evaluation set."""
    subsets: dict[str, list[_ScoredGroup]] = defaultdict(list)
    start = 0
    for source in sources:
        for set_name, tasks in source.eval_sets.items():
            subset = groups[start : start + len(tasks)]
            start += len(tasks)
            full_name = f"{source.name}/{set_name}".strip("/")
            if source.name:
                subsets[source.name] += subset
            if full_name and full_name != source.name:
                subsets[full_name] += subset
    return subsets


def _group_by_label(groups: Sequence[_ScoredGroup]) -> dict[str, list[list[float]]]:
    """Returns, for each label, the scores of each group that has that label."""
    scores_by_label = defaultdict(list)
    for group in groups:
        for label in dict.fromkeys(itertools.chain.from_iterable(group.samples)):
            scores = [sample[label] for sample in group.samples if label in sample]
            scores_by_label[label].append(scores)
    return scores_by_label


def _average_scores(scores_by_group: list[list[float]]) -> float:
    """Returns the mean, in which a missing score counts as the worst one, and at most as 0."""
    scores = list(itertools.chain.from_iterable(scores_by_group))
    known_scores = [score for score in scores if not math.isnan(score)]
    worst = min([0.0, *known_scores])
    return statistics.fmean(worst if math.isnan(score) else score for score in scores)


def _compute_pass_rates(
    scores_by_group: list[list[float]], settings: EvalSettings
) -> dict[int, float]:
    """Returns pass@k for the group size and for each power of two up to it."""
    group_size = settings.sampling.n_samples_per_prompt
    if group_size <= 1:
        return {}
    threshold = settings.pass_reward - _PASS_TOLERANCE
    pass_counts = []
    for scores in scores_by_group:
        pass_counts.append(sum(score >= threshold for score in scores))
    powers_of_two = {2**exponent for exponent in range(group_size.bit_length())}
    rates = {}
    for k in sorted(powers_of_two | {group_size}):
        rates[k] = statistics.fmean(estimate_pass_at_k(k, group_size, n) for n in pass_counts)
    return rates


def _summarize_groups(
    groups: Sequence[_ScoredGroup], prefix: str, settings: EvalSettings
) -> Metrics:
    metrics = average_experience_metrics([scored.group for scored in groups], prefix)
    metrics[f"{prefix}reward"] = math.nan
    scores_by_label = _group_by_label(groups)
    # One of the labels is TOTAL.
    has_several_scorers = len(scores_by_label) > 2
    for label, scores_by_group in scores_by_label.items():
        key = f"{prefix}reward/{label}".rstrip("/")
        metrics[key] = _average_scores(scores_by_group)
        if label != TOTAL and has_several_scorers:
            for k, rate in _compute_pass_rates(scores_by_group, settings).items():
                metrics[f"{key}/pass@{k}"] = rate

    deciding_scores = [group.deciding_scores for group in groups if group.deciding_scores]
    if deciding_scores:
        for k, rate in _compute_pass_rates(deciding_scores, settings).items():
            metrics[f"{prefix}pass@{k}"] = rate
        if settings.pass_on:
            metrics[f"{prefix}score"] = _average_scores(deciding_scores)
    return metrics
