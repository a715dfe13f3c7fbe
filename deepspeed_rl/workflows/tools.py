"""A conversation in which the model may call plain Python functions."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import pydantic
from transformers.utils.chat_template_utils import parse_google_format_docstring

from ..config.tasks import MAX_OBSERVATION_CHARS, MAX_TURNS
from ..errors import InputError, first_line, suggest
from ..experience import Experience, Task
from ..runtime.call_thread import CallThread
from .handle import ContextFull, ModelHandle
from .tool_calls import ToolCall
from .workflow import Workflow, shorten


class Tool:
    """The schema comes from the type hints and the docstring. Arguments are checked and converted by the hints."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        description, arguments, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
        try:
            self._checker = self._arguments()
            parameters = self._checker.model_json_schema()
        except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
            raise InputError(f"The tool {self.name} needs parameters that JSON can hold: {first_line(error)}") from None
        del parameters["title"], parameters["additionalProperties"]
        for name, schema in parameters["properties"].items():
            schema.pop("title", None)
            schema |= {"description": arguments[name]} if name in (arguments or {}) else {}
        function_schema = {"name": self.name, "description": description or "", "parameters": parameters}
        self.schema = {"type": "function", "function": function_schema}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tool, (self.function,)

    def _arguments(self) -> Any:
        fields: dict[str, Any] = {
            name: (Any if p.annotation is p.empty else p.annotation, ... if p.default is p.empty else p.default)
            for name, p in inspect.signature(self.function, eval_str=True).parameters.items()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        return pydantic.create_model(self.name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)

    async def __call__(self, arguments: dict[str, Any]) -> str:
        try:
            checked = dict(self._checker.model_validate(arguments))
        except pydantic.ValidationError as errors:
            problems = (f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors.errors())
            raise ValueError("; ".join(problems)) from None
        result = await CallThread().call(self.function, **checked)
        return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)


class ToolUse(Workflow):
    """Ends with the first reply that calls no tool. A malformed call or a failing tool becomes an observation."""

    def __init__(
        self, tools: Sequence[Callable[..., Any]], max_turns: int = MAX_TURNS,
        max_observation_chars: int = MAX_OBSERVATION_CHARS,
    ) -> None:  # fmt: skip
        self.tools = {tool.name: tool for tool in map(Tool, tools)}
        self.max_turns, self.max_observation_chars = max_turns, max_observation_chars
        if not all(type(limit) is int and limit > 0 for limit in (max_turns, max_observation_chars)):
            raise InputError("max_turns and max_observation_chars must be whole numbers above 0.")
        if len(self.tools) < len(tools):
            raise InputError("Two tools have the same name. Rename one.")

    async def run(self, task: Task, model: ModelHandle) -> list[Experience]:
        messages = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else list(task.prompt)
        schemas, calls, errors = [tool.schema for tool in self.tools.values()], 0, 0
        for turn in range(1, self.max_turns + 1):
            try:
                reply = await model.chat(messages, tools=schemas)
            except ContextFull:
                if turn == 1:
                    raise
                break
            if not reply.tool_calls or turn == self.max_turns:
                break
            messages.append(reply.message)
            for i, call in enumerate(reply.tool_calls):
                try:
                    result = await self._call(call)
                except Exception as error:
                    result, errors = f"Error: {str(error) or type(error).__name__}", errors + 1
                call_id = reply.message["tool_calls"][i]["id"] if "tool_calls" in reply.message else "malformed"
                content = shorten(result, self.max_observation_chars)
                messages.append({"role": "tool", "tool_call_id": call_id, "name": call.name, "content": content})
                calls += 1
        return model.experiences(tool_calls=calls, tool_errors=errors)

    async def _call(self, call: ToolCall) -> str:
        if call.error:
            raise ValueError(call.error)
        if call.name not in self.tools:
            raise ValueError(f"there is no tool {call.name!r}. {suggest(call.name, self.tools)}")
        return await self.tools[call.name](call.arguments)
