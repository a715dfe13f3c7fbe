"""From a step's experiences to DeepSpeed updates."""

import functools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..algorithms import losses
from ..algorithms.advantages import Rollouts, whiten
from ..errors import InputError
from ..experience import Experience
from .algorithm import Algorithm
from .deepspeed_config import Batching
from .engine import optimize
from .models import Models
from .step_data import MicroBatch, StepData

MEANS = ("logprob_gap", "entropy", "kl", "clip_fraction", "importance/mean", "importance/limited")
LOSS_SCALE_SEARCH = 20  # updates that fp16 may skip while it looks for its scale


class Updater:
    def __init__(self, models: Models, algorithm: Algorithm, batching: Batching, token_budget: int) -> None:
        self.models, self.algorithm, self.batching, self.token_budget = models, algorithm, batching, token_budget
        self.settings, self.device = algorithm.settings, models.device
        self.skipped_in_a_row = {"policy": 0, "critic": 0}

    def __call__(self, groups: Sequence[list[list[Experience]]], version: int) -> dict[str, float]:
        s, data = self.settings, StepData(groups, version, self.device)
        self._data, self._sums = data, torch.zeros(1 + len(MEANS), 2, dtype=torch.float64, device=self.device)
        self._skipped = 0
        rollouts = data.rollouts(s, self.algorithm.max_new_tokens)
        is_cut = torch.tensor([s.mask_truncated and episode[-1].finish_reason == "length" for episode in data.episodes])
        counts = ~is_cut[data.episode]
        has_signal = counts if s.advantage == "teacher" else counts & ~rollouts.rewards.isnan()[data.episode]

        metrics, reference = self._consult_models(rollouts)
        advantages = self.algorithm.advantages(rollouts)
        # Each update's actions, and their weights in its loss.
        updates = [data.episode // self.batching.update == i for i in range(len(data.episodes) // self.batching.update)]
        weights = torch.zeros(data.actions, dtype=torch.float64)
        for own in updates:
            weights[own] = losses.average_weights(
                data.episode[own], counts[own], s.average, self.algorithm.max_new_tokens
            )

        if rollouts.values is not None:
            metrics |= self._train_critic(updates, weights * has_signal, rollouts.values, advantages + rollouts.values)
        advantages = whiten(advantages, has_signal) if s.whiten else advantages
        signal = data.groups[data.episode[(advantages != 0) & counts].unique_consecutive()].unique()
        metrics |= {"groups/no_signal": 1 - len(signal) / len(groups), "lr": self.models.policy.get_lr()[0]}

        kept = counts & (advantages != 0) if self.algorithm.skips_zero_advantage else counts
        known = {"advantages": advantages, "sampled_logprobs": data.sampled_logprobs, "reference_logprobs": reference}
        is_warming_up = rollouts.values is not None and version < s.critic.warmup_steps
        norm = self._train_policy([] if is_warming_up else updates, kept, weights, known, rollouts.old_logprobs)

        dist.all_reduce(self._sums)
        (loss, _), *sums = self._sums.tolist()
        means = {name: total / count if count else math.nan for name, (total, count) in zip(MEANS, sums, strict=True)}
        if reference is None:
            del means["kl"]
        return (
            {"loss": loss / (len(updates) * s.epochs), "grad_norm": norm, "updates/skipped": self._skipped}
            | means
            | metrics
        )

    def check_skipped(self, limit: int) -> None:
        for name, count in self.skipped_in_a_row.items():
            if count >= limit + LOSS_SCALE_SEARCH * self.models.policy.fp16_enabled():
                raise InputError(
                    f"The {name}'s loss or gradient was not finite in {count} updates in a row, so training stops. "
                    "None of them changed the weights. Look for huge rewards in samples.jsonl, or lower "
                    "optimizer.params.lr. rl.max_skipped_updates sets the limit."
                )

    def _optimize(self, name: str, updates: Iterable[list[Callable[[], Tensor]]]) -> float:
        """Returns the mean norm of the gradients that were finite."""
        norms = []
        for parts in updates:
            norm = optimize(getattr(self.models, name), parts)
            self.skipped_in_a_row[name] = self.skipped_in_a_row[name] + 1 if norm is None else 0
            self._skipped += norm is None
            norms += [] if norm is None else [norm]
        return statistics.fmean(norms or [math.nan])

    def _plan(self, is_wanted: Tensor, is_packed: bool, at_least_one: bool = False) -> list[MicroBatch]:
        data = self._data
        chosen = data.sequences_with(is_wanted)
        if at_least_one and not data.is_current[is_wanted].any():  # so that logprob_gap is measured
            chosen = sorted({*chosen, *data.sequences_with(data.is_current)[:1]})
        return data.micro_batches(chosen, self.token_budget, self.batching.micro_batch, is_packed)

    @torch.no_grad()
    def _evaluate(self, model: Callable[..., Tensor], is_packed: bool) -> Tensor:
        """A model's first result for every action, on every rank."""
        data = self._data
        results = data.on_device(torch.zeros(data.actions))
        for batch in self._plan(torch.ones(data.actions, dtype=torch.bool), is_packed):
            results[batch.places] = model(batch.rows, self.device)[0]
        dist.all_reduce(results)
        return results[: data.actions].cpu().double()

    def _consult_models(self, rollouts: Rollouts) -> tuple[dict[str, float], Tensor | None]:
        """Fills in what the advantage needs. Returns metrics, and the reference's log-probabilities."""
        s, models, metrics = self.settings, self.models, {}
        reference = self._evaluate(models.reference, models.is_packed) if models.reference else None
        if models.teacher or (reference is not None and s.kl_in == "reward"):
            old = rollouts.old_logprobs = self._evaluate(models.policy, models.is_packed)
            if models.teacher:
                rollouts.teacher_logprobs = self._evaluate(models.teacher, models.teacher_is_packed)
                metrics["kl/teacher"] = float((old - rollouts.teacher_logprobs).mean())
            if reference is not None and s.kl_in == "reward":
                penalty = losses.kl(old, reference, s)
                rollouts.action_rewards -= s.kl_coef * penalty
                rollouts.rewards.index_add_(0, rollouts.episode, penalty, alpha=-s.kl_coef)
                metrics["kl"] = float(penalty.mean())
        if models.critic:
            rollouts.values = self._evaluate(models.critic, models.critic.module.is_packed)
        return metrics, reference

    def _train_critic(
        self, updates: list[Tensor], weights: Tensor, values: Tensor, returns: Tensor
    ) -> dict[str, float]:
        critic, clip = self.models.critic, self.settings.critic.value_clip
        weight, old, target = map(self._data.on_device, (weights, values, returns))

        def loss(batch: MicroBatch) -> Tensor:
            new = critic(batch.rows, self.device)[0]
            return (weight[batch.places] * losses.value_loss(new, old[batch.places], target[batch.places], clip)).sum()

        plans = [self._plan(own & (weights != 0), critic.module.is_packed) for own in updates] * self.settings.epochs
        norm = self._optimize("critic", ([functools.partial(loss, batch) for batch in plan] for plan in plans))
        return {
            "value/mean": float(values[weights != 0].mean()),
            "value/error": float((returns - values)[weights != 0].square().mean()),
            "value/grad_norm": norm,
        }

    def _train_policy(
        self, updates: list[Tensor], kept: Tensor, weights: Tensor, known: dict[str, Any], old_logprobs: Tensor | None
    ) -> float:
        """Returns the mean norm of the gradients. Without updates it only measures."""
        data, policy, is_packed = self._data, self.models.policy, self.models.is_packed
        known = {name: data.on_device(values) for name, values in known.items() if values is not None}
        old = data.on_device(torch.zeros(data.actions) if old_logprobs is None else old_logprobs)
        is_real, is_current = data.on_device(torch.ones(data.actions)), data.on_device(data.is_current)

        def forward(batch: MicroBatch, is_untrained: bool) -> losses.Actions:
            logprobs, entropy = policy(batch.rows, self.device)
            if is_untrained:
                old[batch.places] = logprobs.detach()
            own = {name: values[batch.places] for name, values in known.items()}
            own |= {"sequence": batch.sequence, "entropy": entropy}
            return losses.Actions(self.settings, logprobs, old[batch.places], **own)

        def loss(batch: MicroBatch, weight: Tensor, is_untrained: bool) -> Tensor:
            actions = forward(batch, is_untrained)
            total = (weight[batch.places] * losses.policy_loss(actions, self.algorithm.objective)).sum()
            self._sums[0, 0] += total.detach()
            self._measure(actions, is_real[batch.places], is_current[batch.places])
            return total

        plans = [self._plan(own & kept, is_packed, at_least_one=i == 0) for i, own in enumerate(updates)]
        with torch.no_grad():
            for batch in [] if updates else self._plan(torch.zeros_like(kept), is_packed, at_least_one=True):
                self._measure(forward(batch, True), is_real[batch.places], is_current[batch.places])
            # The first update reads its old log-probabilities off its own forward pass.
            for batch in (batch for plan in plans[1:] for batch in plan if old_logprobs is None):
                forward(batch, is_untrained=True)

        def parts(index: int) -> list[Callable[[], Tensor]]:
            weight = data.on_device(weights * updates[index % len(updates)])
            return [functools.partial(loss, batch, weight, index == 0) for batch in plans[index % len(updates)]]

        return self._optimize("policy", map(parts, range(len(updates) * self.settings.epochs))) if updates else 0.0

    @torch.no_grad()
    def _measure(self, a: losses.Actions, is_real: Tensor, is_current: Tensor) -> None:
        """Adds to the sums and counts behind MEANS. Nothing here waits for the device."""
        assert a.sampled_logprobs is not None and a.entropy is not None
        gap, (ratio, limited) = (a.old_logprobs - a.sampled_logprobs).abs(), losses.importance(a)
        kl = losses.kl(a.logprobs, a.logprobs if a.reference_logprobs is None else a.reference_logprobs, self.settings)
        values = torch.stack([gap, a.entropy, kl, losses.is_clipped(a).float(), ratio, (ratio != limited).float()])
        counts = torch.stack([is_current * ~a.sampled_logprobs.isnan(), *[is_real] * (len(MEANS) - 1)])
        self._sums[1:] += torch.stack((torch.where(counts > 0, values, 0).sum(1), counts.sum(1)), 1)
