"""Renders ds.schema.json and docs/config.md from the settings' types.

`python -m deepspeed_rl.schema` writes both files.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from deepspeed_rl.config.deepspeed_part import KNOWN_KEYS
from deepspeed_rl.config.fields import find_section_type
from deepspeed_rl.config.reading import SECTION_DEFAULTS
from deepspeed_rl.config.rollout import RolloutConfig
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.config.tasks import SourceSettings, TaskSettings

REFERENCE_HEADER = """# Config reference

This page lists every key of the `rl` block. `python -m deepspeed_rl.schema` writes it and
`ds.schema.json` from the types. For completion in an editor, put
`"$schema": "path/to/ds.schema.json"` in your config.
"""


def build_json_schema() -> dict[str, Any]:
    """Returns the JSON schema of a whole config. Of DeepSpeed's part, it knows only the keys."""
    rl_schema = pydantic.TypeAdapter(Settings).json_schema()
    definitions = rl_schema.pop("$defs")
    # `read_config` fills these sections in, so neither they nor their keys are required.
    del rl_schema["required"]
    for key, section_type in _walk_sections(Settings, "rl"):
        for name, default in SECTION_DEFAULTS.get(key.removeprefix("rl."), {}).items():
            section = definitions[section_type.__name__]
            section["properties"][name]["default"] = default
            section.pop("required", None)
    # `read_config` turns true into this block.
    rl_schema["properties"]["curriculum"]["anyOf"].insert(0, {"type": "boolean"})
    # The trainer refuses these two fields, but a run's config.json has them as null.
    definitions["SamplingConfig"]["properties"]["seed"] = {"type": "null"}
    definitions["RolloutConfig"]["properties"]["fast_paths"] = {"type": "null"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A DeepSpeed config for deepspeed_rl",
        "type": "object",
        "properties": {key: {} for key in sorted(KNOWN_KEYS)} | {"rl": rl_schema},
        "required": ["rl"],
        "additionalProperties": False,
        "$defs": definitions,
    }


def render_reference() -> str:
    """Returns the Markdown page that has a table for each section."""
    schema = build_json_schema()
    lines = [REFERENCE_HEADER]
    for key, section_type in _walk_sections(Settings, "rl"):
        section = schema["$defs"].get(section_type.__name__, schema["properties"]["rl"])
        lines += [f"## `{key}`\n", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        for name, entry in section["properties"].items():
            # The keys that a source shares with `rl` are listed under `rl`.
            is_shared = section_type is SourceSettings and name in TaskSettings.__annotations__
            if is_shared or entry.get("type") == "null":
                continue
            default = f"`{json.dumps(entry['default'])}`" if "default" in entry else ""
            description = entry.get("description", "")
            lines.append(f"| `{name}` | {_describe_type(entry)} | {default} | {description} |")
        lines.append("")
    return "\n".join(lines)


def render_files() -> dict[Path, str]:
    """Returns the text of both files, by their paths in the repository."""
    root = Path(__file__).parents[2]
    return {
        root / "ds.schema.json": json.dumps(build_json_schema(), indent=1) + "\n",
        root / "docs/config.md": render_reference(),
    }


def _walk_sections(section_type: type, key: str) -> Iterator[tuple[str, type]]:
    """Yields the dotted key and the type of a section, and of each section within it."""
    yield key, section_type
    # The sections within a source are also sections of `rl`.
    if section_type is SourceSettings:
        return
    for field in dataclasses.fields(section_type):
        is_only_for_python = section_type is RolloutConfig and field.name == "fast_paths"
        inner_type = find_section_type(field.type)
        if inner_type and not is_only_for_python:
            yield from _walk_sections(inner_type, f"{key}.{field.name}")


def _describe_type(entry: dict[str, Any]) -> str:
    if "enum" in entry:
        return ", ".join(f"`{value}`" for value in entry["enum"])
    if "anyOf" in entry:
        members = [member for member in entry["anyOf"] if member.get("type") != "null"]
        unique_names = dict.fromkeys(_describe_type(member) for member in members)
        return " or ".join(unique_names)
    if "$ref" in entry:
        return "block"
    if entry.get("type") == "array":
        return "list"
    return entry.get("type", "string")
