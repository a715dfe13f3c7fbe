"""Prompts as TRL builds them: a row's `prompt` and its images, and no other column."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import jinja2
import numpy as np
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from deepspeed_rl.config.tasks import DataSettings
from deepspeed_rl.data.columns import ColumnPath, Row, find_columns
from deepspeed_rl.data.files import LocatedRows
from deepspeed_rl.data.row_prompts import PromptBuilder
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.errors import InputError, first_line, warn_once
from deepspeed_rl.types import NO_PROMPT, Message, Prompt, PromptImage, Task, TextOrChat, ToolSchema

if TYPE_CHECKING:
    from deepspeed_rl.multimodal.image_reader import ImageReader

ProcessingClass: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin

# A processor would write the tokens of these parts, and the model would not get their content.
UNSUPPORTED_PARTS = ("image_url", "video", "audio")


class DatasetRow(dict[str, Any]):
    """A task's row exactly as the script's dataset gives it, with its images decoded."""

    dataset_name: str


def is_chat(prompt: object) -> bool:
    if not isinstance(prompt, list) or not prompt:
        return False
    return isinstance(prompt[0], Mapping) and "role" in prompt[0]


def make_empty_chat() -> list[Message]:
    """Returns the prompt of a row that leaves all of it to the environment."""
    return [{"role": "user", "content": ""}]


def get_prompt(row: Row) -> TextOrChat:
    prompt = row.get("prompt", NO_PROMPT)
    return make_empty_chat() if prompt == NO_PROMPT else prompt


def list_column_images(row: Row) -> list[object] | None:
    """Returns None if the row has no column of images."""
    if "images" in row:
        return list(row["images"] or ())
    if "image" in row:
        return [] if row["image"] is None else [row["image"]]
    return None


def insert_column_images(prompt: TextOrChat, row: Row) -> TextOrChat:
    images = list_column_images(row)
    if not images:
        # A text model's chat template may drop a content that is a list of parts.
        return prompt
    if isinstance(prompt, str):
        raise ValueError("it has images, so its prompt must be a list of messages")
    return convert_to_parts(prompt, images)


def convert_to_parts(messages: Sequence[Message], images: Sequence[object] = ()) -> list[Message]:
    """Returns a copy in which each content is a list of parts, and `images` have their places.

    They start the first user message that is a string, or else fill the empty image parts.
    """
    converted = []
    empty_parts: list[dict[str, Any]] = []
    num_leading = len(images)
    for message in messages:
        content = message.get("content")
        if content is None:
            converted.append(dict(message))
            continue
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
            if message["role"] == "user":
                content = [{"type": "image"}] * num_leading + content
                num_leading = 0
        parts = [copy.copy(part) for part in content]
        if message["role"] != "tool":
            empty_parts += [part for part in parts if _is_image(part) and "image" not in part]
        converted.append({**message, "content": parts})
    if len(empty_parts) != len(images):
        raise ValueError(f"it has {len(images)} images, and its prompt {len(empty_parts)} places")
    for part, image in zip(empty_parts, images, strict=True):
        part["image"] = image
    return converted


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def _iter_parts(messages: Sequence[Message]) -> Iterator[Any]:
    for message in messages:
        if isinstance(message.get("content"), list):
            yield from message["content"]


def _iter_image_parts(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    return filter(_is_image, _iter_parts(messages))


def _refuse_unsupported_parts(messages: Sequence[Message]) -> None:
    for part in _iter_parts(messages):
        if isinstance(part, Mapping) and part.get("type") in UNSUPPORTED_PARTS:
            raise ValueError(
                f"it has a part of type {part['type']!r}, and only 'text' and 'image' are supported"
            )


def _replace_images(messages: Sequence[Message], images: Sequence[object]) -> list[Message]:
    messages = convert_to_parts(messages)
    for part, image in zip(_iter_image_parts(messages), images, strict=True):
        part["image"] = image
    return messages


def has_images(messages: Sequence[Message]) -> bool:
    return any(_iter_image_parts(messages))


@dataclass(frozen=True)
class ChatEncoder:
    """Tokenizes with the script's own tokenizer or processor, and adapts and escapes nothing.

    Attributes:
        template_kwargs: Keyword arguments of the chat template.
        needs_parts: If True, the template gets each content as a list of parts.
    """

    processing_class: ProcessingClass
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    needs_parts: bool = False

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    def encode_text(self, text: str) -> list[int]:
        return _to_list(self.processing_class(text=[text], return_tensors=None)["input_ids"][0])

    def encode_chat(
        self,
        messages: Sequence[Message],
        reader: "ImageReader | None" = None,
        tools: Sequence[ToolSchema] = (),
        add_generation_prompt: bool = True,
    ) -> tuple[list[int], list[PromptImage]]:
        """Returns the tokens, and the images that they show."""
        processing_class = self.processing_class
        if isinstance(processing_class, ProcessorMixin):
            _refuse_unsupported_parts(messages)
        images = []
        if has_images(messages):
            from deepspeed_rl.multimodal.image_reader import decode_image

            if reader is None:
                raise ValueError("it has an image, and the model was loaded for text only")
            processing_class = reader.processor
            parts = _iter_image_parts(convert_to_parts(messages))
            images = [reader.read(part["image"]) for part in parts]
            messages = _replace_images(messages, [decode_image(image) for image in images])
        elif self.needs_parts:
            messages = convert_to_parts(messages)
        continues = self.template_kwargs.get("continue_final_message")
        options: dict[str, Any] = {
            "tools": list(tools) or None,
            "add_generation_prompt": add_generation_prompt and not continues,
            **self.template_kwargs,
        }
        encoded: Any = processing_class.apply_chat_template(
            [list(messages)], tokenize=True, return_dict=True, return_tensors=None, **options
        )
        return _to_list(encoded["input_ids"][0]), images

    def encode_prompt(
        self,
        prompt: TextOrChat,
        reader: "ImageReader | None" = None,
        tools: Sequence[ToolSchema] = (),
    ) -> Prompt:
        if isinstance(prompt, str):
            return Prompt(self.encode_text(prompt))
        token_ids, images = self.encode_chat(prompt, reader, tools)
        return reader.build_prompt(token_ids, images) if reader and images else Prompt(token_ids)

    def find_end_of_turn(self) -> int | None:
        """Returns the added token with which the chat template ends a last reply, if any."""
        reply = "A reply."
        messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": reply}]
        if isinstance(self.processing_class, ProcessorMixin):
            messages = convert_to_parts(messages)
        template = self.template_kwargs.get("chat_template")
        text = self.processing_class.apply_chat_template(
            messages, tokenize=False, chat_template=template
        )
        _, found, ending = str(text).rpartition(reply)
        token_ids = self.tokenizer.encode(ending if found else "", add_special_tokens=False)
        last = self.strip_white_space(token_ids)[-1:]
        return last[0] if last and last[0] in self.tokenizer.get_added_vocab().values() else None

    def strip_white_space(self, token_ids: list[int]) -> list[int]:
        """Removes the last tokens that are only white space."""
        while token_ids and not str(self.tokenizer.decode(token_ids[-1:])).strip():
            token_ids = token_ids[:-1]
        return token_ids


def _to_list(token_ids: Any) -> list[int]:
    """Some processors return tensors, whatever they are asked for."""
    return list(map(int, token_ids))


class _PromptColumn(PromptBuilder):
    """Gives no column but `prompt` and the images a meaning."""

    def register_column(self, name: str) -> None:
        if name in ("image", "images"):
            self._media.register_column(name)

    def validate_row(self, row: Row, source: str) -> tuple[int, bool]:
        prompt = row.get("prompt")
        if not isinstance(prompt, str) and not is_chat(prompt):
            raise InputError(
                f"{source}: its prompt must be a string or a list of messages; got {prompt!r:.80}."
            )
        shows_images = not isinstance(prompt, str) and has_images(prompt or [])
        return len(str(prompt)), shows_images or bool(list_column_images(row))

    def build_options(self, row: Row, prompt: TextOrChat, source: str) -> dict[str, Any]:
        return dict(self._settings.chat_template_args)


class _PromptLayout:
    make_builder = _PromptColumn

    @staticmethod
    def find_columns(
        first_row: Row, settings: DataSettings, source: str
    ) -> tuple[ColumnPath, ColumnPath | None]:
        try:
            # Only samples.jsonl, and rewards in another trainer's form, read this answer.
            _, answer_path = find_columns(first_row, replace(settings, prompt_key="prompt"), source)
        except InputError:
            if settings.answer_key:
                raise
            answer_path = None
        return ("prompt",), answer_path


@dataclass(frozen=True)
class PromptFormat:
    """What all tables of a trainer share.

    Attributes:
        context: The most tokens that the model takes.
        max_new_tokens: The config's `max_completion_length`, or 0.
        kept_columns: The only columns that a row keeps, or None for all.
    """

    encoder: ChatEncoder
    context: int
    max_new_tokens: int
    kept_columns: tuple[str, ...] | None

    def make_table(
        self, data: object, rows: LocatedRows, name: str, settings: DataSettings, *args: Any
    ) -> TaskTable:
        """Takes the arguments of `TaskTable`. Rows that TRL could not read go to our reader."""
        first = list(itertools.islice(rows, 1))
        rows = itertools.chain(first, rows)
        if not first or not is_trl_row(first[0][2]):
            return TaskTable(rows, name, settings, *args)
        tokenizer, vocab_size, _, _, *others = args
        # A reply that has less room than `max_completion_length` ends with the context.
        limit = self.context - 1
        reason = f"fill the model's context of {self.context}. Shorten the prompt"
        if settings.max_prompt_tokens and settings.max_prompt_tokens < limit:
            limit = settings.max_prompt_tokens
            reason = f"exceed max_prompt_length, {limit}. Raise it"
        is_indexed = hasattr(data, "with_format") and isinstance(data, Sized)
        dataset = (
            data if is_indexed and not (isinstance(data, Mapping) or settings.stream) else None
        )
        arguments = (settings, tokenizer, vocab_size, limit, reason, *others)
        return PromptTable(self, dataset, rows, name, *arguments, _PromptLayout())


def is_trl_row(row: object) -> bool:
    prompt = row.get("prompt") if isinstance(row, Mapping) else None
    return isinstance(prompt, str) or is_chat(prompt)


class PromptTable(TaskTable):
    """The rows as our reader has stored them identify the run. A task comes from the original."""

    def __init__(
        self, prompt_format: PromptFormat, dataset: Any, rows: LocatedRows, name: str, *args: Any
    ) -> None:
        """`dataset` has the original rows by index. If it is None, the stored ones serve."""
        self._format = prompt_format
        self._dataset = dataset
        self._dataset_name = name
        super().__init__(rows, name, *args)

    def get(self, index: int) -> Task | None:
        # A dataset's transform may give another row each time, so nothing is cached.
        row = self._read_original(index)
        prompt, tokenized = self._encode_row(row, index)
        if len(tokenized.token_ids) > self._limit:
            self.overlong.add(index)
            if len(self.overlong) == len(self) and not self._first_chunk:
                raise self._build_too_long_error(index)
            return None
        if len(tokenized.token_ids) + self._format.max_new_tokens > self._format.context:
            warn_once(
                "Some prompts leave less room than max_completion_length, so their completions "
                f"end with the model's context of {self._format.context}. TRL's generate goes on."
            )
        task = self._build_task(index, prompt)
        return replace(task, row=row, prompt_ids=tokenized.token_ids, images=tokenized.images)

    def _read_original(self, index: int) -> DatasetRow:
        row = DatasetRow(self.row(index) if self._dataset is None else self._dataset[index])
        if row.get("prompt") == NO_PROMPT:
            del row["prompt"]
        if kept := self._format.kept_columns:
            row = DatasetRow({name: row[name] for name in row if name in kept})
        row.dataset_name = self._dataset_name
        return row

    def _build_prompt(self, row: Row) -> TextOrChat:
        prompt = insert_column_images(get_prompt(row), row)
        if isinstance(prompt, str) or list_column_images(row) != []:
            return prompt
        if isinstance(self._format.encoder.processing_class, ProcessorMixin):
            return convert_to_parts(prompt)
        if row.get("images") != []:
            warn_once(
                "A row has None for its images, and the chat template gets its prompt as it is. "
                "TRL turns each content into a list of parts, which a text model's may drop."
            )
        return prompt

    def _encode_row(self, row: Row, index: int) -> tuple[TextOrChat, Prompt]:
        reader = self._get_image_reader(index) if self.has_images(index) else None
        try:
            prompt = self._build_prompt(row)
            tokenized = self._format.encoder.encode_prompt(prompt, reader)
        except (jinja2.TemplateError, TypeError, ValueError, KeyError) as error:
            raise InputError(f"{self.source(index)}: {first_line(error).rstrip('.')}.") from error
        self._validate_token_ids(tokenized.token_ids, index)
        if tokenized.images and not isinstance(prompt, str):
            prompt = _replace_images(prompt, tokenized.images)
        return prompt, tokenized

    def _load_image_row(self, index: int) -> tuple[TextOrChat, Prompt]:
        return self._encode_row(self._read_original(index), index)

    def _tokenize(self, indices: list[int]) -> list[np.ndarray]:
        prompts = [self._encode_row(self._read_original(index), index)[1] for index in indices]
        return [np.array(prompt.token_ids, np.int32) for prompt in prompts]

    def _build_too_long_error(self, index: int) -> InputError:
        (token_ids,) = self._tokenize([index])
        return InputError(
            f"{self.source(index)}: {len(token_ids)} prompt tokens {self._limit_reason}."
        )
