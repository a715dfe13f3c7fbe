"""The requests and responses of OpenAI's API, as far as agents use them."""

import asyncio
import contextlib
import functools
import json
import secrets
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from ...errors import warn_once
from ...workflows.handle import ModelHandle, PreparedPrompt, Reply

Json = dict[str, Any]

MAX_CHOICES = 64
MAX_STOP_CHARACTERS = 10_000
UNHEEDED = ("response_format", "logit_bias", "frequency_penalty", "presence_penalty", "logprobs", "echo", "suffix")


class ApiRequest(BaseModel):
    model_config = ConfigDict(extra="allow")
    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]

    model: str = "policy"
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    _id: str = PrivateAttr(default_factory=lambda: f"cmpl-{secrets.token_hex(12)}")
    _sent: dict[int, int] = PrivateAttr(default_factory=dict)  # characters streamed, by choice

    @abstractmethod
    async def _prompt(self, model: ModelHandle) -> PreparedPrompt: ...

    @abstractmethod
    def _choice(self, index: int, text: str, tool_calls: list[Json]) -> Json: ...

    async def run(self, model: ModelHandle, is_policy: bool, watch: Callable[[int, list[int]], None]) -> list[Reply]:
        sampling = model.narrowed(self.max_completion_tokens or self.max_tokens, self.stop or ())
        if sum(map(len, sampling.stop)) > MAX_STOP_CHARACTERS:  # the engine's thread searches for them
            raise ValueError(f"stop may have {MAX_STOP_CHARACTERS:,} characters in all.")
        asked = {key: value for key in ("temperature", "top_p") if (value := getattr(self, key)) is not None}
        if not is_policy:
            sampling = replace(sampling, **asked)
        for key in (key for key, value in asked.items() if value != getattr(sampling, key)):
            warn_once(f"The endpoint ignores a call's {key}: only rl.sampling decides how the policy is sampled.")
        for key in filter((self.model_extra or {}).get, UNHEEDED):
            warn_once(f"The endpoint does not support {key}, and ignores it.")
        prompt = await self._prompt(model)
        is_watched = self.stream and not prompt.tools  # whether a text is a tool call is known only at its end
        watchers = (functools.partial(watch, i) if is_watched else None for i in range(self.n or 1))
        return await asyncio.gather(*(model.answer(prompt, sampling, watcher) for watcher in watchers))

    def response(self, replies: list[Reply]) -> Json:
        return self._envelope([self._ending(i, reply) for i, reply in enumerate(replies)]) | _usage(replies)

    def progress(self, index: int, tokens: list[int], model: ModelHandle) -> list[Json]:
        """Holds back the last token, which may be an EOS, half a character, and what may become a stop string."""
        stops = model.narrowed(None, self.stop or ()).stop
        text = model.model.vocabulary.text(tokens[:-1]).rstrip("\ufffd")
        sent, safe = self._sent.get(index, 0), len(text) - max(map(len, stops), default=0)
        if safe <= sent:
            return []
        choice = self._choice(index, text[sent:safe], [])
        self._sent[index] = safe
        return [self._envelope([choice | {"finish_reason": None}])]

    def last_chunks(self, replies: list[Reply]) -> list[Json]:
        chunks = [self._envelope([self._ending(i, reply)]) for i, reply in enumerate(replies)]
        wants_usage = (self.stream_options or {}).get("include_usage")
        return [*chunks, self._envelope([]) | _usage(replies)] if wants_usage else chunks

    def _ending(self, index: int, reply: Reply) -> Json:
        text, completion, calls = reply.message["content"], reply.completion, reply.message.get("tool_calls", [])
        if completion.finish_reason == "stop":  # OpenAI leaves the stop string out; the experience keeps its tokens
            text = text[: min((text.index(s) for s in completion.sampling.stop if s in text), default=len(text))]
        calls = [c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}} for c in calls]
        reason = "tool_calls" if calls else "length" if completion.finish_reason == "length" else "stop"
        return self._choice(index, text[self._sent.get(index, 0) :], calls) | {"finish_reason": reason}

    def _envelope(self, choices: list[Json]) -> Json:
        kind = self.CHUNK if self.stream else self.OBJECT
        return {"id": self._id, "object": kind, "created": int(time.time()), "model": self.model, "choices": choices}


def _usage(replies: list[Reply]) -> Json:
    prompt, new = len(replies[0].completion.prompt_ids), sum(len(r.completion.generated_ids) for r in replies)
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}}


class TextRequest(ApiRequest):
    OBJECT = CHUNK = "text_completion"
    prompt: str | list[int] | tuple[str]

    async def _prompt(self, model: ModelHandle) -> PreparedPrompt:
        return await model.prepare(self.prompt[0] if isinstance(self.prompt, tuple) else self.prompt)

    def _choice(self, index: int, text: str, tool_calls: list[Json]) -> Json:
        return {"index": index, "text": text, "logprobs": None}


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | Json


class _ToolCallPart(BaseModel):
    id: str
    type: str = "function"
    function: _Function


class _ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    name: str | None = None
    tool_calls: list[_ToolCallPart] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        message = self.model_dump(exclude_none=True)
        message |= {"role": self.role.replace("developer", "system"), "content": text}
        for call in message.get("tool_calls", ()):
            with contextlib.suppress(TypeError, ValueError):  # templates expect an object
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


class ChatRequest(ApiRequest):
    OBJECT, CHUNK = "chat.completion", "chat.completion.chunk"
    messages: list[_ChatMessage] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None

    async def _prompt(self, model: ModelHandle) -> PreparedPrompt:
        if self.tool_choice not in (None, "auto", "none"):
            warn_once("The endpoint cannot force a tool call, and treats every tool_choice but 'none' as 'auto'.")
        prompt = await model.prepare([message.for_template() for message in self.messages], self.tools)
        return prompt._replace(tools=None) if self.tool_choice == "none" else prompt

    def _choice(self, index: int, text: str, tool_calls: list[Json]) -> Json:
        message: Json = {"content": (text or None) if tool_calls else text}
        if index not in self._sent:
            message["role"] = "assistant"
        if tool_calls:
            message["tool_calls"] = [c | {"index": i} for i, c in enumerate(tool_calls)] if self.stream else tool_calls
        return {"index": index, "delta" if self.stream else "message": message, "logprobs": None}
