"""GDPO: its advantages are TRL's, and it keeps the rules for failures and for signal."""

import itertools
import math
import random
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import ranks
import runs
import tiny
import torch
import trl

from deepspeed_rl import Task, Trainer
from deepspeed_rl.algorithms.advantages import center_within_groups
from deepspeed_rl.config.algorithm import AlgorithmSettings
from deepspeed_rl.errors import InputError
from deepspeed_rl.rewards.failures import give_failures_lowest_reward
from deepspeed_rl.trainer.gdpo import compute_standardized_rewards, has_decoupled_signal
from deepspeed_rl.types import Experience, Group, Status

NAN = math.nan
HALF = math.sqrt(0.5)


def make_group(weights, rows, extras=None, lengths=None, timeout_score=None):
    """Each row has an episode's scores, of which a NaN has failed. `extras` join their sums."""
    episodes = []
    ceilings = {}
    for index, row in enumerate(rows):
        last = Experience([0], scores=dict(enumerate(row)))
        last.turn_lengths = [lengths[index] if lengths else 1]
        pairs = [(w, score) for w, score in zip(weights, row, strict=True) if score is not None]
        if any(math.isnan(score) for _, score in pairs):
            last.failure = "It failed."
            if timeout_score is not None:
                ceilings[id(last)] = sum(w * (timeout_score if s != s else s) for w, s in pairs)
        elif pairs:
            last.reward = sum(w * score for w, score in pairs) + (extras[index] if extras else 0)
        episodes.append([last])
    give_failures_lowest_reward(episodes, ceilings)
    task = Task(reward=SimpleNamespace(weights=dict(enumerate(weights))))
    return Group(0, task, Status(True, {}), episodes)


def standardize(*groups, **settings):
    settings = AlgorithmSettings(std_epsilon=0, **settings)
    return compute_standardized_rewards(groups, settings, 10).tolist()


def test_each_source_has_its_own_rewards_and_weights():
    first = make_group([2, -1, 0], [(0, 0, 9), (1, 100, 0), (2, 200, 5)])
    second = make_group([3], [(5,), (None,), (1,)])
    assert standardize(first, second) == pytest.approx([-1, 0, 1, 3 * HALF, 0, -3 * HALF])


def test_an_environments_reward_and_the_overlong_penalty_are_terms():
    group = make_group([2], [(0,), (1,), (2,)], extras=[0, 50, 25], lengths=[10, 8, 9])
    assert standardize(group) == pytest.approx([-2 - 1, 0 + 1, 2 + 0])
    assert standardize(group, overlong_penalty=0.5) == pytest.approx([-3.5, 1.5, 2])


def test_a_workflows_own_reward_is_compared_with_the_sums():
    group = make_group([1, 1], [(1, 1), (1, 1)])
    group.episodes[1] = [Experience([0], reward=0.5), Experience([0], reward=0.25)]
    assert standardize(group) == pytest.approx([HALF, -HALF])


@pytest.mark.parametrize(
    ("group", "has_signal"),
    [
        (make_group([2, 1], [(1, 0), (0, 2)]), True),  # The sums are equal.
        (make_group([1, 1], [(1, 0), (0, 2)]), False),  # The standardized rewards cancel.
        (make_group([1, 1], [(0.1, 0.7), (0.1, 0.7), (0.1, 0.7)]), False),
        (make_group([1], [(0.1 + 0.2,), (0.3,)]), False),
        (make_group([1], [(1e-30,), (0,)]), True),
        (make_group([1, 1], [(1, None), (None, 5)]), False),
        (make_group([1, 0], [(1, 0), (1, 5)]), False),
        (make_group([1, 1], [(0.1, 0.7), (0.6, 0.2), (0.3, 0.5)], [0.3] * 3), False),
        (make_group([1], [(1,), (1,), (NAN,)]), False),
        (make_group([1], [(1,), (1,), (NAN,)], timeout_score=-1), True),
        (make_group([1], [(NAN,), (NAN,)], timeout_score=-1), False),
        (make_group([1], []), False),
    ],
)
def test_signal_is_that_of_the_single_rewards_and_never_of_rounding(group, has_signal):
    assert has_decoupled_signal(group, 0) == has_signal
    assert any(standardize(group)) == has_signal


def test_what_the_epsilon_leaves_of_rewards_that_cancel_is_no_signal():
    assert not has_decoupled_signal(make_group([1, 1], [(2, 0), (0, 0.5)] * 2), 1e-4)
    # Here the epsilon halves the second reward, so the first prevails.
    assert has_decoupled_signal(make_group([1, 1], [(2, 0), (0, 1.4e-4)]), 1e-4)
    assert has_decoupled_signal(make_group([1, 1e-3], [(2, 0), (2, 1)]), 1e-4)


def test_sums_that_differ_by_rounding_are_no_signal_without_gdpo_either(config):
    algorithm = Trainer(config)._job.algorithm
    assert not algorithm.has_signal(make_group([0.1, 0.2, 0.3], [(1, 1, 0), (0, 0, 1)]))
    assert not algorithm.has_signal(make_group([1], [(None,), (None,)]))
    assert algorithm.has_signal(make_group([1, 1e-9], [(1, 1), (1, 0), (None, None)]))


def test_sums_that_differ_by_rounding_have_no_advantage():
    rewards = torch.tensor([0.1 + 0.2, 0.3, 1, 1 + 2**-30, NAN, NAN], dtype=torch.float64)
    advantages = center_within_groups(rewards, torch.arange(6) // 2, lambda _: 1.0)
    assert advantages.tolist() == [0, 0, -(2**-31), 2**-31, 0, 0]


def test_a_timeouts_score_counts_in_the_reward_that_timed_out():
    group = make_group([2], [(1,), (0,), (NAN,)], timeout_score=-1)
    assert standardize(group) == pytest.approx([2, 0, -2])


def test_a_failed_sample_never_ranks_above_a_graded_one():
    rng = random.Random(0)
    for _ in range(300):
        weights = rng.choices([-2, -0.1, 0.1, 1], k=3)
        missing, timeout_score = rng.choice([(None, None), (0, -5)])
        rows = [
            rng.choices([missing, NAN, 0, 1, 7, -30], [2, 1, 3, 3, 3, 3], k=3) for _ in range(5)
        ]
        extras = rng.choices([0, 3], k=5)
        lengths = rng.choices([1, 9, 10], k=5)
        group = make_group(weights, rows, extras, lengths, timeout_score)
        sums = standardize(group, overlong_penalty=rng.choice([0, 4]))
        ends = [episode[-1] for episode in group.episodes]
        for (bad, of_bad), (good, of_good) in itertools.product(
            zip(ends, sums, strict=True), repeat=2
        ):
            if bad.failure and not good.failure and good.reward is not None:
                assert of_bad <= of_good + 1e-9


@pytest.mark.parametrize(
    "keys", [{"kl_in": "reward", "kl_coef": 0.1}, {"turn_credit": "return_to_go"}]
)
def test_what_cannot_be_standardized_is_refused(config, keys):
    config["rl"]["algorithm"] = {"name": "gdpo"} | keys
    with pytest.raises(InputError, match=f"{next(iter(keys))} must be .* in GDPO"):
        Trainer(config).describe()


REWARDS = """
def small(prompts, completion_ids, **_):
    return [
        None if ids[0] % 5 == 0 else 0.1 if prompt == "0=" else ids[0] / 1000
        for prompt, ids in zip(prompts, completion_ids)
    ]

def large(prompts, completion_ids, **_):
    return [
        None if prompt == "0=" or ids[0] % 5 == 0 or ids[-1] % 4 == 0 else 100.0 * ids[-1]
        for prompt, ids in zip(prompts, completion_ids)
    ]
"""
WEIGHTS = {"small": 2.0, "large": -0.5}


def make_config(project, folder):
    folder.mkdir()
    (folder / "scales.py").write_text(REWARDS)
    (folder / "rows.jsonl").write_text("".join(f'{{"prompt": "{i}="}}\n' for i in range(3)))
    config = tiny.config(project, folder / "run")
    config["rl"] |= {
        "steps": 2,
        "data": {"train": str(folder / "rows.jsonl")},
        "reward": [{"name": f"{folder}/scales.py:{k}", "weight": w} for k, w in WEIGHTS.items()],
        "reward_workers": 0,
        "algorithm": {"name": "gdpo"},
        "checkpoint": {"every": 1},
    }
    return config


def assert_advantages_are_trls(config):
    """TRL scores the run's replies with the same functions."""
    folder = Path(config["rl"]["output_dir"])
    functions = {}
    exec(REWARDS, functions)
    args = trl.GRPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=12,
        num_generations=4,
        reward_weights=list(WEIGHTS.values()),
        multi_objective_aggregation="normalize_then_sum",
        use_cpu=True,
        bf16=False,
    )
    data = datasets.Dataset.from_list([{"prompt": "0="}])
    rewards = [functions[name] for name in WEIGHTS]
    trainer = trl.GRPOTrainer(config["rl"]["model"], rewards, args, data, None, tiny.tokenizer())
    trainer.model.train()

    samples = tiny.read_lines(folder / "samples.jsonl")
    assert {sum(score is None for score in each["scores"].values()) for each in samples} == {
        0,
        1,
        2,
    }
    for step in samples[:12], samples[12:]:
        replies = [sample["completion_ids"] for sample in step]
        trainer._generate_single_turn = lambda *_, replies=replies, **__: (replies, None, None)
        rows = [{"prompt": sample["prompt"]} for sample in step]
        expected = trainer._generate_and_score_completions(rows)["advantages"].tolist()
        assert [sample["advantage"] for sample in step] == pytest.approx(expected, abs=2e-4)
    # The group of "0=" has equal rewards, so its advantages must be exactly 0.
    for metrics in tiny.read_lines(folder / "metrics.jsonl"):
        assert metrics["groups/no_signal"] == pytest.approx(1 / 3)


@pytest.mark.slow
def test_the_advantages_are_trls_and_a_run_resumes(project, tmp_path):
    config = make_config(project, tmp_path / "one")
    Trainer(config).train()
    assert_advantages_are_trls(config)

    resumed = runs.in_second_folder(config)
    runs.crash(resumed, 2)
    Trainer(resumed).train()
    assert ranks.outcome(resumed) == ranks.outcome(config)


@pytest.mark.slow
def test_so_they_are_on_two_ranks(project, tmp_path):
    config = make_config(project, tmp_path / "two")
    ranks.train(2, config)
    assert_advantages_are_trls(config)


@pytest.mark.slow
def test_dynamic_sampling_keeps_a_group_whose_sums_are_equal(config):
    def right(completions, **_):
        return [float(text == "1") for text in completions]

    def wordy(completions, **_):
        return [2.0 * (text != "1") for text in completions]

    config["rl"] |= {
        "steps": 1,
        "reward": None,
        "reward_workers": 0,
        "rollout": {"engine": "stub", "options": {"replies": ["1", "22"]}},
        "algorithm": {"name": "gdpo", "dynamic_sampling": True},
    }
    (metrics,) = Trainer(config, reward=[(right, 2), (wordy, 1)]).train()
    assert metrics["reward/mean"] == 2
    assert metrics["tasks/filtered"] == 0
    assert metrics["groups/no_signal"] == 0
