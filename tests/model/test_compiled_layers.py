"""What torch.compile traces. The meta device takes the code paths of a GPU, without values."""

import functools

import numpy as np
import pytest
import tiny
import torch
from architectures import RECENT
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

from deepspeed_rl import RolloutConfig, SamplingConfig, build_rollout
from deepspeed_rl.kernels.decode_attention import decode_attention
from deepspeed_rl.kernels.delta_mixer import mix_prefill
from deepspeed_rl.kernels.delta_step import delta_step
from deepspeed_rl.kernels.latent_attention import latent_attention
from deepspeed_rl.kernels.prefill_attention import prefill_attention
from deepspeed_rl.kernels.states import store_states
from deepspeed_rl.model.forward import compile_layers
from deepspeed_rl.model.layers.activation_offload import (
    ActivationOffload,
    enable_activation_offload,
)
from deepspeed_rl.model.policy import Row
from deepspeed_rl.rollout.hybrid import graphs

pytestmark = pytest.mark.slow

META = torch.device("meta")


@pytest.fixture
def compiler(monkeypatch):
    """Records the compiled graphs. A graph break or a recompilation is an error."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compile_whole = functools.partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_whole)
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield counter
    torch.compiler.reset()


@pytest.fixture
def fake_cuda_graphs(monkeypatch):
    """Gives the CPU the padded batches that CUDA graphs have."""
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs.GraphRecorder, "capture", lambda _, step: step)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)


def make_row(tokens, routed_experts=None):
    return Row(np.array(tokens), np.arange(len(tokens)) > 0, routed_experts=routed_experts)


@pytest.mark.parametrize(("kind", "window"), [("qwen2", None), ("mistral", 4)])
def test_training_layers_compile_once_without_a_break(compiler, kind, window):
    model = tiny.model(kind, num_hidden_layers=3, sliding_window=window)
    policy = tiny.policy(model.to(META, torch.bfloat16))
    assert len(compile_layers(policy.model)) == 3
    # The first batch has as many tokens as the hidden size, which must not become a guard.
    for lengths in [(33,), (9, 2, 5), (2,), (100, 70), (3, 3, 3, 3, 3)]:
        rows = [make_row(tokens) for tokens in tiny.prompts(*lengths)]
        policy(rows, META).stacked.sum().backward()
    assert "packed_attention" in compiler.graphs[-1].print_readable(print_output=False)
    assert all(parameter.grad is not None for parameter in policy.parameters())


def test_a_gated_delta_layer_compiles_once_for_all_prefix_trees(compiler):
    policy = tiny.policy(tiny.model("qwen3_5_text", **RECENT["qwen3_5_text"]).to(META))
    # Only the gated delta layer stays compiled, because attention has a graph of its own.
    for layer in compile_layers(policy.model):
        if not hasattr(layer, "linear_attn"):
            del layer.forward
    (prompt,) = tiny.prompts(70)
    for tails in [[[4, 5], [4, 6, 7], [8, 8]], [[4]], [[first, 4] for first in range(4, 20)]]:
        policy([make_row(prompt + tail) for tail in tails], META).stacked.sum().backward()
    (graph,) = compiler.graphs
    assert "tree_scan" in graph.code
    assert all(parameter.grad is not None for parameter in policy.parameters())


def test_prefill_and_decode_compile_once_each_for_all_sizes(
    compiler, tokenizer, fake_cuda_graphs, monkeypatch
):
    # With a large MLP, copying q, k and v to fuse them fits the budget.
    model = tiny.model(num_hidden_layers=3, intermediate_size=256)
    monkeypatch.setattr("deepspeed_rl.model.forward.LAYER_VARIANTS", 2)
    config = RolloutConfig(use_graph_capture=True, kv_cache_tokens=4096)
    with torch._dynamo.config.patch(error_on_recompile=False, fail_on_recompile_limit_hit=True):
        rollout = build_rollout(config, model, tokenizer)
        for lengths, samples in [((4, 9), 16), ((30,), 1), ((1, 2, 3), 30), ((2,), 1), ((3,), 2)]:
            sampling = SamplingConfig(5, n_samples_per_prompt=samples)
            batch = rollout.generate(tiny.request(tiny.prompts(*lengths)), sampling)
            tiny.assert_plain_logprobs(model, batch)
    codes = [graph.code for graph in compiler.graphs if "return" in graph.code]
    prefill, decode = (code for code in codes if "_attention.default" in code)
    # The others are the rotary embedding, the last norm, and what comes before and after the model.
    assert len(codes) == 6
    assert "prefill_attention" in prefill
    assert "decode_attention" in decode
    # Three of the seven linear layers are fused into one.
    assert decode.count("deepspeed_rl.linear.default(") == 5


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "granitemoehybrid", "gpt_oss", "deepseek_v3"])
def test_recent_architectures_decode_without_a_break_and_once_for_all_sizes(
    compiler, kind, fake_cuda_graphs, monkeypatch
):
    model = tiny.model(kind, **RECENT[kind])
    # A CPU's convolution would choose oneDNN or NNPACK from 16 rows on, and so recompile.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    config = RolloutConfig(use_graph_capture=True, kv_cache_tokens=4096, routing_replay=True)
    with (
        torch._dynamo.config.patch(error_on_recompile=False),
        torch.backends.nnpack.flags(enabled=False),
    ):
        rollout = build_rollout(config, model)
        for lengths, samples in [((6, 9), 9), ((14,), 40)]:
            sampling = SamplingConfig(9, n_samples_per_prompt=samples)
            batch = rollout.generate(tiny.request(tiny.prompts(*lengths)), sampling)
            tiny.assert_plain_logprobs(model, batch)
    # Each kind of layer with experts has one graph for decoding, and one for prefill unless a mixer
    # runs its own code or a window has a ring buffer.
    graphs_with_experts = [graph for graph in compiler.graphs if "expert_product" in graph.code]
    assert len(graphs_with_experts) == (4 if kind == "qwen3_5_moe_text" else 2)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_experts_and_sinks_compile_for_training_with_replay(compiler, has_adapter):
    overrides = RECENT["gpt_oss"] | {"layer_types": ["sliding_attention"] * 2}
    model = tiny.model("gpt_oss", **overrides)
    if has_adapter:
        peft = pytest.importorskip("peft")
        targets = ["router.weight", "experts.down_proj"]
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets)
        peft.get_peft_model(model, lora)
    policy = tiny.policy(model.to(META, torch.bfloat16))
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _module, _inputs, output: output.requires_grad_()
    )
    assert len(compile_layers(policy.model)) == 2
    expert_loads = torch.ones(2, 4, device=META).unbind()
    for lengths in [(30,), (9, 2, 5), (100, 70)]:
        rows = [
            make_row(tokens, routed_experts=np.ones((len(tokens) - 1, 4), np.uint8))
            for tokens in tiny.prompts(*lengths)
        ]
        policy(rows, META, expert_loads).stacked.sum().backward()
    assert "packed_attention" in compiler.graphs[-1].print_readable(print_output=False)
    assert "expert_product" in compiler.graphs[-1].code
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    assert all(parameter.grad is not None for parameter in trainable)


def test_inductor_keeps_every_write_to_a_cache_and_copies_none():
    """Most of a GPU's cache has no memory mapped, so a copy would be an illegal access."""
    x = torch.randn(2, 2, 8)
    gates = torch.rand(2, 2)
    latents = torch.randn(2, 8)
    rows = torch.tensor([1, 2])
    slots = torch.arange(8, dtype=torch.int32)
    offsets = torch.tensor([0, 2], dtype=torch.int32)
    qkv = torch.randn(2, 48)
    conv_weight = torch.randn(48, 4)
    segments = torch.tensor([[0, 2], [1, -1]])

    # No result is used, so only the writes keep these calls from being removed.
    def write_caches(decoded, prefilled, latent, recurrent, first, second, conv, scanned):
        decode_attention(x, x, x, decoded, slots, rows, rows, 0.3, 0, 0.0)
        prefill_attention(x, x, x, prefilled, rows, None, rows, offsets, offsets, 2, 0.3, 0, 0.0)
        latent_attention(x, latents, latent, slots, rows, rows, 0.3, 4)
        delta_step(x, x, x, gates, gates, recurrent, rows)
        store_states([first, second], rows, [x, latents])
        mix_prefill(qkv, conv_weight, gates, gates, segments, 2, 8, conv, scanned)

    shapes = [(2, 2, 8), (2, 2, 8), (8,), (2, 8, 8), (2, 8), (8,), (3, 48), (2, 8, 8)]
    caches = [torch.zeros(9, *shape) for shape in shapes]
    expected = [cache.clone() for cache in caches]
    write_caches(*expected)
    compiled = torch.compile(write_caches, dynamic=True, fullgraph=True)
    with torch.no_grad():
        _, (code,) = run_and_get_code(compiled, *caches)
    assert all(cache.any() for cache in expected)
    torch.testing.assert_close(caches, expected)
    assert "empty_strided_cpu(" not in code
    assert "cpp_fused" not in code


def test_short_passes_stay_compiled_between_offloaded_ones(monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    model = tiny.model(num_hidden_layers=1)
    policy = tiny.policy(model)
    compile_layers(policy.model)
    offload = ActivationOffload(token_threshold=20, tile_tokens=8)
    enable_activation_offload(policy.model, offload, is_checkpointed=False)
    frame_counts = []
    for length in (9, 50, 15, 61, 12, 43):
        (tokens,) = tiny.prompts(length)
        total = policy([make_row(tokens)], tiny.DEVICE).logprobs.sum()
        expected_total = tiny.plain_logprobs(model, tokens[:1], tokens[1:]).sum()
        gradients = torch.autograd.grad(total, list(model.parameters()))
        expected = torch.autograd.grad(expected_total, list(model.parameters()))
        torch.testing.assert_close(gradients, expected, atol=1e-3, rtol=1e-3)
        frame_counts.append(counter.frame_count)
    assert frame_counts[0] > 0
    assert frame_counts[3] == frame_counts[5], frame_counts
    torch.compiler.reset()
