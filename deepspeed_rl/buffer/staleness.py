"""Bounds staleness: decides which groups may start, and which of them a step trains on."""


class StalenessManager:
    """Numbers the groups in the order in which they start, and trains on them in that order.

    With η = `max_staleness` and B = `groups_per_step`, at most (η + v + 1)·B groups have been
    admitted at policy version v, not counting dropped ones. So a group is trained on at most η
    versions after it started, however long it takes. Every rank keeps the same counts.

    Attributes:
        admitted: The number of groups that have been allowed to start.
        dropped: The number of those that have failed or been filtered out, less the groups that
            short steps have lacked.
        num_taken: The number of groups that steps have waited for.
    """

    def __init__(self, groups_per_step: int, max_staleness: int, steps: int) -> None:
        self.groups_per_step = groups_per_step
        self.max_staleness = max_staleness
        self.steps = steps
        self.admitted = 0
        self.dropped = 0
        self.num_taken = 0

    def admit(self, version: int) -> range:
        """Returns the groups that may start at this version. None starts early beyond `steps`."""
        num_steps = min(self.max_staleness + version + 1, max(self.steps, version + 1))
        limit = num_steps * self.groups_per_step + self.dropped
        first = self.admitted
        self.admitted = max(self.admitted, limit)
        return range(first, self.admitted)

    def take_oldest(self, count: int) -> range:
        """Takes the next groups to wait for. Each must then be trained on, or dropped."""
        first = self.num_taken
        self.num_taken += count
        assert self.num_taken <= self.admitted
        return range(first, self.num_taken)

    def drop(self) -> None:
        """Counts a group that has failed or been filtered out, so that another may start."""
        self.dropped += 1

    def shorten_step(self, count: int) -> None:
        """Lets the next step have this many groups fewer, which is the reverse of dropping them."""
        self.dropped -= count

    def restore(self, num_taken: int, dropped: int) -> None:
        """Resumes from a checkpoint. The groups that were still running are admitted again."""
        self.admitted = num_taken
        self.dropped = dropped
        self.num_taken = num_taken
