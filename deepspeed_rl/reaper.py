"""Ends every process that a run has started, however the run itself ends.

Children inherit a mark in their environment. This file, run as a program, waits for the run to close a pipe, as the
system does after SIGKILL too, and then kills whatever carries the mark.
"""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import uuid

import psutil

MARK = "DEEPSPEED_RL_RUN"


def start() -> None:
    """For the command line. A program of the user's may want children that outlast the training."""
    mark, (theirs, ours) = uuid.uuid4().hex, os.pipe()
    command = (
        "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"  # keeps this folder off the path
    )
    reaper = subprocess.Popen([sys.executable, "-c", command, __file__, mark], stdin=theirs, start_new_session=True)
    os.close(theirs)
    os.environ[MARK] = mark
    pipe, owner = os.fdopen(ours, "wb"), os.getpid()
    os.register_at_fork(after_in_child=pipe.close)

    @atexit.register
    def finish() -> None:
        if os.getpid() == owner:
            _kill([child for child in psutil.Process().children(recursive=True) if child.pid != reaper.pid])  # forks
            pipe.close()
            reaper.wait()


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _marked(mark: str) -> list[psutil.Process]:
    return [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(MARK) == mark]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # DeepSpeed's launcher sends it to all of a rank's children
    sys.stdin.buffer.read()
    for _ in range(3):  # one of them may have been starting another
        _kill(_marked(sys.argv[1]))
