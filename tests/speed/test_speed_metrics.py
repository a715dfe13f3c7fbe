"""A run's tokens a second and its floor, against sums over the samples that it has logged."""

import logging
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import ranks
import tiny
import torch

from deepspeed_rl import Trainer
from deepspeed_rl.model.policy import Row
from deepspeed_rl.speed.model_cost import ModelCost
from deepspeed_rl.speed.rates import Rates, measure_rates
from deepspeed_rl.speed.run_costs import RunCosts
from deepspeed_rl.trainer.setup import training
from deepspeed_rl.trainer.speed_meter import SpeedMeter
from deepspeed_rl.types import Experience, PromptImage

# With such a bandwidth only the operations count.
RATES = Rates(bandwidth=1e18, flops=1e9)
TOKENIZER = tiny.tokenizer()
# The tiny model has two layers of 7,744 weights, each with 4 heads of 8, and a head of 32 x 32.
LAYERS = 2 * 7744
HEAD = 1024
PAIR_FLOPS = 2 * 4 * 32


def count_forward_flops(sequences, num_actions, head=HEAD):
    prefixes = {tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))}
    in_layers = sum(2 * LAYERS + PAIR_FLOPS * (len(prefix) - 0.5) for prefix in prefixes)
    return in_layers + 2 * head * num_actions


def count_pass_flops(samples, head=HEAD):
    inputs = [encode_prompt(sample) + sample["completion_ids"][:-1] for sample in samples]
    return count_forward_flops(inputs, sum(map(count_actions, samples)), head)


def count_actions(sample):
    return len(sample["completion_ids"])


def encode_prompt(sample):
    return TOKENIZER.encode(sample["prompt"])


def count_rollout_flops(samples):
    prompts = list(map(encode_prompt, samples))
    return count_forward_flops(prompts, 0) + 2 * (LAYERS + HEAD) * sum(map(count_actions, samples))


def train_at_known_rates(config, monkeypatch):
    monkeypatch.setattr(training, "find_rates", lambda *_: RATES)
    config["rl"]["steps"] = 1
    metrics = Trainer(config).train()[-1]
    return metrics, tiny.read_lines(Path(config["rl"]["output_dir"], "samples.jsonl"))


def test_only_the_samples_that_were_trained_count_in_the_update(config, monkeypatch):
    config["rl"]["reward"] = config["rl"]["reward"].replace("digits", "only_task_zero")
    config["rl"]["data"] |= {"shuffle": False, "eval": config["rl"]["data"]["train"]}
    metrics, samples = train_at_known_rates(config, monkeypatch)

    trained = [sample for sample in samples if sample["advantage"]]
    assert 0 < len(trained) < len(samples)
    assert len(set(map(count_actions, samples))) > 1
    flops = count_rollout_flops(samples) + 3 * count_pass_flops(trained)
    assert metrics["time/floor"] == pytest.approx(flops / RATES.flops)
    assert metrics["time/floor_share"] == metrics["time/floor"] / metrics["time/step"]
    tokens = metrics["time/tokens_per_s"] * metrics["time/step"]
    assert tokens == pytest.approx(sum(map(count_actions, trained)))


def test_a_reference_a_critic_and_each_epoch_count(config, monkeypatch, caplog):
    config["rl"]["algorithm"] = {"advantage": "gae", "kl_coef": 0.1, "kl_in": "loss", "epochs": 2}
    with caplog.at_level(logging.INFO, "deepspeed_rl"):
        metrics, samples = train_at_known_rates(config, monkeypatch)

    flops = count_rollout_flops(samples)
    flops += (1 + 2 * 3) * (count_pass_flops(samples) + count_pass_flops(samples, head=0))
    assert metrics["time/floor"] == pytest.approx(flops / RATES.flops)
    assert f"time/floor_share {metrics['time/floor_share']:.4g}" in caplog.text
    assert "time/tokens_per_s" in caplog.text


@pytest.mark.parametrize(("second_image", "distinct_tokens"), [(1 << 60, 4), (2 << 60, 1 + 2 * 3)])
def test_different_images_are_no_common_prefix(monkeypatch, second_image, distinct_tokens):
    monkeypatch.setattr("deepspeed_rl.distributed.collectives.all_reduce_sum", lambda local: local)
    monkeypatch.setattr("deepspeed_rl.distributed.collectives.get_world_size", lambda: 1)
    # A token takes one second in a forward pass.
    cost = ModelCost(RATES.flops / 2, 0, 0, False, 0, 0, 0, [], 0, 0)
    meter = SpeedMeter(RunCosts(cost, cost, None, None), RATES, decode_copies=1)
    tokens, mask = [1, 9, 9, 2, 3], [False] * 4 + [True]
    images = [[PromptImage(key, (1, 1), b"", 1, 3)] for key in (1 << 60, second_image)]
    groups = [
        SimpleNamespace(episodes=[[Experience(tokens, mask, turn_lengths=[1], images=each)]])
        for each in images
    ]
    engine = torch.nn.Identity()
    models = SimpleNamespace(
        policy=SimpleNamespace(engine=engine), frozen_reference=None, teacher=None, critic=None
    )
    with ExitStack() as stack, torch.no_grad():
        meter.watch(models, stack)
        engine([Row(np.array(tokens), np.array(mask), images=each) for each in images])
    # Prefill and the pass each compute the prompts, and two tokens are decoded.
    assert meter.compute_metrics(groups, 1)["time/floor"] == pytest.approx(2 * distinct_tokens + 2)


def train_on_a_rank(config):
    training.find_rates = lambda *_: RATES
    ranks.train_each([config])


@pytest.mark.slow
def test_ranks_share_the_floor_and_an_idle_one_adds_nothing(config):
    config["rl"] |= {"steps": 1, "prompts_per_step": 1, "algorithm": {"entropy_coef": 0.1}}
    config["rl"]["sampling"]["n_samples_per_prompt"] = 3
    config["train_micro_batch_size_per_gpu"] = 1
    ranks.succeed(ranks.Ranks(2, train_on_a_rank, config))
    folder = Path(config["rl"]["output_dir"])
    (metrics,) = tiny.read_lines(folder / "metrics.jsonl")
    samples = tiny.read_lines(folder / "samples.jsonl")

    flops = count_rollout_flops(samples) + sum(3 * count_pass_flops([each]) for each in samples)
    assert metrics["time/floor"] == pytest.approx(flops / 2 / RATES.flops)
    tokens = metrics["time/tokens_per_s"] * metrics["time/step"]
    assert tokens == pytest.approx(sum(map(count_actions, samples)))


def test_sft_of_a_tiny_model_has_its_tokens_and_says_that_it_has_no_floor(config, caplog):
    del config["rl"]["sampling"], config["rl"]["reward"], config["rl"]["data"]
    config["rl"] |= {"algorithm": {"name": "sft"}, "steps": 1}
    with caplog.at_level(logging.INFO, "deepspeed_rl"):
        (metrics,) = Trainer(config, data=[{"prompt": "1+1=", "completion": "22"}] * 3).train()
    assert metrics["time/tokens_per_s"] * metrics["time/step"] == pytest.approx(3 * (2 + 1))
    assert "time/floor_share" not in metrics
    assert "floor:    left out of the metrics" in caplog.text


@pytest.mark.gpu
def test_a_gpu_is_measured_without_its_generator_and_keeps_no_memory(monkeypatch):
    monkeypatch.setattr("deepspeed_rl.speed.rates.COPY_BYTES", {"cuda": 1 << 20})
    monkeypatch.setattr("deepspeed_rl.speed.rates.MATRIX_SIZES", {"cuda": (64,)})
    # The first product allocates cuBLAS's workspace.
    measure_rates.__wrapped__(tiny.DEVICE, torch.bfloat16)
    state = torch.cuda.get_rng_state()
    allocated = torch.cuda.memory_allocated()
    rates = measure_rates.__wrapped__(tiny.DEVICE, torch.bfloat16)
    assert min(rates.bandwidth, rates.flops) > 0
    assert torch.cuda.get_rng_state().equal(state)
    assert torch.cuda.memory_allocated() == allocated
