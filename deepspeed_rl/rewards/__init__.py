"""Built-in rewards."""

from .builtin import gpu_reward_simple, last_number

__all__ = ["gpu_reward_simple", "last_number"]
