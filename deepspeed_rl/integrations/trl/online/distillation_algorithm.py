"""The weights and the metrics of TRL's `DistillationTrainer`. The step adds the divergence."""

from collections.abc import Mapping

import torch
from torch import Tensor

from deepspeed_rl.algorithms import losses
from deepspeed_rl.algorithms.advantages import Rollouts
from deepspeed_rl.integrations.trl.online.online_algorithm import PREFIX, OnlineAlgorithm
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.dispatch import BatchLimits, MicroBatch
from deepspeed_rl.trainer.divergence_loss import DivergenceLoss
from deepspeed_rl.trainer.learner import ModelEngine, UseReference
from deepspeed_rl.types import Group

# With one of these in the user's `rl` block, the loss is not only the divergence from the teacher.
OWN_LOSS_KEYS = ("name", "divergence", "teacher_context", "kl_coef")
# TRL logs an environment's reward only under the name of its class.
REWARD_METRICS = ("reward", "reward_std", "frac_reward_zero_std")


class DistillationAlgorithm(OnlineAlgorithm):
    columns = ("entropy", "aux_loss")
    evaluates_loss = False

    @property
    def evaluates_teacher(self) -> bool:
        return self._has_eval_loss

    @property
    def _has_eval_loss(self) -> bool:
        return super()._has_eval_loss and self._written_algorithm.keys().isdisjoint(OWN_LOSS_KEYS)

    @property
    def _is_evaluation_padded(self) -> bool:
        assert self._use_teacher
        return DivergenceLoss(self._use_teacher, self.settings).is_teacher_padded

    @property
    def _loss_type(self) -> str:
        """TRL averages over all tokens of an update, and in an evaluation over a rank's batch."""
        return "dapo" if self._is_training else "bnpo"

    def _compute_deviations(self, rewards: Tensor) -> Tensor:
        return torch.zeros_like(rewards)

    def compute_step_metrics(self, rollouts: Rollouts) -> Metrics:
        metrics = super().compute_step_metrics(rollouts)
        for name in REWARD_METRICS:
            del metrics[PREFIX + name]
        return metrics

    def _compute_terms(
        self, actions: losses.Actions, batch: MicroBatch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """This is 0, unless the user's `rl` block adds a term to the divergence."""
        action_losses = losses.policy_loss(actions, self.compute_objective)
        return (batch.values["weights"] * action_losses).sum(), {}

    def _summarize(self, sums: Mapping[str, Tensor]) -> Metrics:
        return {}

    def evaluate(
        self,
        groups: Mapping[int, Group],
        num_rows: int,
        policy: ModelEngine,
        limits: BatchLimits,
        use_reference: UseReference | None,
    ) -> Metrics:
        self._use_teacher = use_reference
        try:
            return super().evaluate(groups, num_rows, policy, limits, None)
        finally:
            # The algorithm outlives the run's models.
            self._use_teacher = None

    def _evaluate_batch(self, policy: ModelEngine, batch: MicroBatch) -> Tensor:
        assert self._use_teacher
        divergence = DivergenceLoss(self._use_teacher, self.settings)
        output = divergence.forward(policy, batch, self._data.device)
        loss = (batch.values["weights"] * output.divergence).sum()
        return loss + self._compute_held_out_loss(output.policy, batch)
