"""The feedback of the reward `code`: the first test that a program fails, and its error."""

import re
from collections.abc import Sequence

from deepspeed_rl.rewards.code_runs import Verdict
from deepspeed_rl.rewards.code_tests import CallTest, CodeTest, StdinTest

CANNOT_PARSE = "Python cannot parse it"

_MAX_QUOTED_CHARACTERS = 300
_FAILING_LINE = re.compile(r"\w+ at line (\d{1,9}) of the tests")
# An object's address differs from run to run, and so would whatever is trained on the text.
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def describe_verdicts(tests: Sequence[CodeTest], verdicts: Sequence[Verdict]) -> str:
    """`verdicts` are those of the first tests, in order."""
    for test, verdict in zip(tests, verdicts, strict=False):
        if verdict.failure == CANNOT_PARSE:
            return f"The program fails: {CANNOT_PARSE}."
        if verdict.failure:
            error = _shorten(_ADDRESS.sub("", verdict.failure))
            return f"The program fails {_describe_test(test, verdict.failure)}\nError: {error}"
    return "The program passes all tests."


def _describe_test(test: CodeTest, failure: str) -> str:
    if isinstance(test, StdinTest):
        return f"on this input:\n{_shorten(test.stdin).rstrip()}"
    if isinstance(test, CallTest):
        name, arguments = test.call
        listed = repr(arguments)[1:-1] if isinstance(arguments, list) else repr(arguments)
        return f"this call:\n{name}({_shorten(listed)})"
    match = _FAILING_LINE.match(failure)
    lines = test.source.split("\n")
    if match and 1 <= int(match[1]) <= len(lines):
        return f"this test:\n{_shorten(lines[int(match[1]) - 1].strip())}"
    return "the tests."


def _shorten(text: str) -> str:
    if len(text) <= _MAX_QUOTED_CHARACTERS:
        return text
    return f"{text[:_MAX_QUOTED_CHARACTERS]}..."
