"""Chunked log-probabilities and entropies, against a plain log-softmax."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE

from deepspeed_rl.kernels import logprobs
from deepspeed_rl.kernels.logprobs import LogitTransform, token_logprobs

pytestmark = pytest.mark.kernel


def force_backend(monkeypatch, backend):
    """Makes every device use one backend. Returns a mock that records its forward calls."""
    forward = Mock(wraps=getattr(logprobs, f"forward_{backend}"))
    backward = getattr(logprobs, f"backward_{backend}")
    for name in "torch", "triton", "native":
        monkeypatch.setattr(logprobs, f"forward_{name}", forward)
        monkeypatch.setattr(logprobs, f"backward_{name}", backward)
    return forward


def compute_expected(hidden, weight, bias, targets, transform):
    logits = F.linear(hidden, weight, bias) * transform.scale
    if transform.softcap:
        logits = transform.softcap * (logits / transform.softcap).tanh()
    distribution = torch.distributions.Categorical(logits=logits / transform.temperature)
    return torch.stack((distribution.log_prob(targets), distribution.entropy()))


# There are three chunks. The backward pass applies the head again to those that were not kept.
@pytest.mark.parametrize(("kept_rows", "head_calls"), [(0, 6), (4, 5), (7, 3)])
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0, 0.7)])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_values_and_gradients_equal_log_softmax(
    transform, backend, kept_rows, head_calls, monkeypatch
):
    forward = force_backend(monkeypatch, backend)
    head = Mock(wraps=logprobs.compute_head_logits)
    monkeypatch.setattr(logprobs, "compute_head_logits", head)
    monkeypatch.setattr(logprobs, "CPU_CHUNK", 3)
    monkeypatch.setattr(logprobs, "GPU_CHUNK", 3)
    torch.manual_seed(0)
    hidden = torch.randn(7, 8, device=DEVICE, requires_grad=True)
    weight = torch.randn(5000, 8, device=DEVICE, requires_grad=True)
    bias = torch.randn(5000, device=DEVICE, requires_grad=True)
    inputs = (hidden, weight, bias)
    targets = torch.tensor([0, 4999, 4096, 7, 7, 4095, 1], device=DEVICE)
    d_out = torch.randn(2, 7, device=DEVICE)

    out = token_logprobs(*inputs, targets, transform, kept_rows=kept_rows)
    gradients = torch.autograd.grad(out, inputs, d_out)

    expected = compute_expected(*inputs, targets, transform)
    expected_gradients = torch.autograd.grad(expected, inputs, d_out)
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(gradients, expected_gradients, atol=2e-5, rtol=1e-4)
    assert [len(call.args[0]) for call in forward.call_args_list] == [3, 3, 1]
    assert head.call_count == head_calls


def test_an_fp32_head_does_not_round_its_logits():
    torch.manual_seed(0)
    hidden = torch.randn(7, 16, device=DEVICE).bfloat16()
    weight = torch.randn(50, 16, device=DEVICE).bfloat16()
    targets = torch.arange(7, device=DEVICE)
    exact = (hidden.double() @ weight.double().T).log_softmax(1)[range(7), targets]

    def measure_error(in_fp32):
        out, _entropy = token_logprobs(hidden, weight, None, targets, LogitTransform(), in_fp32)
        return (out - exact).abs().max()

    assert measure_error(in_fp32=True) < 1e-5
    assert measure_error(in_fp32=False) > 1e-3
