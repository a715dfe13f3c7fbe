"""What a step's groups say about the run."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from ..experience import Experience, episode_reward
from ..workflows.results import Group, mean_metrics
from ..workflows.sources import Source
from .logs import Metrics


def _episodes(groups: Sequence[Group]) -> list[list[Experience]]:
    return [episode for group in groups for episode in group.episodes]


def _mean_reward(groups: Sequence[Group]) -> float:
    return statistics.fmean([r for r in map(episode_reward, _episodes(groups)) if r is not None] or [math.nan])


def timeouts(groups: Sequence[Group]) -> int:
    scores = (score for episode in _episodes(groups) for score in episode[-1].scores.values())
    return sum(score is not None and math.isnan(score) for score in scores)


def own_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    means = mean_metrics(experience.metrics for episode in _episodes(groups) for experience in episode)
    return {key if prefix == "episode/" and key.startswith("reward/") else prefix + key: v for key, v in means.items()}


def _by_source(groups: Sequence[Group], sources: Sequence[Source]) -> Metrics:
    metrics: Metrics = {}
    for index, source in enumerate(sources):
        if source.name and (own := [group for group in groups if group.source == index]):
            name = f"source/{source.name}/"
            metrics |= own_metrics(own, name) | {f"{name}reward": _mean_reward(own), f"{name}groups": len(own)}
    return metrics


def step_metrics(groups: list[Group], dropped: list[Group], sources: Sequence[Source], version: int) -> Metrics:
    episodes = _episodes(groups)
    versions = np.concatenate([[version], *(e.array("versions") for episode in episodes for e in episode)])
    return {
        "reward/mean": _mean_reward([*groups, *dropped]),  # filtering would pull it towards the middle
        "response/length": statistics.fmean(sum(e.action_count for e in episode) for episode in episodes),
        "response/truncated": statistics.fmean(episode[-1].finish_reason == "length" for episode in episodes),
        "staleness/max": version - int(versions.min()),
        "reward/timeouts": timeouts([*groups, *dropped]),
        "tasks/too_long": sum(len(source.table.overlong) for source in sources if source.table),
        "tasks/failed": sum(not group.status.ok for group in dropped),
        "tasks/filtered": sum(group.status.ok for group in dropped),
        **own_metrics([*groups, *dropped], "episode/"),
        **_by_source(groups, sources),
    }
