"""Between sync and async code. The threads are daemons, so that user code that hangs cannot keep a run alive."""

import asyncio
import inspect
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

CLOSING_SECONDS = 5


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Also where a loop is running already, as in a notebook: this thread then waits for another."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def settle(future: "Future[Any]", outcome: Any) -> None:
    """Sets a result or an exception, unless whoever waited has given up."""
    with suppress(InvalidStateError):
        future.set_exception(outcome) if isinstance(outcome, BaseException) else future.set_result(outcome)


async def all_results(futures: "list[Future[T]]") -> list[T]:
    """Of other threads' futures. It seldom wakes the loop. Leaving cancels those that still run."""
    try:
        for future in reversed(futures):  # the last is likely to end last
            if not future.done():
                await asyncio.wrap_future(future)
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


class LoopThread:
    """An event loop in a thread of its own."""

    def __init__(self, name: str) -> None:
        self.loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self.main = self.loop.create_task(self._run())
        self._thread = threading.Thread(target=self._spin, name=name, daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self._closing.is_set()

    def close(self) -> None:
        """Cancels what still runs, and lets it clean up."""
        if self.is_alive():
            self.loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(2 * CLOSING_SECONDS)
            if not self._thread.is_alive():
                self.loop.close()

    def _spin(self) -> None:
        while not self.main.done():
            with suppress(SystemExit, KeyboardInterrupt):  # a task's own; whoever awaits the task gets it too
                self.loop.run_until_complete(self.main)

    async def _run(self) -> None:
        await self._closing.wait()
        if others := asyncio.all_tasks() - {self.main}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=CLOSING_SECONDS)


class Strand:
    """Runs sync calls one after another, always in the same thread, as database connections and browsers require."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] | None = None

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An async function runs in the caller's loop instead."""
        if is_async(function):
            return await function(*args, **kwargs)
        result = await asyncio.wrap_future(self.submit(lambda: function(*args, **kwargs)))
        return await result if inspect.isawaitable(result) else result

    def submit(self, function: Callable[[], T]) -> "Future[T]":
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=self._work, args=(self._calls,), daemon=True).start()
            weakref.finalize(self, self._calls.put, None)
        future: Future[T] = Future()
        self._calls.put((future, function))
        return future

    @staticmethod
    def _work(calls: "queue.SimpleQueue[Any]") -> None:
        for future, function in iter(calls.get, None):
            try:
                if not future.cancelled():
                    settle(future, function())
            except BaseException as error:
                is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                settle(future, error if is_plain else RuntimeError(f"{error!r} was raised"))  # asyncio chokes on those
            del future, function  # they may hold the strand
