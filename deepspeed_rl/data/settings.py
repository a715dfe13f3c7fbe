"""The "data" section."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class DataSettings:
    train: str | list[str] | None = None  # files, globs, a folder saved by `datasets`, or a name on the Hub
    eval: str | list[str] | dict[str, str | list[str]] | None = None  # the same for evaluation, or several sets by name
    subset: str | None = None  # of a data set on the Hub
    train_split: str = "train"  # of a data set that has several
    eval_split: str = "test"  # the same, for `eval`
    prompt_key: str | None = None  # a column, or a dotted path into one. None: found by its usual names
    answer_key: str | None = None  # the same, for the answers
    template: str | None = None  # replaces the prompt, or a chat's last user message: {} is that text, {name} a column
    system_prompt: str | None = None  # for chats that have none. It makes a string prompt a chat
    apply_chat_template: bool = False  # makes a string prompt the user's message
    chat_template_args: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking
    ignored_columns: list[str] = field(default_factory=list)  # such as image or tools: only rewards get them
    max_prompt_tokens: int | None = None  # None: what the context leaves beside max_new_tokens
    overlong: Literal["refuse", "skip"] = "refuse"  # what happens to a longer prompt; it is never cut
    shuffle: bool = True  # anew each epoch

    def __post_init__(self) -> None:
        if self.max_prompt_tokens is not None and self.max_prompt_tokens < 1:
            raise ValueError(f"max_prompt_tokens must be at least 1; got {self.max_prompt_tokens}")
