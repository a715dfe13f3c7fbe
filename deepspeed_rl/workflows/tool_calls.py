"""Reads the tool calls out of a reply."""

import json
import re
from typing import Any, NamedTuple

from ..data.chats import Message

MAX_DEPTH = 50


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # why the call could not be read


def read_tool_calls(text: str, raw_text: str, tools: list[Message]) -> tuple[str, list[ToolCall]]:
    """What the reply says before its calls, and the calls. `raw_text` has the special tokens too."""
    thought, end, text = text.rpartition("</think>")
    if not end and text.lstrip().startswith("<think>"):  # cut off while it was thinking
        return text, []
    content, calls = _after_thinking(text, raw_text.rpartition("</think>")[2], tools)
    return thought + end + content, calls


def _after_thinking(text: str, raw_text: str, tools: list[Message]) -> tuple[str, list[ToolCall]]:
    if "[TOOL_CALLS]" in raw_text:  # Mistral
        return raw_text.partition("[TOOL_CALLS]")[0], _from_json(raw_text.partition("[TOOL_CALLS]")[2])
    if "<tool_call>" in raw_text:  # Hermes, Qwen, SmolLM3
        content, *blocks = (text if "<tool_call>" in text else raw_text).split("<tool_call>")
        calls = []
        for block in (block.partition("</tool_call>")[0].strip() for block in blocks):
            calls += [_from_xml(block, tools)] if block.startswith("<function=") else _from_json(block)
        return content, calls
    if re.match(r'\s*\{\s*("type":\s*"function",\s*)?"name"\s*:', text) and re.search('"(parameters|arguments)"', text):
        return "", _from_json(text)  # Llama 3
    return text, []


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)


def _from_json(text: str) -> list[ToolCall]:
    try:
        value, _ = json.JSONDecoder().raw_decode(text.strip())
        calls = []
        for call in value if isinstance(value, list) and value else [value]:
            arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
                return [ToolCall("", {}, 'a call is one JSON object with a "name" and an object of "arguments"')]
            json.dumps([call["name"], arguments], ensure_ascii=False).encode()  # half a surrogate pair is no text
            if _depth(arguments) > MAX_DEPTH:  # the next turn could not be rendered
                return [ToolCall("", {}, "the arguments are nested too deeply")]
            calls.append(ToolCall(call["name"], arguments))
        return calls
    except (ValueError, RecursionError) as error:
        return [ToolCall("", {}, f"the call is not valid JSON: {error}")]


def _from_xml(text: str, tools: list[Message]) -> ToolCall:
    """Qwen3-Coder's and Qwen3.5's form. Values are bare, so the schema says which are strings."""
    name = text.removeprefix("<function=").partition(">")[0]
    functions = (tool.get("function", tool) for tool in tools)
    schema = next((f.get("parameters") or {} for f in functions if f.get("name") == name), {}).get("properties", {})
    arguments = {}
    for key, value in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", text, re.DOTALL):
        try:
            arguments[key] = value if schema.get(key, {}).get("type") == "string" else json.loads(value)
            arguments[key] = value if _depth(arguments[key]) > MAX_DEPTH else arguments[key]
        except (ValueError, RecursionError):
            arguments[key] = value
    return ToolCall(name, arguments)
