"""Runs one program on one test, and decides whether it has passed."""

import itertools
import json
import marshal
import math
import re
from typing import Any, NamedTuple

from deepspeed_rl.rewards.code_names import (
    NODE_NAMES,
    TYPING_NAMES,
    find_global_names,
    find_implicit_definition,
    find_provided_names,
)
from deepspeed_rl.rewards.code_outputs import TOLERANCE, compare_output, quote_difference
from deepspeed_rl.rewards.code_programs import (
    complete_function,
    extract_program,
    guess_entry_point,
    is_function_body,
    wrap_if_needed,
)
from deepspeed_rl.rewards.code_runners import CANDIDATE
from deepspeed_rl.rewards.code_scripts import find_shared_definitions
from deepspeed_rl.rewards.code_tests import CallTest, CodeProblem, CodeTest, ScriptTest, StdinTest
from deepspeed_rl.sandbox.bubblewrap import Program, ProgramResult, Sandbox

_MAX_ERROR_CHARACTERS = 200

# LiveCodeBench's grader raises these limits, and solutions rely on it.
_RAISES_LIMITS = """\
__import__('sys').setrecursionlimit(50000)
getattr(__import__('sys'), 'set_int_max_str_digits', int)(0)"""

# A program that exits has not passed, although tests may end that way.
_IN_ONE_PROCESS = """\
exec({program.implicit!r}, vars(__import__('builtins')))
__import__('sys').modules.update(dict.fromkeys({modules!r}, __import__('__main__')))
try:
    __name__ = 'solution'
    exec(compile({program.source!r}, '<program>', 'exec'))
    __name__ = '__main__'
    exec(__import__('marshal').loads({code!r}))
except SystemExit as error:
    frames = __import__('traceback').walk_tb(error.__traceback__)
    assert '<program>' not in [frame.f_code.co_filename for frame, _ in frames]
    raise"""


class Verdict(NamedTuple):
    """The result of one test.

    Attributes:
        failure: Why the program failed, or "" if it passed.
        hit_limit: True if a limit of the sandbox stopped the program.
        passes_empty: True if an empty program was tried too, and passed.
    """

    failure: str
    hit_limit: bool
    passes_empty: bool


def build_program(reply: str, problem: CodeProblem, prompt: str = "") -> Program:
    """Returns the program in a reply, with what the problem lets it take for granted."""
    reads_stdin = any(isinstance(test, StdinTest) for test in problem.tests)
    source = extract_program(reply, problem.wanted_names - {CANDIDATE}, reads_stdin)
    if is_function_body(source) or not reads_stdin:
        source = complete_function(problem.starter_code or problem.preamble, source)
    if reads_stdin:
        # This path leads into /proc, which the sandbox lacks.
        source = re.sub(r"""(?<![\w.])open\((["'])/dev/stdin\1""", "open(0", source)
        source = wrap_if_needed(source)
    if CANDIDATE in problem.wanted_names:
        source += f"\n{CANDIDATE} = {guess_entry_point(source, prompt) or None}"
    return Program(source, problem.preamble, problem.unwritten, _write_implicit(source, problem))


def _write_implicit(source: str, problem: CodeProblem) -> str:
    """Returns statements for the names that a program uses, and need not define."""
    names = find_global_names(source)
    is_contest = problem.has_implicit_imports or "Solution" in names.defined
    statements = [_RAISES_LIMITS] if is_contest else []
    missing = names.free
    if missing:
        missing -= find_provided_names(problem.preamble)
    shared: dict[str, str] = {}
    for test in problem.tests if missing else ():
        if isinstance(test, ScriptTest):
            shared |= find_shared_definitions(test.source)
    for name in sorted(missing):
        if name in shared:
            statements.append(shared[name])
        elif is_contest or name in (*TYPING_NAMES, *NODE_NAMES):
            statements.append(find_implicit_definition(name))
    return "\n".join(statements)


async def run_test(
    sandbox: Sandbox, program: Program, test: CodeTest, tries_empty: bool = False
) -> Verdict:
    """Runs a test. With `tries_empty`, this also finds out whether an empty program passes it."""
    if isinstance(test, ScriptTest):
        return Verdict(*await sandbox.run_script_async(program, test.script, tries_empty))
    if isinstance(test, StdinTest):
        result = await sandbox.run_async(program, _normalize_line_ends(test.stdin))
        failure = _find_crash(result) or compare_output(result.stdout, test.expected, test.rules)
    else:
        result = await sandbox.run_async(program, call=test.call)
        failure = _find_crash(result) or _compare_result(result.report, test)
    return Verdict(failure, bool(result.limit), tries_empty and expects_nothing(test))


async def passes_in_one_process(sandbox: Sandbox, program: Program, test: ScriptTest) -> bool:
    """Runs a program in the tests' process. It could cheat there, so this must decide no score."""
    source = _IN_ONE_PROCESS.format(
        program=program, modules=test.script.program_modules, code=marshal.dumps(test.script.code)
    )
    code = compile(source, "<reference>", "exec", dont_inherit=True)
    script = test.script._replace(code=code, program_names=[], program_modules=[])
    return not (await sandbox.run_script_async(Program("", program.preamble), script)).failure


def expects_nothing(test: StdinTest | CallTest) -> bool:
    """Returns True if a program passes by printing nothing, or by returning None."""
    if isinstance(test, StdinTest):
        return not test.expected.split()
    return None in test.accepted


def _find_crash(result: ProgramResult) -> str:
    if result.limit or not result.status:
        return result.limit
    _, frame, rest = result.stderr.rpartition('\n  File "')
    lines = rest.strip().splitlines()[-1:]
    if frame:
        # The error follows the traceback's last frame, and its message may have several lines.
        lines = [*itertools.dropwhile(lambda line: line.startswith(" "), rest.splitlines()[1:])]
    error = " ".join(lines).strip()
    if len(error) > _MAX_ERROR_CHARACTERS:
        return f"{error[:_MAX_ERROR_CHARACTERS]}..."
    return error or f"it exited with status {result.status}"


def _normalize_line_ends(text: str) -> str:
    """Ends each line with a line feed, as a judge does. `input` would keep a carriage return."""
    text = text.replace("\r\n", "\n")
    return text + "\n" if text and not text.endswith("\n") else text


def _compare_result(report: bytes, test: CallTest) -> str:
    try:
        returned = json.loads(report)
        error = max(test.absolute_error or 0, TOLERANCE)
        if any(_is_same_value(returned, expected, error) for expected in test.accepted):
            return ""
        return f"it returned {quote_difference(returned, test.accepted[-1])}"
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        # The program can write any bytes to its report.
        return "it returned no value that can be read"
    except ValueError:
        # Python limits the digits of an integer that it reads or writes.
        return "the comparison met an integer with too many digits"


def _is_same_value(value: Any, expected: Any, error: float) -> bool:
    if isinstance(value, list) and isinstance(expected, list):
        pairs = zip(value, expected, strict=False)
        return len(value) == len(expected) and all(_is_same_value(*pair, error) for pair in pairs)
    if isinstance(value, dict) and isinstance(expected, dict):
        if value.keys() != expected.keys():
            return False
        return all(_is_same_value(value[key], expected[key], error) for key in expected)
    if type(expected) is float and type(value) in (int, float):
        try:
            is_close = math.isclose(value, expected, rel_tol=TOLERANCE, abs_tol=error)
        except OverflowError:
            # The value is an integer that no float can hold.
            return False
        return is_close or (math.isnan(value) and math.isnan(expected))
    if type(expected) is int and type(value) is float and math.isfinite(value):
        # A relative tolerance would accept a large integer that is off by one.
        return round(value) == expected and abs(value - expected) < error
    return value == expected
