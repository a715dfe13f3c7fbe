"""The kernels that record sampling masks and normalize over them, against transformers' filters."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain_grpo import find_kept
from tiny import DEVICE

from deepspeed_rl import SamplingConfig
from deepspeed_rl.kernels import fallbacks, logprobs, masked_logprobs, sampler, sampling_mask
from deepspeed_rl.kernels.logprobs import LogitTransform, token_logprobs
from deepspeed_rl.kernels.masked_logprobs import MaskedSoftmax, TokenSets
from deepspeed_rl.rollout.base import Completion
from deepspeed_rl.rollout.sampling_masks import ALL_TOKENS, LISTED, MaskEncoder, decode_masks
from deepspeed_rl.self_test.probe import Probe, run_probes
from deepspeed_rl.self_test.sampling_mask import run_masked_logprobs, run_recorder

pytestmark = pytest.mark.kernel

VOCAB_SIZE = 4200  # This makes two blocks.
WIDTH = 16
SETTINGS = [
    {"top_k": 3},
    {"top_k": WIDTH, "suppress_tokens": [4199]},
    {"top_k": WIDTH + 1, "suppress_tokens": [4199, 4199, 31]},
    {"top_p": 0.6},
    {"min_p": 0.2},
    {"suppress_tokens": [0, 4199]},
    {},
]


def list_filters():
    filters = [(s.get("top_k", 0), s.get("top_p", 1), s.get("min_p", 0)) for s in SETTINGS]
    banned = [[*s.get("suppress_tokens", []), *[-1] * 8][:8] for s in SETTINGS]
    return np.array(filters, np.float32), np.array(banned, np.int32)


def find_all_kept(scaled_logits):
    rows = zip(scaled_logits.cpu().split(1), SETTINGS, strict=True)
    return torch.cat([find_kept(row, settings, [0]) for row, settings in rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_record_has_the_kept_tokens_or_their_number(backend, dtype):
    if dtype == torch.bfloat16 and backend == "triton" and DEVICE == "cpu":
        pytest.skip("Triton's interpreter has no bf16")
    torch.manual_seed(0)
    rows = len(SETTINGS)
    logits = torch.randn(rows, VOCAB_SIZE) * 3
    logits[:, 4199] = 14
    # Three tokens tie for the second place, so a top-k of 3 keeps four.
    logits[0, [0, 4095, 4096]] = 13.5
    logits = logits.to(dtype)
    filters, banned = map(torch.from_numpy, list_filters())
    top_k, top_p, min_p = filters.T.contiguous()
    seeds = torch.arange(rows)
    inputs = [logits, seeds, seeds, torch.full((rows,), 0.8), top_k.long(), top_p, banned.long()]
    inputs = [tensor.to(DEVICE) for tensor in (*inputs, min_p)]

    sample = getattr(sampling_mask, f"sample_with_mask_{backend}")
    tokens, token_logprobs, records = sample(*inputs, WIDTH)
    torch.testing.assert_close((tokens, token_logprobs), sampler.sample_torch(*inputs))

    completion = Completion([0], SamplingConfig(rows))
    MaskEncoder(records[None].cpu().numpy()).append(completion, 0, rows)
    sequence = np.array([0, *tokens.tolist()])
    entries = decode_masks(bytes(completion.sampling_masks), sequence, np.arange(1 + rows) > 0)
    is_kept = find_all_kept(logits.float() / 0.8)
    masses = ((logits.float() / 0.8).softmax(1) * is_kept).sum(1)
    assert entries.log_masses == pytest.approx(masses.log().numpy(), abs=1e-5)
    id_lists = np.split(entries.ids, entries.counts.cumsum()[:-1])
    assert id_lists[0].tolist() == [0, 4095, 4096, 4199]
    for settings, kept, top, ids in zip(SETTINGS, is_kept, entries.tops, id_lists, strict=True):
        if kept.sum() <= WIDTH:
            assert (top, ids.tolist()) == (LISTED, kept.nonzero()[:, 0].tolist())
        else:
            assert top == (kept.sum() if settings.keys() - {"suppress_tokens"} else ALL_TOKENS)
            assert ids.tolist() == settings.get("suppress_tokens", [])


def use_backend(backend, monkeypatch):
    for name in "masked_forward", "masked_backward", "find_thresholds":
        function = getattr(masked_logprobs, f"{name}_{backend}")
        monkeypatch.setattr(masked_logprobs, f"{name}_triton", function)
        monkeypatch.setattr(masked_logprobs, f"{name}_torch", function)


@pytest.mark.parametrize("transform", [LogitTransform(2.0, 0, 0.7), LogitTransform(0.5, 9.0, 0.7)])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_values_and_gradients_equal_a_masked_log_softmax(backend, transform, monkeypatch):
    use_backend(backend, monkeypatch)
    monkeypatch.setattr(logprobs, "CPU_CHUNK", 4)
    monkeypatch.setattr(logprobs, "GPU_CHUNK", 4)
    torch.manual_seed(0)
    rows = len(SETTINGS)
    hidden = torch.randn(rows, 8, device=DEVICE, requires_grad=True)
    weight = torch.randn(VOCAB_SIZE, 8, device=DEVICE, requires_grad=True)
    logits = F.linear(hidden, weight) * transform.scale
    if transform.softcap:
        logits = transform.softcap * (logits / transform.softcap).tanh()
    logits = logits / transform.temperature

    # The first and the last row have lists. The second's target has left what its filter keeps.
    is_kept = find_all_kept(logits)
    lists = [[0, 31, 32, 4199], [7]]
    filters, banned = list_filters()
    for row, ids in zip((0, -1), lists, strict=True):
        filters[row] = masked_logprobs.NO_FILTERS
        is_kept[row] = torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(ids))
    targets = is_kept.byte().argmax(1)
    targets[1] = logits[1].argmin()
    is_kept[1, targets[1]] = True
    counts = np.array([4, *[0] * (rows - 2), 1])
    sets = TokenSets(counts, np.concatenate(lists).astype(np.int32), filters, banned)
    targets = targets.to(DEVICE)

    out = token_logprobs(hidden, weight, None, targets, transform, mask=MaskedSoftmax(sets))
    whole = torch.distributions.Categorical(logits=logits)
    masked = logits.masked_fill(~is_kept.to(DEVICE), -torch.inf).log_softmax(1)
    expected = torch.stack((whole.log_prob(targets), whole.entropy(), masked[range(rows), targets]))
    d_out = torch.randn(3, rows, device=DEVICE)
    torch.testing.assert_close(out, expected, atol=5e-5, rtol=1e-4)
    torch.testing.assert_close(
        torch.autograd.grad(out, (hidden, weight), d_out),
        torch.autograd.grad(expected, (hidden, weight), d_out),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_only_choice_has_a_logprob_of_0_and_no_gradient(backend, dtype, monkeypatch):
    if dtype == torch.bfloat16 and backend == "triton" and DEVICE == "cpu":
        pytest.skip("Triton's interpreter has no bf16")
    use_backend(backend, monkeypatch)
    torch.manual_seed(0)
    sizes = torch.tensor([1, 30, 1e4, 1e8])[:, None]
    hidden = (torch.randn(4, 8) * sizes).to(DEVICE, dtype).requires_grad_()
    weight = torch.randn(40, 8).to(DEVICE, dtype).requires_grad_()
    ids = np.arange(4, dtype=np.int32)
    filters = np.full((4, 3), masked_logprobs.NO_FILTERS, np.float32)
    sets = TokenSets(np.ones(4, np.int64), ids, filters, np.full((4, 8), -1, np.int32))
    targets = torch.arange(4, device=DEVICE)
    for transform in LogitTransform(0.3, 0, 0.7), LogitTransform(0.3, 9.0, 0.7):
        out = token_logprobs(hidden, weight, None, targets, transform, mask=MaskedSoftmax(sets))
        gradients = torch.autograd.grad(out[2], (hidden, weight), torch.randn(4, device=DEVICE))
        assert not any(tensor.any() for tensor in (out[2], *gradients))


@pytest.mark.gpu
def test_the_kernels_pass_their_probes():
    probes = [Probe("sampler", run_recorder, (VOCAB_SIZE, 8, WIDTH), torch.bfloat16)]
    for transform in LogitTransform(), LogitTransform(softcap=30.0):
        probes.append(Probe("logprobs", run_masked_logprobs, (300, transform), torch.bfloat16))
    run_probes(probes, torch.device(DEVICE))
    assert not fallbacks.failed
