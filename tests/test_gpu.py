"""What only a GPU can show. They run with TEST_DEVICE=cuda, beside the kernels' tests."""

import json

import architectures
import plain_grpo
import pytest
import ranks
import simulated_gpu
import tiny
import torch
from runs import crash, make_resumable_config

from deepspeed_rl import RolloutConfig, SamplingConfig, Trainer, build_rollout
from deepspeed_rl.memory.arena import Arena
from deepspeed_rl.memory.batch_plan import BatchPlan
from deepspeed_rl.model.layers import activation_offload
from deepspeed_rl.self_test.probe import passed_probes

pytestmark = pytest.mark.gpu
GIB = 1 << 30


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def spare_tracing(config):
    """Leaves the layers uncompiled on the simulated GPU, where tracing is slow."""
    if simulated_gpu.is_active():
        config["rl"]["compile"] = False
        config["rl"].setdefault("rollout", {})["compile"] = False


def test_an_arena_gives_memory_back_and_its_graph_survives():
    arena = Arena(4 * GIB, tiny.DEVICE)
    arena.map(GIB)
    arena.bytes[:GIB].zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        arena.bytes[:GIB].add_(1)
    freed = []
    for _ in range(5):  # other tests use the card meanwhile
        arena.map(GIB)
        before = torch.cuda.mem_get_info()[0]
        arena.unmap()
        freed.append(torch.cuda.mem_get_info()[0] - before)
    assert sorted(freed)[2] > 0.9 * GIB
    arena.map(GIB // 2)
    arena.bytes[: GIB // 2] = 4
    arena.map(GIB)
    graph.replay()
    assert arena.bytes[: GIB // 2].eq(5).all()


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-4), (torch.bfloat16, 0.3)])
@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "qwen3_moe"])
def test_graphs_decode_what_the_plain_forward_computes(kind, dtype, atol, tokenizer):
    experts = (
        {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        if "moe" in kind
        else {}
    )
    model = tiny.model(kind, head_dim=16, sliding_window=6, **experts).to(tiny.DEVICE, dtype)
    rollout = build_rollout(RolloutConfig(use_graph_capture=True), model, tokenizer)
    for lengths, samples in ((1, 5, 17), 8), ((40,), 1), ((9, 70), 50):
        request = tiny.request(tiny.prompts(*lengths), device=tiny.DEVICE)
        tiny.assert_plain_logprobs(
            model,
            rollout.generate(request, SamplingConfig(40, n_samples_per_prompt=samples)),
            atol=atol,
        )
        with torch.no_grad():
            model.model.layers[0].self_attn.v_proj.weight.neg_()
    steps = [step for _, step in rollout._runner.decoder._captured.values()]
    assert steps and all(isinstance(step.__self__, torch.cuda.CUDAGraph) for step in steps)


def test_a_model_that_looks_for_padding_decodes_in_graphs(tokenizer, captured_graphs):
    model = tiny.model("gpt2").to(tiny.DEVICE)
    rollout = build_rollout(RolloutConfig(use_graph_capture=True, compile=False), model, tokenizer)
    batch = rollout.generate(
        tiny.request(tiny.prompts(3, 5), device=tiny.DEVICE), SamplingConfig(4)
    )
    tiny.assert_plain_logprobs(model, batch)
    assert captured_graphs


@pytest.mark.parametrize(("device", "dtype"), [("cuda", torch.float32), (None, torch.bfloat16)])
def test_torchs_default_device_and_dtype_do_not_matter(
    config, tokenizer, device, dtype, captured_graphs
):
    model = tiny.model("llama").to(tiny.DEVICE)
    config["rl"]["steps"] = 1
    spare_tracing(config)
    passed_probes.clear()
    torch.set_default_device(device)
    torch.set_default_dtype(dtype)
    try:
        rollout = build_rollout(
            RolloutConfig(use_graph_capture=True, compile=False), model, tokenizer
        )
        batch = rollout.generate(tiny.request([[4, 5, 6]], device=tiny.DEVICE), SamplingConfig(4))
        assert captured_graphs
        Trainer(config).train()
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
    tiny.assert_plain_logprobs(model, batch)
    plain_grpo.assert_run_matches(config)


@pytest.mark.parametrize("stage", range(4))
def test_fp32_training_is_plain_grpo(config, stage):
    config["zero_optimization"]["stage"] = stage
    if stage < 3:
        spare_tracing(config)
    Trainer(config).train()
    plain_grpo.assert_run_matches(config)


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_training_compiles_once_and_has_plain_grpos_gradient(config, stage, monkeypatch):
    # Prefill, decode and training each have a variant. ZeRO-3 gives modules its own parameter
    # tables after the self-test, so Dynamo traces the training layer a second time.
    variants = 4 if stage == 3 else 3
    monkeypatch.setattr("deepspeed_rl.model.forward.LAYER_VARIANTS", variants)
    config["zero_optimization"]["stage"] = stage
    config["bf16"] = {"enabled": True}
    config["rl"]["micro_batch_tokens"] = 40
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        history = Trainer(config).train()
    assert all(row["logprob_gap"] < 0.05 for row in history)
    assert history[0]["grad_norm"] == pytest.approx(plain_grpo.replay(config)[1][0][1], rel=0.1)


def test_fp16_training_has_plain_grpos_gradient(config, captured_graphs):
    config["zero_optimization"]["stage"] = 2
    config["fp16"] = {"enabled": True, "initial_scale_power": 8}
    config["rl"]["steps"] = 1
    spare_tracing(config)
    (metrics,) = Trainer(config).train()
    assert captured_graphs
    assert metrics["logprob_gap"] < 0.01
    assert metrics["grad_norm"] == pytest.approx(plain_grpo.replay(config)[1][0][1], rel=0.02)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_bf16_run_resumes_with_its_graphs(project, tmp_path, stage):
    config = make_resumable_config(project, tmp_path / "run", stage, steps=4, memory_limit_gb=8) | {
        "bf16": {"enabled": True}
    }
    spare_tracing(config)
    crash(config, 4)
    (before,) = tiny.read_lines(tmp_path / "run/metrics.jsonl")[2:]
    after = Trainer(config).train()[2]
    assert after["reward/mean"] == before["reward/mean"] and after["logprob_gap"] < 0.05
    assert after["grad_norm"] == pytest.approx(before["grad_norm"], rel=0.02)


@pytest.mark.parametrize("is_bf16", [False, True])
@pytest.mark.parametrize(
    "kind", ["qwen3_5_moe_text", "granitemoehybrid", "lfm2", "gpt_oss", "deepseek_v3"]
)
def test_todays_layers_train(config, tmp_path, kind, is_bf16, caplog):
    config["rl"] |= {
        "model": architectures.save(kind, architectures.RECENT[kind], tmp_path / "model"),
        "steps": 1,
    }
    if is_bf16 or kind != "qwen3_5_moe_text":
        spare_tracing(config)
    (metrics,) = Trainer(config | {"bf16": {"enabled": is_bf16}}).train()
    assert metrics["logprob_gap"] < 0.2
    if not is_bf16:
        plain_grpo.assert_run_matches(config)


def test_a_long_pass_has_plain_grpos_gradient(config, monkeypatch):
    always = property(lambda _: activation_offload.ActivationOffload(12, 5), lambda *_: None)
    monkeypatch.setattr(BatchPlan, "activation_offload", always, raising=False)
    spare_tracing(config)
    Trainer(config).train()
    plain_grpo.assert_run_matches(config)


def test_four_bit_weights_decode_in_graphs(config, caplog):
    pytest.importorskip("bitsandbytes")
    config["rl"] |= {"quantization": "nf4", "lora": {"r": 4}}
    spare_tracing(config)
    history = Trainer(config | {"bf16": {"enabled": True}}).train()
    assert all(row["logprob_gap"] < 0.1 and row["grad_norm"] > 0 for row in history)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_sampler_and_trainer_see_an_image_alike(config, tmp_path, kind):
    pytest.importorskip("PIL")
    import tiny_vlm

    del config["rl"]["data"]
    config["rl"] |= {
        "model": tiny_vlm.save(kind, tmp_path / "model"),
        "steps": 1,
        "train_tower": True,
    }
    rows = [
        {"prompt": [{"role": "user", "content": "What?"}], "image": tiny_vlm.noise(24, 16, seed=i)}
        for i in range(3)
    ]
    spare_tracing(config)
    (metrics,) = Trainer(
        config, data=rows, reward=lambda completion_ids: list(map(sum, completion_ids))
    ).train()
    assert metrics["logprob_gap"] < 1e-3 and metrics["grad_norm"] > 0


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_two_gpus_under_zero_3(config, tmp_path, tensor_parallel):
    config["rl"]["rollout"] = {"tensor_parallel": tensor_parallel}
    spare_tracing(config)
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    config["zero_optimization"] |= {"stage": 3, "stage3_param_persistence_threshold": 0}
    if tensor_parallel == 1:
        ranks.succeed(ranks.start(2, config))
    else:  # One case tries the real launcher, whose four processes each import torch.
        (tmp_path / "ds.json").write_text(json.dumps(config))
        tiny.assert_succeeded(
            tiny.launch(2, "train.py", "--config", tmp_path / "ds.json", on_cpu=False)
        )
    plain_grpo.assert_run_matches(config)
