"""From prompts to tokens."""

from typing import Any

import jinja2

from ..errors import InputError, first_line
from ..experience import Prompt


def render(prompt: Prompt, tokenizer: Any, source: str, **options: Any) -> str:
    """A string stays as it is; messages go through the chat template."""
    text = prompt if isinstance(prompt, str) else _apply_template(prompt, tokenizer, source, options)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{source}: the prompt has half of a surrogate pair, {text[error.start]!r}. Remove it."
        ) from None
    return text


def _apply_template(prompt: Prompt, tokenizer: Any, source: str, options: dict[str, Any]) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{source} is a chat, and the model's tokenizer has no chat template. "
            "Use an instruction-tuned model, or plain strings without rl.data.apply_chat_template."
        )
    try:
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False, **options)
    except (jinja2.TemplateError, TypeError) as error:
        raise InputError(f"{source}: the model's chat template refuses these messages: {first_line(error)}") from None


def encode(texts: list[str], tokenizer: Any) -> list[list[int]]:
    """If the tokenizer adds a BOS, each prompt has exactly one, rendered or not. No EOS is appended."""
    bos = [tokenizer.bos_token_id]
    adds_bos = tokenizer.encode("a")[:1] == bos != tokenizer.encode("a", add_special_tokens=False)[:1]
    rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return [bos + ids if adds_bos and ids[:1] != bos else ids for ids in rows]
