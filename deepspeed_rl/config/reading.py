"""Reads ds.json and the overrides of --set into a `Config`."""

import dataclasses
import functools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pydantic

from deepspeed_rl.config.algorithm import PRESETS, SUPERVISED_PRESETS
from deepspeed_rl.config.files import read_json_file
from deepspeed_rl.config.launcher import apply_launcher_settings, read_launcher_settings
from deepspeed_rl.config.run_copy import restore_secrets
from deepspeed_rl.config.settings import LoraSettings, OriginSettings, Settings
from deepspeed_rl.config.validation_errors import describe_validation_error
from deepspeed_rl.errors import InputError, suggest
from deepspeed_rl.plugins import resolve_model_path
from deepspeed_rl.redaction import remember_secrets

# The trainer's defaults differ here from those of the classes, which follow DeepSpeed's.
SECTION_DEFAULTS: dict[str, dict[str, Any]] = {
    "sampling": {"max_new_tokens": 256, "n_samples_per_prompt": 8},
    "rollout": {"use_graph_capture": True, "routing_replay": True},
}
SUPERVISED_SAMPLING = {"n_samples_per_prompt": 1}
# Each of these keys replaces the other. An override of one removes the other from the config.
ALTERNATIVE_KEYS = {"rl.steps": "epochs", "rl.epochs": "steps"}


@dataclass(frozen=True)
class Config:
    """A config whose "rl" block has been checked.

    Attributes:
        deepspeed: All keys outside "rl", as the user has written them.
        rl: The "rl" block.
        folder: The config's folder. A relative path is looked for there if it is not in the
            working directory.
        origin: Where the config was first written. Only a run's copy has come from elsewhere.
        written_keys: The dotted keys within "rl" that the user has written, blocks included.
    """

    deepspeed: dict[str, Any]
    rl: Settings
    folder: Path
    origin: OriginSettings = dataclasses.field(default_factory=OriginSettings)
    written_keys: frozenset[str] = frozenset()

    def model_path(self, name: str | os.PathLike[str]) -> str:
        """Returns the folder of a model that the config names, or its name on the Hub."""
        return resolve_model_path(name, self.folder)

    def find_chosen_keys(self) -> list[str]:
        """Returns the keys that the user has written, and whose values are not their defaults."""
        preset = PRESETS[self.rl.algorithm.name]
        defaults = SECTION_DEFAULTS | {"algorithm": preset}
        if self.rl.algorithm.is_supervised:
            defaults["sampling"] = defaults["sampling"] | SUPERVISED_SAMPLING
        changed_keys = _find_changed_keys(self.rl, "rl", defaults)
        return [key for key in changed_keys if key in self.written_keys]

    def keep_written_keys(self, keys: frozenset[str]) -> "Config":
        """Returns a config in which a program has set the other keys. The run's copy says so."""
        values = _flatten(dataclasses.asdict(self.rl))
        implied = {key: values[key] for key in self.find_chosen_keys() if key not in keys}
        return replace(self, written_keys=keys, origin=replace(self.origin, implied=implied))


def read_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    uses_launcher: bool = True,
) -> Config:
    """Reads a config, and raises InputError if its "rl" block is wrong.

    Args:
        source: The path of a JSON file, or its contents, which are not changed.
        overrides: Changes of the form "dotted.key=value". A value is JSON or a bare string.
        uses_launcher: If True, the settings of `accelerate launch` apply, before the overrides.
    """
    if isinstance(source, Mapping):
        raw = _copy_as_json(source)
        folder = Path()
        origin = OriginSettings(folder=str(folder.absolute()))
    else:
        raw = read_json_file(Path(source))
        folder = Path(source).parent
        origin = OriginSettings(str(Path(source).absolute()), str(folder.absolute()))
    if uses_launcher:
        apply_launcher_settings(raw, read_launcher_settings())
    _remove_replaced_keys(raw, overrides)
    _expand_curriculum(raw)
    for override in overrides:
        apply_override(raw, override)
        _expand_curriculum(raw)
    if not isinstance(raw.get("rl"), dict):
        raise InputError(
            'The config needs an "rl" block, at least: '
            '"rl": {"model": "...", "data": {"train": "..."}}.'
        )
    raw = restore_secrets(raw)
    remember_secrets(raw)

    rl = raw.pop("rl")
    if isinstance(rl.get("lora"), dict):
        rl["lora"] = normalize_lora_block(rl["lora"])
    written_values = _flatten(rl)
    written_keys = frozenset(written_values)
    _fill_defaults(rl)
    try:
        settings = _build_validator().validate_json(json.dumps(rl), strict=True)
    except pydantic.ValidationError as error:
        raise InputError(describe_validation_error(error)) from None
    settings = _join_fp32_heads(settings, written_keys)
    settings.check()
    if settings.origin:
        origin = settings.origin
        folder = Path(origin.folder or folder)
        settings = replace(settings, origin=None)
        # A value that has been edited is the user's own.
        implied = {
            key: value for key, value in origin.implied.items() if written_values.get(key) == value
        }
        origin = replace(origin, implied=implied)
        written_keys = written_keys.difference(implied)
    return Config(raw, settings, folder, origin, written_keys)


def list_written_keys(rl: dict[str, Any]) -> frozenset[str]:
    """Returns the dotted key of each value in an "rl" block, and of each block around one."""
    return frozenset(_flatten(rl))


def _flatten(rl: dict[str, Any]) -> dict[str, object]:
    values: dict[str, object] = {}

    def add_keys(value: object, key: str) -> None:
        values[key] = value
        if isinstance(value, dict | list | tuple):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                add_keys(item, f"{key}.{name}")

    add_keys(rl, "rl")
    return values


def normalize_lora_block(block: dict[str, Any]) -> dict[str, Any]:
    """Returns an `rl.lora` block with the keys that only peft knows moved into `options`."""
    our_keys = {field.name for field in dataclasses.fields(LoraSettings)}
    options = block.get("options")
    if not isinstance(options, dict):
        options = {}
    names = ["alpha" if key == "lora_alpha" else key for key in [*block, *options]]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"rl.lora sets {name} twice. Remove one.")
    normalized = {}
    peft_options = {}
    for key, value in block.items():
        if key == "lora_alpha":
            normalized["alpha"] = value
        elif key in our_keys:
            normalized[key] = value
        else:
            peft_options[key] = value
    if peft_options:
        normalized["options"] = normalized.get("options", {}) | peft_options
    return normalized


def check_keys(keys: Iterable[str], known: Collection[str], prefix: str) -> None:
    """Raises InputError for a key that is not known. The message puts `prefix` before it."""
    for key in keys:
        if key not in known:
            raise InputError(f"Unknown config key {prefix + key!r}. {suggest(key, known)}")


def apply_override(raw: dict[str, Any], override: str) -> None:
    """Applies "dotted.key=value" to a config, and creates the blocks on the way that it lacks."""
    key, equals_sign, text = override.partition("=")
    if not equals_sign or not key:
        raise InputError(f"--set takes KEY=VALUE, as in rl.steps=5; got {override!r}.")
    *parents, name = key.split(".")
    block: Any = raw
    for parent in parents:
        if isinstance(block, list):
            if parent not in map(str, range(len(block))):
                raise InputError(
                    f"--set {key}: {parent!r} is no index in a list of {len(block)}. Count from 0."
                )
            block = block[int(parent)]
        else:
            if block.get(parent) is None:
                block[parent] = {}
            block = block[parent]
        if not isinstance(block, dict | list):
            raise InputError(f"--set {key}: {parent!r} is a value, not a block. Set it as a whole.")
    if isinstance(block, list):
        raise InputError(f"--set {key}: {parents[-1]!r} is a list. Set it as a whole.")
    try:
        block[name] = json.loads(text)
    except json.JSONDecodeError:
        block[name] = text


@functools.cache
def _build_validator() -> pydantic.TypeAdapter[Settings]:
    return pydantic.TypeAdapter(Settings)


def _remove_replaced_keys(raw: dict[str, Any], overrides: Sequence[str]) -> None:
    for override in overrides:
        key, _, text = override.partition("=")
        if key in ALTERNATIVE_KEYS and text != "null" and isinstance(raw.get("rl"), dict):
            raw["rl"].pop(ALTERNATIVE_KEYS[key], None)


def _expand_curriculum(raw: dict[str, Any]) -> None:
    """True stands for the block with its defaults, and false for none."""
    rl = raw.get("rl")
    if isinstance(rl, dict) and isinstance(rl.get("curriculum"), bool):
        rl["curriculum"] = {} if rl["curriculum"] else None


def _join_fp32_heads(settings: Settings, written_keys: frozenset[str]) -> Settings:
    """Sampling and training must compute the same logits, so either key sets both."""
    if settings.fp32_head == settings.rollout.fp32_head:
        return settings
    if {"rl.fp32_head", "rl.rollout.fp32_head"} <= written_keys:
        raise InputError("rl.fp32_head and rl.rollout.fp32_head differ. Remove the second.")
    return replace(settings, fp32_head=True, rollout=replace(settings.rollout, fp32_head=True))


def _find_changed_keys(section: Any, prefix: str, defaults: Mapping[str, Any]) -> Iterator[str]:
    """Yields the keys that differ from `defaults`, or else from the section's own defaults."""
    for field in dataclasses.fields(section):
        key = f"{prefix}.{field.name}"
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            if field.default is None:
                yield key
            yield from _find_changed_keys(value, key, defaults.get(field.name, {}))
        elif field.name == "sources":
            for index, source in enumerate(value):
                yield from _find_changed_keys(source, f"{key}.{index}", {})
        else:
            default = field.default_factory() if callable(field.default_factory) else field.default
            if isinstance(value, tuple):
                value = list(value)
            if value != defaults.get(field.name, [] if default == () else default):
                yield key


def _fill_defaults(rl: dict[str, Any]) -> None:
    """Applies the preset and the trainer's defaults. A block of the wrong type is left as it is."""
    algorithm = rl.get("algorithm")
    if isinstance(algorithm, dict):
        preset_name = str(algorithm.get("name"))
        rl["algorithm"] = PRESETS.get(preset_name, {}) | algorithm
        sampling = rl.get("sampling") or {}
        if preset_name in SUPERVISED_PRESETS and isinstance(sampling, dict):
            rl["sampling"] = SUPERVISED_SAMPLING | sampling
    for name, defaults in SECTION_DEFAULTS.items():
        section = rl.get(name, {})
        if isinstance(section, dict):
            rl[name] = defaults | section


def _copy_as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    def encode_path(value: object) -> str:
        if not isinstance(value, os.PathLike):
            raise InputError(
                f"A config holds JSON values, not a {type(value).__name__}. "
                "Pass objects to Trainer(...)."
            )
        return os.fspath(value)

    return json.loads(json.dumps(dict(config), default=encode_path))
