"""Puts a teacher's context into the tokens of a sequence, whose actions stay as they are."""

import functools
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from deepspeed_rl.data.teacher_template import ContextText
from deepspeed_rl.model.policy import Row
from deepspeed_rl.tokenization.encoding import encode_continuation, encode_prompts, render_prompt
from deepspeed_rl.tokenization.messages import extract_text, has_images
from deepspeed_rl.tokenization.special_tokens import escape
from deepspeed_rl.types import NO_PROMPT, Task

_MARKER = "markusertextx"
# These arguments of the chat template say how one chat ends, or add to its messages.
_CONTENT_OPTIONS = ("tools", "documents", "continue_final_message", "add_generation_prompt")


class Replacement(NamedTuple):
    """The teacher reads `new` in place of the tokens `old`, with which a sequence begins."""

    old: list[int]
    new: list[int]

    def fits(self, prompt_ids: list[int]) -> bool:
        return prompt_ids[: len(self.old)] == self.old

    def apply(self, row: Row) -> Row:
        """Returns the teacher's row. An image in `old` must have the same place in `new`."""
        start = len(self.old)
        shift = len(self.new) - start
        images = [
            image._replace(start=image.start + shift, end=image.end + shift)
            if image.start >= start
            else image
            for image in row.images
        ]
        tokens = np.concatenate((np.array(self.new, np.int64), row.tokens[start:]))
        action_mask = np.concatenate((np.zeros(len(self.new), bool), row.action_mask[start:]))
        return row._replace(tokens=tokens, action_mask=action_mask, images=images)


class TeacherPrompts:
    """Writes contexts into the last user message of one task's first prompts.

    If a prompt is the task's own, the changed message goes through the chat template. Images,
    tools and environments make prompts that cannot be rendered again from the task. There the
    context's tokens are inserted before those with which the template ends a user's turn.
    """

    def __init__(self, task: Task, tokenizer: PreTrainedTokenizerBase) -> None:
        self._task = task
        self._tokenizer = tokenizer
        # The samples of a group often have the same context.
        self._rendered: dict[ContextText, list[int] | None] = {}

    def place(self, context: ContextText, prompt_ids: list[int]) -> Replacement | None:
        """Returns None if an episode's first prompt has no place for the context."""
        own_ids = self._task.prompt_ids
        if own_ids and prompt_ids[: len(own_ids)] == own_ids and self._can_render:
            if context not in self._rendered:
                self._rendered[context] = self._render(context)
            if teacher_ids := self._rendered[context]:
                return Replacement(own_ids, teacher_ids)
        if context.before or not self._turn_end:
            return None
        for start in range(len(prompt_ids) - len(self._turn_end), 0, -1):
            if prompt_ids[start : start + len(self._turn_end)] == self._turn_end:
                inserted = encode_continuation(
                    escape(context.after, self._tokenizer), self._tokenizer
                )
                return Replacement(prompt_ids[:start], prompt_ids[:start] + inserted)
        return None

    @functools.cached_property
    def _can_render(self) -> bool:
        """False for a text that a chat template has rendered already, among others."""
        prompt = self._task.prompt
        if prompt == NO_PROMPT or has_images(prompt):
            return False
        return self._render(ContextText("", "")) == self._task.prompt_ids

    def _render(self, context: ContextText) -> list[int] | None:
        task = self._task
        if isinstance(task.prompt, str):
            prompt = escape(context.before + task.prompt + context.after, self._tokenizer)
        else:
            prompt = list(task.prompt)
            users = [index for index, message in enumerate(prompt) if message["role"] == "user"]
            if not users:
                return None
            message = prompt[users[-1]]
            content = context.before + extract_text(message.get("content")) + context.after
            prompt[users[-1]] = message | {"content": content}
        text = render_prompt(prompt, self._tokenizer, task.source, task.chat_template_args)
        return encode_prompts([text], self._tokenizer)[0]

    @functools.cached_property
    def _turn_end(self) -> list[int]:
        """The tokens from the end of a user's text to the start of the reply."""
        if not self._tokenizer.chat_template:
            return []
        arguments = self._task.chat_template_args
        options = {key: arguments[key] for key in arguments if key not in _CONTENT_OPTIONS}
        chat = [{"role": "user", "content": _MARKER}]
        text = render_prompt(chat, self._tokenizer, self._task.source, options)
        return encode_continuation(text.rpartition(_MARKER)[2], self._tokenizer)
