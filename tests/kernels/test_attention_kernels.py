"""Decode, prefill and packed attention, against the formula in fp64.

The Triton kernels run in the interpreter, or on the GPU if there is one.
"""

import itertools

import numpy as np
import pytest
import torch
from plain_attention import plain_attention
from tiny import DEVICE

from deepspeed_rl import FastPaths
from deepspeed_rl.kernels import decode_attention as decode
from deepspeed_rl.kernels import packed_attention as packed
from deepspeed_rl.kernels import prefill_attention as prefill
from deepspeed_rl.kernels import prefix_gradients, reference_attention, tiles
from deepspeed_rl.kernels.selection import use_paths
from deepspeed_rl.kernels.varlen_attention import AttentionOptions, VarlenMetadata
from deepspeed_rl.model.layouts import share_prefixes

pytestmark = pytest.mark.kernel

# Triton's interpreter gets bf16 arithmetic wrong, so that dtype needs a GPU.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_close(out, expected):
    torch.testing.assert_close(out.double(), expected, atol=TOLERANCE[out.dtype], rtol=0)


def draw_strided(rows, heads, head_dim, dtype):
    """Returns [rows, heads, head_dim], stored head by head."""
    return torch.randn(heads, rows, head_dim).to(dtype).transpose(0, 1)


@pytest.mark.parametrize(
    ("attend", "dtype"),
    [
        (decode.attend_triton, torch.float32),
        (decode.attend_triton, torch.float16),
        pytest.param(decode.attend_triton, torch.bfloat16, marks=pytest.mark.gpu),
        (decode.attend_torch, torch.float32),
        (decode.attend_torch, torch.float16),
        (decode.attend_torch, torch.bfloat16),
        (decode.attend_native, torch.float32),
        (decode.attend_native, torch.bfloat16),
    ],
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "softcap", "splits"),
    [
        (12, 2, 128, 0, 0.0, 1),
        (4, 2, 16, 0, 0.0, 4),
        (3, 3, 80, 7, 0.0, 2),
        (20, 1, 8, 70, 3.0, 2),
        (2, 1, 256, 1, 0.0, 1),
        (6, 2, 22, 0, 0.0, 1),
    ],
)
def test_decode_attention(
    attend, heads, kv_heads, head_dim, window, softcap, splits, dtype, monkeypatch
):
    monkeypatch.setattr(decode, "count_splits", lambda *_: splits)
    # Row 2 is idle, and rows 1 and 3 share a prompt.
    positions = torch.tensor([0, 150, -1, 64])
    starts = torch.tensor([0, 1, 0, 152])
    slots = torch.randperm(300)[:217].int()
    slots[152:182] = slots[1:31]
    # A read of any slot that holds no token gives NaN.
    cache = torch.full((300, kv_heads, 2, head_dim), torch.nan, dtype=dtype)
    for start, length in (1, 150), (152, 64):
        cache[slots[start : start + length]] = torch.randn(length, kv_heads, 2, head_dim).to(dtype)
    q = draw_strided(4, heads, head_dim, dtype)
    k = draw_strided(4, kv_heads, head_dim, dtype)
    v = draw_strided(4, kv_heads, head_dim, dtype)
    options = (head_dim**-0.5, window, softcap)
    expected_cache = cache.clone()
    device = "cpu" if attend is decode.attend_native else DEVICE
    cache = cache.to(device)
    qkv = [tensor.to(device) for tensor in (q, k, v)]
    block_table = [tensor.to(device) for tensor in (slots, starts, positions)]

    out = attend(*qkv, cache, *block_table, *options).cpu()

    for row in 0, 1, 3:
        row_slots = slots[starts[row] : starts[row] + positions[row] + 1]
        expected_cache[row_slots[-1]] = torch.stack((k[row], v[row]), 1)
        keys, values = expected_cache[row_slots].unbind(2)
        assert_close(out[row], plain_attention(q[row], keys, values, *options))
    assert out[2].isfinite().all()
    torch.testing.assert_close(cache.cpu(), expected_cache, atol=0, rtol=0, equal_nan=True)


def assert_row_is_decoded(out, q, k, v, cache, row_slots, options):
    """Checks that a row's new key and value were stored, and then its output."""
    assert cache[row_slots[-1]].equal(torch.stack((k, v), 1))
    keys, values = cache[row_slots].unbind(2)
    assert_close(out, plain_attention(q, keys, values, *options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "softcap", "splits"),
    [(12, 2, 32, 0.0, 1), (10, 1, 24, 3.0, 2)],
)
def test_a_group_reads_its_shared_prefix_once(
    heads, kv_heads, head_dim, softcap, splits, dtype, monkeypatch
):
    monkeypatch.setattr(decode, "count_splits", lambda *_: splits)
    monkeypatch.setattr(decode, "MIN_CASCADE_ROWS", 1)
    free_slots = iter(torch.randperm(600).tolist())

    def allocate(count):
        return list(itertools.islice(free_slots, count))

    # The first group's first row is idle, row 2 has only its new token beyond the prefix, and row 3
    # is in no group.
    long = allocate(150)
    short = allocate(3)
    prefixes = [long, short, long, [], *[long] * 6, short]
    suffix_lengths = [2, 70, 1, 9, 2, 3, 4, 5, 6, 7, 1]
    prefix_groups = torch.tensor([[0, 2, 4, 5, 6, 7, 8, 9], [-1] * 8, [1, 10, *[-1] * 6]])
    rows = []
    for prefix, length in zip(prefixes, suffix_lengths, strict=True):
        rows.append(prefix + allocate(length))
    lengths = torch.tensor([len(row) for row in rows])
    starts = lengths.cumsum(0) - lengths
    positions = lengths - 1
    positions[0] = -1
    slots = torch.tensor(list(itertools.chain(*rows)))
    # Only a group's first row supplies the prefix's slots, so wrong ones elsewhere do no harm.
    for row in 2, 10:
        slots[starts[row] : starts[row] + len(prefixes[row])] = 599

    cache = torch.randn(600, kv_heads, 2, head_dim).to(DEVICE, dtype)
    fused_qkv = torch.randn(len(rows), heads + 2 * kv_heads, head_dim).to(DEVICE, dtype)
    q, k, v = fused_qkv.split([heads, kv_heads, kv_heads], 1)
    block_table = [tensor.to(DEVICE) for tensor in (slots.int(), starts, positions)]
    prefix_lengths = torch.tensor([len(prefix) for prefix in prefixes], device=DEVICE)
    options = (0.2, 0, softcap)

    out = decode.attend_triton(
        q, k, v, cache, *block_table, *options, prefix_lengths, prefix_groups.int().to(DEVICE)
    )

    for row in range(1, len(rows)):
        assert_row_is_decoded(out[row], q[row], k[row], v[row], cache, rows[row], options)
    assert out[0].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "attend", [prefill.attend_triton, prefill.attend_torch, prefill.attend_to_copies]
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "softcap"),
    [(6, 2, 32, 0, 0.0), (2, 2, 24, 9, 0.0), (7, 1, 8, 70, 2.0)],
)
def test_prefill_attention(attend, heads, kv_heads, head_dim, window, softcap, dtype):
    query_counts = [1, 130, 3, 1, 43]
    key_counts = [1, 130, 150, 66, 50]
    slots = torch.randperm(400, device=DEVICE)[:397]
    cache = torch.randn(400, kv_heads, 2, head_dim).to(DEVICE, dtype)
    q = draw_strided(sum(query_counts), heads, head_dim, dtype).to(DEVICE)
    query_offsets = torch.tensor([0, *query_counts], device=DEVICE).cumsum(0).int()
    key_offsets = torch.tensor([0, *key_counts], device=DEVICE).cumsum(0).int()
    metadata = VarlenMetadata(slots, query_offsets, key_offsets, max(key_counts))
    options = AttentionOptions(0.3, window, softcap)

    out = attend(q, cache, None, metadata, options)

    expected = []
    host_cache = cache.cpu()
    segments = zip(q.cpu().split(query_counts), slots.cpu().split(key_counts), strict=True)
    for queries, key_slots in segments:
        prefix_length = len(key_slots) - len(queries)
        for position, query in enumerate(queries, start=prefix_length):
            keys, values = host_cache[key_slots[: position + 1]].unbind(2)
            expected.append(plain_attention(query, keys, values, *options))
    assert_close(out.cpu(), torch.stack(expected))


def draw_prefix_tree(prompt_length):
    """Returns sequences that branch at every depth after their prompt.

    One of them is a prefix of another, and one shares nothing.
    """
    random = np.random.default_rng(prompt_length)
    prompt = np.zeros(prompt_length, int)
    sequences = []
    for length in 1, 7, 7, 3, 40, 12:
        sequences.append(np.concatenate((prompt, random.integers(1, 3, length))))
    return [*sequences, sequences[4][:-9], np.array([5])]


def assert_packed_attention_is_exact(
    attend, sequences, heads, kv_heads, head_dim, options, has_sinks=False, dtype=torch.float32
):
    """Compares the output and the gradients with those of each sequence alone, in fp64."""
    batch, token_indices = share_prefixes(sequences, DEVICE)
    tokens = len(batch.tokens)
    shapes = [(tokens, count, head_dim) for count in (heads, kv_heads, kv_heads)]
    if has_sinks:
        shapes.append((heads,))
    exact_inputs = [torch.randn(shape).to(dtype).double().requires_grad_() for shape in shapes]
    inputs = [tensor.detach().to(DEVICE, dtype).requires_grad_() for tensor in exact_inputs]
    d_out = torch.randn(shapes[0]).to(dtype)

    sinks = inputs[3] if has_sinks else None
    out = attend(*inputs[:3], sinks, batch.layout.metadata, options)
    results = [out, *torch.autograd.grad(out, inputs, d_out.to(DEVICE))]

    visible_tokens = {}
    for indices in token_indices:
        for position, token in enumerate(indices):
            visible_tokens[token] = indices[: position + 1]
    q, k, v, *exact_sinks = exact_inputs
    expected_rows = []
    for token in range(tokens):
        visible = visible_tokens[token]
        expected_rows.append(
            plain_attention(q[token], k[visible], v[visible], *options, *exact_sinks)
        )
    expected = torch.stack(expected_rows)
    references = [expected, *torch.autograd.grad(expected, exact_inputs, d_out.double())]
    for result, reference in zip(results, references, strict=True):
        error = (result.cpu().double() - reference).abs().max()
        assert error < TOLERANCE[dtype] * reference.abs().max()


@pytest.mark.parametrize("attend", [packed.attend_with_kernels, reference_attention.attend_torch])
@pytest.mark.parametrize(
    ("prompt_length", "heads", "kv_heads", "window", "softcap", "has_sinks", "dtype"),
    [
        (3, 4, 2, 0, 0.0, False, torch.float32),
        (70, 3, 3, 0, 0.0, False, torch.float16),
        (70, 6, 2, 9, 0.0, True, torch.float32),
        (20, 3, 1, 0, 0.0, True, torch.float32),
        (20, 4, 2, 4, 2.0, False, torch.float32),
        pytest.param(3, 4, 1, 0, 0.0, False, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(3, 4, 1, 3, 0.0, False, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(70, 2, 2, 4, 2.0, False, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_packed_attention_and_its_gradients(
    attend, prompt_length, heads, kv_heads, window, softcap, has_sinks, dtype
):
    sequences = draw_prefix_tree(prompt_length)
    options = AttentionOptions(0.3, window, softcap)
    assert_packed_attention_is_exact(
        attend, sequences, heads, kv_heads, 24, options, has_sinks, dtype
    )


@pytest.mark.parametrize(
    ("sequences", "head_dim"), [(draw_prefix_tree(3), 136), ([np.array([5])], 8)]
)
def test_the_gradients_of_a_tokens_copies_are_summed(sequences, head_dim):
    batch, _ = share_prefixes(sequences, DEVICE)
    metadata = batch.layout.metadata
    tokens = len(batch.tokens)
    gradients = torch.randn(2, len(metadata.kv_indices), 2, head_dim)
    expected = torch.zeros(2, tokens, 2, head_dim, dtype=torch.float64)
    expected.index_add_(1, metadata.kv_indices.cpu(), gradients.double())
    sums = prefix_gradients.sum_triton(*gradients.to(DEVICE), metadata, tokens)
    assert_close(torch.stack(sums).cpu(), expected)


def test_a_single_kv_head_may_have_any_stride():
    """transformers' RoPE stores keys head by head, and values token by token.

    With one KV head both count as contiguous, although their strides differ.
    """

    def attend(q, k, v, *rest):
        k = k.view(1, len(k), -1).transpose(0, 1)
        assert k.is_contiguous()
        assert k.stride() != v.stride()
        return packed.attend_with_kernels(q, k, v, *rest)

    sequences = [np.array([0] * 5 + [token] * 3) for token in (1, 2)]
    assert_packed_attention_is_exact(attend, sequences, 2, 1, 16, AttentionOptions(0.3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "paths",
    [
        FastPaths(),
        FastPaths(varlen_attention=False),
        FastPaths(flash_attention=False, varlen_attention=False),
    ],
)
def test_no_copy_of_a_long_prompt_is_kept_for_the_backward_pass(paths):
    sequences = [np.array([0] * 60 + [token, token]) for token in range(1, 17)]
    batch, _ = share_prefixes(sequences, DEVICE)
    metadata = batch.layout.metadata
    assert len(metadata.kv_indices) == 16 * 62
    q, k, v = (torch.randn(92, 2, 16, device=DEVICE).bfloat16().requires_grad_() for _ in range(3))
    saved = []

    def record_saved(tensor):
        saved.append(tensor)
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(record_saved, lambda tensor: tensor)
    with use_paths(paths), hooks:
        packed.packed_attention(q, k, v, None, metadata, AttentionOptions(0.3))
    saved_numbers = sum(tensor.numel() for tensor in saved if tensor.is_floating_point())
    assert 0 < saved_numbers < 5 * q.numel()


@pytest.fixture
def small_card(monkeypatch):
    """In fp32, this card's shared memory holds only 16 or 32 numbers of each head."""
    monkeypatch.setattr(tiles, "get_card", lambda _: tiles.Card(75, 4, 8192))


def test_a_head_that_does_not_fit_the_card_is_trained_in_slices(small_card):
    sequences = [np.array([0] * 18 + [token] * 3) for token in (1, 2)]
    assert_packed_attention_is_exact(
        packed.attend_with_kernels, sequences, 2, 1, 40, AttentionOptions(0.2), has_sinks=True
    )


def test_a_head_that_does_not_fit_the_card_is_decoded_in_slices(small_card, monkeypatch):
    monkeypatch.setattr(decode, "MIN_CASCADE_ROWS", 1)
    monkeypatch.setattr(decode, "count_splits", lambda *_: 2)
    rows = [[*range(20), 20, 21], [*range(20), 22]]
    cache = torch.randn(23, 1, 2, 40, device=DEVICE)
    q = torch.randn(2, 18, 40, device=DEVICE)
    k = torch.randn(2, 1, 40, device=DEVICE)
    v = torch.randn(2, 1, 40, device=DEVICE)
    slots = torch.tensor(rows[0] + rows[1], device=DEVICE).int()
    starts = torch.tensor([0, 22], device=DEVICE)
    positions = torch.tensor([21, 20], device=DEVICE)
    prefix_lengths = torch.tensor([20, 20], device=DEVICE)
    prefix_groups = torch.tensor([[0, 1, *[-1] * 6]], device=DEVICE).int()
    options = (0.2, 0, 0.0)

    out = decode.attend_triton(
        q, k, v, cache, slots, starts, positions, *options, prefix_lengths, prefix_groups
    )

    for row, row_slots in enumerate(rows):
        assert_row_is_decoded(out[row], q[row], k[row], v[row], cache, row_slots, options)
