"""Compares what a program prints with a test's output, by the rules that the problem states."""

import ast
import math
import re
from decimal import Decimal
from typing import NamedTuple

from deepspeed_rl.rewards.code_names import parse_source

TOLERANCE = 1e-6
_MAX_QUOTED_CHARACTERS = 60

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n\s*\n|\n(?=[-#`]|(?:Sample|Example|Input|Output)s?\b)")
_ALLOWS_ERROR = re.compile(
    r"\b(absolute|relative|precision)\s+(error|precision|accuracy|tolerance)"
    r"|\berror\s+(of\s+)?(at\s+most|less\s+than|up\s+to|within|(does|must|should)\s+not)"
    r"|\b(correct|valid|accepted) if\b.{0,40}\bdiffers? from"
    r"|\bwithin .{1,40} of the (actual|true|correct|exact|expected)\b"
    r"|\b(precision|(in)?accuracy|accurate to)\b(?=[^,;]{0,50}\b(10\W+|1e ?)- ?[1-9])",
    re.IGNORECASE,
)
_SPEAKS_OF_JUDGING = re.compile(r"\b(accept|correct\b)", re.IGNORECASE)
_SPEAKS_OF_PRECISION = re.compile(
    r"\b(precision|(in)?accura(te|cy)|tolerance|epsilon|(absolute|relative|an|the) errors?)\b"
    r"|\berrors? (of|is|up)\b|\b(differ|deviat|within).*(\b(10\W*|1e ?)- ?[1-9]|\b0\.0)"
    r"|\b(print|output)\b.*\b(at least|not? less than) \$?([12]|one|two)\$? (decimal|digits? af)",
    re.IGNORECASE,
)
# Pages write 10^{-4}, and lose more or less of that markup on their way into a data set.
_SMALL_NUMBER = re.compile(
    r"\b(?:10[\s^{($*]*(?:<sup>)?|1e ?)[-\N{MINUS SIGN}]\s*([1-9]\d?)\b|\b0\.(0*)1\b(?! ?%)",
    re.IGNORECASE,
)
# One or two digits describe a format, and as a bound they would pay wrong answers.
_ASKS_FOR_FEW_DIGITS = re.compile(
    r"\b(?:print|output)\b.*\b(?:at least|not? less than) \$?([3-5]|three|four|five)\$? "
    r"(?:decimal places|digits after)",
    re.IGNORECASE,
)
_NUMBER_WORDS = {"three": 3, "four": 4, "five": 5}
_INPUT_SECTION = re.compile(
    r"^[-#* ]*(Input|Constraints)( [Ff]ormat)?\b[-*: ]*\r?$.*?^(?=[-#* ]*Output\b)",
    re.MULTILINE | re.DOTALL,
)
_SPEAKS_OF_INPUT = re.compile(r"\b(input|given|guaranteed)\b", re.IGNORECASE)
_SPEAKS_OF_OUTPUT = re.compile(r"\b(print|output|display|answer|result)", re.IGNORECASE)
_FIXES_ZEROS = re.compile(r"\b(without|not?)\b[^.]{0,30}\btrailing (zero|0)", re.IGNORECASE)
_FIXES_DIGITS = re.compile(
    r"\b(truncate|round|exactly)[^.]{0,60}(decimal (places|digits)|digits after)", re.IGNORECASE
)
_LEAVES_DIGITS_OPEN = re.compile(
    r"\b(errors?|precision|accuracy|accurate(ly)? (to|up|within)|tolerance|differs?"
    r"|(at least|up to) \S+ (decimal|digits))\b",
    re.IGNORECASE,
)
# These words also describe inputs, and "in any case" also means "whatever happens".
_ALLOWS_ANY_CASE = re.compile(
    r"\b(print|output|answer|display|yes\b|no\b|judge|letter can)((?!\bif\b).){0,200}"
    r"(\b(any|arbitrary|either|whatever) (letter |\(.*\) )?(case|register)\b|case.insensitive"
    r"|\bin (upper|lower) ?(case)? or (in )?(upper|lower))"
    r"|^(the )?letter case (does not|doesn't) matter|\(case.insensitive\)|(?-i:\byEs\b)",
    re.IGNORECASE,
)
_NEEDS_CHECKER = re.compile(
    r"(?<!not )(?<!n't )\b(print|output|return|find) (any(one)?|an arbitrary one)\b"
    r"(?! (letter|extra))"
    r"|\b(print|output|return|display)((?!\bif\b).){0,80}"
    r"\b(in (any|(an )?arbitrary) order|any (one )?of them)"
    r"|\bany (one )?of them (will be|is) (accepted|acceptable|considered)"
    r"|\b(this is an interactive (problem|task)|this problem is interactive)",
    re.IGNORECASE,
)
_FORGETS_ORDER = ("sorted", "set", "frozenset", "Counter")
_INTEGER = re.compile(r"[-+]?\d+")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE][-+]))([eE][-+]?\d{1,3})?")


class OutputRules(NamedTuple):
    """How far a program's output may differ from the expected one.

    Attributes:
        absolute_error: How far a decimal may be from the expected one.
        relative_error: The same, as a share of the larger one. Either bound is enough.
        has_real_answers: True if an expected 60 stands for a real number, so 60.0 is right too.
        ignores_case: True if yes and no may be in any case.
        compares_text: True if 1.50 is not 1.5.
    """

    absolute_error: float = TOLERANCE
    relative_error: float = TOLERANCE
    has_real_answers: bool = False
    ignores_case: bool = False
    compares_text: bool = False


def read_output_rules(statement: str) -> OutputRules:
    """Returns the rules in a problem's statement, where contests say what their judge accepts."""
    sentences = _split_sentences(statement)
    rules = OutputRules(ignores_case=any(map(_ALLOWS_ANY_CASE.search, sentences)))
    if digits := _find_bound(sentences):
        error = 10.0**-digits
        is_relative = re.search(r"\b[Rr]elative\b", statement)
        relative_error = error if is_relative else min(error, TOLERANCE)
        return rules._replace(
            absolute_error=error, relative_error=relative_error, has_real_answers=True
        )
    about_output = _drop_input_format(statement)
    if _LEAVES_DIGITS_OPEN.search(about_output):
        return rules
    if _FIXES_ZEROS.search(about_output):
        return rules._replace(compares_text=True)
    if _FIXES_DIGITS.search(about_output):
        return rules._replace(absolute_error=0.0, relative_error=0.0)
    return rules


def read_result_error(statement: str) -> float | None:
    """Returns the error that a statement allows in a function's result, if it states one."""
    # In other sentences, an error may be what the function computes.
    digits = _find_bound([*filter(_SPEAKS_OF_JUDGING.search, _split_sentences(statement))])
    return 10.0**-digits if digits else None


def find_precision(statement: str) -> str:
    """Returns a statement's first sentence about precision or error, or ""."""
    return next(filter(_SPEAKS_OF_PRECISION.search, _split_sentences(statement)), "")


def find_need_for_checker(statement: str) -> str:
    """Returns the words by which a statement allows other outputs than the stored one, or ""."""
    match = next(filter(None, map(_NEEDS_CHECKER.search, _split_sentences(statement))), None)
    return match[0] if match else ""


def accepts_several_results(scripts: list[str]) -> bool:
    """Returns True if the scripts sort or look up results, and none insists on one order."""
    nodes = [node for tree in map(parse_source, scripts) if tree for node in ast.walk(tree)]
    unordered_names = {
        ast.unparse(node.targets[0])
        for node in nodes
        if isinstance(node, ast.Assign) and _get_callee(node.value) in _FORGETS_ORDER
    }
    accepts = False
    for node in nodes:
        sides: list[ast.expr] = []
        if isinstance(node, ast.Assert):
            parts = [part for part in ast.walk(node.test) if isinstance(part, ast.Compare)]
            accepts |= any(isinstance(part.ops[0], ast.In) for part in parts)
            if isinstance(node.test, ast.Compare) and isinstance(node.test.ops[0], ast.Eq):
                sides = [node.test.left, *node.test.comparators]
        elif isinstance(node, ast.Call):
            accepts |= _get_callee(node) in ("assertCountEqual", "assertIn")
            if _get_callee(node) in ("assertEqual", "assertListEqual", "assertSetEqual"):
                sides = node.args[:2]
        callees = set(map(_get_callee, sides))
        if callees - {"", *_FORGETS_ORDER}:
            if any(isinstance(side, ast.List) and len(side.elts) > 1 for side in sides):
                return False
        elif callees - {""} or unordered_names.intersection(map(ast.unparse, sides)):
            accepts = True
    return accepts


def compare_output(output: str, expected: str, rules: OutputRules) -> str:
    """Returns why the output is wrong, or "" if it is right."""
    words = output.split()
    expected_words = expected.split()
    num_right = 0
    for word, wanted in zip(words, expected_words, strict=False):
        if word != wanted and not _is_same_word(word, wanted, rules):
            break
        num_right += 1
    if num_right == len(words) == len(expected_words):
        return ""
    if not num_right or max(len(repr(output)), len(repr(expected))) <= _MAX_QUOTED_CHARACTERS:
        return f"it printed {quote_difference(output, expected)}"
    rests = (" ".join(each[num_right:]) for each in (words, expected_words))
    return f"from word {num_right + 1} on, it printed {quote_difference(*rests)}"


def quote_difference(value: object, expected: object) -> str:
    """Returns "a instead of b". Long values are cut around the first place where they differ."""
    texts = [repr(value), repr(expected)]
    start = 0
    if max(map(len, texts)) > _MAX_QUOTED_CHARACTERS:
        pairs = enumerate(zip(*texts, strict=False))
        first = next((index for index, (a, b) in pairs if a != b), min(map(len, texts)))
        start = max(0, first - _MAX_QUOTED_CHARACTERS // 2)
    end = start + _MAX_QUOTED_CHARACTERS
    return " instead of ".join(
        ("..." if start else "") + text[start:end] + ("..." if text[end:] else "") for text in texts
    )


def _split_sentences(statement: str) -> list[str]:
    return [" ".join(sentence.split()) for sentence in _SENTENCE_END.split(statement)]


def _drop_input_format(statement: str) -> str:
    """Returns a statement without what it says of the input, whose numbers have digits too."""
    return " ".join(
        sentence
        for sentence in _split_sentences(_INPUT_SECTION.sub("", statement, count=1))
        if _SPEAKS_OF_OUTPUT.search(sentence) or not _SPEAKS_OF_INPUT.search(sentence)
    )


def _get_callee(node: ast.expr) -> str:
    """Returns the name of the function or method that an expression calls, or ""."""
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _find_bound(sentences: list[str]) -> int:
    """Returns n if the sentences allow an error of 10^-n, and otherwise 0."""
    for sentence in sentences:
        if allows := _ALLOWS_ERROR.search(sentence):
            # A number in another sentence may be a constraint or an example.
            bound = _SMALL_NUMBER.search(sentence, allows.end()) or _SMALL_NUMBER.search(sentence)
            if bound:
                return int(bound[1]) if bound[1] else len(bound[2]) + 1
    if not any(map(_ALLOWS_ERROR.search, sentences)):
        for match in filter(None, map(_ASKS_FOR_FEW_DIGITS.search, sentences)):
            return _NUMBER_WORDS.get(match[1].lower()) or int(match[1])
    return 0


def _is_same_word(word: str, expected: str, rules: OutputRules) -> bool:
    if expected.lower() in ("yes", "no"):
        return rules.ignores_case and word.lower() == expected.lower()
    if _INTEGER.fullmatch(expected):
        # Two integers may be counts or indices, which a relative tolerance must not blur.
        is_comparable = rules.has_real_answers and _DECIMAL.fullmatch(word)
    else:
        is_number = _DECIMAL.fullmatch(word) or _INTEGER.fullmatch(word)
        is_comparable = is_number and _DECIMAL.fullmatch(expected)
    if rules.compares_text or not is_comparable:
        return False
    if not rules.absolute_error:
        return Decimal(word) == Decimal(expected)
    last_digit = 10.0 ** -len(expected.partition(".")[2])
    if rules.absolute_error < min(last_digit, TOLERANCE):
        # The stored output has too few digits for so tight a bound.
        rules = OutputRules()
    return math.isclose(
        float(word), float(expected), rel_tol=rules.relative_error, abs_tol=rules.absolute_error
    )
