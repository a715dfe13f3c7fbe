"""What a step's groups say about the run."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..experience import Experience, episode_reward
from ..model.vocabulary import Vocabulary
from ..workflows.results import mean_metrics
from .collector import Group
from .compact import expand
from .sources import Source


def _episodes(groups: Sequence[Group]) -> list[list[Experience]]:
    return [episode for group in groups for episode in group.episodes]


def _mean_reward(groups: Sequence[Group]) -> float:
    return statistics.fmean([r for r in map(episode_reward, _episodes(groups)) if r is not None] or [math.nan])


def timeouts(groups: Sequence[Group]) -> int:
    return sum(episode[-1].info.get("timeouts", 0) for episode in _episodes(groups))


def own_metrics(groups: Sequence[Group], prefix: str) -> dict[str, float]:
    means = mean_metrics(experience.metrics for episode in _episodes(groups) for experience in episode)
    return {key if prefix == "episode/" and key.startswith("reward/") else prefix + key: v for key, v in means.items()}


def _by_source(groups: Sequence[Group], sources: Sequence[Source]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for index, source in enumerate(sources):
        if source.name and (own := [group for group in groups if group.source == index]):
            name = f"source/{source.name}/"
            metrics |= own_metrics(own, name) | {f"{name}reward": _mean_reward(own), f"{name}groups": len(own)}
    return metrics


def step_metrics(
    groups: Sequence[Group], dropped: Sequence[Group], sources: Sequence[Source], version: int
) -> dict[str, float]:
    episodes = _episodes(groups)
    versions = [e.versions for episode in episodes for e in episode if e.versions]
    oldest = int(np.concatenate(versions).min()) if versions else version
    return {
        "reward/mean": _mean_reward([*groups, *dropped]),  # filtering would pull it towards the middle
        "response/length": statistics.fmean(sum(len(e.logprobs) for e in episode) for episode in episodes),
        "response/truncated": statistics.fmean(episode[-1].finish_reason == "length" for episode in episodes),
        "staleness/max": version - oldest,
        "reward/timeouts": timeouts([*groups, *dropped]),
        "tasks/too_long": sum(len(source.table.overlong) for source in sources if source.table),
        "tasks/failed": sum(not group.status.ok for group in dropped),
        "tasks/filtered": sum(group.status.ok for group in dropped),
        **own_metrics([*groups, *dropped], "episode/"),
        **_by_source(groups, sources),
    }


def _turns(e: Experience, vocabulary: Vocabulary) -> Iterator[dict[str, Any]]:
    """Each reply, after the text that came since the last."""
    actions, seen = [i for i, is_action in enumerate(e.action_mask) if is_action], 0
    for turn, (end, length) in enumerate(zip(itertools.accumulate(e.turn_lengths), e.turn_lengths, strict=True)):
        first, last = (actions[end - length], actions[end - 1] + 1) if length else (seen, seen)
        context, reply = (
            vocabulary.text(ids, special_tokens=True) for ids in (e.tokens[seen:first], e.tokens[first:last])
        )
        calls, seen = e.info.get("tool_calls"), last
        yield (
            {"context": context, "reply": reply}
            | ({"reward": e.turn_rewards[turn]} if e.turn_rewards else {})
            | ({"tool_calls": calls[turn]} if isinstance(calls, dict) and turn in calls else {})
        )


def samples(groups: Sequence[Group], sources: Sequence[Source], vocabulary: Vocabulary) -> Iterator[Any]:
    """One row a sequence."""
    for place, group in enumerate(groups):
        task, source = group.task, sources[group.source]
        for e in (expand(experience) for episode in group.episodes for experience in episode):
            row: dict[str, Any] = {"task": place, "run": e.id.run}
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
                row |= {"turns": list(_turns(e, vocabulary))}
            yield row
