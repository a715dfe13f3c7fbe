"""What TRL's GRPO, RLOO and distillation do alike, as an `Algorithm` of our step."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed_rl.algorithms import losses
from deepspeed_rl.algorithms.advantages import Rollouts
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import warn_once
from deepspeed_rl.integrations.trl.online import online_batches
from deepspeed_rl.integrations.trl.online.group_config import GroupConfig
from deepspeed_rl.integrations.trl.online.online_batches import Layout, SampleShuffler
from deepspeed_rl.integrations.trl.online.online_config import OnlineConfig
from deepspeed_rl.integrations.trl.online.online_samples import (
    Samples,
    all_gather_samples,
    average_over_keys,
    compute_sample_metrics,
    extreme_by,
    std_by,
    sum_by,
)
from deepspeed_rl.model.policy import PolicyOutput
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.algorithm import Algorithm, MiniBatch
from deepspeed_rl.trainer.auxiliary_passes import forward_all_actions
from deepspeed_rl.trainer.dispatch import BatchLimits, MicroBatch
from deepspeed_rl.trainer.learner import ModelEngine, UseReference
from deepspeed_rl.trainer.setup.models import Models
from deepspeed_rl.trainer.step_data import StepData
from deepspeed_rl.types import Group

# A metric with this prefix has TRL's name after it.
PREFIX = "trl/"
# The name of an advantage or a loss that only this front has begins so.
OWN_FUNCTION = "trl:"
# If the user's `rl` block has one of these, that decides the updates and their averages.
BATCH_KEYS = {
    "": ("prompts_per_step",),
    "sampling": ("n_samples_per_prompt",),
    "algorithm": ("updates", "epochs", "average"),
}


class OnlineAlgorithm(Algorithm):
    """Weighs each token as TRL's batches would, and measures TRL's metrics.

    Args:
        args: TRL's config. `rl` is what it has been converted to.
        num_rows: The length of the training data, or None if it has none.
        balance_coef: TRL's weight of the routers' auxiliary loss.
    """

    # The metrics that are summed for each episode in the forward passes.
    columns: ClassVar[tuple[str, ...]]
    counts_masked_in_short_batches = False
    evaluates_loss = True

    def __init__(
        self,
        rl: Settings,
        folder: Path,
        args: OnlineConfig,
        num_rows: int | None,
        pad_token_id: int | None,
        balance_coef: float,
    ) -> None:
        self._args = args
        super().__init__(rl, folder)
        self.trains_with_dropout = not args.disable_dropout
        self._num_rows = num_rows
        self._has_begun = False
        self._pad_token_id = pad_token_id
        self._world_size = collectives.get_world_size()
        self._shuffler = SampleShuffler(args.seed, self._world_size)
        schedule = args.plan_schedule(self._world_size, num_rows)
        self._steps_per_epoch = schedule.steps
        if schedule.updates_per_epoch:
            self._steps_per_epoch = schedule.updates_per_epoch // schedule.updates_per_step
        written = args.get_rl_block()
        self._written_algorithm = written.get("algorithm", {})
        self._has_own_balance = "balance_coef" in self._written_algorithm
        self._balance_coef = self.settings.balance_coef if self._has_own_balance else balance_coef
        self._has_trl_batches = not any(
            key in (written.get(block, {}) if block else written)
            for block, keys in BATCH_KEYS.items()
            for key in keys
        )

    @property
    def functions(self) -> dict[str, object]:
        return super().functions | {"the order of samples": self._shuffler}

    @property
    def skips_zero_advantage(self) -> bool:
        return super().skips_zero_advantage and not self._balance_coef

    @property
    def _loss_needs_advantage(self) -> bool:
        return super()._loss_needs_advantage or self.settings.loss.startswith(OWN_FUNCTION)

    @property
    def _has_eval_loss(self) -> bool:
        """False if the loss would need more models, or would call a function of the user's."""
        return self._written_algorithm.keys().isdisjoint(("advantage", "loss", "teacher"))

    @property
    def _is_evaluation_padded(self) -> bool:
        """True if a model that pads its rows reads the policy's micro-batches for `eval_loss`."""
        return False

    @property
    def _loss_type(self) -> str:
        """The name of the average, among GRPO's `loss_type`s."""
        return "grpo"

    def _compute_deviations(self, rewards: Tensor) -> Tensor:
        """Returns [episodes]: the standard deviations for `frac_reward_zero_std`."""
        raise NotImplementedError

    @staticmethod
    def _find_deviations(rewards: Tensor, keys: Tensor) -> Tensor:
        """An evaluation may have one sample for a prompt. TRL gives that the deviation 0."""
        return std_by(rewards, keys).masked_fill(sum_by(torch.ones_like(keys), keys) == 1, 0)

    def _compute_terms(
        self, actions: losses.Actions, batch: MicroBatch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the micro-batch's loss, and [actions] for each name in `columns` that applies."""
        raise NotImplementedError

    def _summarize(self, sums: Mapping[str, Tensor]) -> Metrics:
        """Returns an update's metrics, given each episode's sums of `columns`."""
        raise NotImplementedError

    def _find_function(
        self, key: str, built_in: Mapping[str, Callable[..., Tensor]]
    ) -> Callable[..., Tensor]:
        if getattr(self.settings, key).startswith(OWN_FUNCTION):
            return self._estimate_advantages if key == "advantage" else self._compute_surrogate
        return super()._find_function(key, built_in)

    def _estimate_advantages(self, rollouts: Rollouts) -> Tensor:
        """Returns [episodes], given all ranks' rollouts, where no built-in advantage is TRL's."""
        raise NotImplementedError

    def _compute_surrogate(self, actions: losses.Actions) -> Tensor:
        """Returns [actions], where no built-in loss is TRL's."""
        raise NotImplementedError

    def begin_step(self, groups: Mapping[int, Group], data: StepData) -> Rollouts:
        if data.version and not self._has_begun:
            self._announce_resuming(data.version)
        self._has_begun = True
        self._is_training = True
        self._read_samples(groups, data)
        if data.version % self._steps_per_epoch == 0:
            self._shuffler.open_data_loader()
        if self._has_trl_batches:
            lengths = self._samples.completion_tokens * self._is_in_loss
            self._layout = self._shuffler.lay_out(self._args, self._samples.groups, lengths)
        else:
            self._layout = Layout(*torch.zeros(3, len(self._lengths), dtype=torch.int64))
        return self._build_rollouts()

    def _announce_resuming(self, step: int) -> None:
        args = self._args
        generation_rows = args.count_generation_rows(self._world_size)
        is_shuffled = args.shuffle_dataset and (self._num_rows or 0) > generation_rows
        if is_shuffled and step >= self._steps_per_epoch:
            warn_once(
                "The rows go on in the order of an uninterrupted run. TRL would go back to the "
                "order of its first epoch."
            )
        if isinstance(args, GroupConfig) and args.sync_ref_model:
            warn_once(
                "A checkpoint does not hold the reference that sync_ref_model has moved. As in "
                "TRL, the reference begins again as the first model."
            )

    def _read_samples(self, groups: Mapping[int, Group], data: StepData) -> None:
        self._groups = groups
        self._data = data
        self._samples: Samples = all_gather_samples(groups, self._pad_token_id)
        self._is_in_loss = ~(self._samples.is_truncated & self.settings.mask_truncated)
        self._lengths = self._samples.actions * self._is_in_loss
        self._episode_of_action = data.number_actions()

    def _build_rollouts(self) -> Rollouts:
        return super().begin_step(self._groups, self._data)

    def _all_gather(self, values: Tensor) -> Tensor:
        """Returns [episodes] of the whole step, given the values of this rank's episodes."""
        spread = torch.zeros(len(self._lengths), dtype=torch.float64)
        spread[self._data.episode_numbers] = values
        return collectives.all_reduce_sum(spread)

    def compute_step_metrics(self, rollouts: Rollouts) -> Metrics:
        deviations = self._compute_deviations(self._all_gather(rollouts.rewards))
        return _add_prefix(
            compute_sample_metrics(self._samples, self._layout.generation, deviations)
        )

    def plan_updates(self, data: StepData, weights: Tensor, mask: Tensor) -> list[MiniBatch]:
        loss_mask = data.compute_loss_mask(self.settings.mask_truncated)
        if self._has_trl_batches:
            self._shares = online_batches.list_update_shares(self._args, self._layout)
            assert self._args.steps_per_generation
            # Later iterations repeat the first one's updates, which are then packed only once.
            period = self.settings.updates
            if self._args.steps_per_generation % self._args.gradient_accumulation_steps:
                period = len(self._shares)
            updates = [self._weigh_actions(shares) for shares in self._shares[:period]]
        else:
            planned = super().plan_updates(data, weights, loss_mask)
            self._shares = [torch.ones(len(self._lengths), dtype=torch.float64)] * len(planned)
            updates = planned[: len(planned) // self.settings.epochs]

        lacks_gradient = loss_mask & ~mask
        repeats = len(self._shares) // len(updates)
        self._without_gradient = [update.mask & lacks_gradient for update in updates] * repeats
        return [
            self._select(each.mask & ~lacks_gradient, each.values) for each in updates
        ] * repeats

    def _select(self, mask: Tensor, values: Mapping[str, Tensor]) -> MiniBatch:
        """Adds what the metrics need. Whole sequences are packed, and only `mask` counts."""
        return MiniBatch(mask, {**values, "episode": self._episode_of_action, "is_counted": mask})

    def _weigh_actions(self, shares: Tensor) -> MiniBatch:
        """`shares` is [episodes]: the weight of each one's batch in the update."""
        weights = shares * online_batches.compute_token_weights(
            self._loss_type, self._layout, self._lengths, self.max_new_tokens
        )
        episode = self._episode_of_action
        mask = ((shares > 0) & self._is_in_loss)[episode]
        return MiniBatch(mask, {"weights": weights[episode] * mask})

    def begin_update(
        self, index: int, micro_batches: Sequence[MicroBatch], policy: ModelEngine
    ) -> None:
        self._update_shares = self._shares[index]
        # The first column counts each episode's tokens.
        shape = (len(self._lengths), 1 + len(self.columns))
        self._sums = torch.zeros(shape, device=self._data.device)
        routers = list(policy.spec.routers.values())
        # Under equal loads our loss is 1, and that of transformers is the number of choices.
        self._balance_scale = routers[0].top_k if routers and not self._has_own_balance else 1
        self._measured_batches = self._measure_entropy(self._without_gradient[index], policy)

    @torch.no_grad()
    def _measure_entropy(self, mask: Tensor, policy: ModelEngine) -> list[MicroBatch]:
        """TRL's entropy is a mean over all samples, also over those that have no gradient.

        Returns:
            The micro-batches of the actions in `mask`, with "entropy" among their values.
        """
        if not collectives.all_reduce_sum(mask.count_nonzero()):
            return []
        values = self._select(mask, {}).values
        micro_batches = self._data.pack(mask, policy.spec, values, replays_experts=True)
        for batch in micro_batches:
            batch.values["entropy"] = policy(batch.rows, self._data.device).entropy
            self._add_to_sums(batch, {"entropy": batch.values["entropy"]})
        return micro_batches

    def compute_loss(
        self, actions: losses.Actions, output: PolicyOutput, batch: MicroBatch
    ) -> Tensor:
        loss, measured = self._compute_terms(actions, batch)
        if self._balance_coef and output.balance_loss is not None:
            measured["aux_loss"] = balance_loss = self._balance_scale * output.balance_loss
            loss = loss + self._balance_coef * (self._weigh_per_token(batch) * balance_loss).sum()
        elif self._balance_coef and batch.samples and torch.is_grad_enabled():
            warn_once(
                "The routers' auxiliary loss is left out: it needs the hybrid engine, with "
                "rl.rollout.routing_replay."
            )
        self._add_to_sums(batch, measured | {"entropy": output.entropy})
        return loss

    @torch.no_grad()
    def _add_to_sums(self, batch: MicroBatch, measured: Mapping[str, Tensor]) -> None:
        """`measured` has [actions] for some of `columns`, and the others count as 0."""
        zeros = torch.zeros_like(batch.values["episode"])
        columns = [zeros + 1, *(measured.get(name, zeros).float() for name in self.columns)]
        values = torch.where(batch.values["is_counted"] > 0, torch.stack(columns), 0)
        self._sums.index_add_(0, batch.values["episode"].long(), values.T)

    def _weigh_per_token(self, batch: MicroBatch, lengths: Tensor | None = None) -> Tensor:
        """Returns the weights [actions] of a mean over the tokens of each of TRL's batches."""
        if not self._has_trl_batches:
            return batch.values["weights"]
        lengths = self._lengths if lengths is None else lengths
        weights = online_batches.compute_token_weights("bnpo", self._layout, lengths, 0)
        weights = (self._update_shares * weights).float().to(self._data.device)
        return weights[batch.values["episode"].long()] * batch.values["is_counted"]

    def compute_update_metrics(self, metrics: Metrics) -> Metrics:
        dist.all_reduce(self._sums)
        sums = dict(zip(("tokens", *self.columns), self._sums.cpu().double().T, strict=True))
        own = {"entropy": self._average_tokens(sums, "entropy")}
        if self._balance_coef:
            own["aux_loss"] = self._average_tokens(sums, "aux_loss")
        return metrics | _add_prefix(own | self._summarize(sums))

    def _average_batches(self, values: Tensor) -> float:
        """Returns the mean over the update's batches of each batch's mean of [episodes]."""
        values = values.double().masked_fill(self._update_shares == 0, torch.nan)
        return average_over_keys(values, self._layout.batch)

    def _average_tokens(self, sums: Mapping[str, Tensor], name: str) -> float:
        batch = self._layout.batch
        # If no completion of a batch has two tokens in the loss, TRL counts masked ones too.
        longest = extreme_by(sums["tokens"], self._layout.rank_batch, "amax")
        counts = sums["tokens"].masked_fill((longest <= 1) & self.counts_masked_in_short_batches, 1)
        return self._average_batches(sum_by(sums[name], batch) / sum_by(counts, batch).clamp(min=1))

    def _average_sequences(self, sums: Mapping[str, Tensor], name: str) -> float:
        """For a value that is the same on all tokens of a sequence. One without any has 0."""
        return self._average_batches(sums[name] / sums["tokens"].clamp(min=1))

    def _summarize_clips(self, sums: Mapping[str, Tensor], is_by_sequence: bool) -> Metrics:
        average = self._average_sequences if is_by_sequence else self._average_tokens
        low = average(sums, "low")
        high = average(sums, "high")
        tokens = sums["tokens"].clamp(min=1) if is_by_sequence else sums["tokens"]
        lowest = extreme_by(sums["low"] / tokens, self._layout.batch, "amin")
        highest = extreme_by(sums["high"] / tokens, self._layout.batch, "amax")
        return {
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low + high,
            "clip_ratio/low_min": self._average_batches(lowest.nan_to_num()),
            "clip_ratio/high_max": self._average_batches(highest.nan_to_num()),
        }

    def _find_clipped(self, ratio: Tensor, actions: losses.Actions) -> dict[str, Tensor]:
        advantages = actions.advantages
        return {
            "low": (ratio < 1 - self.settings.clip_low) & (advantages < 0),
            "high": (ratio > 1 + self.settings.clip_high) & (advantages > 0),
        }

    def end_update(self, models: Models) -> None:
        args = self._args
        if not isinstance(args, GroupConfig) or not args.sync_ref_model:
            return
        if models.policy.engine.global_steps % args.ref_model_sync_steps == 0:
            models.move_reference(args.ref_model_mixup_alpha)

    @torch.no_grad()
    def evaluate(
        self,
        groups: Mapping[int, Group],
        num_rows: int,
        policy: ModelEngine,
        limits: BatchLimits,
        use_reference: UseReference | None,
    ) -> Metrics:
        self._shuffler.open_data_loader()
        rows = online_batches.order_held_out_rows(self._args, num_rows, self._world_size)
        kept = set(rows.tolist())
        groups = {row: group for row, group in groups.items() if row in kept}
        episodes = {row: group.episodes for row, group in groups.items()}
        data = StepData(episodes, 0, limits)
        if not data.total_groups:
            return {}
        self._read_samples(groups, data)
        self._is_training = False
        self._layout = online_batches.lay_out_evaluation(
            self._args, self._samples.groups, rows, self._world_size
        )
        rollouts = self._build_rollouts()
        values = {"sampled_logprobs": data.sampled_logprobs}
        settings = self.settings
        if settings.kl_coef and use_reference:
            with use_reference() as reference:
                values["reference_logprobs"] = forward_all_actions(reference, data)
            if settings.kl_in == "reward":
                logprobs = forward_all_actions(policy, data, replays_experts=True)
                penalty = losses.estimate_kl(logprobs, values["reference_logprobs"], settings)
                self.subtract_kl(rollouts, penalty)
        metrics = self.compute_step_metrics(rollouts)
        if not self._has_eval_loss or (settings.kl_coef and not use_reference):
            return metrics
        values["advantages"] = self.compute_advantages(rollouts, data.all_gather_rollouts)
        return metrics | self._evaluate_loss(policy, values, num_rows)

    def _evaluate_loss(
        self, policy: ModelEngine, values: Mapping[str, Tensor], num_rows: int
    ) -> Metrics:
        """Returns the metrics of an update that is not taken."""
        batch_of_episode = self._layout.batch
        last_batch = int(batch_of_episode.max())
        # transformers weighs the last batch by the rows that are left over, not by its samples.
        size = self._args.per_device_eval_batch_size * self._world_size
        last_weight = (num_rows % size or size) / size
        weights = torch.where(batch_of_episode == last_batch, last_weight, 1.0).double()
        self._shares = [weights / (last_batch + last_weight)]
        mask, update_values = self._select(*self._weigh_actions(self._shares[0]))
        self._without_gradient = [torch.zeros_like(mask)]
        micro_batches = self._data.pack(
            mask,
            policy.spec,
            {**values, **update_values},
            replays_experts=True,
            is_padded=self._is_evaluation_padded,
        )
        self.begin_update(0, micro_batches, policy)
        loss = torch.zeros((), device=self._data.device)
        for batch in micro_batches:
            loss += self._evaluate_batch(policy, batch)
        dist.all_reduce(loss)
        metrics = self.compute_update_metrics({"loss": float(loss)})
        metrics[f"{PREFIX}loss"] = metrics.pop("loss")
        return metrics

    def _evaluate_batch(self, policy: ModelEngine, batch: MicroBatch) -> Tensor:
        return self._compute_held_out_loss(policy(batch.rows, self._data.device), batch)

    def _compute_held_out_loss(self, output: PolicyOutput, batch: MicroBatch) -> Tensor:
        batch.values["old_logprobs"] = output.logprobs
        return self.compute_loss(self.build_actions(batch, output), output, batch)


def _add_prefix(metrics: Metrics) -> Metrics:
    return {PREFIX + name: value for name, value in metrics.items()}
