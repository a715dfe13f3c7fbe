"""Loads a model, its adapter and its tokenizer as TRL's trainers do in their constructors."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from transformers import (
    AutoConfig,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    set_seed,
)

from deepspeed_rl.errors import InputError, first_line
from deepspeed_rl.integrations.trl.configs.base_config import BaseConfig
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.io import loading
from deepspeed_rl.model.io.hub_kernels import refuse_hub_kernels

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

ProcessingClass: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin

# These say only how fast a model runs or loads. We choose the kernels and the devices ourselves.
KEYS_WITHOUT_EFFECT = (
    "attn_implementation",
    "experts_implementation",
    "device_map",
    "low_cpu_mem_usage",
    "use_cache",
    "use_kernels",
)
# These say where a model's files are, so its config and its tokenizer need them too.
LOCATION_KEYS = ("revision", "subfolder", "cache_dir", "token", "local_files_only")
DTYPE_NAMES = ("float32", "bfloat16", "float16")


class ModelLoader:
    """Loads the model of a name with `init_kwargs`, by default `args.model_init_kwargs`.

    Attributes:
        dtype: None for the type that the model was saved in.
        options: The arguments of `from_pretrained` that our own loader has no counterpart for.
    """

    def __init__(
        self,
        name: str,
        args: BaseConfig,
        quantization_config: BitsAndBytesConfig | None = None,
        default_dtype: torch.dtype = torch.float32,
        init_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.name = name
        self._device = args.device
        self._seed = args.seed
        self._is_strict = args.get_rl_block().get("strict_load", True)
        if init_kwargs is None:
            init_kwargs = getattr(args, "model_init_kwargs", None)
        options = dict(init_kwargs or {})
        if quantization_config is not None:
            if options.get("quantization_config") is not None:
                raise InputError(
                    "quantization_config is in model_init_kwargs too. Remove one of the two."
                )
            options["quantization_config"] = quantization_config
        # TRL's default for `dtype` overrides the old name.
        options.pop("torch_dtype", None)
        self.dtype = _read_dtype(options.pop("dtype", default_dtype))
        self.trusts_code = bool(options.pop("trust_remote_code", trusts_remote_code(args)))
        if options.get("revision") == "main":
            del options["revision"]
        self.options: dict[str, Any] = {
            key: value
            for key, value in options.items()
            if key not in KEYS_WITHOUT_EFFECT and value is not None
        }

    @property
    def location(self) -> dict[str, Any]:
        return {key: self.options[key] for key in LOCATION_KEYS if key in self.options}

    def load_config(self) -> PreTrainedConfig:
        if self.location:
            return AutoConfig.from_pretrained(
                self.name, trust_remote_code=self.trusts_code, **self.location
            )
        self._set_trust(self.name)
        return loading.load_config(self.name)

    def load(self) -> PreTrainedModel:
        """Returns the model on the host, or a quantized one on the device."""
        config = self.load_config()
        # The seed decides any weights that the files lack, and then the adapter's.
        set_seed(self._seed)
        if not self.options:
            dtype = self.dtype or config.dtype or torch.float32
            return loading.load_model(self.name, dtype, self._is_strict, with_tower=True).model
        options = dict(self.options)
        if "quantization_config" in options:
            options["device_map"] = {"": self._device}
        with refuse_hub_kernels():
            return loading.get_auto_model_class(config, with_tower=True).from_pretrained(
                self.name,
                dtype=self.dtype or "auto",
                trust_remote_code=self.trusts_code,
                **options,
            )

    def load_trained(self, folder: Path) -> "PreTrainedModel | PeftModel":
        """Returns the model or the adapter that a run of this model has saved."""
        if is_adapter_folder(folder):
            from peft import PeftModel

            return PeftModel.from_pretrained(self.load(), folder, is_trainable=True)
        self._set_trust(str(folder))
        dtype = self.dtype or loading.load_config(str(folder)).dtype
        model = loading.load_model(str(folder), dtype, with_tower=True).model
        model.config.name_or_path = self.name
        return model

    def _set_trust(self, name: str) -> None:
        if self.trusts_code:
            loading.TRUSTED_MODELS.add(name)
        else:
            loading.TRUSTED_MODELS.discard(name)


def trusts_remote_code(args: BaseConfig) -> bool:
    return bool(getattr(args, "trust_remote_code", False))


def create_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def is_adapter_folder(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def add_adapter(model: PreTrainedModel, peft_config: "PeftConfig") -> "PeftModel":
    import peft

    if not isinstance(peft_config, peft.LoraConfig):
        raise InputError(f"peft_config must be a LoraConfig; got {type(peft_config).__name__}.")
    if isinstance(model, peft.PeftModel):
        raise InputError(
            "The model is a PeftModel, and peft_config would give it a second adapter. "
            "Remove peft_config to train its own, or call merge_and_unload() first."
        )
    # peft fills in the config that it gets, and a resumed run compares it with the first.
    adapted = peft.get_peft_model(model, copy.deepcopy(peft_config))
    assert isinstance(adapted, peft.PeftModel)
    return adapted


def load_weights(model: "PreTrainedModel | PeftModel", folder: Path) -> None:
    """Gives `model` the weights that were saved from it, in place."""
    if is_adapter_folder(folder):
        import peft

        weights = peft.load_peft_weights(str(folder), "cpu")
        report: Any = peft.set_peft_model_state_dict(model, weights)
        unexpected = report.unexpected_keys
        if unexpected:
            raise InputError(f"{folder} is of another adapter, which has {unexpected[0]}.")
        return
    language_model = find_language_model(model)
    # Only transformers knows how the names in the files map onto the parameters.
    saved = type(language_model).from_pretrained(folder, dtype="auto")
    try:
        language_model.load_state_dict(saved.state_dict())
    except RuntimeError as error:
        raise InputError(f"{folder} is of another model: {first_line(error)}") from None


def load_processing_class(config: PreTrainedConfig, name: str, **options: Any) -> ProcessingClass:
    if not name:
        raise InputError("The model does not say where its tokenizer is. Pass processing_class.")
    loader = AutoProcessor if "vision_config" in config.sub_configs else AutoTokenizer
    try:
        processing_class = loader.from_pretrained(name, **options)
    except ImportError:
        if loader is AutoTokenizer or options.keys() & LOCATION_KEYS:
            raise
        from deepspeed_rl.multimodal.image_reader import load_processor

        # Only the processor's part for videos needs torchvision.
        processing_class = load_processor(name, config)
        for key in options.keys() & {"padding_side", "truncation_side"}:
            setattr(processing_class.tokenizer, key, options[key])
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the tokenizer of {name!r}: {first_line(error).rstrip('.')}. "
            "Pass processing_class."
        ) from error
    tokenizer = get_tokenizer(processing_class)
    # If the files are missing, transformers makes a tokenizer that has only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name!r} has no tokenizer files. Pass processing_class.")
    return processing_class


def get_tokenizer(processing_class: ProcessingClass) -> PreTrainedTokenizerBase:
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(
            "processing_class must be a tokenizer or a processor; "
            f"got {type(processing_class).__name__}."
        )
    return tokenizer


def _read_dtype(value: object) -> torch.dtype | None:
    """Returns None for the type that the model was saved in."""
    if isinstance(value, torch.dtype):
        return value
    if value in (None, "auto"):
        return None
    if value not in DTYPE_NAMES:
        raise InputError(
            f"The dtype in model_init_kwargs is {value!r}. Use auto, {', '.join(DTYPE_NAMES)}."
        )
    return getattr(torch, str(value))
