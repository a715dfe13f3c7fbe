"""A reward's worker process. It is run as a file, and imports no more than the reward itself does."""

import asyncio
import contextlib
import ctypes
import importlib.util
import inspect
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

PR_SET_PDEATHSIG = 1


def load(connection: Connection) -> Any:
    sys.path[:], files, pickled = connection.recv()
    for name, path in files:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return pickle.loads(pickled)


def serve(connection: Connection) -> None:
    """Answers each message with (True, a result) or (False, a traceback)."""
    try:
        function = load(connection)
    except Exception:
        return connection.send((False, traceback.format_exc()))
    connection.send((True, None))
    while True:
        call = connection.recv_bytes()
        try:
            args, kwargs = pickle.loads(call)
            result = function(*args, **kwargs)
            connection.send((True, asyncio.run(result) if inspect.iscoroutine(result) else result))
        except (Exception, SystemExit):
            connection.send((False, traceback.format_exc()))


if __name__ == "__main__":
    with contextlib.suppress(AttributeError):  # on Linux, even a stuck worker ends with the trainer
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, lambda *_: None)  # launchers send it to all; the trainer decides when this ends
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
