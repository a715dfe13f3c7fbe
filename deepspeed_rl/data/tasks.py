"""Holds the rows of a data set, and turns a row into a task when it is drawn."""

from __future__ import annotations

import functools
import json
import math
import pickle
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from deepspeed_rl.config.tasks import DataSettings
from deepspeed_rl.data.cells import RepeatedKeyError
from deepspeed_rl.data.columns import (
    MAPPING_TYPES,
    ColumnPath,
    Row,
    find_columns,
    format_path,
    get_column,
    normalize_answer,
    normalize_name,
)
from deepspeed_rl.data.files import Indented, LocatedRows, format_location
from deepspeed_rl.data.row_prompts import PromptBuilder
from deepspeed_rl.errors import InputError
from deepspeed_rl.seeds import derive_seed
from deepspeed_rl.tokenization.encoding import encode_prompts, is_far_over_limit, render_prompt
from deepspeed_rl.types import Prompt, Task, TextOrChat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from deepspeed_rl.data.lazy_image_reader import LazyImageReader
    from deepspeed_rl.multimodal.image_reader import ImageReader

# At most this much is tokenized at start-up, the longest prompts first. The other rows are
# tokenized when they are drawn.
EAGER_ROWS = 10_000
EAGER_CHARACTERS = 8_000_000
EAGER_IMAGE_ROWS = 8

MEAN_LENGTH_ROWS = 1000

FINGERPRINT_ROWS = 10_000


class RowLayout(Protocol):
    """Finds the columns of a data set, and makes what reads its rows."""

    def find_columns(
        self, first_row: Row, settings: DataSettings, source: str, /
    ) -> tuple[ColumnPath, ColumnPath | None]: ...

    def make_builder(
        self,
        settings: DataSettings,
        tokenizer: PreTrainedTokenizerBase,
        prompt_path: ColumnPath,
        answer_path: ColumnPath | None,
        /,
    ) -> PromptBuilder: ...


class TaskTable:
    """Validates every row at once, so that a bad one stops the run before it trains.

    Args:
        rows: The rows, each with its location.
        name: The data set's name, for error messages.
        settings: The `data` section.
        tokenizer: The policy's tokenizer.
        vocab_size: The number of token ids that the model has.
        limit: The most tokens that a prompt may have.
        limit_reason: Continues the message "N prompt tokens ...". It says what sets the limit
            and how to raise it.
        images: Provides the image reader. It is None for a model that takes only text.
        folders: Where the relative path of an image is looked up, after the data file's folder.
        first_chunk: The first table of a stream, if this is a later one. It has decided on the
            columns, and the run has begun, so a prompt that is too long is only skipped.
        layout: Reads rows that hold more than RL's prompts and answers.

    Attributes:
        prompt_path: The column of prompts.
        answer_path: The column of answers, if there is one.
        columns: The keys are the names of all columns, in the order of their first appearance.
        answers: Maps each distinct answer to the first row that has it. The key of an answer
            that is not a string is a tuple of its `repr`.
        unanswered: The indices of the rows that lack an answer.
        overlong: The indices of the rows whose prompts are known to be too long.
        longest: The length in tokens of the longest prompt known at start-up, at most `limit`.
    """

    def __init__(
        self,
        rows: LocatedRows,
        name: str,
        settings: DataSettings,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        limit: int,
        limit_reason: str,
        images: LazyImageReader | None = None,
        folders: Sequence[Path] = (),
        first_chunk: TaskTable | None = None,
        layout: RowLayout | None = None,
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._limit = limit
        self._limit_reason = limit_reason
        self._images = images
        self._folders = folders
        self._first_chunk = first_chunk
        self._find_columns = layout.find_columns if layout else find_columns
        self._make_builder = layout.make_builder if layout else PromptBuilder

        self.prompt_path: ColumnPath | None = None
        self.answer_path: ColumnPath | None = None
        self.columns: dict[str, None] = {}
        self.answers: dict[str | tuple[str], int] = {}
        self.unanswered = array("q")
        self._rows: list[Row | bytes] = []
        self._location_prefixes: list[str] = []
        self._location_numbers = array("q")
        self._image_rows: set[int] = set()

        prompt_sizes = array("q")
        for prefix, number, row in rows:
            try:
                prompt_sizes.append(self._add_row(prefix, number, row))
            except RepeatedKeyError as error:
                raise InputError(f"{format_location(prefix, number)}: {error}") from None
        if not self._rows:
            raise InputError(f"{name} has no rows. Add at least one.")
        if not first_chunk:
            self._builder.validate_template(self.row(0), name)
        self._measure(np.array(prompt_sizes))

    def _measure(self, sizes: np.ndarray) -> None:
        """Sets `overlong` and the lengths, given each row's length in characters."""
        limit = self._limit
        self._token_ids = self._tokenize_longest(sizes)
        lengths = {index: len(ids) for index, ids in self._token_ids.items()}
        for index in sorted(self._image_rows)[:EAGER_IMAGE_ROWS]:
            _, tokenized = self._load_image_row(index)
            lengths[index] = len(tokenized.token_ids)
        self.overlong = {index for index, length in lengths.items() if length > limit}
        self.longest = min(limit, max(lengths.values()))
        self._image_lengths = [lengths[index] for index in self._image_rows & lengths.keys()]
        is_refused = self._settings.overlong == "refuse" or len(self.overlong) == len(self)
        if self.overlong and is_refused and not self._first_chunk:
            raise self._build_too_long_error(min(self.overlong))

    @functools.cached_property
    def mean_length(self) -> float:
        """The mean length in tokens of the prompts that fit, by evenly spaced rows."""
        indices = self._spread_indices(MEAN_LENGTH_ROWS)
        text_rows = [index for index in indices if index not in self._image_rows]
        lengths = list(map(len, self._tokenize(text_rows))) if text_rows else []
        # Images are slow to read, so the rows that start-up has read stand for the others.
        lengths += np.resize(self._image_lengths, len(indices) - len(text_rows)).tolist()
        fitting = [length for length in lengths if length <= self._limit]
        return float(np.mean(fitting or [self._limit]))

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, index: int) -> Task | None:
        """Builds the task of a row. Returns None if its prompt is too long."""
        prompt: TextOrChat | None = None
        if index in self._image_rows:
            prompt, tokenized = self._load_image_row(index)
        elif index in self._token_ids:
            tokenized = Prompt(self._token_ids[index].tolist())
        else:
            tokenized = Prompt(self._tokenize([index])[0].tolist())

        if len(tokenized.token_ids) > self._limit:
            self.overlong.add(index)
            if len(self.overlong) == len(self) and not self._first_chunk:
                raise self._build_too_long_error(index)
            return None
        task = self._build_task(index, prompt)
        task.prompt_ids = tokenized.token_ids
        task.images = tokenized.images
        return task

    def _build_task(self, index: int, prompt: TextOrChat | None = None) -> Task:
        """Returns a task without tokens. A `prompt` with loaded images replaces the row's own."""
        row = self.row(index)
        source = self.source(index)
        if prompt is None:
            prompt = self._builder.build_prompt(row, source)
        columns = {key: value for key, value in row.items() if (key,) != self.prompt_path}
        stored_answer = get_column(row, self.answer_path)
        if isinstance(stored_answer, Indented):
            # People type a space after the comma, and a reward compares the answer as it gets it.
            stored_answer = stored_answer.lstrip(" ")
            columns[format_path(self.answer_path or ())] = stored_answer
        return Task(
            prompt=prompt,
            answer=self.answer(index),
            columns=columns,
            stored_answer=stored_answer,
            chat_template_args=self._builder.build_options(row, prompt, source),
            source=source,
            row=row,
        )

    def row(self, index: int) -> Row:
        row = self._rows[index]
        return pickle.loads(row) if isinstance(row, bytes) else row

    def iter_rows(self) -> LocatedRows:
        for index in range(len(self)):
            yield self._location_prefixes[index], self._location_numbers[index], self.row(index)

    def iter_locations(self) -> Iterator[tuple[str, int]]:
        return zip(self._location_prefixes, self._location_numbers, strict=True)

    def answer(self, index: int) -> Any:
        return normalize_answer(get_column(self.row(index), self.answer_path))

    def source(self, index: int) -> str:
        """Returns a row's location, such as "train.jsonl, line 3"."""
        return format_location(self._location_prefixes[index], self._location_numbers[index])

    def sample_answers(self, count: int) -> list[tuple[str, Any]]:
        """Returns the location and the answer of up to `count` evenly spaced rows."""
        answers = []
        for index in self._spread_indices(count):
            answer = self.answer(index)
            if answer is not None:
                answers.append((self.source(index), answer))
        return answers

    def check_answers(self, check: Callable[[Any], object]) -> None:
        """Calls `check` on each distinct answer. It raises ValueError for an unusable one."""
        for key, index in self.answers.items():
            # A short integer suits every reward, and a big file may have a million of them.
            if isinstance(key, str) and len(key) < 100 and key.isascii() and key.isdigit():
                continue
            try:
                check(key if isinstance(key, str) else self.answer(index))
            except ValueError as error:
                raise InputError(
                    f"{self.source(index)}: {error}. Mend the row, or choose another reward."
                ) from None

    @property
    def input_paths(self) -> list[ColumnPath]:
        """The columns that go into the prompt as text, apart from the prompt's own."""
        return self._builder.extra_paths

    @property
    def image_paths(self) -> list[ColumnPath]:
        """The columns of images."""
        return self._builder.image_paths

    @property
    def reply_paths(self) -> list[ColumnPath]:
        """The columns whose text is learned. RL has none."""
        return []

    @property
    def reward_only_columns(self) -> list[str]:
        """The columns of which nothing goes into the prompt, apart from the answer's."""
        paths = [self.prompt_path, self.answer_path, *self.input_paths, *self.image_paths]
        paths += self.reply_paths
        used = {normalize_name(path[0]) for path in paths if path}
        return [name for name in self.columns if normalize_name(name) not in used]

    def has_images(self, index: int) -> bool:
        return index in self._image_rows

    def list_folders(self, index: int) -> list[Path]:
        """Returns the folders in which a relative path in this row is looked up."""
        return [_find_data_folder(self._location_prefixes[index]), *self._folders]

    def fingerprint(self) -> str:
        """Identifies the prompts and answers, wherever their files are, for a resumed run."""
        return f"{len(self)} rows, hash {self._hash_columns(self.prompt_path, self.answer_path)}"

    def other_fingerprints(self) -> dict[str, str]:
        """Returns a hash of each other column that goes into the prompts."""
        return {format_path(path): self._hash_columns(path) for path in self._builder.extra_paths}

    def _add_row(self, prefix: str, number: int, row: object) -> int:
        """Validates and stores a row. Returns its prompt's length in characters."""
        index = len(self._rows)
        self._location_prefixes.append(prefix)
        self._location_numbers.append(number)
        if not isinstance(row, MAPPING_TYPES):
            raise InputError(
                f"{self.source(index)} is a {type(row).__name__}. "
                'A row is one object, such as {"prompt": "..."}.'
            )
        if index == 0:
            self._detect_columns(row)
        if not row.keys() <= self.columns.keys():
            if self.columns:
                self._check_no_better_prompt(row, index)
            self._register_new_columns(row)

        size, has_images = self._builder.validate_row(row, format_location(prefix, number))
        if has_images:
            self._image_rows.add(index)

        answer = get_column(row, self.answer_path)
        if answer is None and self.answer_path:
            self.unanswered.append(index)
        answer_key = answer if isinstance(answer, str) else (repr(answer),)
        self.answers.setdefault(answer_key, index)

        # A pickled row takes a fraction of the memory, and the garbage collector need not walk
        # it. The rows of an object that the caller passed are in memory anyway.
        is_callers_object = prefix.endswith("[")
        self._rows.append(row if is_callers_object else pickle.dumps(row))
        return size

    def _detect_columns(self, first_row: Row) -> None:
        first_chunk = self._first_chunk
        if first_chunk and first_chunk.prompt_path:
            prompt_path = first_chunk.prompt_path
            answer_path = first_chunk.answer_path
        else:
            prompt_path, answer_path = self._find_columns(first_row, self._settings, self.source(0))
        self.prompt_path = prompt_path
        self.answer_path = answer_path
        self._builder = self._make_builder(
            self._settings, self._tokenizer, prompt_path, answer_path
        )
        if first_chunk:
            self._register_new_columns(first_chunk.columns)

    def _check_no_better_prompt(self, row: Row, index: int) -> None:
        """The first row has decided on the columns, and it may have lacked its `prompt`."""
        chosen = format_path(self.prompt_path or ())
        if self._settings.prompt_key or normalize_name(chosen) == "prompt":
            return
        ignored = set(map(normalize_name, self._settings.ignored_columns))
        if "prompt" in set(map(normalize_name, row.keys() - self.columns.keys())) - ignored:
            raise InputError(
                f"{self.source(index)} has a column 'prompt', and the first row has only "
                f"{chosen!r}. Mend the first row, or choose one with data.prompt_key."
            )

    def _register_new_columns(self, row: Row) -> None:
        for name in row:
            if name not in self.columns:
                self._builder.register_column(name)
                self.columns[name] = None

    def _tokenize_longest(self, prompt_sizes: np.ndarray) -> dict[int, np.ndarray]:
        """Tokenizes the text rows that are most likely to be too long."""
        indices = sorted(set(select_longest(prompt_sizes)) - self._image_rows)
        if not indices:
            return {}
        return dict(zip(indices, self._tokenize(indices), strict=True))

    def _render(self, index: int) -> str:
        row = self.row(index)
        source = self.source(index)
        prompt = self._builder.build_prompt(row, source, for_tokenizer=True)
        options = self._builder.build_options(row, prompt, source)
        return render_prompt(prompt, self._tokenizer, source, options)

    def _tokenize(self, indices: list[int]) -> list[np.ndarray]:
        """Tokenizes text rows. A text far over the limit gets dummy ids, just over the limit."""
        texts = [self._render(index) for index in indices]
        is_huge = [is_far_over_limit(text, self._tokenizer, self._limit) for text in texts]
        texts = ["" if skip else text for text, skip in zip(texts, is_huge, strict=True)]
        arrays = []
        for index, skip, ids in zip(
            indices, is_huge, encode_prompts(texts, self._tokenizer), strict=True
        ):
            if skip:
                ids = [0] * max(1, self._limit + 1)
            self._validate_token_ids(ids, index)
            arrays.append(np.array(ids, np.int32))
        return arrays

    def _validate_token_ids(self, ids: list[int], index: int) -> None:
        if not ids:
            raise InputError(
                f"{self.source(index)}: the prompt has no tokens. Fill it in or remove the row."
            )
        if max(ids) >= self._vocab_size:
            raise InputError(
                f"{self.source(index)}: the prompt has token id {max(ids)}, and the model has "
                f"only {self._vocab_size} ids. Use the model's own tokenizer."
            )

    def _get_image_reader(self, index: int) -> ImageReader:
        if self._images is None:
            raise InputError(
                f"{self.source(index)}: it has images, and the model takes only text. "
                "To train without a column, name it in data.ignored_columns."
            )
        return self._images.reader

    def _load_image_row(self, index: int) -> tuple[TextOrChat, Prompt]:
        """Reads a row's images, which are never cached. Returns its messages and its tokens."""
        row = self.row(index)
        source = self.source(index)
        from deepspeed_rl.multimodal.image_sources import read_images
        from deepspeed_rl.tokenization.messages import collect_images

        folders = self.list_folders(index)
        try:
            reader = self._get_image_reader(index)
            messages = self._builder.build_prompt(row, source)
            assert isinstance(messages, list)
            messages = read_images(messages, reader, self._builder.get_column_images(row), folders)
            options = self._builder.build_options(row, messages, source)
            text = render_prompt(messages, self._tokenizer, source, options)
            images = collect_images(messages)
            (ids,) = encode_prompts([reader.expand_image_tokens(text, images)], self._tokenizer)
            return messages, reader.build_prompt(ids, images)
        except ValueError as error:
            message = str(error)
            if not message.startswith(source):
                message = f"{source}: {message.rstrip('.')}."
            raise InputError(message) from None

    def _build_too_long_error(self, index: int) -> InputError:
        if index in self._image_rows:
            _, tokenized = self._load_image_row(index)
            length = str(len(tokenized.token_ids))
            advice = "lower data.max_pixels"
        else:
            text = self._render(index)
            if is_far_over_limit(text, self._tokenizer, self._limit):
                length = f"over {self._limit}"
            else:
                length = str(len(encode_prompts([text], self._tokenizer)[0]))
            advice = 'set data.overlong to "skip"'
        return InputError(
            f"{self.source(index)}: {length} prompt tokens {self._limit_reason}, or {advice}."
        )

    def _spread_indices(self, count: int) -> range:
        return range(0, len(self), math.ceil(len(self) / count))

    def _hash_columns(self, *paths: ColumnPath | None) -> str:
        """Hashes these columns of evenly spaced rows. Runs store the result, so it is a format."""
        texts = []
        for index in self._spread_indices(FINGERPRINT_ROWS):
            row = self.row(index)
            values = [get_column(row, path) for path in paths]
            # Earlier runs hashed such a cell without its indentation.
            values = [
                value.lstrip(" ") if isinstance(value, Indented) else value for value in values
            ]
            texts.append(json.dumps(values, default=_to_stable_text))
        return f"{derive_seed(*texts):016x}"


def select_longest(sizes: np.ndarray) -> list[int]:
    """Returns the indices of the rows with the most characters, as many as start-up tokenizes."""
    longest_first = np.argsort(-sizes, kind="stable")[:EAGER_ROWS]
    count = 1 + np.searchsorted(sizes[longest_first].cumsum(), EAGER_CHARACTERS)
    return longest_first[:count].tolist()


@functools.lru_cache(maxsize=64)
def _find_data_folder(location_prefix: str) -> Path:
    return Path(location_prefix.rpartition(", ")[0]).parent


def _to_stable_text(value: object) -> str:
    """Returns the same text in every run, although a set's order and an address may differ."""
    if isinstance(value, set | frozenset):
        value = sorted(map(str, value))
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
