"""One training step, from top to bottom. Every rank runs it, and has all ranks' groups."""

import functools
from dataclasses import dataclass

import torch

from ..algorithms import losses
from ..algorithms.advantages import whiten
from ..runtime import ranks
from ..runtime.memory import explaining
from ..workflows.results import Group
from . import companions
from .algorithm import Algorithm
from .callbacks import Callbacks, RunState
from .collector import Collector
from .models import Models
from .policy_loss import PolicyLoss
from .step_data import BatchLimits, StepData


@dataclass(frozen=True)
class Step:
    collector: Collector
    models: Models
    algorithm: Algorithm
    limits: BatchLimits
    callbacks: Callbacks

    def run(self, state: RunState) -> list[Group]:
        """Moves `state` on by one step, and returns the groups that it has trained on."""
        version, start = state.step, ranks.now()

        # Collect and score: the engine decodes, and the rewards read the replies.
        groups, metrics = self.collector.next_step()
        collected = ranks.now()
        state.step, state.metrics = version + 1, {"step": version + 1} | metrics
        episodes = [group.episodes for group in groups]
        if self.callbacks.define("on_rollout"):
            experiences = [e.with_lists() for group in episodes for episode in group for e in episode]
            self.callbacks.call("on_rollout", state, experiences)
            ranks.meet()

        with explaining("training", self.limits.micro_batch_tokens):
            data = StepData(episodes, version, self.limits)
            state.metrics |= learn(data, self.models, self.algorithm)

        # Flip: the engine views the same weights, and only needs to know their new version.
        self.collector.engine.sync_weights(state.step)
        end = ranks.now()
        state.metrics |= {"time/step": end - start, "time/rollout": collected - start, "time/train": end - collected}
        state.metrics["rollout/tokens_per_s"] = data.actions / (collected - start)
        return groups


def learn(data: StepData, models: Models, algorithm: Algorithm) -> dict[str, float]:
    """Trains on a step's data, and returns the metrics of that. Tensors here have one value for each action."""
    settings, policy, updates = algorithm.settings, models.policy, data.updates()

    # Advantages: from the rewards, and from a reference, a teacher or a critic if the run has one.
    rollouts = data.rollouts(settings, algorithm.max_new_tokens)
    is_cut = torch.tensor([episode[-1].finish_reason == "length" for episode in data.episodes])
    counts = ~(is_cut & settings.mask_truncated)[data.episode]
    has_signal = counts if settings.advantage == "teacher" else counts & ~rollouts.rewards.isnan()[data.episode]
    reference_logprobs, metrics = companions.consult(models, data, rollouts)
    advantages = algorithm.advantages(rollouts)

    # An update's loss is a weighted sum, so it does not matter how its actions are dealt to micro-batches and ranks.
    weights = torch.zeros(data.actions, dtype=torch.float64)
    for own in updates:
        weights[own] = losses.average_weights(
            data.episode[own], counts[own], settings.average, algorithm.max_new_tokens
        )
    if models.critic:
        metrics |= companions.train_critic(models.critic, data, rollouts, advantages, weights * has_signal)
        updates = updates if data.version >= settings.critic.warmup_steps else []
    advantages = whiten(advantages, has_signal) if settings.whiten else advantages
    is_moved = counts & (advantages != 0)
    moved_groups = data.groups[data.episode[is_moved].unique_consecutive()].unique()
    metrics |= {"groups/no_signal": 1 - len(moved_groups) / len(data.groups.unique()), "lr": policy.engine.get_lr()[0]}

    # Pack: each update's sequences into this rank's micro-batches.
    kept = is_moved if algorithm.skips_zero_advantage else counts
    plans = [data.pack(own & kept, policy.description, with_current=i == 0) for i, own in enumerate(updates)]

    # Loss and update.
    loss = PolicyLoss(policy, algorithm, data, advantages, reference_logprobs, rollouts.old_logprobs)
    loss.prepare(plans)
    for _ in range(settings.epochs):
        for own, batches in zip(updates, plans, strict=True):
            policy.update(functools.partial(loss.of, weights=data.on_device(weights * own)), batches)
            loss.note_update()

    norm, skipped = policy.take_norms()
    metrics["updates/skipped"] = metrics.get("updates/skipped", 0) + skipped
    return {"grad_norm": norm if updates else 0.0} | loss.metrics() | metrics
