"""Gated delta and Mamba-2 layers' convolution and recurrence, against a loop over the tokens."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE

from deepspeed_rl.kernels import delta_mixer
from deepspeed_rl.model.layouts import pack_chunks, share_prefixes

pytestmark = pytest.mark.kernel

KEY_DIM = 12
VALUE_DIM = 40
HEADS = 2
TAPS = 4

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def draw_inputs(tokens, key_heads, dtype):
    """Returns qkv, the convolution's weight, g and beta. One head forgets slowly, and one fast."""
    torch.manual_seed(0)
    channels = 2 * key_heads * KEY_DIM + HEADS * VALUE_DIM
    qkv = torch.randn(tokens, channels)
    # A run of equal tokens has equal keys, which is the hardest case for the triangular inverse.
    qkv[10:40] = qkv[10]
    weight = torch.randn(channels, TAPS) / 2
    g = -torch.rand(tokens, HEADS) * torch.tensor([0.02, 4.0])
    beta = torch.rand(tokens, HEADS)
    return [qkv.to(dtype), weight.to(dtype), g, beta.to(dtype)]


def run_sequence(qkv, weight, g, beta, key_heads, earlier_inputs, state, bias=None):
    """Returns the outputs, the last inputs and the final state. With a bias, it is Mamba-2."""
    inputs = torch.cat((earlier_inputs, qkv))
    convolved = F.silu(F.conv1d(inputs.T, weight[:, None], bias, groups=len(weight))).T
    q, k, v = convolved.split([key_heads * KEY_DIM, key_heads * KEY_DIM, HEADS * VALUE_DIM], 1)
    q, k = (x.unflatten(1, (key_heads, -1)).expand(-1, HEADS, -1) for x in (q, k))
    if bias is None:
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q / KEY_DIM**0.5
    v = v.unflatten(1, (HEADS, -1))
    outputs = []
    for query, key, value, decay, strength in zip(q, k, v, g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        predicted = (key[:, :, None] * state).sum(1) if bias is None else 0
        delta = strength[:, None] * (value - predicted)
        state = state + key[:, :, None] * delta[:, None]
        outputs.append((query[:, :, None] * state).sum(1))
    return torch.stack(outputs), inputs[1 - TAPS :], state


def assert_near(results, references, tolerance):
    for result, reference in zip(results, references, strict=True):
        assert (result.cpu().double() - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize(
    ("is_delta", "uses_triton", "key_heads", "dtype"),
    [
        (True, False, 1, torch.float32),
        (True, True, 1, torch.float32),
        (True, True, 2, torch.float16),
        (False, False, 1, torch.float32),
        pytest.param(False, True, 1, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_a_prefix_tree_and_its_gradients(is_delta, uses_triton, key_heads, dtype, monkeypatch):
    monkeypatch.setattr(delta_mixer, "_uses_triton", lambda _: uses_triton)
    # The tree has two roots, four levels, a node of three children, and nodes of one token.
    prompt = [1] * 67
    sequences = [prompt + tail for tail in ([2, 2, 2, 2], [2, 3, 3], [2, 3, 4], [3], [4, 4])]
    sequences.append([5, 5])
    packed, token_indices = share_prefixes([np.array(ids) for ids in sequences], DEVICE)
    inputs = draw_inputs(len(packed.tokens), key_heads, dtype)
    d_out = torch.randn(sum(map(len, sequences)), HEADS, VALUE_DIM)

    if not is_delta:
        inputs.append(torch.randn(len(inputs[1])).to(dtype))

    leaves = [x.to(DEVICE, copy=True).requires_grad_() for x in inputs]
    qkv, weight, g, beta, bias = [*leaves, None][:5]
    segments = packed.layout.segments
    qkv = delta_mixer.convolve_prefix_tree(qkv, weight, bias, segments)
    out = delta_mixer.scan_prefix_tree(qkv, g, beta, segments, key_heads, KEY_DIM, is_delta)
    out = out.cpu().float()[np.concatenate(token_indices)]
    gradients = torch.autograd.grad(out, leaves, d_out)

    leaves = [x.double().requires_grad_() for x in inputs]
    qkv, weight, g, beta, bias = [*leaves, None][:5]
    empty = (qkv.new_zeros(TAPS - 1, len(weight)), qkv.new_zeros(HEADS, KEY_DIM, VALUE_DIM))
    expected = torch.cat(
        [
            run_sequence(qkv[tokens], weight, g[tokens], beta[tokens], key_heads, *empty, bias)[0]
            for tokens in token_indices
        ]
    )
    expected_gradients = torch.autograd.grad(expected, leaves, d_out.double())
    assert_near([out, *gradients], [expected, *expected_gradients], TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("uses_triton", "key_heads", "dtype"),
    [
        (False, 1, torch.float32),
        (True, 1, torch.float32),
        pytest.param(True, 2, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_prefill_continues_the_states_in_its_slots(uses_triton, key_heads, dtype, monkeypatch):
    monkeypatch.setattr(delta_mixer, "_uses_triton", lambda _: uses_triton)
    lengths = [2, 66, 1]
    state_slots = [3, 1, 4]
    chunks = [np.arange(length) for length in lengths]
    segments = pack_chunks(chunks, chunks, DEVICE, state_slots).layout.segments
    inputs = draw_inputs(sum(lengths), key_heads, dtype)
    qkv, weight, g, beta = (x.double() for x in inputs)
    conv_states = torch.randn(5, TAPS - 1, len(weight)).to(dtype)
    states = torch.randn(5, HEADS, KEY_DIM, VALUE_DIM)

    caches = [x.to(DEVICE, copy=True) for x in (conv_states, states)]
    device_inputs = [x.to(DEVICE) for x in inputs]
    out = delta_mixer.mix_prefill(*device_inputs, segments, key_heads, KEY_DIM, *caches)

    conv_states = conv_states.double()
    states = states.double()
    outputs = []
    for slot, tokens in zip(state_slots, torch.arange(len(qkv)).split(lengths), strict=True):
        expected, conv_states[slot], states[slot] = run_sequence(
            qkv[tokens], weight, g[tokens], beta[tokens], key_heads, conv_states[slot], states[slot]
        )
        outputs.append(expected)
    assert_near([out, *caches], [torch.cat(outputs), conv_states, states], TOLERANCES[dtype])


def test_mamba2_does_not_overflow_in_fp16():
    # Each token adds 16 * 100 * 100 to the output, and nothing decays.
    qkv = torch.tensor([[100.0] * 32 + [1.0] * 16] * 3, dtype=torch.float16, device=DEVICE)
    time_step = torch.ones(3, 1, device=DEVICE)
    segments = torch.tensor([[0, 3], [-1, -1]], device="cpu")
    out = delta_mixer.scan_prefix_tree(qkv, 0 * time_step, time_step, segments, 1, 16, False)
    assert out[:, 0, 0].tolist() == [160_000, 320_000, 480_000]
