"""The interface of every kind of reward: a `Scorer` turns `Sample`s into `Score`s."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from deepspeed_rl.concurrency.threads import run_coroutine_sync
from deepspeed_rl.errors import InputError
from deepspeed_rl.rewards.leases import EnvironmentLease
from deepspeed_rl.stateful import Stateful
from deepspeed_rl.types import Experience, Message, Task

# Until an episode is scored, its last experience holds its `EpisodeTrace` under this key of `info`.
TRACE_KEY = "for_rewards"
# This many tokens before a reply are enough to show whether the prompt has opened a tag.
_CONTEXT_TAIL_TOKENS = 16


class EpisodeTrace(NamedTuple):
    """What a tool-calling episode hands to the rewards, besides its tokens.

    Attributes:
        trajectory: The messages after the prompt.
        is_completion: True if a reward's `completions` argument also holds the whole trajectory.
        environment: The instance as the episode left it, or b"" if no reward takes it. A stored
            trace may hold the instance's pickle.
        reward: The environment's own reward, which is added to the scorers' sum.
        prompt: The messages before the first reply, if they are not the task's own.
        token_ids: All tokens after the prompt, if a reward's `completion_ids` should hold them.
    """

    trajectory: list[dict[str, Any]]
    is_completion: bool = False
    environment: EnvironmentLease | bytes = b""
    reward: float | None = None
    prompt: list[Message] | None = None
    token_ids: list[int] | None = None


class Sample(NamedTuple):
    """An episode's last turn, as a scorer sees it.

    Attributes:
        task: The task of the episode.
        token_ids: The tokens of the last reply.
        step: The number of training steps before the last token of its group was sampled.
        context_tail: The last few tokens that the model saw before that reply.
        trace: The rest of a tool-calling episode, or None for other episodes.
        episode: All of the episode's experiences.
    """

    task: Task
    token_ids: list[int]
    step: int
    context_tail: Sequence[int] = ()
    trace: EpisodeTrace | None = None
    episode: Sequence[Experience] = ()

    @classmethod
    def from_episode(cls, task: Task, episode: Sequence[Experience], step: int) -> "Sample":
        experience = episode[-1]
        token_ids = experience.last_turn_ids
        reply_start = len(experience.tokens) - len(token_ids)
        tail_start = max(0, reply_start - _CONTEXT_TAIL_TOKENS)
        context_tail = experience.tokens[tail_start:reply_start]
        return cls(task, token_ids, step, context_tail, experience.info.get(TRACE_KEY), episode)


class Score(NamedTuple):
    """One scorer's result for one sample.

    Attributes:
        value: The score. None means that the reward does not apply to the sample. NaN means that it
            applies but gave no result, for example after a timeout.
        metrics: Further numbers, which are logged as `reward/<label>/<name>`.
        extra: Values to write to the sample's row in samples.jsonl.
        error: Why the value is NaN.
        exception: The error behind that, if it may be a bug in the reward. It stops the run if
            the reward has never graded a sample.
        feedback: The reason for the score, in words.
    """

    value: float | None
    metrics: dict[str, float]
    extra: dict[str, Any] | None = None
    error: str | None = None
    exception: Exception | None = None
    feedback: str = ""

    @property
    def has_failed(self) -> bool:
        return self.value is not None and math.isnan(self.value)

    @classmethod
    def failed(cls, error: str, exception: Exception | None = None) -> "Score":
        """Returns the score of a sample whose own grading failed. It ranks last in its group.

        A failure that no reply can cause is an outage. For that a scorer raises an ordinary
        exception from `score_async`, which fails the whole task.
        """
        return cls(math.nan, {}, error=error, exception=exception)


class RewardError(RuntimeError):
    """A reward is broken. This stops the run, whereas a workflow's error only fails its task."""


class ScoringInputError(RewardError, InputError):
    """A `RewardError` whose message explains everything, so that no traceback is shown."""


class UnusableTaskError(Exception):
    """Raised by `Scorer.score_async` if no reply to this task can be graded. The message says why.

    The task is skipped, and counted in `tasks/unusable`. It does not count as a failed one.
    """


class NeedsMainThread(Exception):
    """Raised by `Scorer.score_async` to leave the group to `Scorer.score`, after decoding."""


class Scorer:
    """One term of a reward. A subclass overrides `score`, `score_async` or both.

    Attributes:
        name: The default label in the metrics.
        overlaps_decoding: If True, `score_async` gets each group as it finishes, while decoding
            goes on. If False, `score` gets all of a rank's samples of a step, after decoding.
        reads_environments: True if it needs each episode's instance of a TRL environment.
        needs_whole_batch: If True, `score` gets a rank's training samples in one call even if they
            hold environments' instances, which otherwise return to their pool group by group.
        compares_samples: True if a training sample's score is only its rank in its group.
        stateful: The object whose state checkpoints should hold, if any.
        check_answer: Raises ValueError for an answer in the data that the scorer cannot use. It is
            None if the scorer needs no answers.
        explain: Returns the feedback for a sample and its score. It is set only where a run reads
            feedback that scoring does not bring.
    """

    name: str
    overlaps_decoding = False
    reads_environments = False
    needs_whole_batch = False
    compares_samples = False
    stateful: Stateful | None = None
    check_answer: Callable[[Any], object] | None = None
    explain: Callable[[Sample, float], str] | None = None

    def check_columns(self, columns: Collection[str], has_answers: bool, source: str) -> None:
        """Raises `InputError` before training if the data lacks something that the scorer needs.

        Args:
            columns: The names of the data's columns, apart from the prompt.
            has_answers: True if the data has a column of answers.
            source: The location of the first row, for messages.
        """

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Raises `InputError` before training if the scorer does not work on the data's rows.

        Args:
            tasks: The tasks of some rows, which are spread evenly over one data set.
        """

    def weight_bytes(self) -> int:
        """Returns the number of bytes that `start` will allocate on the device."""
        return 0

    def launch(self) -> None:
        """Begins in the background the work that `start` will wait for."""

    def start(self) -> None:
        """Loads whatever is too expensive for a dry run, such as a model or worker processes."""

    def close(self) -> None:
        """Releases what `launch` and `start` have acquired."""

    def check_copies(self) -> None:
        """Clears `overlaps_decoding` if the scorer's copies in other processes are out of date."""

    def plan_batches(self, tasks: Sequence[Task]) -> list[list[int]] | None:
        """Given each sample's task, returns the indices of each batch, or None for one batch.

        All of a reward's scorers get one batch before any gets the next.
        """
        return None

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        """Returns one score for each sample. This runs in the thread that owns the device."""
        return run_coroutine_sync(self.score_async(samples))

    async def score_async(self, samples: Sequence[Sample]) -> list[Score]:
        """Returns one score for each sample. This runs in the workflow runner's event loop."""
        return self.score(samples)
