"""Gym-style environments: their prompts and rewards, their pool, and their seeds."""

import asyncio
import itertools
import random
import re
import threading
import time
from pathlib import Path

import pytest
import tiny

from deepspeed_rl import Task
from deepspeed_rl.config.tasks import EnvSettings
from deepspeed_rl.workflows.environment import EnvWorkflow, build_env_factory


def build_workflow(env_class, tokenizer=None, **settings):
    settings = EnvSettings(**settings)
    return EnvWorkflow(build_env_factory(settings, env_class, tokenizer, 0, Path()), settings)


def get_ok_flags(results):
    return [status.ok for status, _ in results]


def assert_one_prompt_per_group(results):
    """Checks that the episodes of a group share a prompt, which no other group has."""
    all_prompts = set()
    for _, experiences in results:
        prompts = {tuple(experience.prompt_ids) for experience in experiences}
        assert len(prompts) == 1
        all_prompts |= prompts
    assert len(all_prompts) == len(results)


class Countdown:
    """Three turns, with the rewards 2, 1 and 0."""

    def reset(self, seed=None):
        self.left = 3
        return "go", {}

    def step(self, text):
        self.left -= 1
        return f"{self.left} left", self.left, self.left == 0, False, {}


class AsyncCountdown(Countdown):
    async def reset(self, seed=None):
        return super().reset(seed)

    async def step(self, text):
        await asyncio.sleep(0)
        return super().step(text)


@pytest.mark.parametrize("env_class", [Countdown, AsyncCountdown])
def test_observations_are_masked_and_all_rewards_count(scripted, chatml, env_class):
    workflow = build_workflow(env_class, template="{json} {observation}!", system_prompt="s")

    status, (experience,) = scripted("x").run_task(Task(workflow=workflow))

    assert chatml.decode(experience.tokens) == (
        "<bos>system\ns<eos>\n"
        "<bos>user\n{json} go!<eos>\n<bos>assistant\nx<eos>\n"
        "<bos>user\n2 left<eos>\n<bos>assistant\nx<eos>\n"
        "<bos>user\n1 left<eos>\n<bos>assistant\nx<eos>"
    )
    assert chatml.decode(experience.generated_ids) == "x<eos>" * 3
    assert experience.turn_rewards == [2, 1, 0]
    assert experience.reward == 3
    assert status.metric["turns"] == 3


def test_without_a_chat_template_the_history_is_one_sequence(scripted, chatml):
    workflow = build_workflow(Countdown, apply_chat_template=False)
    _, (experience,) = scripted("x").run_task(Task(workflow=workflow))
    assert chatml.decode(experience.tokens) == "gox<eos>2 leftx<eos>1 leftx<eos>"


def test_without_history_each_observation_starts_a_new_sequence(scripted, chatml):
    workflow = build_workflow(Countdown, history=False, apply_chat_template=False, max_turns=2)

    status, experiences = scripted("x").run_task(Task(workflow=workflow))

    texts = [chatml.decode(experience.tokens) for experience in experiences]
    assert texts == ["gox<eos>", "2 leftx<eos>"]
    assert [experience.reward for experience in experiences] == [2, 1]
    assert status.metric["reward"] == 3


def test_limits_on_observations_and_on_the_context(scripted, chatml):
    class Verbose(Countdown):
        def step(self, text):
            return "<" + "\ud800" * 999 + ">", 1, False, False, {}

    workflow = build_workflow(Verbose, max_observation_chars=21)
    status, (experience,) = scripted("x", context=150).run_task(Task(workflow=workflow))

    assert "<??????\n[...]\n??????>" in chatml.decode(experience.tokens)
    assert len(experience.tokens) <= 151
    assert experience.finish_reason == "length"
    assert experience.reward == len(experience.turn_lengths) < workflow.settings.max_turns
    assert status.metric["truncated"] == 1
    assert status.metric["observation_cut"] == 1


@pytest.mark.slow
def test_the_pool_is_bounded_and_gets_its_instances_back_whatever_happens(scripted):
    # The task's seed decides what the environment's step does.
    raises, malformed, works, hangs = range(4)
    created = []
    closed = []
    in_use = []
    stop_hanging = threading.Event()

    class Fragile:
        def __init__(self):
            created.append(self)

        def reset(self, seed=None):
            self.behavior = seed
            return "go", {}

        def step(self, text):
            assert self not in in_use
            in_use.append(self)
            stop_hanging.wait(60 if self.behavior == hangs else 0.005)
            in_use.remove(self)
            if self.behavior == raises:
                raise RuntimeError("The step has failed.")
            if self.behavior == malformed:
                return "", 1, True, False
            return "", 1, True, False, {}

        def close(self):
            closed.append(self)

    runner = scripted(timeout=1)
    workflow = build_workflow(Fragile, pool_size=2)

    seeds = [raises, malformed, works] * 4
    results = runner.run_tasks([Task(workflow=workflow, seed=seed) for seed in seeds])
    assert get_ok_flags(results) == [False, False, True] * 4
    assert "must return (text, reward, terminated, truncated, info)" in results[1][0].message
    assert len(created) == 2

    seeds = [hangs, hangs, works, works]
    results = runner.run_tasks([Task(workflow=workflow, seed=seed) for seed in seeds])
    assert get_ok_flags(results) == [False, False, True, True]
    assert len(created) == 4  # The two that hang have been replaced.

    stop_hanging.set()
    runner.close()
    tiny.wait_until(lambda: set(closed) == set(created))


@pytest.mark.parametrize("is_async", [False, True])
def test_the_instances_of_a_failed_group_return_to_the_pool(scripted, is_async):
    created = []
    step_numbers = itertools.count()

    def fail_every_fourth_step():
        if next(step_numbers) % 4 == 0:
            raise RuntimeError("The step has failed.")

    class Flaky(Countdown):
        def __init__(self):
            created.append(self)

        def step(self, text):
            fail_every_fourth_step()
            time.sleep(0.05)
            return super().step(text)

    class AsyncFlaky(Flaky):
        async def step(self, text):
            fail_every_fourth_step()
            await asyncio.sleep(0.05)
            return Countdown.step(self, text)

    runner = scripted()
    workflow = build_workflow(AsyncFlaky if is_async else Flaky, pool_size=4)
    for _ in range(4):
        status, _ = runner.run_task(Task(workflow=workflow), 4)
        assert "The step has failed" in status.message
    assert len(created) <= 4


def test_slow_steps_overlap(scripted):
    barrier = threading.Barrier(64)

    class WaitsForAll(Countdown):
        def step(self, text):
            barrier.wait(30)
            return super().step(text)

    workflow = build_workflow(WaitsForAll, pool_size=64)
    status, _ = scripted().run_task(Task(workflow=workflow), 64)
    assert status.ok


@pytest.mark.parametrize("is_async", [False, True])
def test_a_group_gets_one_task_even_from_the_global_generator(scripted, is_async):
    class UsesGlobalRng(Countdown):
        def reset(self, seed=None):
            super().reset()
            time.sleep(0.005)  # Other threads could draw meanwhile.
            return str(random.randrange(10**9)), {}

        def step(self, text):
            random.random()
            return super().step(text)

    class AsyncUsesGlobalRng(UsesGlobalRng):
        async def reset(self, seed=None):
            await asyncio.sleep(0.001)
            return super().reset(seed)

    workflow = build_workflow(AsyncUsesGlobalRng if is_async else UsesGlobalRng, pool_size=5)
    results = scripted().run_tasks([Task(workflow=workflow, task_id=i) for i in range(6)], 4)
    assert_one_prompt_per_group(results)


@pytest.mark.parametrize("interrupted", ["__init__", "reset", "step"])
def test_an_aborted_call_changes_no_other_task_and_its_instance_is_closed(
    scripted, chatml, interrupted
):
    has_begun, has_aborted, next_reset_has_begun, has_drawn = (threading.Event() for _ in range(4))
    created = []
    closed = []

    def draw_late(method):
        if method == interrupted and not has_begun.is_set():
            has_begun.set()
            has_aborted.wait(30)
            # The next reset must not begin, so this wait runs out.
            next_reset_has_begun.wait(0.2)
            random.random()
            has_drawn.set()

    class UsesGlobalRng:
        def __init__(self):
            created.append(self)
            draw_late("__init__")

        def reset(self, seed=None):
            if seed == 2:
                next_reset_has_begun.set()
                has_drawn.wait(30)
            draw_late("reset")
            return str(random.random()), {}

        def step(self, text):
            draw_late("step")
            return "", 0, True, False, {}

        def close(self):
            closed.append(self)

    runner = scripted()
    workflow = build_workflow(UsesGlobalRng)
    future = runner.submit(Task(workflow=workflow, seed=1))
    while not has_begun.wait(0.01):
        assert not future.done()
        runner.run_task(Task(prompt="The engine decodes only while a task is awaited."))
    runner.abort([future])
    has_aborted.set()
    _, (experience,) = runner.run_task(Task(workflow=workflow, seed=2))
    assert str(random.Random(2).random()) in chatml.decode(experience.prompt_ids)
    runner.close()
    tiny.wait_until(lambda: set(closed) == set(created))


@pytest.mark.slow
def test_a_reset_that_hangs_does_not_block_other_episodes_forever(scripted):
    class HangsOnSeedZero(Countdown):
        def reset(self, seed=None):
            if seed == 0:
                time.sleep(60)
            super().reset()
            return str(random.random()), {}

    workflow = build_workflow(HangsOnSeedZero)
    tasks = [Task(workflow=workflow, seed=seed) for seed in (1, 0, 2, 3)]
    assert get_ok_flags(scripted(timeout=1).run_tasks(tasks)) == [True, False, True, True]


def test_only_an_environment_that_ignores_its_seed_gets_a_warning(scripted, caplog):
    class IgnoresSeed(Countdown):
        def reset(self, seed=None):
            super().reset()
            return str(random.Random().random()), {}

    runner = scripted()
    runner.run_task(Task(workflow=build_workflow(Countdown)), 2)
    assert "different tasks for one seed" not in caplog.text
    runner.run_task(Task(workflow=build_workflow(IgnoresSeed)), 2)
    assert "different tasks for one seed" in caplog.text


def test_an_interrupted_episode_keeps_its_environment_and_its_unfinished_turn(scripted, chatml):
    handles = []
    env_workflow = build_workflow(Countdown)

    async def workflow(task, model):
        handles.append(model)
        return await env_workflow.run(task, model)

    runner = scripted("abcdefgh", new_tokens=6)
    engine = runner.server.engine
    future = runner.submit(Task(workflow=workflow))
    with runner.server.awake():
        runner.server.serve(lambda: engine.stats["decode_steps"] == 4)
        assert handles[0].state == "running"
    assert handles[0].state == "interrupted"

    engine.sync_weights(1)
    runner.server.serve(future.done)

    _, (experience,) = future.result()
    assert handles[0].state == "done"
    assert chatml.decode(experience.generated_ids) == "abcdef" * 3
    assert experience.versions == [0] * 4 + [1] * 14
    assert experience.info["model_version"] == 0
    assert experience.reward == 3


@pytest.mark.slow
def test_gem_tasks_are_the_same_in_a_group_and_differ_between_groups(scripted, chatml):
    pytest.importorskip("gem")
    workflow = build_workflow(None, id="rg:letter_counting", pool_size=2)
    # Each instance is reset 600 times. By default, GEM replaces its tasks after 500.
    tasks = [Task(workflow=workflow, task_id=task_id) for task_id in range(300)]

    results = scripted("\\boxed{1}").run_tasks(tasks, 4)

    assert_one_prompt_per_group(results)
    _, experiences = results[0]
    assert "\\boxed{}" in chatml.decode(experiences[0].prompt_ids)
    assert {status.metric["reward"] for status, _ in results} >= {0, 1}


def guess_by_bisection(prompt):
    low = 1
    high = 10
    for hint, number in re.findall(r"is (higher|lower) than (\d+)", prompt):
        if hint == "higher":
            low = int(number) + 1
        else:
            high = int(number) - 1
    return f"\\boxed{{{(low + high) // 2}}}"


@pytest.mark.slow
@pytest.mark.parametrize("wrappers", [[], ["concat"], ["concat_chat"]])
def test_bisection_wins_gems_guessing_game(scripted, chatml, wrappers):
    pytest.importorskip("gem")
    workflow = build_workflow(None, chatml, id="game:GuessTheNumber-v0-easy", wrappers=wrappers)
    tasks = [Task(workflow=workflow, task_id=task_id) for task_id in range(8)]

    results = scripted(guess_by_bisection).run_tasks(tasks, 2)

    assert max(status.metric["turns"] for status, _ in results) >= 3
    for status, experiences in results:
        assert status.metric["reward"] == 1
        first = [experience.tokens for experience in experiences if experience.id.run == 0]
        second = [experience.tokens for experience in experiences if experience.id.run == 1]
        assert first == second
        # A wrapper rewrites the history, which may start a new sequence in each turn.
        max_sequences = status.metric["turns"] if wrappers else 1
        assert 1 <= len(first) <= max_sequences
