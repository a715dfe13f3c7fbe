"""The order in which a run draws its tasks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..experience import Task
from ..seeds import derive_seed
from .sources import Source


class Position(NamedTuple):
    """For each source: the tasks that it has given, and its rows so far, those that were too long included."""

    taken: tuple[int, ...]
    rows: tuple[int, ...]


class TaskStream:
    """Endless. At any point, every source has had its share, to within one task."""

    def __init__(self, sources: Sequence[Source], seed: int, groups_per_step: int) -> None:
        self._sources, self._seed, self._groups_per_step = sources, seed, groups_per_step
        self.position = Position((0,) * len(sources), (0,) * len(sources))

    def draw(self) -> tuple[int, Task]:
        """A source's index, and its next task."""
        (taken, rows), weights = map(list, self.position), [source.weight for source in self._sources]
        index = sum(taken)
        due = [(index + 1) * weight / sum(weights) - had for weight, had in zip(weights, taken, strict=True)]
        chosen, task = due.index(max(due)), None
        while task is None:
            task = self._sources[chosen].task_at(rows[chosen])
            rows[chosen] += 1
        taken[chosen] += 1
        self.position = Position(tuple(taken), tuple(rows))
        batch, place = divmod(index, self._groups_per_step)
        seed = derive_seed(derive_seed(self._seed, batch + 1), place)
        return chosen, replace(task, batch_id=batch, task_id=place, seed=seed)


def eval_tasks(sources: Sequence[Source], seed: int) -> list[tuple[int, Task]]:
    """With the same random numbers every time, so that a change is the model's."""
    tasks = [(i, task) for i, source in enumerate(sources) for each in source.eval_sets.values() for task in each]
    return [
        (i, replace(task, task_id=place, seed=derive_seed(seed, "eval", place), is_eval=True))
        for place, (i, task) in enumerate(tasks)
    ]
