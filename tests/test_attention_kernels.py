"""The Triton kernels run in the interpreter, or on the GPU if there is one."""

import itertools

import pytest
import torch
from tiny import DEVICE

from deepspeed_rl.kernels import decode_attention as decode
from deepspeed_rl.kernels.packed_attention import packed_attention

BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter gets bf16 arithmetic wrong
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def by_hand(q, k, v, scale, window, softcap):
    """One query [heads, D] after all its keys [tokens, KV heads, D]."""
    k, v = (x[-window:].double().repeat_interleave(len(q) // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("hd,thd->ht", q.double(), k) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    return torch.einsum("ht,thd->hd", scores.softmax(1), v)


@pytest.mark.parametrize(
    ("attend", "dtype"),
    [
        *itertools.product([decode.attend_triton, decode.attend_torch], [torch.float32, torch.float16]),
        *itertools.product([decode.attend_native], [torch.float32, torch.bfloat16]),
        (decode.attend_torch, torch.bfloat16),
        pytest.param(decode.attend_triton, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap", "programs"),
    [
        (12, 2, 128, 0, 0.0, 1),
        (4, 2, 16, 0, 0.0, 32),
        (3, 3, 80, 7, 0.0, 24),
        (20, 1, 8, 70, 3.0, 8),
        (2, 1, 256, 1, 0.0, 1),
        (6, 2, 22, 0, 0.0, 1),
    ],
)
def test_decode_attention(attend, heads, kv_heads, dim, window, softcap, programs, dtype, monkeypatch):
    monkeypatch.setattr(decode, "PROGRAMS_TO_FILL_A_GPU", programs)
    torch.manual_seed(0)
    positions, starts = torch.tensor([0, 150, -1, 64]), torch.tensor([0, 1, 0, 152])
    slots = torch.randperm(300)[:217].int()
    slots[152:182] = slots[1:31]  # two rows share a prompt
    cache = torch.full((300, kv_heads, 2, dim), torch.nan, dtype=dtype)
    for start, position in (1, 150), (152, 64):
        cache[slots[start : start + position]] = torch.randn(position, kv_heads, 2, dim).to(dtype)
    q, k, v = (torch.randn(n, 4, dim).to(dtype).transpose(0, 1) for n in (heads, kv_heads, kv_heads))
    expected_cache = cache.clone()
    inputs = [
        x.to("cpu" if attend is decode.attend_native else DEVICE) for x in (q, k, v, cache, slots, starts, positions)
    ]

    out = attend(*inputs, dim**-0.5, window, softcap).cpu()

    for row in 0, 1, 3:
        own = slots[starts[row] : starts[row] + positions[row] + 1]
        expected_cache[own[-1]] = torch.stack((k[row], v[row]), 1)
        expected = by_hand(q[row], *expected_cache[own].unbind(2), dim**-0.5, window, softcap)
        torch.testing.assert_close(out[row].double(), expected, atol=TOLERANCE[dtype], rtol=0)
    assert out[2].isfinite().all()
    torch.testing.assert_close(inputs[3].cpu(), expected_cache, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (3, 0.0), (4, 2.0)])
def test_packed_attention_and_its_gradients(window, softcap, dtype):
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, h, 16, device=DEVICE).to(dtype).requires_grad_() for n, h in ((9, 4), (18, 2), (18, 2)))
    offsets = [torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([0, 5, 8, 9], [0, 5, 12, 18])]
    seen = [(0, end) for end in range(1, 6)] + [(5, 10), (5, 11), (5, 12), (12, 18)]

    out = packed_attention(q, k, v, *offsets, 7, 0.3, window, softcap)

    expected = torch.stack([by_hand(q[i], k[a:b], v[a:b], 0.3, window, softcap) for i, (a, b) in enumerate(seen)])
    weights = torch.randn_like(out)
    results = [(x.to(dtype), *torch.autograd.grad(x.to(dtype), (q, k, v), weights)) for x in (out, expected)]
    torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
