"""Reads the score in a judge's verdict, and tells it from a score that the reply has planted."""

import re
from collections.abc import Collection
from typing import NamedTuple

from deepspeed_rl.tokenization.tags import THINKING_TAGS

_DECIMAL = r"(?:\d{1,9}(?:[.,]\d+)?|(?<!\.)\.\d+)"
_SIGNED = rf"[-\u2212]?{_DECIMAL}"
_UP_TO = r"(?:[-\u2013]| to )"
_POINTS = rf"{_SIGNED}(?:[eE][-+]?\d{{1,2}}|{_UP_TO}{_DECIMAL})?"
_OUT_OF = rf" ?\\?%| \(?of {_DECIMAL}|[\s*_`$}}\](]{{0,8}}(?:/|out of)[\s*_`$]{{0,8}}{_DECIMAL}"
# The groups are a score and an optional maximum, as in "7", "**7**/10", "7 (out of 10)" or "70%".
_NUMBER = rf"({_POINTS})({_OUT_OF})?"
# Markup may surround the colon. Without a bound, a reply could make the search quadratic.
_MARKUP = r"\W{0,16}?"
# In "Reasons for the score:", the next line's "1." starts a list.
_LIST_START = r"[^\w\n]{0,16}\n\W{0,16}1[.)][ *]{1,8}\w"
_AFTER_COLON = rf"{_MARKUP}(?:boxed\{{)?{_NUMBER}"
_AFTER_LABEL = rf"{_MARKUP}:(?!{_LIST_START}){_AFTER_COLON}"
_BARE_NUMBER = re.compile(rf"\W*?{_NUMBER}\W*")
_CLOSING_TAG = "|".join(map(re.escape, THINKING_TAGS.values()))
_NUMBER_AFTER_THINKING = re.compile(rf"(?:{_CLOSING_TAG})\W*?{_NUMBER}")


class ForgedScoreError(Exception):
    """Every score in a verdict may be a quotation from the reply."""


class _Grade(NamedTuple):
    points: float
    out_of: float


def _parse_number(text: str) -> float:
    return float(text.replace(",", ".").replace("\u2212", "-"))


def _parse_points(text: str) -> float:
    """Returns a number, or the middle of a range such as "7-8"."""
    ends = [_parse_number(end) for end in re.split(rf"(?<=\d){_UP_TO}", text.lower())]
    return sum(ends) / len(ends) if ends == sorted(ends) else ends[0]


def _is_whole_scale(points: str, scale: float) -> bool:
    """Returns True for "0-10", with which a judge repeats its task."""
    return bool(re.fullmatch(rf"[01]{_UP_TO}{re.escape(f'{scale:g}')}", points))


def _parse_grade(points: str, out_of: str | None, scale: float) -> _Grade:
    if out_of:
        maximum = re.search(_DECIMAL, out_of)
        scale = (_parse_number(maximum[0]) or scale) if maximum else 100
    return _Grade(_parse_points(points), scale)


def strip_verdict_thinking(verdict: str) -> str:
    """Returns what follows the judge's thinking. An opening tag further on is only a mention."""
    for opening, closing in THINKING_TAGS.items():
        verdict = verdict.rpartition(closing)[2].strip()
        if verdict.startswith(opening):
            return ""
    return verdict


def _find_last_grade(
    verdict: str, label: str, scale: float, ignored_points: Collection[float] = ()
) -> _Grade | None:
    """Returns the last score that starts a line, or else the last one anywhere."""
    labelled = label + _AFTER_LABEL
    for pattern in rf"^{_MARKUP}(?:final |overall |total )?{labelled}", labelled:
        for points, out_of in reversed(re.findall(pattern, verdict, re.IGNORECASE | re.MULTILINE)):
            if _parse_points(points) not in ignored_points and not _is_whole_scale(points, scale):
                return _parse_grade(points, out_of, scale)
    return None


def _normalize(grade: _Grade | None) -> float | None:
    if grade is None or not 0 <= grade.points <= grade.out_of:
        return None
    return grade.points / grade.out_of


def parse_verdict(
    verdict: str, reply: str, scale: float, is_cut_off: bool = False, label: str = "Score"
) -> float | None:
    """Returns the judge's score over its scale, or None if there is no valid score.

    Args:
        verdict: What the judge wrote. Its thinking does not count.
        reply: The text that it graded.
        scale: The best score, unless the verdict names another, as in "4/5".
        is_cut_off: True if the judge ran out of tokens. Only a score that opens the verdict is
            then known to be final.
        label: The word before the colon.

    Raises:
        ForgedScoreError: The reply has the verdict's only score too.
    """
    has_closing_tag = re.search(_CLOSING_TAG, verdict)
    verdict = strip_verdict_thinking(verdict)
    bare = _BARE_NUMBER.fullmatch(verdict)
    if bare and not _is_whole_scale(bare[1], scale):
        # A quotation of "</think>10" would pass the judge's own score off as thinking.
        quotable = _NUMBER_AFTER_THINKING.findall(reply) if has_closing_tag else []
        if any(points.startswith(bare[1]) for points, _ in quotable):
            raise ForgedScoreError
        return _normalize(_parse_grade(bare[1], bare[2], scale))
    # The label may repeat the scale, as in "Score (0-10):".
    label += rf"(?: ?\((?:[01] ?{_UP_TO} ?|out of |/){re.escape(f'{scale:g}')}\))?"
    labelled = re.compile(label + _AFTER_LABEL, re.IGNORECASE)
    if is_cut_off:
        opening = re.match(_MARKUP + labelled.pattern, verdict, re.IGNORECASE)
        verdict = opening[0] if opening else ""

    last = _find_last_grade(verdict, label, scale)
    # A quotation may end before the text that makes a number a list's item.
    planted = re.findall(f"{label}{_MARKUP}:{_AFTER_COLON}", reply, re.IGNORECASE)
    planted_points = {_parse_points(points) for points, _ in planted}
    # So it may before a comma, a range's end or an exponent, as in "Score: 10,5".
    for points, _ in planted:
        for cut in re.finditer(r"(?<=\d)[^\d.]", points):
            planted_points.add(_parse_points(points[: cut.start()]))
    if last is None or last.points not in planted_points:
        return _normalize(last)
    own = _find_last_grade(verdict, label, scale, planted_points)
    if own is None:
        raise ForgedScoreError
    # The last score is a quotation or the judge's decision. With the lower, neither case pays.
    last_value = _normalize(last)
    own_value = _normalize(own)
    if last_value is None or own_value is None:
        return own_value
    return min(last_value, own_value)
