"""Writes ds.schema.json and docs/config.md from the settings' types and comments: python -m deepspeed_rl.schema"""

import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from .config import SECTION_DEFAULTS
from .settings import Settings, SourceSettings, TaskSettings
from .training.deepspeed_config import KNOWN_KEYS

HEAD = """# Config reference

Every key of the `rl` block. `python -m deepspeed_rl.schema` writes this page and `ds.schema.json` from the types. For
completion in an editor, put `"$schema": "path/to/ds.schema.json"` in your config.
"""


def _comments(kind: type) -> dict[str, str]:
    sources = "".join(inspect.getsource(each) for each in kind.__mro__ if dataclasses.is_dataclass(each))
    found = re.findall(r"^    (\w+): [^#\n]*  # (.*)$", sources, re.MULTILINE)
    return {name: text.replace("None", "null") for name, text in found}


def _inner_section(kind: Any) -> Any:
    return (
        kind if dataclasses.is_dataclass(kind) else next(filter(None, map(_inner_section, typing.get_args(kind))), None)
    )


def _sections(kind: Any, key: str) -> Iterator[tuple[str, Any]]:
    yield key, kind
    for name, hint in typing.get_type_hints(kind).items() if kind is not SourceSettings else ():
        if inner := _inner_section(hint):
            yield from _sections(inner, f"{key}.{name}")


def json_schema() -> dict[str, Any]:
    rl = pydantic.TypeAdapter(Settings).json_schema()
    definitions = rl.pop("$defs")
    for key, kind in _sections(Settings, "rl"):
        section = definitions.get(kind.__name__, rl)
        section["additionalProperties"] = False
        if defaults := SECTION_DEFAULTS.get(key.removeprefix("rl.")):
            section.pop("required", None)
        for name, schema in section["properties"].items():
            schema.pop("title", None)
            schema |= {"description": text} if (text := _comments(kind).get(name)) else {}
            schema |= {"default": defaults[name]} if defaults and name in defaults else {}
    del rl["required"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A DeepSpeed config for deepspeed_rl",
        "type": "object",
        "properties": {key: {} for key in sorted(KNOWN_KEYS)} | {"rl": rl},
        "required": ["rl"],
        "additionalProperties": False,
        "$defs": definitions,
    }


def _type_name(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(_type_name(each) for each in schema["anyOf"] if each.get("type") != "null"))
    return "block" if "$ref" in schema else {"array": "list"}.get(schema.get("type", ""), schema.get("type", "string"))


def reference() -> str:
    schema, lines = json_schema(), [HEAD]
    for key, kind in _sections(Settings, "rl"):
        lines += [f"## `{key}`\n", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        for name, each in schema["$defs"].get(kind.__name__, schema["properties"]["rl"])["properties"].items():
            if kind is not SourceSettings or name not in TaskSettings.__annotations__:
                default = f"`{json.dumps(each['default'])}`" if "default" in each else ""
                lines.append(f"| `{name}` | {_type_name(each)} | {default} | {each.get('description', '')} |")
        lines.append("")
    return "\n".join(lines)


def files() -> dict[Path, str]:
    root = Path(__file__).parent.parent
    return {root / "ds.schema.json": json.dumps(json_schema(), indent=1) + "\n", root / "docs/config.md": reference()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
