"""The inputs from which sources are built."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from deepspeed_rl.config.settings import Settings
from deepspeed_rl.config.tasks import RewardSettings
from deepspeed_rl.data.locate import Data
from deepspeed_rl.data.order import RowOrder
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.model.limits import ModelLimits
from deepspeed_rl.rewards.factory import RewardContext
from deepspeed_rl.rewards.scorer import Scorer
from deepspeed_rl.tokenization.vocabulary import Vocabulary
from deepspeed_rl.workflows.workflow import UserValue, WorkflowLike

if TYPE_CHECKING:
    from deepspeed_rl.data.lazy_image_reader import LazyImageReader


class Conventions(Protocol):
    """Another trainer's way to read rows, call tools and call rewards. None leaves it to ours."""

    def choose_table(self, data: Data) -> Callable[..., TaskTable] | None:
        """Returns what replaces `TaskTable`. An iterable dataset's rows then reach it unchanged."""

    def build_workflow(self, context: SourceContext) -> WorkflowLike | None:
        """Returns what replaces the workflow of the given tools and environment."""

    def build_scorer(self, entry: RewardSettings, context: RewardContext) -> Scorer | None: ...


@dataclass(frozen=True)
class UserObjects:
    """The Python objects passed to `Trainer`. Each overrides the config key of the same name."""

    data: Data | None = None
    eval_data: Data | Mapping[str, Data] | None = None
    reward: UserValue = None
    workflow: WorkflowLike | None = None
    env: UserValue = None
    tools: Sequence[Callable[..., UserValue]] | None = None
    row_order: RowOrder | None = None
    conventions: Conventions | None = None
    sampler: UserValue = None


@dataclass(frozen=True)
class SourceContext:
    """What all sources of a run share.

    Attributes:
        folder: The config's folder, in which relative paths are looked up.
        stored_identity: The identity in the checkpoint of a resumed run. A new run's is empty.
        images: Reads the images in rows. It is None if rows cannot have any.
    """

    rl: Settings
    folder: Path
    vocabulary: Vocabulary
    limits: ModelLimits
    rewards: RewardContext
    stored_identity: Mapping[str, object]
    images: LazyImageReader | None = None
