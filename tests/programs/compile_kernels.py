"""Calls every kernel's real launcher, with a driver that builds the cubin for a given GPU and launches nothing."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from deepspeed_rl.kernels import (
    decode_attention,
    delta_step,
    experts,
    flash_attention,
    last_number,
    latent_attention,
    logprobs,
    prefill_attention,
    sampler,
    text_match,
    token_match,
)


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


built, run = {}, JITFunction.run


def build_only(function, *args, grid, warmup, **options):
    kernel = run(function, *args, grid=grid, warmup=True, **options)
    assert kernel.asm["cubin"]
    built[function.__name__] = max(built.get(function.__name__, 0), kernel.metadata.shared)


triton.runtime.driver.set_active(Driver())
JITFunction.run = build_only
ints, floats = torch.zeros(8, dtype=torch.int64), torch.zeros(8)

for dtype, rows, heads, kv_heads, dim, window, softcap in [
    (torch.bfloat16, 256, 12, 2, 128, 0, 0.0),
    (torch.float16, 8, 40, 2, 80, 4096, 50.0),
    (torch.bfloat16, 8, 8, 1, 256, 512, 0.0),
    (torch.float32, 64, 4, 2, 8, 0, 0.0),
]:
    q, k, cache = (
        torch.zeros(s, dtype=dtype) for s in ((rows, heads, dim), (rows, kv_heads, dim), (1, kv_heads, 2, dim))
    )
    families = torch.zeros(4, decode_attention.FAMILY_SIZE, dtype=torch.int32)
    decode_attention.attend_triton(q, k, k, cache, ints.int(), ints, ints, 0.1, window, softcap, ints, families)
    for offsets in ints[:2].int(), ints.int():
        prefill_attention.attend_in_place(q, cache, ints, offsets, offsets, 8, 0.1, window, softcap)

for dtype, heads, kv_heads, dim, window, softcap, sinks in [
    (torch.bfloat16, 64, 8, 64, 128, 0.0, torch.zeros(64, dtype=torch.bfloat16)),
    (torch.float16, 8, 4, 256, 0, 50.0, None),
    (torch.bfloat16, 8, 1, 512, 0, 0.0, None),
]:
    q, k, cache = (torch.zeros(s, dtype=dtype) for s in ((8, heads, dim), (8, kv_heads, dim), (1, kv_heads, 2, dim)))
    offsets, options = ints.int(), (0.1, window, softcap)
    decode_attention.attend_triton(q, k, k, cache, offsets, ints, ints, *options, sinks=sinks)
    prefill_attention.attend_in_place(q, cache, ints, offsets, offsets, 8, *options, sinks)
    _, lse = flash_attention.flash_attention(q, k, k, sinks, offsets, offsets, 8, *options)
    flash_attention.attention_gradients(q, k, k, offsets, offsets, lse, q, lse, 8, *options)

for dtype in torch.bfloat16, torch.float32:
    q, weight = torch.zeros(8, 16, 576, dtype=dtype), torch.zeros(7, 768, 256, dtype=dtype)
    latent_attention.attend_triton(q, q[:, 0], q[:, 0], ints.int(), ints, ints, 0.1, 512)
    q = q[:, :, :128]
    delta_step.step_triton(q, q, q, q[:, :, 0].float(), q[:, :, 0], torch.zeros(2, 16, 128, 128), ints)
    for rows in 8, 1024:
        x = torch.zeros(rows, 256, dtype=dtype)
        experts.multiply_triton(x, weight, ints)
    experts.multiply_triton(torch.zeros(1024, 768, dtype=dtype), weight.mT, ints)
    experts.outer_products_triton(x, x, ints)

for dtype, vocab, transform in (torch.bfloat16, 151936, (1.0, 0.0, 1.0)), (torch.float32, 50, (0.5, 30.0, 0.7)):
    logits = torch.zeros(8, vocab, dtype=dtype)
    sampler.sample_triton(logits, ints, ints, floats, ints, floats, torch.zeros(8, 8, dtype=torch.int64))
    logprobs.pick_triton(logits, ints, transform)
    logprobs.pick_backward_triton(logits, ints, floats, floats, floats, floats, transform)

for width in 1, 512:  # Triton makes a constant of an argument that is 1
    ids = torch.zeros(8, width, dtype=torch.int64)
    token_match.contains_run_triton(ids, ids, ints, ints)
    table = last_number.ByteTable.of([b"1", b"2"], ids.device)
    last_number.match_triton(ids, ints, table, [last_number.read_last_number(b"1")] * 8)
    for mode in "exact_match", "contains", "boxed", "gsm8k":
        answer = last_number.read_last_number(b"1") if mode == "gsm8k" else b"1"
        text_match.match_text_triton(mode, ids, ints, table, [answer] * 8)

print(json.dumps(built))
