"""Runs workflows in Ray actors, so that slow environments and rewards can use other machines."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import signal
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from deepspeed_rl.compat.ray import keep_ray_local
from deepspeed_rl.concurrency.signals import handle_signals
from deepspeed_rl.concurrency.threads import CLOSE_TIMEOUT_SECONDS, LoopThread, run_with_semaphore
from deepspeed_rl.config.settings import RaySettings
from deepspeed_rl.errors import InputError, first_line
from deepspeed_rl.integrations.ray.relay import Relay, RemoteModelInfo
from deepspeed_rl.plugins import import_extra, loaded_user_modules
from deepspeed_rl.redaction import find_known_secrets
from deepspeed_rl.rollout.server import EngineServer
from deepspeed_rl.types import Experience, Result, Status, Task
from deepspeed_rl.workflows.tool_state import StateAccessors
from deepspeed_rl.workflows.workflow import UserValue, WorkflowLike

if TYPE_CHECKING:
    from ray.actor import ActorHandle

logger = logging.getLogger(__name__)

LOCAL_OBJECT_STORE_BYTES = 256 << 20
STARTUP_TIMEOUT_SECONDS = 600
# A task whose actor dies is run once more.
MAX_ATTEMPTS = 2
# An actor must never queue a call behind running tasks, which wait for the results in such calls.
ACTOR_MAX_CONCURRENCY = 10**5


def import_ray(address: str | None) -> ModuleType:
    """Imports Ray. Without a cluster's address, it is set up to stay on this machine."""
    if address is None:
        # Ray reads these when it is imported. The first is its switch for loopback, on Linux too.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    return import_extra("ray", "ray", "rl.ray")


# The decorator removes Ray's SIGTERM handler again, which would keep forked processes from ending.
@handle_signals([signal.SIGTERM], signal.SIG_DFL)
def start_ray(address: str | None) -> bool:
    """Joins the cluster at `address`, or starts a local Ray. Returns False if Ray was running."""
    ray = import_ray(address)
    if ray.is_initialized():
        return False
    if address:
        try:
            ray.init(address)
        except (ConnectionError, ValueError) as error:
            raise InputError(
                f"Cannot join Ray at {address!r}: {first_line(error)} Check rl.ray.address."
            ) from None
        return True
    with keep_ray_local():
        ray.init(
            "local",
            num_cpus=0,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=LOCAL_OBJECT_STORE_BYTES,
        )
    return True


class _WorkflowKey(NamedTuple):
    """Names a workflow to an actor. Sources may share a class, and give it other arguments."""

    shared_index: int
    arguments: dict[str, UserValue]


@dataclass(eq=False)
class _ActorRunner:
    """An actor, and what its replacement needs.

    Attributes:
        states: The states that were last read or loaded, by the `repr` of their workflows' keys.
        loading: Ray's references to the calls that load the states of the actor that it replaces.
    """

    actor: ActorHandle
    num_tasks: int = 0
    states: dict[str, tuple[_WorkflowKey, UserValue]] = field(default_factory=dict)
    loading: list[Awaitable[None]] = field(default_factory=list)


class RayRunners:
    """The `TaskRunner` that spreads a rank's tasks over `Relay` actors.

    Args:
        settings: The `rl.ray` block of the config.
        server: The rank's engine, which answers the actors' model calls.
        shared: All workflows and rewards that tasks will have. Each actor gets them only once.
        **options: The keywords of `WorkflowRunner`.
    """

    def __init__(
        self,
        settings: RaySettings,
        server: EngineServer,
        shared: Sequence[UserValue],
        **options: Any,
    ) -> None:
        self._ray = import_ray(settings.address)
        self._owns_ray = start_ray(settings.address)
        for module in loaded_user_modules:  # Other machines cannot import the user's files.
            self._ray.cloudpickle.register_pickle_by_value(module)
        self._shared = [None, *shared]

        # The models on this rank are reached through the relay. Actors call the others directly.
        self._policy = server
        self._servers: dict[str | None, EngineServer] = {None: server}
        api_models = {}
        for name, model in options["auxiliary_models"].items():
            if isinstance(model, EngineServer):
                self._servers[name] = model
            else:
                api_models[name] = model
        options["auxiliary_models"] = api_models
        model_infos = {
            name: RemoteModelInfo(model.tokenizer, model.max_tokens, model.limited_by)
            for name, model in self._servers.items()
        }

        actor_options = {
            "num_cpus": 1 if settings.address else 0,
            "scheduling_strategy": "SPREAD",
            "max_concurrency": ACTOR_MAX_CONCURRENCY,
            **settings.actor_options,
        }
        actor_class = self._ray.remote(Relay).options(**actor_options)
        # The rank's other secrets are none of the cluster's business.
        sent = self._ray.cloudpickle.dumps((self._shared, options, settings.actor_options))
        self._create_actor = functools.partial(
            actor_class.remote, model_infos, self._shared, options, find_known_secrets(sent)
        )
        self._thread = LoopThread("ray")
        self._runners: list[_ActorRunner] = []
        # These are Ray's references to the tasks that an actor still runs, and nobody awaits.
        self._cancelled_calls: list[Awaitable[object]] = []
        try:
            for _ in range(settings.runners):
                self._runners.append(self._start_runner())
            health_checks = [runner.actor.is_alive.remote() for runner in self._runners]
            self._ray.get(health_checks, timeout=STARTUP_TIMEOUT_SECONDS)
        except BaseException:
            self.close()
            raise

    def submit(
        self, task: Task, repeat_times: int, gate: asyncio.Semaphore | None
    ) -> Future[Result]:
        """Starts the task in the least busy actor, as soon as `gate` admits it."""
        return self._thread.submit(
            run_with_semaphore(gate, lambda: self._run_task(task, repeat_times))
        )

    def wait_until_idle(self) -> None:
        """Does not wait. The actors' calls join the engine's batch as they arrive."""

    def abort(self, futures: Sequence[Future[Result]]) -> None:
        for future in futures:
            future.cancel()
        self._thread.wait_until_idle(CLOSE_TIMEOUT_SECONDS)
        calls = self._cancelled_calls
        self._cancelled_calls = []
        for call in calls:
            self._ray.cancel(call)
        if calls:
            self._ray.wait(calls, num_returns=len(calls), timeout=CLOSE_TIMEOUT_SECONDS)

    def list_state_accessors(
        self, workflow: WorkflowLike | None, arguments: dict[str, UserValue]
    ) -> list[StateAccessors]:
        """Returns how a checkpoint reads and loads the workflow's state in each actor."""
        key = _WorkflowKey(self._find_shared_index(workflow), arguments)
        if not self._ray.get(self._runners[0].actor.has_state.remote(*key)):
            return []

        def get_state(index: int) -> UserValue:
            return self._thread.submit(self._get_state(index, key)).result()

        def load_state(index: int, state: UserValue) -> None:
            runner = self._runners[index]
            self._ray.get(runner.actor.load_state.remote(*key, state))
            runner.states[repr(key)] = (key, state)

        return [
            (functools.partial(get_state, index), functools.partial(load_state, index))
            for index in range(len(self._runners))
        ]

    def close(self) -> None:
        """Closes and kills the actors, and shuts Ray down if it was started for them."""
        self._thread.close()
        close_calls = [runner.actor.close.remote() for runner in self._runners]
        if close_calls:
            self._ray.wait(
                close_calls, num_returns=len(close_calls), timeout=3 * CLOSE_TIMEOUT_SECONDS
            )
        for runner in self._runners:
            self._ray.kill(runner.actor)
        if self._owns_ray:
            self._ray.shutdown()

    def _start_runner(self) -> _ActorRunner:
        actor = self._create_actor()
        self._thread.submit(self._serve_model_calls(actor))
        return _ActorRunner(actor)

    def _replace_runner(self, runner: _ActorRunner) -> None:
        if runner not in self._runners:  # Another of its tasks has replaced it already.
            return
        logger.warning("A workflow runner has died. It is replaced, and its tasks run again, once.")
        self._ray.kill(runner.actor)
        replacement = self._start_runner()
        replacement.states = runner.states
        for key, state in runner.states.values():
            replacement.loading.append(replacement.actor.load_state.remote(*key, state))
        self._runners[self._runners.index(runner)] = replacement

    async def _get_state(self, index: int, key: _WorkflowKey) -> UserValue:
        runner = self._runners[index]
        errors = self._ray.exceptions
        try:
            for call in runner.loading:
                await call
            runner.states[repr(key)] = (key, await runner.actor.get_state.remote(*key))
        except (errors.RayActorError, errors.OutOfMemoryError):
            self._replace_runner(runner)
            if repr(key) not in runner.states:
                raise
        return runner.states[repr(key)][1]

    async def _run_task(self, task: Task, repeat_times: int) -> Result:
        workflow_index = self._find_shared_index(task.workflow)
        reward_index = self._find_shared_index(task.reward)
        bare_task = replace(task, workflow=None, reward=None)
        errors = self._ray.exceptions
        for _ in range(MAX_ATTEMPTS):
            runner = min(self._runners, key=lambda runner: runner.num_tasks)
            runner.num_tasks += 1
            try:
                for call in runner.loading:
                    await call
                task_call: Awaitable[tuple[Status, list[dict[str, Any]]]] = (
                    runner.actor.run_task.remote(
                        bare_task, workflow_index, reward_index, repeat_times, self._policy.version
                    )
                )
                try:
                    status, records = await task_call
                except asyncio.CancelledError:
                    self._cancelled_calls.append(task_call)
                    raise
                return status, [Experience.from_record(record) for record in records]
            except (errors.RayActorError, errors.OutOfMemoryError) as error:
                message = f"Its runner died twice: {first_line(error)}"
                self._replace_runner(runner)
            finally:
                runner.num_tasks -= 1
        logger.error("Task %d of batch %d failed. %s", task.task_id, task.batch_id, message)
        return Status(False, {}, message), []

    def _find_shared_index(self, value: object) -> int:
        # `list.index` would call a user's `__eq__`.
        return next(index for index, shared in enumerate(self._shared) if shared is value)

    async def _serve_model_calls(self, actor: ActorHandle) -> None:
        """Polls an actor for model calls and runs them on this rank, until the actor dies."""
        policy = self._policy
        running: dict[int, asyncio.Future[object]] = {}

        def send_outcome(call_id: int, future: asyncio.Future[object]) -> None:
            del running[call_id]
            if not future.cancelled():
                outcome = future.exception() or future.result()
                actor.resolve_call.remote(call_id, outcome, policy.version)

        try:
            while True:
                for call in await actor.fetch_calls.remote(policy.version, policy.is_serving):
                    if call.method != "cancel":
                        method = getattr(self._servers[call.model_name], call.method)
                        future = asyncio.wrap_future(method(*call.arguments))
                        running[call.id] = future
                        future.add_done_callback(functools.partial(send_outcome, call.id))
                    elif call.id in running:
                        running[call.id].cancel()
        except self._ray.exceptions.RayError:
            # If the actor was only unreachable, its tasks would wait forever for their results.
            self._ray.kill(actor)
        finally:
            for future in list(running.values()):
                future.cancel()
