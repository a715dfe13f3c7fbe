"""Compares the text of each response with an answer. A GPU decodes the tokens to bytes itself."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels.last_number import (
    ByteTable,
    Number,
    _is_digit,
    match_triton,
    read_last_number,
    read_lone_number,
)
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.kernels.token_match import contains_pattern_triton

MatchMode = Literal["exact_match", "contains", "boxed", "gsm8k"]

BLOCK_SIZE = 1024
BOX_MARKER = b"\\boxed{"
GSM8K_MARKER = b"####"
# The kernels know only BOX_MARKER. These begin the other spellings of a box.
OTHER_BOX_MARKERS = (b"\\boxed ", b"\\fbox")
_ANY_BOX_MARKER = re.compile(rb"\\(?:boxed|fbox) *\{")

# As the answer for `boxed`, this matches a box that holds only digits. No real answer is empty.
ANY_DIGITS = b""

_SPACE = tl.constexpr(ord(" "))
_TAB = tl.constexpr(ord("\t"))
_NEWLINE = tl.constexpr(ord("\n"))
_CARRIAGE_RETURN = tl.constexpr(ord("\r"))
_BACKSLASH = tl.constexpr(ord("\\"))
_OPENING_BRACE = tl.constexpr(ord("{"))
_CLOSING_BRACE = tl.constexpr(ord("}"))


def find_last_box(text: bytes) -> bytes | None:
    r"""Returns what the last \boxed{...} or \fbox{...} holds, or None if it is missing or open."""
    return _find_last_plain_box(_ANY_BOX_MARKER.sub(lambda _: BOX_MARKER, text))


def _find_last_plain_box(text: bytes) -> bytes | None:
    r"""Returns what the last BOX_MARKER encloses. The escaped \{ and \} do not count as braces."""
    _, marker, rest = text.rpartition(BOX_MARKER)
    if not marker:
        return None
    depth = 1
    for brace in re.finditer(rb"(?<!\\)[{}]", rest):
        depth += 1 if brace[0] == b"{" else -1
        if depth == 0:
            return rest[: brace.start()]
    return None


def text_matches(mode: MatchMode, text: bytes, answer: bytes | Number) -> bool:
    """Returns True if the text matches the answer. This defines what the kernels compute.

    The answer is a `Number` for `gsm8k`. Otherwise it is stripped and not empty. `boxed` also
    takes a `Number`, which the box must hold alone, or ANY_DIGITS.
    """
    if mode == "gsm8k":
        _, marker, rest = text.rpartition(GSM8K_MARKER)
        first_line = rest.lstrip().partition(b"\n")[0]
        return bool(marker) and read_last_number(first_line) == answer
    if mode == "boxed":
        contents = (_find_last_plain_box(text) or b"").strip()
        if isinstance(answer, Number):
            return read_lone_number(contents) == answer
        return contents.isdigit() if answer == ANY_DIGITS else contents == answer
    if mode == "exact_match":
        return text.strip() == answer
    return isinstance(answer, bytes) and answer in text


@triton.jit
def _detokenize_kernel(
    TABLE_STARTS: tl.tensor,
    SIZES: tl.tensor,
    TEXT_ENDS: tl.tensor,
    DATA: tl.tensor,
    TEXT: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program copies the bytes of a block of one row's tokens from the table to the text."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_token = position < tokens
    index = row * tokens + position
    size = tl.load(SIZES + index, mask=is_token, other=0)
    source = DATA + tl.load(TABLE_STARTS + index, mask=is_token, other=0)
    target = TEXT + row * width + tl.load(TEXT_ENDS + index, mask=is_token, other=0) - size
    for i in range(0, tl.max(size, 0)):
        byte = tl.load(source + i, mask=i < size, other=0)
        tl.store(target + i, byte, mask=i < size)


@triton.jit
def _is_space(byte: tl.tensor) -> tl.tensor:
    return (byte == _SPACE) | ((byte >= _TAB) & (byte <= _CARRIAGE_RETURN))


@triton.jit
def _find_marker_end(
    text: tl.tensor,
    length: tl.tensor,
    MARKER: tl.constexpr,
    MARKER_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns where the last marker ends, or `length`. MARKER is a little-endian integer."""
    end = tl.full([], -1, tl.int32)
    for block_start in range(0, length, BLOCK):
        index = block_start + tl.arange(0, BLOCK)
        is_match = index + MARKER_SIZE <= length
        for i in tl.static_range(MARKER_SIZE):
            byte = tl.load(text + index + i, mask=is_match, other=0)
            is_match = is_match & (byte == ((MARKER >> (8 * i)) & 255))
        end = tl.maximum(end, tl.max(tl.where(is_match, index + MARKER_SIZE, -1), 0))
    return tl.where(end < 0, length, end)


@triton.jit
def _strip(text: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the bounds of `text[start:end]` without its leading and trailing white space."""
    new_start = end
    new_end = start
    for block_start in range(start, end, BLOCK):
        index = block_start + tl.arange(0, BLOCK)
        is_content = _is_space(tl.load(text + index, mask=index < end, other=_SPACE)) == 0
        new_start = tl.minimum(new_start, tl.min(tl.where(is_content, index, end), 0))
        new_end = tl.maximum(new_end, tl.max(tl.where(is_content, index + 1, start), 0))
    return new_start, tl.maximum(new_start, new_end)


@triton.jit
def _find_closing_brace(
    text: tl.tensor, start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the index of the brace that closes a box. If none does, the box counts as empty."""
    depth = tl.full([], 1, tl.int32)
    end = length
    for block_start in range(start, length, BLOCK):
        index = block_start + tl.arange(0, BLOCK)
        byte = tl.load(text + index, mask=index < length, other=0)
        is_escaped = tl.load(text + index - 1, mask=index < length, other=0) == _BACKSLASH
        change = (byte == _OPENING_BRACE).to(tl.int32) - (byte == _CLOSING_BRACE).to(tl.int32)
        change = tl.where(is_escaped, 0, change)
        is_closed = depth + tl.cumsum(change, 0) == 0
        end = tl.minimum(end, tl.min(tl.where(is_closed, index, length), 0))
        depth += tl.sum(change, 0)
    return tl.where(end < length, end, start)


@triton.jit
def _equals_kernel(
    TEXT: tl.tensor,
    LENGTHS: tl.tensor,
    ANSWERS: tl.tensor,
    ANSWER_LENGTHS: tl.tensor,
    OUT: tl.tensor,
    width: tl.tensor,
    answer_width: tl.tensor,
    MARKER: tl.constexpr,
    MARKER_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program compares one row with its answer.

    It compares the stripped text or, with a marker, the stripped contents of the last box.
    """
    row = tl.program_id(0).to(tl.int64)
    text = TEXT + row * width
    length = tl.load(LENGTHS + row)
    answer = ANSWERS + row * answer_width
    answer_length = tl.load(ANSWER_LENGTHS + row)
    start = tl.full([], 0, tl.int32)
    if MARKER_SIZE > 0:
        start = _find_marker_end(text, length, MARKER, MARKER_SIZE, BLOCK)
        length = _find_closing_brace(text, start, length, BLOCK)
    start, end = _strip(text, start, length, BLOCK)

    equal_count = tl.full([], 0, tl.int32)
    digit_count = tl.full([], 0, tl.int32)
    for block_start in range(start, end, BLOCK):
        index = block_start + tl.arange(0, BLOCK)
        is_compared = (index < end) & (index - start < answer_length)
        byte = tl.load(text + index, mask=index < end, other=0)
        digit_count += tl.sum(_is_digit(byte).to(tl.int32), 0)
        answer_byte = tl.load(answer + index - start, mask=is_compared, other=0)
        equal_count += tl.sum((is_compared & (byte == answer_byte)).to(tl.int32), 0)
    is_match = (end - start == answer_length) & (equal_count == answer_length)
    if MARKER_SIZE > 0:
        has_only_digits = (digit_count > 0) & (digit_count == end - start)
        is_match = tl.where(answer_length == 0, has_only_digits, is_match)
    tl.store(OUT + row, is_match.to(tl.float32))


@triton.jit
def _copy_answer_kernel(
    TEXT: tl.tensor,
    LENGTHS: tl.tensor,
    PARTS: tl.tensor,
    PART_LENGTHS: tl.tensor,
    width: tl.tensor,
    IS_BOX: tl.constexpr,
    MARKER: tl.constexpr,
    MARKER_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program copies what follows one row's last marker.

    That is the stripped contents of a box, or else the first line that is not blank.
    """
    row = tl.program_id(0).to(tl.int64)
    text = TEXT + row * width
    length = tl.load(LENGTHS + row)
    marker_end = _find_marker_end(text, length, MARKER, MARKER_SIZE, BLOCK)
    if IS_BOX:
        length = _find_closing_brace(text, marker_end, length, BLOCK)
    start, end = _strip(text, marker_end, length, BLOCK)
    for block_start in range(start, length, BLOCK):
        index = block_start + tl.arange(0, BLOCK)
        byte = tl.load(text + index, mask=index < length, other=0)
        if not IS_BOX:
            end = tl.minimum(end, tl.min(tl.where(byte == _NEWLINE, index, length), 0))
        tl.store(PARTS + row * width + index - start, byte, mask=index < length)
    tl.store(PART_LENGTHS + row, end - start)


def _locate_tokens(ids: Tensor, lengths: Tensor, table: ByteTable) -> tuple[Tensor, Tensor]:
    """Returns where each token's bytes start in the table, and how many it has."""
    is_in_table = (ids >= 0) & (ids < table.vocab_size)
    is_in_row = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
    has_bytes = is_in_table & is_in_row
    tokens = ids * has_bytes
    starts = table.offsets[tokens]
    sizes = (table.offsets[tokens + 1] - starts) * has_bytes
    return starts, sizes


def _pad_width(width: int) -> int:
    """Triton compiles a kernel again for a width that is not a multiple of 16."""
    return 16 * (1 + width // 16)


def _detokenize(ids: Tensor, lengths: Tensor, table: ByteTable) -> tuple[Tensor, Tensor]:
    """Returns the rows' bytes, right-padded, and the number of bytes in each row."""
    rows, tokens = ids.shape
    starts, sizes = _locate_tokens(ids, lengths, table)
    text_ends = sizes.cumsum(1, dtype=torch.int32)
    text_lengths = text_ends[:, -1].contiguous()
    width = _pad_width(int(text_lengths.max()))
    text = ids.new_empty(rows, width, dtype=torch.uint8)
    grid = (rows, triton.cdiv(tokens, BLOCK_SIZE))
    _detokenize_kernel[grid](
        starts, sizes, text_ends, table.data, text, tokens, width, BLOCK=BLOCK_SIZE
    )
    return text, text_lengths


def _match_numbers(
    mode: MatchMode, text: Tensor, text_lengths: Tensor, answers: Sequence[Number]
) -> Tensor:
    rows, width = text.shape
    is_box = mode == "boxed"
    marker = BOX_MARKER if is_box else GSM8K_MARKER
    parts = torch.empty_like(text)
    part_lengths = torch.empty_like(text_lengths)
    _copy_answer_kernel[(rows,)](
        text,
        text_lengths,
        parts,
        part_lengths,
        width,
        IS_BOX=is_box,
        MARKER=int.from_bytes(marker, "little"),
        MARKER_SIZE=len(marker),
        BLOCK=BLOCK_SIZE,
    )
    # The number kernel reads tokens, so it gets a vocabulary in which each byte is one.
    single_bytes = [bytes([byte]) for byte in range(256)]
    byte_vocabulary = ByteTable.from_pieces(single_bytes, text.device)
    return match_triton(parts.int(), part_lengths, byte_vocabulary, answers, alone=is_box)


def _upload_answers(answers: Sequence[bytes], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the answers' bytes, right-padded, and the number of bytes in each."""
    lengths = [len(answer) for answer in answers]
    strings = np.array(answers, dtype=f"S{_pad_width(max(lengths))}")
    padded = strings.view(np.uint8).reshape(len(answers), -1)
    return upload(padded, device, torch.uint8), upload(lengths, device, torch.int32)


def match_text_triton(
    mode: MatchMode,
    ids: Tensor,
    lengths: Tensor,
    table: ByteTable,
    answers: Sequence[bytes | Number],
) -> Tensor:
    text, text_lengths = _detokenize(ids, lengths, table)
    numbers = {row: answer for row, answer in enumerate(answers) if isinstance(answer, Number)}
    strings = {row: answer for row, answer in enumerate(answers) if isinstance(answer, bytes)}
    out = ids.new_empty(len(ids), dtype=torch.float32)
    if numbers:
        rows = upload(list(numbers), ids.device)
        out[rows] = _match_numbers(mode, text[rows], text_lengths[rows], list(numbers.values()))
    if strings:
        rows = upload(list(strings), ids.device)
        out[rows] = _match_strings(mode, text[rows], text_lengths[rows], list(strings.values()))
    return out


def _match_strings(
    mode: MatchMode, text: Tensor, text_lengths: Tensor, answers: Sequence[bytes]
) -> Tensor:
    answer_text, answer_lengths = _upload_answers(answers, text.device)
    if mode == "contains":
        return contains_pattern_triton(text, answer_text, text_lengths, answer_lengths)

    rows, width = text.shape
    marker = BOX_MARKER if mode == "boxed" else b""
    out = text.new_empty(rows, dtype=torch.float32)
    _equals_kernel[(rows,)](
        text,
        text_lengths,
        answer_text,
        answer_lengths,
        out,
        width,
        answer_text.shape[1],
        MARKER=int.from_bytes(marker, "little"),
        MARKER_SIZE=len(marker),
        BLOCK=BLOCK_SIZE,
    )
    return out


def _detokenize_on_host(ids: Tensor, lengths: Tensor, table: ByteTable) -> list[bytes]:
    data = table.data.cpu().numpy().tobytes()
    starts, sizes = _locate_tokens(ids, lengths, table)
    texts = []
    for row_starts, row_sizes in zip(starts.tolist(), sizes.tolist(), strict=True):
        spans = zip(row_starts, row_sizes, strict=True)
        texts.append(b"".join(data[start : start + size] for start, size in spans))
    return texts


def match_text_torch(
    mode: MatchMode,
    ids: Tensor,
    lengths: Tensor,
    table: ByteTable,
    answers: Sequence[bytes | Number],
) -> Tensor:
    texts = _detokenize_on_host(ids, lengths, table)
    scores = [text_matches(mode, text, answer) for text, answer in zip(texts, answers, strict=True)]
    return torch.tensor(scores, dtype=torch.float32, device=ids.device)


def match_text(
    mode: MatchMode,
    ids: Tensor,
    lengths: Tensor,
    table: ByteTable,
    answers: Sequence[bytes | Number],
) -> Tensor:
    """Returns [rows], with 1.0 where a row's text matches its answer in the given mode.

    `ids` is [rows, tokens], right-padded, and `lengths` is [rows]. An id that is not in the table
    has no bytes.
    """
    if ids.is_cuda and active_paths().reward_kernels and ids.numel():
        return match_text_triton(mode, ids, lengths, table, answers)
    return match_text_torch(mode, ids, lengths, table, answers)


def find_fragments_triton(
    ids: Tensor, lengths: Tensor, table: ByteTable, fragments: Sequence[bytes]
) -> Tensor:
    text, text_lengths = _detokenize(ids, lengths, table)
    patterns, pattern_lengths = _upload_answers(fragments, ids.device)
    return contains_pattern_triton(
        text, patterns, text_lengths, pattern_lengths, shares_patterns=True
    )


def find_fragments_torch(
    ids: Tensor, lengths: Tensor, table: ByteTable, fragments: Sequence[bytes]
) -> Tensor:
    texts = _detokenize_on_host(ids, lengths, table)
    found = [[fragment in text for fragment in fragments] for text in texts]
    return torch.tensor(found, dtype=torch.float32, device=ids.device)


def find_fragments(
    ids: Tensor, lengths: Tensor, table: ByteTable, fragments: Sequence[bytes]
) -> Tensor:
    """Returns [rows, fragments], with 1.0 where a row's text has a fragment. None may be empty."""
    if ids.is_cuda and active_paths().reward_kernels and ids.numel():
        return find_fragments_triton(ids, lengths, table, fragments)
    return find_fragments_torch(ids, lengths, table, fragments)
