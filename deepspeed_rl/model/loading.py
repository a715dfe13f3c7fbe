"""Reads and writes transformers folders."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..errors import InputError, first_line
from ..seeds import derive_seed
from . import zero
from .attention import stock_attention
from .twin import Twin, language_model, replicate


def _load(loader: Any, what: str, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, **options)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # the hub, safetensors and tokenizers each raise kinds of their own
        raise InputError(
            f"Cannot load the {what} of {name!r}: {first_line(error).rstrip('.')}. "
            "Give a folder written by save_pretrained, or a model's name on the Hugging Face Hub."
        ) from error


def is_bf16_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def load_config(name: str) -> PreTrainedConfig:
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise InputError(f"rl.model: there is no folder {name!r}. Give a model's folder, or its name on the Hub.")
    if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise InputError(f"{name!r} is an adapter. Set rl.lora.adapter to it, and rl.model to its base model.")
    config = _load(AutoConfig, "config", name, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"rl.model: {name!r} is a {config.model_type} model. Choose a causal language model.")
    return config


def load_tokenizer(name: str) -> Any:
    tokenizer = _load(AutoTokenizer, "tokenizer", name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one if files are missing
        raise InputError(f"{name!r} has no tokenizer files. Save the tokenizer there, with save_pretrained.")
    return tokenizer


def load_model(name: str, dtype: torch.dtype) -> PreTrainedModel:
    return _load(AutoModelForCausalLM, "weights", name, dtype=dtype, trust_remote_code=False)


def load_classifier_config(name: str) -> PreTrainedConfig:
    config = _load(AutoConfig, "config", name, trust_remote_code=False)
    if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        raise InputError(f"The reward model {name!r} has no trained head. Choose a ...ForSequenceClassification model.")
    return config


def load_classifier(name: str, dtype: torch.dtype) -> PreTrainedModel:
    return _load(AutoModelForSequenceClassification, "weights", name, dtype=dtype, trust_remote_code=False)


def fingerprint(model: PreTrainedModel) -> str:
    """A hash of the first value of every parameter but an adapter's. Under ZeRO-3, the first rank has those."""
    own = (zero.stored(parameter) for name, parameter in model.named_parameters() if ".lora_" not in name)
    firsts = [each.flatten()[:1].float().cpu() for each in own]
    return f"{derive_seed(*map(float.hex, torch.cat(firsts).tolist())):016x}"


def copy_to_cpu(holder: Any, wanted: bool) -> Any:
    """A model, or peft's wrapper, with whole weights of its own, on the ranks that want it. All ranks call this."""
    model = language_model(holder)
    twin = Twin(model, stock_attention(model))
    twin.gather()
    try:
        whole = dict(zip(model.parameters(), twin.model.parameters(), strict=True))
        return replicate(holder, stock_attention(model), lambda p: whole[p].to("cpu", copy=True)) if wanted else None
    finally:
        twin.release()


def save_model(holder: Any, tokenizer: Any, folder: Path) -> None:
    """Of peft's wrapper, only the trained adapter is saved."""
    model = language_model(holder)
    # transformers loads generation settings that it refuses to save; they must not cost the weights.
    generation_config, model.generation_config = model.generation_config, type(model.generation_config)()
    options = {} if holder is model else {"selected_adapters": ["default"], "save_embedding_layers": False}
    holder.save_pretrained(folder, **options)
    generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
