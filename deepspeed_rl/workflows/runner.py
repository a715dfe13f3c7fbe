"""Rolls out and scores tasks, hundreds at once, in a background event loop.

The engine never leaves the thread that owns the GPU. That thread serves the tasks' generation
requests while it waits for their results.
"""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar, cast

from deepspeed_rl.concurrency.threads import CLOSE_TIMEOUT_SECONDS, LoopThread, run_with_semaphore
from deepspeed_rl.concurrency.user_loop import UserLoop, current_user_loop
from deepspeed_rl.config.rollout import SamplingConfig
from deepspeed_rl.config.settings import AUXILIARY_NEW_TOKENS, TIMEOUT_SECONDS, AuxiliarySettings
from deepspeed_rl.rewards.failures import find_group_failure
from deepspeed_rl.rewards.reward import Reward
from deepspeed_rl.rewards.scorer import RewardError, UnusableTaskError
from deepspeed_rl.rollout.server import EngineServer, ModelService
from deepspeed_rl.rollout.streaming import StreamingEngine
from deepspeed_rl.seeds import derive_seed
from deepspeed_rl.stateful import find_state_owner
from deepspeed_rl.types import Experience, Result, Status, Task
from deepspeed_rl.workflows.model import Model
from deepspeed_rl.workflows.scoring import compute_group_metrics, score_group
from deepspeed_rl.workflows.single_turn import is_single_turn, sample_group
from deepspeed_rl.workflows.tool_state import StateAccessors, add_tool_states
from deepspeed_rl.workflows.workflow import BuiltinWorkflow, UserValue, WorkflowLike

if TYPE_CHECKING:
    from deepspeed_rl.multimodal.image_reader import ImageReader
    from deepspeed_rl.workflows.executor import WorkflowExecutor

logger = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 256
# The wait for a loop to become idle is bounded, because a workflow may be blocking that loop.
MAX_IDLE_WAIT_SECONDS = 0.3

T = TypeVar("T")

# An engine, or the settings of a model behind an OpenAI-compatible API.
AuxiliaryModel: TypeAlias = (
    StreamingEngine | ModelService | AuxiliarySettings | Mapping[str, UserValue]
)
_Rollout: TypeAlias = Callable[[Task, Model, range], Awaitable[list[list[Experience]]]]


class TaskRunner(Protocol):
    """What the trainer needs of a runner: a `WorkflowRunner`, or Ray actors that hold one each."""

    def submit(
        self, task: Task, repeat_times: int, *, gate: asyncio.Semaphore | None
    ) -> Future[Result]:
        """Starts `repeat_times` episodes of the task, as soon as `gate` admits it."""

    def wait_until_idle(self) -> None:
        """Waits until the submitted tasks have made their first call to the model."""

    def abort(self, futures: Sequence[Future[Result]]) -> None:
        """Cancels these tasks, and waits until that has reached their calls to the model."""

    def list_state_accessors(
        self, workflow: WorkflowLike | None, arguments: dict[str, UserValue]
    ) -> list[StateAccessors]:
        """Returns how a checkpoint reads and loads each copy of a workflow that has a state."""

    def close(self) -> None:
        """Cancels the tasks that still run, and frees the runner's resources."""


class WorkflowRunner:
    """Turns tasks into scored experiences.

    Args:
        engine: An engine from `build_rollout`.
        sampling: How the policy is sampled.
        timeout: The most seconds that a workflow may take. Waiting for the model does not count.
        auxiliary_models: Judges and simulated users by name. Each is another engine, or
            `{"base_url": ..., "model": ...}`.
        eval_sampling: Replaces `sampling` for tasks with `is_eval`.
        tool_parser: Reads tool calls from a reply, as `rl.tool_parser` does.
        images: Reads the images in messages. The default is the engine's reader, if it has one.

    Attributes:
        counts: The numbers of tasks that have ended, under "ok", "failed" and "unusable".
    """

    def __init__(
        self,
        engine: StreamingEngine | ModelService,
        sampling: SamplingConfig | None = None,
        *,
        timeout: float | None = TIMEOUT_SECONDS,
        auxiliary_models: Mapping[str, AuxiliaryModel] | None = None,
        eval_sampling: SamplingConfig | None = None,
        tool_parser: Callable[..., UserValue] | None = None,
        images: ImageReader | None = None,
    ) -> None:
        if isinstance(engine, StreamingEngine):
            self.server = EngineServer(engine)
        else:
            # A Ray actor's service cannot `serve`. It has no need to, because it only `submit`s.
            self.server = cast(EngineServer, engine)
        self.timeout = timeout
        self.counts: Counter[str] = Counter()

        sampling = sampling or SamplingConfig(DEFAULT_NEW_TOKENS)
        sampling.check()
        images = images or getattr(engine, "images", None)
        self._model = Model(self.server, sampling, tool_parser, images)
        self._eval_model = self._model
        if eval_sampling:
            eval_sampling.check()
            self._eval_model = Model(self.server, eval_sampling, tool_parser, images)
        self._auxiliary_models = {
            name: self._build_auxiliary_model(model)
            for name, model in (auxiliary_models or {}).items()
        }

        self._executor: WorkflowExecutor | None = None
        self._executor_lock = threading.Lock()
        self._logged_errors: set[str] = set()
        # Users' async code gets a loop of its own, so that it cannot block the timeouts in ours.
        self._user_loop = UserLoop(timeout)
        self._thread = LoopThread("workflows")

    def run_task(self, task: Task, repeat_times: int = 1, run_id_base: int = 0) -> Result:
        """Rolls out one task, and decodes in the calling thread until it ends.

        Several threads may call this at once. Their requests share the engine's batches.

        Args:
            task: The prompt, with its workflow and its reward.
            repeat_times: The number of episodes.
            run_id_base: The `run` in the id of the first episode. Seeds derive from it.

        Returns:
            The status, and the experiences of all episodes. A task with `is_eval` gives none.
        """
        return self.run_tasks([task], repeat_times, run_id_base)[0]

    def run_tasks(
        self, tasks: Iterable[Task], repeat_times: int = 1, run_id_base: int = 0
    ) -> list[Result]:
        """Rolls out all tasks at once, as `run_task` does one. Returns their results in order."""
        submitted = [(task, self.submit(task, repeat_times, run_id_base)) for task in tasks]
        futures = [future for _, future in submitted]
        try:
            self.wait_until_idle()
            # The last task tends to end last, so asking it first keeps this check short.
            self.server.serve(lambda: all(future.done() for future in reversed(futures)))
        finally:
            for future in futures:
                future.cancel()
        results = []
        for task, future in submitted:
            status, experiences = future.result()
            results.append((status, [] if task.is_eval else experiences))
        return results

    def submit(
        self,
        task: Task,
        repeat_times: int = 1,
        run_id_base: int = 0,
        gate: asyncio.Semaphore | None = None,
    ) -> Future[Result]:
        """Starts a task, as soon as `gate` admits it. The caller must serve the engine itself.

        Unlike `run_task`, the result also has the experiences of an evaluation, which the trainer
        needs in order to finish their rewards.
        """
        if repeat_times < 1:
            raise ValueError(f"repeat_times must be at least 1; got {repeat_times}")
        if not self.is_alive():
            raise RuntimeError("This runner has been closed.")
        run_ids = range(run_id_base, run_id_base + repeat_times)
        model = self._eval_model if task.is_eval else self._model
        roll_out: _Rollout = sample_group
        if not is_single_turn(task, model):
            roll_out = self._get_executor().run_group
        future = self._thread.submit(
            run_with_semaphore(
                gate, lambda: self._roll_out_and_score(task, model, run_ids, roll_out)
            )
        )
        future.add_done_callback(self.server.notify)
        return future

    async def _roll_out_and_score(
        self, task: Task, model: Model, run_ids: range, roll_out: _Rollout
    ) -> Result:
        start_time = time.perf_counter()
        current_user_loop.set(self._user_loop)
        if task.seed is None:
            seed = derive_seed(self._model.sampling.seed or 0, task.batch_id, task.task_id)
            task = replace(task, seed=seed)

        try:
            episodes = await roll_out(task, model, run_ids)
            await score_group(task, episodes, model)
            # The trainer's reward is not complete yet, so the trainer checks that itself.
            failure = None if isinstance(task.reward, Reward) else find_group_failure(episodes)
            if failure:
                raise RuntimeError(failure)
        except UnusableTaskError as error:
            if not self.counts["unusable"]:
                logger.warning("%s Such rows are skipped, and tasks/unusable counts them.", error)
            self.counts["unusable"] += 1
            return Status(False, {"unusable": 1.0}, str(error)), []
        except Exception as error:
            if isinstance(error, RewardError) and isinstance(task.reward, Reward):
                raise  # A broken reward stops the trainer, and does not merely fail one task.
            metrics = {"time_per_task": time.perf_counter() - start_time}
            return Status(False, metrics, self._report_failure(task, error)), []

        self.counts["ok"] += 1
        metrics = compute_group_metrics(episodes)
        metrics["time_per_task"] = time.perf_counter() - start_time
        experiences = [experience for episode in episodes for experience in episode]
        failure = next((each.failure for each in experiences if each.failure), None)
        return Status(True, metrics, failure), experiences

    def wait_until_idle(self) -> None:
        """Waits until the submitted tasks have made their first call to the model.

        They then start in one batch, which is the same in every run.
        """
        self._thread.wait_until_idle(MAX_IDLE_WAIT_SECONDS)
        user_thread = self._user_loop.current
        if user_thread:
            user_thread.wait_until_idle(MAX_IDLE_WAIT_SECONDS)
            self._thread.wait_until_idle(MAX_IDLE_WAIT_SECONDS)

    def abort(self, futures: Sequence[Future[Result]]) -> None:
        for future in futures:
            future.cancel()
        self.wait_until_idle()

    def get_state_accessors(
        self, workflow: WorkflowLike | None, arguments: dict[str, UserValue]
    ) -> StateAccessors | None:
        """Returns how a checkpoint reads and loads a workflow's state, or None if it has none."""
        if workflow is None:
            return None
        pool = self._get_executor().get_stateful_pool(workflow, arguments)
        if pool is not None:
            return (
                lambda: self._call_in_loop(pool.get_states),
                lambda states: self._call_in_loop(pool.load_states, states),
            )
        owner = find_state_owner(workflow)
        return (owner.state_dict, owner.load_state_dict) if owner else None

    def list_state_accessors(
        self, workflow: WorkflowLike | None, arguments: dict[str, UserValue]
    ) -> list[StateAccessors]:
        accessors = self.get_state_accessors(workflow, arguments)
        if isinstance(workflow, BuiltinWorkflow):
            accessors = add_tool_states(accessors, workflow.list_tool_functions())
        return [accessors] if accessors else []

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Cancels the tasks that still run, and closes the environments and the endpoint."""
        if not self.is_alive():
            return
        wait([self._thread.submit(self._close_in_loop())], timeout=3 * CLOSE_TIMEOUT_SECONDS)
        self._thread.close()
        self._user_loop.close()
        if self._executor:
            self._executor.close_endpoint()

    def __enter__(self) -> WorkflowRunner:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _get_executor(self) -> WorkflowExecutor:
        """Creates the executor on first use, so that a single-turn run never imports it.

        The caller's thread does this. In the event loop, the import would delay the first batch.
        """
        with self._executor_lock:
            if self._executor is None:
                from deepspeed_rl.workflows.executor import WorkflowExecutor

                self._executor = WorkflowExecutor(
                    self._auxiliary_models, self._user_loop, self.timeout
                )
            return self._executor

    def _build_auxiliary_model(self, model: AuxiliaryModel) -> Model | AuxiliarySettings:
        if isinstance(model, AuxiliarySettings):
            return model
        if isinstance(model, Mapping):
            return AuxiliarySettings(**model)
        if isinstance(model, StreamingEngine):
            model = EngineServer(model, self.server)
        return Model(model, SamplingConfig(AUXILIARY_NEW_TOKENS))

    def _report_failure(self, task: Task, error: Exception) -> str:
        """Counts and logs a failed task, with the traceback of a new error. Returns the message."""
        self.counts["failed"] += 1
        message = f"{type(error).__name__}: {error}"
        task_name = task.source or f"Task {task.task_id} of batch {task.batch_id}"
        exc_info = None if message in self._logged_errors else error
        logger.error("%s failed: %r", task_name, message, exc_info=exc_info)
        self._logged_errors.add(message)
        return message

    def _call_in_loop(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        """Runs an async function in the runner's loop, within the timeout, and waits for it."""

        async def call() -> T:
            current_user_loop.set(self._user_loop)
            return await asyncio.wait_for(function(*args), self.timeout)

        return self._thread.submit(call()).result()

    async def _close_in_loop(self) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task(), self._thread.main}
        if running:
            for task in running:
                task.cancel()
            await asyncio.wait(running, timeout=CLOSE_TIMEOUT_SECONDS)
        current_user_loop.set(self._user_loop)
        if self._executor:
            await self._executor.close_clients_and_environments()
