"""The C++ kernels and their build. Their attention is tested beside the Triton kernel."""

import itertools
import platform

import pytest
import test_cpu_training
import tiny
import torch
import torch.nn.functional as F

from deepspeed_rl import RolloutConfig, SamplingConfig, build_rollout
from deepspeed_rl.kernels import linear, native


@pytest.fixture
def empty_build_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    native.load_library.cache_clear()
    yield
    native.load_library.cache_clear()


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def assert_linear_is_exact(rows, out_features, in_features, dtype):
    x = torch.randn(1, rows, in_features).to(dtype)
    weight = torch.randn(out_features, in_features).to(dtype)
    bias = torch.randn(out_features).to(dtype)
    product = F.linear(x.double(), weight.double())
    torch.testing.assert_close(linear.linear_native(x, weight, None), product.to(dtype))
    torch.testing.assert_close(linear.linear_native(x, weight, bias), (product + bias).to(dtype))


# The targets have the widest vectors on this machine, and the narrowest on any.
@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "x86-64"])
def test_the_kernels_and_decoding_on_several_threads(
    empty_build_cache, three_threads, monkeypatch, tokenizer, target
):
    if target != "native" and platform.machine() != "x86_64":
        pytest.skip("needs an x86 processor")
    flags = [flag.replace("=native", f"={target}") for flag in native.FLAGS]
    monkeypatch.setattr(native, "FLAGS", flags)
    torch.manual_seed(0)
    row_counts = [1, 16, 33, 64, 150]
    weight_shapes = [(1, 1), (5, 37), (48, 16), (103, 70)]
    dtypes = [torch.float32, torch.bfloat16]
    for rows, weight_shape, dtype in itertools.product(row_counts, weight_shapes, dtypes):
        assert_linear_is_exact(rows, *weight_shape, dtype)
    test_cpu_training.check_products()
    test_cpu_training.check_attention(heads=4, kv_heads=2, head_dim=20, window=100)
    test_cpu_training.check_logprobs(vocab_size=2051)

    model = tiny.model()
    rollout = build_rollout(RolloutConfig(), model, tokenizer)
    batch = rollout.generate(tiny.request([[3] * 40]), SamplingConfig(2))
    tiny.assert_plain_logprobs(model, batch)


def test_without_a_compiler_decoding_falls_back_with_one_warning(
    empty_build_cache, monkeypatch, tokenizer, caplog
):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = tiny.model()
    rollout = build_rollout(RolloutConfig(), model, tokenizer)
    batch = rollout.generate(tiny.request(tiny.prompts(3, 9)), SamplingConfig(6))
    tiny.assert_plain_logprobs(model, batch)
    assert caplog.text.count("falls back to slower PyTorch code") == 1
