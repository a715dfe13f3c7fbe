"""The built-in rewards, as functions with TRL's signature.

Each takes a batch of `completions` and returns one score for each. A completion is a text or a list
of chat messages. `answer` holds one reference answer for each completion. Other keywords, such as
the data's other columns, are ignored.
"""

import re
import string
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from deepspeed_rl.kernels.last_number import Number, read_last_number, read_lone_number
from deepspeed_rl.kernels.text_match import MatchMode, find_last_box, text_matches
from deepspeed_rl.kernels.token_match import contains_pattern
from deepspeed_rl.plugins import import_extra
from deepspeed_rl.rewards.answers import (
    extract_final_answer,
    extract_formula,
    parse_answer_number,
    parse_kernel_answer,
    read_stored_number,
    strip_math_delimiters,
)
from deepspeed_rl.rewards.formulas import (
    box_holds_answer,
    is_misleading,
    read_last_fraction,
    to_fraction,
)
from deepspeed_rl.rewards.replies import find_tagged_answer, strip_thinking
from deepspeed_rl.rewards.symbolic import is_equivalent
from deepspeed_rl.rewards.units import remove_unit_exponent

Completions = Sequence[str | Sequence[Mapping[str, Any]]]

_NO_TAGS = r"(?:(?!</?(?:think|answer)>).)*"
_THINK_THEN_ANSWER = re.compile(
    rf"\s*<think>{_NO_TAGS}</think>\s*<answer>{_NO_TAGS}</answer>\s*", re.DOTALL
)
# This matches a word that is followed by a space and is not a LaTeX command.
_PROSE_WORD = re.compile(r"(?<![\\\w])[A-Za-z]{2,}:? ")
_ANSWER_LINE = re.compile(r"\banswer(?:\**:| is\b:?)(.*)", re.IGNORECASE)
# A word that scales a number belongs to the formula.
_WORD_OUTSIDE_FORMULA = re.compile(r"(?<![\\A-Za-z{])(?!thousand|[mb]illion)[A-Za-z]{3,}")


def _get_texts(completions: Completions) -> list[str]:
    texts = []
    for completion in completions:
        if isinstance(completion, str):
            texts.append(completion)
        else:
            texts.append(completion[-1]["content"] or "")
    return texts


def _extract_scored_text(text: str, reward_name: str) -> str:
    """Returns the part of a reply that a reward reads, which is what follows the thinking.

    <answer> tags count as a box or a ####, so their content is rewritten in the reward's own form.
    """
    text = strip_thinking(text)
    tagged = find_tagged_answer(text)
    if tagged is None or reward_name == "contains":
        return text
    if reward_name == "boxed":
        if find_last_box(text.encode(errors="replace")):
            return text
        return f"\\boxed{{{strip_math_delimiters(tagged.strip())}}}"
    if reward_name == "gsm8k":
        if "####" in text:
            return text
        return f"#### {tagged}"
    return tagged


def _find_box(text: str) -> str:
    return (find_last_box(text.encode(errors="replace")) or b"").decode()


def _read_final_value(text: str) -> Number | Fraction | None:
    last = read_last_number(text.encode(errors="replace"))
    if last is None:
        text = remove_unit_exponent(text)
        last = read_last_number(text.encode(errors="replace"))
    return read_last_fraction(text) if last is None else last


def _ends_with_number(text: str, number: Number) -> bool:
    last = _read_final_value(text)
    return last == (number if isinstance(last, Number) else to_fraction(number))


def read_given_answer(text: str, reward_name: str) -> str:
    """Returns what a reward takes for a reply's answer, or "" if it finds none."""
    if reward_name in ("boxed", "math"):
        text = _box_answer_line(text) if reward_name == "math" else text
        return _find_box(_extract_scored_text(text, "boxed")).strip()
    text = _extract_scored_text(text, reward_name)
    if reward_name == "exact_match":
        return text.strip()
    if reward_name == "gsm8k":
        _, marker, rest = text.rpartition("####")
        text = rest.lstrip(string.whitespace).partition("\n")[0] if marker else ""
    number = _read_final_value(text)
    if isinstance(number, Number):
        digits = b".".join(filter(None, (number.whole or b"0", number.fraction))).decode()
        return f"-{digits}" if number.negative else digits
    return "" if number is None else str(number)


def _is_exact_match(text: str, answer: object) -> bool:
    reply = text.encode(errors="replace").strip()
    if reply == extract_final_answer(answer, "exact_match"):
        return True
    number = read_stored_number(answer)
    # Python writes some floats with an exponent.
    return number is not None and (read_lone_number(reply) == number or text.strip() == str(answer))


def _matches_answer(mode: MatchMode, text: str, answer: object) -> bool:
    kernel_answer = parse_kernel_answer(mode, answer)
    scored_text = _extract_scored_text(text, mode)
    if mode == "exact_match":
        # The reference answer may have tags too.
        return _is_exact_match(scored_text, answer) or _is_exact_match(text, answer)
    if mode == "gsm8k":
        _, marker, rest = scored_text.rpartition("####")
        line = rest.lstrip(string.whitespace).partition("\n")[0]
        return bool(marker) and _ends_with_number(line, parse_answer_number(answer, mode))
    if mode == "contains":
        return text_matches(mode, scored_text.encode(errors="replace"), kernel_answer)
    box = _find_box(scored_text)
    if text_matches(mode, f"\\boxed{{{box} }}".encode(), kernel_answer):
        return True
    # The second form keeps an answer's scientific notation.
    formulas = {extract_formula(answer), extract_final_answer(answer).decode()}
    return any(box_holds_answer(box, formula) for formula in formulas)


def _score_matches(
    mode: MatchMode, completions: Completions, answers: Sequence[object]
) -> list[float]:
    pairs = zip(_get_texts(completions), answers, strict=True)
    return [float(_matches_answer(mode, text, answer)) for text, answer in pairs]


def last_number(completions: Completions, answer: Sequence[object], **_: object) -> list[float]:
    """Scores 1.0 if a completion's last number equals its answer."""
    scores = []
    for text, reference in zip(_get_texts(completions), answer, strict=True):
        scored_text = _extract_scored_text(text, "last_number")
        scores.append(float(_ends_with_number(scored_text, parse_answer_number(reference))))
    return scores


def gsm8k(completions: Completions, answer: Sequence[object], **_: object) -> list[float]:
    """Scores like `last_number`, but reads only the line after a completion's last ####."""
    return _score_matches("gsm8k", completions, answer)


def exact_match(completions: Completions, answer: Sequence[object], **_: object) -> list[float]:
    """Scores 1.0 if a completion equals its answer, ignoring ASCII white space around it.

    An answer that is a number rather than text is compared by its value.
    """
    return _score_matches("exact_match", completions, answer)


def contains(completions: Completions, answer: Sequence[object], **_: object) -> list[float]:
    """Scores 1.0 if the answer's text occurs in the completion."""
    return _score_matches("contains", completions, answer)


def boxed(completions: Completions, answer: Sequence[object], **_: object) -> list[float]:
    """Scores 1.0 if a completion's last \\boxed{...} holds its answer, ignoring space and markup.

    A number is compared by its value. A unit or a leading "x =" may be missing on either side.
    """
    return _score_matches("boxed", completions, answer)


def _extract_math_text(text: str) -> str:
    """Returns the text for math-verify. <answer> tags may hold either a sentence or bare LaTeX."""
    scored_text = _extract_scored_text(text, "math")
    if "\\boxed" not in strip_thinking(text) and _PROSE_WORD.search(scored_text):
        return scored_text
    return _extract_scored_text(text, "boxed")


def _box_answer_line(text: str) -> str:
    """Boxes the formula of a last line such as "Answer: 2x + 1", where math-verify would read 2."""
    reply = strip_thinking(text).rstrip()
    match = _ANSWER_LINE.search(reply.rpartition("\n")[2])
    if not match or re.search(r"\\boxed|\\fbox|<answer>", reply):
        return text
    formula = strip_math_delimiters(match[1].replace("**", "").strip())
    formula = re.sub(r"^(?:`(.+)`|\*(.+)\*|<(.+)>)$", r"\1\2\3", formula)
    if not formula or _WORD_OUTSIDE_FORMULA.search(formula):
        return text
    # In a sentence, an exclamation mark, an emoji or a remark in brackets is no part of a number.
    formula = re.sub(r"^(-?[\d.,]*\d)(?:[^\w\\%°]+| \([\d\s+*/-]+\))$", r"\1", formula)
    return f"\\boxed{{{formula}}}"


def math(completions: Completions, answer: Sequence[object], **_: object) -> list[float]:
    """Scores like `boxed`, and also accepts symbolic equality.

    This uses math-verify, which works only in a process's main thread.
    """
    math_verify = import_extra("math_verify", "math", "The reward 'math'")
    texts = [_box_answer_line(text) for text in _get_texts(completions)]
    scores = boxed(texts, answer)
    for index, text in enumerate(texts):
        if scores[index]:
            continue
        formula = strip_math_delimiters(extract_final_answer(answer[index]).decode())
        if is_misleading(_find_box(_extract_scored_text(text, "boxed")), formula):
            continue
        scores[index] = float(is_equivalent(math_verify, _extract_math_text(text), formula))
    return scores


def format(completions: Completions, **_: object) -> list[float]:
    """Scores 1.0 for one <think>...</think>, one <answer>...</answer> and only white space else."""
    return [float(bool(_THINK_THEN_ANSWER.fullmatch(text))) for text in _get_texts(completions)]


def length_penalty(
    completions: Completions,
    completion_ids: Sequence[Sequence[int]] | None = None,
    max_length: int = 256,
    **_: object,
) -> list[float]:
    """Scores -length / max_length, down to -1.

    The length is in tokens or, without `completion_ids`, in words.
    """
    if completion_ids:
        lengths = [len(token_ids) for token_ids in completion_ids]
    else:
        lengths = [len(text.split()) for text in _get_texts(completions)]
    return [-min(1.0, length / max_length) for length in lengths]


def repetition_penalty(completions: Completions, ngram_size: int = 3, **_: object) -> list[float]:
    """Scores minus the fraction of a completion's word n-grams that repeat an earlier one."""
    scores = []
    for text in _get_texts(completions):
        words = text.lower().split()
        starts = range(len(words) - ngram_size + 1)
        ngrams = [tuple(words[start : start + ngram_size]) for start in starts]
        if ngrams:
            scores.append(len(set(ngrams)) / len(ngrams) - 1)
        else:
            scores.append(0.0)
    return scores


def _count_tokens_before_eos(token_ids: Tensor, eos_ids: Tensor) -> Tensor:
    """Returns the number of tokens in each row before its first EOS or negative id, as [rows]."""
    is_end = (token_ids[:, :, None] == eos_ids).any(2) | (token_ids < 0)
    return (is_end.cumsum(1) == 0).sum(1)


def gpu_reward_simple(
    ids: Tensor, gt_ids: Tensor | Sequence[int], eos_token_id: int | Sequence[int] | None
) -> Tensor:
    """Scores 1.0 if the answer's tokens occur consecutively before the response's first EOS.

    Args:
        ids: The responses, [rows, tokens], or one response, [tokens].
        gt_ids: One answer for all rows, [tokens], or one for each, [rows, tokens], right-padded
            with EOS or a negative id. An empty answer scores 0.0.
        eos_token_id: One EOS id, several, or None.

    Returns:
        The scores on the device of `ids`: [rows], or a scalar for one response.
    """
    answers = torch.as_tensor(gt_ids, dtype=torch.int64, device=ids.device)
    responses = torch.atleast_2d(ids)
    if ids.dim() not in (1, 2) or answers.shape[:-1] not in ((), (1,), (len(responses),)):
        raise ValueError(
            f"ids {tuple(ids.shape)} and gt_ids {tuple(answers.shape)} must be [rows, tokens] or "
            "[tokens]"
        )
    if eos_token_id is None:
        eos_token_id = []
    eos_ids = torch.as_tensor(eos_token_id, dtype=torch.int64, device=ids.device).flatten()
    answers = torch.atleast_2d(answers).expand(len(responses), -1)
    response_lengths = _count_tokens_before_eos(responses, eos_ids)
    answer_lengths = _count_tokens_before_eos(answers, eos_ids)
    scores = contains_pattern(responses, answers, response_lengths, answer_lengths)
    return scores.view(ids.shape[:-1])
