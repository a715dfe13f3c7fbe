"""One step of RL, from top to bottom. Every rank runs it, on its own groups.

A *group* is the episodes of one prompt. An *action* is a token that the policy is trained on.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from deepspeed_rl.algorithms.advantages import lower_failed_advantages, lower_failed_rewards, whiten
from deepspeed_rl.distributed import collectives
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.auxiliary_passes import run_auxiliary_models, train_critic
from deepspeed_rl.trainer.base_step import BaseStep
from deepspeed_rl.trainer.callbacks import RunState
from deepspeed_rl.trainer.dispatch import MicroBatch
from deepspeed_rl.trainer.policy_loss import PolicyLoss
from deepspeed_rl.trainer.step_data import StepData
from deepspeed_rl.types import Group

if TYPE_CHECKING:
    from deepspeed_rl.trainer.teacher_context import TeacherContext


class LossInputs(NamedTuple):
    """What is known about this rank's actions before the update. Every tensor is [actions]."""

    advantages: Tensor
    weights: Tensor  # An update's loss is the sum of its actions' losses, times these.
    needs_forward: Tensor  # False where an action cannot change the loss.
    reference_logprobs: Tensor | None
    old_logprobs: Tensor | None  # None unless the advantages needed them.


@dataclass(frozen=True)
class Step(BaseStep):
    """Trains on the advantages of a batch's actions."""

    teacher_context: "TeacherContext | None" = None

    def run(self, state: RunState, max_gap: float | None = None) -> dict[int, Group]:
        version = state.step
        start_time = collectives.get_synchronized_time()

        # 1. Get the batch. In RL, the policy samples it and the rewards score it.
        groups, batch_metrics = self.batch_source.next_batch()
        batch_time = collectives.get_synchronized_time()
        state.step = version + 1
        state.metrics = {"step": state.step, **batch_metrics}
        self._call_on_rollout(state, groups)

        # 2. Flatten it into tensors with one value for each action.
        episodes = {index: group.episodes for index, group in groups.items()}
        data = StepData(episodes, version, self.limits)
        if self.teacher_context:
            state.metrics |= self.teacher_context.add_to(data, groups)

        # 3. Turn the rewards into advantages.
        inputs, metrics = self._compute_advantages(groups, data)
        metrics["lr"] = self.models.policy.engine.get_lr()[0]
        state.metrics |= metrics

        # 4. Pack micro-batches, compute the loss, and step the optimizer.
        update_metrics, skipped_updates = self._update_policy(state, data, inputs, max_gap)
        metrics["updates/skipped"] = metrics.get("updates/skipped", 0) + skipped_updates
        state.metrics |= update_metrics | metrics

        # 5. The hybrid engine shares the trainer's weights, so it only needs their new version.
        self.batch_source.sync_weights(state.step)

        end_time = collectives.get_synchronized_time()
        state.metrics["time/step"] = end_time - start_time
        state.metrics["time/rollout"] = batch_time - start_time
        state.metrics["time/train"] = end_time - batch_time
        if self.batch_source.generates:
            tokens = int(collectives.all_reduce_sum(torch.tensor(data.num_actions)))
            state.metrics["rollout/tokens_per_s"] = tokens / (batch_time - start_time)
        return groups

    def _compute_advantages(
        self, groups: dict[int, Group], data: StepData
    ) -> tuple[LossInputs, Metrics]:
        """Computes each action's advantage and weight. A critic is trained on the way."""
        algorithm = self.algorithm
        settings = algorithm.settings
        rollouts = algorithm.begin_step(groups, data)
        reference_logprobs, metrics = run_auxiliary_models(self.models, algorithm, data, rollouts)
        lower_failed_rewards(rollouts)
        advantages = algorithm.compute_advantages(rollouts, data.all_gather_rollouts)
        metrics |= algorithm.compute_step_metrics(rollouts)

        loss_mask = data.compute_loss_mask(settings.mask_truncated)
        weights = data.compute_loss_weights(loss_mask, settings.average, algorithm.max_new_tokens)
        has_signal = loss_mask & algorithm.find_actions_with_signal(rollouts)
        if settings.advantage == "teacher":
            has_signal &= data.is_taught
        if self.models.critic:
            assert rollouts.values is not None
            metrics |= train_critic(
                self.models.critic,
                settings,
                data,
                rollouts.values,
                advantages,
                weights * has_signal,
            )
        if algorithm.needs_rewards:
            advantages = lower_failed_advantages(rollouts, advantages)
        if settings.whiten:
            advantages = whiten(advantages, has_signal, collectives.all_reduce_sum)
        data.record_advantages(advantages)

        has_advantage = loss_mask & (advantages != 0)
        if settings.divergence is not None:
            # A divergence teaches something at each of its actions, whatever the advantage.
            has_advantage |= loss_mask & data.is_taught
        metrics["groups/no_signal"] = 1 - data.count_groups_with(has_advantage) / data.total_groups
        needs_forward = has_advantage if algorithm.skips_zero_advantage else loss_mask
        inputs = LossInputs(
            advantages, weights, needs_forward, reference_logprobs, rollouts.old_logprobs
        )
        return inputs, metrics

    def _update_policy(
        self, state: RunState, data: StepData, inputs: LossInputs, max_gap: float | None
    ) -> tuple[Metrics, int]:
        """Takes one optimizer step for each mini-batch, in each epoch.

        Returns:
            The metrics, and the number of updates that were skipped for not being finite.
        """
        settings = self.algorithm.settings
        policy = self.models.policy
        loss = PolicyLoss(
            policy,
            self.algorithm,
            data,
            inputs.advantages,
            inputs.reference_logprobs,
            inputs.old_logprobs,
            self.models.use_teacher if settings.teacher else None,
            self.mask_reader.read(data.sequences) if self.mask_reader else None,
        )
        if data.version < settings.critic.warmup_steps:
            # Only the critic learns in its warm-up, so the policy is only measured.
            loss.measure_without_update()
            return loss.compute_metrics() | {"grad_norm": 0.0}, 0

        # Each mini-batch becomes a list of micro-batches, on the ranks that will train on them.
        updates = self.algorithm.plan_updates(data, inputs.weights, inputs.needs_forward)
        packed: dict[int, list[MicroBatch]] = {}
        for mini_batch in updates:
            if id(mini_batch) not in packed:
                packed[id(mini_batch)] = loss.pack(mini_batch, is_first=not packed)
        loss.compute_old_logprobs(list(packed.values()))

        state.updates_left = len(updates)
        for index, mini_batch in enumerate(updates):
            micro_batches = packed[id(mini_batch)]
            self.algorithm.begin_update(index, micro_batches, policy.engine)
            check_gap = None
            # With dropout, the two sides are meant to differ.
            if max_gap and index == 0 and not policy.dropout:
                check_gap = functools.partial(loss.check_gap, max_gap)
            self._take_update(
                state, loss.compute, micro_batches, loss.compute_update_metrics, check_gap
            )
            loss.finished_updates += 1
            self.algorithm.end_update(self.models)
            if not state.updates_left:
                break
        grad_norm, skipped_updates = policy.pop_grad_norms()
        return loss.compute_metrics() | {"grad_norm": grad_norm}, skipped_updates
