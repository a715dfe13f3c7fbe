"""The batch source of SFT and DPO: the batches are the replies that the data holds."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from deepspeed_rl.checkpoint.saved_groups import SavedCalls
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.data.order import choose_source
from deepspeed_rl.data.supervised.table import Skip, TokenizedRow
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.batch_source import BatchSourceState, GroupReader
from deepspeed_rl.trainer.dispatch import BatchLimits
from deepspeed_rl.trainer.learner import ModelEngine, UseReference
from deepspeed_rl.trainer.lost_tasks import LostTasks
from deepspeed_rl.trainer.rollout_worker import RolloutWorker
from deepspeed_rl.trainer.supervised.epochs import EpochPlan, count_fitting_rows
from deepspeed_rl.trainer.supervised.held_out import HeldOutLoss
from deepspeed_rl.trainer.supervised.rows import (
    MAX_NAMED_ROWS,
    build_group,
    describe_skip,
    tokenize_together,
)
from deepspeed_rl.types import Group, Result
from deepspeed_rl.workflows.sources.supervised import RowLocation, SupervisedSource

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 10_000

# A good row, and its tokens if this rank has them.
_DrawnRow = tuple[RowLocation, TokenizedRow | None]


class SupervisedBatchSource:
    """A `BatchSource` in which a row is a group: of one episode, or of the chosen and the rejected.

    A rank tokenizes only its share of the rows. The batches do not depend on the number of ranks.

    Args:
        rl: The run's settings.
        sources: The data.
        worker: Samples for the evaluation, if that has a reward.
        epoch_plan: If given, a step never goes past the end of an epoch.
    """

    generates = False
    sampled_tasks = None

    def __init__(
        self,
        rl: Settings,
        sources: Sequence[SupervisedSource],
        worker: RolloutWorker | None,
        epoch_plan: EpochPlan | None,
    ) -> None:
        self._rl = rl
        self._sources = sources
        self._worker = worker
        self._epoch_plan = epoch_plan
        self._version = 0
        self._held_out_loss = HeldOutLoss(rl.algorithm, sources)
        self._lost_tasks = LostTasks(rl, sources)
        # For each source: the places in steps that it has filled, and the rows that it has read.
        self._taken = [0] * len(sources)
        self._positions = [0] * len(sources)
        self._too_long = [set(source.overlong_rows) for source in sources]
        self._invalid: list[set[int]] = [set() for _ in sources]
        self._num_named = 0

    def next_batch(self) -> tuple[dict[int, Group], Metrics]:
        if self._epoch_plan:
            drawn = self._draw_within_epoch(self._epoch_plan.rows)
        else:
            drawn = self._draw_whole_step()
        groups = {}
        lengths = []
        for index, (source_index, (location, tokens)) in enumerate(drawn):
            if tokens:
                task = location.table.get(location.index_in_table)
                task = replace(task, batch_id=self._version, task_id=index)
                groups[index] = build_group(source_index, task, tokens)
                lengths += [sum(int(each.is_trained.sum()) for each in side) for side in tokens]
        names = Counter(self._sources[source_index].name for source_index, _ in drawn)
        metrics: Metrics = {f"source/{name}/groups": count for name, count in names.items() if name}
        return groups, metrics | {
            "response/length": collectives.all_reduce_mean(torch.tensor(lengths)),
            "tasks/too_long": sum(map(len, self._too_long)),
            "tasks/invalid": sum(map(len, self._invalid)),
        }

    def skip_batch(self) -> None:
        self.next_batch()

    def sync_weights(self, version: int) -> None:
        self._version = version
        if self._worker:
            self._worker.server.engine.sync_weights(version)

    def evaluate(
        self, policy: ModelEngine, limits: BatchLimits, use_reference: UseReference | None
    ) -> tuple[list[Group], Metrics]:
        """Computes the held-out loss. If there is a reward, replies are sampled and scored too."""
        groups, reward_metrics = self._worker.evaluate() if self._worker else ([], {})
        start_time = collectives.get_synchronized_time()
        metrics = self._held_out_loss.measure(policy, limits, use_reference)
        seconds = collectives.get_synchronized_time() - start_time
        metrics["time/eval"] = seconds + reward_metrics.get("time/eval", 0)
        return groups, reward_metrics | metrics

    def _draw_whole_step(self) -> list[tuple[int, _DrawnRow]]:
        """Returns `prompts_per_step` rows with their sources. The next row replaces a bad one."""
        order = self._choose_sources(self._rl.prompts_per_step)
        rows = {index: iter(self._draw(index, order.count(index))) for index in sorted(set(order))}
        return [(index, next(rows[index])) for index in order]

    def _draw_within_epoch(self, epoch_rows: int) -> list[tuple[int, _DrawnRow]]:
        """Nothing replaces a bad row, so that each epoch takes the planned number of steps."""
        offset = sum(self._taken) % epoch_rows
        step_rows = self._rl.prompts_per_step
        count = min(step_rows - offset % step_rows, epoch_rows - offset)
        drawn: list[tuple[int, _DrawnRow]] = []
        while not drawn:
            order = self._choose_sources(count)
            rows = {i: iter(self._try_rows(i, order.count(i))) for i in sorted(set(order))}
            drawn = [(index, row) for index in order if (row := next(rows[index], None))]
            # A step needs a row. If all were bad, it takes one from the next step.
            count = 1
        return drawn

    def _choose_sources(self, count: int) -> list[int]:
        """Returns the sources of the next `count` places, and counts those places as taken."""
        weights = [source.weight for source in self._sources]
        order = []
        for _ in range(count):
            order.append(choose_source(weights, self._taken))
            self._taken[order[-1]] += 1
        return order

    def _draw(self, source_index: int, count: int) -> list[_DrawnRow]:
        """Returns the source's next `count` good rows."""
        rows: list[_DrawnRow] = []
        last_good_position = self._positions[source_index]
        while len(rows) < count:
            new_rows = self._try_rows(source_index, count - len(rows))
            rows += new_rows
            if new_rows:
                last_good_position = self._positions[source_index]
            elif self._positions[source_index] - last_good_position >= self._count_patience():
                raise InputError(
                    f"The last {MAX_SKIPPED_IN_A_ROW} rows of {self._sources[source_index].title} "
                    "were all skipped, so training stops. The log above names some."
                )
        return rows

    def _count_patience(self) -> int:
        """A table has a good row in each epoch, and a stream may have no more."""
        return max(MAX_SKIPPED_IN_A_ROW, *(len(source.table or ()) for source in self._sources))

    def _try_rows(self, source_index: int, count: int) -> list[_DrawnRow]:
        """Tokenizes the next `count` rows that are not known to be too long. Returns the good."""
        locations: list[RowLocation] = []
        while len(locations) < count:
            location = self._sources[source_index].locate_row(self._positions[source_index])
            self._positions[source_index] += 1
            if location.index_in_table not in location.table.overlong:
                locations.append(location)
        rows: list[_DrawnRow] = []
        for location, result in zip(locations, tokenize_together(locations), strict=True):
            if isinstance(result, Skip):
                self._record_skip(source_index, location.index_in_data, result)
            else:
                self._lost_tasks.record(source_index, True, None)
                # The limit may have been raised since a resumed run skipped the row.
                self._too_long[source_index].discard(location.index_in_data)
                self._invalid[source_index].discard(location.index_in_data)
                rows.append((location, result))
        return rows

    def _record_skip(self, source_index: int, row_index: int, skip: Skip) -> None:
        skipped = (self._too_long if skip.is_too_long else self._invalid)[source_index]
        if row_index not in skipped and self._num_named < MAX_NAMED_ROWS:
            self._num_named += 1
            metric = "tasks/too_long" if skip.is_too_long else "tasks/invalid"
            logger.warning("%s", describe_skip(skip, metric))
        skipped.add(row_index)
        is_asked_for = self._sources[source_index].settings.data.overlong == "skip"
        if not (skip.is_too_long and is_asked_for):
            self._lost_tasks.record(source_index, False, skip.message)

    def state_dict(self) -> BatchSourceState:
        epoch_rows, extra_steps = self._epoch_plan or (None, 0)
        return self._lost_tasks.state_dict() | {
            "epoch_rows": epoch_rows,
            "extra_steps": extra_steps,
            "taken": list(self._taken),
            "rows": list(self._positions),
            "too_long": [sorted(rows) for rows in self._too_long],
            "invalid": [sorted(rows) for rows in self._invalid],
            # Every run's manifest has these two, which are about failed rollouts.
            "dropped": 0,
            "unscored": [],
        }

    def list_unfinished_groups(self) -> Iterator[tuple[int, Result | None, SavedCalls]]:
        return iter(())

    def restore(self, state: BatchSourceState, groups: Mapping[int, GroupReader]) -> None:
        self._lost_tasks.load_state_dict(state)
        self._taken = list(state["taken"])
        self._positions = list(state["rows"])
        if self._epoch_plan:
            # The length limits may have changed.
            self._taken = list(map(count_fitting_rows, self._sources, self._positions))
        for rows, saved in zip(self._too_long, state["too_long"], strict=True):
            rows.update(saved)
        for rows, saved in zip(self._invalid, state.get("invalid", ()), strict=False):
            rows.update(saved)
