"""Compiles the Triton kernels for a card that need not be present, and checks that each fits it.

    python tests/programs/compile_kernels.py CAPABILITY [--sizes DTYPE:HEAD_DIM ... | --all]

It prints the shared memory that each kernel takes, and how many launches needed smaller tiles than
were estimated.
"""

import argparse
import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from deepspeed_rl.kernels import (
    decode_attention,
    delta_conv,
    delta_scan,
    delta_step,
    divergence,
    expert_sort,
    experts,
    last_number,
    latent_attention,
    logprobs,
    masked_logprobs,
    prefill_attention,
    prefix_gradients,
    sampler,
    sampling_mask,
    text_match,
    tiles,
    token_match,
    varlen_attention,
)
from deepspeed_rl.kernels.delta_mixer import choose_scan_dtype
from deepspeed_rl.kernels.delta_tree import Segments
from deepspeed_rl.kernels.logprobs import LogitTransform
from deepspeed_rl.kernels.varlen_attention import AttentionOptions, VarlenMetadata

SHARED_MEMORY = {
    75: 65536,
    80: 166912,
    86: 101376,
    89: 101376,
    90: 232448,
    100: 232448,
    120: 101376,
}
# Only sm_100 has tensor memory.
TENSOR_MEMORY_COLUMNS = 512
# Each head size has its query heads, KV heads, window, soft cap, and whether there are sinks.
ATTENTION = {
    64: (64, 8, 128, 0.0, True),
    80: (40, 2, 4096, 50.0, False),
    128: (12, 2, 0, 0.0, False),
    256: (8, 4, 0, 50.0, False),
    512: (8, 1, 0, 0.0, False),
}
# Nothing runs, so only the dtypes of these matter.
INT64 = torch.zeros(16, dtype=torch.int64)
INT32 = torch.zeros(16, dtype=torch.int32)
FLOAT = torch.zeros(16)


class FakeDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def install_fake_card(capability, report):
    """Makes a launch only compile, and refuse what Triton would refuse on that card."""
    limit = SHARED_MEMORY[capability]
    run = JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        assert kernel.asm["cubin"]
        shared_memory = kernel.metadata.shared
        tensor_memory = getattr(kernel.metadata, "tmem_size", 0) or 0
        if shared_memory > limit or tensor_memory > TENSOR_MEMORY_COLUMNS:
            report["retries"] += 1
            raise OutOfResources(shared_memory, limit, "shared memory")
        name = function.__name__
        report["shared"][name] = max(report["shared"].get(name, 0), shared_memory)

    def get_card(_device):
        return tiles.Card(capability, processors=128, shared_memory=limit)

    triton.runtime.driver.set_active(FakeDriver(capability))
    JITFunction.run = compile_only
    tiles.get_card = get_card
    decode_attention.get_card = get_card


def compile_attention(dtype, head_dim):
    heads, kv_heads, window, softcap, has_sinks = ATTENTION[head_dim]
    options = AttentionOptions(0.1, window, softcap)
    q = torch.zeros(64, heads, head_dim, dtype=dtype)
    k = torch.zeros(64, kv_heads, head_dim, dtype=dtype)
    cache = torch.zeros(1, kv_heads, 2, head_dim, dtype=dtype)
    sinks = torch.zeros(heads, dtype=dtype) if has_sinks else None
    prefix_groups = torch.zeros(4, decode_attention.PREFIX_GROUP_SIZE, dtype=torch.int32)
    decode_attention.attend_triton(
        q, k, k, cache, INT32, INT64, INT64, *options, INT64, prefix_groups, sinks
    )
    metadata = VarlenMetadata(INT64, INT32, INT32, 8, INT32, INT32)
    prefill_attention.attend_triton(q, cache, sinks, metadata, options)
    varlen_attention.varlen_backward(q, q, k, k, q, FLOAT, metadata, options)
    prefix_gradients.sum_triton(k, k, metadata, len(k))


def compile_layers(dtype):
    q = torch.zeros(8, 16, 576, dtype=dtype)
    latents = q[:, 0]
    latent_attention.attend_triton(q, latents, latents, INT32, INT64, INT64, 0.1, 512)

    q = q[:, :, :128]
    beta = q[:, :, 0]
    states = torch.zeros(2, 16, 128, 128)
    delta_step.step_triton(q, q, q, beta.float(), beta, states, INT64)

    weight = torch.zeros(15, 768, 256, dtype=dtype)
    x = torch.zeros(1024, 256, dtype=dtype)
    d_out = torch.zeros(1024, 768, dtype=dtype)
    experts.multiply_triton(x[:8], weight, INT64)
    experts.multiply_triton(x, weight, INT64)
    for tokens in 4, 2048:
        chosen = torch.zeros(tokens, 6, dtype=torch.int64)
        _, rows, order, _ = expert_sort.sort_triton(chosen, 0, len(weight))
        experts.multiply_triton(x, weight, INT64, order, rows, is_gated=True)
    experts.multiply_triton(x, weight, INT64, order, rows)
    experts.multiply_triton(d_out, weight.mT, INT64)
    experts.weight_gradient_triton(x, x, INT64)


def compile_gated_delta(dtype, is_delta=True):
    qkv = torch.zeros(16, 3 * 16 * 128, dtype=dtype)
    conv_weight = torch.zeros(qkv.shape[1], 4, dtype=dtype)
    beta = torch.zeros(16, 16, dtype=dtype if is_delta else torch.float32)
    segments = Segments(offsets=(0, 16), sources=(-1,))
    delta_conv.convolve_triton(qkv, conv_weight, None, segments, stored=qkv)
    delta_conv.convolve_backward_triton(qkv, qkv, conv_weight, conv_weight, segments)
    qkv = qkv.to(choose_scan_dtype(dtype, is_delta))
    delta_scan.scan_triton(qkv, beta.float(), beta, segments, 16, 128, is_delta)
    delta_scan.scan_backward_triton(qkv, qkv, beta.float(), beta, segments, 16, 128, is_delta)


def compile_vocabulary(dtype):
    logits = torch.zeros(16, 151936, dtype=dtype)
    banned = torch.zeros(16, 8, dtype=torch.int64)
    transform = LogitTransform(0.5, 30.0, 0.7) if dtype == torch.float32 else LogitTransform()
    sampler.sample_triton(logits, INT64, INT64, FLOAT, INT64, FLOAT, banned)
    logprobs.forward_triton(logits, INT64, transform)
    logprobs.backward_triton(logits, INT64, FLOAT, FLOAT, FLOAT, FLOAT, transform)
    for beta in 0, 0.5, 1:
        options = divergence.Divergence(beta, transform, transform)
        statistics = divergence.forward_triton(logits, logits, options)
        divergence.backward_triton(logits, logits, options, statistics, FLOAT)
    sampling_mask.sample_with_mask_triton(
        logits, INT64, INT64, FLOAT, INT64, FLOAT, banned, FLOAT, 256
    )
    sets = masked_logprobs.ChunkSets(INT64, FLOAT, banned)
    masked_logprobs.masked_forward_triton(logits, INT64, sets, transform)
    rows = (FLOAT, FLOAT, FLOAT)
    masked_logprobs.masked_backward_triton(logits, INT64, sets, rows, rows, transform)


def compile_rewards():
    table = last_number.ByteTable.from_pieces([b"1", b"2"], torch.device("cpu"))
    numbers = [last_number.read_last_number(b"1")] * 16
    # Triton makes a constant of an argument that is 1, so that width compiles differently.
    for width in 1, 512:
        ids = torch.zeros(16, width, dtype=torch.int64)
        token_match.contains_pattern_triton(ids, ids, INT64, INT64)
        text_match.find_fragments_triton(ids, INT64, table, [b"1", b"21"])
        last_number.match_triton(ids, INT64, table, numbers)
        for mode in "exact_match", "contains", "boxed":
            text_match.match_text_triton(mode, ids, INT64, table, [b"1"] * 16)
        for mode in "gsm8k", "boxed":
            text_match.match_text_triton(mode, ids, INT64, table, numbers)


def list_sizes(arguments):
    """Returns the head sizes to compile, by dtype."""
    if arguments.all:
        dtypes = [torch.float32, torch.float16]
        if arguments.capability >= 80:
            dtypes.append(torch.bfloat16)
        return dict.fromkeys(dtypes, tuple(ATTENTION))
    sizes = {}
    for size in arguments.sizes:
        dtype_name, head_dim = size.split(":")
        sizes.setdefault(getattr(torch, dtype_name), []).append(int(head_dim))
    return sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_MEMORY)
    parser.add_argument("--sizes", nargs="+", default=["float16:128"])
    parser.add_argument(
        "--all", action="store_true", help="every head size in every dtype that the card has"
    )
    parser.add_argument("--only-attention", action="store_true")
    arguments = parser.parse_args()

    report = {"shared": {}, "retries": 0}
    install_fake_card(arguments.capability, report)
    for dtype, head_dims in list_sizes(arguments).items():
        for head_dim in head_dims:
            compile_attention(dtype, head_dim)
        if not arguments.only_attention:
            compile_layers(dtype)
            compile_gated_delta(dtype)
            compile_vocabulary(dtype)
            if arguments.all:
                compile_gated_delta(dtype, is_delta=False)
    if not arguments.only_attention:
        compile_rewards()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
