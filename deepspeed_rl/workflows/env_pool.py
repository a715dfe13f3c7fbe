"""A bounded pool of environment instances."""

import asyncio
import random
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

from ..threads import CLOSING_SECONDS, Strand, is_async
from .handle import Clock

MAX_RESETS = 5

_global_generators = threading.Lock()


def _generator_states() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), key.tobytes(), position  # type: ignore[attr-defined]


def _seeded(call: Callable[[], Any], seed: int) -> tuple[Any, Any, bool]:
    """The result, the global generators' states after it, and whether it drew from them. They are put back."""
    saved = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    before = _generator_states()
    try:
        return call(), (after := _generator_states()), after != before
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])


class Instance:
    """An environment, and the thread that its sync methods run in."""

    def __init__(self) -> None:
        self.env: Any = None
        self.strand, self.is_busy = Strand(), False

    async def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_busy = True  # and it stays so if the call is given up, since a thread cannot be stopped
        try:
            result = await self.strand.call(function, *args, **kwargs)
        except Exception:
            self.is_busy = False
            raise
        self.is_busy = False
        return result


class EnvPool:
    """Instances are made when they are first needed. Episodes get them in the order in which they asked."""

    def __init__(self, make: Callable[[], Any], size: int) -> None:
        self._make, self._size = make, size
        self._places: asyncio.Semaphore | None = None
        self._idle: list[Instance] = []
        self._draws_globally: bool | None = None  # the first reset shows

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvPool, (self._make, self._size)

    @asynccontextmanager
    async def borrow(self, clock: Clock) -> AsyncIterator[Instance]:
        places = self._places = self._places or asyncio.Semaphore(self._size)
        with clock.stopped():
            await places.acquire()
        instance = self._idle.pop() if self._idle else Instance()
        try:
            if instance.env is None:
                instance.env = await instance.call(self._make)
            yield instance
        finally:
            if instance.is_busy:  # it hangs in a call, so a new one takes its place
                instance.strand.submit(lambda: _close(instance.env))
            else:
                self._idle.append(instance)
            places.release()

    async def reset(self, instance: Instance, seed: int) -> Any:
        """Many environments, all of GEM's among them, draw their task from `random`, which every thread shares."""
        if self._draws_globally is False or is_async(instance.env.reset):
            return await instance.call(instance.env.reset, seed=seed)
        return await instance.call(self._reset_undisturbed, instance.env, seed)

    def _reset_undisturbed(self, env: Any, seed: int) -> Any:
        """Another episode's `step` may draw meanwhile. Two resets that end in the same state were left alone."""
        previous = None
        for _ in range(MAX_RESETS):
            with _global_generators:
                if self._draws_globally is False:  # found out while this thread waited for the lock
                    break
                result, states, has_drawn = _seeded(lambda: env.reset(seed=seed), seed)
                self._draws_globally = self._draws_globally or has_drawn
            if not self._draws_globally or states == previous:
                return result
            previous = states
        return env.reset(seed=seed)

    async def close(self) -> None:
        idle, self._idle, self._places = self._idle, [], None
        closing = [asyncio.ensure_future(i.call(i.env.close)) for i in idle if hasattr(i.env, "close")]
        if closing:
            await asyncio.wait(closing, timeout=CLOSING_SECONDS)


def _close(env: Any) -> None:
    if hasattr(env, "close") and not is_async(env.close):
        env.close()
