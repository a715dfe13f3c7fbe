"""What a step's groups say about the run."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from ..experience import Experience, episode_reward
from ..model.vocabulary import Vocabulary
from ..workflows.results import mean_metrics
from .collector import Group
from .sources import Source


def _episodes(groups: Sequence[Group]) -> list[list[Experience]]:
    return [episode for group in groups for episode in group.episodes]


def _mean_reward(groups: Sequence[Group]) -> float:
    return statistics.fmean([r for r in map(episode_reward, _episodes(groups)) if r is not None] or [math.nan])


def _timeouts(groups: Sequence[Group]) -> int:
    return sum(episode[-1].info.get("timeouts", 0) for episode in _episodes(groups))


def _own_metrics(groups: Sequence[Group], prefix: str) -> dict[str, float]:
    means = mean_metrics(experience.metrics for episode in _episodes(groups) for experience in episode)
    return {key if prefix == "episode/" and key.startswith("reward/") else prefix + key: v for key, v in means.items()}


def _by_source(groups: Sequence[Group], sources: Sequence[Source], prefix: str) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for index, source in enumerate(sources):
        if source.name and (own := [group for group in groups if group.source == index]):
            name = f"{prefix}{source.name}/"
            metrics |= _own_metrics(own, name) | {f"{name}reward": _mean_reward(own), f"{name}groups": len(own)}
    return metrics


def step_metrics(
    groups: Sequence[Group], dropped: Sequence[Group], sources: Sequence[Source], version: int
) -> dict[str, float]:
    episodes = _episodes(groups)
    oldest = min((min(e.versions) for episode in episodes for e in episode if e.versions), default=version)
    return {
        "reward/mean": _mean_reward([*groups, *dropped]),  # filtering would pull it towards the middle
        "response/length": statistics.fmean(sum(len(e.logprobs) for e in episode) for episode in episodes),
        "response/truncated": statistics.fmean(episode[-1].finish_reason == "length" for episode in episodes),
        "staleness/max": version - oldest,
        "reward/timeouts": _timeouts([*groups, *dropped]),
        "tasks/too_long": sum(len(source.table.overlong) for source in sources if source.table),
        "tasks/failed": sum(not group.status.ok for group in dropped),
        "tasks/filtered": sum(group.status.ok for group in dropped),
        **_own_metrics([*groups, *dropped], "episode/"),
        **_by_source(groups, sources, "source/"),
    }


def eval_metrics(groups: Sequence[Group], sources: Sequence[Source]) -> dict[str, float]:
    failed = sum(not group.status.ok for group in groups)
    return (
        _own_metrics(groups, "eval/")
        | {"eval/reward": _mean_reward(groups), "eval/failed": failed, "eval/timeouts": _timeouts(groups)}
        | _by_source(groups, sources, "eval/")
    )


def samples(step: int, groups: Sequence[Group], sources: Sequence[Source], vocabulary: Vocabulary) -> Iterator[Any]:
    """One row a sequence."""
    for place, group in enumerate(groups):
        task, source = group.task, sources[group.source]
        for e in (experience for episode in group.episodes for experience in episode):
            row: dict[str, Any] = {"step": step, "task": place, "run": e.id.run}
            row |= {"source": source.name} if source.name else {}
            row |= {
                "prompt": task.prompt or vocabulary.text(e.prompt_ids, special_tokens=True),
                "completion": vocabulary.text(e.last_turn_ids),
                "answer": task.answer,
                "reward": e.reward,
                "finish_reason": e.finish_reason,
                "completion_ids": e.generated_ids,
            }
            if source.workflow:
                text = vocabulary.text(e.tokens, special_tokens=True)
                row |= {"text": text, "tokens": e.tokens, "action_mask": list(map(int, e.action_mask))}
            yield row
