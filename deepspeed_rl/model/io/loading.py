"""Loads configs, tokenizers and weights from transformers folders or from the Hub."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import transformers
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from deepspeed_rl.compat.peft import has_active_adapter_switch
from deepspeed_rl.distributed import zero
from deepspeed_rl.errors import InputError, first_line, warn_once
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.io import quantized_formats
from deepspeed_rl.model.io.hub_kernels import refuse_hub_kernels, remove_kernel_settings
from deepspeed_rl.model.io.metadata import get_metadata, update_metadata
from deepspeed_rl.model.io.quantization import build_quantization_options, prepare_packed_weights
from deepspeed_rl.model.limits import ModelLimits
from deepspeed_rl.seeds import derive_seed

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from peft import PeftModel

    from deepspeed_rl.multimodal.image_reader import ImageReader

# The models of these names may run the code that comes with them.
TRUSTED_MODELS: set[str] = set()

_MAX_LISTED_KEYS = 3

# This says how the reference differs from a model that is passed in. "base" turns its adapter off.
# A mapping has other values for its trainable parameters, by their names in the language model.
ReferenceWeights = Literal["base"] | Mapping[str, torch.Tensor]


class LoadedModel(NamedTuple):
    """A language model, and the object that is saved for it.

    Attributes:
        outer_model: What is saved: `model` itself, its `PeftModel`, or the multimodal model
            whose text part it is.
        model: What decodes and trains. It shares its modules with `outer_model`.
    """

    outer_model: PreTrainedModel | PeftModel
    model: PreTrainedModel


class ModelSource(NamedTuple):
    """What a run knows of its policy before it reads any weights.

    Attributes:
        source: A folder, a name on the Hub, or the user's own object.
        device: Where the model will run.
        images: The reader of images, in a run that has any.
        stop_ids: The tokens that end the trained replies, which the saved model must stop at.
        reference_weights: None if the reference is the model as it is given.
        undecayed: The weights that weight decay spares, or None for the norms and the biases.
        reference: A model that is the reference instead, as a folder, a name or an object.
        skips_reference: True if the data has all that the reference would compute.
        may_pad_images: True if a model that cannot pack can take the images in its plain forward.
        teacher: A teacher that is a model of its own, as a folder, a name or an object.
        evaluates_teacher: True if an evaluation without training needs that teacher too.
    """

    source: str | PreTrainedModel
    name: str
    tokenizer: PreTrainedTokenizerBase
    limits: ModelLimits
    device: torch.device
    images: ImageReader | None = None
    is_quantized: bool = False
    stop_ids: tuple[int, ...] = ()
    reference_weights: ReferenceWeights | None = None
    undecayed: Collection[str] | None = None
    reference: str | PreTrainedModel | None = None
    skips_reference: bool = False
    may_pad_images: bool = False
    teacher: str | PreTrainedModel | None = None
    evaluates_teacher: bool = False

    @property
    def is_object(self) -> bool:
        """True if the user has passed a model, and not its name."""
        return not isinstance(self.source, str)

    @property
    def quantization_device(self) -> torch.device | None:
        """The device on which the model is loaded in 4 bits, or None if it is not quantized."""
        return self.device if self.is_quantized else None


def has_causal_lm_class(config: PreTrainedConfig) -> bool:
    """Returns True if `AutoModelForCausalLM` can load the model."""
    remote_classes = getattr(config, "auto_map", None) or ()
    if "AutoModelForCausalLM" in remote_classes:
        return True
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def has_vision_tower(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def has_adapter(model: nn.Module) -> bool:
    """Returns True if peft has adapted any layer of the model."""
    return any(has_active_adapter_switch(module) for module in model.modules())


def get_auto_model_class(config: PreTrainedConfig, with_tower: bool) -> type[PreTrainedModel]:
    """Returns the class that loads the model. The vision tower is left out where that is possible.

    With `with_tower`, the tower is loaded if there is one.
    """
    if has_vision_tower(config) and (with_tower or not has_causal_lm_class(config)):
        return transformers.AutoModelForImageTextToText
    return AutoModelForCausalLM


def load_config(name: str) -> PreTrainedConfig:
    """Loads the config of a causal language model. Raises InputError for anything else."""
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise InputError(
            f"rl.model: there is no folder {name!r}. Give a model's folder, or its name on the Hub."
        )
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise InputError(
            f"{name!r} is an adapter. Set rl.lora.adapter to it, and rl.model to its base model."
        )
    config = _from_pretrained(AutoConfig, "config", name)
    if not (has_causal_lm_class(config) or has_vision_tower(config)) or config.is_encoder_decoder:
        raise InputError(
            f"rl.model: {name!r} is a {config.model_type} model. Choose a causal language model."
        )
    quantized_formats.check_stored_format(name, config)
    remove_kernel_settings(config)
    return config


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = _from_pretrained(AutoTokenizer, "tokenizer", name)
    # If the files are missing, transformers makes a tokenizer that has only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(
            f"{name!r} has no tokenizer files. Save the tokenizer there, with save_pretrained."
        )
    return tokenizer


def load_model(
    source: str | PreTrainedModel,
    dtype: torch.dtype,
    strict: bool = True,
    replaces_head: bool = False,
    with_tower: bool = False,
    quantization_device: torch.device | None = None,
) -> LoadedModel:
    """Loads a model by its name, or takes the user's object, and casts its parameters to `dtype`.

    Args:
        source: A folder, a name on the Hub, or a model in any wrapper. That is changed in place.
        dtype: The type of the floating-point parameters.
        strict: Whether a missing or unexpected weight raises InputError. Otherwise it is logged.
        replaces_head: Whether the caller brings its own head, as a critic does. Only the
            backbone's weights must fit then.
        with_tower: Whether a multimodal model runs with its vision tower.
        quantization_device: If given, the linear layers are loaded there in 4 bits.
    """
    if isinstance(source, str):
        loaded = _load_by_name(
            source, dtype, strict, replaces_head, with_tower, quantization_device
        )
    else:
        loaded = unwrap_user_model(source)
    prepare_packed_weights(loaded.outer_model, dtype)
    # `model.to(dtype)` would also round the rotary frequencies, which are buffers.
    for parameter in loaded.model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return loaded


def unwrap_user_model(wrapped: nn.Module | DeepSpeedEngine) -> LoadedModel:
    """Finds the language model in what the user has passed, and its `PeftModel` if it has one."""
    model = find_language_model(wrapped)
    root = wrapped if isinstance(wrapped, nn.Module) else wrapped.module
    if not has_adapter(root):
        return LoadedModel(model, model)
    from deepspeed_rl.model.io.lora import find_peft_model

    return LoadedModel(find_peft_model(root) or model, model)


def load_classifier_config(name: str) -> PreTrainedConfig:
    """Loads the config of a reward model. Raises InputError if that has no trained head."""
    config = _from_pretrained(AutoConfig, "config", name)
    architectures = config.architectures or ()
    if not any(each.endswith("ForSequenceClassification") for each in architectures):
        raise InputError(
            f"The reward model {name!r} has no trained head. "
            "Choose a ...ForSequenceClassification model."
        )
    remove_kernel_settings(config)
    return config


def load_classifier(name: str, dtype: torch.dtype, strict: bool) -> PreTrainedModel:
    return _load_weights(transformers.AutoModelForSequenceClassification, name, dtype, strict)


def fingerprint_weights(model: PreTrainedModel) -> str:
    """Returns a hash of the first value of every parameter that is not an adapter's.

    Under ZeRO-3 only rank 0 holds those values.
    """
    first_values = []
    for name, parameter in model.named_parameters():
        if ".lora_" not in name and ".modules_to_save." not in name:
            values = zero.get_local_data(parameter).flatten()
            # Bytes in 4 bits count in the type that they were stored as.
            first_value = values.view(getattr(parameter, "quant_storage", values.dtype))[:1]
            first_values.append(first_value.float().cpu())
    texts = [value.hex() for value in torch.cat(first_values).tolist()]
    return f"{derive_seed(*texts):016x}"


def is_as_left_by_run(model: PreTrainedModel, run_id: str | None) -> bool:
    """True if this run has trained the model in place, and nothing has changed it since.

    Whatever the run has not trained is then as the run needs it.
    """
    trained_by = get_metadata(model).get("trained_by")
    return trained_by is not None and trained_by == (run_id, fingerprint_weights(model))


def _from_pretrained(loader: Any, what: str, name: str, **options: Any) -> Any:
    """Calls `from_pretrained` of any class of transformers, and turns its errors into advice."""
    try:
        return loader.from_pretrained(name, trust_remote_code=name in TRUSTED_MODELS, **options)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        # The Hub's client, safetensors and tokenizers each raise exceptions of their own.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name!r} comes with code of its own. To run it, set rl.trust_remote_code."
            ) from error
        raise InputError(
            f"Cannot load the {what} of {name!r}: {first_line(error).rstrip('.')}. "
            "Give a folder written by save_pretrained, or a model's name on the Hugging Face Hub."
        ) from error


def _load_by_name(
    name: str,
    dtype: torch.dtype,
    strict: bool,
    replaces_head: bool,
    with_tower: bool,
    quantization_device: torch.device | None,
) -> LoadedModel:
    config = load_config(name)
    auto_class = get_auto_model_class(config, with_tower)
    options: dict[str, Any] = {}
    if quantization_device or quantized_formats.get_format(config) == quantized_formats.FOUR_BITS:
        options = build_quantization_options(config, dtype, quantization_device)
    if auto_class is AutoModelForCausalLM:
        text_part = _load_text_part(name, config, dtype, strict, options)
        if text_part:
            return text_part
    model = _load_weights(auto_class, name, dtype, strict, replaces_head, **options)
    return LoadedModel(model, model)


def _load_weights(
    loader: type[PreTrainedModel],
    name: str,
    dtype: torch.dtype,
    strict: bool,
    replaces_head: bool = False,
    **options: Any,
) -> PreTrainedModel:
    config = _from_pretrained(AutoConfig, "config", name)
    if remove_kernel_settings(config):
        options["config"] = copy.deepcopy(config)
    with refuse_hub_kernels():
        model, loading_info = _from_pretrained(
            loader,
            "weights",
            name,
            dtype=dtype,
            output_loading_info=True,
            use_kernels=False,
            **options,
        )
    # Only now are the files of a model from the Hub sure to be here.
    quantized_formats.check_expansion(name, config)
    quantized_formats.forget_expanded_format(model.config)
    checked_prefix = model.base_model_prefix if replaces_head else ""
    _check_loaded_keys(model, name, loading_info, checked_prefix, strict)
    return model


def _check_loaded_keys(
    model: PreTrainedModel, name: str, loading_info: dict[str, Any], prefix: str, strict: bool
) -> None:
    """transformers draws missing weights at random and drops unexpected ones, and only logs it."""
    problems = {
        "missing_keys": "lack {}, which would be random",
        "unexpected_keys": "have {}, which would be dropped",
    }
    for kind, problem in problems.items():
        keys = sorted(key for key in loading_info[kind] if key.startswith(prefix))
        if not keys:
            continue
        listed = ", ".join(keys[:_MAX_LISTED_KEYS])
        if len(keys) > _MAX_LISTED_KEYS:
            listed += f" and {len(keys) - _MAX_LISTED_KEYS} more"
        message = (
            f"The weights of {name!r} do not fit {type(model).__name__}: "
            f"they {problem.format(listed)}."
        )
        if strict:
            raise InputError(
                f"{message} Fix the folder or, if that is meant, set rl.strict_load to false."
            )
        warn_once(message)


def _load_text_part(
    name: str, config: PreTrainedConfig, dtype: torch.dtype, strict: bool, options: dict[str, Any]
) -> LoadedModel | None:
    """Loads a multimodal model whose causal class in transformers is only its text part.

    The text model is built from the modules of the whole model. The other modules stay on the
    CPU, so that they can be saved again. For any other model, this returns None.
    """
    architecture = (config.architectures or [""])[0]
    published_class = getattr(transformers, architecture, None)
    is_multimodal = config.get_text_config() is not config
    if not is_multimodal or published_class is None or not published_class.can_generate():
        return None
    with torch.device("meta"):
        text_model = AutoModelForCausalLM.from_config(config)
    if type(text_model) is published_class:
        return None

    whole_model = _load_weights(published_class, name, dtype, strict, **options)
    for child_name, child in list(text_model.named_children()):
        if child is text_model.get_output_embeddings():
            setattr(text_model, child_name, whole_model.get_output_embeddings())
            continue
        candidates = [module for module in whole_model.modules() if type(module) is type(child)]
        if len(candidates) != 1:
            warn_once(
                f"As a fallback, only the text part of {name!r} is loaded, "
                "and only that will be saved."
            )
            return None
        setattr(text_model, child_name, candidates[0])
    text_model.generation_config = whole_model.generation_config
    text_model.config.name_or_path = name
    update_metadata(text_model, {"published_names": _map_weight_names(text_model, whole_model)})
    return LoadedModel(whole_model, text_model.eval())


def _map_weight_names(part: nn.Module, whole_model: nn.Module) -> dict[str, str]:
    """Maps each weight's name in `part` to its name in `whole_model`, the first if it is tied."""
    names_by_id: dict[int, str] = {}
    for name, tensor in whole_model.state_dict(keep_vars=True).items():
        names_by_id.setdefault(id(tensor), name)
    weights = part.state_dict(keep_vars=True)
    return {name: names_by_id[id(tensor)] for name, tensor in weights.items()}
