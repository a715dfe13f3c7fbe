"""The order in which a run draws its tasks. It depends only on the seed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from deepspeed_rl.seeds import derive_seed
from deepspeed_rl.types import Task

# Maps an epoch, from 0, to the indices of its rows in order. Every epoch has equally many. It is
# called for each row that is drawn, so it should cache its result.
RowOrder: TypeAlias = Callable[[int], Sequence[int]]


class TaskSource(Protocol):
    """A data set or an environment.

    Attributes:
        weight: The source's share of the training tasks, relative to the other sources.
        eval_sets: The evaluation tasks, by the name of their set.
    """

    weight: float
    eval_sets: dict[str, list[Task]]

    def get_task(self, index: int) -> Task | None:
        """Returns a task of the source's endless sequence, or None if its prompt is too long."""


class StreamPosition(NamedTuple):
    """How far a `TaskStream` has read each source. Checkpoints store these field names.

    Attributes:
        taken: The number of tasks that were drawn.
        rows: The number of rows that were read, including those that were skipped as too long.
    """

    taken: tuple[int, ...]
    rows: tuple[int, ...]


class TaskStream:
    """Interleaves the sources without end. Each one always has its share, to within one task."""

    def __init__(self, sources: Sequence[TaskSource], seed: int, groups_per_step: int) -> None:
        self._sources = sources
        self._seed = seed
        self._groups_per_step = groups_per_step
        zeros = (0,) * len(sources)
        self.position = StreamPosition(taken=zeros, rows=zeros)

    def draw(self) -> tuple[int, Task]:
        """Returns a source's index and its next task, with the task's ids and seed filled in."""
        taken = list(self.position.taken)
        rows = list(self.position.rows)
        number = sum(taken)
        batch_id, task_id = divmod(number, self._groups_per_step)

        source_index = choose_source([source.weight for source in self._sources], taken)
        task, rows[source_index] = self._read_task(number, source_index, rows[source_index])
        taken[source_index] += 1
        self.position = StreamPosition(tuple(taken), tuple(rows))

        batch_seed = derive_seed(self._seed, batch_id + 1)
        seed = derive_seed(batch_seed, task_id)
        return source_index, replace(task, batch_id=batch_id, task_id=task_id, seed=seed)

    def _read_task(self, number: int, source_index: int, position: int) -> tuple[Task, int]:
        """Returns the task of the group with this number, and the source's position after it."""
        task = None
        while task is None:
            task = self._sources[source_index].get_task(position)
            position += 1
        return task, position


def choose_source(weights: Sequence[float], taken: Sequence[int]) -> int:
    """Returns the index of the source that is furthest behind its share of the tasks."""
    total_weight = sum(weights)
    total_tasks = sum(taken) + 1
    deficits = [
        total_tasks * weight / total_weight - count
        for weight, count in zip(weights, taken, strict=True)
    ]
    return deficits.index(max(deficits))


def iter_eval_tasks(sources: Sequence[TaskSource], seed: int) -> Iterator[tuple[int, Task]]:
    """Yields every evaluation task after its source's index.

    Each evaluation uses the same seeds, so a change in its result comes from the model.
    """
    task_id = 0
    for source_index, source in enumerate(sources):
        for tasks in source.eval_sets.values():
            for task in tasks:
                task_seed = derive_seed(seed, "eval", task_id)
                yield source_index, replace(task, task_id=task_id, seed=task_seed, is_eval=True)
                task_id += 1


def select_row(index: int, num_rows: int, seed: int, shuffle: bool) -> int:
    """Returns the row at `index` of an endless sequence in which each epoch has every row once."""
    epoch, index_in_epoch = divmod(index, num_rows)
    if not shuffle:
        return index_in_epoch
    return int(_shuffle_epoch(num_rows, seed, epoch)[index_in_epoch])


def select_ordered_row(index: int, order: RowOrder) -> int:
    """Returns the row at `index` of the endless sequence of `order`'s epochs."""
    epoch, index_in_epoch = divmod(index, len(order(0)))
    return order(epoch)[index_in_epoch]


@functools.lru_cache(maxsize=16)
def _shuffle_epoch(num_rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(num_rows)
