"""TRL's `environment_factory`: each sample of a generation has an instance of its own."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence

from deepspeed_rl.config.tasks import EnvSettings
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.sampling.prompts import DatasetRow, make_empty_chat
from deepspeed_rl.integrations.trl.sampling.tool_loop import (
    ToolFunction,
    TrlToolLoop,
    accepts,
    add_task_images,
    build_schema,
    get_task_messages,
    get_tool_name,
)
from deepspeed_rl.integrations.trl.sampling.user_calls import call_in_episode
from deepspeed_rl.integrations.trl_environment import (
    NOT_TOOLS,
    NamedPools,
    append_observation,
    choose_pool,
)
from deepspeed_rl.rewards.leases import EnvironmentLease
from deepspeed_rl.rewards.scorer import TRACE_KEY
from deepspeed_rl.stateful import find_state_owner
from deepspeed_rl.types import Experience, Task, TextOrChat, ToolSchema
from deepspeed_rl.workflows.environment import copy_row
from deepspeed_rl.workflows.handle import ModelHandle
from deepspeed_rl.workflows.workflow import Environment, UserValue


class Instances:
    """The instances of one factory. The n-th sample of each generation gets the n-th."""

    def __init__(self, factory: Callable[[], UserValue]) -> None:
        self._factory = factory
        self._instances: list[UserValue] = []
        self._in_use: set[int] = set()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        # A Ray actor makes its own.
        return Instances, (self._factory,)

    def lend(self, on_release: Callable[[], object]) -> EnvironmentLease:
        with self._lock:
            index = min(set(range(len(self._instances) + 1)) - self._in_use)
            if index == len(self._instances):
                self._instances.append(self._factory())
            self._in_use.add(index)

        def release() -> None:
            self._in_use.discard(index)
            on_release()

        return EnvironmentLease(self._instances[index], release)

    async def get_states(self) -> list[UserValue]:
        return [env.state_dict() for env in self._instances if find_state_owner(env)]

    async def load_states(self, states: list[UserValue], beyond_size: bool = True) -> None:
        for state in states:
            self._instances.append(self._factory())
            self._instances[-1].load_state_dict(state)


class EnvironmentWorkflow(Environment):
    """Resets an instance with the row, and offers its public methods as tools.

    Args:
        loop: Rolls out an episode.
        plain_loop: Replaces `loop` if there are no tools. TRL then keeps the script's chat
            template, and leaves a reply's reasoning in its content.
        factory: A function that makes an instance, or a dict of those. With a dict, a row's
            `environment` column chooses one.
        tools: The tools that every episode has, besides those methods.
        settings: The `env` block of the config.
        max_eval_instances: The most instances that an evaluation uses at once. It must suffice
            for a group.
        needs_rewards: False if an episode may go without a reward.
    """

    accepts_rewards = True

    def __init__(
        self,
        loop: TrlToolLoop,
        plain_loop: TrlToolLoop,
        factory: UserValue,
        tools: Sequence[ToolFunction],
        settings: EnvSettings,
        max_eval_instances: int,
        needs_rewards: bool,
    ) -> None:
        factories = factory if isinstance(factory, Mapping) else {None: factory}
        if not all(map(callable, factories.values())):
            raise InputError(
                "environment_factory is a class, a function that makes an instance, or a dict of "
                f"those; got {factory!r:.80}."
            )
        for each in factories.values():
            if hasattr(each, "state_dict") and not hasattr(each, "load_state_dict"):
                warn_once(f"{each.__name__} has no load_state_dict, so its state is not saved.")
        self.settings = settings
        self._needs_rewards = needs_rewards
        self._loop = loop
        self._plain_loop = plain_loop
        self._max_eval_instances = max_eval_instances
        # A semaphore belongs to one event loop, and each run has another.
        self._eval_slots: asyncio.Semaphore | None = None
        self._tools = list(tools)
        self._pools = {name: Instances(each) for name, each in factories.items()}
        self._schemas_by_class: dict[type, list[ToolSchema]] = {}

    def list_tool_functions(self) -> dict[str, object]:
        return {get_tool_name(tool): tool for tool in self._tools}

    def get_stateful_pool(self) -> NamedPools:
        return NamedPools(self._pools)

    async def close(self) -> None:
        """TRL closes no instance. A method named `close` is a tool like any other."""
        self._eval_slots = None

    async def run(self, task: Task, model: ModelHandle) -> list[Experience]:
        row = copy_row(task)
        call = functools.partial(call_in_episode, model=model, timeout=self._loop.timeout)
        lease = await self._borrow(choose_pool(self._pools, row), task, model)
        try:
            env: UserValue = lease.env
            # Without a dataset, TRL's rows have only an empty prompt.
            if not task.row and accepts(env.reset, {"prompt": None}):
                row = {"prompt": make_empty_chat()}
            observation = await call(functools.partial(env.reset, **row))
            messages = append_observation(get_task_messages(task), observation)
            tools = [*self._tools, *_list_methods(env)]
            if type(env) not in self._schemas_by_class:
                self._schemas_by_class[type(env)] = [build_schema(tool) for tool in tools]
            loop = self._loop if tools or len(self._pools) > 1 else self._plain_loop
            prompt: TextOrChat = add_task_images(messages, task)
            if loop is self._plain_loop and observation is None and _has_text_prompt(task):
                # Nothing needs a chat, so TRL applies no chat template.
                prompt = task.prompt
            episode = await loop.run(
                model,
                prompt,
                {get_tool_name(tool): tool for tool in tools},
                self._schemas_by_class[type(env)],
            )
            reward = None
            if hasattr(env, "get_reward"):
                if task.reward:
                    warn_once(
                        "An environment's get_reward is called as soon as its episode ends. TRL "
                        "calls it after reward_funcs, which shows if either changes the instance."
                    )
                reward = await call(env.get_reward)
            elif self._needs_rewards and not task.reward:
                raise ValueError(
                    f"{type(env).__name__} has no get_reward. Define it, or pass reward_funcs."
                )
        except BaseException:
            lease.release()
            raise

        last = episode[-1]
        if reward is not None:
            reward = float(reward)
            last.metrics[f"reward/{type(env).__name__}"] = reward
        trace = last.info.pop(TRACE_KEY)
        if task.reward:
            last.info[TRACE_KEY] = trace._replace(environment=lease, reward=reward)
        else:
            last.reward = reward
            lease.release()
        return episode

    async def _borrow(self, pool: Instances, task: Task, model: ModelHandle) -> EnvironmentLease:
        loop = asyncio.get_running_loop()
        slots = None
        if task.is_eval:
            slots = self._eval_slots or asyncio.Semaphore(self._max_eval_instances)
            self._eval_slots = slots
            with model.clock.paused():
                await slots.acquire()

        def free_slot() -> None:
            if slots and not loop.is_closed():
                loop.call_soon_threadsafe(slots.release)

        try:
            return await call_in_episode(lambda: pool.lend(free_slot), model, self._loop.timeout)
        except BaseException:
            free_slot()
            raise


def _has_text_prompt(task: Task) -> bool:
    return isinstance(task.row, DatasetRow) and isinstance(task.row.get("prompt"), str)


def _list_methods(env: object) -> list[ToolFunction]:
    names = [name for name, _ in inspect.getmembers(type(env), inspect.isfunction)]
    return [getattr(env, name) for name in names if name not in NOT_TOOLS and name[0] != "_"]
