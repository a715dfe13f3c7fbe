"""An algorithm's settings, with the advantage function and the loss function that they name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from deepspeed_rl.algorithms import losses
from deepspeed_rl.algorithms.advantages import ADVANTAGES, Rollouts, rewards_differ
from deepspeed_rl.algorithms.losses import LOSSES, LOSSES_THAT_NEED_ADVANTAGE, Actions
from deepspeed_rl.config.algorithm import AlgorithmSettings
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError, no_exit
from deepspeed_rl.model.policy import PolicyOutput
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.plugins import load_object
from deepspeed_rl.trainer.dispatch import BatchLimits, MicroBatch
from deepspeed_rl.trainer.learner import ModelEngine, UseReference
from deepspeed_rl.trainer.step_data import StepData
from deepspeed_rl.types import Group, episode_reward

if TYPE_CHECKING:
    from deepspeed_rl.trainer.setup.models import Models

# It is called with the settings and the config's folder.
AlgorithmFactory: TypeAlias = Callable[[Settings, Path], "Algorithm"]


class MiniBatch(NamedTuple):
    """The data of one optimizer step. Every tensor has one value for each of the rank's actions."""

    mask: Tensor  # The actions that need a forward pass.
    values: dict[str, Tensor]  # These go into the micro-batches. One of them is "weights".


class Algorithm:
    """Calls the two functions, and checks their results, since they may be a user's.

    The step leaves each of its decisions to a method here, so a subclass can follow another
    trainer's arithmetic. All ranks call the methods together, apart from those on a micro-batch.

    Attributes:
        settings: `rl.algorithm`, with its default importance correction filled in.
        is_supervised: True if the run trains on the data's own replies. The set-up reads this.
        is_paired: True if each row is a chosen and a rejected reply.
        needs_rewards: True if the advantages derive from the rewards.
        trains_with_dropout: Whether an adapter's dropout is on in the updates of RL. With None it
            is off, and the run says so.
        evaluates_loss: True if `evaluate` needs the reference, where the algorithm has one.
    """

    trains_with_dropout: bool | None = None
    evaluates_loss = False

    def __init__(self, rl: Settings, folder: Path) -> None:
        """A user's 'file.py:function' is looked up relative to `folder`."""
        settings = rl.algorithm
        if not settings.correction:
            settings = replace(settings, correction="token" if rl.max_staleness else "none")
        self.settings: AlgorithmSettings = settings
        self.max_new_tokens = rl.sampling.max_new_tokens
        self.is_supervised = settings.is_supervised
        self.is_paired = settings.is_paired
        self.needs_rewards = not self.is_supervised and settings.advantage != "teacher"

        self._folder = folder
        self._advantage_function = self._find_function("advantage", ADVANTAGES)
        self._loss_function = self._find_function("loss", LOSSES)

    def _find_function(
        self, key: str, built_in: Mapping[str, Callable[..., Tensor]]
    ) -> Callable[..., Any]:
        name = getattr(self.settings, key)
        if name in built_in:
            return built_in[name]
        return load_object(name, self._folder, f"rl.algorithm.{key}")

    @property
    def functions(self) -> dict[str, object]:
        """The advantage and the loss by their titles. A user's may have a state to be saved."""
        return {"the advantage": self._advantage_function, "the loss": self._loss_function}

    @property
    def evaluates_teacher(self) -> bool:
        """True if `evaluate` gets the teacher in place of the reference."""
        return False

    @property
    def skips_zero_advantage(self) -> bool:
        """True if an action whose advantage is 0 has no gradient, and so needs no forward pass."""
        settings = self.settings
        has_kl_loss = settings.kl_coef and settings.kl_in == "loss"
        has_other_terms = settings.entropy_coef or settings.balance_coef or has_kl_loss
        return self._loss_needs_advantage and not has_other_terms

    @property
    def _loss_needs_advantage(self) -> bool:
        return self.settings.loss in LOSSES_THAT_NEED_ADVANTAGE

    @property
    def _standardizes_each_reward(self) -> bool:
        return self.settings.advantage == "decoupled"

    def has_signal(self, group: Group) -> bool:
        """True if the group's rewards, before any penalty, rank one episode above another.

        Whatever selects groups by their signal asks this, since GDPO does not go by the rewards'
        sums. It is no collective.
        """
        if self._standardizes_each_reward:
            from deepspeed_rl.trainer.gdpo import has_decoupled_signal

            return has_decoupled_signal(group, self.settings.std_epsilon)
        rewards = [each for each in map(episode_reward, group.episodes) if each is not None]
        return rewards_differ(rewards)

    def begin_step(self, groups: Mapping[int, Group], data: StepData) -> Rollouts:
        """Returns the rewards of this rank's groups, as the advantage function reads them."""
        rollouts = data.build_rollouts(self.settings, self.max_new_tokens)
        if self.settings.advantage == "decoupled":
            from deepspeed_rl.trainer.gdpo import compute_standardized_rewards

            rollouts.standardized_rewards = compute_standardized_rewards(
                groups.values(), self.settings, self.max_new_tokens
            )
        return rollouts

    def subtract_kl(self, rollouts: Rollouts, penalty: Tensor) -> Metrics:
        """Lowers the rewards, in place, by the KL estimates in `penalty`, which is [actions]."""
        rollouts.action_rewards -= self.settings.kl_coef * penalty
        rollouts.rewards.index_add_(0, rollouts.episode, penalty, alpha=-self.settings.kl_coef)
        return {"kl": collectives.all_reduce_mean(penalty)}

    def compute_step_metrics(self, rollouts: Rollouts) -> Metrics:
        """Returns any further metrics of the step's samples."""
        return {}

    def find_actions_with_signal(self, rollouts: Rollouts) -> Tensor:
        """Returns a mask [actions] that is False where the algorithm lacks a reward it needs."""
        if not self.needs_rewards:
            return torch.ones(len(rollouts.episode), dtype=torch.bool)
        return ~rollouts.rewards.isnan()[rollouts.episode]

    def compute_advantages(
        self, rollouts: Rollouts, all_gather: Callable[[Rollouts], tuple[Rollouts, Tensor]]
    ) -> Tensor:
        """Returns the advantages of this rank's actions: [actions], in float64.

        Args:
            rollouts: This rank's groups.
            all_gather: Returns all ranks' rollouts, and a mask of this rank's actions in them.
        """
        if self.settings.advantage in ADVANTAGES and not self._standardizes_each_reward:
            return self._call_advantage_function(rollouts)
        # GDPO compares groups with each other, as a user's function may, so it gets all ranks'.
        all_rollouts, is_local = all_gather(rollouts)
        return self._call_advantage_function(all_rollouts)[is_local]

    def _call_advantage_function(self, rollouts: Rollouts) -> Tensor:
        title = f"The advantage {self.settings.advantage}"
        with no_exit(title):
            advantages = self._advantage_function(rollouts)
        num_episodes = len(rollouts.rewards)
        num_actions = len(rollouts.episode)
        valid_shapes = [(num_episodes,), (num_actions,)]
        if not isinstance(advantages, Tensor) or advantages.shape not in valid_shapes:
            raise InputError(
                f"{title} must return a tensor with one value for each of the {num_episodes} "
                f"episodes or {num_actions} actions; got {_describe_result(advantages)}."
            )
        if len(advantages) == num_episodes:
            advantages = advantages[rollouts.episode]
        advantages = advantages.detach().double()
        advantages = advantages.masked_fill(~self.find_actions_with_signal(rollouts), 0)
        if self.settings.teacher_weight and self.settings.divergence is None:
            advantages = advantages + self.settings.teacher_weight * ADVANTAGES["teacher"](rollouts)
        if not advantages.isfinite().all():
            raise InputError(f"{title} gave a value that is not finite.")
        return advantages

    def plan_updates(self, data: StepData, weights: Tensor, mask: Tensor) -> list[MiniBatch]:
        """Returns the step's updates in order. One that is repeated is the same object.

        Args:
            data: The step's samples.
            weights: [actions], each one's weight in the average over its mini-batch.
            mask: [actions], False where an action cannot change the loss.
        """
        mini_batches = [
            MiniBatch(mask & in_batch, {"weights": weights * in_batch})
            for in_batch in data.split_mini_batches()
        ]
        return mini_batches * self.settings.epochs

    def begin_update(
        self, index: int, micro_batches: Sequence[MicroBatch], policy: ModelEngine
    ) -> None:
        """Is called before the passes of the update that has this index in the plan."""

    def build_actions(self, batch: MicroBatch, output: PolicyOutput) -> Actions:
        return Actions(
            settings=self.settings,
            logprobs=output.logprobs,
            old_logprobs=batch.values["old_logprobs"],
            advantages=batch.values["advantages"],
            sequence=batch.row_of_action,
            entropy=output.entropy,
            sampled_logprobs=batch.values["sampled_logprobs"],
            reference_logprobs=batch.values.get("reference_logprobs"),
        )

    def compute_loss(self, actions: Actions, output: PolicyOutput, batch: MicroBatch) -> Tensor:
        """Returns the micro-batch's part of its update's loss, as a scalar."""
        action_losses = losses.policy_loss(actions, self.compute_objective)
        if self.settings.balance_coef and output.balance_loss is not None:
            action_losses = action_losses + self.settings.balance_coef * output.balance_loss
        return (batch.values["weights"] * action_losses).sum()

    def compute_update_metrics(self, metrics: Metrics) -> Metrics:
        """Returns the metrics of the update that has just been taken, given the step's own."""
        return metrics

    def end_update(self, models: "Models") -> None:
        """Is called after each optimizer step."""

    def evaluate(
        self,
        groups: Mapping[int, Group],
        num_rows: int,
        policy: ModelEngine,
        limits: BatchLimits,
        use_reference: UseReference | None,
    ) -> Metrics:
        """Returns any further metrics of a held-out set, given this rank's groups by their row."""
        return {}

    def compute_objective(self, actions: Actions) -> Tensor:
        """Returns each action's loss, [actions], before the importance weight, KL and entropy."""
        title = f"The loss {self.settings.loss}"
        with no_exit(title):
            loss = self._loss_function(actions)
        is_per_action = isinstance(loss, Tensor) and loss.shape == actions.logprobs.shape
        if not is_per_action or (torch.is_grad_enabled() and not loss.requires_grad):
            raise InputError(
                f"{title} must return one value for each action, computed from `logprobs`; "
                f"got {_describe_result(loss)}. The trainer does the averaging."
            )
        return loss


def _describe_result(result: object) -> str:
    return f"{getattr(result, 'shape', result)!r:.80}"
