"""One rank's part in sampling and scoring groups, for training and for evaluation alike."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

import torch.distributed as dist

from deepspeed_rl.config.settings import Settings
from deepspeed_rl.data.order import iter_eval_tasks
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.heartbeat import Heartbeat
from deepspeed_rl.errors import warn_once
from deepspeed_rl.memory.usage import collect_garbage_rarely, explain_out_of_memory
from deepspeed_rl.monitoring.eval_metrics import compute_eval_metrics
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.rewards.reward import holds_environments
from deepspeed_rl.rollout.server import KV_CACHE, EngineServer
from deepspeed_rl.types import (
    Experience,
    Group,
    Result,
    Status,
    Task,
    episode_reward,
    split_into_episodes,
)
from deepspeed_rl.workflows.runner import TaskRunner
from deepspeed_rl.workflows.sources import Source


class PendingGroup(NamedTuple):
    """A group that has been submitted. Every rank knows its task."""

    source_index: int
    task: Task
    future: "Future[Result] | None"  # None on all ranks but the one that samples it.

    def to_group(self, status: Status, experiences: Iterable[Experience]) -> Group:
        return Group(self.source_index, self.task, status, split_into_episodes(experiences))


class RolloutWorker:
    """Samples and scores this rank's share of the groups. All ranks call its methods together.

    Groups go to the ranks in turn, by their number. A group stays on the rank that sampled it.

    Attributes:
        server: Passes the workflows' requests to the rollout engine.
        runner: Runs each task's workflow, which by default is a single turn.
        flip_seconds: The time that the last `awake` took to switch to decoding and back.
    """

    def __init__(
        self,
        rl: Settings,
        sources: Sequence[Source],
        server: EngineServer,
        runner: TaskRunner,
        heartbeat: Heartbeat,
    ) -> None:
        self.server = server
        self.runner = runner
        self.flip_seconds = 0.0
        self._rl = rl
        self._sources = sources
        self._heartbeat = heartbeat
        self._rank = dist.get_rank()
        self._num_rollout_ranks = dist.get_world_size()
        self._gate: asyncio.Semaphore | None = None
        limit = rl.max_concurrent_rollouts
        if limit:
            # The limit is for all ranks together. If it is small, some ranks sample nothing.
            self._num_rollout_ranks = min(self._num_rollout_ranks, limit)
            local_limit = len(range(self._rank, limit, self._num_rollout_ranks))
            self._gate = asyncio.Semaphore(local_limit)

    @property
    def limiting_cache_tokens(self) -> int | None:
        """The KV cache's size, if that limits an episode before the model's context does."""
        if self.server.limited_by != KV_CACHE:
            return None
        return self.server.engine.config.kv_cache_tokens

    def is_local(self, number: int) -> bool:
        """True if the group with this number belongs to this rank."""
        return number % self._num_rollout_ranks == self._rank

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Flips the model from training to decoding, and back at the end."""
        collectives.barrier()
        start_time = time.perf_counter()
        with explain_out_of_memory("decoding"), self.server.awake():
            wake_seconds = collectives.get_synchronized_time() - start_time
            yield
            end_time = time.perf_counter()
        sleep_seconds = collectives.get_synchronized_time() - end_time
        self.flip_seconds = wake_seconds + sleep_seconds

    def submit(self, number: int, source_index: int, task: Task, samples: int) -> PendingGroup:
        """Starts `samples` episodes of the task, if the group with this number is this rank's."""
        if not self.is_local(number):
            return PendingGroup(source_index, task, None)
        future = self.runner.submit(task, samples, gate=self._gate)
        future.add_done_callback(self.server.notify)
        return PendingGroup(source_index, task, future)

    def finish(self, pending: Sequence[PendingGroup]) -> dict[int, Group]:
        """Decodes until these groups have ended on all ranks. Other groups decode meanwhile.

        Returns:
            This rank's groups with their rewards, by their index in `pending`.
        """
        self.runner.wait_until_idle()
        groups: dict[int, Group] = {}
        copies: dict[int, list[Experience]] = {}
        unscored: list[Group] = []
        for index, entry in enumerate(pending):
            if not entry.future:
                continue
            self._decode_until(entry.future.done)
            if self._heartbeat.signal:
                groups.clear()
                unscored.clear()
                break
            status, experiences = entry.future.result()
            groups[index] = entry.to_group(status, experiences)
            # The update reads arrays. They are made now, while the device decodes later groups.
            copies[index] = [Experience.from_record(each.to_record()) for each in experiences]
            reward = self._sources[entry.source_index].reward
            # An evaluation has too many samples for an instance each.
            needs_whole_batch = reward and reward.needs_whole_batch and not entry.task.is_eval
            if holds_environments(groups[index].episodes) and not needs_whole_batch:
                # The sooner the instances return to their pool, the fewer have to be made.
                self._score([groups[index]])
            else:
                unscored.append(groups[index])
        self._score(unscored)
        self._decode_until_all_ranks_are_here()

        for index, group in groups.items():
            _copy_scores(itertools.chain(*group.episodes), copies[index])
            groups[index] = pending[index].to_group(group.status, copies[index])
        return groups

    def wait_for(self, pending: Sequence[PendingGroup]) -> None:
        """Decodes until these groups have ended on all ranks, and leaves their results unread."""
        for entry in pending:
            if entry.future:
                self._decode_until(entry.future.done)
        self._decode_until_all_ranks_are_here()

    def abort(self, pending: Sequence[PendingGroup]) -> None:
        """Cancels these groups' workflows, rewards and requests."""
        self.runner.abort([entry.future for entry in pending if entry.future])
        self.server.close_cancelled_requests()

    @collect_garbage_rarely()
    def evaluate(self) -> tuple[list[Group], Metrics]:
        """Samples and scores the held-out tasks. Returns all ranks' groups, and the metrics."""
        start_time = collectives.get_synchronized_time()
        samples = self._rl.eval.sampling.n_samples_per_prompt
        with self.awake():
            pending = []
            for number, (source_index, task) in enumerate(
                iter_eval_tasks(self._sources, self._rl.seed)
            ):
                pending.append(self.submit(number, source_index, task, samples))
            local_groups = self.finish(pending)

        local_statuses = [(index, group.status) for index, group in local_groups.items()]
        statuses = dict(collectives.all_gather_objects(local_statuses))
        groups = []
        for index, experiences in all_gather_experiences(local_groups).items():
            groups.append(pending[index].to_group(statuses[index], experiences))
        metrics = compute_eval_metrics(groups, self._sources, self._rl.eval)
        metrics["time/eval"] = collectives.get_synchronized_time() - start_time
        return groups, metrics

    def _decode_until(self, is_done: Callable[[], bool]) -> None:
        self.server.serve(lambda: self._heartbeat.should_stop() or is_done())

    def _decode_until_all_ranks_are_here(self) -> None:
        self._decode_until(collectives.async_barrier())
        self.server.drain()
        self._heartbeat.stop_if_asked()

    def _score(self, groups: Sequence[Group]) -> None:
        """Completes the episodes' rewards, in one batch for each data source."""
        for source_index, source in enumerate(self._sources):
            tasks: list[Task] = []
            episodes: list[list[Experience]] = []
            for group in groups:
                if group.source == source_index:
                    tasks += [group.task] * len(group.episodes)
                    episodes += group.episodes
            if not episodes:
                continue
            if source.reward:
                source.reward.finalize_rewards(tasks, episodes, self.server.version)
                is_scored = any(each[-1].scores or each[-1].failure for each in episodes)
                if not is_scored:
                    warn_once(
                        f"The workflow gives its own rewards, so {source.config_key}.reward has "
                        "not scored its episodes. To use it, return model.experiences()."
                    )
            elif source.workflow and all(episode_reward(each) is None for each in episodes):
                warn_once(
                    "A workflow gave no reward. Return model.experiences(reward), or set rl.reward."
                )


def _copy_scores(originals: Iterable[Experience], copies: Iterable[Experience]) -> None:
    for original, copy in zip(originals, copies, strict=True):
        copy.reward = original.reward
        copy.failure = original.failure
        copy.scores = original.scores
        copy.feedback = original.feedback
        copy.metrics = original.metrics


def all_gather_experiences(groups: Mapping[int, Group]) -> dict[int, list[Experience]]:
    """Returns the experiences of all ranks' groups, in the order of the groups' indices.

    This rank's are the very objects in `groups`. The others' images come without their pixels.
    """
    local: dict[int, list[Experience]] = {}
    outgoing = []
    for index, group in groups.items():
        local[index] = list(itertools.chain(*group.episodes))
        outgoing.append((index, [_to_record_without_pixels(each) for each in local[index]]))

    gathered = {}
    for index, records in sorted(collectives.all_gather_objects(outgoing)):
        if index in local:
            gathered[index] = local[index]
        else:
            gathered[index] = [Experience.from_record(record) for record in records]
    return gathered


def _to_record_without_pixels(experience: Experience) -> dict:
    record = experience.to_record()
    record["images"] = [tuple(image._replace(data=b"")) for image in experience.images]
    return record
