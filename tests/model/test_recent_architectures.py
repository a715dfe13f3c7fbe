"""Whole runs with recurrent layers, experts, attention sinks, latents and a shared KV cache."""

import numpy as np
import plain_grpo
import plain_rl
import pytest
import tiny
import torch
from architectures import RECENT, save
from ranks import train
from transformers import AutoConfig, AutoModelForImageTextToText

from deepspeed_rl import RolloutConfig, SamplingConfig, build_rollout
from deepspeed_rl.kernels import delta_chunks
from deepspeed_rl.model.policy import Row

peft = pytest.importorskip("peft")

VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}
# The last two are published with a vision tower.
KINDS = [*RECENT, "qwen3_5", "qwen3_5_moe"]


def save_model(kind, folder):
    if kind in RECENT:
        return save(kind, RECENT[kind], folder)
    torch.manual_seed(0)
    text_config = tiny.SIZES | RECENT[f"{kind}_text"]
    config = AutoConfig.for_model(kind, text_config=text_config, vision_config=VISION_CONFIG)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def make_config(project, folder, kind):
    config = tiny.config(project, folder / f"{kind} run")
    config["zero_optimization"] |= {"stage": 3, "stage3_param_persistence_threshold": 0}
    config["rl"] |= {
        "model": save_model(kind, folder / kind),
        "micro_batch_tokens": 40,
        "steps": 2,
        "reward_workers": 0,
        "checkpoint": {"keep": 0},
        "algorithm": {},
    }
    # At this length, sliding-window layers use ring buffers.
    config["rl"]["sampling"]["max_new_tokens"] = 10
    # A larger first step would magnify the rounding of the second.
    config["optimizer"]["params"]["lr"] = 0.02
    return config


def train_without_a_fallback(configs):
    output = train(2, *configs.values())
    # This warning is transformers' own.
    output = output.replace("back to its reference PyTorch", "")
    assert "back" not in output


@pytest.fixture(scope="module")
def full_runs(project, tmp_path_factory):
    """Trains all weights of each kind in one launch, and returns the configs."""
    folder = tmp_path_factory.mktemp("recent")
    configs = {kind: make_config(project, folder, kind) for kind in KINDS}
    train_without_a_fallback(configs)
    return configs


@pytest.fixture(scope="module")
def lora_runs(project, tmp_path_factory):
    """Trains a random adapter of each kind in one launch, and returns the configs."""
    folder = tmp_path_factory.mktemp("recent with lora")
    configs = {}
    for kind in KINDS:
        # Making the model also seeds the adapter.
        config = make_config(project, folder, kind)
        base = plain_grpo.load(config["rl"]["model"])
        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        adapter_folder = folder / f"{kind} adapter"
        peft.get_peft_model(base, lora).save_pretrained(adapter_folder)
        config["rl"] |= {"lora": {"adapter": str(adapter_folder)}, "activation_checkpointing": True}
        configs[kind] = config
    train_without_a_fallback(configs)
    return configs


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.xdist_group("recent")
@pytest.mark.parametrize("kind", KINDS)
def test_training_under_zero_3_on_two_ranks_matches_plain_transformers(full_runs, kind):
    plain_grpo.assert_run_matches(full_runs[kind])


@pytest.mark.slow
@pytest.mark.xdist_group("recent")
@pytest.mark.parametrize("kind", KINDS)
def test_lora_under_zero_3_on_two_ranks_matches_plain_peft(lora_runs, kind):
    rl = lora_runs[kind]["rl"]

    def load_adapted(folder):
        base = plain_grpo.load(rl["model"])
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()

    initial = load_adapted(rl["lora"]["adapter"])
    trained = load_adapted(f"{rl['output_dir']}/final")
    plain_rl.assert_run_matches(lora_runs[kind], initial, trained)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "gpt_oss"])
def test_samples_and_later_turns_continue_from_a_stored_state(kind, captured_graphs):
    model = tiny.model(kind, **RECENT[kind], max_position_embeddings=256).to(tiny.DEVICE)
    rollout = build_rollout(RolloutConfig(use_graph_capture=True, compile=False), model)

    def generate(prompts, samples=1):
        """Returns the number of tokens that were prefilled, and the responses."""
        tokens_before = rollout.stats["prefill_tokens"]
        sampling = SamplingConfig(5, n_samples_per_prompt=samples, eos_token_ids=[])
        batch = rollout.generate(tiny.request(prompts), sampling)
        tiny.assert_plain_logprobs(model, batch)
        return rollout.stats["prefill_tokens"] - tokens_before, tiny.responses(batch)

    with rollout.awake():
        (prompt,) = tiny.prompts(20)
        prefilled, responses = generate([prompt], samples=4)
        assert prefilled == 19
        prefilled, _ = generate([prompt + response + [7, 8, 9] for response in responses])
        assert prefilled == 4 * 3
        # The state after a system prompt is stored once a second prompt shows where that ends.
        (system_prompt,) = tiny.prompts(100, seed=1)
        prefilled, _ = generate([[*system_prompt, first, 4, 5] for first in range(10, 16)])
        assert prefilled == 2 * 100 + 6 * 2
    assert any(graph.replays for graph in captured_graphs)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid"])
def test_gated_delta_and_mamba2_compute_a_shared_prompt_once_in_training(kind, monkeypatch):
    policy = tiny.policy(tiny.model(kind, **RECENT[kind]))
    scan_sequences = delta_chunks._scan_sequences
    token_counts = []

    def count_tokens(inputs, states, lengths, is_delta):
        token_counts.append(sum(lengths))
        return scan_sequences(inputs, states, lengths, is_delta)

    monkeypatch.setattr(delta_chunks, "_scan_sequences", count_tokens)
    (prompt,) = tiny.prompts(30)
    rows = [Row(np.array([*prompt, first, 4, 5]), np.arange(33) >= 30) for first in range(6, 10)]
    policy(rows, torch.device("cpu"))
    assert token_counts == [30, 4 * 2]


def test_a_mixer_that_only_looks_like_gated_delta_takes_the_general_path(caplog):
    model = tiny.model("qwen3_5_text", **RECENT["qwen3_5_text"], hidden_act="tanh")
    rollout = build_rollout(RolloutConfig(), model)
    assert rollout.name == "hybrid_engine"
    assert "fall back from the gated delta kernels" in caplog.text
    batch = rollout.generate(tiny.request(tiny.prompts(2, 9)), SamplingConfig(5))
    tiny.assert_plain_logprobs(model, batch)
