"""Reinforcement learning for language models on DeepSpeed, with one copy of the weights."""

from typing import TYPE_CHECKING, Any

from .buffer.async_engine import AsyncEngine
from .buffer.replay import BoundedReplayBuffer, VersionedReplayBuffer
from .buffer.versions import VersionManager
from .experience import Experience, Task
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
from .training.callbacks import Callback
from .workflows.results import Status
from .workflows.runner import WorkflowRunner
from .workflows.workflow import Workflow

if TYPE_CHECKING:
    from .training.trainer import Trainer

__all__ = [
    "AsyncEngine",
    "BoundedReplayBuffer",
    "Callback",
    "Completion",
    "Experience",
    "HybridEngineRollout",
    "RolloutBatch",
    "RolloutConfig",
    "RolloutEngine",
    "RolloutRequest",
    "SamplingConfig",
    "Status",
    "Task",
    "Trainer",
    "VersionManager",
    "VersionedReplayBuffer",
    "Workflow",
    "WorkflowRunner",
    "build_rollout",
]


def __getattr__(name: str) -> Any:
    if name == "Trainer":  # importing DeepSpeed takes seconds, and a rollout engine does not need it
        from .training.trainer import Trainer

        return Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
