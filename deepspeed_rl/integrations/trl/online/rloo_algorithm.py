"""The advantages, the loss and the metrics of TRL's `RLOOTrainer`."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from deepspeed_rl.algorithms import losses
from deepspeed_rl.algorithms.advantages import Rollouts
from deepspeed_rl.errors import InputError
from deepspeed_rl.integrations.trl.online import online_losses
from deepspeed_rl.integrations.trl.online.online_algorithm import PREFIX, OnlineAlgorithm
from deepspeed_rl.integrations.trl.online.online_samples import (
    average_over_keys,
    standardize_by,
    sum_by,
)
from deepspeed_rl.integrations.trl.online.rloo_config import RLOOConfig
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.dispatch import MicroBatch


class RLOOAlgorithm(OnlineAlgorithm):
    columns = ("entropy", "aux_loss", "low", "high")
    _args: RLOOConfig

    def _build_rollouts(self) -> Rollouts:
        self._kl_metrics: Metrics = {}
        rollouts = super()._build_rollouts()
        if self._args.reward_clip_range:
            if self._standardizes_each_reward:
                raise InputError("reward_clip_range clips a sum that GDPO never reads. Remove it.")
            rollouts.rewards.clamp_(*self._args.reward_clip_range)
        return rollouts

    def subtract_kl(self, rollouts: Rollouts, penalty: Tensor) -> Metrics:
        penalty = penalty * self._is_in_loss[self._episode_of_action]
        local_sums = torch.zeros_like(rollouts.rewards).index_add_(0, rollouts.episode, penalty)
        generation = self._layout.generation
        totals = sum_by(self._all_gather(local_sums), generation)
        means = totals / sum_by(self._lengths, generation).clamp(min=1)
        self._kl_metrics = {f"{PREFIX}kl": average_over_keys(means, generation)}
        return super().subtract_kl(rollouts, penalty)

    def compute_step_metrics(self, rollouts: Rollouts) -> Metrics:
        return super().compute_step_metrics(rollouts) | self._kl_metrics

    def _compute_deviations(self, rewards: Tensor) -> Tensor:
        return self._find_deviations(rewards, self._samples.groups)

    def _estimate_advantages(self, rollouts: Rollouts) -> Tensor:
        rewards = rollouts.rewards
        others = sum_by(~rewards.isnan(), rollouts.groups) - 1
        baselines = (sum_by(rewards.nan_to_num(), rollouts.groups) - rewards) / others
        return standardize_by(rewards - baselines, self._layout.generation).nan_to_num()

    def compute_advantages(
        self, rollouts: Rollouts, all_gather: Callable[[Rollouts], tuple[Rollouts, Tensor]]
    ) -> Tensor:
        advantages = super().compute_advantages(rollouts, all_gather)
        local = torch.zeros_like(rollouts.rewards).index_add_(0, rollouts.episode, advantages)
        self._advantages = self._all_gather(local) / self._samples.actions.clamp(min=1)
        return advantages

    def _compute_surrogate(self, actions: losses.Actions) -> Tensor:
        return online_losses.clipped_loss(actions, online_losses.compute_sequence_ratio(actions))

    def _compute_terms(
        self, actions: losses.Actions, batch: MicroBatch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        action_losses = losses.policy_loss(actions, self.compute_objective)
        ratio = online_losses.compute_sequence_ratio(actions).detach()
        return (batch.values["weights"] * action_losses).sum(), self._find_clipped(ratio, actions)

    def _summarize(self, sums: Mapping[str, Tensor]) -> Metrics:
        return self._summarize_clips(sums, is_by_sequence=True)

    def compute_update_metrics(self, metrics: Metrics) -> Metrics:
        """In TRL, a masked completion has the ratio 1. Its loss has a value, but no gradient."""
        metrics = super().compute_update_metrics(metrics)
        if self._has_trl_batches:
            batch = self._layout.batch
            weights = self._update_shares / sum_by(torch.ones_like(batch), batch)
            metrics["loss"] -= float((weights * self._advantages)[~self._is_in_loss].sum())
        return metrics
