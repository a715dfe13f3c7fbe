"""Sinks, latents, experts and the gated delta rule, against their formulas written out."""

import pytest
import torch
import torch.nn.functional as F
from plain_attention import by_hand
from tiny import DEVICE

from deepspeed_rl.kernels import decode_attention as decode
from deepspeed_rl.kernels import delta_chunks, delta_step, experts, latent_attention
from deepspeed_rl.kernels import prefill_attention as prefill
from deepspeed_rl.kernels.flash_attention import flash_attention
from deepspeed_rl.kernels.packed_attention import attend_torch

pytestmark = pytest.mark.kernel


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def moved(function, *tensors):
    return [x.to("cpu" if "native" in function.__name__ else DEVICE) for x in tensors]


def assert_close(ours, expected, atol=5e-5):
    torch.testing.assert_close(ours.cpu().double(), expected.double(), atol=atol, rtol=1e-4)


@pytest.mark.parametrize("attend", [decode.attend_triton, decode.attend_native, decode.attend_torch])
def test_sinks_in_decoding(attend):
    cache, sinks, q, (k, v) = (
        torch.randn(90, 2, 2, 16),
        torch.randn(6) + 3,
        torch.randn(2, 6, 16),
        torch.randn(2, 2, 2, 16),
    )
    slots, starts, positions = torch.randperm(90).int(), torch.tensor([0, 1]), torch.tensor([0, 80])
    *inputs, moved_sinks = moved(attend, q, k, v, cache, slots, starts, positions, sinks)
    out = attend(*inputs, 0.25, 70, 0.0, sinks=moved_sinks)
    for row in 0, 1:
        seen = inputs[3].cpu()[slots[starts[row] : starts[row] + positions[row] + 1]]
        assert_close(out[row], by_hand(q[row], *seen.unbind(2), 0.25, 70, 0.0, sinks))


def in_triton(q, k, v, query_offsets, key_offsets, *options):
    return flash_attention(q, k, v, options[-1], query_offsets, key_offsets, 90, *options[:-1])[0]


@pytest.mark.parametrize("attend", [in_triton, attend_torch])
@pytest.mark.parametrize(("window", "softcap", "has_sinks"), [(0, 0.0, True), (9, 0.0, True), (0, 2.0, False)])
def test_packed_attention_and_its_gradients_with_sinks_or_a_soft_cap(attend, window, softcap, has_sinks):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((76, 4, 24), (96, 2, 24), (96, 2, 24), (4,))]
    q, k, v, sinks = inputs if has_sinks else (*inputs[:3], None)
    offsets = torch.tensor([0, 5, 75, 76]).int(), torch.tensor([0, 5, 95, 96]).int()
    keys = [(0, i + 1) for i in range(5)] + [(5, i + 21) for i in range(5, 75)] + [(95, 96)]
    options = 0.3, window, softcap
    expected = torch.stack([by_hand(q[i], k[a:b], v[a:b], *options, sinks) for i, (a, b) in enumerate(keys)])
    there = sinks.to(DEVICE) if has_sinks else None
    ours, pull = attend(*moved(attend, q, k, v, *offsets), *options, there).cpu(), torch.randn(76, 4, 24)
    results = [(x, *torch.autograd.grad((x * pull).sum(), inputs[: 3 + has_sinks])) for x in (ours, expected)]
    for pair in zip(*results, strict=True):
        assert_close(*pair)
    cached = moved(attend, q.detach(), torch.stack((k, v), 2).detach(), torch.arange(96), *offsets)
    assert_close(prefill.attend_in_place(*cached, 90, *options, there), expected)


@pytest.mark.parametrize("attend", [latent_attention.attend_triton, latent_attention.attend_torch])
def test_latent_attention(attend):
    q, new, cache, slots = torch.randn(3, 20, 30), torch.randn(3, 30), torch.randn(60, 30), torch.randperm(60).int()
    starts, positions, expected_cache = torch.tensor([0, 0, 1]), torch.tensor([0, -1, 50]), cache.clone()
    inputs = moved(attend, q, new, cache, slots, starts, positions)
    out = attend(*inputs, 0.2, 24)
    for row in 0, 2:
        own = slots[starts[row] : starts[row] + positions[row] + 1]
        expected_cache[own[-1]] = new[row]
        latents = expected_cache[own][:, None]
        assert_close(out[row], by_hand(q[row], latents, latents[..., :24], 0.2, 0, 0.0))
    assert inputs[2].cpu().equal(expected_cache)


@pytest.mark.parametrize("uses_triton", [True, False])
@pytest.mark.parametrize("counts", [(3, 0, 40, 1), (0, 150, 0, 7)])
def test_expert_products_and_their_gradients(uses_triton, counts, monkeypatch):
    monkeypatch.setattr(experts, "uses_triton", lambda _: uses_triton)
    x, stored = torch.randn(sum(counts), 70, requires_grad=True), torch.randn(4, 70, 36, requires_grad=True)
    offsets, pull = torch.tensor([0, *counts]).cumsum(0), torch.randn(sum(counts), 36)
    ours = experts.expert_product(x.to(DEVICE), stored.to(DEVICE).mT, offsets.to(DEVICE)).cpu()
    expected = torch.einsum("tk,tkn->tn", x, stored.repeat_interleave(torch.tensor(counts), 0))
    results = [(y, *torch.autograd.grad((y * pull).sum(), (x, stored))) for y in (ours, expected)]
    for pair in zip(*results, strict=True):
        assert_close(*pair)


def delta_inputs(tokens):
    q, k, v = torch.randn(tokens, 2, 16), torch.randn(tokens, 2, 16), torch.randn(tokens, 4, 40)
    return [q, k, v, -torch.rand(tokens, 4), torch.rand(tokens, 4)]


def delta_by_hand(q, k, v, g, beta, state):
    """One token."""
    q, k = (F.normalize(x, dim=1).repeat_interleave(2, 0) for x in (q, k))
    state = state * g.exp()[:, None, None]
    state = state + torch.einsum("h,hk,hv->hkv", beta, k, v - torch.einsum("hk,hkv->hv", k, state))
    return torch.einsum("hk,hkv->hv", q, state) / 4, state


@pytest.mark.parametrize("step", [delta_step.step_triton, delta_step.step_native, delta_step.step_torch])
def test_a_delta_step_changes_the_states_in_place(step):
    inputs, states, places = delta_inputs(3), torch.randn(5, 4, 16, 40), torch.tensor([3, 0, 1])
    arguments = moved(step, *inputs, states.clone(), places)
    out = step(*arguments)
    for row in 0, 2:
        expected, states[places[row]] = delta_by_hand(*(x[row] for x in inputs), states[places[row]])
        assert_close(out[row], expected)
    assert_close(arguments[5], states)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_delta_chunks_and_their_gradients(dtype):
    """In bf16 on a GPU this is flash-linear-attention, if that is installed."""
    lengths, inputs = [3, 70, 1, 66], [x.requires_grad_() for x in (*delta_inputs(140), torch.randn(4, 4, 16, 40))]
    outs, ends = [], []
    for run, tokens in enumerate(torch.arange(140).split(lengths)):
        state = inputs[5][run]
        for token in tokens:
            out, state = delta_by_hand(*(x[token] for x in inputs[:5]), state)
            outs.append(out)
        ends.append(state)
    there = [x.to(DEVICE, torch.float32 if i in (3, 5) else dtype) for i, x in enumerate(inputs)]
    results = []
    for out, end in delta_chunks.delta_chunks(there[:5], there[5], lengths), (torch.stack(outs), torch.stack(ends)):
        results.append((out, end, *torch.autograd.grad(out.sin().sum() + end.sin().sum(), inputs)))
    for ours, expected in zip(*results, strict=True):
        assert (ours.cpu() - expected).norm() < (1e-5 if dtype == torch.float32 else 0.05) * expected.norm()
