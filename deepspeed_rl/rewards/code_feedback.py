"""The feedback of the reward `code`: the first test that a program fails, and its error."""

import ast
import functools
import re
from collections.abc import Sequence

from deepspeed_rl.rewards.code_runs import Verdict
from deepspeed_rl.rewards.code_syntax import walk_statements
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
        if isinstance(arguments, dict):
            # The program's signature decides whether these are keywords or one argument.
            return f"on this input to {name}:\n{_shorten(repr(arguments))}"
        return f"this call:\n{name}({_shorten(repr(arguments)[1:-1])})"
    match = _FAILING_LINE.match(failure)
    statement = _find_statement(test.source, int(match[1])) if match else ""
    return f"this test:\n{_shorten(statement)}" if statement else "the tests."


# The samples of a group often fail at the same line.
@functools.lru_cache(maxsize=8)
def _find_statement(source: str, line: int) -> str:
    """Returns the whole statement at a line, or only the line if it begins a block."""
    first = last = line
    for node in walk_statements(ast.parse(source, "<tests>")):
        if not isinstance(node, ast.stmt) or hasattr(node, "body") or isinstance(node, ast.Match):
            continue
        end = node.end_lineno or node.lineno
        if node.lineno <= line <= end:
            first = node.lineno
            last = end
    lines = re.split(r"\r\n?|\n", source)
    # The later lines keep their indentation, which may be part of a string.
    return "\n".join(lines[first - 1 : last]).strip()


def _shorten(text: str) -> str:
    if len(text) <= _MAX_QUOTED_CHARACTERS:
        return text
    return f"{text[:_MAX_QUOTED_CHARACTERS]}..."
