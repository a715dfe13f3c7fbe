"""The layout of a packed pass, and the context and layer states through which layers read it."""

import architectures
import numpy as np
import pytest
import tiny
import torch

from deepspeed_rl import FastPaths
from deepspeed_rl.kernels.selection import use_paths
from deepspeed_rl.model.attention import PACKED_ATTENTION
from deepspeed_rl.model.forward import checkpoint_layers, compute_logits
from deepspeed_rl.model.inference_model import replicate
from deepspeed_rl.model.layouts import pack_chunks, share_prefixes
from deepspeed_rl.model.patching import attach_caches
from deepspeed_rl.model.policy import Policy, Row

CPU = torch.device("cpu")


def make_rows(sequences):
    return [Row(np.array(tokens), np.arange(len(tokens)) > 0) for tokens in sequences]


def assert_plain_results_and_gradients(model, sequences, logprobs):
    expected = torch.cat([tiny.plain_logprobs(model, ids[:1], ids[1:]) for ids in sequences])
    gradients = torch.autograd.grad(logprobs.mean(), model.parameters())
    expected_gradients = torch.autograd.grad(expected.mean(), model.parameters())
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)


def test_a_training_layout_holds_each_shared_prefix_once():
    sequences = [np.array(ids) for ids in ([5, 6, 9], [7], [5, 6, 8, 4], [5, 6])]
    packed, token_indices = share_prefixes(sequences, CPU)
    assert packed.tokens.tolist() == [5, 6, 8, 4, 9, 7]
    assert packed.positions.tolist() == [0, 1, 2, 3, 2, 0]
    assert [indices.tolist() for indices in token_indices] == [[0, 1, 4], [5], [0, 1, 2, 3], [0, 1]]
    metadata = packed.layout.metadata
    assert metadata.query_offsets.tolist() == [0, 2, 4, 5, 6]
    assert metadata.key_offsets.tolist() == [0, 2, 6, 9, 10]
    assert metadata.kv_indices.tolist() == [0, 1, 0, 1, 2, 3, 0, 1, 4, 5]
    assert metadata.key_ends.tolist() == [5, 5, 4, 4, 5, 6]
    assert metadata.max_seqlen == 4


def test_a_prefill_layout_writes_only_the_new_tokens():
    chunks = [np.array([8, 9]), np.array([4])]
    slots = [np.array([30, 31, 12, 13]), np.array([20])]
    packed = pack_chunks(chunks, slots, CPU, state_slots=[1, 2])
    assert packed.positions.tolist() == [2, 3, 0]
    assert packed.layout.slot_mapping.tolist() == [12, 13, 20]
    assert packed.layout.kv_indices.tolist() == [30, 31, 12, 13, 20]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_text", "lfm2"])
def test_recomputation_reads_its_own_layout_after_another_replica_has_run(kind):
    model = tiny.model(kind, **architectures.RECENT.get(kind, {}))
    policy = tiny.policy(model)
    checkpoint_layers(policy.model)
    other_policy = Policy(policy.model, policy.spec)
    # The prefix tree of these sequences has three levels, and two roots that both branch.
    sequences = [
        [4, 5, 6, 7, 8, 9],
        [4, 5, 6, 7, 10, 11],
        [4, 5, 12, 13, 14],
        [15, 16, 17, 20],
        [15, 16, 18, 19],
    ]
    logprobs = policy(make_rows(sequences), CPU).logprobs
    other_policy(make_rows(tiny.prompts(3, 14)), CPU)
    assert_plain_results_and_gradients(model, sequences, logprobs)


def test_neither_the_source_nor_a_replica_gets_a_patched_models_state():
    model = tiny.model("qwen3_5_moe_text", **architectures.RECENT["qwen3_5_moe_text"])
    # Which modules get the CPU's kernels depends on the processor.
    with use_paths(FastPaths(cpu_linear=False, cpu_norm=False)):
        patched = tiny.policy(model).model

    def list_patched(root):
        attributes = {"layer_state", "forward_context", "forward"}
        return [name for name, module in root.named_modules() if attributes & vars(module).keys()]

    assert list_patched(patched) == [
        "model",
        "model.layers.0.linear_attn",
        "model.layers.0.mlp.gate",
        "model.layers.0.mlp.experts",
        "model.layers.1.self_attn",
        "model.layers.1.mlp.gate",
        "model.layers.1.mlp.experts",
    ]
    assert not list_patched(model)
    assert not list_patched(replicate(patched, PACKED_ATTENTION))


@torch.no_grad()
def test_layers_that_share_a_ring_buffer_all_read_the_previous_chunk():
    model = tiny.model("gemma4_text", **architectures.RECENT["gemma4_text"])
    policy = tiny.policy(model)
    (tokens,) = tiny.prompts(16)

    def allocate(_kind, shape, dtype):
        return torch.zeros(len(tokens), *shape, dtype=dtype)

    attach_caches(policy.model, policy.spec, allocate, use_ring_buffers=True)
    logits = []
    # Each chunk is longer than the window, so it overwrites the whole ring.
    for start, end in [(0, 8), (8, 16)]:
        packed = pack_chunks([np.array(tokens[start:end])], [np.arange(end)], CPU, state_slots=[1])
        logits.append(compute_logits(policy.model, packed))
    expected = model(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(torch.cat(logits), expected, atol=1e-3, rtol=1e-3)
