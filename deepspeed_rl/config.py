"""From ds.json to typed settings. Each section's type lives beside the code that it sets."""

import dataclasses
import json
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from .algorithms import AlgorithmSettings
from .data import DataSettings
from .errors import InputError, suggest
from .rollout import RolloutConfig, SamplingConfig

# Where the trainer's defaults differ from those of the types, which are DeepSpeed's.
SECTION_DEFAULTS: dict[str, dict[str, Any]] = {
    "sampling": {"max_new_tokens": 256, "n_samples_per_prompt": 8},
    "rollout": {"use_graph_capture": True},
}


@dataclass
class EvalSettings:
    every: int = 50


@dataclass
class CheckpointSettings:
    every: int | None = None


@dataclass
class Settings:
    """The "rl" block."""

    sampling: SamplingConfig
    rollout: RolloutConfig
    model: str | None = None
    output_dir: str = "runs/default"
    steps: int = 100
    seed: int = 0
    prompts_per_step: int = 8
    data: DataSettings = field(default_factory=DataSettings)
    reward: str = "last_number"
    algorithm: AlgorithmSettings = field(default_factory=AlgorithmSettings)
    micro_batch_tokens: int | None = None
    compile: bool | None = None
    logged_groups: int = 2
    eval: EvalSettings = field(default_factory=EvalSettings)
    max_staleness: int = 0
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)

    def check(self) -> None:
        for key, value, least in (
            ("steps", self.steps, 1),
            ("prompts_per_step", self.prompts_per_step, 1),
            ("micro_batch_tokens", self.micro_batch_tokens, 1),
            ("logged_groups", self.logged_groups, 0),
            ("eval.every", self.eval.every, 1),
        ):
            if value is not None and value < least:
                raise InputError(f"rl.{key} must be at least {least}; got {value}.")
        try:
            self.sampling.check()
        except ValueError as error:
            raise InputError(f"rl.sampling.{error}.") from None
        if self.sampling.seed is not None:
            raise InputError("rl.sampling.seed would give every sample the same random numbers. Set rl.seed instead.")
        if self.max_staleness != 0:
            raise InputError("rl.max_staleness must be 0: this version trains on-policy only.")
        self.algorithm.check(self.sampling.n_samples_per_prompt, self.sampling.temperature, self.sampling.top_k)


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
    _check_sections(rl, Settings, "rl.")
    try:
        settings = pydantic.TypeAdapter(Settings).validate_json(json.dumps(rl), strict=True)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, ("rl", *error["loc"])))
        problem = error.get("ctx", {}).get("error") or f"{error['msg'].lower()}; got {json.dumps(error['input'])}"
        raise InputError(f"{key}: {problem}.") from None
    settings.check()
    return Config(raw, settings, folder)


def check_keys(block: Iterable[str], known: Iterable[str], prefix: str) -> None:
    for key in block:
        if key not in known:
            raise InputError(f"Unknown config key {prefix + key!r}. {suggest(key, known)}")


def _check_sections(block: dict[str, Any], kind: type, prefix: str) -> None:
    types = typing.get_type_hints(kind)
    check_keys(block, types, prefix)
    for key, value in block.items():
        if dataclasses.is_dataclass(types[key]):
            if not isinstance(value, dict):
                names = ", ".join(f.name for f in dataclasses.fields(types[key]))
                raise InputError(f"{prefix}{key} must be an object, with keys among: {names}. Got {json.dumps(value)}.")
            _check_sections(value, types[key], f"{prefix}{key}.")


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
    for parent in parents:
        raw = raw.setdefault(parent, {})
        if not isinstance(raw, dict):
            raise InputError(f"--set {key}: {parent!r} is a value, not a block. Set it as a whole.")
    try:
        raw[leaf] = json.loads(text)
    except json.JSONDecodeError:
        raw[leaf] = text
