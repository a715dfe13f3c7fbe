"""Advantage estimators.

An estimator takes `Rollouts` and returns one value per episode, or one value per action.
An action is a token that the policy sampled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from deepspeed_rl.algorithms.failures import lower_failed

# Maps the rewards of one group to the factor by which its centered rewards are multiplied.
GroupScale = Callable[[Tensor], Tensor | float]


class AdvantageSettings(Protocol):
    """The keys of `rl.algorithm` that are read here. `config/algorithm.py` describes them all."""

    @property
    def std_epsilon(self) -> float: ...
    @property
    def turn_credit(self) -> str: ...
    @property
    def gamma(self) -> float: ...
    @property
    def lam(self) -> float: ...


@dataclass
class Rollouts:
    """The input of an advantage estimator: whole groups, in float64 on the CPU.

    Actions are concatenated episode after episode, in the order in which they were sampled.
    GDPO and a user's estimator get all groups of the step. The others get those of one rank.

    Attributes:
        settings: The whole `rl.algorithm` section.
        rewards: [episodes]. Penalties are included. NaN means that no reward applies.
        groups: [episodes]. The group index of each episode, from 0.
        episode: [actions]. The episode index of each action.
        turn: [actions]. The turn index of each action within its episode.
        action_rewards: [actions]. A turn's reward is on its last action.
        old_logprobs: [actions], from the policy before the step's first update.
        teacher_logprobs: [actions], from the teacher.
        values: [actions], from the critic.
        failed: [episodes]. True where the workflow or the grading failed. None means nowhere.
        standardized_rewards: [episodes]. GDPO's weighted sum of the rewards, each of which is
            standardized within its group.

    The last, the log-probabilities and the values are None unless the settings need them.
    """

    settings: AdvantageSettings
    rewards: Tensor
    groups: Tensor
    episode: Tensor
    turn: Tensor
    action_rewards: Tensor
    old_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    values: Tensor | None = None
    failed: Tensor | None = None
    standardized_rewards: Tensor | None = None


def lower_failed_rewards(rollouts: Rollouts) -> None:
    """Lowers each failed episode's reward, in place, to its group's lowest after penalties."""
    lowered = lower_failed(rollouts.rewards, rollouts.groups, rollouts.failed)
    if lowered is rollouts.rewards:
        return
    changes = (lowered - rollouts.rewards).nan_to_num()
    is_last_action = rollouts.episode.diff(append=rollouts.episode.new_tensor([-1])) != 0
    rollouts.action_rewards = rollouts.action_rewards + changes[rollouts.episode] * is_last_action
    rollouts.rewards = lowered


def lower_failed_advantages(rollouts: Rollouts, advantages: Tensor) -> Tensor:
    """Shifts each failed episode's advantages, [actions], until no graded one's mean is lower.

    Equal rewards are not enough with a critic, a discount, a teacher or a user's estimator.
    """
    if rollouts.failed is None or not rollouts.failed.any():
        return advantages
    sums = torch.zeros_like(rollouts.rewards).index_add_(0, rollouts.episode, advantages)
    counts = rollouts.episode.bincount(minlength=len(sums))
    means = (sums / counts).masked_fill(rollouts.rewards.isnan(), torch.nan)
    changes = (lower_failed(means, rollouts.groups, rollouts.failed) - means).nan_to_num()
    return advantages + changes[rollouts.episode]


def standardized_advantages(rollouts: Rollouts) -> Tensor:
    """GRPO: the reward minus its group's mean, divided by the group's standard deviation."""
    epsilon = rollouts.settings.std_epsilon
    return _group_advantages(rollouts, lambda rewards: 1 / (rewards.std() + epsilon))


def centered_advantages(rollouts: Rollouts) -> Tensor:
    """Dr. GRPO: the reward minus its group's mean."""
    return _group_advantages(rollouts, lambda rewards: 1.0)


def leave_one_out_advantages(rollouts: Rollouts) -> Tensor:
    """RLOO: the reward minus the mean of the other rewards in its group."""
    return _group_advantages(rollouts, lambda rewards: len(rewards) / (len(rewards) - 1))


def decoupled_advantages(rollouts: Rollouts) -> Tensor:
    """GDPO: the sum of the standardized rewards, divided by its deviation over the whole step."""
    sums = rollouts.standardized_rewards
    assert sums is not None
    if not sums.any():
        return sums
    # The mean is 0, as in each group. Subtracting its rounding error would leave no advantage at 0.
    std = sums[~rollouts.rewards.isnan()].std()
    return sums / (std + rollouts.settings.std_epsilon)


def discounted_returns(rollouts: Rollouts) -> Tensor:
    """REINFORCE: the discounted reward from each action to the end of its episode."""
    return discounted_sums(rollouts.action_rewards, rollouts.episode, rollouts.settings.gamma)


def gae_advantages(rollouts: Rollouts) -> Tensor:
    """PPO: generalized advantage estimation from the critic's values."""
    assert rollouts.values is not None
    gamma = rollouts.settings.gamma
    episode = rollouts.episode
    has_next = episode.diff(append=episode.new_tensor([-1])) == 0
    next_values = rollouts.values.roll(-1)
    td_errors = rollouts.action_rewards + gamma * next_values * has_next - rollouts.values
    return discounted_sums(td_errors, episode, gamma * rollouts.settings.lam)


def teacher_advantages(rollouts: Rollouts) -> Tensor:
    """On-policy distillation: the teacher's log-probability of each action minus the policy's."""
    if rollouts.teacher_logprobs is None:
        # With `divergence`, the teacher is a term of the loss instead.
        return torch.zeros(len(rollouts.episode), dtype=torch.float64)
    assert rollouts.old_logprobs is not None
    return rollouts.teacher_logprobs - rollouts.old_logprobs


def unit_advantages(rollouts: Rollouts) -> Tensor:
    """SFT: every episode has the advantage 1."""
    return torch.ones_like(rollouts.rewards)


# These estimators compare the samples of one prompt, so they need at least two.
GROUP_ADVANTAGES: dict[str, Callable[[Rollouts], Tensor]] = {
    "standardized": standardized_advantages,
    "centered": centered_advantages,
    "leave_one_out": leave_one_out_advantages,
    "decoupled": decoupled_advantages,
}

# The keys are the values of `rl.algorithm.advantage`.
ADVANTAGES: dict[str, Callable[[Rollouts], Tensor]] = {
    **GROUP_ADVANTAGES,
    "return": discounted_returns,
    "gae": gae_advantages,
    "teacher": teacher_advantages,
    "one": unit_advantages,
}


def _group_advantages(rollouts: Rollouts, scale: GroupScale) -> Tensor:
    """Returns [episodes], or [actions] if each turn is credited with its return-to-go."""
    if rollouts.settings.turn_credit == "sum" or not len(rollouts.turn):
        return center_within_groups(rollouts.rewards, rollouts.groups, scale)

    # Each turn is compared with the same turn of the group's other episodes.
    # An episode that has already ended has a return of 0 there.
    num_turns = int(rollouts.turn.max()) + 1
    turn_rewards = rollouts.rewards.new_zeros(len(rollouts.rewards), num_turns)
    action_indices = (rollouts.episode, rollouts.turn)
    turn_rewards.index_put_(action_indices, rollouts.action_rewards, accumulate=True)
    returns = turn_rewards.flip(1).cumsum(1).flip(1)
    returns[rollouts.rewards.isnan()] = torch.nan
    columns = []
    for column in returns.T:
        column = lower_failed(column, rollouts.groups, rollouts.failed)
        columns.append(center_within_groups(column, rollouts.groups, scale))
    return torch.stack(columns, 1)[action_indices]


def rewards_differ(rewards: Sequence[float]) -> bool:
    """True if they differ by more than rounding, unlike the sums 0.1 + 0.2 and 0.3."""
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), rel_tol=1e-12)


def center_within_groups(rewards: Tensor, groups: Tensor, scale: GroupScale) -> Tensor:
    """Subtracts each group's mean from its rewards, and multiplies by the group's scale.

    Args:
        rewards: [episodes]. A NaN is left out of its group's statistics.
        groups: [episodes], the group index of each reward.
        scale: Is called with the rewards of each group.

    Returns:
        [episodes]. The value is 0 for a NaN reward, and for a group whose rewards do not differ.
    """
    advantages = torch.zeros_like(rewards)
    for group in groups.unique():
        in_group = (groups == group) & ~rewards.isnan()
        values = rewards[in_group].double()
        # The scale would magnify a rounding error in the rewards or in their mean.
        if rewards_differ(values.tolist()):
            centered = values - values.mean()
            advantages[in_group] = (centered * scale(values)).to(rewards.dtype)
    return advantages


def discounted_sums(values: Tensor, episode: Tensor, discount: float) -> Tensor:
    """Sums `values` from each action to the end of its episode. All tensors are [actions]."""
    sums = []
    total = 0.0
    current_episode = None
    for value, index in zip(reversed(values.tolist()), reversed(episode.tolist()), strict=True):
        if index == current_episode:
            total = value + discount * total
        else:
            total = value
            current_episode = index
        sums.append(total)
    sums.reverse()
    return values.new_tensor(sums)


def whiten(
    advantages: Tensor, mask: Tensor, all_reduce_sum: Callable[[Tensor], Tensor] = torch.clone
) -> Tensor:
    """Standardizes the advantages to a mean of 0 and a standard deviation of 1.

    Args:
        advantages: [actions].
        mask: [actions], True for the actions that are in the loss.
        all_reduce_sum: Sums a tensor over the ranks. The default serves a single rank.

    Returns:
        [actions], with 0 outside the mask.
    """
    values = advantages[mask].double()
    count = all_reduce_sum(mask.sum())
    mean = all_reduce_sum(values.sum()) / count
    variance = all_reduce_sum((values - mean).square().sum()) / (count - 1)
    std = variance.sqrt()
    # A smaller deviation is a rounding error, which the division would magnify.
    has_spread = std > 1e-12 * mean.abs()
    whitened = (advantages - mean) / (std + 1e-6)
    return torch.where(mask & has_spread, whitened, 0).to(advantages.dtype)


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's length penalty. It falls from 0 to -1 over the last `buffer` tokens before `limit`."""
    return -max(0, length - (limit - buffer)) / buffer
