"""The reward `code`, which runs a reply's program against its row's tests in the sandbox."""

import asyncio
import collections
import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from deepspeed_rl.concurrency.threads import run_coroutine_sync
from deepspeed_rl.errors import InputError, first_line, printable, warn_once
from deepspeed_rl.rewards.code_feedback import CANNOT_PARSE, describe_verdicts
from deepspeed_rl.rewards.code_runs import (
    Verdict,
    build_program,
    expects_nothing,
    passes_in_one_process,
    run_test,
)
from deepspeed_rl.rewards.code_tests import (
    TEST_COLUMNS,
    CodeProblem,
    CodeTest,
    ScriptTest,
    read_code_problem,
    read_reference_solution,
)
from deepspeed_rl.rewards.code_verdicts import checks_anything
from deepspeed_rl.rewards.replies import decode_full_reply
from deepspeed_rl.rewards.scorer import Sample, Score, Scorer, ScoringInputError, UnusableTaskError
from deepspeed_rl.sandbox.bubblewrap import Program, Sandbox, SandboxError
from deepspeed_rl.tokenization.vocabulary import Vocabulary
from deepspeed_rl.types import Task

_logger = logging.getLogger("deepspeed_rl")
_Result = TypeVar("_Result")

# A row may have hundreds of tests, and the start must be quick.
_MAX_REFERENCE_TESTS = 4
_NUM_RETRIES = 2
# A failing group may hold only wrong programs, which reveal nothing about the row's tests.
_MAX_DIAGNOSES = 4
_MAX_SHOWN_FAILURES = 3
_UNPARSABLE = (RecursionError, MemoryError, ValueError)
_PASS_TRIVIAL = "an empty program passes them, or they only compare the program's own results"
_ADVICE_TO_SKIP = 'To skip such rows, give the reward code "args": {"unusable": "skip"}.'


class CodeScorer(Scorer):
    """Scores a reply by the tests that its program passes.

    A row is only used if its tests fail an empty program, whose functions do nothing, and expect
    some value of their own.

    Args:
        vocabulary: Decodes the replies.
        sandbox: Runs the programs.
        score: "all" gives 1 only if every test passes. "share" gives the fraction that pass.
        max_tests: Only this many of a row's tests are run. None runs all of them.
        unusable: What to do if the check at the start finds a row that cannot be used. One that
            is found later is always skipped.
    """

    name = "code"
    overlaps_decoding = True

    def __init__(
        self,
        vocabulary: Vocabulary,
        sandbox: Sandbox,
        score: Literal["all", "share"] = "all",
        max_tests: int | None = None,
        unusable: Literal["refuse", "skip"] = "refuse",
    ) -> None:
        if max_tests is not None and max_tests < 1:
            raise InputError(f"The reward code's max_tests must be at least 1; got {max_tests}.")
        self._vocabulary = vocabulary
        self._sandbox = sandbox
        self._gives_partial_credit = score == "share"
        self._max_tests = max_tests
        self._refuses_unusable = unusable == "refuse"
        # Says by the digest of each script that was tried whether an empty program passes it.
        self._passes_empty: dict[bytes, bool] = {}
        # Says why a solution fails a script, and whether it passes that in one process.
        self._reference_failures: dict[bytes, tuple[str, bool]] = {}
        # These know a row by the digest of its scripts.
        self._num_diagnoses: collections.Counter[bytes] = collections.Counter()
        self._one_process_rows: set[bytes] = set()
        self._has_warned_of_checker = False
        self._has_warned_of_precision = False
        sandbox.check()

    def check_columns(self, columns: Collection[str], has_answers: bool, source: str) -> None:
        if set(columns).isdisjoint(TEST_COLUMNS):
            raise InputError(
                f"{source} has no tests, which the reward code needs in one of: "
                f"{', '.join(TEST_COLUMNS)}."
            )

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Tries the rows' tests on an empty program, and on the rows' own solutions."""
        try:
            run_coroutine_sync(self._check_tasks(tasks))
        except SandboxError as error:
            raise _build_sandbox_error(error) from None

    async def score_async(self, samples: Sequence[Sample]) -> list[Score]:
        groups = itertools.groupby(samples, key=lambda sample: id(sample.task))
        try:
            results = await asyncio.gather(*(self._score_group(list(group)) for _, group in groups))
        except SandboxError as error:
            raise _build_sandbox_error(error) from None
        return [score for scores in results for score in scores]

    async def _check_tasks(self, tasks: Sequence[Task]) -> None:
        results = await asyncio.gather(*map(self._check_task, tasks), return_exceptions=True)
        unusable = []
        failures = []
        for task, result in zip(tasks, results, strict=True):
            if isinstance(result, UnusableTaskError):
                unusable.append(str(result))
            elif isinstance(result, BaseException):
                raise result
            elif result:
                failures.append(f"{task.source}: {result}")

        if unusable:
            message = f"{unusable[0]} {len(unusable)} of {len(tasks)} rows tried cannot be used."
            if len(unusable) == len(tasks):
                raise InputError(message)
            if self._refuses_unusable:
                raise InputError(f"{message} {_ADVICE_TO_SKIP}")
            warn_once(f"{message} Such rows are skipped, and tasks/unusable counts them.")
        if self._refuses_unusable and tasks and not any(map(self._read_problem, tasks)):
            raise InputError(
                f"None of {len(tasks)} rows tried, from {tasks[0].source} on, has tests in a "
                f"layout that the reward code knows. {_ADVICE_TO_SKIP}"
            )
        num_tried = sum(isinstance(result, str) for result in results)
        if failures:
            warn_once(
                f"{len(failures)} of {num_tried} reference solutions tried "
                f"({len(failures) / num_tried:.0%}) fail their own tests, so a right reply may "
                f"get 0 too. {printable('; '.join(failures[:_MAX_SHOWN_FAILURES]))}"
            )
        elif num_tried:
            _logger.info("All %d reference solutions tried pass their tests.", num_tried)

    async def _check_task(self, task: Task) -> str | None:
        """Returns why the row's solution fails, "" if it passes, or None if there is none."""
        problem = self._read_problem(task)
        if problem is None:
            return None
        await self._prove_tests(task, problem)
        self._warn_of_prompt(task, problem)
        return await self._try_reference(task, problem, problem.tests)

    def _warn_of_prompt(self, task: Task, problem: CodeProblem) -> None:
        """Names only the first row of each kind, since a set of contest problems has thousands."""
        if problem.need_for_checker and not self._has_warned_of_checker:
            self._has_warned_of_checker = True
            warn_once(
                f"The prompt of {task.source or 'a task'} says {problem.need_for_checker!r}, but "
                "only the stored output counts, so a right reply may get 0. Filter out rows that "
                "need a checker. reward/code/needs_checker counts them."
            )
        if problem.unheeded_precision and not self._has_warned_of_precision:
            self._has_warned_of_precision = True
            warn_once(
                f"The prompt of {task.source or 'a task'} says "
                f"{problem.unheeded_precision!r:.300}, but its tests do not use that precision, so "
                "a right reply may get 0. If they are a script, compare with math.isclose. "
                "Otherwise write it as in 'Answers within 1e-4 of the true value are accepted'. "
                "reward/code/unheeded_precision counts such rows."
            )

    async def _try_reference(
        self, task: Task, problem: CodeProblem, tests: list[CodeTest]
    ) -> str | None:
        """Returns why the row's solution fails, "" if it passes, or None if there is none.

        Raises:
            UnusableTaskError: It fails only because the tests run in a process of their own.
        """
        reference = read_reference_solution(task.row or task.columns)
        if not reference:
            return None
        try:
            prompt = str(task.prompt)
            program = await _parse_in_thread(lambda: build_program(reference, problem, prompt))
        except _UNPARSABLE:
            return CANNOT_PARSE
        for test in tests[:_MAX_REFERENCE_TESTS]:
            failure, needs_one_process = await self._run_reference(problem, program, test)
            if needs_one_process:
                raise UnusableTaskError(
                    f"The tests of {task.source or 'a task'} need the program in their own "
                    f"process. The row's solution passes there, and fails in another: "
                    f"{printable(failure).rstrip('.')}."
                )
            if failure:
                return failure
        return ""

    async def _run_reference(
        self, problem: CodeProblem, program: Program, test: CodeTest
    ) -> tuple[str, bool]:
        if not isinstance(test, ScriptTest):
            return (await run_test(self._sandbox, program, test)).failure, False
        key = _compute_digest(problem, test, program.source)
        if key not in self._reference_failures:
            failure = (await run_test(self._sandbox, program, test)).failure
            self._reference_failures[key] = await self._retry_in_one_process(program, test, failure)
        return self._reference_failures[key]

    async def _retry_in_one_process(
        self, program: Program, test: ScriptTest, failure: str
    ) -> tuple[str, bool]:
        """Returns why a program fails a script, and whether it passes that in one process."""
        passes = bool(failure) and await passes_in_one_process(self._sandbox, program, test)
        # Tests that draw random numbers may have failed by chance.
        for _ in range(_NUM_RETRIES if passes else 0):
            failure = failure and (await run_test(self._sandbox, program, test)).failure
        return failure, passes and bool(failure)

    async def _check_unpassed_tests(
        self, samples: list[Sample], problem: CodeProblem, results: list[list[Verdict]]
    ) -> bool:
        """Looks into the scripts that a group has run and never passed. This changes no score.

        Returns:
            True if there are some, and a reply to this row has passed one in the tests' process.
        """
        task = samples[0].task
        scripts = {i: test for i, test in enumerate(problem.tests) if isinstance(test, ScriptTest)}
        unpassed = {}
        for index, test in scripts.items():
            failures = [verdicts[index].failure for verdicts in results if index < len(verdicts)]
            if failures and all(failures):
                unpassed[index] = test
        if not unpassed:
            return False
        reference_failure = await self._try_reference(task, problem, [*unpassed.values()])
        if reference_failure == "":
            return False
        if reference_failure:
            warn_once(
                "Some rows' reference solutions fail their own tests, as every reply did. "
                "A right reply may get 0 there."
            )

        digests = (_compute_digest(problem, test) for test in scripts.values())
        key = hashlib.sha256(b"".join(digests)).digest()
        if key not in self._one_process_rows and self._num_diagnoses[key] < _MAX_DIAGNOSES:
            self._num_diagnoses[key] += 1
            index = min(unpassed)
            sample, verdicts = max(
                zip(samples, results, strict=True), key=lambda run: _measure_progress(run[1], index)
            )
            if await self._diagnose(sample, problem, unpassed[index], verdicts[index].failure):
                self._one_process_rows.add(key)
        return key in self._one_process_rows

    async def _diagnose(
        self, sample: Sample, problem: CodeProblem, test: ScriptTest, failure: str
    ) -> bool:
        """Warns, and returns True, if a reply fails a script only across the two processes."""
        program = await self._build_program(sample, problem)
        if program is None:
            return False
        failure, needs_one_process = await self._retry_in_one_process(program, test, failure)
        if needs_one_process:
            warn_once(
                f"Every reply to {sample.task.source or 'a task'} fails a test, but one passes it "
                "in the tests' own process. In another process it fails: "
                f"{printable(failure).rstrip('.')}. "
                "Either the tests need state that the two processes do not share, and right "
                "replies get 0, or the reply cheats. Its score stays as it is. Give the row a "
                "reference solution to find out. reward/code/one_process_only counts such rows."
            )
        return needs_one_process

    def _read_problem(self, task: Task) -> CodeProblem | None:
        try:
            row = task.row or task.columns
            problem = read_code_problem(row, self._max_tests, task.source, task.prompt)
        except (SyntaxError, ValueError, TypeError, RecursionError) as error:
            raise UnusableTaskError(
                f"The tests of {task.source or 'a task'} cannot be read: {first_line(error)}."
            ) from None
        # An empty program may crash such tests, although no wrong result fails them.
        if problem and problem.tests and not any(map(_checks_result, problem.tests)):
            raise UnusableTaskError(
                f"The tests of {task.source or 'a task'} cannot fail: they assert nothing."
            )
        return problem

    async def _score_group(self, samples: list[Sample]) -> list[Score]:
        task = samples[0].task
        problem = await _parse_in_thread(lambda: self._read_problem(task))
        if problem is None:
            warn_once("Some rows have no tests, so the reward code does not apply to them.")
            return [Score(None, {}) for _ in samples]
        # The first program's first sandbox also tries an empty program, which saves starting one.
        is_new = bool(problem.tests) and self._look_up_empty(problem, problem.tests[0]) is None
        if not is_new:
            await self._prove_tests(task, problem)
        runs = [
            self._run_tests(sample, problem, tries_empty=is_new and index == 0)
            for index, sample in enumerate(samples)
        ]
        results = await asyncio.gather(*runs)
        num_free = await self._prove_tests(task, problem)
        one_process_only = float(await self._check_unpassed_tests(samples, problem, results))
        self._warn_of_prompt(task, problem)
        row_metrics = {
            "one_process_only": one_process_only,
            "needs_checker": float(bool(problem.need_for_checker)),
            "unheeded_precision": float(bool(problem.unheeded_precision)),
        }

        texts = await _parse_in_thread(
            lambda: [describe_verdicts(problem.tests, verdicts) for verdicts in results]
        )
        scores = []
        for verdicts, feedback in zip(results, texts, strict=True):
            num_passed = sum(not verdict.failure for verdict in verdicts)
            value = float(num_passed == len(problem.tests))
            if self._gives_partial_credit:
                value = max(0, num_passed - num_free) / (len(problem.tests) - num_free)
            stopped = float(any(verdict.hit_limit for verdict in verdicts))
            scores.append(Score(value, {"stopped": stopped, **row_metrics}, feedback=feedback))
        return scores

    async def _build_program(self, sample: Sample, problem: CodeProblem) -> Program | None:
        reply = decode_full_reply(sample, self._vocabulary)
        prompt = str(sample.task.prompt)
        try:
            return await _parse_in_thread(lambda: build_program(reply, problem, prompt))
        except _UNPARSABLE:
            return None

    async def _run_tests(
        self, sample: Sample, problem: CodeProblem, tries_empty: bool
    ) -> list[Verdict]:
        """Runs the tests. Without partial credit, this stops at the first failure."""
        program = await self._build_program(sample, problem)
        if program is None:
            return [Verdict(CANNOT_PARSE, hit_limit=False, passes_empty=False)]

        async def run(index: int) -> Verdict:
            test = problem.tests[index]
            is_trial = tries_empty and index == 0
            verdict = await run_test(self._sandbox, program, test, is_trial)
            if is_trial and isinstance(test, ScriptTest):
                self._passes_empty[_compute_digest(problem, test)] = verdict.passes_empty
            return verdict

        if self._gives_partial_credit:
            return await asyncio.gather(*map(run, range(len(problem.tests))))
        # Most wrong programs fail the first test, so running one at a time saves work.
        verdicts = []
        for index in range(len(problem.tests)):
            verdicts.append(await run(index))
            if verdicts[-1].failure:
                break
        return verdicts

    async def _prove_tests(self, task: Task, problem: CodeProblem) -> int:
        """Returns how many tests an empty program passes, if partial credit needs that number.

        Raises:
            UnusableTaskError: It passes all of them.
        """
        num_free = 0
        for test in problem.tests:
            passes = self._look_up_empty(problem, test)
            if passes is None:
                assert isinstance(test, ScriptTest)
                program = Program("raise SystemExit(1)", problem.preamble, problem.unwritten)
                verdict = await run_test(self._sandbox, program, test, tries_empty=True)
                passes = verdict.passes_empty
                self._passes_empty[_compute_digest(problem, test)] = passes
            num_free += passes
            if not passes and not self._gives_partial_credit:
                return 0
        if num_free < len(problem.tests):
            return num_free
        reason = _PASS_TRIVIAL if problem.tests else "they are empty"
        raise UnusableTaskError(f"The tests of {task.source or 'a task'} cannot fail: {reason}.")

    def _look_up_empty(self, problem: CodeProblem, test: CodeTest) -> bool | None:
        """Returns whether an empty program passes a test, or None if that is yet to be tried."""
        if isinstance(test, ScriptTest):
            return self._passes_empty.get(_compute_digest(problem, test))
        return expects_nothing(test)


@functools.cache
def _get_parsing_thread() -> ThreadPoolExecutor:
    # In some versions of Python 3.11, `ast.parse` fails if two threads are in it.
    return ThreadPoolExecutor(1, "code parser")


async def _parse_in_thread(parse: Callable[[], _Result]) -> _Result:
    """Keeps a large file of tests, or a long reply, from holding up the event loop."""
    return await asyncio.wrap_future(_get_parsing_thread().submit(parse))


def _measure_progress(verdicts: list[Verdict], index: int) -> tuple[int, ...]:
    """Ranks the programs that fail a test. One that gets further is more likely to be right."""
    if index >= len(verdicts):
        return ()
    failure = verdicts[index].failure
    line = re.search(r"at line (\d+) of the tests", failure)
    has_program = failure != CANNOT_PARSE and not failure.startswith(("Syntax", "Name"))
    return has_program, int(line[1]) if line else 0


def _checks_result(test: CodeTest) -> bool:
    return not isinstance(test, ScriptTest) or checks_anything(test.source)


def _compute_digest(problem: CodeProblem, test: ScriptTest, solution: str = "") -> bytes:
    text = ascii((problem.preamble, test.script[1:], test.source, solution))
    return hashlib.sha256(text.encode()).digest()[:16]


def _build_sandbox_error(error: SandboxError) -> ScoringInputError:
    return ScoringInputError(f"The sandbox has failed, so no program can be scored: {error}")
