"""Compares a model's spec with transformers' own cache, and with what autograd saves."""

import numpy as np
import pytest
import tiny
import torch
from architectures import PACKED, UNPACKED, save
from transformers import AutoConfig, AutoModelForCausalLM

from deepspeed_rl import FastPaths, RolloutConfig, SamplingConfig, Trainer, build_rollout
from deepspeed_rl.kernels.selection import use_paths
from deepspeed_rl.memory.decoding import STATE_SLOTS_PER_ROW
from deepspeed_rl.model.inspect.tracing import trace_model
from deepspeed_rl.model.inspect.verification import verify_model
from deepspeed_rl.model.policy import Row
from deepspeed_rl.model.spec import describe_model

KINDS = PACKED | {"bloom": UNPACKED["bloom"][0]}


def measure_transformers_cache(kind):
    """Returns each layer's KV elements per token, and the bytes of all recurrent states."""
    input_ids = torch.tensor([[4, 5]])
    cache = tiny.model(kind, **KINDS[kind])(input_ids, use_cache=True)[1]
    kv_numels = []
    state_bytes = 0
    for layer in cache.layers:
        kv = [getattr(layer, name, None) for name in ("keys", "values")]
        kv_numels.append(sum(x.numel() for x in kv if x is not None) // input_ids.numel())
        for name in ("conv_states", "recurrent_states"):
            states = getattr(layer, name, {}).values()
            state_bytes += sum(state.nbytes for state in states if state is not None)
    return kv_numels, state_bytes


@pytest.mark.parametrize("kind", sorted(KINDS))
def test_a_spec_without_weights_has_what_each_layer_caches(kind):
    kv_numels, state_bytes = measure_transformers_cache(kind)
    with torch.device("meta"):
        model = tiny.model(kind, **KINDS[kind])
    spec = describe_model(model)
    # GPT-2's forward reads values, so it cannot be traced on the meta device.
    if kind != "gpt2":
        spec = trace_model(model, spec)
    # transformers' cache leaves out the layers that reuse another's keys and values.
    kv_numels += [0] * (len(spec.layers) - len(kv_numels))
    assert [layer.kv_numel for layer in spec.layers] == kv_numels
    assert spec.cache_bytes(4)[1] == pytest.approx(state_bytes, rel=0.2)
    # The model has not been verified.
    assert not spec.can_pack
    assert not spec.can_decode


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3_moe", "deepseek_v3", "gemma4_text", "qwen3_5_text", "gpt_oss"]
)
def test_activations_are_about_what_autograd_saves(kind):
    overrides = KINDS[kind] | {"hidden_size": 128, "intermediate_size": 384}
    if "num_experts_per_tok" in overrides:
        overrides["num_experts_per_tok"] = 4
    model = tiny.model(kind, **overrides)
    weight_addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved_bytes = {}

    def record_saved(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weight_addresses:
            saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor

    num_tokens = 16
    row = Row(np.arange(num_tokens + 1) + 4, np.arange(num_tokens + 1) > 0)
    # The spec counts PyTorch's norm, which saves more than the CPU's kernel does.
    with (
        use_paths(FastPaths(cpu_norm=False)),
        torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor),
    ):
        output = tiny.policy(model)([row], model.device)
    assert output.logprobs.requires_grad
    estimate = num_tokens * 4 * sum(layer.activations for layer in describe_model(model).layers)
    assert 0.75 < sum(saved_bytes.values()) / estimate < 1.25


def test_a_layer_that_mixes_sequences_is_named():
    model = tiny.model(num_hidden_layers=3)

    class CumulativeMLP(type(model.model.layers[1].mlp)):
        def forward(self, x):
            return super().forward(x) + x.cumsum(1)

    model.model.layers[1].mlp.__class__ = CumulativeMLP
    spec = verify_model(model)
    assert [bool(layer.unsupported_reason) for layer in spec.layers] == [False, True, False]
    assert "carry state" in spec.unsupported_reason
    assert not spec.can_pack
    assert not spec.can_decode


@pytest.mark.parametrize(
    "kind", ["qwen3_5_text", "granitemoehybrid", "gpt_oss", "gemma4_text", "deepseek_v3"]
)
def test_the_plan_is_within_a_quarter_of_the_memory_that_decoding_takes(kind, config, tmp_path):
    config["rl"]["model"] = save(kind, KINDS[kind], tmp_path / "model")
    config["rl"]["sampling"]["max_new_tokens"] = 60
    planned = Trainer(config)._job.plan_memory().cache.decoding
    sequence_bytes = 64 * planned.token_bytes + STATE_SLOTS_PER_ROW * planned.state_bytes

    rollout = build_rollout(RolloutConfig(), tiny.model(kind, **KINDS[kind]))
    sampling = SamplingConfig(60, n_samples_per_prompt=2, eos_token_ids=[])
    used_bytes = 0
    with rollout.awake():
        rollout.generate(tiny.request(tiny.prompts(*[4] * 8)), sampling)
        for name in ("kv_slot", "state_slot"):
            store = rollout._runner.cache._stores[name]
            used_bytes += store._used * sum(tensor[0].nbytes for tensor in store.tensors)
    assert used_bytes == pytest.approx(16 * sequence_bytes, rel=0.25)


def test_cache_sizes_match_the_published_configs():
    def trace_four_layers(kind):
        config = AutoConfig.for_model(kind, num_hidden_layers=4)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return trace_model(model, describe_model(model))

    # DeepSeek-V3 caches a latent of 512 elements and 64 rotary ones.
    assert trace_four_layers("deepseek_v3").cache_bytes(2) == (4 * (512 + 64) * 2, 0)
    # gpt-oss has 8 KV heads of 64 elements, and a window of 128 tokens in every other layer.
    gpt_oss = trace_four_layers("gpt_oss")
    layer_bytes = 2 * 8 * 64 * 2
    assert gpt_oss.cache_bytes(2) == (4 * layer_bytes, 0)
    assert gpt_oss.cache_bytes(2, use_ring_buffers=True) == (2 * layer_bytes, 2 * 128 * layer_bytes)
    assert gpt_oss.choose_ring_size(256) == 0
    assert gpt_oss.choose_ring_size(257) == 128
