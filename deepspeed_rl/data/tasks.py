"""Checks rows and turns them into tasks."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, suggest
from ..experience import Prompt, Task
from ..model.limits import ModelLimits
from ..seeds import derive_seed
from .jsonl import read_jsonl
from .prompts import encode, render


@dataclass
class DataSettings:
    train: str | None = None
    eval: str | None = None
    prompt_key: str = "prompt"
    answer_key: str = "answer"
    apply_chat_template: bool = False  # makes a string prompt the user's message
    shuffle: bool = True


def load_tasks(
    data: Path | Iterable[Mapping[str, Any]], name: str, settings: DataSettings, tokenizer: Any,
    limits: ModelLimits, max_new_tokens: int,
) -> list[Task]:  # fmt: skip
    """`name` stands for `data` in messages, where that is not a file."""
    rows = list(read_jsonl(data) if isinstance(data, Path) else ((f"{name}[{i}]", row) for i, row in enumerate(data)))
    if not rows:
        raise InputError(f"{data if isinstance(data, Path) else name} has no rows. Add at least one.")
    prompts = [_prompt(row, settings, source) for source, row in rows]
    texts = [render(prompt, tokenizer, source) for prompt, (source, _) in zip(prompts, rows, strict=True)]
    tasks = []
    for (source, row), prompt, ids in zip(rows, prompts, encode(texts, tokenizer), strict=True):
        if not ids:
            raise InputError(f"{source}: the prompt has no tokens. Fill it in or remove the row.")
        if max(ids) >= limits.vocab_size:
            raise InputError(
                f"{source}: the prompt has token id {max(ids)}, and the model has only {limits.vocab_size} ids. "
                "Use the model's own tokenizer."
            )
        if len(ids) + max_new_tokens > limits.context:
            raise InputError(
                f"{source}: {len(ids)} prompt tokens + {max_new_tokens} new ones exceed the model's context of "
                f"{limits.context}. Shorten or remove the prompt, or lower rl.sampling.max_new_tokens."
            )
        columns = {key: value for key, value in row.items() if key != settings.prompt_key}
        tasks.append(Task(prompt, row.get(settings.answer_key), columns, prompt_ids=ids, source=source))
    return tasks


def _prompt(row: Any, settings: DataSettings, source: str) -> Prompt:
    key = settings.prompt_key
    if not isinstance(row, Mapping):
        raise InputError(f'{source} is a {type(row).__name__}. A row is one object, such as {{"{key}": "..."}}.')
    if key not in row:
        raise InputError(f"{source} has no column {key!r}; rl.data.prompt_key names the prompts. {suggest(key, row)}")
    prompt = row[key]
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}] if settings.apply_chat_template else prompt
    if isinstance(prompt, list) and prompt and all(map(_is_message, prompt)):
        return prompt
    raise InputError(
        f'{source}: {key!r} must be text, or a list of {{"role": ..., "content": ...}} messages; got {prompt!r:.80}.'
    )


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" in message and ("content" in message or "tool_calls" in message)


@functools.lru_cache(maxsize=2)
def _permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(count)


def task_order(count: int, places: range, seed: int, shuffle: bool) -> list[int]:
    """The rows at these places of an endless stream that holds every row once an epoch."""
    return [int(_permutation(count, seed, i // count)[i % count]) if shuffle else i % count for i in places]
