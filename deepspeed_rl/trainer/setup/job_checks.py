"""Refuses settings that do not fit the model, the ranks or the data, before any weights load."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from deepspeed_rl.config.deepspeed_part import DeepSpeedSettings
from deepspeed_rl.config.reading import Config
from deepspeed_rl.config.settings import EvalSettings, Settings
from deepspeed_rl.errors import InputError, suggest, warn_once
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.io.loading import has_adapter, has_vision_tower, load_config, load_tokenizer
from deepspeed_rl.model.io.quantized_formats import (
    FOUR_BITS,
    check_passed_format,
    get_format,
    get_quantization_settings,
)
from deepspeed_rl.model.limits import ModelLimits
from deepspeed_rl.monitoring.folder import RUN_CONFIG_FILE
from deepspeed_rl.monitoring.logs import History
from deepspeed_rl.plugins import read_api_key
from deepspeed_rl.workflows.sources import Source, UserObjects

# These decide what an image processor's values mean. Limits on an image's size do not.
_PIXEL_SETTINGS = (
    "do_rescale",
    "rescale_factor",
    "do_normalize",
    "image_mean",
    "image_std",
    "patch_size",
    "temporal_patch_size",
    "merge_size",
)


def check_quantization(
    rl: Settings,
    deepspeed: DeepSpeedSettings,
    model: str | PreTrainedModel,
    model_config: PreTrainedConfig,
) -> bool:
    """Checks the format of the policy's weights. Returns True if the run holds them in 4 bits."""
    if not isinstance(model, str):
        check_passed_format(find_language_model(model))
    stored_format = get_format(model_config)
    if stored_format != FOUR_BITS and not rl.quantization:
        return False
    if stored_format == FOUR_BITS:
        stored_format = get_quantization_settings(model_config).get("bnb_4bit_quant_type", "fp4")
    if rl.quantization and stored_format not in (None, rl.quantization):
        raise InputError(
            f"rl.quantization is {rl.quantization}, and this model is already in {stored_format}. "
            "Remove rl.quantization, or use the model's original in 16 bits."
        )

    is_object = not isinstance(model, str)
    brings_adapter = not isinstance(model, str) and has_adapter(model)
    if is_object and not stored_format:
        problem = "is loaded as such. Pass the model's name, or a quantized one"
    elif not rl.lora and not brings_adapter:
        problem = "learns only through an adapter. Set rl.lora"
    elif deepspeed.stage == 3:
        problem = "cannot be sharded. Use ZeRO stage 2"
    elif rl.lora and rl.lora.merge:
        problem = "would round a merged adapter away. Remove rl.lora.merge"
    elif rl.rollout.engine == "vllm":
        problem = "cannot be sent to vLLM. Remove rl.rollout.engine"
    else:
        return True
    key = "rl.quantization: " if rl.quantization else ""
    raise InputError(f"{key}A model in 4 bits {problem}.")


def check_given_model(
    given: PreTrainedModel, role: str, policy: str | PreTrainedModel, deepspeed: DeepSpeedSettings
) -> PreTrainedModel:
    """Checks a loaded reference or teacher, and returns its language model."""
    if not isinstance(given, nn.Module):
        raise InputError(
            f"The {role} must be a loaded model; got {given!r:.80}. "
            f"A model's name goes into rl.algorithm.{role}."
        )
    model = find_language_model(given)
    if not isinstance(policy, str):
        policy_weights = set(find_language_model(policy).parameters())
        if not policy_weights.isdisjoint(model.parameters()):
            advice = "Load it a second time"
            if role == "reference":
                advice = "Leave it out, and the policy as it starts is the reference"
            raise InputError(
                f"The {role} shares its weights with the policy, so training would change it. "
                f"{advice}."
            )
    check_passed_format(model)
    if get_format(model.config) and deepspeed.stage == 3:
        raise InputError(f"A {role} in 4 bits cannot be sharded. Use ZeRO stage 2.")
    return model


def _name_other_models(config: Config, has_loaded_teacher: bool) -> dict[str, str | None]:
    algorithm = config.rl.algorithm
    return {
        "teacher": None if has_loaded_teacher else algorithm.teacher_model,
        "critic.model": algorithm.critic.model,
        "reference": algorithm.reference,
    }


def check_quantized_teacher_and_critic(
    config: Config, deepspeed: DeepSpeedSettings, has_loaded_teacher: bool
) -> None:
    """Checks those that are stored in 4 bits."""
    for key, name in _name_other_models(config, has_loaded_teacher).items():
        if not name or get_format(load_config(config.model_path(name))) != FOUR_BITS:
            continue
        if deepspeed.stage == 3:
            problem = "cannot be sharded. Use ZeRO stage 2"
        elif key == "critic.model" and not config.rl.lora:
            problem = "learns only through an adapter. Set rl.lora"
        else:
            continue
        raise InputError(f"rl.algorithm.{key}: a model in 4 bits {problem}.")


def check_tensor_parallel(rl: Settings, deepspeed: DeepSpeedSettings, world_size: int) -> None:
    """Checks a run whose `rl.rollout.tensor_parallel` is above 1."""
    tp_size = rl.rollout.tensor_parallel
    if deepspeed.stage != 3:
        problem = "below stage 3 every rank holds the whole model. Set zero_optimization.stage to 3"
    elif world_size % tp_size:
        problem = f"that does not divide the {world_size} ranks. For a dry run, give --ranks"
    else:
        return
    raise InputError(f"rl.rollout.tensor_parallel is {tp_size}, and {problem}.")


def check_teacher_and_critic(
    config: Config,
    limits: ModelLimits,
    tokenizer: PreTrainedTokenizerBase,
    has_loaded_teacher: bool,
) -> ModelLimits:
    """Checks that they can read the policy's tokens. Returns `limits` with the shortest context."""
    algorithm = config.rl.algorithm
    teacher_key = "reference" if algorithm.teacher == "reference" else "teacher"
    for key, name in _name_other_models(config, has_loaded_teacher).items():
        if not name:
            continue
        path = config.model_path(name)
        other_limits = ModelLimits.from_config(load_config(path), None)
        other_tokenizer = load_tokenizer(path)
        difference = _find_token_difference(tokenizer, other_tokenizer)
        needed_ids = limits.vocab_size
        if key == "teacher" and algorithm.divergence is not None:
            # The divergence leaves out the padding of the larger head.
            needed_ids = min(needed_ids, len(tokenizer))
        if not difference and other_limits.vocab_size < needed_ids:
            difference = f"it has only {other_limits.vocab_size} ids"
            if key == "teacher" and other_limits.vocab_size >= len(tokenizer):
                raise InputError(
                    f"rl.algorithm.teacher: the head of {path!r} is padded to "
                    f"{other_limits.vocab_size} ids, and the policy can sample {needed_ids}. Set "
                    "rl.algorithm.divergence, which compares the ids that both have."
                )
        if difference:
            raise InputError(
                f"rl.algorithm.{key}: {path!r} has another vocabulary than the policy: "
                f"{difference}. Choose a model with the same tokenizer."
            )
        if key == teacher_key and algorithm.divergence is not None:
            _check_teachers_tokens(f"rl.algorithm.{key}: {path!r}", other_tokenizer, tokenizer)
        limits = limits._replace(context=min(limits.context, other_limits.context))
    return limits


def check_loaded_teacher(
    rl: Settings, teacher: PreTrainedModel, limits: ModelLimits, tokenizer: PreTrainedTokenizerBase
) -> ModelLimits:
    """As `check_teacher_and_critic`, for a teacher whose tokenizer may not be found."""
    if not rl.algorithm.teacher_model:
        raise InputError(
            "A loaded teacher has no effect unless rl.algorithm.teacher names a model."
        )
    other_limits = ModelLimits.from_config(teacher.config, None)
    if other_limits.vocab_size != limits.vocab_size:
        raise InputError(
            f"The loaded teacher has another vocabulary than the policy: {other_limits.vocab_size} "
            f"ids, and not {limits.vocab_size}. If only their padding differs, pass it by its name."
        )
    name = teacher.config.name_or_path
    try:
        teacher_tokenizer = load_tokenizer(name)
    except InputError:
        warn_once(
            f"The loaded teacher {name!r} has no tokenizer, so only the size of its vocabulary is "
            "compared with the policy's."
        )
    else:
        _check_teachers_tokens(f"The loaded teacher {name!r}", teacher_tokenizer, tokenizer)
    return limits._replace(context=min(limits.context, other_limits.context))


def _check_teachers_tokens(
    title: str, teacher: PreTrainedTokenizerBase, policy: PreTrainedTokenizerBase
) -> None:
    """A divergence would teach the policy to write ids that its own tokenizer cannot decode."""
    never_written = {teacher.pad_token, teacher.unk_token} - {teacher.eos_token}
    lacking = teacher.get_vocab().items() - policy.get_vocab().items()
    for token, token_id in sorted(lacking):
        if token not in never_written:
            raise InputError(
                f"{title} has another vocabulary than the policy, in whose tokenizer the id "
                f"{token_id} is not {token!r}. Choose a model with the same tokenizer. If the "
                "teacher's only has more tokens, you can save it in the policy's folder."
            )


def check_image_support(
    config: Config, loaded_teacher: PreTrainedModel | None, processor: ProcessorMixin
) -> None:
    """In a run with images, checks that the teacher, the critic and the reference take them."""
    model_configs = {
        key: load_config(config.model_path(name))
        for key, name in _name_other_models(config, loaded_teacher is not None).items()
        if name
    }
    if loaded_teacher is not None:
        model_configs["teacher"] = find_language_model(loaded_teacher).config
    for key, model_config in model_configs.items():
        if not has_vision_tower(model_config):
            raise InputError(
                f"rl.algorithm.{key}: {model_config.name_or_path!r} takes only text, and this run "
                "has images. Choose a vision-language model with the policy's processor."
            )
    if "teacher" in model_configs:
        _check_teachers_processor(model_configs["teacher"], processor)


def _check_teachers_processor(teacher: PreTrainedConfig, processor: ProcessorMixin) -> None:
    """The teacher gets the pixels that the policy's `processor` has made."""
    from deepspeed_rl.multimodal.image_reader import load_processor

    name = teacher.name_or_path
    try:
        own_processor = load_processor(name, teacher)
    except InputError:
        warn_once(f"The teacher {name!r} has no image processor to compare with the policy's.")
        return
    for key in _PIXEL_SETTINGS:
        own, policys = (
            # A saved tuple is loaded as a list.
            np.asarray(getattr(each.image_processor, key, None)).tolist()
            for each in (own_processor, processor)
        )
        if own != policys:
            raise InputError(
                f"rl.algorithm.teacher: the image processor of {name!r} has {key} {own}, and the "
                f"policy's has {policys}. Choose a model with the policy's processor."
            )


def _find_token_difference(
    tokenizer: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase
) -> str | None:
    other_ids = other.get_vocab()
    for token, token_id in tokenizer.get_vocab().items():
        if other_ids.get(token) != token_id:
            return f"{token!r} has another id"
    return None


def check_lora(config: Config, model: str | PreTrainedModel, is_4bit: bool) -> None:
    """Checks the adapter that the run trains: that of `rl.lora`, or the model's own."""
    if config.rl.lora or (isinstance(model, nn.Module) and has_adapter(model)):
        from deepspeed_rl.model.io import lora_options

        lora_options.check_lora(config, model, is_4bit)


def check_pass_rule(
    settings: EvalSettings, sources: Sequence[Source], has_pass_rates: bool
) -> None:
    """Checks that it is clear which reward decides whether a sample passes.

    With `has_pass_rates`, the rule applies to the training rows too.
    """
    evaluated = [each for each in sources if each.eval_sets or (has_pass_rates and each.table)]
    subject = "Evaluation"
    consequence = ", and the sum is the evaluation's score"
    if not any(source.eval_sets for source in sources):
        subject = "The pass rate"
        consequence = ""
        if any(source.reward and source.reward.rank_weights for source in evaluated):
            consequence = ". With a rank in the sum, no sample is counted"
    reward_weights = [source.reward.weights for source in evaluated if source.reward]
    labels: list[str] = []
    for weights in reward_weights:
        labels += weights
    for name in settings.pass_on_names:
        if evaluated and name not in labels:
            raise InputError(
                f"rl.eval.pass_on: there is no reward {name!r}. {suggest(name, labels)}"
            )
    for weights in reward_weights:
        num_terms = sum(weight != 0 for weight in weights.values())
        if weights.keys().isdisjoint(settings.pass_on_names) and num_terms > 1:
            warn_once(
                f"{subject} adds up {', '.join(weights)}, so a wrong answer may pass or a right "
                f"one fail{consequence}. Name the reward that counts in rl.eval.pass_on."
            )


def warn_of_unevaluated_ranks(sources: Sequence[Source]) -> None:
    """Warns where no metric would show whether a reward that ranks is being learned."""
    for source in sources:
        if source.reward and source.reward.rank_weights and not source.evaluates:
            warn_once(
                f"The ranks of {', '.join(source.reward.rank_weights)} average 0.5 in every step, "
                "however good the replies are. Only evaluation shows their progress, and "
                f"{source.title} has none."
            )


def check_tool_calls(
    sources: Sequence[Source],
    tokenizer: PreTrainedTokenizerBase,
    tool_parser: Callable[..., Any] | None,
) -> None:
    """Checks that the model's tool calls can be parsed, wherever a workflow offers tools."""
    for source in sources:
        if getattr(source.workflow, "offers_tools", False):
            from deepspeed_rl.tokenization.tool_parser import build_tool_parser

            template = source.settings.data.chat_template_args.get("chat_template")
            build_tool_parser(tokenizer, template, tool_parser)


def check_auxiliary_models(config: Config) -> None:
    """Checks that each remote model has its API key, and that each local one exists."""
    for settings in config.rl.auxiliary_models.values():
        if settings.base_url:
            read_api_key(settings.api_key_env, settings.base_url)
        else:
            load_config(config.model_path(settings.model))


def record_passed_objects(config: Config, objects: UserObjects) -> Config:
    """Notes in `config.origin` which objects were passed. A run's copy needs them all again."""
    passed = []
    for name, value in vars(objects).items():
        # The copy names a reward that was passed, so that one is either found or refused.
        # The conventions replace no setting.
        if value is not None and name not in ("reward", "conventions"):
            passed.append(name)
    missing = [name for name in config.origin.passed if name not in passed]
    if missing and (Path(config.rl.output_dir).expanduser() / RUN_CONFIG_FILE).exists():
        raise InputError(
            "This config is from a TRL script's run, and cannot run without the script. Nothing "
            "needs exporting: from_pretrained loads each checkpoint-N/. To evaluate "
            "one, make it the script's model, and call trainer.evaluate()."
        )
    if missing:
        raise InputError(
            f"This config is from a run that got {' and '.join(missing)} from Python. Pass the "
            "same to Trainer, or name it in the config and remove rl.origin.passed."
        )
    return replace(config, origin=replace(config.origin, passed=passed))


def check_best_metric(metric: str, history: History) -> None:
    """Checks `rl.checkpoint.best`, once the run has logged a step and any evaluation."""
    names = list(dict.fromkeys(name for row in history for name in row))
    if metric not in names:
        raise InputError(
            f"rl.checkpoint.best: the run has no metric {metric!r}. {suggest(metric, names)} "
            "Log one of your own from the first step or evaluation on, if need be as NaN."
        )
