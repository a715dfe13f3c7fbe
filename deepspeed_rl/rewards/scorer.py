"""What every kind of reward is given, and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from ..experience import Experience, Task


class Sample(NamedTuple):
    """An episode's last turn."""

    task: Task
    ids: list[int]
    step: int
    before: Sequence[int] = ()  # the last few tokens that the model saw

    @classmethod
    def of(cls, task: Task, last: Experience, step: int) -> "Sample":
        ids = last.last_turn_ids
        start = len(last.tokens) - len(ids)
        return cls(task, ids, step, last.tokens[max(0, start - 16) : start])


class Score(NamedTuple):
    value: float | None  # None: the reward does not apply
    logs: dict[str, float]
    is_lost: bool = False  # it should have applied, but gave no answer


class RewardError(Exception):
    """A reward is broken, so the run stops. A workflow's error would only fail its task."""


class BadScore(RewardError, InputError):
    """The message says all; no traceback is needed."""


class Scorer(ABC):
    """One that `is_early` scores each group as it ends, while decoding goes on. Others get a step's samples at once."""

    name: str
    is_early = False
    stateful: Any = None  # what has a `state_dict` that checkpoints hold
    check_answer: Callable[[Any], Any] | None = None  # raises ValueError. None: answers are not needed

    def check_columns(self, columns: Collection[str], has_answers: bool, source: str) -> None:  # noqa: B027
        """Raises InputError, before any training, if the data lacks what the reward needs."""

    def weight_bytes(self) -> int:
        """What `start` puts on the device."""
        return 0

    def launch(self) -> None:  # noqa: B027
        """Begins, without waiting, what `start` will need."""

    def start(self) -> None:  # noqa: B027
        """Loads what is too heavy for a dry run."""

    def close(self) -> None:  # noqa: B027
        """Ends what `start` began."""

    @abstractmethod
    def score(self, samples: Sequence[Sample]) -> list[Score]:
        """In the thread that owns the device."""

    async def score_early(self, samples: Sequence[Sample]) -> list[Score]:
        return self.score(samples)
