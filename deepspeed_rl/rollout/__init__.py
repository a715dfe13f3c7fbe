"""Generation behind one interface."""

from ..config.rollout import RolloutConfig, SamplingConfig
from .base import Completion, RolloutBatch, RolloutEngine, RolloutRequest
from .engines.hybrid import HybridEngineRollout
from .factory import build_rollout

__all__ = [
    "Completion", "HybridEngineRollout", "RolloutBatch", "RolloutConfig", "RolloutEngine", "RolloutRequest",
    "SamplingConfig", "build_rollout",
]  # fmt: skip
