"""Compares the last number in each response with an answer, without decoding on the host.

Both implementations read the text backwards from its last digit. So the decimals come first, then
the whole part, then a currency symbol, and last the sign.

The whole part may be grouped: 1,200,000 and 1{,}200{,}000 and 1 200 000 and 12,00,000 and 1.200.000
are equal. A comma marks decimals only where it can be no separator and no list: in 3{,}5 and 0,125
and 1.200,50.

A minus with a space after it is a sign only where a value begins, as in "x = - 5". Elsewhere it is
a subtraction, a dash or a list's bullet.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.selection import active_paths

# A longer number equals no answer.
MAX_CHARACTERS = 120
# The kernel reads this many bytes: the number, and what may stand before it.
WINDOW_SIZE = 256
BLOCK_SIZE = 256


def _list_spellings(*commands: str) -> list[str]:
    """LaTeX ignores a space on either side of a command."""
    return ["".join(parts) for parts in itertools.product(("", " "), commands, ("", " "))]


# These may stand between groups of digits. One number has separators of only one of the kinds.
# A comma with a visible space after it is not among them, because it separates a list's items.
COMMA_SEPARATORS = (
    ",",
    *_list_spellings("{,}", r",\!", r",\\!", r"{,}\!", r"\!,\!", r"\text{,}", r"\mathord{,}"),
    *_list_spellings(r"\!,", r", \!", r",\!\!", r"{,}\,", r"\mathrm{,}"),
)
SPACE_SEPARATORS = (
    *" \u00a0\u2007\u2009\u200a\u202f'\u2019_~",
    "&nbsp;",
    "&thinsp;",
    *_list_spellings(
        r"\,", r"\\,", r"\;", r"\:", r"\!", "\\ ", r"{\,}", r"\thinspace", r"\text{ }"
    ),
    *_list_spellings(r"\,\,", r"\>"),
)
# Every separator is shorter than this many bytes.
_SEPARATOR_WIDTH = 16


def _join_reversed(separators: Sequence[str]) -> bytes:
    alternatives = [re.escape(separator.encode()[::-1]) for separator in separators]
    return b"(?:%s)" % b"|".join(alternatives)


_COMMAS = _join_reversed(COMMA_SEPARATORS)
_SPACES = _join_reversed(SPACE_SEPARATORS)
# The leading group is not the end of another number, as the 5 is in 2.5,100.
_GROUPS_END = rb"(?!\d|[.,]\d)"
_THOUSANDS = rb"(?:\d{3}%s)+\d{1,3}" + _GROUPS_END
# In India, all groups but the last have two digits.
_LAKHS = rb"\d{3}%s(?:\d\d%s)+\d{1,2}" % (_COMMAS, _COMMAS) + _GROUPS_END
_PARTS = {
    b"minus": _join_reversed("-\u2212\u2013"),
    b"comma": _COMMAS,
    b"space": _SPACES,
    b"spaced": _THOUSANDS % _SPACES,
    b"dotted": _THOUSANDS % rb"\.",
    b"grouped": b"|".join((_LAKHS, _THOUSANDS % _COMMAS, _THOUSANDS % _SPACES)),
}
# This matches reversed UTF-8, so the bytes of a wide character are reversed too.
_REVERSED_NUMBER = re.compile(
    rb"""
    (?P<digits>
        (?P<comma_fraction>
            \d{3} (?= %(comma)s 0 (?!\d) )
          | (?! \d{3}\D ) \d+ (?= (?=\}) %(comma)s \d | %(comma)s (?:%(spaced)s|%(dotted)s) )
        )
        %(comma)s (?=\d) (?P<comma_whole> %(grouped)s | %(dotted)s | \d+ )
      | (?P<dotted_whole> \d{3}\. %(dotted)s )
      | (?:
            (?P<fraction> \d{1,3} (?:%(space)s\d{3})+ | \d+ )
            (?: \}\.\{ | \. (?![A-Za-z.]) )       # A point after a letter or a point is no decimal.
        )?
        (?P<whole> %(grouped)s | \d* )
    )
    (?: \$\\? | \xac\x82\xe2 | [\xa3\xa5]\xc2 )?  # A dollar, euro, pound or yen may intervene.
    (?P<sign>
        %(minus)s (?![0-9A-Za-z)%%])              # This is no subtraction, range or hyphen.
      | [ ] %(minus)s (?= \$ | [ ]? (?: [=:({\0] | \Z ) | [ ]si[ ] )
    )?
    """
    % _PARTS,
    re.VERBOSE,
)
# This matches what stands before a denominator or an exponent, reversed: 3/4, {3}{4}, 3^4, 3^{4}.
# LaTeX needs no braces around one digit, so it also matches in \frac34, \frac3{4} and \frac{3}4.
_REVERSED_OPERATOR = re.compile(rb"(?:/|\{\}|[{}])\d|\{?\^| ?carf")

_NO_SEPARATOR = tl.constexpr(0)
_COMMA_KIND = tl.constexpr(1)
_SPACE_KIND = tl.constexpr(2)
_POINT_KIND = tl.constexpr(3)

_ZERO = tl.constexpr(ord("0"))
_NINE = tl.constexpr(ord("9"))
_LOWER_A = tl.constexpr(ord("a"))
_LOWER_Z = tl.constexpr(ord("z"))
_POINT = tl.constexpr(ord("."))
_COMMA = tl.constexpr(ord(","))
_HYPHEN = tl.constexpr(ord("-"))
_DOLLAR = tl.constexpr(ord("$"))
_BACKSLASH = tl.constexpr(ord("\\"))
_CLOSING_PARENTHESIS = tl.constexpr(ord(")"))
_OPENING_PARENTHESIS = tl.constexpr(ord("("))
_SPACE = tl.constexpr(ord(" "))
_PERCENT = tl.constexpr(ord("%"))
_EQUALS = tl.constexpr(ord("="))
_COLON = tl.constexpr(ord(":"))
_LOWER_I = tl.constexpr(ord("i"))
_LOWER_S = tl.constexpr(ord("s"))
_SLASH = tl.constexpr(ord("/"))
_CARET = tl.constexpr(ord("^"))
_OPENING_BRACE = tl.constexpr(ord("{"))
_CLOSING_BRACE = tl.constexpr(ord("}"))
# The lowest byte is the last letter.
_FRAC = tl.constexpr(int.from_bytes(b"frac", "big"))
_WIDTH = tl.constexpr(_SEPARATOR_WIDTH)
# The table of separators has this many rows, which is a power of two.
_TABLE_ROWS = tl.constexpr(128)


class Number(NamedTuple):
    """A number's ASCII digits before and after the point.

    Equal values are equal tuples: there are no leading or trailing zeros, and no negative zero.
    """

    negative: bool
    whole: bytes
    fraction: bytes


class NumberMatch(NamedTuple):
    """A number in a text.

    Attributes:
        number: Its value.
        digits: The bytes of the text that hold its digits, its separators and its point.
        is_alone: True if the text has nothing else, apart from a sign and a currency symbol.
        is_operand: True for a denominator or an exponent, which is only a part of a value.
    """

    number: Number
    digits: slice
    is_alone: bool
    is_operand: bool


class ByteTable(NamedTuple):
    """Holds the bytes of every token on a device.

    Attributes:
        data: The bytes of all tokens, one token after another.
        offsets: [vocab_size + 1]. Token i is `data[offsets[i]:offsets[i + 1]]`.
        last_digit: [vocab_size]. The index in `data` of each token's last digit, or -1.
    """

    data: Tensor
    offsets: Tensor
    last_digit: Tensor

    @classmethod
    def from_pieces(cls, pieces: Sequence[bytes], device: torch.device) -> "ByteTable":
        """Builds the table from the bytes of each token, in the order of their ids."""
        # The extra byte keeps the array from being empty.
        data = np.frombuffer(b"".join(pieces) + b" ", np.uint8).copy()
        offsets = np.cumsum([0, *map(len, pieces)], dtype=np.int32)
        is_digit = (data >= ord("0")) & (data <= ord("9"))
        digit_indices = np.where(is_digit, np.arange(len(data), dtype=np.int32), -1)
        last_digit_before = np.concatenate(([-1], np.maximum.accumulate(digit_indices)))
        last_digit = last_digit_before[offsets[1:]]
        last_digit = np.where(last_digit >= offsets[:-1], last_digit, -1).astype(np.int32)
        return cls(
            data=upload(data, device, torch.uint8),
            offsets=upload(offsets, device, torch.int32),
            last_digit=upload(last_digit, device, torch.int32),
        )

    @property
    def vocab_size(self) -> int:
        return len(self.last_digit)


def find_last_number(text: bytes) -> NumberMatch | None:
    """Finds the last number in UTF-8 text. Returns None if there is none or it is too long."""
    reversed_text = text[::-1]
    last_digit = re.search(rb"\d", reversed_text)
    if not last_digit:
        return None
    start = last_digit.start()
    match = _REVERSED_NUMBER.match(reversed_text, start, start + WINDOW_SIZE)
    if not match or len(match["digits"]) > MAX_CHARACTERS:
        return None
    whole = _keep_digits(match["comma_whole"] or match["dotted_whole"] or match["whole"])
    fraction = _keep_digits(match["comma_fraction"] or match["fraction"] or b"")
    whole = whole[::-1].lstrip(b"0")
    fraction = fraction[::-1].rstrip(b"0")
    is_negative = bool(match["sign"] and (whole or fraction))
    return NumberMatch(
        Number(is_negative, whole, fraction),
        digits=slice(len(text) - match.end("digits"), len(text) - start),
        is_alone=len(match[0]) == len(text),
        is_operand=bool(_REVERSED_OPERATOR.match(reversed_text, match.end())),
    )


def _keep_digits(text: bytes) -> bytes:
    return re.sub(rb"\D", b"", text)


def read_last_number(text: bytes) -> Number | None:
    """Returns the last number in UTF-8 text, unless it is too long or only a part of a value."""
    match = find_last_number(text)
    return match.number if match and not match.is_operand else None


def read_lone_number(text: bytes) -> Number | None:
    """Returns the number that UTF-8 text consists of, or None if it is anything else."""
    match = find_last_number(text)
    return match.number if match and match.is_alone else None


@triton.jit
def _is_digit(byte: tl.tensor) -> tl.tensor:
    return (byte >= _ZERO) & (byte <= _NINE)


@triton.jit
def _is_letter(byte: tl.tensor) -> tl.tensor:
    lowercase = byte | 32
    return (lowercase >= _LOWER_A) & (lowercase <= _LOWER_Z)


@triton.jit
def _get_byte(text: tl.tensor, index: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Returns `text[index]`, since Triton cannot index a block."""
    return tl.sum(tl.where(tl.arange(0, WINDOW) == index, text, 0), 0)


@triton.jit
def _count_consecutive(condition: tl.tensor, start: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Returns for how many consecutive bytes from `start` on the condition holds."""
    index = tl.arange(0, WINDOW)
    return tl.min(tl.where(condition | (index < start), WINDOW, index), 0) - start


@triton.jit
def _read_backwards(
    ids: tl.tensor,
    length: tl.tensor,
    DATA: tl.tensor,
    OFFSETS: tl.tensor,
    LAST_DIGIT: tl.tensor,
    vocab_size: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the row's bytes from its last digit backwards, padded with zeros."""
    last_position = tl.full([], -1, tl.int32)
    for block_start in range(0, length, BLOCK):
        positions = block_start + tl.arange(0, BLOCK)
        tokens = tl.load(ids + positions, mask=positions < length, other=-1)
        digit = tl.load(LAST_DIGIT + tokens, mask=(tokens >= 0) & (tokens < vocab_size), other=-1)
        last_position = tl.maximum(last_position, tl.max(tl.where(digit >= 0, positions, -1), 0))

    index = tl.arange(0, WINDOW)
    text = tl.zeros([WINDOW], tl.int32)
    position = last_position
    filled = tl.full([], 0, tl.int32)
    while (position >= 0) & (filled < WINDOW):
        token = tl.load(ids + position)
        if (token >= 0) & (token < vocab_size):
            digit_end = tl.load(LAST_DIGIT + token) + 1
            token_end = tl.load(OFFSETS + token + 1)
            end = tl.where(position == last_position, digit_end, token_end)
            size = end - tl.load(OFFSETS + token)
            is_in_token = (index >= filled) & (index < filled + size)
            source = DATA + (end - 1 + filled - index)
            text += tl.load(source, mask=is_in_token, other=0).to(tl.int32)
            filled += size
        position -= 1
    return text


@triton.jit
def _read_separator(
    text: tl.tensor, start: tl.tensor, SEPARATORS: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """Returns the kind of the separator from `start` to the next digit, and that digit's index."""
    size = _count_consecutive(_is_digit(text) == 0, start, WINDOW)
    column = tl.arange(0, _WIDTH)
    is_source = tl.arange(0, WINDOW)[None, :] == start + column[:, None]
    gap = tl.sum(tl.where(is_source, text[None, :], 0), 1)
    gap = tl.where(column < size, gap, _ZERO)

    rows = SEPARATORS + tl.arange(0, _TABLE_ROWS) * (_WIDTH + 1)
    spellings = tl.load(rows[:, None] + column[None, :]).to(tl.int32)
    is_equal = tl.sum((spellings != gap[None, :]).to(tl.int32), 1) == 0
    kinds = tl.load(rows + _WIDTH).to(tl.int32)
    return tl.max(tl.where(is_equal, kinds, _NO_SEPARATOR), 0), start + size


@triton.jit
def _parse_whole(
    text: tl.tensor, start: tl.tensor, SEPARATORS: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """Returns where the whole part at `start` ends, its kind of separator, and how many it has."""
    is_digit = _is_digit(text)
    end = start + _count_consecutive(is_digit, start, WINDOW)
    kind, group_start = _read_separator(text, end, SEPARATORS, WINDOW)
    is_lakhs = (kind == _COMMA_KIND) & (_count_consecutive(is_digit, group_start, WINDOW) == 2)
    group_size = tl.where(is_lakhs, 2, 3)

    count = tl.full([], 0, tl.int32)
    groups_read = tl.full([], 0, tl.int32)
    continues = (end - start == 3) & (kind != _NO_SEPARATOR)
    while continues:
        size = _count_consecutive(is_digit, group_start, WINDOW)
        group_end = group_start + size
        groups_read += 1
        mark = _get_byte(text, group_end, WINDOW)
        is_mark = (mark == _POINT) | (mark == _COMMA)
        ends_another = is_mark & _is_digit(_get_byte(text, group_end + 1, WINDOW))
        can_lead = (size > 0) & (size <= group_size) & (ends_another == 0)
        end = tl.where(can_lead, group_end, end)
        count = tl.where(can_lead, groups_read, count)
        next_kind, group_start = _read_separator(text, group_end, SEPARATORS, WINDOW)
        continues = (size == group_size) & (next_kind == kind)
    return end, tl.where(count > 0, kind, _NO_SEPARATOR), count


@triton.jit
def _find_point(
    text: tl.tensor, last_group_size: tl.tensor, SEPARATORS: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """Returns the last index of the decimal point or {.}, or -1. Spaces may group the decimals."""
    index = last_group_size
    kind, group_start = _read_separator(text, index, SEPARATORS, WINDOW)
    continues = (last_group_size <= 3) & (kind == _SPACE_KIND)
    while continues:
        is_group = _count_consecutive(_is_digit(text), group_start, WINDOW) == 3
        index = tl.where(is_group, group_start + 3, index)
        kind, group_start = _read_separator(text, index, SEPARATORS, WINDOW)
        continues = is_group & (kind == _SPACE_KIND)
    before = _get_byte(text, index + 1, WINDOW)
    is_decimal = (before != _POINT) & (_is_letter(before) == 0)
    mark = _get_byte(text, index, WINDOW)
    is_braced = (mark == _CLOSING_BRACE) & (_get_byte(text, index + 2, WINDOW) == _OPENING_BRACE)
    point = tl.where((mark == _POINT) & is_decimal, index, -1)
    return tl.where(is_braced & (before == _POINT), index + 2, point)


@triton.jit
def _parse_digits(text: tl.tensor, SEPARATORS: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Returns where the number ends in the reversed text, and the power of ten of each digit."""
    is_digit = _is_digit(text)
    last_size = _count_consecutive(is_digit, 0, WINDOW)
    last_kind, rest_start = _read_separator(text, last_size, SEPARATORS, WINDOW)

    # The first reading has a decimal point, or no decimals.
    units_index = _find_point(text, last_size, SEPARATORS, WINDOW) + 1
    end, kind, _ = _parse_whole(text, units_index, SEPARATORS, WINDOW)
    plain_end = units_index + _count_consecutive(is_digit, units_index, WINDOW)
    end = tl.where(kind == _POINT_KIND, plain_end, end)

    # The other two depend on what precedes the last group: 1.200.000, and a decimal comma.
    rest_end, rest_kind, _ = _parse_whole(text, rest_start, SEPARATORS, WINDOW)
    is_dotted = (last_size == 3) & (last_kind == _POINT_KIND) & (rest_kind == _POINT_KIND)
    is_below_one = (rest_end == rest_start + 1) & (_get_byte(text, rest_start, WINDOW) == _ZERO)
    is_braced = _get_byte(text, last_size, WINDOW) == _CLOSING_BRACE
    is_no_list = is_braced | (rest_kind == _SPACE_KIND) | (rest_kind == _POINT_KIND)
    has_comma = (last_kind == _COMMA_KIND) & tl.where(last_size == 3, is_below_one, is_no_list)
    units_index = tl.where(has_comma, rest_start, tl.where(is_dotted, 0, units_index))
    end = tl.where(has_comma | is_dotted, rest_end, end)

    decimal_count = tl.sum((is_digit & (tl.arange(0, WINDOW) < units_index)).to(tl.int32), 0)
    return end, tl.cumsum(is_digit.to(tl.int32), 0) - 1 - decimal_count


@triton.jit
def _begins_value(text: tl.tensor, start: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Returns True if the reversed text ends at `start`, or has one of $=:({ or "is" there."""
    first = _get_byte(text, start, WINDOW)
    second = _get_byte(text, start + 1, WINDOW)
    mark = tl.where(first == _SPACE, second, first)
    is_bracket = (mark == _OPENING_PARENTHESIS) | (mark == _OPENING_BRACE)
    is_mark = is_bracket | (mark == _EQUALS) | (mark == _COLON) | (mark == 0)
    is_word = (first == _SPACE) & (_get_byte(text, start + 3, WINDOW) == _SPACE)
    is_verb = is_word & (second == _LOWER_S) & (_get_byte(text, start + 2, WINDOW) == _LOWER_I)
    return (first == _DOLLAR) | is_mark | is_verb


@triton.jit
def _parse_sign(text: tl.tensor, end: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Reads the currency symbol and the minus sign that the reversed text may have at `end`.

    Returns True if there is a minus sign, and the index after both.
    """
    first = _get_byte(text, end, WINDOW)
    second = _get_byte(text, end + 1, WINDOW)
    third = _get_byte(text, end + 2, WINDOW)
    is_euro = (first == 0xAC) & (second == 0x82) & (third == 0xE2)
    is_pound_or_yen = ((first == 0xA3) | (first == 0xA5)) & (second == 0xC2)
    is_dollar = first == _DOLLAR
    has_two_bytes = is_pound_or_yen | (is_dollar & (second == _BACKSLASH))
    sign_index = end + tl.where(is_euro, 3, tl.where(has_two_bytes, 2, is_dollar.to(tl.int32)))

    is_spaced = _get_byte(text, sign_index, WINDOW) == _SPACE
    minus_index = sign_index + is_spaced.to(tl.int32)
    first = _get_byte(text, minus_index, WINDOW)
    second = _get_byte(text, minus_index + 1, WINDOW)
    third = _get_byte(text, minus_index + 2, WINDOW)
    is_unicode_minus = (first == 0x92) & (second == 0x88)
    is_en_dash = (first == 0x93) & (second == 0x80)
    is_wide = (is_unicode_minus | is_en_dash) & (third == 0xE2)
    sign_end = minus_index + tl.where(is_wide, 3, 1)
    before_sign = _get_byte(text, sign_end, WINDOW)
    is_alphanumeric = _is_digit(before_sign) | _is_letter(before_sign)
    ends_value = is_alphanumeric | (before_sign == _CLOSING_PARENTHESIS) | (before_sign == _PERCENT)
    is_sign = tl.where(is_spaced, _begins_value(text, sign_end, WINDOW), ends_value == 0)
    is_negative = (is_wide | (first == _HYPHEN)) & is_sign
    return is_negative, tl.where(is_negative, sign_end, sign_index)


@triton.jit
def _is_operand(text: tl.tensor, end: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Returns True if `_REVERSED_OPERATOR` matches the reversed text at `end`."""
    first = _get_byte(text, end, WINDOW)
    second = _get_byte(text, end + 1, WINDOW)
    third = _get_byte(text, end + 2, WINDOW)
    is_braced = first == _OPENING_BRACE
    is_divider = (first == _SLASH) | is_braced | (first == _CLOSING_BRACE)
    follows_divider = is_divider & _is_digit(second)
    follows_numerator = is_braced & (second == _CLOSING_BRACE) & _is_digit(third)
    is_exponent = (first == _CARET) | (is_braced & (second == _CARET))
    offset = tl.arange(0, WINDOW) - end - (first == _SPACE).to(tl.int32)
    letter = (tl.full([WINDOW], _FRAC, tl.int32) >> ((offset & 3) * 8)) & 0xFF
    follows_frac = tl.sum(((offset >= 0) & (offset < 4) & (text == letter)).to(tl.int32), 0) == 4
    return follows_divider | follows_numerator | is_exponent | follows_frac


@triton.jit
def _last_number_kernel(
    IDS: tl.tensor,
    LENGTHS: tl.tensor,
    DATA: tl.tensor,
    OFFSETS: tl.tensor,
    LAST_DIGIT: tl.tensor,
    SEPARATORS: tl.tensor,
    ANSWERS: tl.tensor,
    OUT: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    ALONE: tl.constexpr,
    MAX_LENGTH: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has one row. `_encode_answer` describes its row of ANSWERS."""
    row = tl.program_id(0).to(tl.int64)
    ids = IDS + row * width
    length = tl.load(LENGTHS + row).to(tl.int32)
    text = _read_backwards(ids, length, DATA, OFFSETS, LAST_DIGIT, vocab_size, WINDOW, BLOCK)
    end, exponent = _parse_digits(text, SEPARATORS, WINDOW)
    is_negative, sign_end = _parse_sign(text, end, WINDOW)

    # Two numbers are equal if they have the same non-zero digits at the same powers of ten.
    answer = ANSWERS + row * 2 * WINDOW
    is_nonzero = _is_digit(text) & (tl.arange(0, WINDOW) < end) & (text != _ZERO)
    answer_digits = tl.load(answer + WINDOW + exponent, mask=is_nonzero, other=0).to(tl.int32)
    nonzero_count = tl.sum(is_nonzero.to(tl.int32), 0)
    equal_count = tl.sum((is_nonzero & (answer_digits == text)).to(tl.int32), 0)
    has_same_digits = (equal_count == nonzero_count) & (nonzero_count == tl.load(answer + 1))
    has_same_sign = (nonzero_count == 0) | (is_negative == (tl.load(answer) != 0))
    has_number = _is_digit(_get_byte(text, 0, WINDOW)) & (end <= MAX_LENGTH)
    has_number = has_number & (_is_operand(text, sign_end, WINDOW) == 0)
    if ALONE:
        has_number = has_number & (sign_end == length)
    tl.store(OUT + row, (has_same_digits & has_same_sign & has_number).to(tl.float32))


def _encode_answer(number: Number) -> bytes:
    """Returns the sign, the count of non-zero digits, and then the digits.

    The digit for 10**e is at the index WINDOW_SIZE + e.
    """
    nonzero_count = len((number.whole + number.fraction).replace(b"0", b""))
    fraction = number.fraction[::-1].rjust(WINDOW_SIZE - 2, b"0")
    whole = number.whole[::-1].ljust(WINDOW_SIZE, b"0")
    return bytes((number.negative, nonzero_count)) + fraction + whole


@functools.cache
def _encode_separators() -> bytes:
    """Returns a row for each separator: its bytes reversed and padded with "0", then its kind."""
    kinds = dict.fromkeys(COMMA_SEPARATORS, _COMMA_KIND.value)
    kinds |= dict.fromkeys(SPACE_SEPARATORS, _SPACE_KIND.value)
    kinds["."] = _POINT_KIND.value
    table = b""
    for separator, kind in kinds.items():
        table += separator.encode()[::-1].ljust(_SEPARATOR_WIDTH, b"0") + bytes([kind])
    return table + bytes((_TABLE_ROWS.value - len(kinds)) * (_SEPARATOR_WIDTH + 1))


def _upload_bytes(data: bytes, device: torch.device) -> Tensor:
    return upload(np.frombuffer(bytearray(data), np.uint8), device, torch.uint8)


def match_triton(
    ids: Tensor, lengths: Tensor, table: ByteTable, answers: Sequence[Number], alone: bool = False
) -> Tensor:
    """With `alone`, a row must hold nothing but the number, and each token must be one byte."""
    rows, width = ids.shape
    out = ids.new_empty(rows, dtype=torch.float32)
    _last_number_kernel[(rows,)](
        ids.contiguous(),
        lengths.contiguous(),
        table.data,
        table.offsets,
        table.last_digit,
        _upload_bytes(_encode_separators(), ids.device),
        _upload_bytes(b"".join(map(_encode_answer, answers)), ids.device),
        out,
        width,
        table.vocab_size,
        ALONE=alone,
        MAX_LENGTH=MAX_CHARACTERS,
        WINDOW=WINDOW_SIZE,
        BLOCK=BLOCK_SIZE,
    )
    return out


def _decode_row(ids: Tensor, table: ByteTable) -> bytes:
    tokens = ids[(ids >= 0) & (ids < table.vocab_size)]
    ends = table.offsets[tokens + 1]
    sizes = ends - table.offsets[tokens]
    # A byte's index in the table is its index in the text, plus its token's shift.
    shifts = (ends - sizes.cumsum(0)).repeat_interleave(sizes)
    indices = shifts + torch.arange(len(shifts), device=ids.device)
    return table.data[indices].cpu().numpy().tobytes()


def match_torch(
    ids: Tensor, lengths: Tensor, table: ByteTable, answers: Sequence[Number]
) -> Tensor:
    scores = []
    for row, length, answer in zip(ids, lengths.tolist(), answers, strict=True):
        text = _decode_row(row[:length], table)
        scores.append(read_last_number(text) == answer)
    return torch.tensor(scores, dtype=torch.float32, device=ids.device)


def match_last_number(
    ids: Tensor, lengths: Tensor, table: ByteTable, answers: Sequence[Number]
) -> Tensor:
    """Returns [rows], with 1.0 where the last number in a row's text equals its answer.

    `ids` is [rows, tokens], right-padded, and `lengths` is [rows]. An id that is not in the table
    has no bytes.
    """
    if ids.is_cuda and active_paths().reward_kernels and ids.numel():
        return match_triton(ids, lengths, table, answers)
    return match_torch(ids, lengths, table, answers)
