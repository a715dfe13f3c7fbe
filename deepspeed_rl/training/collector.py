"""Plays groups on all ranks, and hands each step the oldest. Later ones keep decoding, and pause for the update."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

from ..buffer.staleness import Admissions, Gate
from ..errors import InputError, warn_once
from ..experience import Experience, Task, episode_reward, episodes_of
from ..rollout.server import EngineServer
from ..settings import Settings
from ..workflows.results import Status
from . import ranks
from .sources import Source, eval_tasks, task_stream

FAILURE_WINDOW, MOST_FAILURES = 20, 0.9


class Group(NamedTuple):
    source: int
    task: Task
    status: Status
    episodes: list[list[Experience]]


class _Slot(NamedTuple):
    """A group that has been admitted. Only the rank that plays it has its future."""

    source: int
    task: Task
    future: "Future[Any] | None"


class Collector:
    """All ranks call its methods together, and get the same groups."""

    def __init__(self, rl: Settings, sources: Sequence[Source], server: EngineServer, runner: Any) -> None:
        self._rl, self._sources, self._server, self._runner = rl, sources, server, runner
        self._stream = task_stream(sources, rl.seed, rl.prompts_per_step)
        self.admissions = Admissions(rl.prompts_per_step, rl.max_staleness, rl.steps)
        self._buffer: dict[int, _Slot] = {}  # never evicts
        self._recent: deque[bool] = deque(maxlen=max(FAILURE_WINDOW, 2 * rl.prompts_per_step))
        self._unscored: deque[bool] = deque(maxlen=self._recent.maxlen)
        self._rank, limit = dist.get_rank(), rl.max_concurrent_rollouts
        self._players = min(dist.get_world_size(), limit or dist.get_world_size())
        self._gate = Gate(limit and len(range(self._rank, limit, self._players)))
        self.flip_seconds = 0.0

    def next_step(self) -> tuple[list[Group], list[Group]]:
        """The groups to train on, and those that failed or were filtered on the way."""
        rl, groups, dropped = self._rl, list[Group](), list[Group]()
        may_filter = (rl.algorithm.max_sampling_tries - 1) * rl.prompts_per_step if rl.algorithm.dynamic_sampling else 0
        with self._awake():
            while missing := rl.prompts_per_step - len(groups):
                for index in self.admissions.admit(self._server.version):
                    self._buffer[index] = self._start(index, *next(self._stream), rl.sampling.n_samples_per_prompt)
                for group in self._finish([self._buffer.pop(index) for index in self.admissions.oldest(missing)]):
                    self._recent.append(group.status.ok)
                    self._check_scores(group)
                    if not group.status.ok:
                        self._check_failures(group)
                    elif may_filter and len(set(map(episode_reward, group.episodes)) - {None}) < 2:
                        may_filter -= 1
                    else:
                        groups.append(group)
                        continue
                    dropped.append(group)
                    self.admissions.drop()
        return groups, dropped

    def evaluate(self) -> list[Group]:
        with self._awake():
            tasks = eval_tasks(self._sources, self._rl.seed)
            return self._finish([self._start(i, source, task, 1) for i, (source, task) in enumerate(tasks)])

    def close(self) -> None:
        self._gate.close()
        self._runner.close()

    @contextmanager
    def _awake(self) -> Iterator[None]:
        start = time.perf_counter()
        with self._server.awake():
            awake = ranks.now()
            yield
            played = time.perf_counter()
        self.flip_seconds = awake - start + ranks.now() - played

    def _start(self, index: int, source: int, task: Task, samples: int) -> _Slot:
        if index % self._players != self._rank:
            return _Slot(source, task, None)
        future = self._gate.submit(lambda: self._runner.submit(task, samples))
        future.add_done_callback(self._server.notify)
        return _Slot(source, task, future)

    def _finish(self, slots: list[_Slot]) -> list[Group]:
        """Waits for these groups, wherever they are played, and scores them."""
        futures = {i: slot.future for i, slot in enumerate(slots) if slot.future}
        self._runner.catch_up()
        for future in futures.values():
            self._server.serve(future.done)
        mine = {i: (future.result()[0], episodes_of(future.result()[1])) for i, future in futures.items()}
        for index, source in enumerate(self._sources):
            pairs = [
                (slots[i].task, e) for i, (_, episodes) in mine.items() if slots[i].source == index for e in episodes
            ]
            if source.reward and pairs:
                tasks, episodes = zip(*pairs, strict=True)
                source.reward.finish(tasks, episodes, self._server.version)
            elif (
                source.workflow
                and not source.reward
                and pairs
                and all(e.reward is None for _, episode in pairs for e in episode)
            ):
                warn_once("A workflow gave no reward. Return model.experiences(reward), or set rl.reward.")
        self._server.serve(ranks.arrive())
        results = dict(ranks.exchange(list(mine.items())))
        return [Group(slot.source, slot.task, *results[i]) for i, slot in enumerate(slots)]

    def _check_failures(self, last: Group) -> None:
        failures, tasks = self._recent.count(False), len(self._recent)
        if tasks == self._recent.maxlen and failures >= MOST_FAILURES * tasks:
            raise InputError(
                f"{failures} of the last {tasks} tasks failed, so training stops. The last error, whose traceback "
                f"is logged above: {last.status.message!r}"
            )

    def _check_scores(self, group: Group) -> None:
        if group.episodes and self._sources[group.source].reward and self._rl.algorithm.advantage != "teacher":
            self._unscored.append(all(episode_reward(episode) is None for episode in group.episodes))
            if self._unscored.count(True) == self._unscored.maxlen:
                raise InputError(
                    f"No sample of the last {len(self._unscored)} groups got a reward, so training stops. The reward "
                    "gives only None, crashes, or takes longer than rl.reward_timeout."
                )
