"""Hashes a model's files, or the model and the tokenizer that were passed in."""

import json
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from deepspeed_rl.checkpoint.code_hashes import hash_value
from deepspeed_rl.checkpoint.file_hashes import FileHasher
from deepspeed_rl.checkpoint.identity import FIXED_PREFIX, ROLLOUTS_PREFIX, UPDATES_PREFIX
from deepspeed_rl.checkpoint.tensor_hashes import hash_tensors
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.distributed import zero
from deepspeed_rl.model.io.quantization import undo_cpu_repacking

# transformers and peft load the first of these that exists.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_CODE_PATTERNS = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")
# These keys of a config say where its model, adapter or processor came from, or how it was loaded.
_KEYS_WITHOUT_EFFECT = (
    "_name_or_path",
    "base_model_name_or_path",
    "dtype",
    "image_processor_type",
    "inference_mode",
    "peft_version",
    "processor_class",
    "transformers_version",
    "use_cache",
)
_PROBE_TEXT = " Hello,  World!\n\tIt's 12345.6 + é = 你好 "


def hash_model_files(
    name: str, title: str, is_fixed: bool, file_hasher: FileHasher, is_adapter: bool = False
) -> dict[str, object]:
    """Returns the identity's entries for a model, or none if it has not been downloaded yet.

    Args:
        name: A folder, or a name on the Hub.
        title: Names the model in messages.
        is_fixed: Whether a run cannot resume with other weights.
        file_hasher: Reads the files that it does not know.
        is_adapter: Whether the files are peft's.
    """
    folder = _find_folder(name, "adapter_config.json" if is_adapter else "config.json")
    weights = folder and _list_weight_files(folder, is_adapter)
    if not folder or not weights:
        return {}
    prefix = FIXED_PREFIX if is_fixed else ROLLOUTS_PREFIX
    entries: dict[str, object] = {
        f"{prefix}a weight file of {title}": file_hasher.hash_files(weights, title)
    }
    if is_adapter:
        entries[f"{prefix}adapter_config.json of {title}"] = _hash_adapter_config(folder)
        return entries

    code_files = {path.name for pattern in _CODE_PATTERNS for path in folder.glob(pattern)}
    for file in (*_SETTINGS_FILES, *sorted(code_files)):
        paths = [str(folder / file)] if (folder / file).is_file() else []
        # The Hub's cache lacks the files that nothing has asked for.
        if paths or Path(name).is_dir():
            entries[f"{ROLLOUTS_PREFIX}{file} of {title}"] = file_hasher.hash_files(paths, title)
    return entries


def hash_model_object(
    model: PreTrainedModel, dtype: torch.dtype, rl: Settings
) -> dict[str, object]:
    """Returns the identity's entries for a model that was passed in.

    Only the weights count that a checkpoint does not replace: the frozen ones, or with LoRA or a
    KL term all but an adapter's.
    """
    undo_cpu_repacking(model)
    config = _drop_keys_without_effect(model.config.to_dict())
    # A run reads nothing else of the generation config.
    eos_ids = model.generation_config.eos_token_id
    entries: dict[str, object] = {
        f"{ROLLOUTS_PREFIX}the config of the model that was passed in": hash_value(config),
        f"{ROLLOUTS_PREFIX}generation_config.eos_token_id of the model": hash_value(eos_ids),
    }
    if not rl.lora:
        entries |= _hash_adapter(model, rl.algorithm.is_supervised)
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        entries[f"{FIXED_PREFIX}requires_grad of a weight of the model"] = hash_value(trained)
    has_reference = rl.algorithm.needs_reference
    saved_modules = (rl.lora and rl.lora.options.get("modules_to_save")) or ()
    # A tied weight counts if any of its uses does.
    weights_by_id = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_adapters = ".lora_" in name or ".modules_to_save." in name
        # Only the KL's reference uses the original of a module that the adapter holds whole. Its
        # rows for added tokens are drawn anew at each start.
        is_replaced = any(f".{each}." in f".{name}" for each in ("original_module", *saved_modules))
        is_needed = has_reference or (not is_replaced and (rl.lora or not parameter.requires_grad))
        if is_needed and not is_adapters:
            weights_by_id[id(parameter)] = parameter
    weights = list(weights_by_id.values())
    if weights and not any(map(zero.is_sharded, weights)):
        key = f"{FIXED_PREFIX}a weight of the model that was passed in"
        entries[key] = hash_tensors(weights, dtype)
    return entries


def hash_given_model(model: PreTrainedModel, role: str, dtype: torch.dtype) -> dict[str, object]:
    weights = list(model.parameters())
    if any(map(zero.is_sharded, weights)):
        return {}
    return {f"{FIXED_PREFIX}a weight of the given {role}": hash_tensors(weights, dtype)}


def _hash_adapter(model: PreTrainedModel, has_dropout: bool) -> dict[str, object]:
    """Hashes the rank, the scale and the dropout of each LoRA layer, which no checkpoint holds.

    peft's config would not do, because its keys change with peft's version.
    """
    if not hasattr(model, "peft_config"):
        return {}
    from peft.tuners.lora import LoraLayer

    scales = {}
    dropouts = []
    for name, layer in model.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        for adapter in layer.active_adapters:
            if adapter in layer.scaling:
                scales[f"{name}.{adapter}"] = [layer.r[adapter], float(layer.scaling[adapter])]
                dropouts.append(getattr(layer.lora_dropout[adapter], "p", 0))
    key = f"{FIXED_PREFIX}r, lora_alpha, use_rslora or target_modules of the model's adapter"
    entries: dict[str, object] = {key: hash_value(scales)}
    if has_dropout:
        entries[f"{UPDATES_PREFIX}lora_dropout of the model's adapter"] = hash_value(dropouts)
    return entries


def hash_tokenizer(tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    """Returns the identity's entries for the policy's tokenizer, wherever it has come from."""
    behaviour = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.encode(_PROBE_TEXT)]
    return {
        f"{FIXED_PREFIX}the tokenizer's vocabulary": hash_value(tokenizer.get_vocab()),
        f"{ROLLOUTS_PREFIX}the way that the tokenizer encodes": hash_value(behaviour),
    }


def hash_image_processor(processor: ProcessorMixin) -> dict[str, object]:
    """Returns the identity's entry for the image processor, wherever it has come from."""
    settings = _drop_keys_without_effect(processor.image_processor.to_dict())
    return {f"{ROLLOUTS_PREFIX}a setting of the image processor": hash_value(settings)}


def _find_folder(name: str, config_file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    try:
        path = try_to_load_from_cache(name, config_file)
    except (OSError, ValueError):
        return None
    return Path(path).parent if isinstance(path, str) else None


def _list_weight_files(folder: Path, is_adapter: bool) -> list[str]:
    """Returns no files unless all are there. The loader reports what is missing or damaged."""
    candidates = [
        folder / file for file in (_ADAPTER_WEIGHT_FILES if is_adapter else _WEIGHT_FILES)
    ]
    first = next((path for path in candidates if path.is_file()), None)
    if first is None:
        return []
    if first.suffix != ".json":
        return [str(first)]
    try:
        shards = set(json.loads(first.read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError):
        return []
    paths = [folder / shard for shard in sorted(shards)]
    return list(map(str, paths)) if all(path.is_file() for path in paths) else []


def _hash_adapter_config(folder: Path) -> str:
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
    except (OSError, ValueError):
        return ""
    # peft writes a set of modules in any order.
    if isinstance(config.get("target_modules"), list):
        config["target_modules"].sort()
    return hash_value(_drop_keys_without_effect(config))


def _drop_keys_without_effect(config: dict[str, object]) -> dict[str, object]:
    return {
        key: _drop_keys_without_effect(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS_WITHOUT_EFFECT
    }
