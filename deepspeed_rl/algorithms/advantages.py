import torch
from torch import Tensor


def group_advantages(rewards: Tensor, groups: Tensor) -> Tensor:
    """(R - mean) / (std + 1e-6) within each group, with Bessel's correction. A NaN reward takes no part and gets 0."""
    advantages = torch.zeros_like(rewards)
    for group in groups.unique():
        members = (groups == group) & ~rewards.isnan()
        values = rewards[members].double()
        if (values != values[:1]).any():  # the mean of equal rewards can be off by a rounding, which 1e-6 magnifies
            advantages[members] = ((values - values.mean()) / (values.std() + 1e-6)).to(rewards.dtype)
    return advantages
