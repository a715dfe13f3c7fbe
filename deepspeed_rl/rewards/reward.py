"""The reward of one source of tasks, which is a weighted sum of scorers."""

import asyncio
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from deepspeed_rl.config.tasks import RewardSettings
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.rewards.factory import RewardContext, build_scorer
from deepspeed_rl.rewards.failures import FailureLog, give_failures_lowest_reward
from deepspeed_rl.rewards.leases import EnvironmentLease
from deepspeed_rl.rewards.scorer import TRACE_KEY, NeedsMainThread, Sample, Score, Scorer
from deepspeed_rl.types import Experience, Task, episode_reward

# Until its scores are summed, an experience holds those that failed under this key of `info`.
_FAILED_SCORES_KEY = "failed_scores"


def parse_reward_entries(spec: object) -> list[RewardSettings]:
    """Converts a reward, as the user gave it, to a list of entries.

    Args:
        spec: One item or a list of them. An item is a name, a function, a `(reward, weight)` pair,
            a dict with the fields of `RewardSettings`, or a `RewardSettings`.
    """
    items = spec if isinstance(spec, list) else [spec]
    return [_parse_entry(item) for item in items]


def _parse_entry(item: object) -> RewardSettings:
    if isinstance(item, RewardSettings):
        return item
    try:
        if isinstance(item, dict):
            return RewardSettings(**item)
        if isinstance(item, tuple):
            return RewardSettings(*item)
    except TypeError as error:
        raise InputError(
            f"A reward's entry has a name, a weight, args and a label: {error}."
        ) from None
    return RewardSettings(item)


def choose_label(name: str, taken: Container[str]) -> str:
    # The metric reward/mean is the sum, so no scorer may have that label.
    while name in taken or name == "mean":
        name += "_"
    return name


class Reward:
    """Scores each episode that its workflow has left without a reward, by its last turn.

    Scoring has two phases. `score_group` runs on each group as it finishes, while decoding goes on.
    `finalize_rewards` runs the remaining scorers after decoding, and sums each episode's scores.

    Args:
        spec: The reward as the user gave it. See `parse_reward_entries`.
        context: What the scorers need to know about the run.
        build_other_scorer: Returns an entry's scorer, or None to leave it to `build_scorer`.

    Attributes:
        scorers: The scorers by label. A label is a scorer's name in the metrics.
        weights: The weights by label.
        reads_environments: True if any scorer needs the instances of a TRL environment.
        needs_whole_batch: True if any scorer must get all of a rank's samples together.
        working_labels: The labels of the scorers that have graded a sample. Checkpoints hold them.
    """

    def __init__(
        self,
        spec: object,
        context: RewardContext,
        build_other_scorer: Callable[[RewardSettings, RewardContext], Scorer | None] | None = None,
    ) -> None:
        self.scorers: dict[str, Scorer] = {}
        self.weights: dict[str, float] = {}
        self._timeout_score = context.timeout_score
        for entry in parse_reward_entries(spec):
            if not isinstance(entry.weight, int | float) or not math.isfinite(entry.weight):
                raise InputError(
                    f"A reward's weight must be a finite number; got {entry.weight!r}."
                )
            scorer = build_other_scorer(entry, context) if build_other_scorer else None
            scorer = scorer or build_scorer(entry, context)
            label = choose_label(entry.label or scorer.name, self.scorers)
            self.scorers[label] = scorer
            self.weights[label] = entry.weight
        self.reads_environments = any(scorer.reads_environments for scorer in self.scorers.values())
        self.needs_whole_batch = any(scorer.needs_whole_batch for scorer in self.scorers.values())
        self.working_labels: set[str] = set()
        self._failure_log = FailureLog()

    def __getstate__(self) -> dict[str, Any]:
        """Keeps only the scorers that a Ray runner can run, and leaves the rest to the trainer."""
        scorers = {
            label: scorer
            for label, scorer in self.scorers.items()
            if scorer.overlaps_decoding and scorer.stateful is None
        }
        return vars(self) | {"scorers": scorers}

    def is_rank(self, label: str | None = None) -> bool:
        """True if in training this label's score, or else the sum, is only a rank in a group."""
        labels = [label] if label else [name for name, weight in self.weights.items() if weight]
        return bool(labels) and all(self.scorers[name].compares_samples for name in labels)

    @property
    def rank_weights(self) -> dict[str, float]:
        """The weights of the terms of the sum that in training are only ranks."""
        return {name: each for name, each in self.weights.items() if each and self.is_rank(name)}

    async def score_group(
        self, task: Task, episodes: Sequence[list[Experience]], step: int
    ) -> None:
        """Runs the scorers that overlap decoding on one group.

        The scores are stored in each episode's last experience, for `finalize_rewards`.

        Args:
            task: The group's task.
            episodes: The episodes that were sampled for it.
            step: The number of training steps so far.
        """
        unrewarded = [episode for episode in episodes if _needs_scores(episode)]
        if not unrewarded:
            return
        has_own_rewards = any(episode_reward(episode) is not None for episode in episodes)
        if has_own_rewards and self.rank_weights and not task.is_eval:
            warn_once(
                f"A workflow rewards some episodes of a group, and {', '.join(self.rank_weights)} "
                "only ranks the others. The best of those gets 1 however bad it is, and the worst "
                "0 however good. Keep the workflow's rewards outside that range."
            )
        step = _find_sampling_step(episodes, step)
        samples = [Sample.from_episode(task, episode, step) for episode in unrewarded]
        labels = [label for label, scorer in self.scorers.items() if scorer.overlaps_decoding]
        calls = [_score_or_defer(self.scorers[label], samples) for label in labels]
        results = await asyncio.gather(*calls)
        for label, scores in zip(labels, results, strict=True):
            if scores is None:
                continue
            for episode, score in zip(unrewarded, scores, strict=True):
                record_score(episode[-1], label, score)

    def finalize_rewards(
        self, tasks: Sequence[Task], episodes: Sequence[list[Experience]], step: int
    ) -> None:
        """Computes the missing scores, and sets the reward of each episode's last experience.

        Args:
            tasks: The task of each episode.
            episodes: Whole groups, each of whose episodes have the same task object. Each scorer
                gets them all at once, unless one of them plans batches.
            step: The number of training steps so far.
        """
        pairs = list(zip(tasks, episodes, strict=True))
        groups = [
            [episode for _, episode in group]
            for _, group in itertools.groupby(pairs, lambda pair: id(pair[0]))
        ]
        steps: list[int] = []
        for group in groups:
            steps += [_find_sampling_step(group, step)] * len(group)
        unrewarded = [
            (task, episode, group_step)
            for (task, episode), group_step in zip(pairs, steps, strict=True)
            if _needs_scores(episode)
        ]
        for indices in self._plan_batches([task for task, _, _ in unrewarded]):
            for label in self.scorers:
                self._score_missing(label, [unrewarded[index] for index in indices])
        experiences = [episode[-1] for _, episode, _ in unrewarded]
        for label in self.scorers:
            self._check_scorer_works(label, experiences)
            self._explain_scores(label, unrewarded)

        ceilings = {}
        for experience in experiences:
            total = self._sum_scores(experience)
            if not experience.failure:
                experience.reward = total
            elif total is not None:
                ceilings[id(experience)] = total
        for group in groups:
            give_failures_lowest_reward(group, ceilings)

    def _plan_batches(self, tasks: Sequence[Task]) -> Sequence[Sequence[int]]:
        plans = (scorer.plan_batches(tasks) for scorer in self.scorers.values())
        return next(filter(None, plans), [range(len(tasks))])

    def _score_missing(
        self, label: str, batch: Sequence[tuple[Task, list[Experience], int]]
    ) -> None:
        scorer = self.scorers[label]
        scorer.check_copies()
        experiences = []
        samples = []
        for task, episode, step in batch:
            experience = episode[-1]
            # A scorer that has moved to this thread replaces the scores of its copies.
            if label not in experience.scores or not scorer.overlaps_decoding:
                experiences.append(experience)
                samples.append(Sample.from_episode(task, episode, step))
        if samples:
            for experience, score in zip(experiences, scorer.score(samples), strict=True):
                record_score(experience, label, score)

    def _explain_scores(
        self, label: str, batch: Sequence[tuple[Task, list[Experience], int]]
    ) -> None:
        explain = self.scorers[label].explain
        if not explain:
            return
        for task, episode, step in batch:
            value = episode[-1].scores[label]
            if value is not None and not math.isnan(value):
                sample = Sample.from_episode(task, episode, step)
                episode[-1].feedback[label] = explain(sample, value)

    def _check_scorer_works(self, label: str, experiences: Sequence[Experience]) -> None:
        """Raises the error of a scorer that has never graded a sample, since that is a bug."""
        if label in self.working_labels:
            return
        if any(not Score(each.scores[label], {}).has_failed for each in experiences):
            self.working_labels.add(label)
            return
        for experience in experiences:
            score = experience.info.get(_FAILED_SCORES_KEY, {}).get(label)
            if score and score.exception:
                raise score.exception

    def _sum_scores(self, experience: Experience) -> float | None:
        """Returns the weighted sum if no term is missing, and marks an episode that has failed."""
        trace = experience.info.pop(TRACE_KEY, None)
        failed_scores = experience.info.pop(_FAILED_SCORES_KEY, {})
        terms = []
        is_complete = True
        if trace and trace.reward is not None:
            terms.append(trace.reward)
        if trace and isinstance(trace.environment, EnvironmentLease):
            trace.environment.release()

        for label, weight in self.weights.items():
            score = failed_scores.get(label) or Score(experience.scores[label], {})
            value = score.value
            if score.has_failed:
                failure = f"The reward {label} failed on a sample: {score.error or 'no result'}"
                self._failure_log.warn(failure, score.exception)
                value = None if score.exception else self._timeout_score
                # A reward of weight 0 is only logged, so it must not change the training.
                if weight:
                    is_complete &= value is not None
                    experience.failure = experience.failure or failure
            if value is not None:
                terms.append(weight * value)
        # A partial sum would be a false training signal.
        return sum(terms) if terms and is_complete else None


def _find_sampling_step(group: Sequence[list[Experience]], current_step: int) -> int:
    """Returns the step in which a group's last token was sampled.

    With staleness, the step in which it is scored depends on where the scorer runs, and on timing.
    """
    versions = [episode[-1].versions[-1] for episode in group if episode[-1].versions]
    return max(versions, default=current_step)


def _needs_scores(episode: list[Experience]) -> bool:
    return episode_reward(episode) is None and not episode[-1].failure


async def _score_or_defer(scorer: Scorer, samples: Sequence[Sample]) -> list[Score] | None:
    try:
        return await scorer.score_async(samples)
    except NeedsMainThread:
        return None


def holds_environments(episodes: Iterable[list[Experience]]) -> bool:
    """True if an environment's instance is out of its pool until these episodes are finalized."""
    traces = (episode[-1].info.get(TRACE_KEY) for episode in episodes)
    return any(trace and isinstance(trace.environment, EnvironmentLease) for trace in traces)


def record_score(experience: Experience, label: str, score: Score) -> None:
    """Stores one scorer's result in an episode's last experience, and adds it to the metrics."""
    experience.scores[label] = score.value
    experience.metrics.pop(f"reward/{label}", None)
    experience.info.get(_FAILED_SCORES_KEY, {}).pop(label, None)
    experience.feedback.pop(label, None)
    if score.feedback:
        experience.feedback[label] = score.feedback
    if score.extra:
        experience.info["extra"] = experience.info.get("extra", {}) | score.extra
    for name, value in score.metrics.items():
        experience.metrics[f"reward/{label}/{name}"] = value
    if score.error:
        experience.info.setdefault(_FAILED_SCORES_KEY, {})[label] = score
    if score.value is not None and not score.has_failed:
        experience.metrics[f"reward/{label}"] = score.value


def collect_scorers(objects: Iterable[object]) -> list[Scorer]:
    """Returns the scorers of every `Reward` among `objects`."""
    scorers: list[Scorer] = []
    for candidate in objects:
        if isinstance(candidate, Reward):
            scorers += candidate.scorers.values()
    return scorers
