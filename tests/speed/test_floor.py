"""The floor's formula, against torch's counter and values that are worked out by hand."""

import math

import architectures
import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from deepspeed_rl.memory.shapes import find_shapes
from deepspeed_rl.speed import floor
from deepspeed_rl.speed.model_cost import AttentionCost, ModelCost, count_model_cost
from deepspeed_rl.speed.rates import Rates, measure_rates

LENGTH = 8
ONE_SEQUENCE = floor.PassTokens(np.array([0]), np.array([LENGTH]), LENGTH)
NOTHING = ModelCost(0, 0, 0, False, 0, 0, 0, [], 0, 0)
ONLY_BYTES_COUNT = Rates(bandwidth=1, flops=math.inf)


def count_cost(model, **options):
    return count_model_cost(find_shapes(model, torch.float32), 4, **options)


def count_with_torch(model, has_backward):
    """Returns the operations of the products with weights, and of those within attention."""
    with FlopCounterMode(display=False) as counter:
        logits = model(torch.arange(3, 3 + LENGTH)[None], use_cache=False).logits
        if has_backward:
            logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    return counts[torch.ops.aten.mm], counts[torch.ops.aten.bmm]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3", "qwen3_5_moe_text"])
@pytest.mark.parametrize("has_backward", [False, True])
def test_the_operations_are_those_that_torch_counts(kind, has_backward):
    model = tiny.model(kind, **architectures.PACKED[kind])
    model.set_experts_implementation("eager")
    cost = count_cost(model)
    count = floor.count_training_flops if has_backward else floor.count_forward_flops
    with_weights, in_attention = count_with_torch(model, has_backward)

    only_weights = cost._replace(attention=[], state_numel=0)
    # The floor also counts the weights of norms and convolutions.
    assert with_weights <= count(only_weights, ONE_SEQUENCE) <= 1.02 * with_weights
    if not cost.state_numel:
        # Eager attention computes the masked half too.
        assert count(NOTHING._replace(attention=cost.attention), ONE_SEQUENCE) == in_attention / 2


def test_frozen_weights_get_no_gradient():
    model = tiny.model("llama")
    planned = count_cost(model, is_frozen=True)
    model.requires_grad_(False).get_input_embeddings().requires_grad_(True)
    with_weights, in_attention = count_with_torch(model, has_backward=True)
    flops = floor.count_training_flops(planned, ONE_SEQUENCE)
    assert flops == pytest.approx(with_weights + in_attention / 2, rel=0.01)
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    assert count_cost(adapted) == planned


def test_the_bytes_of_each_kind_of_layer():
    def cost_of(kind, **options):
        return count_cost(tiny.model(kind, **architectures.PACKED[kind]), **options)

    # A layer has attention of 32 x (32 + 16 + 16 + 32), an MLP of 3 x 32 x 48, and two norms.
    linear = 2 * (3072 + 4608)
    norms_and_head = 2 * 64 + 32 * 32
    assert cost_of("mistral").dense_bytes == 4 * (linear + norms_and_head)
    assert cost_of("mistral", is_quantized=True).dense_bytes == linear / 2 + 4 * norms_and_head
    # Each layer has 4 query heads and 2 KV heads of 8, and one of the two has a window.
    assert set(cost_of("qwen2").attention) == {(math.inf, 128, 128), (6, 128, 128)}
    # Latent attention caches a latent of 8 and a rotary key of 4.
    latent = cost_of("deepseek_v3")
    assert latent.attention[0].kv_bytes == 2 * 4 * (8 + 4)
    assert (latent.expert_bytes, latent.chosen_share) == (4 * 4 * 3 * 32 * 16, 2 / 4)
    assert cost_of("qwen3_5_text").state_bytes == 4 * (4 * 8 * 4)


@pytest.mark.parametrize("window", [math.inf, 1, 4, 9, 14])
def test_a_decode_step_reads_each_distinct_token_in_the_window_once(window):
    generator = np.random.default_rng(0)
    groups = np.repeat(np.arange(4), 3)
    replies = floor.Replies(generator.integers(1, 9, 4), groups, generator.integers(0, 8, 12))
    expected = 0
    for step in range(replies.lengths.max()):
        read = set()
        for row in np.flatnonzero(replies.lengths > step):
            keys = [("prompt", groups[row], i) for i in range(replies.prompt_lengths[groups[row]])]
            keys += [("reply", row, i) for i in range(step)]
            read.update(keys[max(0, len(keys) - window) :])
        expected += len(read)
    cost = NOTHING._replace(attention=[AttentionCost(window, 0, 1)])
    assert floor.compute_decode_seconds(cost, replies, ONLY_BYTES_COUNT) == expected


def test_decoding_by_hand():
    cost = NOTHING._replace(
        active_weights=40, dense_bytes=100, expert_bytes=80, chosen_share=0.5, state_bytes=5
    )
    replies = floor.group_replies([1, 3], samples=2, prompt_length=7)
    two_rows = 100 + 0.75 * 80 + 2 * 2 * 5
    one_row = 100 + 0.5 * 80 + 2 * 5
    assert floor.compute_decode_seconds(cost, replies, ONLY_BYTES_COUNT) == two_rows + 2 * one_row
    # Two rows take 160 operations, and so longer than their bytes. One row does not.
    assert floor.compute_decode_seconds(cost, replies, Rates(1, 0.8)) == 200 + 2 * one_row
    shared = (100 + 15 / 16 * 80) / 2 + 20 + 2 * ((100 + 0.75 * 80) / 2 + 10)
    assert floor.compute_decode_seconds(cost, replies, ONLY_BYTES_COUNT, copies=2) == shared


def test_a_pass_computes_a_common_prefix_once_and_attends_within_its_window():
    sequences = [np.array(each) for each in ([5, 6, 7, 8, 9, 9], [4], [5, 6, 1, 1])]
    tokens = floor.find_distinct_tokens(sequences, num_actions=3)
    assert tokens.num_tokens == 6 + 1 + 2
    cost = NOTHING._replace(head_weights=100, attention=[AttentionCost(2, 1, 0)])
    # A token counts itself as half a key, until its window is full.
    pairs = (0.5 + 1.5 + 4 * 2) + 0.5 + 2 * 2
    assert floor.count_forward_flops(cost, tokens) == 2 * 100 * 3 + pairs


def test_measuring_divides_by_the_time_and_draws_no_random_number(monkeypatch):
    ticks = iter(range(0, 1000, 5))
    monkeypatch.setattr("deepspeed_rl.speed.rates.COPY_BYTES", {"cpu": 1000})
    monkeypatch.setattr("deepspeed_rl.speed.rates.perf_counter", lambda: next(ticks))
    state = torch.get_rng_state()
    rates = measure_rates.__wrapped__(torch.device("cpu"), torch.float32)
    # Every call has taken a second, so no larger product was tried.
    assert (rates.bandwidth, rates.flops) == (2 * 1000, 2 * 128**3)
    assert torch.get_rng_state().equal(state)
