"""What the loop needs of a training step, in RL and in supervised training alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from deepspeed_rl.distributed import collectives
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.algorithm import Algorithm
from deepspeed_rl.trainer.batch_source import BatchSource
from deepspeed_rl.trainer.callbacks import Callbacks, RunState
from deepspeed_rl.trainer.dispatch import BatchLimits, MicroBatch
from deepspeed_rl.trainer.rollout_worker import all_gather_experiences
from deepspeed_rl.trainer.setup.models import Models
from deepspeed_rl.types import Group

if TYPE_CHECKING:
    from deepspeed_rl.trainer.sampling_masks import MaskReader


@dataclass(frozen=True)
class BaseStep(ABC):
    """The parts that a training step uses."""

    batch_source: BatchSource
    models: Models
    algorithm: Algorithm
    limits: BatchLimits
    callbacks: Callbacks
    mask_reader: "MaskReader | None" = None

    @abstractmethod
    def run(self, state: RunState, max_gap: float | None = None) -> dict[int, Group]:
        """Trains for one step, and writes the step's number and metrics into `state`.

        Args:
            state: The run's state after the previous step.
            max_gap: If the sampler's and the trainer's log-probabilities differ by more than
                this, the run stops before the weights change. None skips the check.

        Returns:
            This rank's groups, by their index in the step.
        """

    def _take_update(
        self,
        state: RunState,
        compute_loss: Callable[[MicroBatch], Tensor],
        micro_batches: Sequence[MicroBatch],
        compute_metrics: Callable[[], Metrics],
        check: Callable[[], None] | None = None,
    ) -> None:
        """Takes one of `state.updates_left`, and calls the callbacks around the optimizer step.

        Args:
            state: The run's state.
            compute_loss: Runs the forward pass on a micro-batch, and returns a scalar.
            micro_batches: This rank's.
            compute_metrics: Returns this update's metrics. It runs only if a callback wants them.
            check: Is called after the backward passes. By raising, it prevents the optimizer step.
        """
        policy = self.models.policy
        learning_rate = policy.engine.get_lr()[0]

        def before_step() -> None:
            if check:
                check()
            self._call_within_step("on_backward", state)

        grad_norm = policy.update(compute_loss, micro_batches, before_step)
        state.updates_left -= 1
        if self.callbacks.implement("on_update"):
            metrics = compute_metrics() | {"grad_norm": grad_norm, "lr": learning_rate}
            self._call_within_step("on_update", state, metrics)

    def _call_within_step(self, event: str, state: RunState, *arguments: object) -> None:
        if self.callbacks.implement(event):
            self.callbacks.call(event, state, *arguments)
            # A callback may be slow on one rank, and the device's collectives would time out.
            collectives.barrier()

    def _call_on_rollout(self, state: RunState, groups: dict[int, Group]) -> None:
        # Gathering the experiences is costly, so it happens only if a callback wants them.
        if not self.callbacks.implement("on_rollout"):
            return
        experiences = []
        for group_experiences in all_gather_experiences(groups).values():
            experiences += [experience.materialize_lists() for experience in group_experiences]
        self._call_within_step("on_rollout", state, experiences)
