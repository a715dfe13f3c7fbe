"""Declares what a checkpoint needs of the trainer, so that this folder does not import it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from deepspeed_rl.checkpoint.saved_groups import SavedCalls
from deepspeed_rl.types import Result

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class SavedLearner(Protocol):
    """A model that is trained: the policy or the critic."""

    name: str
    engine: DeepSpeedEngine
    skipped_in_a_row: int


class SavedModels(Protocol):
    """The models of a run."""

    initial_fingerprint: str
    needs_initial_weights: bool
    is_aligned: bool
    undecayed: dict[str, list[str]]

    @property
    def learners(self) -> Sequence[SavedLearner]: ...

    def compute_fingerprint(self) -> str: ...


class SavedSampler(Protocol):
    """The curriculum or a user's sampler, with the rows that it has chosen and their results."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path, step: int) -> bool: ...


class SavedBatchSource(Protocol):
    """The position in the data, and the groups that have started and have not been trained on."""

    @property
    def sampled_tasks(self) -> SavedSampler | None: ...

    def sync_weights(self, version: int) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def list_unfinished_groups(self) -> Iterator[tuple[int, Result | None, SavedCalls]]: ...

    def restore(
        self,
        state: dict[str, Any],
        groups: Mapping[int, Callable[[], tuple[Result | None, SavedCalls]]],
        /,
    ) -> None: ...


class SavedBatchLimits(Protocol):
    @property
    def micro_batch_tokens(self) -> int: ...


class SavedStep(Protocol):
    """The training step, which holds the other objects."""

    @property
    def models(self) -> SavedModels: ...

    @property
    def batch_source(self) -> SavedBatchSource: ...

    @property
    def limits(self) -> SavedBatchLimits: ...
