"""The Triton kernels run in the interpreter, or on the GPU if there is one."""

import itertools

import pytest
import torch
from plain_attention import by_hand
from tiny import DEVICE

from deepspeed_rl.kernels import decode_attention as decode
from deepspeed_rl.kernels import prefill_attention as prefill
from deepspeed_rl.kernels.packed_attention import packed_attention

pytestmark = pytest.mark.kernel
BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter gets bf16 arithmetic wrong
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "softcap", "programs"), [(12, 2, 32, 0.0, 1), (10, 1, 24, 3.0, 16)]
)
def test_a_family_reads_its_prefix_together(heads, kv_heads, dim, softcap, programs, dtype, monkeypatch):
    monkeypatch.setattr(decode, "PROGRAMS_TO_FILL_A_GPU", programs)
    monkeypatch.setattr(decode, "ROWS_FOR_FAMILIES", 1)
    torch.manual_seed(0)
    free = iter(torch.randperm(600).tolist())
    long, short = list(itertools.islice(free, 150)), list(itertools.islice(free, 3))
    # The first family's eldest is idle, row 2 has nothing of its own yet, and row 3 is in no family.
    prefixes, own = [long, short, long, [], *[long] * 6, short], [2, 70, 1, 9, 2, 3, 4, 5, 6, 7, 1]
    rows = [prefix + list(itertools.islice(free, count)) for prefix, count in zip(prefixes, own, strict=True)]
    families = torch.tensor([[0, 2, 4, 5, 6, 7, 8, 9], [-1] * 8, [1, 10, *[-1] * 6]], dtype=torch.int32)
    positions = torch.tensor([-1, *(len(row) - 1 for row in rows[1:])])
    starts, slots = torch.tensor([0, *map(len, rows[:-1])]).cumsum(0), torch.tensor([s for row in rows for s in row])
    cache = torch.randn(600, kv_heads, 2, dim).to(dtype)
    merged = torch.randn(len(rows), heads + 2 * kv_heads, dim).to(DEVICE, dtype)
    q, k, v = merged.split([heads, kv_heads, kv_heads], 1)
    for row in 2, 10:  # only the eldest's list is read for the prefix
        slots[starts[row] : starts[row] + len(prefixes[row])] = 599
    cache, *layout = (x.to(DEVICE) for x in (cache, slots.int(), starts, positions))
    shared = torch.tensor(list(map(len, prefixes)), device=DEVICE)

    out = decode.attend_triton(q, k, v, cache, *layout, 0.2, 0, softcap, shared, families.to(DEVICE))

    for row in range(1, len(rows)):
        assert cache[rows[row][-1]].equal(torch.stack((k[row], v[row]), 1))
        expected = by_hand(q[row], *cache[rows[row]].unbind(2), 0.2, 0, softcap)
        torch.testing.assert_close(out[row].double(), expected, atol=TOLERANCE[dtype], rtol=0)
    assert out[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize("attend", [prefill.attend_in_place, prefill.attend_to_copies])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap"), [(6, 2, 32, 0, 0.0), (2, 2, 24, 9, 0.0), (7, 1, 8, 70, 2.0)]
)
def test_prefill_attention(attend, heads, kv_heads, dim, window, softcap, dtype):
    torch.manual_seed(0)
    queries, keys = [1, 130, 3, 1, 43], [1, 130, 150, 66, 50]
    slots, cache = torch.randperm(400, device=DEVICE)[:397], torch.randn(400, kv_heads, 2, dim).to(DEVICE, dtype)
    q = torch.randn(heads, sum(queries), dim).to(DEVICE, dtype).transpose(0, 1)
    offsets = [torch.tensor([0, *counts], device=DEVICE).cumsum(0).int() for counts in (queries, keys)]

    out = attend(q, cache, slots, *offsets, 150, 0.3, window, softcap)

    runs = zip(queries, slots.split(keys), strict=True)
    seen = [own[: len(own) - later] for count, own in runs for later in reversed(range(count))]
    expected = [by_hand(query, *cache[own].unbind(2), 0.3, window, softcap) for query, own in zip(q, seen, strict=True)]
    torch.testing.assert_close(out.double(), torch.stack(expected), atol=TOLERANCE[dtype], rtol=0)
