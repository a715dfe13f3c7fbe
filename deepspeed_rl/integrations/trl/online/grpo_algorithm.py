"""The advantages, the loss and the metrics of TRL's `GRPOTrainer`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from deepspeed_rl.algorithms import losses
from deepspeed_rl.algorithms.advantages import Rollouts
from deepspeed_rl.distributed import collectives
from deepspeed_rl.integrations.trl.online import online_losses
from deepspeed_rl.integrations.trl.online.grpo_config import GRPOConfig
from deepspeed_rl.integrations.trl.online.online_algorithm import OnlineAlgorithm
from deepspeed_rl.integrations.trl.online.online_batches import LOSSES_OVER_GENERATION
from deepspeed_rl.integrations.trl.online.online_samples import (
    STD_EPSILON,
    mean_by,
    standardize_by,
    sum_by,
    sum_standardized_scores,
)
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.dispatch import MicroBatch
from deepspeed_rl.trainer.learner import ModelEngine


class GRPOAlgorithm(OnlineAlgorithm):
    columns = ("entropy", "aux_loss", "kl", "low", "high", "policy_loss", "vespo_weight")
    counts_masked_in_short_batches = True
    _args: GRPOConfig

    @property
    def _loss_type(self) -> str:
        return self._args.loss_type

    @property
    def skips_zero_advantage(self) -> bool:
        """VESPO logs a weight for every sample, which needs the old log-probabilities."""
        return super().skips_zero_advantage and self._loss_type != "vespo"

    @property
    def _normalizes_first(self) -> bool:
        return self._args.multi_objective_aggregation == "normalize_then_sum"

    @property
    def _standardizes_each_reward(self) -> bool:
        return self.settings.advantage in ("decoupled", "trl:normalize_then_sum")

    def _estimate_advantages(self, rollouts: Rollouts) -> Tensor:
        rewards = rollouts.rewards
        if self._normalizes_first:
            total = sum_standardized_scores(self._samples, rewards)
            return standardize_by(total, self._layout.generation).nan_to_num()
        centered = rewards - mean_by(rewards, rollouts.groups)
        return (centered / (self._compute_deviations(rewards) + STD_EPSILON)).nan_to_num()

    def _compute_deviations(self, rewards: Tensor) -> Tensor:
        keys = self._samples.groups
        if self._normalizes_first:
            rewards = sum_standardized_scores(self._samples, rewards)
        if self._normalizes_first or self._args.reward_scaling == "batch":
            keys = self._layout.generation
        return self._find_deviations(rewards, keys)

    def _compute_surrogate(self, actions: losses.Actions) -> Tensor:
        args = self._args
        if args.loss_type == "cispo":
            return online_losses.cispo_loss(actions, args)
        if args.loss_type == "sapo":
            return online_losses.sapo_loss(actions, args)
        if args.loss_type == "vespo":
            weights = online_losses.compute_vespo_weights(actions, args)
            return weights * losses.likelihood_loss(actions)
        ratio = online_losses.compute_ratio(actions, args)
        return online_losses.clipped_loss(actions, ratio, args.delta)

    def begin_update(
        self, index: int, micro_batches: Sequence[MicroBatch], policy: ModelEngine
    ) -> None:
        super().begin_update(index, micro_batches, policy)
        self._trained_lengths = self._lengths
        if self._args.top_entropy_quantile < 1:
            self._mask_low_entropy(micro_batches, policy)

    @torch.no_grad()
    def _mask_low_entropy(self, micro_batches: Sequence[MicroBatch], policy: ModelEngine) -> None:
        """Finds each batch's threshold. Its tokens may lie in any micro-batch, on any rank."""
        for batch in micro_batches:
            batch.values["entropy"] = policy(batch.rows, self._data.device).entropy
        local = []
        for batch in *micro_batches, *self._measured_batches:
            columns = torch.stack((batch.values["episode"], batch.values["entropy"]))
            local.append(columns[:, batch.values["is_counted"] > 0].cpu())
        episodes, all_entropies = torch.cat(collectives.all_gather_objects(local), dim=1)
        episodes = episodes.long()

        thresholds = torch.zeros(len(self._lengths))
        batch_of_token = self._layout.batch[episodes]
        for number in batch_of_token.unique():
            in_batch = all_entropies[batch_of_token == number]
            threshold = in_batch.quantile(1 - self._args.top_entropy_quantile)
            thresholds[self._layout.batch == number] = threshold
        kept = episodes[all_entropies >= thresholds[episodes]]
        self._trained_lengths = kept.bincount(minlength=len(thresholds))
        thresholds = thresholds.to(self._data.device)
        for batch in micro_batches:
            values = batch.values
            values["has_high_entropy"] = values["entropy"] >= thresholds[values["episode"].long()]

    def _compute_terms(
        self, actions: losses.Actions, batch: MicroBatch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        args = self._args
        has_high_entropy = batch.values.get("has_high_entropy", 1.0)

        def compute_objective(_: losses.Actions) -> Tensor:
            objective = self.compute_objective(actions) * has_high_entropy
            if args.off_policy_mask_threshold is not None:
                objective = objective * online_losses.find_near_policy_actions(actions, args)
            # VESPO has the correction in its own weights.
            if args.corrects_for_sampler and args.loss_type != "vespo":
                objective = objective * online_losses.compute_sampler_correction(actions, args)
            return objective

        # Whatever the loss type, the entropy bonus is a mean over each batch's tokens.
        without_entropy = replace(actions, settings=replace(self.settings, entropy_coef=0.0))
        action_losses = losses.policy_loss(without_entropy, compute_objective)
        action_losses = batch.values["weights"] * action_losses
        loss = action_losses.sum()
        if self.settings.entropy_coef:
            assert actions.entropy is not None
            weights = self._weigh_per_token(batch, self._trained_lengths) * has_high_entropy
            loss = loss - self.settings.entropy_coef * (weights * actions.entropy).sum()
        return loss, self._measure(actions) | {"policy_loss": action_losses}

    @torch.no_grad()
    def _measure(self, actions: losses.Actions) -> dict[str, Tensor]:
        args = self._args
        ratio = online_losses.compute_ratio(actions, args)
        if args.loss_type == "cispo":
            measured = {"high": (ratio > args.upper_epsilon) & (actions.advantages > 0)}
        elif args.loss_type == "vespo":
            measured = {"vespo_weight": online_losses.compute_vespo_weights(actions, args)}
        else:
            measured = self._find_clipped(ratio.clamp(max=args.delta or torch.inf), actions)
        if actions.reference_logprobs is not None:
            kl = losses.estimate_kl(actions.logprobs, actions.reference_logprobs, self.settings)
            measured["kl"] = kl * actions.log_ratio.exp() if self.settings.kl_by_ratio else kl
        return measured

    def _summarize(self, sums: Mapping[str, Tensor]) -> Metrics:
        loss_type = self._args.loss_type
        is_by_sequence = self._args.importance_sampling_level == "sequence"
        metrics = {}
        if loss_type == "cispo":
            average = self._average_sequences if is_by_sequence else self._average_tokens
            metrics["cispo_clip_ratio"] = average(sums, "high")
        elif loss_type == "vespo":
            # A sequence without tokens has the ratio 1, and so the weight 1.
            weights = (sums["vespo_weight"] / sums["tokens"]).nan_to_num(1.0)
            metrics["vespo/phi_seq_mean"] = self._average_batches(weights)
        elif loss_type != "sapo":
            metrics |= self._summarize_clips(sums, is_by_sequence)
        if self.settings.kl_coef:
            metrics["kl"] = self._average_tokens(sums, "kl")
        if self.settings.entropy_coef:
            # TRL logs the mean of its batches' losses, and some of those are parts of a sum.
            losses_by_batch = sum_by(sums["policy_loss"], self._layout.batch) / self._update_shares
            metrics["policy_loss"] = self._average_batches(losses_by_batch)
            if loss_type in LOSSES_OVER_GENERATION and self._is_training:
                metrics["policy_loss"] /= self._count_passes()
            if self._is_training:
                metrics["entropy_coef"] = self.settings.entropy_coef
        return metrics

    def _count_passes(self) -> int:
        """Returns the number of batches that TRL accumulates in this update."""
        num_batches = (int(self._layout.batch.max()) + 1) * self._args.num_iterations
        return min(self._args.gradient_accumulation_steps, num_batches)
