"""The C++ kernels of a training pass on a CPU, against plain PyTorch in fp64."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from deepspeed_rl.kernels import cpu_attention, linear, logprobs, matmul, rms_norm, sampler
from deepspeed_rl.kernels.varlen_attention import AttentionOptions
from deepspeed_rl.model import cpu_kernels
from deepspeed_rl.model.layouts import share_prefixes


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same_with_gradients(function, reference, inputs):
    inputs = [each.requires_grad_() for each in inputs]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    result = function(*inputs)
    expected = reference(*wide)
    d_result = torch.randn_like(result)
    results = [result, *torch.autograd.grad(result, inputs, d_result)]
    references = [expected, *torch.autograd.grad(expected, wide, d_result.double())]
    for actual, wanted in zip(results, references, strict=True):
        tolerance = 3e-6 * max(1, float(wanted.detach().abs().max()))
        torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=tolerance)


def check_products():
    """The sizes lie on both sides of a tile's and a block's."""
    sizes = [(1, 1, 1), (6, 64, 16), (7, 65, 17), (5, 200, 385), (203, 47, 30), (97, 385, 50)]
    for (rows, columns, depth), flips_a, flips_b in itertools.product(sizes, *[[False, True]] * 2):
        a = torch.randn(depth, rows).T if flips_a else torch.randn(rows, depth)
        b = torch.randn(columns, depth).T if flips_b else torch.randn(depth, columns)
        expected = (a.double() @ b.double()).float()
        out = torch.full((rows, columns), torch.nan)
        torch.testing.assert_close(matmul.matmul_native(a, b, out), expected, rtol=0, atol=2e-4)
        matmul.matmul_native(a, b, out, accumulates=True)
        torch.testing.assert_close(out, 2 * expected, rtol=0, atol=4e-4)


def check_attention(heads, kv_heads, head_dim, window):
    """Each sequence attends by itself in the reference. The prefixes form a tree of depth 3."""
    prompt = np.arange(230)
    reply = np.concatenate((prompt, np.full(70, 1)))
    sequences = [
        reply,
        np.concatenate((reply[:260], np.full(9, 2))),
        np.concatenate((prompt, [3])),
        np.concatenate((prompt[:33], np.full(5, 400))),
        prompt[:100],
        np.array([7]),
    ]
    packed, token_indices = share_prefixes(sequences, torch.device("cpu"))
    options = AttentionOptions(0.2, window)

    def attend(q, k, v):
        out = cpu_attention.attend_native(q, k, v, packed.layout.metadata, options)
        return out[np.concatenate(token_indices)]

    def attend_alone(q, k, v):
        outputs = []
        for indices in token_indices:
            distance = torch.arange(len(indices))[:, None] - torch.arange(len(indices))
            mask = (distance >= 0) & (distance < (window or len(indices)))
            own = [each[indices].transpose(0, 1) for each in (q, k, v)]
            out = F.scaled_dot_product_attention(*own, mask, scale=0.2, enable_gqa=True)
            outputs.append(out.transpose(0, 1))
        return torch.cat(outputs)

    inputs = [torch.randn(len(packed.tokens), n, head_dim) for n in (heads, kv_heads, kv_heads)]
    assert_same_with_gradients(attend, attend_alone, inputs)


def check_logprobs(vocab_size):
    transform = logprobs.LogitTransform(scale=0.5, temperature=0.7)
    targets = torch.tensor([0, vocab_size - 1, 2, 2, 1])

    def score(hidden, weight, bias):
        return logprobs.token_logprobs(hidden, weight, bias, targets, transform, kept_rows=5)

    def score_plainly(hidden, weight, bias):
        logits = F.linear(hidden, weight, bias) * 0.5 / 0.7
        distribution = torch.distributions.Categorical(logits=logits)
        return torch.stack((distribution.log_prob(targets), distribution.entropy()))

    inputs = [torch.randn(5, 8), torch.randn(vocab_size, 8), torch.randn(vocab_size)]
    assert_same_with_gradients(score, score_plainly, inputs)


def test_products_in_every_storage_order():
    check_products()


@pytest.mark.parametrize("rows", [5, 230])
def test_a_linear_layer_and_its_gradients(monkeypatch, rows):
    monkeypatch.setattr(matmul, "is_blas_slow", lambda: True)
    inputs = [torch.randn(1, rows, 50), torch.randn(70, 50), torch.randn(70)]
    assert_same_with_gradients(linear.differentiable_linear, F.linear, inputs)


@pytest.mark.parametrize("out_features", [8, 70])
def test_a_linear_layers_output_can_be_changed_in_place(out_features):
    assert_same_with_gradients(
        lambda *inputs: linear.differentiable_linear(*inputs).mul_(2),
        lambda *inputs: F.linear(*inputs) * 2,
        [torch.randn(1, 230, 50), torch.randn(out_features, 50), torch.randn(out_features)],
    )


def test_linear_layers_without_features_as_for_no_shared_experts():
    x = torch.randn(1, 5, 8, requires_grad=True)
    hidden = linear.differentiable_linear(x, torch.empty(0, 8), None)
    linear.differentiable_linear(hidden, torch.empty(8, 0), None).sum().backward()
    assert x.grad.equal(torch.zeros_like(x))


@pytest.mark.parametrize("shape", [(6, 2, 64, 0), (2, 2, 20, 0), (5, 1, 8, 37), (1, 1, 80, 200)])
def test_attention_over_shared_prefixes(shape):
    check_attention(*shape)


@pytest.mark.parametrize("vocab_size", [3, 2051])
def test_logprobs_and_entropies(vocab_size):
    check_logprobs(vocab_size)


@pytest.mark.parametrize("shape", [(1, 3), (2, 70, 37), (130, 160)])
def test_rms_norm_and_its_gradients(shape):
    assert_same_with_gradients(
        lambda x, weight: rms_norm.rms_norm(x, weight, 0.1),
        lambda x, weight: x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight,
        [torch.randn(shape), torch.randn(shape[-1])],
    )


def test_only_plain_rms_norms_are_replaced():
    class AddsOne(LlamaRMSNorm):
        def forward(self, hidden_states):
            return F.rms_norm(hidden_states, (8,), 1 + self.weight, self.variance_epsilon)

    class Gated(LlamaRMSNorm):
        def forward(self, hidden_states, gate=1):
            return super().forward(hidden_states * gate)

    kinds = [LlamaRMSNorm, AddsOne, CohereLayerNorm, Gated]
    norms = torch.nn.ModuleList(kind(8) for kind in kinds)
    x = torch.randn(3, 8)
    expected = [norm(x) for norm in norms]
    cpu_kernels.patch_for_training(norms)
    assert ["forward" in vars(norm) for norm in norms] == [True, False, False, False]
    torch.testing.assert_close([norm(x) for norm in norms], expected)


def test_logits_that_are_not_finite():
    logits = torch.tensor([[0, -torch.inf, 0], [0, -torch.inf, 0], [0, torch.nan, 0]])
    targets = torch.tensor([0, 1, 0])
    scores, entropy, _ = logprobs.forward_native(logits, targets, logprobs.LogitTransform())
    assert scores[:2].tolist() == pytest.approx([-np.log(2), -1e30])
    assert entropy[:2].tolist() == pytest.approx([np.log(2)] * 2)
    assert scores[2].isnan()
    with pytest.raises(IndexError, match="vocabulary of 3"):
        logprobs.forward_native(logits, targets + 2, logprobs.LogitTransform())


@pytest.mark.parametrize(("vocab_size", "block_size"), [(5, 5), (150, 64)])
def test_the_samplers_weights(vocab_size, block_size):
    logits = 5 * torch.randn(3, vocab_size)
    logits[0, 1] = -torch.inf
    temperature = torch.tensor([1, 0.01, 2])
    weights, sums, max_logit = sampler.compute_weights_native(logits, temperature, block_size)
    scaled = logits.double() / temperature[:, None]
    expected = F.pad(scaled.softmax(1), (0, -vocab_size % block_size)).float()
    total = sums.sum(1, keepdim=True)
    torch.testing.assert_close(weights / total, expected)
    torch.testing.assert_close(sums / total, expected.view(3, -1, block_size).sum(2))
    torch.testing.assert_close(max_logit + total[:, 0].log(), scaled.logsumexp(1).float())
