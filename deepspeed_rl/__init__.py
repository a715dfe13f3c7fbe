"""Reinforcement learning for language models on DeepSpeed, with one copy of the weights."""

from typing import TYPE_CHECKING, Any

from .rollout import (
    Completion,
    HybridEngineRollout,
    RolloutBatch,
    RolloutConfig,
    RolloutEngine,
    RolloutRequest,
    SamplingConfig,
    build_rollout,
)

if TYPE_CHECKING:
    from .training.trainer import Trainer

__all__ = [
    "Completion",
    "HybridEngineRollout",
    "RolloutBatch",
    "RolloutConfig",
    "RolloutEngine",
    "RolloutRequest",
    "SamplingConfig",
    "Trainer",
    "build_rollout",
]


def __getattr__(name: str) -> Any:
    if name == "Trainer":  # importing DeepSpeed takes seconds, and a rollout engine does not need it
        from .training.trainer import Trainer

        return Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
