"""Chooses the engine that a config names."""

from typing import Any

from ..errors import InputError, suggest
from .base import RolloutConfig, adopt
from .hybrid import HybridEngineRollout
from .streaming import StreamingEngine

ENGINES = {HybridEngineRollout.name: HybridEngineRollout}


def engine_class(name: str) -> Any:
    if name not in ENGINES:
        raise InputError(f"Unknown rollout engine {name!r}. {suggest(name, ENGINES)}")
    return ENGINES[name]


def build_rollout(rollout_cfg: RolloutConfig, student_engine: Any = None, tokenizer: Any = None) -> StreamingEngine:
    config = adopt(RolloutConfig, rollout_cfg)
    return engine_class(config.engine)(student_engine, tokenizer, config)
