"""A bounded pool of environment instances."""

import asyncio
import bisect
import contextlib
import inspect
import itertools
import operator
from collections.abc import AsyncIterator, Callable

from deepspeed_rl.concurrency.threads import CLOSE_TIMEOUT_SECONDS, is_async, run_coroutine_sync
from deepspeed_rl.concurrency.user_loop import LoopBlockedError
from deepspeed_rl.stateful import find_state_owner
from deepspeed_rl.workflows.clock import Clock
from deepspeed_rl.workflows.global_rng import (
    get_global_rng_lock,
    get_global_rng_state,
    seed_global_rngs,
)
from deepspeed_rl.workflows.user_thread import UserThread
from deepspeed_rl.workflows.workflow import UserValue

# A cancelled call gets this long to end by itself, before its instance is replaced.
GRACE_SECONDS = 2

_instance_numbers = itertools.count()


class EnvInstance:
    """A user's environment, and the thread in which its sync methods run.

    Attributes:
        env: The environment. It is None until it is made, and once it has blocked its event loop.
        is_busy: True while the thread may still be inside a call that was cancelled.
        is_abandoned: True if that call outlasted the grace period.
        is_held: True if it stays out of the pool after its episode. See `EnvPool.hold`.
        number: Instances that were made later have higher numbers.
    """

    def __init__(self) -> None:
        self.env: UserValue = None
        self.thread = UserThread()
        self.is_busy = False
        self.is_abandoned = False
        self.is_held = False
        self.number = next(_instance_numbers)

    async def call(
        self, function: Callable[..., UserValue], *args: object, **kwargs: object
    ) -> UserValue:
        """Calls a sync function in the instance's thread, or an async one in the users' loop."""
        try:
            return await self.thread.call(function, *args, **kwargs)
        except asyncio.CancelledError:
            self.is_busy = not is_async(function)  # A thread cannot be stopped.
            raise
        except LoopBlockedError:
            self.env = None  # It is stuck in an event loop that has been abandoned.
            raise

    async def make_env(self, make: Callable[[], UserValue]) -> None:
        """Sets `env`, even if the episode is cancelled meanwhile, so that it can be closed."""

        def make_and_keep() -> UserValue:
            env = make()
            if not inspect.isawaitable(env):
                self.env = env
            return env

        self.env = await self.call(make if is_async(make) else make_and_keep)

    async def wait_for_cancelled_call(self, seconds: float | None) -> None:
        """Clears `is_busy` if the call ends within this time."""
        # The thread runs its calls in order, so this one ends after the cancelled one.
        marker = asyncio.wrap_future(self.thread.submit(lambda: None))
        await asyncio.wait([marker], timeout=seconds)
        self.is_busy = not marker.done()


class EnvPool:
    """Makes instances when they are first needed, and lends them in the order of the requests.

    Args:
        make: Returns a new environment.
        size: The most instances that are in use at once.
        calls_close: Whether `close` calls each environment's own `close`.
    """

    def __init__(self, make: Callable[[], UserValue], size: int, calls_close: bool = True) -> None:
        self._make = make
        self._size = size
        self._calls_close = calls_close
        # A semaphore belongs to one event loop, and a closed pool may be used in another.
        self._free_slots: asyncio.Semaphore | None = None
        self._idle: list[EnvInstance] = []
        # A checkpoint's states that a smaller pool has no room for go into later checkpoints.
        self._unused_states: list[UserValue] = []
        self._instances: list[EnvInstance] = []  # These are idle or in use, oldest first.
        self._reclaim_tasks: set[asyncio.Task[None]] = set()
        self._uses_global_rng: bool | None = None  # The first reset shows it.

    def __reduce__(self) -> tuple[object, ...]:
        # A Ray actor gets an empty pool.
        return EnvPool, (self._make, self._size, self._calls_close)

    @contextlib.asynccontextmanager
    async def borrow(self, clock: Clock) -> AsyncIterator[EnvInstance]:
        """Lends an instance for one episode. Waiting for a free one pauses the clock."""
        if self._free_slots is None:
            self._free_slots = asyncio.Semaphore(self._size)
        free_slots = self._free_slots
        with clock.paused():
            await free_slots.acquire()
        instance = self._idle.pop() if self._idle else self._add_instance()
        try:
            if instance.env is None:
                async with self._share_global_rng(instance, clock):
                    await instance.make_env(self._make)
            yield instance
        finally:
            if instance.is_busy:
                task = asyncio.create_task(self._reclaim(instance, free_slots))
                self._reclaim_tasks.add(task)
                task.add_done_callback(self._reclaim_tasks.discard)
            else:
                if not instance.is_held:
                    self._idle.append(instance)
                free_slots.release()

    def hold(self, instance: EnvInstance) -> Callable[[], None]:
        """Keeps a borrowed instance from later episodes, which get others in its stead.

        Returns:
            A function that puts it back, once it is no longer borrowed. Any thread may call it.
        """
        instance.is_held = True
        idle = self._idle

        def put_back() -> None:
            instance.is_held = False
            # A resumed run has its instances in this order too.
            bisect.insort(idle, instance, key=operator.attrgetter("number"))

        return put_back

    async def reset(
        self, instance: EnvInstance, seed: int, clock: Clock, arguments: dict[str, UserValue]
    ) -> UserValue:
        """Calls `reset(**arguments)`. If that draws from the global generators, it runs alone."""
        if self._may_use_global_rng:
            async with get_global_rng_lock().hold_exclusive(clock):
                if self._may_use_global_rng:  # Another episode may have found out meanwhile.
                    return await self._reset_with_seeded_rngs(instance, seed, clock, arguments)
        return await instance.call(instance.env.reset, **arguments)

    async def step(self, instance: EnvInstance, action: str, clock: Clock) -> UserValue:
        async with self._share_global_rng(instance, clock):
            return await instance.call(instance.env.step, action)

    async def close(self) -> None:
        """Closes the idle instances, and empties the pool. It can be used again afterwards."""
        await asyncio.gather(*self._reclaim_tasks, return_exceptions=True)
        idle = self._idle
        self._idle = []
        self._instances = []
        self._unused_states = []
        self._free_slots = None
        close_calls = [
            asyncio.ensure_future(instance.call(instance.env.close))
            for instance in idle
            if self._calls_close and hasattr(instance.env, "close")
        ]
        if close_calls:
            await asyncio.wait(close_calls, timeout=CLOSE_TIMEOUT_SECONDS)

    @property
    def may_have_state(self) -> bool:
        """False only for a class without a state. A function does not show what it makes."""
        factory = getattr(self._make, "func", self._make)
        return not isinstance(factory, type) or find_state_owner(factory) is not None

    async def get_states(self) -> list[UserValue]:
        """Returns the `state_dict` of each instance that has one and is not stuck in a call."""
        stateful = [
            instance
            for instance in self._instances
            if not instance.is_busy and find_state_owner(instance.env)
        ]
        states = [await instance.thread.call(instance.env.state_dict) for instance in stateful]
        return states + self._unused_states

    async def load_states(self, states: list[UserValue], beyond_size: bool = False) -> None:
        """Makes an instance for each state, up to the pool's size unless `beyond_size`.

        They are made at once and not on demand. Loaded later, an old state would undo changes to
        what the instances share.
        """
        num_used = len(states) if beyond_size else self._size
        self._unused_states = states[num_used:]
        for state in states[:num_used]:
            instance = self._add_instance()
            instance.env = await instance.call(self._make)
            await instance.call(instance.env.load_state_dict, state)
            self._idle.append(instance)

    @property
    def _may_use_global_rng(self) -> bool:
        return self._uses_global_rng is not False

    def _add_instance(self) -> EnvInstance:
        self._instances = [instance for instance in self._instances if not instance.is_abandoned]
        self._instances.append(EnvInstance())
        return self._instances[-1]

    @contextlib.asynccontextmanager
    async def _share_global_rng(self, instance: EnvInstance, clock: Clock) -> AsyncIterator[None]:
        if not self._may_use_global_rng:
            yield
            return
        async with get_global_rng_lock().hold_shared(clock), _outlast_call(instance, clock):
            yield

    async def _reset_with_seeded_rngs(
        self, instance: EnvInstance, seed: int, clock: Clock, arguments: dict[str, UserValue]
    ) -> UserValue:
        with seed_global_rngs(seed):
            state_before = get_global_rng_state()
            async with _outlast_call(instance, clock):
                result = await instance.call(instance.env.reset, **arguments)
            if not self._uses_global_rng:
                self._uses_global_rng = get_global_rng_state() != state_before
            return result

    async def _reclaim(self, instance: EnvInstance, free_slots: asyncio.Semaphore) -> None:
        """Waits for a cancelled call to end, and then frees the instance's slot.

        An instance that hangs is replaced by a new one, and is closed if its call ever ends.
        """
        try:
            await instance.wait_for_cancelled_call(GRACE_SECONDS)
            instance.is_abandoned = instance.is_busy
        finally:
            if instance.is_busy:
                instance.thread.submit(lambda: _close_env(instance.env))
            else:
                self._idle.append(instance)
            free_slots.release()


@contextlib.asynccontextmanager
async def _outlast_call(instance: EnvInstance, clock: Clock) -> AsyncIterator[None]:
    """Delays a cancellation until the instance's sync call has ended, or the episode's time has.

    That call may still draw from the global generators, which would change another reset's task.
    """
    try:
        yield
    finally:
        if instance.is_busy:
            await instance.wait_for_cancelled_call(clock.seconds_left)


def _close_env(env: UserValue) -> None:
    if not hasattr(env, "close"):
        return
    if is_async(env.close):
        run_coroutine_sync(env.close())
    else:
        env.close()
