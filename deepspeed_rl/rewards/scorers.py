"""Scores a batch of experiences, with a kernel or with a user's function."""

import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

from ..errors import InputError, suggest
from ..experience import Experience, Task, episode_reward
from ..kernels.last_number import ByteTable, match_last_number
from ..model.layouts import upload
from ..model.vocabulary import Vocabulary
from ..plugins import load_object
from ..threads import run_to_end
from .builtin import answer_number, last_number


class Scorer(Protocol):
    def check(self, tasks: Sequence[Task], answer_key: str) -> None:
        """Raises InputError, before any training, if a task lacks what the reward needs."""

    def __call__(self, tasks: Sequence[Task], experiences: Sequence[Experience], step: int) -> list[float | None]:
        """`tasks[i]` is the task of `experiences[i]`."""


class LastNumberScorer:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self.vocabulary, self.device = vocabulary, device
        self._table: ByteTable | None = None

    def check(self, tasks: Sequence[Task], answer_key: str) -> None:
        for task in tasks:
            if answer_key not in task.columns:
                hint = suggest(answer_key, task.columns) if task.columns else "Add the column."
                raise InputError(
                    f"{task.source} has no column {answer_key!r}; rl.data.answer_key names the answers. {hint}"
                )
            try:
                answer_number(task.answer)
            except ValueError as error:
                raise InputError(f"{task.source}: {error}. Mend the row, or choose another rl.reward.") from None

    def __call__(self, tasks: Sequence[Task], experiences: Sequence[Experience], step: int) -> list[float | None]:
        self._table = self._table or ByteTable.of(self.vocabulary.pieces(), self.device)
        responses = [experience.last_turn_ids for experience in experiences]
        lengths = np.array([len(response) for response in responses])
        ids = np.zeros((len(responses), lengths.max()), np.int64)
        ids[np.arange(ids.shape[1]) < lengths[:, None]] = np.concatenate(responses)
        answers = [answer_number(task.answer) for task in tasks]
        return match_last_number(upload(ids, self.device), upload(lengths, self.device), self._table, answers).tolist()


class FunctionScorer:
    """TRL's signature. A function without `**kwargs` gets only the arguments that it names."""

    OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state")

    def __init__(self, function: Callable[..., Any], vocabulary: Vocabulary, max_steps: int) -> None:
        self.function, self.vocabulary, self.max_steps = function, vocabulary, max_steps
        self.name = getattr(function, "__name__", type(function).__name__)
        self._parameters = inspect.signature(function).parameters
        self._columns: list[str] = []
        self._answer_is_renamed = False

    @classmethod
    def for_task(cls, task: Task, vocabulary: Vocabulary) -> "FunctionScorer":
        assert task.reward
        if isinstance(task.reward, cls):
            return task.reward
        scorer = cls(task.reward, vocabulary, 0)
        scorer._columns, scorer._answer_is_renamed = list(task.columns), "answer" not in task.columns
        return scorer

    def check(self, tasks: Sequence[Task], answer_key: str) -> None:
        present = dict.fromkeys(key for task in tasks for key in task.columns)
        self._columns = list(dict.fromkeys([*self._columns, *present]))
        self._answer_is_renamed |= answer_key in present and "answer" not in present
        offered = [*self.OWN_ARGUMENTS, *present, *(["answer"] if answer_key in present else [])]
        for name, p in self._parameters.items():
            if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and name not in offered:
                raise InputError(
                    f"The reward {self.name} takes {name!r}, and {tasks[0].source} has no such column. "
                    f"{suggest(name, offered)}"
                )

    def __call__(self, tasks: Sequence[Task], experiences: Sequence[Experience], step: int) -> list[float | None]:
        ids = [experience.last_turn_ids for experience in experiences]
        texts = map(self.vocabulary.text, ids)
        arguments: dict[str, Any] = {key: [task.columns.get(key) for task in tasks] for key in self._columns}
        if self._answer_is_renamed:
            arguments["answer"] = [task.answer for task in tasks]
        arguments |= {
            "prompts": [copy.deepcopy(task.prompt) for task in tasks],
            "completions": [
                text if isinstance(task.prompt, str) else [{"role": "assistant", "content": text}]
                for task, text in zip(tasks, texts, strict=True)
            ],
            "completion_ids": ids,
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.max_steps),
        }
        if not any(p.kind is p.VAR_KEYWORD for p in self._parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in self._parameters}
        scores = self.function(**arguments)
        if inspect.isawaitable(scores):
            scores = run_to_end(_awaited(scores))
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(tasks):
            raise InputError(
                f"The reward {self.name} must return a list with one number for each of the {len(tasks)} completions; "
                f"got {scores!r:.80}."
            )
        return [self._number(score, task) for score, task in zip(scores, tasks, strict=True)]

    def _number(self, score: Any, task: Task) -> float | None:
        if score is None:
            return None
        try:
            if math.isfinite(score):
                return float(score)
        except (TypeError, ValueError):
            pass
        raise InputError(
            f"The reward {self.name} gave {score!r:.80} for a sample of {task.source}. "
            "Return a finite number, or None where it does not apply."
        )


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def score_episodes(scorer: Scorer, tasks: Sequence[Task], episodes: Sequence[list[Experience]], step: int) -> None:
    """Scores, by its last turn, each episode that its workflow left without a reward."""
    unscored = [i for i, episode in enumerate(episodes) if episode_reward(episode) is None]
    if unscored:
        rewards = scorer([tasks[i] for i in unscored], [episodes[i][-1] for i in unscored], step)
        for i, reward in zip(unscored, rewards, strict=True):
            episodes[i][-1].reward = reward


def build_scorer(
    reward: str | Callable[..., Any], vocabulary: Vocabulary, device: torch.device, folder: Path, max_steps: int
) -> Scorer:
    if reward in ("last_number", last_number):
        return LastNumberScorer(vocabulary, device)
    if isinstance(reward, str) and ":" not in reward:
        raise InputError(
            f"Unknown reward {reward!r} in rl.reward. {suggest(reward, ['last_number'])} "
            "Your own is written 'file.py:function'."
        )
    function = load_object(reward, folder, "rl.reward") if isinstance(reward, str) else reward
    if not callable(function):
        raise InputError(f"The reward must be a function; {reward!r} is a {type(function).__name__}.")
    return FunctionScorer(function, vocabulary, max_steps)
