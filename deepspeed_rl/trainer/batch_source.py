"""The interface between the training step and whatever supplies its batches.

`RolloutCollector` samples them from the policy, and `SupervisedBatchSource` reads them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from deepspeed_rl.checkpoint.saved_groups import SavedCalls
from deepspeed_rl.data.order import StreamPosition
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.dispatch import BatchLimits
from deepspeed_rl.trainer.learner import ModelEngine, UseReference
from deepspeed_rl.types import Group, Result
from deepspeed_rl.workflows.sources import Source

if TYPE_CHECKING:
    from deepspeed_rl.curriculum.task_stream import SampledTaskStream

# JSON values that go into a checkpoint's manifest. Their keys are a stored format.
BatchSourceState: TypeAlias = dict[str, Any]

# Reads one group from a checkpoint: its result if it had finished, and otherwise its calls.
GroupReader: TypeAlias = Callable[[], tuple[Result | None, SavedCalls]]


class BatchSource(Protocol):
    """Supplies the groups that each step trains on. All ranks call its methods together.

    Attributes:
        generates: True if an engine generates the batches, and False if the data holds them.
        sampled_tasks: Draws the tasks, if the curriculum or a user's sampler chooses the rows.
    """

    generates: bool

    @property
    def sampled_tasks(self) -> "SampledTaskStream | None": ...

    def next_batch(self) -> tuple[dict[int, Group], Metrics]:
        """Returns this rank's groups by their index in the step, and the whole step's metrics."""

    def skip_batch(self) -> None:
        """Passes over the tasks of the next batch."""

    def sync_weights(self, version: int) -> None:
        """Tells whatever samples that the weights have this new version."""

    def evaluate(
        self, policy: ModelEngine, limits: BatchLimits, use_reference: UseReference | None
    ) -> tuple[list[Group], Metrics]:
        """Evaluates the policy on the held-out data. Only a loss uses the reference.

        Returns:
            All ranks' groups that were sampled for it, if any were, and the metrics.
        """

    def state_dict(self) -> BatchSourceState:
        """Returns the state after the last whole batch, for a checkpoint."""

    def list_unfinished_groups(self) -> Iterator[tuple[int, Result | None, SavedCalls]]:
        """Yields the number, result and calls of this rank's groups that no step has used yet."""

    def restore(self, state: BatchSourceState, groups: Mapping[int, GroupReader]) -> None:
        """Continues from a checkpoint, which holds the unfinished `groups` of all ranks."""


def list_overlong_rows(sources: Sequence[Source]) -> list[list[int]]:
    """Returns, for each data source, the rows that were found to be too long."""
    return [sorted(source.overlong_rows) for source in sources]


def restore_data_position(sources: Sequence[Source], state: BatchSourceState) -> StreamPosition:
    """Returns the saved position in the data, and measures the rows that were too long again."""
    for source, saved_rows in zip(sources, state["too_long"], strict=True):
        if source.stream:
            # A stream cannot go back to them. They were skipped, and only their count matters.
            source.stream.overlong.update(saved_rows)
        if source.stream or not source.table:
            continue
        # The limit may have been raised since, so the saved rows are not taken on trust.
        for row_index in set(saved_rows) - source.table.overlong:
            source.table.get(row_index)
    return StreamPosition(tuple(state["taken"]), tuple(state["rows"]))
