"""Advantages and losses: pure functions of tensors."""

from .advantages import group_advantages
from .losses import clipped_loss
from .settings import AlgorithmSettings

__all__ = ["AlgorithmSettings", "clipped_loss", "group_advantages"]
