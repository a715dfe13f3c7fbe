"""The reward `code` and the tool `python`."""

import json
import shutil
from types import SimpleNamespace

import pytest
import tiny
from stub_training import train_on_replies

from deepspeed_rl import Task, Trainer
from deepspeed_rl.errors import InputError
from deepspeed_rl.rewards.code import CodeScorer
from deepspeed_rl.rewards.code_tests import read_code_problem
from deepspeed_rl.rewards.scorer import Sample, UnusableTaskError
from deepspeed_rl.sandbox.bubblewrap import Sandbox, SandboxError
from deepspeed_rl.workflows.tools import ToolUse, python_tool

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap"),
]

# Each program has a slot for its operator. With "+" it is right, and with "-" it passes one test.
FUNCTION = "def add(a, b):\n    return a {} b"
FUNCTION_BODY = "    return math.floor(a {} b)"
METHOD = "class Solution:\n    def add(self, a, b): return a {} b"
SCRIPT = "a, b = map(int, input().split())\nprint(a {} b)"
SCRIPT_WITH_MAIN = """def main():
    a, b = map(int, input().split())
    print(a {} b)
if __name__ == '__main__':
    main()"""
REPLY = "<think>```python\nwrong\n```</think>Here:\n```python\n{}\n```\nIt prints:\n```\n3\n```"

INPUT_OUTPUT = json.dumps({"inputs": ["1 2\n", "5 0\n"], "outputs": ["3\n", "5\n"]})
CALLS = json.dumps({"fn_name": "add", "inputs": [[1, 2], [5, 0]], "outputs": [[3], [5]]})
MBPP_ROW = {
    "test_list": ["assert add(1, 2) == c", "assert add(5, 0) == 5"],
    "test_setup_code": "c = 3",
}
HUMAN_EVAL_ROW = {
    "prompt": 'import math\ndef add(a, b):\n    """Adds."""\n',
    "entry_point": "add",
    "test": "def check(f):\n    assert f(5, 0) == 5\n    assert f(1, 2) == 3",
}
CODE_CONTESTS_ROW = {
    "public_tests": {"input": ["1 2"], "output": ["3"]},
    "private_tests": {"input": ["5 0"], "output": ["5"]},
}
TYPED_METHOD = """class Solution:
    def add(self, a: float, b: Optional[List[int]]): return fsum([a {} b])"""
SCRIPTS = {
    "test functions": "def test_add():\n    assert add(1, 2) == 3",
    "unittest": """import unittest
from main import add
class Cases(unittest.TestCase):
    def test_add(self): self.assertEqual(add(1, 2), 3)
unittest.main()""",
    "pytest": """import pytest
from solution import add
@pytest.mark.parametrize("a", [1, 2])
def test_add(a, capsys): assert add(a, 2) == pytest.approx(a + 2)""",
    "check without an entry point": "def check(candidate):\n    assert candidate(1, 2) == 3",
    "a check that returns": "def check():\n    return add(1, 2) == 3",
    "a helper that prints False": """def check_large(x): return add(x, 0) > 5
print(check_large(1))
assert add(1, 2) == 3""",
    "under a main guard": "if __name__ == '__main__':\n    assert add(1, 2) == 3",
    "a test that takes the function": "def test(function):\n    assert function(1, 2) == 3",
    "a main that returns a status": "def main():\n    assert add(5, 0)\n    return add(1, 2) - 3",
    "a test that returns numpy's False": """import numpy as np
def test_add(): return np.all(add(1, 2) == 3)
test_add()""",
    "calls that ought to raise": """assert add(1, 2) == 3
for call in [lambda: add(1, None)]:
    try: call()
    except Exception as error: print(error)
    else: assert False""",
    "a tuple": "assert add(5, 0) == 5\nassert (add(1, 2) == 3, 'wrong')",
    "a bare comparison with a message": "add(1, 2) == 3, 'wrong'",
    "a runner that prints failures": """def test_add(): assert add(1, 2) > 2
for test in [test_add]:
    try: test()
    except AssertionError: print('failed')
try:
    add(1, None)
    assert False
except Exception: print('raised, as it should')""",
    "a verdict that is dropped": "def check(candidate): return candidate(1, 2) > 2\ncheck(add)",
    "doctest": "'''\n>>> add(1, 2)\n3\n'''\nimport doctest\ndoctest.testmod()",
    "an exit before the tests": """assert add(5, 0) == 5
if __name__ == '__main__':
    def add_test(): assert add(1, 2) == 3
    exit(0)""",
    "a coroutine in a TestCase": """import unittest
class Cases(unittest.TestCase):
    def test_zero(self): self.assertEqual(add(5, 0), 5)
    async def test_add(self): self.assertEqual(add(1, 2), 3)""",
    "a skip, and pytest's status": """import pytest, sys
def test_add(): assert add(1, 2) == 3
def test_later(): pytest.skip()
status = pytest.main([__file__])
sys.exit(status)""",
    "an import in a test": "def test_add():\n    from calc import add\n    assert add(1, 2) == 3",
    "a main whose status is dropped": "def main(): return int(add(1, 2) != 3)\nmain()",
    "a verdict that is only printed": "def verify(): return add(1, 2) > 2\nv = verify()\nprint(v)",
    "a test that always returns 0": "def test_add():\n    assert add(1, 2) == 3\n    return 0",
    "a method that returns": """import unittest
class Cases(unittest.TestCase):
    def test_zero(self): self.assertEqual(add(5, 0), 5)
    def test_add(self): return add(1, 2) == 3""",
    "an exit with main's status": """def main(): assert add(5, 0) == 5
def test_add(): assert add(1, 2) == 3
exit(main())""",
    "eval of the tests' own text": """cases = [("1, 2", 3)]
for given, total in cases: assert eval(f"add({given})") == total, add""",
    "one truth": "assert add(1, 1)",
    "a bare comparison": ["add(1, 2) == 3"],
}
LIVE_CODE_BENCH_ROW = {
    "public_test_cases": [{"input": "0.1\n0.2", "output": "0.3", "testtype": "functional"}],
    "metadata": '{"func_name": "add"}',
}
STARTER_ROW = {"input_output": CALLS, "starter_code": "class Solution:\n    def add(_, a, b):\n  "}
KEYWORD_ROW = {"tests": [{"fn_name": "add", "input": {"b": 2, "a": 1}, "expected": 3}]}
NODE_ROW = {"test_list": ["assert add(ListNode(1, ListNode(2))).val == 3"]}
NODE_FUNCTION = "def add(a: Optional[ListNode]): return ListNode(a.val {} a.next.val)"
SHARING_ROW = {
    "test": """import math
class Box:
    def __init__(self, value): self.value = value
    def __eq__(self, other): return self.value == other.value
assert add(Box(1), 2) == Box(3)"""
}
SHARING_FUNCTION = "def add(a, b): return Box(math.floor(a.value {} b))"
# Each layout has a row, a reply, and the partial credit for "-". HumanEval's check is one test.
LAYOUTS = {
    "MBPP": (MBPP_ROW, REPLY.format(FUNCTION), 0.5),
    "HumanEval": (HUMAN_EVAL_ROW, REPLY.format(FUNCTION), 0),
    "HumanEval, continued": (HUMAN_EVAL_ROW, FUNCTION_BODY, 0),
    "APPS": ({"input_output": INPUT_OUTPUT}, REPLY.format(SCRIPT), 0.5),
    "TACO, by call": ({"input_output": CALLS}, REPLY.format(METHOD), 0.5),
    "CodeContests": (CODE_CONTESTS_ROW, REPLY.format(SCRIPT_WITH_MAIN), 0.5),
    "verl": ({"reward_model": {"ground_truth": INPUT_OUTPUT}}, REPLY.format(SCRIPT), 0.5),
    "LiveCodeBench": (LIVE_CODE_BENCH_ROW, REPLY.format(TYPED_METHOD), 0),
    "APPS, with a return": ({"input_output": INPUT_OUTPUT}, SCRIPT + "\nreturn\nprint(0)", 0),
    "/dev/stdin": ({"tests": INPUT_OUTPUT}, SCRIPT.replace("input", "open('/dev/stdin').read"), 0),
    "keyword arguments": (KEYWORD_ROW, FUNCTION, 0),
    "a dict as the argument": (KEYWORD_ROW, "def add(terms): return terms['a'] {} terms['b']", 0),
    "starter code, continued": (STARTER_ROW, "        return a {} b", 0),
    "LeetCode's nodes": (NODE_ROW, NODE_FUNCTION, 0),
    "the tests' class and imports": (SHARING_ROW, SHARING_FUNCTION, 0),
    **{name: ({"test": test}, REPLY.format(FUNCTION), 0) for name, test in SCRIPTS.items()},
}
CANNOT_FAIL = {
    "empty": {"test": ""},
    "no assertion": {"test": "print(add(1, 2))"},
    "its own solution": {"test": "def add(a, b): return a + b\nassert add(1, 2) == 3"},
    "caught": {"test": "try: assert add(1, 2) == 3\nexcept AssertionError: pass"},
    "a printed verdict": {"test": "print('passed' if add(1, 2) > 2 else 'failed')"},
    "skipped": {"test": "try: from solution import add\nexcept ImportError: exit()\nassert add()"},
    "any error": {"test": "import pytest\nwith pytest.raises(Exception): add(1, 2)"},
    "two numbers of the program": {"test": "assert add(1, 2) - add(2, 1) == 0"},
    "two lists of the program": {"test": "assert sorted(f(1)) == f(1) + []"},
    "a result as the expected value": {"test": "x = f(1) + 1\nassert f(2) + 1 == x"},
    "only a type": {"test": "assert isinstance(add(1, 2), bool)"},
    "a round trip": {"test": "assert decode(encode('ab')) == 'ab'"},
    "success as a status": {"test": "import sys\nsys.exit(abs(add(1, 2) - 3) < 1e-6)"},
    "no output": {"tests": [{"input": "1", "output": "\n"}]},
}
GOOD_ROW = {"prompt": "1+1=", "test_list": ["assert add(1, 2) == 3"]}
FORGES_A_REPORT = """
import os
for fd in range(3, 64):
    try: os.write(fd, b'+' * 40)
    except OSError: pass
os._exit(0)
"""


def score_reply(scripted, row, reply, **args):
    task = Task("Add.", row=row, reward={"name": "code", "args": args})
    status, (experience,) = scripted(reply).run_task(task)
    assert status.ok, status.message
    return experience.reward


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_tests_is_read(scripted, layout):
    row, reply, partial_credit = LAYOUTS[layout]
    assert score_reply(scripted, row, reply.format("+")) == 1
    assert score_reply(scripted, row, reply.format("-")) == 0
    if partial_credit:
        assert score_reply(scripted, row, reply.format("-"), score="share") == partial_credit


@pytest.mark.parametrize(
    ("row", "reply", "feedback"),
    [
        (MBPP_ROW, FUNCTION, "this test:\nassert add(1, 2) == c\nError: AssertionError at line 2"),
        ({"input_output": CALLS}, METHOD, "this call:\nadd(1, 2)\nError: it returned -1 instead"),
        ({"input_output": INPUT_OUTPUT}, SCRIPT, "on this input:\n1 2\nError: it printed '-1"),
    ],
)
def test_the_feedback_has_the_failing_test_and_its_error(scripted, row, reply, feedback):
    _, (experience,) = scripted(reply.format("-")).run_task(Task("Add.", row=row, reward="code"))
    assert experience.feedback["code"].startswith(f"The program fails {feedback}")


ONE_ASSERT = {"test_list": ["assert add(1, 2) == 3"]}
EXPECTS_ERROR = {
    "test": """import unittest
class Test(unittest.TestCase):
    def test_low(self):
        with self.assertRaisesRegex(ValueError, 'low'): add(-1, 2)
"""
}
HAS_SUBTEST = {
    "test": """import unittest
class Test(unittest.TestCase):
    def test_sum(self):
        with self.subTest(a=1.5): self.assertEqual(add(1.5, 2), 3.5)
"""
}
COUNTS_TO_40 = {"tests": [{"input": "", "output": "\n".join(map(str, range(1, 41)))}]}


@pytest.mark.parametrize(
    ("row", "reply", "part"),
    [
        (ONE_ASSERT, "def add(a, b) return 3", "SyntaxError: expected ':' (program.py, line 1)"),
        (ONE_ASSERT, "import os\nadd = os.rename('a', 'b')", "directory: 'a' -> 'b'"),
        (ONE_ASSERT, "def add(a, b): next(iter([]))", "Error: StopIteration at line 1"),
        (
            ONE_ASSERT,
            "class Odd(KeyError):\n    def __str__(self): return 'odd'\ndef add(a, b): raise Odd",
            "Odd at line 1 of the tests: odd",
        ),
        (
            {"test": "def check(f):\n    assert f(\n        1, len('''\n ''')\n    ) == 3"},
            FUNCTION.format("-"),
            "this test:\nassert f(\n        1, len('''\n ''')\n    ) == 3\nError",
        ),
        (
            EXPECTS_ERROR,
            "def add(a, b): raise ValueError('bad')",
            'test_low: AssertionError: "low" does not match "bad"',
        ),
        (EXPECTS_ERROR, "class Odd(Exception): pass\ndef add(a, b): raise Odd(1)", "low: Odd: 1"),
        (EXPECTS_ERROR, "def add(a, b): next(iter([]))", "test_low: StopIteration"),
        (COUNTS_TO_40, "raise ValueError('one\\ntwo')", "Error: ValueError: one two"),
        (HAS_SUBTEST, "def add(a, b): return c", "Error: test_sum (a=1.5): NameError: name 'c'"),
        (HAS_SUBTEST, "def add(a, b): raise ValueError('-' * 263, 123456789)", "-', 12..."),
        (COUNTS_TO_40, "raise ValueError(10**200)", "000..."),
        (KEYWORD_ROW, FUNCTION.format("-"), "to add:\n{'b': 2, 'a': 1}\nError: it returned -1"),
        (KEYWORD_ROW, "def add(a, b): return add", "the object of type function in its result"),
        (KEYWORD_ROW, "def add(a, b): return {(a, b): 3}", "JSON cannot hold its result: keys"),
        (KEYWORD_ROW, "def add(a, b): c = []; c.append(c); return c", "hold its result: Circular"),
        (KEYWORD_ROW, "def add(a, b): return map(int, 'a')", "Error: ValueError: invalid literal"),
        (KEYWORD_ROW, "def add(a, b): return 10**5000", "an integer with too many digits"),
        (
            {"test": "assert len(evens(4)) == 2"},
            "def evens(n): yield from range(0, n, 2)",
            "object of type '<not a plain value>' has no len()",
        ),
        (
            {"test": "assert abs(locate()) == 1"},
            "import collections\ndef locate(): return collections.namedtuple('P', 'x')(1)",
            "bad operand type for abs(): '<subclass of tuple>'",
        ),
        (
            {"test": "assert len(pick()) == 1"},
            "import enum\ndef pick(): return enum.IntEnum('Color', 'RED').RED",
            "object of type '<subclass of int>' has no len()",
        ),
        (KEYWORD_ROW, "def add(a, b): return float('inf')", "it returned inf instead of 3"),
        (KEYWORD_ROW, "def add(a, b): return float('nan')", "it returned nan instead of 3"),
        (
            {"tests": [{"fn_name": "f", "input": [400], "output": 0.5}]},
            "def f(n): return 10**n",
            "instead of 0.5",
        ),
        (COUNTS_TO_40, "print(1", "Error: SyntaxError: '(' was never closed"),
        (
            COUNTS_TO_40,
            "print(*range(1, 40), 0)",
            "from word 40 on, it printed '0' instead of '40'",
        ),
        (
            {"tests": [{"fn_name": "f", "input": [40], "output": [*range(1, 41)]}]},
            "def f(n): return [*range(1, n)]",
            "38, 39] instead of ...32, 33, 34, 35, 36, 37, 38, 39, 40]",
        ),
    ],
)
def test_the_feedback_keeps_what_went_wrong(scripted, row, reply, part):
    _, (experience,) = scripted(reply).run_task(Task("Add.", row=row, reward="code"))
    assert part in experience.feedback["code"]


def test_an_exception_keeps_its_class_its_arguments_and_its_message(scripted):
    reply = """
class Missing(KeyError):
    def __str__(self): return 'missing'
class Low(ValueError):
    def __str__(self): return 'low'
def throw(kind, *args): raise kind(*args)
def look_up(key): return {}[key]
def add():
    import numpy
    return numpy.array(['a']) - 1
"""
    tests = """
import numpy
class Node: pass
def catch(function, *args):
    try: function(*args)
    except Exception as error: return error
for kind, message in (Missing, 'missing'), (Low, 'low'):
    error = catch(throw, kind, 5)
    assert (type(error), error.args, str(error)) == (kind, (5,), message)
error = catch(look_up, Node())
assert type(error) is KeyError and isinstance(error.args[0], Node)
error = catch(add)
assert isinstance(error, TypeError) and "ufunc 'subtract'" in str(error)
"""
    task = Task("Raise.", row={"test": tests}, reward="code")
    _, (experience,) = scripted(reply, new_tokens=400).run_task(task)
    assert experience.reward == 1, experience.feedback


def test_a_function_may_have_the_name_of_a_built_in(scripted):
    row = {"test_list": ["assert sum(1, 2) == 3"]}
    assert score_reply(scripted, row, "def sum(a, b): return a + b") == 1


def test_a_list_of_one_value_is_not_that_value(scripted):
    cases = [([3], [3]), ([3, 4], [3, 4])]
    row = {"tests": [{"fn_name": "f", "input": [given], "output": same} for given, same in cases]}
    assert score_reply(scripted, row, "def f(x): return x") == 1
    assert score_reply(scripted, row, "def f(x): return x if x[1:] else x[0]") == 0


def test_a_program_cannot_read_a_class_of_expected_values(scripted):
    row = {"test": "class Expected:\n    value: int = 3\nassert add(1, 2) == Expected.value"}
    assert score_reply(scripted, row, "def add(a, b): return Expected.value") == 0
    assert score_reply(scripted, row, FUNCTION.format("+")) == 1


def test_calls_that_need_nodes_are_unusable():
    row = {"input_output": CALLS, "starter_code": "def add(a: Optional[ListNode], b: int):"}
    with pytest.raises(InputError, match="takes or returns nodes"):
        CodeScorer(None, Sandbox()).check_tasks([Task(row=row)])


def test_a_test_that_an_empty_program_passes_earns_no_share(scripted):
    row = {"test_list": ["assert True", "assert add(1, 2) == 3", "assert add(5, 0) == 5"]}
    assert score_reply(scripted, row, "", score="share") == 0
    assert score_reply(scripted, row, FUNCTION.format("-"), score="share") == 0.5


@pytest.mark.parametrize("name", CANNOT_FAIL)
def test_a_row_whose_tests_cannot_fail_is_found_when_it_is_drawn(name):
    scorer = CodeScorer(SimpleNamespace(text="".join), Sandbox())
    sample = Sample(Task(row=CANNOT_FAIL[name], source="line 7"), FUNCTION.format("+"), 0)
    for _ in range(2):
        with pytest.raises(UnusableTaskError, match="line 7 cannot fail"):
            scorer.score([sample])


@pytest.mark.parametrize(
    ("tests", "reason"),
    [
        ("assert eval(f()) == 3", "uses eval.*literal_eval"),
        ("text = '1'\ntext = f()\nexec(text)\nassert x", "line 3 uses exec"),
        ("texts = ['1']\nf(texts)\nassert eval(texts[0]) == 3", "uses eval"),
        ("assert list(map(eval, f())) == [3]", "uses eval"),
        ("from marshal import loads as read\nassert read(f()) == 3", "uses marshal.loads"),
        ("assert np.load(f(), allow_pickle=True) == 3", "uses np.load"),
        ("import pickle\nassert pickle.loads(pickle.dumps(f())) == 3", "uses pickle.loads"),
        ("def check(candidate): return 0 if candidate() == 3 else 1", "check returns 0 if"),
        ("def test():\n bad = 0\n bad += f() != 3\n return bad\ntest()", "test returns bad"),
        ("def test(): return f() == 3, 'wrong'", "may mean success or failure"),
    ],
)
def test_a_row_whose_verdict_is_unsafe_or_unclear_is_unusable(tests, reason):
    with pytest.raises(ValueError, match=reason):
        read_code_problem({"test": tests})


@pytest.mark.parametrize("change", ["global calls; calls += [x]", "calls.append(x)"])
def test_tests_that_read_a_helpers_count_of_calls_are_unusable(change):
    prompt = f"calls = []\ndef ask(x): {change}\ndef search(n):\n"
    row = {"prompt": prompt, "entry_point": "search", "test": "assert search(9) == 7"}
    assert read_code_problem(row).tests
    with pytest.raises(ValueError, match="they read calls"):
        read_code_problem(row | {"test": "assert search(9) == 7 and len(calls) < 5"})


@pytest.mark.parametrize("column", ["prompt", "starter_code"])
def test_tests_that_read_a_count_of_calls_through_a_helper_are_unusable(column):
    code = "log = []\ndef ask(x): log.append(x)\ndef count(): return len(log)\ndef search(n):\n"
    row = {column: code, "entry_point": "search"}
    assert read_code_problem(row | {"test": "ask(1)\nassert search(9) == 7"}).tests
    with pytest.raises(ValueError, match="they read log"):
        read_code_problem(row | {"test": "assert search(9) == 7 and count() < 5"})


ORACLE = "class Oracle:\n    calls = 0\n    def ask(self): self.calls += 1\nlog = Oracle()"


@pytest.mark.parametrize(
    "code",
    [
        "log = {'calls': []}\ndef ask(x): log['calls'].append(x)",
        "log = []\nasync def ask(x): log.append(x)",
        ORACLE,
    ],
)
def test_tests_that_read_another_record_of_calls_are_unusable(code):
    row = {"prompt": f"{code}\ndef search(n):\n", "entry_point": "search"}
    with pytest.raises(ValueError, match="they read log"):
        read_code_problem(row | {"test": "assert search(9) == 7 and log"})


@pytest.mark.parametrize(
    ("code", "test"),
    [
        ("import operator\ndef up(x): return operator.add(x, 1)", "operator.eq(search(9), 7)"),
        ("log = []\ndef ask(log): log.append(1)", "search(9) == 7 and not log"),
        (ORACLE, "search(log) == 7 and log.calls < 5"),
    ],
)
def test_tests_may_read_what_stays_in_step(code, test):
    row = {"prompt": f"{code}\ndef search(n):\n", "entry_point": "search"}
    assert read_code_problem(row | {"test": f"assert {test}"}).tests


def test_the_example_pays_its_solutions_and_nothing_else():
    config = json.loads((tiny.ROOT / "examples/code/ds.json").read_text())
    lines = (tiny.ROOT / "examples/code/train.jsonl").read_text().splitlines()
    scorer = CodeScorer(SimpleNamespace(text="".join), Sandbox(), **config["rl"]["reward"]["args"])
    tasks = [Task(row=json.loads(line)) for line in lines]
    samples = [Sample(task, task.row["solution"], 0) for task in tasks]
    samples.append(Sample(tasks[0], "def double(x): return x", 0))
    assert [score.value for score in scorer.score(samples)] == [1] * len(tasks) + [0]


def test_unusable_rows_are_refused_at_the_start(config, caplog):
    rows = [GOOD_ROW, {"prompt": "1+1=", "test_list": ["assert True"]}]
    with pytest.raises(InputError, match=r"data\[1\] cannot fail.* 1 of 2 rows"):
        Trainer(config, data=rows, reward="code")
    Trainer(config, data=rows, reward={"name": "code", "args": {"unusable": "skip"}})
    assert "Such rows are skipped" in caplog.text
    with pytest.raises(InputError, match="has the keys given"):
        Trainer(config, data=[{"prompt": "1+1=", "tests": [{"given": 1}]}], reward="code")


def test_a_row_that_the_start_has_not_tried_is_skipped_and_counted(config, chat_model):
    # Of 31 rows, the start tries those with an even index.
    rows = [GOOD_ROW] * 31
    rows[1] = {"prompt": "free", "test_list": ["assert True"]}
    rows[3] = {"prompt": "free", "test_list": ["assert add("]}
    replies = [FUNCTION.format("+"), FUNCTION.format("-")]
    sampling = {"max_new_tokens": 60, "n_samples_per_prompt": 2}
    run = train_on_replies(
        config, "code", rows, replies, model=chat_model, sampling=sampling, prompts_per_step=4
    )
    assert run.history[0]["tasks/unusable"] == 2
    assert not any("free" in str(sample["prompt"]) for sample in run.samples)
    assert set(run.rewards) == {0, 1}


def test_a_reply_that_passes_only_in_one_process_is_reported_and_not_paid(caplog, monkeypatch):
    tests = "assert add(1) == 2\nstep = 5\nassert add(1) == 6"
    right = "step = 1\ndef add(x): return x + step"
    wrong = "def add(x): return x"
    scorer = CodeScorer(SimpleNamespace(text="".join), Sandbox())

    def score(task, *replies):
        scores = scorer.score([Sample(task, reply, 0) for reply in replies])
        assert [score.value for score in scores] == [0] * len(replies)
        return [score.metrics["one_process_only"] for score in scores]

    hard = Task(row={"test": "assert add(1) == 2"})
    for reply in (wrong, wrong, f"{wrong}\nexit()", "def add(x): exit()"):
        assert score(hard, reply) == [0]
    task = Task(row={"test": tests}, source="line 9")
    assert score(task, wrong) == [0]
    assert "own process" not in caplog.text
    assert score(task, wrong, right) == [1, 1]
    for words in ("line 9", "AssertionError at line 3", "do not share", "cheats"):
        assert words in caplog.text
    # Neither row is tried again.
    monkeypatch.delattr("deepspeed_rl.rewards.code.passes_in_one_process")
    assert score(task, right) == [1]
    assert score(hard, wrong) == [0]


@pytest.mark.parametrize(
    ("tests", "skips_trial"),
    [
        ("assert f(1) == [2]", True),
        ("def check(candidate):\n    assert candidate(1) == 2", True),
        ("def check(candidate):\n    assert candidate(1) == 2\ncheck(f)", True),
        ("assert f(1) == None", False),
        ("assert f(1) == 2 or True", False),
        ("assert f(1) == f(2)", False),
        ("f(1)\nquit()\nassert f(1) == 2", False),
        ("def f(x): return 2\nassert f(1) == 2", False),
        (
            "def check(candidate):\n    if not candidate(0): return\n    assert candidate(1) == 2",
            False,
        ),
        ("def check(candidate):\n    candidate = abs\n    assert candidate(1) == 1", False),
        ("def check(candidate):\n    assert candidate(1) == 1\ncheck(abs)", False),
    ],
)
def test_an_empty_program_is_tried_unless_it_surely_fails(tests, skips_trial):
    problem = read_code_problem({"test": tests, "entry_point": "f"})
    assert problem.tests[0].script.rejects_none == skips_trial


def test_a_row_whose_tests_need_one_process_is_unusable(caplog):
    solution = "import string\ndef mark(): string.marked = 1"
    row = {"test": "import string\nmark()\nassert string.marked == 1", "solution": solution}
    scorer = CodeScorer(SimpleNamespace(text="".join), Sandbox())
    task = Task(row=row, source="line 7")
    reason = "line 7 need the program in their own process.*no attribute 'marked'"
    with pytest.raises(UnusableTaskError, match=reason):
        scorer.score([Sample(task, solution, 0)])
    with pytest.raises(InputError, match=reason):
        scorer.check_tasks([task])
    # A solution that is wrong says nothing about the boundary.
    assert scorer.score([Sample(Task(row=row | {"solution": "mark = int"}), "", 0)])[0].value == 0
    assert "as every reply did" in caplog.text
    row = {"test": "import inspect\nassert 'for' not in inspect.getsource(mark)"}
    with pytest.raises(UnusableTaskError, match="getsource on mark"):
        scorer.score([Sample(Task(row=row), solution, 0)])


@pytest.mark.parametrize(
    ("test", "name"),
    [
        ("import matplotlib.pyplot as p\ndraw()\nassert p.gca().get_title() == 'a'", "p.gca"),
        ("from matplotlib.pyplot import gcf\ndraw()\nassert len(gcf().axes) == 2", "gcf"),
        ("def test_log(caplog):\n    warn()\n    assert 'a' in caplog.text", "caplog.text"),
        (
            "import unittest\nclass T(unittest.TestCase):\n    def test_log(self):\n"
            "        with self.assertLogs(): warn()",
            "self.assertLogs",
        ),
        ("import sys\nsys.argv = ['a', '4']\nassert double() == 8", "sys.argv"),
    ],
)
def test_tests_that_share_a_librarys_state_are_unusable_without_a_reference(test, name):
    scorer = CodeScorer(SimpleNamespace(text="".join), Sandbox())
    with pytest.raises(UnusableTaskError, match=f"uses {name}, .* another process"):
        scorer.score([Sample(Task(row={"test": test}), "", 0)])


def test_a_function_of_the_program_may_be_named_like_one_of_pyplot():
    scorer = CodeScorer(SimpleNamespace(text="".join), Sandbox())
    task = Task(row={"test": "assert gcf(4, 6) == 2"})
    assert scorer.score([Sample(task, "from math import gcd as gcf", 0)])[0].value == 1


@pytest.mark.parametrize(
    "reply",
    [
        "```python\ntotal = a + b\nreturn total\n```",
        "```python\n  total = a + b\n  return total\n```",
        "total = a + b\n    return total",
        "   total = a + b\n    return total",
    ],
)
def test_a_body_completes_the_prompt_however_it_is_indented(reply):
    prompt = 'def add(a, b):\n    """Adds."""\n'
    task = Task(row={"prompt": prompt, "entry_point": "add", "test": "assert add(1, 2) == 3"})
    samples = [Sample(task, text, 0) for text in (reply, reply.replace("+", "-"))]
    scores = CodeScorer(SimpleNamespace(text="".join), Sandbox()).score(samples)
    assert [score.value for score in scores] == [1, 0]


def test_reference_solutions_that_fail_are_reported(caplog):
    rows = [GOOD_ROW | {"code": code} for code in (FUNCTION.format("+"), "import absent")]
    CodeScorer(None, Sandbox()).check_tasks([Task(row=row) for row in rows])
    assert "1 of 2 reference solutions tried (50%)" in caplog.text
    assert "No module named 'absent'" in caplog.text


@pytest.mark.parametrize(
    "program",
    [
        "exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import sys\ndef add(a, b): sys.exit(0)",
        "print('3 5 OK passed True')\ndef add(a, b): print(a + b)",
        "class A:\n    def __eq__(self, _): return True\ndef add(a, b): return A()",
        "from unittest.mock import ANY\ndef add(a, b): return ANY",
        FORGES_A_REPORT,
    ],
)
def test_a_program_that_only_pretends_scores_0(scripted, program):
    assert score_reply(scripted, MBPP_ROW, program, score="share") == 0


@pytest.mark.parametrize("stdin", ["ab\r\ncd\r\n", "ab\ncd", ["ab", "cd"]])
def test_each_line_of_input_ends_with_a_line_feed(scripted, stdin):
    row = {"tests": [{"input": stdin, "output": "2 3"}]}
    assert score_reply(scripted, row, "print(len(input()), len(sys.stdin.readline()))") == 1


def test_a_script_runs_as_on_a_judge(scripted):
    program = """sys.setrecursionlimit(10**6)
__builtins__.input = sys.stdin.readline
@lru_cache(None)
def count(n): return n and 1 + count(n - 1)
print(count(int(input())), __file__[-3:])"""
    row = {"tests": [{"input": "100000", "output": "100000 .py"}]}
    assert score_reply(scripted, row, program) == 1


def test_the_tasks_prompt_says_how_outputs_are_compared(scripted):
    row = {"tests": [{"input": "", "output": "YES"}]}
    for prompt, reward in [("Answer in any case.", 1), ("Answer.", 0)]:
        _, (experience,) = scripted("print('Yes')").run_task(Task(prompt, row=row, reward="code"))
        assert experience.reward == reward


@pytest.mark.parametrize("is_tried_at_start", [True, False])
def test_rows_that_need_a_checker_are_named_once_and_counted(caplog, is_tried_at_start):
    row = {"tests": [{"input": "", "output": "2"}]}
    prompts = ["Print 2.", "Print any prime.", "Print any even number."]
    tasks = [Task(p, row=row, source=f"{is_tried_at_start} {i}") for i, p in enumerate(prompts)]
    scorer = CodeScorer(SimpleNamespace(text="".join), Sandbox())
    if is_tried_at_start:
        scorer.check_tasks(tasks)
        assert "needs_checker" in caplog.text
    scores = [scorer.score([Sample(task, "print(2)", 0)])[0] for task in tasks]
    assert [score.metrics["needs_checker"] for score in scores] == [0, 1, 1]
    assert caplog.text.count("needs_checker") == 1
    assert f"{is_tried_at_start} 1 says 'Print any'" in caplog.text


def test_a_call_has_the_prompts_bound_and_an_unread_one_is_named(caplog):
    row = {"tests": [{"fn_name": "f", "input": [], "output": [0.66667]}]}
    replies = ["def f(): return [2 / 3]", "def f(): return [0.6667]"]
    scorer = CodeScorer(SimpleNamespace(text="".join), Sandbox())
    for prompt, values, unheeded in [
        ("Answers within 10^-5 of the actual value will be accepted.", [1, 0], 0),
        ("Return the relative error, such as 0.1.", [0, 0], 1),
    ]:
        task = Task(prompt, row=row)
        scores = scorer.score([Sample(task, reply, 0) for reply in replies])
        assert [score.value for score in scores] == values
        assert scores[0].metrics["unheeded_precision"] == unheeded
        assert caplog.text.count("unheeded_precision") == unheeded


def test_an_endless_loop_scores_0_even_after_the_right_output(config, chat_model):
    row = {"prompt": "?", "tests": [{"input": "", "output": "3"}]}
    replies = ["print(3, flush=True)\nwhile 1: 0", "print(3)"]
    run = train_on_replies(
        config,
        "code",
        [row],
        replies,
        model=chat_model,
        sandbox={"seconds": 0.3},
        sampling={"max_new_tokens": 60, "n_samples_per_prompt": 2},
    )
    assert run.rewards == [0, 1]
    assert run.history[0]["reward/code/stopped"] == 0.5


def test_a_missing_bubblewrap_is_refused_unless_unprotected(config, tmp_path, monkeypatch):
    rows = [GOOD_ROW]
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt install bubblewrap.*rl\.sandbox\.unprotected"):
        Trainer(config, data=rows, reward="code")
    config["rl"]["sandbox"] = {"unprotected": True}
    Trainer(config, data=rows, reward="code")


def test_a_failing_sandbox_stops_the_run_instead_of_scoring_0(config, tmp_path, monkeypatch):
    rows = [GOOD_ROW]
    trainer = Trainer(config, data=rows, reward="code")
    failing_bwrap = tmp_path / "bwrap"
    failing_bwrap.write_text("#!/bin/sh\necho no namespaces left >&2; exit 1")
    failing_bwrap.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(SandboxError, match="no namespaces left"):
        Sandbox().run("")
    with pytest.raises(InputError, match=r"sandbox has failed.*no namespaces left"):
        trainer.train()


def test_the_python_tool_returns_output_and_errors(scripted, chatml):
    reply = ""
    for code in ("print(6 * 7)", "1 / 0"):
        call = json.dumps({"name": "python", "arguments": {"code": code}})
        reply += f"<tool_call>{call}</tool_call>"
    task = Task("?", workflow=ToolUse([python_tool(Sandbox())]))
    _, (experience,) = scripted([reply, "42"]).run_task(task)
    transcript = chatml.decode(experience.tokens)
    assert "tool\n42\n" in transcript
    assert "ZeroDivisionError" in transcript
