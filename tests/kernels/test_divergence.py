"""The chunked divergence from a teacher, against torch's own distributions in float64."""

import math
from unittest.mock import Mock

import numpy as np
import plain_rl
import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE

from deepspeed_rl.kernels import divergence
from deepspeed_rl.kernels.divergence import Divergence, Teacher, token_divergence
from deepspeed_rl.kernels.logprobs import Head, LogitTransform
from deepspeed_rl.kernels.masked_logprobs import NO_FILTERS, MaskedSoftmax, TokenSets
from deepspeed_rl.rollout.base import MAX_EOS_IDS

pytestmark = pytest.mark.kernel

STUDENT = LogitTransform(0.5, 3.0, 0.7)
TEACHER = LogitTransform(2.0, 9.0, 0.7)
PLAIN = LogitTransform()
BACKENDS = ["triton", "torch"]


def force_backend(monkeypatch, backend):
    for direction in "forward", "backward":
        function = getattr(divergence, f"{direction}_{backend}")
        for name in BACKENDS:
            monkeypatch.setattr(divergence, f"{direction}_{name}", function)


def compute_logits(hidden, weight, bias, transform):
    logits = F.linear(hidden.double(), weight.double(), bias.double()) * transform.scale
    if transform.softcap:
        logits = transform.softcap * (logits / transform.softcap).tanh()
    return logits / transform.temperature


def draw_head(vocab_size, hidden_size):
    shapes = (5, hidden_size), (vocab_size, hidden_size), (vocab_size,)
    return [torch.randn(shape, device=DEVICE) for shape in shapes]


# There are two chunks. The backward pass applies both heads again to those that were not kept.
@pytest.mark.parametrize(
    ("beta", "teacher_ids", "transforms", "is_only_loss", "kept_rows", "head_calls"),
    [
        (0, 2100, (STUDENT, PLAIN), False, 0, 8),
        (1, 2060, (PLAIN, TEACHER), False, 6, 6),
        (0.3, 2200, (STUDENT, TEACHER), True, 10, 4),
        (1, 2060, (STUDENT, PLAIN), True, 5, 8),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_values_and_gradients_equal_the_formulas(
    backend, beta, teacher_ids, transforms, is_only_loss, kept_rows, head_calls, monkeypatch
):
    force_backend(monkeypatch, backend)
    apply_head = Mock(wraps=divergence.compute_head_logits)
    monkeypatch.setattr(divergence, "compute_head_logits", apply_head)
    monkeypatch.setattr(divergence, "CPU_CHUNK", 3)
    monkeypatch.setattr(divergence, "GPU_CHUNK", 3)
    torch.manual_seed(0)
    inputs = [each.requires_grad_() for each in draw_head(2100, 8)]
    hidden, weight, bias = inputs
    teacher = Teacher(*draw_head(teacher_ids, 12), transforms[1])
    targets = torch.tensor([0, 2099, 2048, 7, 7], device=DEVICE)
    d_out = torch.randn(3, 5, device=DEVICE)
    if is_only_loss:
        d_out[:2] = 0

    head = Head(weight, bias, transforms[0], False, kept_rows)
    out = token_divergence(hidden, head, targets, teacher, beta, is_only_loss)
    gradients = torch.autograd.grad(out[:3], inputs, d_out)

    logits = compute_logits(*inputs, transforms[0])
    teacher_logits = compute_logits(*teacher)
    student = torch.distributions.Categorical(logits=logits)
    rows = [student.log_prob(targets), student.entropy()]
    rows += [plain_rl.compute_divergence(logits, teacher_logits, each) for each in (beta, 1)]
    expected = torch.stack(rows).float()
    expected_gradients = torch.autograd.grad(expected[:3], inputs, d_out)
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(gradients, expected_gradients, atol=2e-5, rtol=1e-4)
    assert apply_head.call_count == head_calls
    assert max(len(call.args[0]) for call in apply_head.call_args_list) == 3


def test_a_sampling_mask_narrows_only_the_sampled_tokens_probability(monkeypatch):
    monkeypatch.setattr(divergence, "CPU_CHUNK", 3)
    monkeypatch.setattr(divergence, "GPU_CHUNK", 3)
    torch.manual_seed(0)
    inputs = [each.requires_grad_() for each in draw_head(50, 8)]
    hidden, weight, bias = inputs
    teacher = Teacher(*draw_head(40, 12), PLAIN)
    # Each row's set has three ids, of which the first is the target.
    ids = torch.tensor([[row, 20 + row, 45] for row in range(5)], device=DEVICE)
    sets = TokenSets(
        np.full(5, 3),
        ids.flatten().int().cpu().numpy(),
        np.full((5, 3), NO_FILTERS, np.float32),
        np.full((5, MAX_EOS_IDS), -1, np.int32),
    )
    head = Head(weight, bias, STUDENT, False, 0)
    out = token_divergence(hidden, head, ids[:, 0], teacher, 1, mask=MaskedSoftmax(sets))[2::2]

    logits = compute_logits(*inputs, STUDENT)
    reverse_kl = plain_rl.compute_divergence(logits, compute_logits(*teacher), 1)
    expected = torch.stack((reverse_kl, logits.gather(1, ids).log_softmax(1)[:, 0])).float()
    d_out = torch.randn(2, 5, device=DEVICE)
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(each, inputs, d_out) for each in (out, expected)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_ruled_out_id_gives_a_finite_result_and_nan_stays_nan(backend, beta):
    out = -math.inf
    student = torch.tensor([[0, 0, out], [0, out, out], [0, 0, 0]], device=DEVICE)
    teacher = torch.tensor([[1, 1, out], [out, 0, out], [0, math.nan, 0]], device=DEVICE)
    options = Divergence(beta, PLAIN, PLAIN)
    statistics = getattr(divergence, f"forward_{backend}")(student, teacher, options)
    backward = getattr(divergence, f"backward_{backend}")
    d_logits = backward(student, teacher, options, statistics, torch.ones(3, device=DEVICE))

    disjoint = math.log(2) if beta == 0.5 else 1e4
    assert statistics[0].tolist() == pytest.approx([0, disjoint, math.nan], abs=1e-6, nan_ok=True)
    expected = [0, 0, 0, 1, -1, 0] if beta == 0 else [0] * 6
    assert d_logits[:2].flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_an_fp32_head_rounds_neither_models_logits():
    torch.manual_seed(0)
    hidden, weight, bias = (each.bfloat16() for each in draw_head(50, 16))
    teacher = Teacher(*(each.bfloat16() for each in draw_head(50, 16)), PLAIN)
    logits = compute_logits(hidden, weight, bias, PLAIN)
    exact = plain_rl.compute_divergence(logits, compute_logits(*teacher), 1)

    def measure_error(in_fp32):
        head = Head(weight, bias, PLAIN, in_fp32, 0)
        out = token_divergence(hidden, head, torch.arange(5, device=DEVICE), teacher, 1)
        return (out[2] - exact).abs().max()

    assert measure_error(in_fp32=True) < 1e-5
    assert measure_error(in_fp32=False) > 1e-3
