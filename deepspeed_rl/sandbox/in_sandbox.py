"""The first code that runs in a sandbox. It sets the limits, then runs the program.

The sandbox cannot import our package, so this file and the modules that it needs arrive compiled.
They import little else, because a sandbox must start quickly.

Its arguments are three file descriptors: the job, the report to write, and the script of tests. The
report starts with "+" once the limits are set. For a call, the JSON of its result follows.
"""

import os
import resource
import site
import sys

# Type checkers take this name for True, and it saves the time to import `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# Linux keeps this much room free below the stack of a process that is already running.
_STACK_BYTES = 128 << 20


def _fork_from_init(*fds: int) -> None:
    """Returns in a child. This process stays the sandbox's first, and ends with that child.

    bubblewrap does not wait for an init of its own, which then stays a zombie in a container whose
    first process reaps no orphans. It does wait for this one, and so for all that the sandbox ran.
    """
    child = os.fork()
    if not child:
        return
    for fd in fds:
        os.close(fd)
    while True:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def _apply_limits(job: "dict[str, Any]") -> None:
    if job["uid"]:
        # The limit on processes does not apply to root.
        os.setgroups([])
        os.setgid(job["uid"])
        os.setuid(job["uid"])
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    # Recursion through `lru_cache` uses the C stack, and overflows the usual 8 MB.
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft != resource.RLIM_INFINITY and soft < _STACK_BYTES:
        soft = _STACK_BYTES if hard == resource.RLIM_INFINITY else min(hard, _STACK_BYTES)
        resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))


def _run_program(job: "dict[str, Any]", module_name: str) -> "ModuleType":
    """Runs the program as a new module."""
    module = type(sys)(module_name)
    sys.modules[module_name] = module
    scope = vars(module)
    if module_name == "__main__":
        # Python gives these to a script that it runs from a file.
        scope.update(__file__="program.py", __builtins__=sys.modules["builtins"])
    if job["implicit"]:
        # As built-ins, these names cannot pass for something that the program has defined.
        exec(job["implicit"], vars(sys.modules["builtins"]))
    exec(job["preamble"], scope)
    for name in job["unwritten"]:
        scope.pop(name, None)
    exec(compile(job["program"], "program.py", "exec"), scope)
    return module


def _run_main(job: "dict[str, Any]") -> None:
    try:
        _run_program(job, "__main__")
    except Exception as error:
        # The traceback starts in the program, without this file's frames.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), None)
        sys.exit(1)


def _convert_for_json(value: "Any") -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    try:
        items = iter(value)
    except TypeError:
        # Python's own message would read as if the program had tried to iterate.
        kind = type(value).__name__
        raise TypeError(f"JSON cannot hold the object of type {kind} in its result") from None
    return list(items)


def _call_function(job: "dict[str, Any]") -> bytes:
    """Calls the program's function, or that method of its class `Solution`, and returns JSON."""
    import json

    name, arguments = job["call"]
    module = _run_program(job, "solution")
    has_method = hasattr(getattr(module, "Solution", None), name)
    function = getattr(module.Solution() if has_method else module, name)
    keywords = {}
    if isinstance(arguments, dict):
        parameters = __import__("inspect").signature(function).parameters
        if arguments.keys() <= parameters.keys() and (arguments or not parameters):
            keywords = arguments
            arguments = []
        else:
            arguments = [arguments]
    result = function(*arguments, **keywords)
    try:
        return json.dumps(result, default=_convert_for_json).encode()
    except (TypeError, ValueError, RecursionError) as error:
        from traceback import walk_tb

        # A generator of the program only runs in the conversion, and its errors are the program's.
        codes = [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
        if _convert_for_json.__code__ in codes:
            raise
        raise TypeError(f"JSON cannot hold its result: {error}") from None


def main(job: "dict[str, Any]") -> None:
    report_fd = int(sys.argv[2])
    script_fd = int(sys.argv[3])
    if os.getpid() == 1:
        _fork_from_init(report_fd, script_fd)
    _apply_limits(job)
    sys.argv[:] = ["program.py"]
    sys.path += job["packages"]
    site.setquit()
    for name, code in job["modules"]:
        sys.modules[name] = type(sys)(name)
        exec(code, vars(sys.modules[name]))
    if (job["modules"] or job["call"]) and hasattr(sys, "set_int_max_str_digits"):
        # A number of any size must get through JSON.
        sys.set_int_max_str_digits(0)

    if job["modules"]:
        from deepspeed_rl.sandbox.tester import run_script

        run_script(job, script_fd, report_fd, lambda: _run_program(job, "solution"))
    os.close(script_fd)
    os.write(report_fd, b"+")
    if not job["call"]:
        _run_main(job)
        return
    with open(report_fd, "wb") as report:
        report.write(_call_function(job))
    # The program's threads must not keep the sandbox waiting.
    os._exit(0)
