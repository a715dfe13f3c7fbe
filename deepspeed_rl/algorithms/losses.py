"""Policy and value losses.

A loss returns one value per action, which is a token that the policy sampled. Sequences are
packed, so there is no padding to mask. `average_weights` gives the weights that average a loss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# Log-ratios are clamped to this magnitude, which keeps their exponentials finite.
MAX_LOG_RATIO = 20.0

# The defaults of `rl.algorithm.correction_limit`, for each `correction_mode`.
DEFAULT_TRUNCATE_LIMIT = 2.0
DEFAULT_MASK_LIMIT = 5.0


class LossSettings(Protocol):
    """The keys of `rl.algorithm` that are read here. `config/algorithm.py` describes them all."""

    @property
    def loss(self) -> str: ...
    @property
    def clip_low(self) -> float: ...
    @property
    def clip_high(self) -> float: ...
    @property
    def dual_clip(self) -> float | None: ...
    @property
    def max_ratio(self) -> float: ...
    @property
    def kl_coef(self) -> float: ...
    @property
    def kl_in(self) -> str: ...
    @property
    def kl_estimator(self) -> str | None: ...
    @property
    def kl_by_ratio(self) -> bool: ...
    @property
    def entropy_coef(self) -> float: ...
    @property
    def correction(self) -> str | None: ...
    @property
    def correction_mode(self) -> str: ...
    @property
    def correction_limit(self) -> float | None: ...


@dataclass
class Actions:
    """The input of a loss: the actions of one micro-batch, sequence after sequence.

    Every tensor has the shape [actions]. With a sampling mask, the policy's and the engine's
    log-probabilities are normalized over each action's set. The reference's are then shifted as
    `logprobs` are, which keeps the difference of the two.

    Attributes:
        settings: The whole `rl.algorithm` section.
        logprobs: From the current policy, with a gradient.
        old_logprobs: From the training model, before the step's first update.
        advantages: The advantage of each action.
        sequence: The sequence index of each action, from 0.
        entropy: Of the current policy at each action, over the whole vocabulary.
        sampled_logprobs: From the rollout engine, or NaN where it reported none.
        reference_logprobs: From the reference model.
    """

    settings: LossSettings
    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    sequence: Tensor
    entropy: Tensor | None = None
    sampled_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None

    @property
    def log_ratio(self) -> Tensor:
        """The log of the current policy's probability over the old policy's."""
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    def sequence_sum(self, values: Tensor) -> Tensor:
        """Gives each action the sum of `values` over its sequence."""
        sums = torch.zeros_like(values).index_add(0, self.sequence, values)
        return sums.index_select(0, self.sequence)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Gives each action the mean of `values` over its sequence."""
        return self.sequence_sum(values) / self.sequence_sum(torch.ones_like(values))


def clip_loss(actions: Actions) -> Tensor:
    """PPO and GRPO: the clipped surrogate, with one ratio per token."""
    return _clipped_surrogate(actions.log_ratio.exp(), actions)


def sequence_clip_loss(actions: Actions) -> Tensor:
    """GSPO: the clipped surrogate, with the geometric mean of each sequence's ratios."""
    ratio = actions.sequence_mean(actions.log_ratio).exp()
    return _clipped_surrogate(ratio, actions)


def cispo_loss(actions: Actions) -> Tensor:
    """CISPO: the policy gradient, weighted by a clipped ratio that has no gradient."""
    weight = actions.log_ratio.detach().exp().clamp(max=actions.settings.max_ratio)
    return -weight * actions.advantages * actions.logprobs


def likelihood_loss(actions: Actions) -> Tensor:
    """REINFORCE and SFT: the negative log-likelihood, weighted by the advantage."""
    return -actions.advantages * actions.logprobs


# The keys are the values of `rl.algorithm.loss`.
LOSSES: dict[str, Callable[[Actions], Tensor]] = {
    "clip": clip_loss,
    "sequence_clip": sequence_clip_loss,
    "cispo": cispo_loss,
    "likelihood": likelihood_loss,
}
# These have no gradient where the advantage is 0, so such a sequence needs no forward pass.
LOSSES_THAT_NEED_ADVANTAGE = ("clip", "sequence_clip", "cispo", "likelihood")


def _clipped_surrogate(ratio: Tensor, actions: Actions) -> Tensor:
    settings = actions.settings
    advantages = actions.advantages
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    loss = torch.maximum(unclipped, clipped)
    if settings.dual_clip:
        capped = loss.minimum(-settings.dual_clip * advantages)
        loss = torch.where(advantages < 0, capped, loss)
    return loss


def policy_loss(actions: Actions, objective: Callable[[Actions], Tensor]) -> Tensor:
    """Applies the off-policy correction, the KL penalty and the entropy bonus to an objective.

    Args:
        actions: One micro-batch.
        objective: One of `LOSSES`, or a user's function.

    Returns:
        [actions], not averaged.
    """
    settings = actions.settings
    loss = objective(actions)
    if settings.correction in ("token", "sequence"):
        _, weights = importance_weights(actions)
        loss = loss * weights
    if settings.kl_coef and settings.kl_in == "loss":
        assert actions.reference_logprobs is not None
        kl_weight: Tensor | float = settings.kl_coef
        if settings.kl_by_ratio:
            kl_weight = settings.kl_coef * actions.log_ratio.exp()
        loss = loss + kl_weight * estimate_kl(
            actions.logprobs, actions.reference_logprobs, settings
        )
    if settings.entropy_coef:
        assert actions.entropy is not None
        loss = loss - settings.entropy_coef * actions.entropy
    return loss


def is_clipped(actions: Actions) -> Tensor:
    """Returns [actions], True where the loss clips the ratio. It serves the metrics."""
    settings = actions.settings
    log_ratio = actions.log_ratio
    if settings.loss == "sequence_clip":
        log_ratio = actions.sequence_mean(log_ratio)
    ratio = log_ratio.exp()
    if settings.loss == "cispo":
        return ratio > settings.max_ratio
    clipped_if_positive = ratio > 1 + settings.clip_high
    clipped_if_negative = ratio < 1 - settings.clip_low
    clipped_if_negative |= ratio > (settings.dual_clip or torch.inf)
    is_positive = actions.advantages > 0
    is_negative = actions.advantages < 0
    return (is_positive & clipped_if_positive) | (is_negative & clipped_if_negative)


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor, settings: LossSettings) -> Tensor:
    """Estimates KL(policy || reference) at each action, with Schulman's k1, k2 or k3."""
    log_ratio = (logprobs - reference_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    estimator = settings.kl_estimator
    if estimator is None:
        estimator = "k3" if settings.kl_in == "loss" else "k1"
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    return (-log_ratio).expm1() + log_ratio


def importance_weights(actions: Actions) -> tuple[Tensor, Tensor]:
    """Computes the importance weights that correct for the rollout engine's distribution.

    Returns:
        The old policy's probability over the rollout engine's, and the same after it is
        truncated or masked at `correction_limit`. Both are [actions].
    """
    assert actions.sampled_logprobs is not None
    settings = actions.settings
    log_ratio = (actions.old_logprobs - actions.sampled_logprobs).nan_to_num(0)
    if settings.correction == "sequence":
        log_ratio = actions.sequence_sum(log_ratio)
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    if settings.correction_mode == "truncate":
        return ratio, ratio.clamp(max=settings.correction_limit or DEFAULT_TRUNCATE_LIMIT)
    is_kept = ratio <= (settings.correction_limit or DEFAULT_MASK_LIMIT)
    return ratio, ratio * is_kept


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """PPO's clipped value loss. All tensors are [actions]."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def average_weights(
    episode: Tensor,
    mask: Tensor,
    average: str,
    max_new_tokens: int,
    all_reduce_sum: Callable[[Tensor], Tensor] = torch.clone,
) -> Tensor:
    """Computes the weights with which the per-action losses of one update sum to their average.

    Args:
        episode: [actions], the episode index of each action.
        mask: [actions], True for the actions that are in the loss. An episode with no such
            action is in no denominator.
        average: "token" divides by the number of actions. "sequence" averages within each
            episode and then over the episodes. "constant" divides by episodes * `max_new_tokens`.
        max_new_tokens: The sampling limit.
        all_reduce_sum: Sums a tensor over the ranks. The default serves a single rank.

    Returns:
        [actions], in float64.
    """
    lengths = torch.bincount(episode, mask.double()).double()
    local_counts = torch.stack((lengths.sum(), lengths.count_nonzero()))
    num_actions, num_episodes = all_reduce_sum(local_counts)
    denominators = {
        "token": num_actions,
        "sequence": num_episodes * lengths[episode],
        "constant": num_episodes * max_new_tokens,
    }
    return mask.double() / denominators[average].clamp(min=1)
