"""Decides how many groups dynamic sampling starts at once, so that one wave is usually enough."""

import math

from deepspeed_rl.config.settings import Settings
from deepspeed_rl.trainer.batch_source import BatchSourceState

# Nothing is known before the first step, so this share of the groups is taken to be useful.
ASSUMED_SHARE = 0.5
# With this many standard deviations to spare, one wave is enough in about five steps of six.
MARGIN = 1.0
# A group's weight in the recent share falls to 1/e over this many times `prompts_per_step` groups.
MEMORY_STEPS = 8


def count_groups_to_start(num_needed: int, share: float, filter_budget: int) -> int:
    """Returns how many groups probably hold `num_needed` useful ones, if `share` of all are.

    The step filters out at most `filter_budget` groups, and so has no use for more extra ones.
    """
    count = num_needed
    while count < num_needed + filter_budget:
        deviation = math.sqrt(count * share * (1 - share))
        # The half is the normal approximation's correction for a whole number.
        if count * share - MARGIN * deviation >= num_needed - 0.5:
            break
        count += 1
    return count


def list_waves(rl: Settings, oversamples: bool) -> list[int]:
    """Returns the groups in each wave of a typical step, in which `ASSUMED_SHARE` are useful."""
    num_needed = rl.prompts_per_step
    filter_budget = rl.algorithm.compute_filter_budget(rl.prompts_per_step)
    if oversamples:
        return [count_groups_to_start(num_needed, ASSUMED_SHARE, filter_budget)]
    waves = []
    while num_needed:
        waves.append(num_needed)
        num_needed = min(filter_budget, int(num_needed * (1 - ASSUMED_SHARE)))
        filter_budget -= num_needed
    return waves


class Oversampler:
    """Follows the recent share of useful groups: those that have not failed, and have signal.

    It sees only the groups that a step has examined, in their order. So neither timing nor the
    number of ranks affects it.

    Args:
        can_interrupt: False if an extra group must end before it is discarded, because the user's
            code has a state that would depend on the moment of the abort.
    """

    def __init__(self, groups_per_step: int, can_interrupt: bool) -> None:
        self.can_interrupt = can_interrupt
        self._decay = 1 - 1 / (MEMORY_STEPS * groups_per_step)
        self._useful = 0.0
        self._examined = 0.0

    def record_group(self, is_useful: bool) -> None:
        self._useful = self._decay * self._useful + is_useful
        self._examined = self._decay * self._examined + 1

    def count_groups(self, num_needed: int, filter_budget: int) -> int:
        """Returns how many groups to start for `num_needed` useful ones."""
        # The assumption counts as one group, which keeps the share above 0.
        share = (self._useful + ASSUMED_SHARE) / (self._examined + 1)
        return count_groups_to_start(num_needed, share, filter_budget)

    def state_dict(self) -> BatchSourceState:
        return {"oversampling": [self._useful, self._examined]}

    def load_state_dict(self, state: BatchSourceState) -> None:
        # A run may turn oversampling on when it resumes.
        self._useful, self._examined = state.get("oversampling", (0.0, 0.0))
