"""Attention sinks, latent attention, experts and the gated delta rule, against their formulas."""

import pytest
import torch
import torch.nn.functional as F
from plain_attention import plain_attention
from tiny import DEVICE

from deepspeed_rl.kernels import decode_attention as decode
from deepspeed_rl.kernels import delta_step, expert_sort, experts, latent_attention, tiles
from deepspeed_rl.kernels import prefill_attention as prefill
from deepspeed_rl.kernels.gather import gather_rows, permute_rows
from deepspeed_rl.kernels.varlen_attention import AttentionOptions, VarlenMetadata

pytestmark = pytest.mark.kernel


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def copy_for(implementation, *tensors):
    """Copies tensors to the device on which this implementation runs."""
    device = "cpu" if implementation.__name__.endswith("native") else DEVICE
    return [tensor.to(device, copy=True) for tensor in tensors]


def assert_close(result, expected):
    torch.testing.assert_close(result.cpu().double(), expected.double(), atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "attend", [decode.attend_triton, decode.attend_native, decode.attend_torch]
)
def test_sinks_in_decoding(attend):
    cache = torch.randn(90, 2, 2, 16)
    sinks = torch.randn(6) + 3
    q = torch.randn(2, 6, 16)
    k = torch.randn(2, 2, 16)
    v = torch.randn(2, 2, 16)
    slots = torch.randperm(90).int()
    starts = torch.tensor([0, 1])
    positions = torch.tensor([0, 80])
    options = (0.25, 70, 0.0)
    *inputs, device_sinks = copy_for(attend, q, k, v, cache, slots, starts, positions, sinks)

    out = attend(*inputs, *options, sinks=device_sinks)

    for row in 0, 1:
        row_slots = slots[starts[row] : starts[row] + positions[row] + 1]
        cache[row_slots[-1]] = torch.stack((k[row], v[row]), 1)
        keys, values = cache[row_slots].unbind(2)
        assert_close(out[row], plain_attention(q[row], keys, values, *options, sinks))


def test_sinks_in_prefill():
    """Six queries follow a prefix of three tokens."""
    attend = prefill.attend_triton
    q = torch.randn(6, 4, 24)
    cache = torch.randn(9, 2, 2, 24)
    sinks = torch.randn(4)
    query_offsets = torch.tensor([0, 6]).int()
    key_offsets = torch.tensor([0, 9]).int()
    metadata = VarlenMetadata(*copy_for(attend, torch.arange(9), query_offsets, key_offsets), 9)
    options = AttentionOptions(0.3, window=5)

    out = attend(*copy_for(attend, q, cache, sinks), metadata, options)

    for token in range(6):
        keys, values = cache[: token + 4].unbind(2)
        assert_close(out[token], plain_attention(q[token], keys, values, *options, sinks))


# The smaller card holds only a slice of a latent.
@pytest.mark.parametrize("shared_memory", [200_000, 4096])
@pytest.mark.parametrize("attend", [latent_attention.attend_triton, latent_attention.attend_torch])
def test_latent_attention(attend, shared_memory, monkeypatch):
    monkeypatch.setattr(tiles, "get_card", lambda _: tiles.Card(75, 4, shared_memory))
    rank = 24
    q = torch.randn(3, 20, 30)
    new_latents = torch.randn(3, 30)
    cache = torch.randn(60, 30)
    slots = torch.randperm(60).int()
    starts = torch.tensor([0, 0, 1])
    positions = torch.tensor([0, -1, 50])
    inputs = copy_for(attend, q, new_latents, cache, slots, starts, positions)

    out = attend(*inputs, 0.2, rank)

    for row in 0, 2:
        row_slots = slots[starts[row] : starts[row] + positions[row] + 1]
        cache[row_slots[-1]] = new_latents[row]
        latents = cache[row_slots][:, None]
        assert_close(out[row], plain_attention(q[row], latents, latents[..., :rank], 0.2, 0, 0.0))
    updated_cache = inputs[2]
    assert updated_cache.cpu().equal(cache)


@pytest.mark.parametrize("uses_triton", [True, False])
@pytest.mark.parametrize("row_counts", [(3, 0, 40, 1), (0, 150, 0, 7)])
def test_expert_products_and_their_gradients(uses_triton, row_counts, monkeypatch):
    monkeypatch.setattr(experts, "uses_triton", lambda _: uses_triton)
    rows = sum(row_counts)
    x = torch.randn(rows, 70, requires_grad=True)
    transposed_weight = torch.randn(4, 70, 36, requires_grad=True)
    inputs = (x, transposed_weight)
    offsets = torch.tensor([0, *row_counts]).cumsum(0)
    d_out = torch.randn(rows, 36)

    weight = transposed_weight.to(DEVICE).mT
    out = experts.expert_product(x.to(DEVICE), weight, offsets.to(DEVICE)).cpu()
    d_x, d_weight = torch.autograd.grad(out, inputs, d_out)

    weight_by_row = transposed_weight.repeat_interleave(torch.tensor(row_counts), 0)
    expected = torch.einsum("tk,tkn->tn", x, weight_by_row)
    expected_d_x, expected_d_weight = torch.autograd.grad(expected, inputs, d_out)
    assert_close(out, expected)
    assert_close(d_x, expected_d_x)
    assert_close(d_weight, expected_d_weight)


@pytest.mark.parametrize("sort", [expert_sort.sort_triton, expert_sort.sort_torch])
@pytest.mark.parametrize(("tokens", "first", "count"), [(1, 0, 7), (50, 0, 7), (400, 2, 3)])
def test_choices_are_sorted_by_expert_and_other_ranks_come_last(sort, tokens, first, count):
    ranking = torch.rand(tokens, 7).argsort(1)
    chosen = ranking[:, :3].flatten().tolist()
    results = sort(ranking.to(DEVICE)[:, :3], first, count)
    copy, rows, order, offsets = (result.flatten().tolist() for result in results)

    keys = [expert - first if first <= expert < first + count else count for expert in chosen]
    assert copy == chosen
    assert order == sorted(range(len(keys)), key=keys.__getitem__)
    assert [order[row] for row in rows] == list(range(len(keys)))
    assert offsets == [sum(key < index for key in keys) for index in range(count + 1)]


@pytest.mark.parametrize("uses_triton", [True, False])
@pytest.mark.parametrize("tokens", [5, 90])
def test_expert_products_read_their_tokens_in_place(uses_triton, tokens, monkeypatch):
    monkeypatch.setattr(experts, "uses_triton", lambda _: uses_triton)
    x = torch.randn(tokens, 40, requires_grad=True)
    weight = (torch.randn(3, 134, 40) / 6).requires_grad_()
    chosen = torch.rand(tokens, 3).argsort(1)[:, :2]
    d_out = torch.randn(tokens, 2, 134)

    _, rows, order, offsets = expert_sort.sort_choices(chosen.to(DEVICE), 0, 3)
    arguments = (x.to(DEVICE), weight.to(DEVICE), offsets, order, rows)
    out = permute_rows(experts.expert_product(*arguments), rows.flatten(), order)
    out = out.view_as(d_out).cpu()
    with torch.no_grad():
        gated = experts.expert_product(*arguments, is_gated=True)[rows].cpu()

    expected = torch.einsum("tk,tcnk->tcn", x, weight[chosen])
    gate, up = expected.chunk(2, 2)
    assert_close(out, expected)
    assert_close(gated, gate * gate.sigmoid() * up)
    gradients = torch.autograd.grad(out, (x, weight), d_out)
    for pair in zip(gradients, torch.autograd.grad(expected, (x, weight), d_out), strict=True):
        assert_close(*pair)


def test_the_gradient_of_a_repeated_row_is_summed_in_fp32():
    """In bf16, 256 + 1 is 256."""
    table = torch.zeros(2, 3, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    indices = torch.tensor([0] * 1024 + [1], device=DEVICE)
    gather_rows(table, indices).sum().backward()
    assert table.grad.tolist() == [[1024] * 3, [1] * 3]


def draw_delta_inputs(tokens):
    q = torch.randn(tokens, 2, 16)
    k = torch.randn(tokens, 2, 16)
    v = torch.randn(tokens, 4, 40)
    log_decay = -torch.rand(tokens, 4)
    beta = torch.rand(tokens, 4)
    return [q, k, v, log_decay, beta]


def apply_delta_rule(inputs, token, state):
    """Returns one token's output and the state after it."""
    q, k, v, log_decay, beta = (tensor[token] for tensor in inputs)
    q = F.normalize(q, dim=1).repeat_interleave(2, 0) / 16**0.5
    k = F.normalize(k, dim=1).repeat_interleave(2, 0)
    state = state * log_decay.exp()[:, None, None]
    predicted_v = torch.einsum("hk,hkv->hv", k, state)
    state = state + torch.einsum("h,hk,hv->hkv", beta, k, v - predicted_v)
    return torch.einsum("hk,hkv->hv", q, state), state


@pytest.mark.parametrize(
    "step", [delta_step.step_triton, delta_step.step_native, delta_step.step_torch]
)
def test_a_delta_step_changes_the_states_in_place(step):
    inputs = draw_delta_inputs(3)
    states = torch.randn(5, 4, 16, 40)
    state_slots = torch.tensor([3, 0, 1])
    updated_states, device_slots = copy_for(step, states, state_slots)

    out = step(*copy_for(step, *inputs), updated_states, device_slots)

    for row in 0, 2:
        slot = state_slots[row]
        expected, states[slot] = apply_delta_rule(inputs, row, states[slot])
        assert_close(out[row], expected)
    assert not out[1].any()
    assert_close(updated_states, states)
