"""Supervised training: the rows' own replies take the place of a rollout. Evaluation may still sample."""

import statistics

from ..data.demonstrations import demonstration
from ..data.order import eval_tasks
from ..experience import Task
from ..output.logs import Metrics
from ..runtime import ranks
from ..workflows.results import Group, Status
from .collector import Collector
from .companions import for_each_action
from .step_data import BatchLimits, StepData


class Demonstrations(Collector):
    """Every rank reads the same rows, so nothing is exchanged."""

    def next_step(self) -> tuple[list[Group], Metrics]:
        groups = [self._group(*self._stream.draw()) for _ in range(self._rl.prompts_per_step)]
        self._end_step(0)
        lengths = (sum(e.action_count for e in group.episodes[0]) for group in groups)
        return groups, {"response/length": statistics.fmean(lengths)}

    def evaluate(self) -> tuple[list[Group], Metrics]:
        return super().evaluate() if any(source.reward for source in self._sources) else ([], {})

    def held_out_loss(self, engine: object, limits: BatchLimits) -> Metrics:
        start, groups = ranks.now(), [self._group(*each) for each in eval_tasks(self._sources, self._rl.seed)]
        logprobs = for_each_action(engine, StepData([group.episodes for group in groups], 0, limits))
        return {"eval/loss": -float(logprobs.mean()), "time/eval": ranks.now() - start}

    def _group(self, source: int, task: Task) -> Group:
        limits = self.engine.limits
        return Group(
            source, task, Status(True, {}), [demonstration(task, self.engine.tokenizer, limits.eos_ids, limits.context)]
        )
