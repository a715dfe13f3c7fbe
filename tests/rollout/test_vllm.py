"""The vllm engine. A test with the fixture `vllm` runs on our fake, and on vLLM if it is there."""

import gc
import importlib
import multiprocessing
import random
import sys

import fake_vllm
import numpy as np
import plain_grpo
import pytest
import ranks
import tiny
import tiny_vlm
import torch
import torch.distributed as dist
import transformers
from architectures import PACKED
from safetensors.torch import load_file

from deepspeed_rl import RolloutConfig, SamplingConfig, Trainer, build_rollout
from deepspeed_rl.compat.vllm import own_engine
from deepspeed_rl.config.reading import read_config
from deepspeed_rl.config.settings import LoraSettings
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError
from deepspeed_rl.model.io.loading import load_model
from deepspeed_rl.model.io.lora import add_adapter
from deepspeed_rl.trainer.setup.summary import describe_dry_run_on

CONFIG = RolloutConfig("vllm")
# The last prompt fills a block of vLLM's prefix cache.
REQUEST = tiny.request(tiny.prompts(1, 5, 40))
SLEEPING_ENGINE = {"engine": "vllm", "options": {"enable_sleep_mode": True}}


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.real_vllm)])
def vllm(request, monkeypatch):
    if request.param == "fake":
        return fake_vllm.install(monkeypatch)
    return importlib.import_module("vllm")


@pytest.fixture
def model(project):
    """Its embedding and its head are tied."""
    return plain_grpo.load(project / "model")


@pytest.fixture
def unfiltered(vllm, model, tokenizer):
    """An engine whose log-probabilities are taken before the filters."""
    rollout = build_rollout(CONFIG, model, tokenizer, logprobs_mode="raw_logprobs")
    yield rollout
    rollout.shutdown()


@pytest.mark.parametrize("in_process", [True, False])
def test_a_running_vllm_gets_the_weights_at_each_sync(
    vllm, project, model, tokenizer, in_process, monkeypatch
):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", str(int(not in_process)))
    llm = vllm.LLM(str(project / "model"), dtype="float32")
    shut_down = own_engine(llm, vllm, llm.llm_engine)
    if vllm is fake_vllm and not in_process:
        del llm.llm_engine.model_executor
    assert hasattr(llm.llm_engine, "model_executor") == in_process
    # The first engine leaves a request in vLLM, which holds a block of the prefix cache.
    other = build_rollout(CONFIG, llm, tokenizer)
    rollout = build_rollout(CONFIG, model, tokenizer, model=llm)
    with other.awake():
        held = other.submit(REQUEST.prompt_ids[2], SamplingConfig(80, eos_token_ids=[]))
        while not held.generated_ids:
            other.step()
        tiny.perturb(model)
        rollout.sync_weights(1)
    other.shutdown()
    tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(3, top_k=3)))
    with pytest.raises(ValueError, match="'raw_logprobs' needs a temperature of 1"):
        rollout.generate(REQUEST, SamplingConfig(5, temperature=0.5))
    shut_down()


def test_vllm_starts_from_a_path_alone(vllm, project, model, tokenizer):
    # By default, vLLM would round an fp32 model to bf16.
    rollout = build_rollout(CONFIG, project / "model", tokenizer, dtype="float32")
    tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(3, 1.7)), 1.7)
    # Greedy tokens have the log-probabilities of temperature 1.
    tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(3, 0)))
    with pytest.raises(ValueError, match="'processed_logprobs' needs top_k"):
        rollout.generate(REQUEST, SamplingConfig(5, top_p=0.5))
    rollout.shutdown()


def test_a_penalty_suppressed_tokens_and_a_minimum_length_give_generates_tokens(unfiltered, model):
    prompt = torch.tensor([[5, 6]])
    options = {"repetition_penalty": 1.6, "suppress_tokens": [4, 7, 9, 99]}
    _, second = model.generate(prompt, do_sample=False, max_new_tokens=2, **options)[0, 2:].tolist()
    eos_ids = [second, tiny.EOS]
    for minimum in (0, 4):
        options["min_new_tokens"] = minimum
        sampling = SamplingConfig(8, top_k=1, eos_token_ids=eos_ids, **options)
        batch = unfiltered.generate(tiny.request(prompt.tolist()), sampling)
        expected = model.generate(
            prompt, do_sample=False, max_new_tokens=8, eos_token_id=eos_ids, **options
        )
        assert tiny.responses(batch) == expected[:, 2:].tolist()
        assert (batch.seq_len - 2 > 4) == bool(minimum)
        tiny.assert_plain_logprobs(model, batch)


def test_the_filters_keep_the_tokens_that_transformers_keeps(unfiltered, model):
    top_k = transformers.TopKLogitsWarper(4)
    cases = [
        ({"top_k": 4}, [top_k]),
        ({"top_p": 0.4}, [transformers.TopPLogitsWarper(0.4)]),
        ({"min_p": 0.6}, [transformers.MinPLogitsWarper(0.6)]),
        ({"top_k": 4, "top_p": 0.6}, [top_k, transformers.TopPLogitsWarper(0.6)]),
    ]
    request = tiny.request([[5, 6]])
    for options, warpers in cases:
        logits = model(request.prompt_ids).logits[:, -1]
        logits = transformers.LogitsProcessorList(warpers)(request.prompt_ids, logits)
        kept = logits[0].isfinite().nonzero().flatten().tolist()
        sampling = SamplingConfig(1, n_samples_per_prompt=32, seed=0, **options)
        batch = unfiltered.generate(request, sampling)
        assert sorted(set(batch.input_ids[:, -1].tolist())) == kept, options
        tiny.assert_plain_logprobs(model, batch)
    with pytest.raises(ValueError, match="min_p before top_p"):
        unfiltered.generate(request, SamplingConfig(1, min_p=0.1, top_p=0.9))


def test_an_interrupted_request_leaves_vllm_and_a_refused_one_spares_the_others(unfiltered):
    with unfiltered.awake():
        completion = unfiltered.submit([3], SamplingConfig(99, eos_token_ids=[]))
        with pytest.raises(ValueError, match="vLLM refuses the request: top_k must be an integer"):
            unfiltered.submit([3], SamplingConfig(2, top_k=2.5))
        while not completion.generated_ids:
            unfiltered.step()
        assert unfiltered._llm.has_unfinished_requests()
        unfiltered.interrupt(completion)
        assert not unfiltered._llm.has_unfinished_requests()


def test_vllm_leaves_the_programs_generators_precision_and_process_group(vllm, model, tokenizer):
    def draw():
        return random.random(), np.random.random(), torch.rand(()).item()

    collectives.init_process_group(torch.device("cpu"))
    transformers.set_seed(5)
    expected = draw()
    transformers.set_seed(5)
    torch.set_float32_matmul_precision("high")
    try:
        dropped = build_rollout(CONFIG, model, tokenizer)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert draw() == expected

    rollout = build_rollout(CONFIG, model, tokenizer, enable_sleep_mode=True)
    del dropped
    gc.collect()
    tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(2)))
    rollout.shutdown()
    assert dist.is_initialized()
    with pytest.raises(RuntimeError, match="has been shut down"):
        rollout.generate(REQUEST, SamplingConfig(2))


def test_a_model_that_vllm_computes_differently_is_refused(vllm, tmp_path):
    tiny.model("qwen2", head_dim=32).save_pretrained(tmp_path)
    model = plain_grpo.load(tmp_path)
    with pytest.raises(InputError, match=r"differ from the model's by .* from 0\.05"):
        build_rollout(CONFIG, model)
    if vllm is fake_vllm:
        build_rollout(CONFIG, model, max_logprob_gap=99).shutdown()


def test_prefill_tokens_reach_vllm_and_are_counted(vllm, model):
    rollout = build_rollout(RolloutConfig("vllm", prefill_tokens=32), model, enable_sleep_mode=True)
    assert rollout._llm.vllm_config.scheduler_config.max_num_batched_tokens == 32
    tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(2)))
    assert rollout.stats["prefill_tokens"] == 0 + 4 + 39
    rollout.shutdown()
    with pytest.raises(InputError, match="does not take kv_cache_tokens"):
        build_rollout(RolloutConfig("vllm", kv_cache_tokens=999), model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["rl.sampling.top_k=3", "rl.sampling.temperature=0.7"], r"^rl\.sampling: with logprobs"),
        (["rl.sampling.top_k=3", "rl.eval.sampling.temperature=0.7"], r"^rl\.eval\.sampling: "),
        (["rl.sampling.top_p=0.9", "rl.sampling.min_p=0.1"], "min_p before top_p"),
        (["rl.rollout.kv_cache_tokens=999"], "does not take kv_cache_tokens"),
        (["rl.lora.r=2"], "neither LoRA"),
    ],
)
def test_a_dry_run_refuses_what_vllm_cannot_follow(config, settings, message):
    with pytest.raises(InputError, match=message):
        describe_dry_run_on(read_config(config, ["rl.rollout.engine=vllm", *settings]), 1, 8)


@pytest.mark.slow
def test_a_run_with_a_filter_chooses_the_mode_that_it_needs(vllm, config):
    # Under a limit, the plan would give any other engine a kv_cache_tokens.
    config["rl"] |= {"rollout": {"engine": "vllm"}, "steps": 1, "memory_limit_gb": 64}
    config["rl"]["sampling"]["top_k"] = 8
    (metrics,) = Trainer(config).train()
    assert metrics["logprob_gap"] < 1e-4
    plain_grpo.assert_run_matches(config)


@pytest.mark.slow
def test_training_through_vllm_is_plain_grpo(vllm, config):
    config["rl"]["rollout"] = SLEEPING_ENGINE
    config["rl"]["sampling"]["temperature"] = 0.8
    config["zero_optimization"]["stage"] = 3
    Trainer(config).train()
    plain_grpo.assert_run_matches(config)
    assert dist.is_initialized()


def train_on_real_vllm(configs):
    importlib.import_module("vllm_on_cpu")
    ranks.train_each(configs)


@pytest.mark.slow
@pytest.mark.real_vllm
def test_two_ranks_train_twice_through_vllm(project, tmp_path, monkeypatch):
    # The usual ranks are forked from a process that has imported Triton without its interpreter.
    monkeypatch.setattr(ranks, "CAN_FORK", False)
    monkeypatch.setattr(ranks, "CONTEXT", multiprocessing.get_context("spawn"))
    configs = [tiny.config(project, tmp_path / str(stage)) for stage in (2, 3)]
    for stage, config in zip((2, 3), configs, strict=True):
        config["zero_optimization"]["stage"] = stage
        config["rl"] |= {"rollout": SLEEPING_ENGINE, "steps": 2}
    ranks.succeed(ranks.Ranks(2, train_on_real_vllm, configs))
    for config in configs:
        plain_grpo.assert_run_matches(config)


@pytest.mark.real_vllm
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen2", {}),
        ("qwen3_moe", PACKED["qwen3_moe"] | {"moe_intermediate_size": 32}),
        ("mixtral", {"num_local_experts": 4, "intermediate_size": 32, "sliding_window": 8}),
        ("qwen3_vl", None),
        ("gemma3", None),
    ],
)
def test_vllm_wakes_with_all_the_new_weights(kind, sizes, tmp_path):
    if kind in tiny_vlm.KINDS:
        model = load_model(tiny_vlm.save(kind, tmp_path), torch.float32).model.eval()
    else:
        tiny.model(kind, **sizes).save_pretrained(tmp_path)
        model = plain_grpo.load(tmp_path)
    rollout = build_rollout(CONFIG, model, enable_sleep_mode=True)
    tiny.perturb(model)
    tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(2)))
    rollout.shutdown()


def test_vllm_gets_a_routers_bias(monkeypatch, tmp_path, tokenizer):
    fake_vllm.install(monkeypatch)
    model = tiny.model("deepseek_v3", **PACKED["deepseek_v3"])
    model.save_pretrained(tmp_path)
    model.model.layers[1].mlp.gate.e_score_correction_bias += 1
    pushed = build_rollout(CONFIG, model, tokenizer, model=tmp_path)._llm.pushed
    assert pushed.keys() == load_file(tmp_path / "model.safetensors").keys()
    assert pushed["model.layers.1.mlp.gate.e_score_correction_bias"].tolist() == [1] * 4


def test_an_adapter_is_refused(monkeypatch, model, tokenizer):
    fake_vllm.install(monkeypatch)
    add_adapter(model, model, LoraSettings(), None)
    with pytest.raises(InputError, match="neither LoRA"):
        build_rollout(CONFIG, model, tokenizer)


def test_under_a_launcher_vllm_needs_the_process_group_and_is_not_split(project, monkeypatch):
    fake_vllm.install(monkeypatch)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)
    with pytest.raises(InputError, match=r"call deepspeed\.init_distributed"):
        build_rollout(CONFIG, project / "model")
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    with pytest.raises(InputError, match="would hang"):
        build_rollout(CONFIG, project / "model", tensor_parallel_size=2)


def test_vllm_is_an_extra(monkeypatch, tokenizer):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(InputError, match=r"pip install '.\[vllm\]'"):
        build_rollout(CONFIG, tiny.model(), tokenizer)
