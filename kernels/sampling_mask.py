"""Samples as kernels/sampler.py does, and records which tokens each row could have sampled.

A row's record has a fixed size, so a CUDA graph can write it. It is in int32, with these columns:

- the index of the sampled token in its sequence, and its id;
- the number of tokens that the filters kept, or 0 if the row is greedy or has no filter;
- the bits of an fp32 value: minus the log of the kept tokens' total probability, or 0 if greedy;
- the banned ids, padded with -1;
- the first `width` kept ids in ascending order. Columns beyond their number hold anything.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels import sampler
from deepspeed_rl.kernels.sampler import _load_allowed_logits, _logsumexp, _to_sort_key
from deepspeed_rl.kernels.selection import active_paths

POSITION, TOKEN, SIZE, DROPPED = range(4)
HEADER_SIZE = 4


@triton.jit
def _record_kernel(
    LOGITS: tl.tensor,
    POSITIONS: tl.tensor,
    TOKENS: tl.tensor,
    TEMPERATURE: tl.tensor,
    TOP_K: tl.tensor,
    TOP_P: tl.tensor,
    MIN_P: tl.tensor,
    BANNED: tl.tensor,
    THRESHOLD: tl.tensor,
    FULL_LSE: tl.tensor,
    KEPT_LSE: tl.tensor,
    RECORDS: tl.tensor,
    vocab_size: tl.tensor,
    width: tl.tensor,
    HEADER: tl.constexpr,
    BANS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program records one row. It reads only the blocks of logits that have a kept token."""
    row = tl.program_id(0)
    logits = LOGITS + row.to(tl.int64) * vocab_size
    banned = BANNED + row * BANS
    record = RECORDS + row.to(tl.int64) * (HEADER + BANS + width)
    threshold = tl.load(THRESHOLD + row)
    num_blocks = tl.cdiv(vocab_size, BLOCK)

    size = tl.full([], 0, tl.int32)
    is_random = tl.load(TEMPERATURE + row) > 0
    has_filter = (tl.load(TOP_K + row) > 0) | (tl.load(TOP_P + row) < 1)
    has_filter |= tl.load(MIN_P + row) > 0
    if has_filter & is_random:
        for block in range(num_blocks):
            if tl.load(KEPT_LSE + row * BLOCKS + block) > float("-inf"):
                ids = block * BLOCK + tl.arange(0, BLOCK)
                x = _load_allowed_logits(logits, ids, vocab_size, banned, BANS)
                is_kept = (_to_sort_key(x, BITS) >= threshold) & (x > float("-inf"))
                ones = is_kept.to(tl.int32)
                index = size + tl.cumsum(ones, 0) - 1
                tl.store(record + HEADER + BANS + index, ids, mask=is_kept & (index < width))
                size += tl.sum(ones, 0)

    blocks = tl.arange(0, BLOCKS)
    is_block = blocks < num_blocks
    full_lse = tl.load(FULL_LSE + row * BLOCKS + blocks, mask=is_block, other=float("-inf"))
    kept_lse = tl.load(KEPT_LSE + row * BLOCKS + blocks, mask=is_block, other=float("-inf"))
    dropped = tl.where(is_random, _logsumexp(full_lse) - _logsumexp(kept_lse), 0.0)
    tl.store(record, tl.load(POSITIONS + row).to(tl.int32) + 1)
    tl.store(record + 1, tl.load(TOKENS + row).to(tl.int32))
    tl.store(record + 2, size)
    tl.store(record + 3, dropped.to(tl.int32, bitcast=True))
    for ban in tl.static_range(BANS):
        tl.store(record + HEADER + ban, tl.load(banned + ban).to(tl.int32))


def sample_with_mask_triton(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor,
    width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    logits = logits.contiguous()
    banned = banned.contiguous()
    rows, vocab_size = logits.shape
    draw = sampler.launch_sampler(logits, seed, position, temperature, top_k, top_p, banned, min_p)
    records = logits.new_empty(rows, HEADER_SIZE + banned.shape[1] + width, dtype=torch.int32)
    _record_kernel[(rows,)](
        logits,
        position,
        draw.tokens,
        temperature,
        top_k,
        top_p,
        min_p,
        banned,
        draw.threshold,
        draw.full_lse,
        draw.kept_lse,
        records,
        vocab_size,
        width,
        HEADER=HEADER_SIZE,
        BANS=banned.shape[1],
        BITS=sampler.count_key_bits(logits),
        BLOCKS=draw.full_lse.shape[1],
        BLOCK=sampler.BLOCK_SIZE,
        num_warps=8,
    )
    return draw.tokens, draw.logprobs, records


def sample_with_mask_torch(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor,
    width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    draw = sampler.draw_tokens(logits, seed, position, temperature, top_k, top_p, banned, min_p)
    rows = draw.masked_rows
    first_id = HEADER_SIZE + banned.shape[1]
    records = logits.new_zeros(len(logits), first_id + width, dtype=torch.int32)
    records[:, POSITION] = position + 1
    records[:, TOKEN] = draw.tokens
    records[:, HEADER_SIZE:first_id] = banned

    # A token's log-probability rises by the same amount, whichever of the kept ones it is.
    scaled = draw.masked_logits / temperature.where(temperature > 0, 1.0)[rows, None]
    kept_logprobs = scaled.log_softmax(1).gather(1, draw.tokens[rows, None])[:, 0]
    dropped = (kept_logprobs - draw.logprobs[rows]).where(temperature[rows] > 0, 0.0)
    records[rows, DROPPED] = dropped.view(torch.int32)

    has_filter = (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    is_kept = (draw.masked_logits > -torch.inf) & has_filter[rows, None]
    sizes = is_kept.sum(1)
    records[rows, SIZE] = sizes.int()
    row_of_id, ids = is_kept.nonzero(as_tuple=True)
    index = torch.arange(len(ids), device=ids.device) - (sizes.cumsum(0) - sizes)[row_of_id]
    fits = index < width
    records[rows[row_of_id[fits]], first_id + index[fits]] = ids[fits].int()
    return draw.tokens, draw.logprobs, records


@torch.library.custom_op("deepspeed_rl::sample_with_mask", mutates_args=())
def sample_with_mask(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor,
    width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the results of `sample`, and the records as [rows, HEADER_SIZE + bans + width]."""
    arguments = (logits, seed, position, temperature, top_k, top_p, banned, min_p, width)
    if logits.is_cuda and active_paths().sampler:
        return sample_with_mask_triton(*arguments)
    return sample_with_mask_torch(*arguments)


@sample_with_mask.register_fake
def _sample_with_mask_fake(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor,
    width: int,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (seed.shape[0], HEADER_SIZE + banned.shape[1] + width)
    logprobs = logits.new_empty(seed.shape, dtype=torch.float32)
    return seed.new_empty(seed.shape), logprobs, logits.new_empty(shape, dtype=torch.int32)
