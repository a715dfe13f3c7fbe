"""The batch source of reinforcement learning: each step gets the oldest groups that were sampled.

With `rl.max_staleness`, later groups start early. They pause for the update, and then decode on.
With oversampling, extra groups start before they are admitted. A step looks at the same groups as
without them, and aborts those that it has not come to.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from deepspeed_rl.buffer.staleness import StalenessManager
from deepspeed_rl.checkpoint.saved_groups import SavedCalls
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.data.order import StreamPosition, TaskStream
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.heartbeat import Heartbeat
from deepspeed_rl.errors import InputError
from deepspeed_rl.memory.usage import collect_garbage_rarely
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.monitoring.metrics import compute_step_metrics
from deepspeed_rl.rewards.failures import find_group_failure
from deepspeed_rl.rollout.journal import Journal
from deepspeed_rl.seeds import episode_seed
from deepspeed_rl.trainer.algorithm import Algorithm
from deepspeed_rl.trainer.batch_source import (
    BatchSourceState,
    GroupReader,
    list_overlong_rows,
    restore_data_position,
)
from deepspeed_rl.trainer.dispatch import BatchLimits
from deepspeed_rl.trainer.learner import ModelEngine, UseReference
from deepspeed_rl.trainer.lost_tasks import LostTasks
from deepspeed_rl.trainer.rollout_worker import PendingGroup, RolloutWorker
from deepspeed_rl.types import Group, Result, Status, episode_reward
from deepspeed_rl.workflows.sources import Source

if TYPE_CHECKING:
    from deepspeed_rl.curriculum.task_stream import SampledTaskStream
    from deepspeed_rl.trainer.oversampling import Oversampler

# Training stops after this many groups in a row without a reward, or two steps' worth.
MIN_UNSCORED_GROUPS = 20


class GroupSummary(NamedTuple):
    """What every rank must know about a group to decide whether the step trains on it."""

    ok: bool
    error_message: str | None
    distinct_rewards: int
    is_unusable: bool
    has_signal: bool


def summarize_group(group: Group, algorithm: Algorithm) -> GroupSummary:
    rewards = {episode_reward(episode) for episode in group.episodes} - {None}
    status = group.status
    has_signal = algorithm.has_signal(group)
    return GroupSummary(status.ok, status.message, len(rewards), status.is_unusable, has_signal)


class RolloutCollector:
    """A `BatchSource` whose batches the policy samples.

    Groups are numbered through the whole run, in the order in which they are admitted.
    """

    generates = True

    def __init__(
        self,
        rl: Settings,
        sources: Sequence[Source],
        worker: RolloutWorker,
        heartbeat: Heartbeat,
        algorithm: Algorithm,
        oversampler: "Oversampler | None" = None,
        sampled_tasks: "SampledTaskStream | None" = None,
    ) -> None:
        self.engine = worker.server.engine
        self._rl = rl
        self._sources = sources
        self._worker = worker
        self._algorithm = algorithm
        self._heartbeat = heartbeat
        self.sampled_tasks = sampled_tasks
        self._tasks = sampled_tasks or TaskStream(sources, rl.seed, rl.prompts_per_step)
        self._staleness = StalenessManager(rl.prompts_per_step, rl.max_staleness, rl.steps)
        self._oversampler = oversampler

        # The groups that no step has used yet, by number. None is ever evicted.
        self._pending: dict[int, PendingGroup] = {}
        # The position in the data before each of them was drawn.
        self._positions: dict[int, StreamPosition] = {}
        # The results of those that have finished on this rank, for a checkpoint or from one.
        self._results: dict[int, Result] = {}
        # Only with staleness can a checkpoint find groups half sampled.
        self._journal = Journal() if rl.max_staleness else None
        worker.server.journal = self._journal

        window = max(MIN_UNSCORED_GROUPS, 2 * rl.prompts_per_step)
        self._lost_tasks = LostTasks(rl, sources)
        self._recent_unscored: deque[bool] = deque(maxlen=window)
        self._state: BatchSourceState = {}
        self._release_groups_before(0)

    # This ends only after the groups' lists of tokens are freed, so no collection walks them.
    @collect_garbage_rarely()
    def next_batch(self) -> tuple[dict[int, Group], Metrics]:
        """Samples and scores a step's groups. One that fails or is filtered out is replaced."""
        rl = self._rl
        stats_before = self.engine.stats.copy()
        groups: dict[int, Group] = {}
        dropped: list[Group] = []
        num_accepted = 0
        # Dynamic sampling filters out groups whose rewards are all equal, but only so many.
        filter_budget = 0
        if rl.algorithm.dynamic_sampling:
            filter_budget = rl.algorithm.compute_filter_budget(rl.prompts_per_step)

        num_groups = self._size_next_batch()
        with self._worker.awake():
            while num_accepted < num_groups:
                oldest = self._start_and_take(num_groups - num_accepted, filter_budget)
                pending = [self._pending[number] for number in oldest]
                local_groups = {
                    index: self._fail_if_ungraded(group)
                    for index, group in self._worker.finish(pending).items()
                }

                # All ranks see all summaries, so they make the same decisions.
                summaries = [
                    (index, summarize_group(group, self._algorithm))
                    for index, group in local_groups.items()
                ]
                for index, summary in sorted(collectives.all_gather_objects(summaries)):
                    self._check_failures(summary, pending[index].source_index)
                    self._check_rewards(summary, self._sources[pending[index].source_index])
                    is_filtered = summary.ok and not summary.has_signal and filter_budget > 0
                    if self._oversampler:
                        self._oversampler.record_group(summary.ok and summary.has_signal)
                    if is_filtered:
                        filter_budget -= 1
                    if summary.ok and not is_filtered:
                        if index in local_groups:
                            groups[num_accepted] = local_groups[index]
                        num_accepted += 1
                    else:
                        if index in local_groups:
                            dropped.append(local_groups[index])
                        self._staleness.drop()
            num_aborted = self._abort_extra_groups()
        self._release_groups_before(oldest.stop)

        rank_stats = collectives.all_gather_objects([self.engine.stats - stats_before])
        metrics = compute_step_metrics(
            list(groups.values()), dropped, self._sources, self.engine.version
        )
        if self._oversampler:
            metrics["tasks/aborted"] = num_aborted
        if self.sampled_tasks:
            examined = [*groups.values(), *dropped]
            metrics |= self.sampled_tasks.finish_batch(examined, self._algorithm.has_signal)
        metrics["time/flip"] = self._worker.flip_seconds
        metrics["rollout/decode_steps"] = max(stats["decode_steps"] for stats in rank_stats)
        metrics["rollout/prefill_tokens"] = sum(stats["prefill_tokens"] for stats in rank_stats)
        metrics["rollout/sampled_tokens"] = sum(stats["sampled_tokens"] for stats in rank_stats)
        return groups, metrics

    def skip_batch(self) -> None:
        if self._rl.max_staleness:
            raise InputError(
                "A callback wants to skip a batch, but with rl.max_staleness it has begun already."
            )
        num_groups = self._size_next_batch()
        self._staleness.admit(self.engine.version)
        skipped = self._staleness.take_oldest(num_groups)
        for _ in skipped:
            self._tasks.draw()
            self._staleness.drop()
        self._release_groups_before(skipped.stop)

    def _size_next_batch(self) -> int:
        """Returns its number of groups. With a `row_order`, an epoch's last batch may be short."""
        size = self._rl.prompts_per_step
        source = self._sources[0]
        if not source.row_order or source.stream or self._rl.max_staleness:
            return size
        epoch_rows = len(source.row_order(0))
        # A group that was replaced has moved the position, but must not change the sizes.
        first_row = self._tasks.position.rows[0] % epoch_rows // size * size
        num_groups = min(size, epoch_rows - first_row)
        self._staleness.shorten_step(size - num_groups)
        return num_groups

    def _start_and_take(self, num_needed: int, filter_budget: int) -> range:
        """Starts the groups that are due, and returns the numbers of the next ones to look at."""
        staleness = self._staleness
        staleness.admit(self.engine.version)
        num_started = sum(self._tasks.position.taken)
        num_unexamined = num_started - staleness.num_taken
        if num_unexamined and not self._rl.max_staleness:
            # A group that joined the extra ones now would do so at a moment that depends on
            # timing, and other batches round differently.
            return staleness.take_oldest(min(num_needed, num_unexamined))

        end = staleness.admitted
        if self._oversampler:
            count = self._oversampler.count_groups(num_needed, filter_budget)
            end = max(end, staleness.num_taken + count)
        for number in range(num_started, end):
            self._start_group(number)
        return staleness.take_oldest(num_needed)

    def _abort_extra_groups(self) -> int:
        """Forgets the groups that were never admitted, and returns their number.

        Their tasks are drawn again, with the same numbers and seeds.
        """
        numbers = range(self._staleness.admitted, sum(self._tasks.position.taken))
        if not numbers:
            return 0
        assert self._oversampler
        extra_groups = [self._pending[number] for number in numbers]
        if not self._oversampler.can_interrupt:
            self._worker.wait_for(extra_groups)
        self._tasks.position = self._positions[numbers.start]
        for number in numbers:
            del self._pending[number], self._positions[number]
        self._worker.abort(extra_groups)
        for number in numbers:
            self._results.pop(number, None)
        return len(numbers)

    def _start_group(self, number: int) -> None:
        """Draws the next task and submits it, unless a checkpoint has brought its result."""
        self._positions[number] = self._tasks.position
        source_index, task = self._tasks.draw()
        if number in self._results:
            restored: Future[Result] = Future()
            restored.set_result(self._results[number])
            self._pending[number] = PendingGroup(source_index, task, restored)
            return
        samples = self._rl.sampling.n_samples_per_prompt
        group = self._worker.submit(number, source_index, task, samples)
        self._pending[number] = group
        if group.future and self._journal:
            group.future.add_done_callback(functools.partial(self._keep_result, number))

    def _keep_result(self, number: int, future: "Future[Result]") -> None:
        # A launcher's signal also ends the processes of tools and environments, which spoils
        # the results that come after it.
        if self._heartbeat.signal or future.cancelled() or future.exception():
            return
        self._results[number] = future.result()

    def _fail_if_ungraded(self, group: Group) -> Group:
        """Fails a group whose failed episodes have no graded one to rank below, as in an outage."""
        failure = find_group_failure(group.episodes)
        if not failure or self._rl.algorithm.advantage == "teacher":
            return group
        return group._replace(status=Status(False, group.status.metric, failure))

    def _check_failures(self, summary: GroupSummary, source_index: int) -> None:
        if summary.is_unusable:
            self._lost_tasks.record_unusable(summary.error_message)
        else:
            self._lost_tasks.record(source_index, summary.ok, summary.error_message)

    def _check_rewards(self, summary: GroupSummary, source: Source) -> None:
        """Stops a run whose reward has scored nothing for a long time."""
        if not summary.ok or not source.reward or self._rl.algorithm.advantage == "teacher":
            return
        window = self._recent_unscored
        window.append(summary.distinct_rewards == 0)
        if len(window) == window.maxlen and all(window):
            raise InputError(
                f"No sample of the last {len(window)} groups got a reward, so training stops. "
                "The reward gives only None."
            )

    def _release_groups_before(self, first_unused: int) -> None:
        """Ends a batch. Until then its groups are kept, since a checkpoint may need them."""
        position = self._positions.get(first_unused, self._tasks.position)
        self._state = {
            "taken": position.taken,
            "rows": position.rows,
            "dropped": self._staleness.dropped,
            **self._lost_tasks.state_dict(),
            "unscored": list(self._recent_unscored),
        }
        if self._oversampler:
            self._state |= self._oversampler.state_dict()
            for source, num_rows in zip(self._sources, position.rows, strict=True):
                if source.stream:
                    source.stream.keep_tasks_from(num_rows)
        for by_number in self._pending, self._positions, self._results:
            for number in list(by_number):
                if number < first_unused:
                    del by_number[number]
        if self._journal:
            running_seeds = []
            for number, group in self._pending.items():
                if group.future and number not in self._results:
                    running_seeds += self._list_episode_seeds(group)
            self._journal.keep_only(running_seeds)

    def _list_episode_seeds(self, group: PendingGroup) -> list[int]:
        samples = self._rl.sampling.n_samples_per_prompt
        return [episode_seed(group.task.seed, sample) for sample in range(samples)]

    def sync_weights(self, version: int) -> None:
        self.engine.sync_weights(version)

    def evaluate(
        self, policy: ModelEngine, limits: BatchLimits, use_reference: UseReference | None
    ) -> tuple[list[Group], Metrics]:
        groups, metrics = self._worker.evaluate()
        numbered_groups = enumerate(groups)
        for source in self._sources:
            for name, tasks in source.eval_sets.items():
                local_groups = {}
                for row, (number, group) in enumerate(
                    itertools.islice(numbered_groups, len(tasks))
                ):
                    if group.episodes and self._worker.is_local(number):
                        local_groups[row] = group
                more = self._algorithm.evaluate(
                    local_groups, len(tasks), policy, limits, use_reference
                )
                prefix = "/".join(filter(None, ("eval", source.name, name)))
                metrics |= {f"{prefix}/{key}": value for key, value in more.items()}
        return groups, metrics

    def state_dict(self) -> BatchSourceState:
        return self._state | {"too_long": list_overlong_rows(self._sources)}

    def list_unfinished_groups(self) -> Iterator[tuple[int, Result | None, SavedCalls]]:
        # Without staleness, only an interrupted step has any, and it is simply repeated.
        if not self._journal:
            return
        for number, group in self._pending.items():
            # An extra group of an interrupted step might come back when it is too stale.
            if group.future and number < self._staleness.admitted:
                calls = self._journal.export(self._list_episode_seeds(group))
                yield number, self._results.get(number), calls

    def restore(self, state: BatchSourceState, groups: Mapping[int, GroupReader]) -> None:
        self._tasks.position = restore_data_position(self._sources, state)
        self._staleness.restore(sum(state["taken"]), state["dropped"])
        self._lost_tasks.load_state_dict(state)
        self._recent_unscored.extend(state["unscored"])
        if self._oversampler:
            self._oversampler.load_state_dict(state)
        self._release_groups_before(self._staleness.admitted)
        if not self._journal:
            return
        # The number of ranks may have changed, so the groups are assigned anew.
        for number, read_group in groups.items():
            if self._worker.is_local(number):
                result, calls = read_group()
                if result:
                    self._results[number] = result
                self._journal.load(calls)
