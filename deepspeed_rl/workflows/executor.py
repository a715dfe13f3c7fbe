"""Calls workflows: gives each episode a model handle, and enforces the timeout."""

import asyncio
from collections.abc import Mapping

from deepspeed_rl.concurrency.threads import is_async
from deepspeed_rl.concurrency.user_loop import LoopBlockedError, UserLoop
from deepspeed_rl.config.settings import AuxiliarySettings
from deepspeed_rl.errors import OutageError, first_line
from deepspeed_rl.plugins import import_integration
from deepspeed_rl.rewards.failures import FailureLog
from deepspeed_rl.seeds import episode_seed
from deepspeed_rl.stateful import find_state_owner
from deepspeed_rl.types import Experience, ExperienceId, Task
from deepspeed_rl.workflows.clock import Clock
from deepspeed_rl.workflows.handle import ContextFull, ModelHandle, SyncModelHandle
from deepspeed_rl.workflows.model import Model
from deepspeed_rl.workflows.scoring import GAVE_UP
from deepspeed_rl.workflows.user_thread import UserThread
from deepspeed_rl.workflows.validation import validate_episode
from deepspeed_rl.workflows.workflow import (
    BuiltinWorkflow,
    Environment,
    InstancePool,
    UserValue,
    WorkflowLike,
    check_workflow,
)
from deepspeed_rl.workflows.workflow_pool import WorkflowPool


class SingleTurn(BuiltinWorkflow):
    """One reply to a prompt that is not tokenized, or leaves less room than `max_new_tokens`."""

    async def run(self, task: Task, model: ModelHandle) -> list[Experience]:
        if task.prompt_ids:
            await model.sample_turn(task.tokenized_prompt, model.get_call_sampling(None, ()))
        elif isinstance(task.prompt, str):
            await model.generate(task.prompt)
        else:
            await model.chat(task.prompt)
        return model.experiences()


class WorkflowExecutor:
    """Runs the tasks that need a workflow. Its async methods run in the runner's event loop."""

    def __init__(
        self,
        auxiliary_models: Mapping[str, Model | AuxiliarySettings],
        user_loop: UserLoop,
        timeout: float | None,
    ) -> None:
        self._user_loop = user_loop
        self._timeout = timeout
        self._clients = import_integration("endpoint.clients").Clients(auxiliary_models)
        self._workflow_pools: list[WorkflowPool] = []
        self._open_environments: set[Environment] = set()
        self._failure_log = FailureLog()

    async def run_group(self, task: Task, model: Model, run_ids: range) -> list[list[Experience]]:
        """Returns an episode for each of `run_ids`.

        An episode that fails after the model has replied is kept as a failed one, since its reply
        may be the cause. Any other error cancels the rest, and is raised. So is the first error of
        a group in which every episode has failed.
        """
        errors: list[Exception] = []
        if _is_repeatable(task):
            run_ids_by_call = [run_ids]
        else:
            run_ids_by_call = [range(run_id, run_id + 1) for run_id in run_ids]
        calls = [
            asyncio.ensure_future(self._run_episodes(task, model, ids, errors))
            for ids in run_ids_by_call
        ]
        try:
            episodes_by_call = await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()
        if len(errors) == len(run_ids):
            raise errors[0]
        for error in errors:
            self._failure_log.warn(_describe_failure(error), error)
        return [episode for episodes in episodes_by_call for episode in episodes]

    def get_stateful_pool(
        self, workflow: WorkflowLike, arguments: dict[str, UserValue]
    ) -> InstancePool | None:
        """Returns the pool of the workflow's or environment's instances, if those have a state."""
        if isinstance(workflow, Environment):
            self._open_environments.add(workflow)  # Loading states creates instances.
            return workflow.get_stateful_pool()
        if isinstance(workflow, type) and find_state_owner(workflow):
            return self._get_workflow_pool(workflow, arguments)
        return None

    async def close_clients_and_environments(self) -> None:
        if self._user_loop.current:
            # An async client must be closed in the loop that opened its connections.
            closing = self._user_loop.call(self._clients.close_async_clients)
            await asyncio.wait([asyncio.ensure_future(closing)], timeout=1)
        await asyncio.gather(*(env.close() for env in self._open_environments))

    def close_endpoint(self) -> None:
        self._clients.close()

    async def _run_episodes(
        self, task: Task, model: Model, run_ids: range, errors: list[Exception]
    ) -> list[list[Experience]]:
        """Calls the workflow once. Only a repeatable workflow gets more than one run id.

        The error of an episode that is returned as a failed one is appended to `errors`.
        """
        assert task.seed is not None
        clock = Clock(self._timeout)
        version = model.service.version
        handles = []
        for run_id in run_ids:
            seed = episode_seed(task.seed, run_id)
            handle = ModelHandle(
                model, seed, clock, self._clients, task.chat_template_args, task.tokenized_prompt
            )
            handles.append(handle)
        handles[0].repeats = handles

        def validate(result: UserValue, run_id: int) -> list[Experience]:
            episode_id = ExperienceId(task.batch_id, task.task_id, run_id)
            return validate_episode(result, episode_id, version, model.sampling.temperature)

        call = asyncio.ensure_future(self._call_workflow(task.copy_for_workflow(), handles[0]))
        try:
            await self._wait_within_timeout(call, clock)
            return list(map(validate, _get_results(call, task, handles), run_ids))
        except Exception as error:
            turns_so_far = handles[0].experiences()
            if _is_repeatable(task) or not turns_so_far or _is_outage(error):
                raise
            episode = validate(turns_so_far, run_ids[0])
            episode[-1].failure = _describe_failure(error)
            errors.append(error)
            return [episode]
        finally:
            call.cancel()
            for handle in handles:
                handle.close()

    async def _call_workflow(self, task: Task, handle: ModelHandle) -> UserValue:
        workflow: UserValue = SingleTurn() if task.workflow is None else task.workflow
        check_workflow(workflow)
        if isinstance(workflow, Environment):
            self._open_environments.add(workflow)
        if _never_blocks(workflow):
            return await workflow.run(task, handle)
        if not isinstance(workflow, type):
            if task.workflow_args and hasattr(workflow, "run"):
                raise ValueError(
                    "workflow_args has no effect on a workflow that is an instance. Pass its class."
                )
            return await _call_user_workflow(workflow, UserThread(), task, handle)
        pool = self._get_workflow_pool(workflow, task.workflow_args)
        async with pool.borrow(task) as instance:
            return await _call_user_workflow(instance.workflow, instance.thread, task, handle)

    async def _wait_within_timeout(self, call: "asyncio.Future[UserValue]", clock: Clock) -> None:
        timeout = self._timeout
        poll_seconds = None if timeout is None else timeout / 10
        blocked_seconds = self._user_loop.blocked_seconds
        while not call.done():
            # Time in which the users' loop was blocked does not count, because another episode
            # may be to blame. The call that blocks the loop has a separate limit for that.
            blocked_before = blocked_seconds
            blocked_seconds = self._user_loop.blocked_seconds
            clock.discount(blocked_seconds - blocked_before)
            if timeout is not None and clock.seconds >= timeout:
                raise TimeoutError(
                    f"The workflow took more than {timeout:g} s of its own. See rl.timeout."
                )
            await asyncio.wait([call], timeout=poll_seconds)

    def _get_workflow_pool(
        self, workflow_class: type, arguments: dict[str, UserValue]
    ) -> WorkflowPool:
        # The arguments need not be hashable, so the pools are in a list.
        for pool in self._workflow_pools:
            if pool.workflow_class is workflow_class and pool.arguments == arguments:
                return pool
        pool = WorkflowPool(workflow_class, arguments)
        if pool.keeps_instances:
            self._workflow_pools.append(pool)
        return pool


async def _call_user_workflow(
    workflow: UserValue, thread: UserThread, task: Task, handle: ModelHandle
) -> UserValue:
    """Calls a function or an instance: a sync one in `thread`, an async one in the users' loop."""
    run: UserValue = getattr(workflow, "run", workflow)
    # An instance has got the arguments in its constructor.
    arguments = task.workflow_args if run is workflow else {}
    model = handle if is_async(run) else SyncModelHandle(handle, asyncio.get_running_loop())
    return await thread.call(run, task, model, **arguments)


def _get_results(
    call: "asyncio.Future[UserValue]", task: Task, handles: list[ModelHandle]
) -> list[UserValue]:
    """Returns what a finished call gave for each handle, unchecked, or raises the call's error."""
    if call.cancelled():
        raise RuntimeError("The workflow cancelled itself.")
    if len(handles) == 1 and _is_context_full(call.exception()):
        episode = handles[0].experiences()
        if episode:  # It had at least one turn, so it is truncated and has not failed.
            episode[-1].info[GAVE_UP] = True
            return [episode]
    result = call.result()
    if not _is_repeatable(task):
        return [result]
    if not isinstance(result, list | tuple) or len(result) != len(handles):
        raise ValueError(
            f"A repeatable workflow returns one episode a repeat, here {len(handles)}; "
            f"got {result!r:.80}"
        )
    return list(result)


def _describe_failure(error: Exception) -> str:
    return f"An episode failed with {type(error).__name__}: {first_line(error)}"


def _is_outage(error: Exception) -> bool:
    """True for an error that is known not to be the episode's own."""
    if isinstance(error, LoopBlockedError):
        return not error.is_at_fault
    return isinstance(error, OutageError)


def _is_repeatable(task: Task) -> bool:
    return getattr(task.workflow, "repeatable", False)


def _never_blocks(workflow: object) -> bool:
    """Returns whether the workflow is one of ours. A user's subclass of `ToolUse` is not."""
    return isinstance(workflow, Environment) or BuiltinWorkflow in type(workflow).__bases__


def _is_context_full(error: BaseException | None) -> bool:
    """Also recognizes an OpenAI client's error, and one that an agent framework has wrapped."""
    if error is None:
        return False
    return getattr(error, "code", None) == ContextFull.code or _is_context_full(error.__cause__)
