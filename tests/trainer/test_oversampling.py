"""Oversampling trains on the groups that waves train on, and leaves nothing of the others."""

import asyncio
import logging
import math
from pathlib import Path

import pytest
import ranks
import runs
import tiny
from transformers import AutoConfig

from deepspeed_rl import Callback, Trainer
from deepspeed_rl.config.reading import read_config
from deepspeed_rl.errors import InputError
from deepspeed_rl.machine.cards import find_card
from deepspeed_rl.trainer.oversampling import Oversampler, count_groups_to_start
from deepspeed_rl.trainer.setup.summary import describe_dry_run_on

REWARD = """
def odd_rows(completions, prompts, **_):
    return [sum(map(ord, text)) % 97 * (int(prompts[0][0]) % 2) for text in completions]
"""


def dynamic(oversampling, **keys):
    return {"dynamic_sampling": True, "oversampling": oversampling, **keys}


def make_single_turn_config(project, folder):
    """Three of the seven rows have signal."""
    (folder / "reward.py").write_text(REWARD)
    return runs.make_resumable_config(
        project,
        folder / "run",
        stage=0,
        steps=2,
        reward=f"{folder}/reward.py:odd_rows",
        algorithm=dynamic(True),
        checkpoint={"every": 1},
        sampling={"max_new_tokens": 5, "n_samples_per_prompt": 4},
    )


@pytest.fixture(scope="module")
def in_waves(project, tmp_path_factory):
    """A finished run's config and metrics, and the config of a copy that lacks the last step."""
    config = make_single_turn_config(project, tmp_path_factory.mktemp("waves"))
    # A CPU samples in waves by default.
    config["rl"]["algorithm"] = dynamic(None)
    history, stopped = runs.train_and_copy(config, 2)
    return config, history, stopped


@pytest.fixture
def scripted_config(config):
    """A run of three steps of two groups, whose workflow the test passes."""
    del config["rl"]["reward"], config["rl"]["data"]
    config["rl"] |= {
        "prompts_per_step": 2,
        "algorithm": dynamic(True),
        "rollout": {"engine": "stub"},
        "checkpoint": {"keep": 0},
        "sampling": {"max_new_tokens": 8, "n_samples_per_prompt": 2, "eos_token_ids": []},
    }
    return config


class Trained(Callback):
    """Lists the numbers of the groups that each step trains on, with two groups a step."""

    def __init__(self):
        self.numbers = []

    def on_rollout(self, state, experiences):
        self.numbers.append([2 * each.id.batch + each.id.task for each in experiences[::2]])


def get_number(task):
    return 2 * task.batch_id + task.task_id


def give_rewards(model, has_signal):
    return [each.experiences(run * has_signal) for run, each in enumerate(model.repeats)]


async def generate_all(model, length):
    await asyncio.gather(*(each.generate([3, 4], max_new_tokens=length) for each in model.repeats))


def read_samples(config):
    rows = tiny.read_lines(Path(config["rl"]["output_dir"], "samples.jsonl"))
    return [{key: value for key, value in row.items() if key != "advantage"} for row in rows]


@pytest.mark.parametrize(("needed", "share"), [(32, 0.5), (8, 0.25), (128, 0.8), (16, 0.1)])
def test_one_wave_is_enough_in_about_five_steps_of_six(needed, share):
    count = count_groups_to_start(needed, share, filter_budget=10**4)
    chance = sum(
        math.comb(count, useful) * share**useful * (1 - share) ** (count - useful)
        for useful in range(needed, count + 1)
    )
    assert 0.8 < chance < 0.9


def test_the_count_follows_the_recent_share_within_the_budget():
    oversampler = Oversampler(32, can_interrupt=True)
    # With 72 groups, the mean of 36 less the deviation of 4.24 first reaches 31.5.
    assert oversampler.count_groups(32, filter_budget=96) == 72
    for _ in range(500):
        oversampler.record_group(False)
    assert oversampler.count_groups(32, filter_budget=96) == 128
    assert oversampler.count_groups(32, filter_budget=0) == 32
    for _ in range(2000):
        oversampler.record_group(True)
    assert oversampler.count_groups(32, filter_budget=96) == 32


@pytest.mark.slow
def test_it_trains_as_waves_do_and_resumes_bit_for_bit(project, tmp_path, in_waves):
    waves, waves_history, _ = in_waves
    whole = make_single_turn_config(project, tmp_path)
    history, stopped = runs.train_and_copy(whole, 2)
    assert history[0]["tasks/aborted"] > 0
    assert read_samples(whole) == read_samples(waves)
    for row, waves_row in zip(history, waves_history, strict=True):
        assert row["rollout/decode_steps"] < waves_row["rollout/decode_steps"]
        for key in "loss", "grad_norm", "reward/mean", "tasks/filtered":
            assert row[key] == pytest.approx(waves_row[key], abs=1e-5)

    Trainer(stopped).train()
    assert ranks.outcome_without_work(stopped) == ranks.outcome_without_work(whole)


@pytest.mark.slow
def test_a_resumed_run_may_turn_it_on(in_waves):
    waves, _, stopped = in_waves
    # Only two groups fit at once.
    rollout = {"kv_cache_tokens": 100, "max_batch_size": 8}
    history = Trainer(runs.with_rl_keys(stopped, algorithm=dynamic(True), rollout=rollout)).train()
    assert ["tasks/aborted" in row for row in history] == [False, True]
    assert read_samples(stopped) == read_samples(waves)


@pytest.mark.slow
def test_two_ranks_train_on_the_same_groups(project, tmp_path, in_waves):
    config = make_single_turn_config(project, tmp_path)
    config["rl"] |= {"rollout": {"tensor_parallel": 2}, "checkpoint": {"keep": 0}}
    config["zero_optimization"]["stage"] = 3
    ranks.train(2, config)
    assert read_samples(config) == read_samples(in_waves[0])


@pytest.mark.gpu
def test_a_gpu_oversamples_by_default(project, tmp_path):
    single_turn = make_single_turn_config(project, tmp_path)
    single_turn["rl"] |= {"prompts_per_step": 2, "algorithm": dynamic(None)}
    single_turn["rl"]["compile"] = False
    single_turn["rl"]["rollout"]["compile"] = False
    waves = runs.in_second_folder(single_turn, algorithm=dynamic(False))
    assert all("tasks/aborted" in row for row in Trainer(single_turn).train())
    Trainer(waves).train()
    assert read_samples(single_turn) == read_samples(waves)


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_extra_groups_are_cancelled_before_the_update_and_come_again(
    scripted_config, max_staleness
):
    # Group 1 fails, and group 3 lacks signal. Short replies come last, and must gain nothing.
    expected = [[0, 2], [4, 5], [6, 7]]
    last_admitted = {0: [2, 5, 7], 1: [4, 7, 7]}[max_staleness]
    running = set()
    starts = []

    async def workflow(task, model):
        number = get_number(task)
        version = len(trained.numbers)
        starts.append((number, version, task.seed, task.prompt))
        running.add(number)
        try:
            if number == 1:
                raise ConnectionError
            await generate_all(model, max(1, 8 - number))
            if number > last_admitted[version]:
                await asyncio.Event().wait()
            return give_rewards(model, number != 3)
        finally:
            running.remove(number)

    class Check(Trained):
        def on_rollout(self, state, experiences):
            assert max(running, default=0) <= last_admitted[state.step - 1]
            super().on_rollout(state, experiences)

    workflow.repeatable = True
    trained = Check()
    scripted_config["rl"]["max_staleness"] = max_staleness
    rows = [{"prompt": str(row)} for row in range(10)]
    history = Trainer(scripted_config, data=rows, workflow=workflow, callbacks=[trained]).train()
    assert trained.numbers == expected
    assert [row["tasks/failed"] for row in history] == [1, 0, 0]
    assert [row["tasks/filtered"] for row in history] == [0, 1, 0]
    assert max(row["staleness/max"] for row in history) <= max_staleness
    # The first step starts six groups for its two.
    assert history[0]["tasks/aborted"] == 5 - last_admitted[0]
    assert [version for number, version, _, _ in starts if number == 5][:2] == [0, 1]
    tasks = {(number, seed, prompt) for number, _, seed, prompt in starts}
    assert len(tasks) == len({number for number, _, _ in tasks})


def test_a_stream_is_not_read_again_for_the_aborted_rows(scripted_config, monkeypatch):
    monkeypatch.setattr("deepspeed_rl.data.stream.CHUNK_ROWS", 2)
    readings = []
    prompts = {}

    class Rows:
        def __iter__(self):
            readings.append(len(prompts))
            return ({"prompt": str(row)} for row in range(100))

    async def workflow(task, model):
        prompts[get_number(task)] = task.prompt
        await generate_all(model, 2)
        return give_rewards(model, get_number(task) % 2)

    workflow.repeatable = True
    trained = Trained()
    scripted_config["rl"]["data"] = {"stream": True}
    history = Trainer(scripted_config, data=Rows(), workflow=workflow, callbacks=[trained]).train()
    assert trained.numbers == [[1, 3], [5, 7], [9, 11]]
    assert all(row["tasks/aborted"] for row in history)
    assert prompts == {number: str(number) for number in prompts}
    assert not any(readings)


def test_a_workflow_with_a_state_is_never_interrupted(scripted_config, monkeypatch, caplog):
    class Counts:
        repeatable = True
        started = 0
        ended = 0

        async def run(self, task, model):
            self.started += 1
            await generate_all(model, 1)
            await asyncio.sleep(0.02 * (get_number(task) > 1))
            self.ended += 1
            return give_rewards(model, True)

        def state_dict(self):
            return {"ended": self.ended}

        def load_state_dict(self, state):
            self.ended = state["ended"]

    scripted_config["rl"]["steps"] = 1
    workflow = Counts()
    (metrics,) = Trainer(scripted_config, workflow=workflow).train()
    assert (workflow.started, workflow.ended, metrics["tasks/aborted"]) == (6, 6, 4)
    assert metrics["rollout/sampled_tokens"] == 12

    # By default it gets no extra group, even where one would save time.
    monkeypatch.setattr(
        "deepspeed_rl.trainer.setup.oversampling.should_oversample", lambda *_: True
    )
    workflow = Counts()
    automatic = runs.in_second_folder(scripted_config, algorithm=dynamic(None))
    with caplog.at_level(logging.INFO, "deepspeed_rl"):
        Trainer(automatic, workflow=workflow).train()
    assert workflow.started == 2
    assert "could change the state" in caplog.text


def test_the_device_and_the_shapes_decide(config, tmp_path, tokenizer):
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 12, "num_key_value_heads": 2, "max_position_embeddings": 8192}
    AutoConfig.for_model("llama", **sizes).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    config["bf16"] = {"enabled": True}
    config["rl"] |= {"model": str(tmp_path), "prompts_per_step": 32}
    config["rl"]["sampling"] = {"max_new_tokens": 4096, "n_samples_per_prompt": 8}

    def describe(oversampling, **rl):
        changed = runs.with_rl_keys(config, algorithm=dynamic(oversampling), **rl)
        return describe_dry_run_on(read_config(changed), 1, None, find_card("H100"))

    assert "576 samples, of which 512 fit at once, with oversampling" in describe(None)
    assert "504 samples in 6 waves" in describe(False)
    # With room for one group, extra ones only make the queue longer.
    assert "in 6 waves" in describe(None, rollout={"max_batch_size": 8})
    # A curriculum's rows must not depend on the room, which grows with the number of ranks.
    assert "with oversampling" in describe(None, rollout={"max_batch_size": 8}, curriculum=True)


def test_the_key_is_refused_where_nothing_is_filtered(config):
    for algorithm in {"oversampling": True}, dynamic(True, max_sampling_tries=1):
        with pytest.raises(InputError, match="oversampling has no effect"):
            Trainer(runs.with_rl_keys(config, algorithm=algorithm))
