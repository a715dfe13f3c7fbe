"""A model's description, against transformers' own cache and what autograd keeps."""

import numpy as np
import pytest
import tiny
import torch
from families import PACKED, UNPACKED, save

from deepspeed_rl import Trainer
from deepspeed_rl.model.compatibility import examine
from deepspeed_rl.model.description import describe
from deepspeed_rl.model.policy import Row

MIXED_HEADS = {
    "head_dim": 8, "global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6,
    "vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4,
}  # fmt: skip
KINDS = PACKED | {kind: UNPACKED[kind][0] for kind in ("bloom", "gpt_oss", "qwen3_5_text")}
KINDS["gemma4_text"] = MIXED_HEADS


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"deepseek_v3"}))  # its cache holds a latent, not keys
def test_without_weights_it_knows_what_each_layer_caches(kind):
    cache = tiny.model(kind, **KINDS[kind])(torch.tensor([[4]]), use_cache=True).past_key_values
    keys = [getattr(layer, "keys", None) for layer in cache.layers]
    with torch.device("meta"):
        description = describe(tiny.model(kind, **KINDS[kind]))
    assert [layer.cached for layer in description.layers] == [0 if k is None else 2 * k.numel() for k in keys]
    assert not description.can_pack and not description.can_decode  # until it has been examined


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3", "gemma4_text"])
def test_activations_are_about_what_autograd_keeps(kind):
    routed = {"num_experts_per_tok": 4} if "num_experts_per_tok" in KINDS[kind] else {}
    model, kept = tiny.model(kind, **KINDS[kind] | routed, hidden_size=128, intermediate_size=384), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        assert tiny.policy(model)([Row(np.arange(17) + 4, np.arange(17) > 0)], model.device).requires_grad
    estimate = 16 * 4 * sum(layer.activations for layer in describe(model).layers)
    assert 0.75 < sum(size for place, size in kept.items() if place not in weights) / estimate < 1.4


def test_an_obstacle_is_found_in_its_layer():
    recurrent, attending = examine(tiny.model("qwen3_5_text", **KINDS["qwen3_5_text"])).layers
    assert "carry state" in recurrent.obstacle and not recurrent.attention
    assert attending.obstacle is None and attending.attention == {"model.layers.1.self_attn": (2, 16, torch.float32)}
    sinks = examine(tiny.model("gpt_oss", **KINDS["gpt_oss"]))
    assert [layer.obstacle for layer in sinks.layers] == ["its attention uses attention sinks"] * 2
    plain = examine(tiny.model("deepseek_v3", **KINDS["deepseek_v3"]))
    assert [layer.cached for layer in plain.layers] == [2 * 4 * (8 + 4)] * 2  # values are padded to the keys' size
    assert plain.can_pack and plain.can_decode and not sinks.can_pack and not sinks.can_decode


def test_a_model_whose_layers_have_different_heads_trains(config, tmp_path, caplog):
    config["rl"] |= {"model": save("gemma4_text", MIXED_HEADS, tmp_path / "model"), "steps": 1, "reward_workers": 0}
    (row,) = Trainer(config).train()
    assert row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 and "Falling back" not in caplog.text
