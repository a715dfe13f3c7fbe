"""Runs a script of tests in one process, and the program in another. This file runs in the sandbox.

The program's process is forked before the tests are read, so its memory never holds them. They
are in no file, and the kernel lets no process inspect the tests' process.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import gc
import marshal
import os
import sys

from deepspeed_rl.sandbox.connection import Connection
from deepspeed_rl.sandbox.program_side import ProgramSide
from deepspeed_rl.sandbox.stubs import list_trials
from deepspeed_rl.sandbox.tester_side import ProgramStopIteration, TesterSide

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, NoReturn

_PR_SET_DUMPABLE = 4
_PYTEST_OPTIONS = (
    *("-c", os.devnull, "--noconftest", "--assert=plain", "--capture=no", "--tb=no", "-x", "-qq"),
    *("-p", "no:cacheprovider", "-p", "no:faulthandler", "-p", "no:warnings"),
)


def run_script(
    job: dict[str, Any],
    script_fd: int,
    report_fd: int,
    load_program: Callable[[], ModuleType],
) -> NoReturn:
    """Runs the tests, and reports the result.

    The report is "+" when the program's time starts, then "E" if trivial programs have passed or
    else "-", then the secret if the program has passed or else the reason.
    """
    module = type(sys)("__main__")
    module.__file__ = os.path.abspath("tests.py")
    sys.modules["__main__"] = module
    # The preamble is in the prompt, so it is no secret, and both sides can share its imports.
    try:
        exec(job["preamble"], vars(module))
    except BaseException as error:
        os.write(report_fd, b"+-" + _describe(error).encode(errors="replace"))
        os._exit(0)
    # A collection in a fork would copy every page that holds an object.
    gc.freeze()
    pid, pipes = _fork_program(load_program, closed_fds=(script_fd, report_fd))

    _forbid_inspection()
    _restrict_imports()
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    with open(script_fd, "r+b") as file:
        secret, script = marshal.loads(file.read())
        file.truncate(0)

    def finish(report: bytes) -> NoReturn:
        os.write(report_fd, report)
        os.kill(pid, _signal.SIGKILL)
        os._exit(0)

    def fail(reason: str) -> NoReturn:
        finish(_shorten(reason, 300).encode(errors="replace"))

    # This takes long, so it is done once, and before the program's time starts.
    for name in filter(None, (script["runner"], *script["first_imports"])):
        try:
            __import__(name)
        except Exception:
            break  # The tests meet the same error, which is then reported.
    passes_empty = False
    if job["tries_empty"]:
        passes_empty = any(
            all(_passes(program, module, script, job["seconds"]) for program in group)
            for group in list_trials(
                script["program_names"],
                script["may_ignore_errors"],
                script["pins_result"],
                script["rejects_none"],
            )
        )
    os.write(report_fd, b"+E" if passes_empty else b"+-")
    _test_program(module, script, pipes, fail)
    finish(secret)


def _forbid_inspection() -> None:
    """Keeps other processes of the same user from tracing this one or reading its memory."""
    # This is the C code behind `ctypes`, which takes four times as long to import.
    ctypes: Any = __import__("_ctypes")
    prctl = ctypes.dlsym(ctypes.dlopen(None), "prctl")
    if ctypes.call_function(prctl, (_PR_SET_DUMPABLE, 0, 0, 0, 0)):
        raise OSError("prctl(PR_SET_DUMPABLE) has failed")


class _NoModules:
    def find_spec(self, name: str, target: object = None) -> None:
        return None


def _restrict_imports() -> None:
    """Keeps this process from importing what the program writes, whatever is put in `sys.path`."""
    sys.path[:] = filter(None, sys.path)
    read_only = tuple(os.path.join(path, "") for path in sys.path)

    def find_no_modules(path: str) -> Any:
        if os.path.join(os.path.abspath(path), "").startswith(read_only):
            raise ImportError  # The next hook takes this path.
        return _NoModules()

    sys.path_hooks.insert(0, find_no_modules)
    sys.path_importer_cache.pop(os.getcwd(), None)


def _fork_program(
    load: Callable[[], ModuleType], closed_fds: tuple[int, ...] = ()
) -> tuple[int, tuple[int, int]]:
    """Starts a process that waits for requests. Returns its id, and our ends of its pipes."""
    request_reader, request_writer = os.pipe()
    reply_reader, reply_writer = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            for fd in (request_writer, reply_reader, *closed_fds):
                os.close(fd)
            ProgramSide(request_reader, reply_writer, load).serve()
        finally:
            os._exit(1)
    os.close(request_reader)
    os.close(reply_writer)
    return pid, (reply_reader, request_writer)


def _passes(
    program: ModuleType, module: ModuleType, script: dict[str, Any], seconds: float
) -> bool:
    """Tries the tests on a program of ours. A fork does that for far less than a new sandbox."""
    names_before = set(os.listdir())
    pid = os.fork()
    if not pid:
        status = 1
        try:
            os.setpgid(0, 0)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(1, 2)
            _, pipes = _fork_program(lambda: program)
            _test_program(module, script, pipes, lambda reason: os._exit(1))
            status = 0
        finally:
            os._exit(status)
    # The timer runs here, because the tests may set their own.
    _signal.signal(_signal.SIGALRM, lambda *_: os.kill(pid, _signal.SIGKILL))
    _signal.setitimer(_signal.ITIMER_REAL, seconds)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    _signal.setitimer(_signal.ITIMER_REAL, 0)
    _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
    _, status = os.waitpid(pid, 0)
    try:  # noqa: SIM105, because importing contextlib takes time.
        os.killpg(pid, _signal.SIGKILL)
    except ProcessLookupError:
        pass
    # The real run must not find the files that this one has left.
    for name in set(os.listdir()) - names_before:
        if os.path.isdir(name) and not os.path.islink(name):
            __import__("shutil").rmtree(name, ignore_errors=True)
        else:
            os.remove(name)
    return status == 0


def _shorten(text: str, length: int) -> str:
    """Marks the cut, which could otherwise turn a number into another."""
    return text if len(text) <= length else f"{text[:length]}..."


def _describe(error: BaseException) -> str:
    line = 0
    frames = error.__traceback__
    while frames:
        if frames.tb_frame.f_code.co_filename == "<tests>":
            line = frames.tb_lineno
        frames = frames.tb_next
    where = f" at line {line} of the tests" if line else ""
    kind = StopIteration if isinstance(error, ProgramStopIteration) else type(error)
    return f"{kind.__name__}{where}: {error}".rstrip(": ")


def _test_program(
    module: ModuleType,
    script: dict[str, Any],
    pipes: tuple[int, int],
    fail: Callable[[str], NoReturn],
) -> None:
    """Returns only if every test passes."""
    scope = vars(module)
    try:
        connection = TesterSide(
            *pipes, scope, script["patched_paths"], script["watches_warnings"], fail
        )
        scope["_seeded_"] = connection.share_random_state
        scope["_unpickle_"] = lambda data, **options: _unpickle(connection, data, options)
        program, defined_names = connection.load_program()
        for name in script["program_modules"]:
            sys.modules[name] = program
        for name in script["program_names"]:
            scope.pop(name, None)
            if name in defined_names:
                connection.bind_global(program, name)
        try:
            exec(script["code"], scope)
        except SystemExit as error:
            if error.code or connection.has_raised_exit:
                raise
        if script["runner"] == "pytest":
            _run_pytest(module, fail)
        elif script["runner"] == "unittest":
            _run_unittest(module, fail)
    except BaseException as error:
        fail(_describe(error))


def _unpickle(connection: TesterSide, data: Any, options: dict[str, Any]) -> object:
    """Loads bytes or a file. A pickle that names any code is loaded in the program's process."""
    import io
    import pickle
    import pickletools

    file = data if hasattr(data, "read") else io.BytesIO(data)
    start = file.tell()

    class PlainUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> NoReturn:
            raise ImportError

    try:
        return PlainUnpickler(file, **options).load()
    except ImportError:
        file.seek(start)
    # The file may hold more pickles after this one.
    *_, (_, _, last) = pickletools.genops(file)
    file.seek(start)
    remote_pickle = Connection.apply(connection, "call", __import__, ("pickle",), ())
    return remote_pickle.loads(file.read((last or 0) + 1 - start), **options)


def _run_unittest(module: ModuleType, fail: Callable[[str], NoReturn]) -> None:
    import unittest

    result = unittest.TestResult()
    result.failfast = True
    unittest.defaultTestLoader.loadTestsFromModule(module).run(result)
    for test, traceback in (*result.errors, *result.failures):
        # A subtest's parameters follow the dotted name. They may have dots too, and be long.
        path, space, parameters = test.id().partition(" ")
        name = f"{path.rpartition('.')[2]}{space}{_shorten(parameters, 100)}"
        fail(f"{name}: {_find_error_line(traceback)}")
    if not result.wasSuccessful() or result.testsRun <= len(result.skipped):
        fail("no test has passed")


def _find_error_line(traceback: str) -> str:
    """Returns the first line of a traceback's last error, since the test may expect the others."""
    last = traceback.rpartition("Traceback (most recent call last):\n")[2]
    line = next((line for line in last.splitlines() if not line.startswith(" ")), "")
    # The classes that stand for the program's exceptions belong to this package's modules.
    stop_iteration = f"{ProgramStopIteration.__module__}.{ProgramStopIteration.__name__}"
    return line.replace(stop_iteration, "StopIteration").removeprefix(f"{Connection.__module__}.")


def _run_pytest(module: ModuleType, fail: Callable[[str], NoReturn]) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    pytest: Any = __import__("pytest")
    passed = []
    failures = []

    class InMemoryModule(pytest.Module):
        def _getobj(self) -> ModuleType:
            return module

    class Plugin:
        def pytest_pycollect_makemodule(self, module_path: object, parent: object) -> object:
            return InMemoryModule.from_parent(parent, path=module_path)

        def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
            # pytest by itself runs no coroutine, and ignores a verdict that a test returns.
            names = pyfuncitem._fixtureinfo.argnames
            verdict = pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names})
            if type(verdict).__name__ == "coroutine":
                verdict = __import__("asyncio").run(verdict)
            if verdict is not None and not verdict:
                raise AssertionError(f"it returned {verdict!r}")
            return True

        def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
            if call.excinfo:
                failures.append(f"{item.name}: {_describe(call.excinfo.value)}")

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" and report.passed:
                passed.append(report.nodeid)

    # pytest needs a file to collect. It gets one that the program cannot change.
    folder = os.path.dirname(pytest.__file__)
    arguments = [*_PYTEST_OPTIONS, "--rootdir", folder, "--confcutdir", folder]
    status = pytest.main([*arguments, os.path.join(folder, "__main__.py")], [Plugin()])
    if status or not passed:
        fail(failures[-1] if failures else "no test has passed")
