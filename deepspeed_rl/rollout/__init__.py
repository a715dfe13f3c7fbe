"""Generation behind one interface."""

from .base import Completion, RolloutBatch, RolloutConfig, RolloutEngine, RolloutRequest, SamplingConfig
from .factory import build_rollout
from .hybrid import HybridEngineRollout

__all__ = [
    "Completion",
    "HybridEngineRollout",
    "RolloutBatch",
    "RolloutConfig",
    "RolloutEngine",
    "RolloutRequest",
    "SamplingConfig",
    "build_rollout",
]
