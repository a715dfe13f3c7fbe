import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # keeps exp finite


def clipped_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float = 0.2, high: float = 0.2
) -> Tensor:
    """PPO's loss for each action. There is no padding to mask, and the caller divides by the update's actions."""
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))
