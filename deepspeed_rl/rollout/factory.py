"""Chooses and builds the rollout engine. No other module decides which engine runs."""

import importlib
import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from deepspeed_rl.config.rollout import RolloutConfig
from deepspeed_rl.errors import InputError, suggest
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.inspect.tracing import UnsupportedModel
from deepspeed_rl.model.inspect.verification import get_model_spec
from deepspeed_rl.model.limits import ModelLimits
from deepspeed_rl.plugins import load_object
from deepspeed_rl.rollout.base import RolloutEngine, TrainingModel, convert_config
from deepspeed_rl.rollout.hybrid.engine import HybridEngineRollout
from deepspeed_rl.rollout.streaming import StreamingEngine

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# Each built-in engine's module and class, by its name in the config. Only the chosen is imported.
ENGINES = {
    "hybrid_engine": ("deepspeed_rl.rollout.hybrid.engine", "HybridEngineRollout"),
    "hf": ("deepspeed_rl.rollout.backends.hf", "HFRollout"),
    "stub": ("deepspeed_rl.rollout.backends.stub", "StubRollout"),
    "vllm": ("deepspeed_rl.rollout.backends.vllm", "VLLMRollout"),
}


def build_rollout(
    rollout_cfg: RolloutConfig,
    student_engine: "TrainingModel | str | PathLike[str] | None" = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    **options: object,
) -> Any:
    """Builds the `RolloutEngine` that the config names, which may be a class of the user's.

    A model that the hybrid engine cannot run gets the `hf` engine, with a warning.

    Args:
        rollout_cfg: Our `RolloutConfig`, or DeepSpeed's.
        student_engine: A DeepSpeed engine or a transformers model. vLLM also takes a path.
        tokenizer: The model's tokenizer, or its processor if prompts have images.
        **options: These are added to the config's `options`.
    """
    config = convert_config(RolloutConfig, rollout_cfg)
    if options and config.engine == HybridEngineRollout.name:
        # DeepSpeed's own factory drops them too.
        logger.warning("The hybrid engine has no use for %s.", ", ".join(options))
        options = {}
    config = replace(config, options=config.options | options)
    engine_class = _choose_variant(resolve_engine_class(config, Path()), config)
    try:
        return _instantiate(engine_class, student_engine, tokenizer, config)
    except UnsupportedModel as reason:
        if engine_class is not HybridEngineRollout:
            raise
        logger.warning("Falling back to the slower 'hf' engine for this model: %s.", reason)
        return _instantiate(_import_engine("hf"), student_engine, tokenizer, config)


def build_streaming_engine(
    engine_class: type[RolloutEngine],
    policy: TrainingModel,
    tokenizer: "PreTrainedTokenizerBase",
    config: RolloutConfig,
    device: torch.device,
) -> StreamingEngine:
    """Builds the trainer's engine. One that only has `generate` is wrapped in a `BatchAdapter`.

    Args:
        engine_class: The result of `resolve_engine_class`.
        policy: A verified model, or DeepSpeed's engine around one. If the hybrid engine cannot
            run it, it gets the `hf` engine. The caller has already warned of that.
        tokenizer: The model's tokenizer.
        config: The engine gets a copy of it.
        device: Where the adapter puts the prompts.
    """
    model = find_language_model(policy)
    engine_class = _choose_variant(engine_class, config)
    if engine_class is HybridEngineRollout and not get_model_spec(model).can_decode:
        engine_class = _import_engine("hf")
    engine = _instantiate(engine_class, policy, tokenizer, replace(config))
    if isinstance(engine, StreamingEngine):
        return engine

    from deepspeed_rl.rollout.backends.adapter import BatchAdapter

    limits = ModelLimits.from_config(model.config, tokenizer, model.generation_config)
    return BatchAdapter(engine, tokenizer, limits, config, device)


def resolve_engine_class(config: RolloutConfig, folder: Path) -> type[RolloutEngine]:
    """Returns the class that `config.engine` names, and checks that it takes `config.options`.

    A user's 'file.py:Class' is looked up relative to `folder`.
    """
    if ":" not in config.engine and config.engine not in ENGINES:
        raise InputError(
            f"Unknown rollout engine {config.engine!r}. {suggest(config.engine, ENGINES)} "
            "Your own is written 'file.py:Class'."
        )
    if config.tensor_parallel > 1 and config.engine != HybridEngineRollout.name:
        raise InputError("rollout.tensor_parallel is for the hybrid engine. Remove rollout.engine.")
    if config.engine in ENGINES:
        engine_class = _import_engine(config.engine)
    else:
        engine_class = load_object(config.engine, folder, "rollout.engine")
    _check_engine_class(engine_class, config)
    return engine_class


def check_takes_images(engine_class: type[RolloutEngine]) -> None:
    """Raises `InputError` unless the engine can be given prompts with images."""
    if engine_class is not HybridEngineRollout and engine_class is not _import_engine("stub"):
        raise InputError("Only the hybrid engine takes images. Remove rl.rollout.engine.")


def is_scripted(engine_class: type[RolloutEngine]) -> bool:
    """True if the engine's replies come from a script, not from a model."""
    return issubclass(engine_class, StreamingEngine) and engine_class.is_scripted


def is_vllm(engine_class: type[RolloutEngine]) -> bool:
    """True for the vllm engine and its subclasses."""
    return getattr(engine_class, "name", None) == "vllm"


def _import_engine(name: str) -> type[RolloutEngine]:
    module_name, class_name = ENGINES[name]
    return getattr(importlib.import_module(module_name), class_name)


def _check_engine_class(candidate: object, config: RolloutConfig) -> None:
    # A subclass of DeepSpeed's own RolloutEngine is as good as one of ours.
    has_methods = all(hasattr(candidate, name) for name in RolloutEngine.__abstractmethods__)
    if not isinstance(candidate, type) or not has_methods:
        raise InputError(f"rollout.engine: {config.engine} must be a subclass of RolloutEngine.")
    if inspect.isabstract(candidate):
        missing = ", ".join(sorted(getattr(candidate, "__abstractmethods__", ())))
        raise InputError(f"rollout.engine: {config.engine} lacks {missing}. Define it there.")
    try:
        inspect.signature(candidate).bind("engine", "tokenizer", "cfg", **config.options)
    except TypeError as error:
        raise InputError(
            f"The rollout engine {config.engine} is built as "
            f"{candidate.__name__}(engine, tokenizer, cfg, **options), "
            f"and that fails: {error}. Check rollout.options."
        ) from None


def _choose_variant(
    engine_class: type[RolloutEngine], config: RolloutConfig
) -> type[RolloutEngine]:
    """Returns the tensor-parallel form of the hybrid engine if the config asks for it."""
    if config.tensor_parallel <= 1:
        return engine_class

    from deepspeed_rl.rollout.hybrid.tensor_parallel import TensorParallelRollout

    return TensorParallelRollout


def _instantiate(
    constructor: Callable[..., RolloutEngine],
    model: object,
    tokenizer: "PreTrainedTokenizerBase | None",
    config: RolloutConfig,
) -> RolloutEngine:
    return constructor(model, tokenizer, config, **config.options)
