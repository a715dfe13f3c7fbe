"""A workflow plays one sample of one task."""

from abc import ABC, abstractmethod
from typing import Any

from ..experience import Experience, Task
from .handle import ModelHandle


class Workflow(ABC):
    """Built with the task's `workflow_args`. `run` may be sync or async, and the model's calls are then the same."""

    repeatable = False  # one run makes all repeats, through `model.repeats`, and returns an episode for each
    resettable = False  # an instance is kept for later tasks, and gets `reset` before each of them

    @abstractmethod
    def run(self, task: Task, model: Any) -> Any:
        """Returns the episode: a list of experiences, usually `model.experiences(reward)`."""

    def reset(self, task: Task) -> Any:  # noqa: B027 (optional for subclasses)
        """Prepares a used instance for its next task."""


class SingleTurn(Workflow):
    async def run(self, task: Task, model: ModelHandle) -> list[Experience]:
        if task.prompt_ids:
            await model.take_turn(task.prompt_ids, model.narrowed(None, ()))
        else:
            await (model.generate(task.prompt) if isinstance(task.prompt, str) else model.chat(task.prompt))
        return model.experiences()
