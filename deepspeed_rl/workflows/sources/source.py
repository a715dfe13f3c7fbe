"""A source of tasks, as the trainer draws from it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from deepspeed_rl.config.tasks import TaskSettings
from deepspeed_rl.data.order import RowOrder, select_ordered_row, select_row
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.rewards.reward import Reward
from deepspeed_rl.types import Task
from deepspeed_rl.workflows.workflow import UserValue, WorkflowLike

if TYPE_CHECKING:
    from deepspeed_rl.data.stream import RowStream


@dataclass(eq=False)
class Source:
    """A data set or an environment, with the workflow that rolls it out and the reward.

    Attributes:
        name: Its name in `rl.sources`. It is empty in a run that has only one source.
        weight: Its share of the training groups.
        config_key: Where `settings` stands in the config, for error messages.
        shuffle_seed: The seed of the order of its rows.
        row_order: If set, it replaces the order that follows from `shuffle_seed`.
        workflow: None means a single turn.
        table: The training rows, or the first chunk of `stream`. Without data it is None, and a
            task is only a seed.
        stream: The training rows, if they are read as they are needed.
        lacks_data: True if training needs rows, and none were given.
        reward_spec: The reward as the user named it, or the name of the default reward.
        reward_note: Why the default reward was chosen, for the run's summary.
        eval_sets: The evaluation tasks by the name of their set. A single set has an empty name.
        too_long_to_evaluate: The number of evaluation rows that are skipped for their length.
    """

    name: str
    weight: float
    settings: TaskSettings
    config_key: str
    shuffle_seed: int
    row_order: RowOrder | None = None
    workflow: WorkflowLike | None = None
    table: TaskTable | None = None
    stream: RowStream | None = None
    lacks_data: bool = False
    reward: Reward | None = None
    reward_spec: UserValue = None
    reward_note: str = ""
    eval_sets: dict[str, list[Task]] = field(default_factory=dict)
    too_long_to_evaluate: int = 0

    @property
    def title(self) -> str:
        """How messages refer to the source. Checkpoints use it in keys, so it must not change."""
        return f"source {self.name!r}" if self.name else "this run"

    @property
    def workflow_args(self) -> dict[str, UserValue]:
        return self.settings.workflow_args

    @property
    def overlong_rows(self) -> set[int]:
        """The indices of the training rows that are known to be too long."""
        rows = self.table.overlong if self.table else set()
        return rows | self.stream.overlong if self.stream else rows

    @property
    def evaluates(self) -> bool:
        """True if there is held-out data."""
        return bool(self.eval_sets)

    def iter_held_out(self) -> Iterator[tuple[str, list[Task]]]:
        """Yields the name and the tasks of each held-out set, whether or not it is sampled."""
        yield from self.eval_sets.items()

    def iter_held_out_image_tables(self) -> Iterator[TaskTable]:
        """Yields the held-out sets with images that their tasks have not loaded. RL has none."""
        yield from ()

    def check_trainable(self) -> None:
        """Raises InputError if the source can only be evaluated."""
        if self.lacks_data:
            raise InputError(
                f"{self.config_key}.data.train is missing. "
                'Set it to a file with a "prompt" in each row.'
            )

    def get_task(self, index: int) -> Task | None:
        """Returns the training task with this index, or None if its prompt is too long.

        The index counts on across epochs, and each epoch holds every row once.
        """
        if not self.table:
            return self.make_task_without_row()
        if self.stream:
            return self._prepare_training_task(self.stream.get_task(index))
        return self.get_row_task(self.select_row(index))

    def get_row_task(self, row_index: int) -> Task | None:
        """Returns the training task of a row of `table`, or None if its prompt is too long."""
        assert self.table
        return self._prepare_training_task(self.table.get(row_index))

    def _prepare_training_task(self, task: Task | None) -> Task | None:
        if task is not None:
            return self.attach_workflow_and_reward(task)
        if self.settings.data.overlong == "refuse":
            # The check at start-up tokenizes only the longest texts, so it can miss a prompt.
            warn_once(
                "Some prompts are too long. They are skipped, and tasks/too_long counts them."
            )
        return None

    def select_row(self, position: int) -> int:
        """Returns the index in `table` of the row at a position, which counts on across epochs."""
        if self.row_order:
            return select_ordered_row(position, self.row_order)
        assert self.table
        return select_row(position, len(self.table), self.shuffle_seed, self.settings.data.shuffle)

    def make_task_without_row(self) -> Task:
        """Returns a task that is only a seed. Its chats still take the template's arguments."""
        task = Task(chat_template_args=dict(self.settings.data.chat_template_args))
        return self.attach_workflow_and_reward(task)

    def make_eval_tasks(self, table: TaskTable) -> list[Task]:
        """Returns a task for each row whose prompt is not too long."""
        tasks = [table.get(index) for index in range(len(table))]
        return [self.attach_workflow_and_reward(task) for task in tasks if task]

    def attach_workflow_and_reward(self, task: Task) -> Task:
        """Returns a copy of the task that a runner can roll out and score."""
        return replace(
            task, workflow=self.workflow, workflow_args=self.workflow_args, reward=self.reward
        )
