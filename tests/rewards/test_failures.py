"""No reply gains by failing, and a run that loses too many tasks stops."""

import asyncio
import itertools
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import faulty_rewards
import pytest
import torch
from stub_training import train_on_replies

from deepspeed_rl import Task, Trainer, Workflow
from deepspeed_rl.algorithms import advantages
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.errors import InputError
from deepspeed_rl.monitoring.health import HealthMonitor
from deepspeed_rl.rewards.functions import FunctionScorer
from deepspeed_rl.rewards.scorer import UnusableTaskError
from deepspeed_rl.sandbox.bubblewrap import SandboxError
from deepspeed_rl.trainer.lost_tasks import LostTasks
from deepspeed_rl.workflows.tools import ToolUse

GROUP_SIZE = 4
FAULTS = [
    *itertools.product(["group", "sample", "async"], ["raise", "abort", "exit", "nan", "inf"]),
    *itertools.product(["workflow"], ["raise", "abort", "exit", "nan"]),
    ("judge", "unreadable"),
]
SLOW_FAULTS = [("group", "hang"), ("sample", "hang"), ("async", "hang"), ("workflow", "hang")]
DEATHS = [("group", "die"), ("sample", "die")]


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        verdict = "Hm." if b"judge unreadable" in request else f"Score: {len(request) % 10}"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def judge():
    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield {"name": "judge", "args": {"base_url": url, "model": "m"}}
        server.shutdown()


async def fragile_workflow(task, model):
    reply = await model.generate(task.prompt)
    if reply.text.startswith("workflow hang"):
        await asyncio.sleep(999)
    return model.experiences(graded=faulty_rewards.grade(reply.text, "workflow"))


def train_with_faults(config, model, judge, faults, seed, **rl):
    """Trains on one group for each fault, in which one random sample has that fault."""
    rng = random.Random(seed)
    replies = []
    for scorer, fault in faults:
        heads = [f"{scorer} {fault}"] + ["no fault"] * (GROUP_SIZE - 1)
        rng.shuffle(heads)
        for head in heads:
            # A failed reply is short, so that the length penalties spare it.
            padding = "x" * rng.randrange(25) if head == "no fault" else ""
            replies.append(f"{head} {rng.randrange(10)} {rng.randrange(10)} {padding}")
    functions = [faulty_rewards.by_group, faulty_rewards.by_sample, faulty_rewards.awaited]
    entries = [{"name": name} for name in (*functions, "length_penalty", "last_number")] + [judge]
    rewards = [entry | {"weight": rng.choice([-2, -0.1, 0.1, 1])} for entry in entries]
    rl |= {"workflow": f"{__file__}:fragile_workflow", "checkpoint": {"keep": 0}}
    rl |= {"prompts_per_step": len(faults), "logged_groups": len(faults)}
    rows = [{"prompt": "?", "answer": 3}]
    return train_on_replies(config, rewards, rows, replies, model=model, **rl)


def assert_failures_rank_last(run, num_faults):
    num_failed = 0
    for _, group in itertools.groupby(run.samples, lambda sample: sample["task"]):
        samples = list(group)
        graded = [sample for sample in samples if sample["completion"].startswith("no fault")]
        for sample in samples:
            assert ("failure" in sample) == (sample not in graded)
            if sample not in graded:
                num_failed += 1
                assert sample["reward"] == min(other["reward"] for other in graded)
                assert sample["advantage"] <= min(other["advantage"] for other in graded) + 1e-5
    assert num_failed == num_faults
    assert run.history[0]["response/failed"] == 1 / GROUP_SIZE
    assert run.history[0]["tasks/failed"] == 0


@pytest.mark.parametrize(
    ("seed", "algorithm"),
    list(
        enumerate(
            [
                {"advantage": "standardized"},
                {"advantage": "centered", "overlong_penalty": 20, "overlong_buffer": 30},
                {"advantage": "leave_one_out", "kl_coef": 1, "kl_in": "reward", "whiten": True},
                {"name": "reinforce_pp", "gamma": 0.9},
                {"advantage": f"{faulty_rewards.__file__}:favors_the_short"},
                {"name": "ppo", "overlong_penalty": 5, "overlong_buffer": 30},
                {"name": "gdpo", "overlong_penalty": 5, "overlong_buffer": 30},
            ]
        )
    ),
)
def test_no_fault_ranks_a_sample_above_a_graded_one(config, chat_model, judge, seed, algorithm):
    run = train_with_faults(
        config, chat_model, judge, FAULTS, seed, algorithm=algorithm, reward_workers=0
    )
    assert_failures_rank_last(run, len(FAULTS))


@pytest.mark.slow
def test_nor_does_a_hang_or_a_dead_worker(config, chat_model, judge):
    faults = [*SLOW_FAULTS, *DEATHS, ("group", "raise"), ("sample", "exit"), ("sample", "abort")]
    limits = {"reward_timeout": 1, "timeout": 2}
    run = train_with_faults(config, chat_model, judge, faults, 0, reward_workers=2, **limits)
    assert_failures_rank_last(run, len(faults))


@pytest.mark.parametrize("turn_credit", ["sum", "return_to_go"])
# GDPO reads the single rewards, so tests/trainer/test_gdpo.py has its cases.
@pytest.mark.parametrize("name", [name for name in advantages.ADVANTAGES if name != "decoupled"])
def test_nor_do_penalties_turns_a_critic_or_a_teacher(name, turn_credit):
    settings = SimpleNamespace(std_epsilon=1e-4, turn_credit=turn_credit, gamma=0.9, lam=0.8)
    for seed in range(20):
        generator = torch.Generator().manual_seed(seed)
        # Each turn has one action, whose reward includes any penalty.
        turns = torch.randint(1, 4, (12,), generator=generator)
        episode = torch.arange(12).repeat_interleave(turns)
        turn = torch.cat([torch.arange(count) for count in turns])
        action_rewards, values = torch.randn(2, len(episode), generator=generator).double()
        rewards = torch.zeros(12).double().index_add(0, episode, action_rewards)
        groups = torch.arange(12) // 4
        failed = torch.arange(12) % 4 == seed % 4
        rollouts = advantages.Rollouts(
            settings, rewards, groups, episode, turn, action_rewards, values=values, failed=failed
        )
        rollouts.old_logprobs, rollouts.teacher_logprobs = torch.randn(
            2, len(episode), generator=generator, dtype=torch.float64
        )
        advantages.lower_failed_rewards(rollouts)
        result = advantages.ADVANTAGES[name](rollouts)
        result = result[episode] if len(result) == 12 else result
        result = advantages.lower_failed_advantages(rollouts, result)

        for bad, good in itertools.product(range(12), repeat=2):
            if failed[bad] and not failed[good] and groups[bad] == groups[good]:
                of_bad = result[episode == bad]
                of_good = result[episode == good]
                assert of_bad.mean() <= of_good.mean() + 1e-9
                if name in advantages.GROUP_ADVANTAGES:
                    assert all(a <= b + 1e-9 for a, b in zip(of_bad, of_good, strict=False))


@pytest.mark.parametrize("weight", [1, -1])
def test_failing_never_raises_an_evaluation(config, chat_model, weight):
    def evaluate(head):
        replies = ["no fault 2 0", "no fault 5 0", f"{head} 3 0"]
        config["rl"] |= {
            "model": chat_model,
            "data": {},
            "reward": None,
            "reward_workers": 0,
            "rollout": {"engine": "stub", "options": {"replies": replies}},
            "eval": {"sampling": {"n_samples_per_prompt": 3, "max_new_tokens": 40}},
        }
        rows = [{"prompt": "?"}]
        reward = [(faulty_rewards.by_group, weight)]
        objects = {"data": rows, "eval_data": rows, "reward": reward, "workflow": fragile_workflow}
        return Trainer(config, **objects).evaluate()["eval/reward"]

    worst = min(0, 5 * weight)
    assert evaluate("group raise") == pytest.approx((7 * weight + worst) / 3)
    assert evaluate("workflow raise") == pytest.approx((7 * weight + worst) / 3)


def test_a_reply_that_breaks_a_vote_loses_it(config, chat_model):
    # With the 2 as a stand-in for the !, the 2 would win.
    run = train_on_replies(
        config, faulty_rewards.majority, replies="!211", model=chat_model, reward_workers=0
    )
    assert run.rewards == [0, 0, 1, 1]
    assert ["failure" in sample for sample in run.samples] == [True, False, False, False]
    assert run.history[0]["tasks/failed"] == 0


def test_replies_that_break_a_vote_cannot_win_it_together(config, chat_model):
    run = train_on_replies(
        config, faulty_rewards.majority, replies="!!1!", model=chat_model, reward_workers=0
    )
    assert [sample["scores"]["majority"] for sample in run.samples] == [None, None, 1, None]


@pytest.mark.parametrize(("weight", "score", "expected"), [(-1, -5, -3), (1, 5, 1), (1, -5, -5)])
def test_a_timeout_score_never_pays(config, weight, score, expected):
    async def reward(solution_str):
        if solution_str == "2":
            raise asyncio.CancelledError
        return int(solution_str)

    run = train_on_replies(config, [(reward, weight)], replies="1233", reward_timeout_score=score)
    assert run.rewards == [weight, expected, 3 * weight, 3 * weight]
    assert "failure" in run.samples[1]


def test_a_resumed_run_knows_that_its_reward_has_worked(config):
    def reward(solution_str, extra_info):
        return 1 / extra_info["divisor"]

    rows = [{"prompt": "?", "extra_info": {"divisor": divisor}} for divisor in (1, 0, 2)]
    config["rl"] |= {"data": {"shuffle": False}, "reward": None, "reward_workers": 0}
    config["rl"] |= {"prompts_per_step": 1, "checkpoint": {"every": 1}}
    config["rl"]["rollout"] = {"engine": "stub", "options": {"replies": ["1"]}}
    for steps in 1, 2:
        config["rl"]["steps"] = steps
        history = Trainer(config, data=rows, reward=reward).train()
    assert [metrics["reward/mean"] for metrics in history] == [1, 0.5]


def fails_in_company(completions):
    votes = completions if len(completions) > 1 else ["1"]
    return faulty_rewards.majority(votes)


@pytest.mark.parametrize(
    ("function", "workers"),
    [
        (fails_in_company, 0),
        pytest.param(faulty_rewards.slow_majority, 1, marks=pytest.mark.slow),
    ],
)
def test_a_vote_is_never_taken_on_part_of_a_group(config, chat_model, function, workers):
    # Alone, each reply would win its vote. The second group is replaced by the third.
    rl = {"prompts_per_step": 2, "reward_workers": workers, "reward_timeout": 0.5}
    run = train_on_replies(config, function, replies="112112!23433", model=chat_model, **rl)
    assert run.rewards == [1, 1, 0, 1, 1, 0, 1, 1]
    assert run.history[0]["tasks/failed"] == 1


def test_the_main_thread_has_the_time_limit_too(config):
    reward = faulty_rewards.swallows_interruptions
    run = train_on_replies(
        config, reward, replies=["1", "22", "1", "1"], reward_workers=0, reward_timeout=0.2
    )
    assert ["failure" in sample for sample in run.samples] == [False, True, False, False]


def test_a_reward_of_weight_0_fails_no_sample(config):
    def logged(solution_str):
        return 1 / (len(solution_str) - 1)

    rewards = [lambda solution_str: -len(solution_str), (logged, 0)]
    assert train_on_replies(config, rewards, reward_workers=0).rewards == [-1, -2] * 2


def test_a_reward_of_weight_0_fails_no_evaluation(config):
    rows = [{"prompt": "1"}]
    config["rl"] |= {"data": {}, "reward": None, "reward_workers": 0}
    config["rl"]["rollout"] = {"engine": "stub", "options": {"replies": ["1", "22"]}}
    config["rl"]["eval"] = {"sampling": {"n_samples_per_prompt": 2}}
    rewards = [lambda solution_str: 1, (lambda solution_str: 1 / (len(solution_str) - 1), 0)]
    assert Trainer(config, data=rows, eval_data=rows, reward=rewards).evaluate()["eval/reward"] == 1


def test_workflow_args_are_refused_for_an_instance(config, scripted):
    class Mine(Workflow):
        def run(self, task, model):
            raise AssertionError("It must not run without its arguments.")

    config["rl"]["workflow_args"] = {"level": 2}
    with pytest.raises(InputError, match="workflow_args has no effect"):
        Trainer(config, workflow=Mine()).train()
    status, _ = scripted("a").run_task(Task("?", workflow=Mine(), workflow_args={"level": 2}))
    assert "workflow_args has no effect" in status.message


@pytest.mark.parametrize(("error", "ok"), [(SandboxError, False), (ValueError, True)])
def test_a_broken_sandbox_is_not_blamed_on_a_sample(scripted, error, ok):
    async def workflow(task, model):
        reply = await model.generate(task.prompt)
        if reply.text == "a":
            raise error("It is broken.")
        return model.experiences(1)

    status, _ = scripted(["a", "b"]).run_task(Task("?", workflow=workflow), repeat_times=2)
    assert status.ok == ok
    assert "It is broken." in status.message


def test_an_unusable_row_is_skipped_and_is_no_failure(config, monkeypatch, caplog):
    score_async = FunctionScorer.score_async

    async def refuse_some(self, samples):
        if samples[0].task.answer != "1":
            raise UnusableTaskError("Its tests cannot fail.")
        return await score_async(self, samples)

    async def reward(solution_str):
        return 1

    monkeypatch.setattr(FunctionScorer, "score_async", refuse_some)
    rows = [{"prompt": "a", "answer": answer} for answer in "001"]
    (metrics,) = train_on_replies(config, reward, rows, prompts_per_step=8).history
    assert (metrics["tasks/unusable"], metrics["tasks/failed"]) == (16, 0)
    assert caplog.text.count("Its tests cannot fail.") == 1


def count_tasks_until_stop(outcomes, source_of=lambda index: 0):
    sources = [SimpleNamespace(title=f"source {name!r}") for name in "ab"]
    lost_tasks = LostTasks(
        SimpleNamespace(max_failure_rate=Settings.max_failure_rate, prompts_per_step=8), sources
    )
    for index, ok in enumerate(outcomes):
        try:
            lost_tasks.record(source_of(index), ok, "an error")
        except InputError:
            return index + 1
    return None


def test_a_run_stops_once_a_fifth_of_its_recent_tasks_are_lost():
    assert count_tasks_until_stop([False] * 99) == 20
    assert count_tasks_until_stop([True, True, True, True, False] * 99) == 30
    assert count_tasks_until_stop([True] * 500 + [False] * 99) == 520
    assert count_tasks_until_stop(([True] * 5 + [False]) * 99) is None
    rng = random.Random(0)
    assert count_tasks_until_stop(rng.random() > 0.05 for _ in range(20_000)) is None
    # One task in ten is the second source's, and all of those fail.
    assert count_tasks_until_stop(([True] * 9 + [False]) * 99, lambda i: int(i % 10 == 9)) == 200


def test_many_failed_samples_are_warned_of():
    monitor = HealthMonitor("float32", max_new_tokens=9, steps=9)
    warnings = [monitor.observe({"step": step, "response/failed": 0.25}) for step in (1, 2, 3)]
    assert [len(new) for new in warnings] == [0, 0, 1]
    assert "25% of the samples failed" in warnings[2][0]


def test_a_tool_that_fails_on_most_calls_is_named_with_its_error(scripted, caplog):
    calls = itertools.count()

    def search() -> str:
        raise PermissionError("the key has expired")

    def flaky() -> str:
        return str(1 / (next(calls) % 3))

    reply = "".join(
        f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>'
        for name in ("search", "flaky", "made_up")
    )
    task = Task("?", workflow=ToolUse([search, flaky], max_turns=2))
    runner = scripted(reply)
    for _ in range(12):
        runner.run_task(task)
    (warning,) = [line for line in caplog.text.splitlines() if "The tool" in line]
    assert "search has failed on 4 of its last 4 calls" in warning
    assert "PermissionError: the key has expired" in warning
