"""From ds.json to typed settings."""

import dataclasses
import json
import os
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any

import pydantic

from .algorithms.settings import PRESETS
from .errors import InputError, suggest
from .settings import Settings

# Where the trainer's defaults differ from those of the types, which are DeepSpeed's.
SECTION_DEFAULTS: dict[str, dict[str, Any]] = {
    "sampling": {"max_new_tokens": 256, "n_samples_per_prompt": 8},
    "rollout": {"use_graph_capture": True},
}


@dataclass
class Config:
    deepspeed: dict[str, Any]
    rl: Settings
    folder: Path  # where a relative path is looked for if it is not in the working directory


def read_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    if isinstance(source, Mapping):
        raw, folder = _as_json(source), Path()
    else:
        raw, folder = _read_file(Path(source)), Path(source).parent
    for override in overrides:
        _override(raw, override)
    if not isinstance(raw.get("rl"), dict):
        raise InputError('The config needs an "rl" block, at least: "rl": {"model": "...", "data": {"train": "..."}}.')
    rl = raw.pop("rl")
    for name, defaults in SECTION_DEFAULTS.items():
        if isinstance(rl.setdefault(name, {}), dict):
            rl[name] = defaults | rl[name]
    if isinstance(rl.get("algorithm"), dict):
        rl["algorithm"] = PRESETS.get(str(rl["algorithm"].get("name")), {}) | rl["algorithm"]
    _check_sections(rl, Settings, "rl")
    try:
        settings = pydantic.TypeAdapter(Settings).validate_json(json.dumps(rl), strict=True)
    except pydantic.ValidationError as errors:
        error = max(errors.errors(), key=lambda each: len(each["loc"]))  # of a union, the option that came closest
        key = ".".join(part for part in ("rl", *map(str, error["loc"])) if not re.search(r"\[|Settings$|^str$", part))
        problem = error.get("ctx", {}).get("error") or f"{error['msg'].lower()}; got {json.dumps(error['input'])}"
        raise InputError(f"{key}: {problem}.") from None
    settings.check()
    return Config(raw, settings, folder)


def check_keys(block: Iterable[str], known: Iterable[str], prefix: str) -> None:
    for key in block:
        if key not in known:
            raise InputError(f"Unknown config key {prefix + key!r}. {suggest(key, known)}")


def _check_sections(value: Any, kind: Any, key: str) -> None:
    """Finds unknown keys at any depth. pydantic then checks the values."""
    inner = typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        types = typing.get_type_hints(kind)
        if not isinstance(value, dict):
            raise InputError(f"{key} must be an object, with keys among: {', '.join(types)}. Got {json.dumps(value)}.")
        check_keys(value, types, f"{key}.")
        for name, each in value.items():
            _check_sections(each, types[name], f"{key}.{name}")
    elif typing.get_origin(kind) in (list, dict) and isinstance(value, list | dict):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            _check_sections(each, inner[-1], f"{key}.{name}")
    elif value is not None and typing.get_origin(kind) in (typing.Union, UnionType):
        options = [option for option in inner if option is not type(None)]
        for option in options:
            if len(options) == 1 or isinstance(value, dict if dataclasses.is_dataclass(option) else list):
                _check_sections(value, option, key)


def _as_json(config: Mapping[str, Any]) -> dict[str, Any]:
    def path(value: Any) -> str:
        if not isinstance(value, os.PathLike):
            raise InputError(f"A config holds JSON values, not a {type(value).__name__}. Pass objects to Trainer(...).")
        return os.fspath(value)

    return json.loads(json.dumps(dict(config), default=path))


def _read_file(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{path} has the key {repeated[0]!r} twice in one block. Remove one.")
        return dict(pairs)

    try:
        raw = json.loads(path.read_bytes(), object_pairs_hook=unique)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(raw, dict):
        raise InputError(f"{path} must hold one JSON object.")
    return raw


def _override(raw: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"--set takes KEY=VALUE, as in rl.steps=5; got {override!r}.")
    *parents, leaf = key.split(".")
    block: Any = raw
    for parent in parents:
        if isinstance(block, list):
            if parent not in map(str, range(len(block))):
                raise InputError(f"--set {key}: {parent!r} is no place in a list of {len(block)}. Count from 0.")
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
        block[leaf] = json.loads(text)
    except json.JSONDecodeError:
        block[leaf] = text
