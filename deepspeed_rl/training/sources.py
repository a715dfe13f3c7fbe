"""Where tasks come from: data sets and environments, each with its workflow and its reward."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ..data import load_tasks, task_order
from ..errors import InputError
from ..experience import Task
from ..model.limits import ModelLimits
from ..model.vocabulary import Vocabulary
from ..plugins import find_file, load_object
from ..rewards.scorers import FunctionScorer, Scorer, build_scorer
from ..seeds import derive_seed
from ..settings import Settings, TaskSettings
from ..workflows.environment import EnvSettings, EnvWorkflow, env_maker
from ..workflows.runner import check_workflow
from ..workflows.tools import ToolUse

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclass
class Given:
    """Objects that replace what the config names."""

    data: Data | None = None
    eval_data: Data | None = None
    reward: str | Callable[..., Any] | None = None
    workflow: Any = None
    env: Any = None
    tools: Sequence[Callable[..., Any]] | None = None


@dataclass
class Context:
    """What all sources of a run share."""

    rl: Settings
    folder: Path
    vocabulary: Vocabulary
    limits: ModelLimits
    device: torch.device


class Source:
    """`key` is where its settings stand in the config. Without data, a task is only a seed."""

    def __init__(
        self, name: str, weight: float, settings: TaskSettings, key: str, given: Given, context: Context
    ) -> None:
        self.name, self.weight, self.settings, self._key, self._context = name, weight, settings, key, context
        self.workflow, self.workflow_args = self._workflow(given), settings.workflow_args
        needs_data = self.workflow is None or isinstance(self.workflow, ToolUse)
        has_default_reward = needs_data and context.rl.algorithm.advantage != "teacher"
        self.reward = given.reward or settings.reward or ("last_number" if has_default_reward else None)
        self.scorer: Scorer | None = None
        if self.reward:
            self.scorer = build_scorer(
                self.reward, context.vocabulary, context.device, context.folder, context.rl.steps
            )
        # On Ray a user's function runs where the workflow does. Kernels stay on the trainer's device.
        self.remote_reward = self.scorer if context.rl.ray and isinstance(self.scorer, FunctionScorer) else None
        data = settings.data.train if given.data is None else given.data
        eval_data = settings.data.eval if given.eval_data is None else given.eval_data
        if isinstance(self.workflow, EnvWorkflow):
            if data is not None or eval_data is not None or self.reward:
                raise InputError(f"{key}.env makes its own tasks and rewards. Remove {key}.data and {key}.reward.")
            self.tasks, self.eval_tasks = [], [self._seed_only()] * self.workflow.settings.eval_episodes
            return
        if data is None and needs_data:
            raise InputError(f'{key}.data.train is missing. Set it to a JSON Lines file with a "prompt" in each row.')
        self.tasks, self.eval_tasks = self._load(data, "train", "data"), self._load(eval_data, "eval", "eval_data")

    def task(self, place: int) -> Task:
        """The task at this place of an endless stream."""
        if not self.tasks:
            return self._seed_only()
        seed = derive_seed(self._context.rl.seed, self.name) if self.name else self._context.rl.seed
        return self.tasks[task_order(len(self.tasks), range(place, place + 1), seed, self.settings.data.shuffle)[0]]

    def _seed_only(self) -> Task:
        return Task(workflow=self.workflow, workflow_args=self.workflow_args, reward=self.remote_reward)

    def _workflow(self, given: Given) -> Any:
        settings, key, context = self.settings, self._key, self._context
        workflow, tools, env = given.workflow or settings.workflow, given.tools or settings.tools, settings.env
        chosen = [name for name, x in {"workflow": workflow, "tools": tools, "env": given.env or env}.items() if x]
        if len(chosen) > 1:
            raise InputError(
                f"{key} has both {chosen[0]} and {chosen[1]}. Keep one, or give each a place in rl.sources."
            )

        def load(item: Any, name: str) -> Any:
            return load_object(item, context.folder, f"{key}.{name}") if isinstance(item, str) else item

        if tools:
            _check_arguments(ToolUse, [tools], settings.workflow_args, key)
            return ToolUse([load(tool, "tools") for tool in tools], **settings.workflow_args)
        if workflow:
            check_workflow(workflow := load(workflow, "workflow"))
            is_function = not isinstance(workflow, type) and not hasattr(workflow, "run")
            if is_function or isinstance(workflow, type):
                _check_arguments(workflow, ["task", "model"] * is_function, settings.workflow_args, key)
            return workflow
        if settings.workflow_args:
            raise InputError(f"{key}.workflow_args has no effect without {key}.workflow or {key}.tools.")
        if not chosen:
            return None
        env, tokenizer = env or EnvSettings(), context.vocabulary.tokenizer
        return EnvWorkflow(env_maker(env, given.env, tokenizer, context.rl.seed, context.folder), env)

    def _load(self, data: Data | None, split: str, name: str) -> list[Task]:
        if data is None:
            return []
        context, rl, settings = self._context, self._context.rl, self.settings.data
        key = f"{self._key}.data.{split}"
        rows = find_file(os.fspath(data), context.folder, key) if isinstance(data, str | os.PathLike) else data
        tasks = load_tasks(
            rows, name, settings, context.vocabulary.tokenizer, context.limits, rl.sampling.max_new_tokens
        )
        if self.scorer:
            self.scorer.check(tasks, settings.answer_key)
        longest = max(tasks, key=lambda task: len(task.prompt_ids))
        needed = len(longest.prompt_ids) + rl.sampling.max_new_tokens - 1
        if needed > (rl.rollout.kv_cache_tokens or needed):
            raise InputError(f"{longest.source} needs {needed} tokens of KV cache. Raise rl.rollout.kv_cache_tokens.")
        for task in tasks:
            task.workflow, task.workflow_args, task.reward = self.workflow, self.workflow_args, self.remote_reward
        return tasks


def _check_arguments(function: Any, first: list[Any], arguments: dict[str, Any], key: str) -> None:
    try:
        inspect.signature(function).bind(*first, **arguments)
    except TypeError as error:
        name = getattr(function, "__name__", "The workflow")
        raise InputError(f"{name} cannot be called with {key}.workflow_args = {arguments}: {error}.") from None


def build_sources(given: Given, context: Context) -> list[Source]:
    rl = context.rl
    if not rl.sources:
        return [Source("", 1, rl, "rl", given, context)]
    if any(value is not None for value in vars(given).values()):
        raise InputError("With rl.sources, each source names its own data, reward and workflow. Pass none to Trainer.")
    return [Source(s.name, s.weight, s, f"rl.sources.{i}", given, context) for i, s in enumerate(rl.sources)]


def task_stream(sources: Sequence[Source], seed: int, groups_per_step: int) -> Iterator[tuple[int, Task]]:
    """Each task after its source's index. At any point, every source has had its share, to within one task."""
    taken, total = [0] * len(sources), sum(source.weight for source in sources)
    for index in count():
        due = [(index + 1) * source.weight / total - had for source, had in zip(sources, taken, strict=True)]
        chosen = due.index(max(due))
        batch, place = divmod(index, groups_per_step)
        task = sources[chosen].task(taken[chosen])
        taken[chosen] += 1
        yield (
            chosen,
            replace(task, batch_id=batch, task_id=place, seed=derive_seed(derive_seed(seed, batch + 1), place)),
        )


def eval_tasks(sources: Sequence[Source], seed: int) -> list[tuple[int, Task]]:
    """With the same random numbers every time, so that a change is the model's."""
    tasks = [(i, task) for i, source in enumerate(sources) for task in source.eval_tasks]
    return [
        (i, replace(task, task_id=place, seed=derive_seed(seed, "eval", place), is_eval=True))
        for place, (i, task) in enumerate(tasks)
    ]
