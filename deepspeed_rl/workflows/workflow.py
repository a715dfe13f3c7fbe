"""A workflow plays one sample of one task. All of a step's run at once, and share the engine's batches."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from ..coroutines import run_to_end
from ..experience import Experience, ExperienceId, Task
from ..rollout import Completion, SamplingConfig
from ..rollout.streaming import StreamingEngine
from ..seeds import derive_seed


class ModelHandle:
    """The policy as one run sees it. Each turn's seed follows from the run's."""

    def __init__(self, engine: StreamingEngine, sampling: SamplingConfig, seed: int) -> None:
        self._engine, self._sampling, self._seed, self._turns = engine, sampling, seed, 0

    async def generate(self, prompt_ids: Sequence[int]) -> Completion:
        self._turns += 1
        sampling = replace(self._sampling, n_samples_per_prompt=1, seed=derive_seed(self._seed, self._turns))
        return await self._engine.generate_async(prompt_ids, sampling)


class Workflow(ABC):
    @abstractmethod
    async def run(self, task: Task, model: ModelHandle, run_id: ExperienceId) -> list[Experience]: ...


class SingleTurn(Workflow):
    async def run(self, task: Task, model: ModelHandle, run_id: ExperienceId) -> list[Experience]:
        c = await model.generate(task.prompt_ids)
        assert c.finish_reason
        action_mask = [False] * len(c.prompt_ids) + [True] * len(c.generated_ids)
        return [
            Experience(run_id, c.prompt_ids + c.generated_ids, action_mask, c.logprobs, c.versions, c.finish_reason)
        ]


def run_workflows(workflow: Workflow, runs: Sequence[tuple[Task, ModelHandle, ExperienceId]]) -> list[Experience]:
    async def run_all() -> list[list[Experience]]:
        return await asyncio.gather(*(workflow.run(*run) for run in runs))

    return [experience for experiences in run_to_end(run_all()) for experience in experiences]
