"""Samples one token for each row of logits, with that row's own settings.

A row's random numbers depend only on its seed and its position, so the batch does not affect them.
Both implementations invert the CDF twice: once to choose a block of the vocabulary, and once within
it. That takes two random numbers for each row, where the Gumbel trick takes one for each logit.

The kernels never sort. They map each logit to an integer sort key, and express top-k, top-p, min-p
and greedy decoding as one threshold: the lowest key that may be sampled.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels import native
from deepspeed_rl.kernels.selection import active_paths

BLOCK_SIZE = 4096

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
PHILOX_KEY_STEPS = (np.uint64(0x9E3779B9), np.uint64(0xBB67AE85))


@triton.jit
def _load_allowed_logits(
    logits: tl.tensor, ids: tl.tensor, vocab_size: tl.tensor, banned: tl.tensor, BANS: tl.constexpr
) -> tl.tensor:
    """Returns a block of a row's logits in fp32, with the banned ids at minus infinity."""
    x = tl.load(logits + ids, mask=ids < vocab_size, other=float("-inf")).to(tl.float32)
    if tl.load(banned) >= 0:
        for ban in tl.static_range(BANS):
            x = tl.where(ids == tl.load(banned + ban).to(tl.int32), float("-inf"), x)
    return x


@triton.jit
def _to_sort_key(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Returns integers in the same order as the floats. 16 bits tell all bf16 values apart."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> (32 - BITS)


@triton.jit
def _to_threshold(limit: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Returns the key of the lowest logit that is at least `limit`, which may be any fp32 value."""
    # A key of 16 bits rounds toward zero, which would admit the logit below a positive limit.
    bits = limit.to(tl.int32, bitcast=True)
    is_rounded_down = (bits > 0) & ((bits & ((1 << (32 - BITS)) - 1)) != 0)
    return _to_sort_key(limit, BITS) + is_rounded_down.to(tl.int32)


@triton.jit
def _weigh_logits(
    x: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    COUNT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Returns each logit's unnormalised probability, or 1 with COUNT. Below the threshold, 0."""
    is_kept = _to_sort_key(x, BITS) >= threshold
    weight = 1.0 if COUNT else tl.exp((x - max_logit) / temperature)
    return tl.where(is_kept, weight, 0.0)


@triton.jit
def _sum_weights(
    row: tl.tensor,
    candidates: tl.tensor,
    threshold: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    FULL_ROW: tl.constexpr,
    COUNT: tl.constexpr,
    BANS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sums the weights of the candidates, or with FULL_ROW those of all the row's logits."""
    total = tl.zeros([BLOCK], tl.float32)
    if FULL_ROW:
        logits, vocab_size, banned = row
        for start in range(0, vocab_size, BLOCK):
            x = _load_allowed_logits(logits, start + tl.arange(0, BLOCK), vocab_size, banned, BANS)
            total += _weigh_logits(x, threshold, max_logit, temperature, COUNT, BITS)
    else:
        for i in tl.static_range(3):
            total += _weigh_logits(candidates[i], threshold, max_logit, temperature, COUNT, BITS)
    return tl.sum(total, 0)


@triton.jit
def _bisect_threshold(
    row: tl.tensor,
    candidates: tl.tensor,
    wanted_weight: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    FULL_ROW: tl.constexpr,
    COUNT: tl.constexpr,
    BANS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the highest threshold that keeps at least the wanted weight."""
    threshold = tl.full([], -(1 << (BITS - 1)), tl.int64)
    step = tl.full([], 1 << (BITS - 1), tl.int64)
    for _ in range(BITS):
        higher = (threshold + step).to(tl.int32)
        weight = _sum_weights(
            row, candidates, higher, max_logit, temperature, FULL_ROW, COUNT, BANS, BITS, BLOCK
        )
        threshold += tl.where(weight >= wanted_weight, step, 0)
        step = step >> 1
    return threshold.to(tl.int32)


@triton.jit
def _find_top_k_top_p_threshold(
    row: tl.tensor,
    candidates: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    max_logit: tl.tensor,
    temperature: tl.tensor,
    FULL_ROW: tl.constexpr,
    BANS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the threshold after both filters, and the lowest key on which that depends."""
    threshold = tl.full([], -(1 << (BITS - 1)), tl.int32)
    if top_k > 0:
        count = top_k.to(tl.float32)
        threshold = _bisect_threshold(
            row, candidates, count, max_logit, temperature, FULL_ROW, True, BANS, BITS, BLOCK
        )
    lowest_used_key = threshold
    if top_p < 1:
        # Top-p is a share of what top-k has left. Without top-k, it is a share of the full row.
        if top_k > 0:
            total = _sum_weights(
                row,
                candidates,
                threshold,
                max_logit,
                temperature,
                FULL_ROW,
                False,
                BANS,
                BITS,
                BLOCK,
            )
        else:
            total = _sum_weights(
                row, candidates, threshold, max_logit, temperature, True, False, BANS, BITS, BLOCK
            )
        mass = top_p * total
        top_p_threshold = _bisect_threshold(
            row, candidates, mass, max_logit, temperature, FULL_ROW, False, BANS, BITS, BLOCK
        )
        lowest_used_key = tl.where(top_k > 0, threshold, top_p_threshold)
        threshold = tl.maximum(threshold, top_p_threshold)
    return threshold, lowest_used_key


@triton.jit
def _threshold_kernel(
    LOGITS: tl.tensor,
    TEMPERATURE: tl.tensor,
    TOP_K: tl.tensor,
    TOP_P: tl.tensor,
    BANNED: tl.tensor,
    MIN_P: tl.tensor,
    THRESHOLD: tl.tensor,
    vocab_size: tl.tensor,
    USE_CANDIDATES: tl.constexpr,
    BANS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program finds the threshold of one row. A row without filters reads no logit here.

    One pass keeps the three highest logits of each lane as candidates, and the search runs on
    those, in registers. It is repeated on the full row only if it has reached down to some lane's
    fourth logit.
    """
    row_index = tl.program_id(0)
    logits = LOGITS + row_index.to(tl.int64) * vocab_size
    banned = BANNED + row_index * BANS
    temperature = tl.load(TEMPERATURE + row_index)
    top_k = tl.load(TOP_K + row_index)
    top_p = tl.load(TOP_P + row_index)
    min_p = tl.load(MIN_P + row_index)
    threshold = tl.full([], -(1 << (BITS - 1)), tl.int32)

    if (temperature <= 0) | (top_k > 0) | (top_p < 1) | (min_p > 0):
        first = tl.full([BLOCK], float("-inf"), tl.float32)
        second = first
        third = first
        fourth = first
        for start in range(0, vocab_size, BLOCK):
            x = _load_allowed_logits(logits, start + tl.arange(0, BLOCK), vocab_size, banned, BANS)
            fourth = tl.maximum(fourth, tl.minimum(third, x))
            third = tl.maximum(third, tl.minimum(second, x))
            second = tl.maximum(second, tl.minimum(first, x))
            first = tl.maximum(first, x)
        max_logit = tl.max(first, 0)
        best_non_candidate = tl.max(fourth, 0)

        if temperature <= 0:
            threshold = _to_sort_key(max_logit, BITS)
        else:
            row = (logits, vocab_size, banned)
            candidates = (first, second, third)
            lowest_used_key = threshold
            if USE_CANDIDATES:
                threshold, lowest_used_key = _find_top_k_top_p_threshold(
                    row, candidates, top_k, top_p, max_logit, temperature, False, BANS, BITS, BLOCK
                )
            if lowest_used_key <= _to_sort_key(best_non_candidate, BITS):
                threshold, lowest_used_key = _find_top_k_top_p_threshold(
                    row, candidates, top_k, top_p, max_logit, temperature, True, BANS, BITS, BLOCK
                )
            if min_p > 0:
                min_logit = max_logit + temperature * tl.log(min_p)
                threshold = tl.maximum(threshold, _to_threshold(min_logit, BITS))
    tl.store(THRESHOLD + row_index, threshold)


@triton.jit
def _logsumexp(x: tl.tensor) -> tl.tensor:
    # The lower bound keeps a wholly masked block from giving NaN.
    max_x = tl.maximum(tl.max(x, 0), -1e30)
    return max_x + tl.log(tl.sum(tl.exp(x - max_x), 0))


@triton.jit
def _block_logsumexp_kernel(
    LOGITS: tl.tensor,
    TEMPERATURE: tl.tensor,
    BANNED: tl.tensor,
    THRESHOLD: tl.tensor,
    FULL_LSE: tl.tensor,
    KEPT_LSE: tl.tensor,
    vocab_size: tl.tensor,
    BANS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program sums one block of one row: over all tokens, and over those that may be sampled."""
    row = tl.program_id(0)
    block = tl.program_id(1)
    logits = LOGITS + row.to(tl.int64) * vocab_size
    banned = BANNED + row * BANS
    ids = block * BLOCK + tl.arange(0, BLOCK)
    temperature = tl.load(TEMPERATURE + row)
    threshold = tl.load(THRESHOLD + row)
    inverse_temperature = tl.where(temperature > 0, 1 / temperature, 1.0)

    x = tl.load(logits + ids, mask=ids < vocab_size, other=float("-inf")).to(tl.float32)
    lse = _logsumexp(x * inverse_temperature)
    tl.store(FULL_LSE + row * BLOCKS + block, lse)
    if (threshold > -(1 << (BITS - 1))) | (tl.load(banned) >= 0):
        allowed = _load_allowed_logits(logits, ids, vocab_size, banned, BANS)
        is_kept = _to_sort_key(allowed, BITS) >= threshold
        lse = _logsumexp(tl.where(is_kept, allowed * inverse_temperature, float("-inf")))
    tl.store(KEPT_LSE + row * BLOCKS + block, lse)


@triton.jit
def _invert_cdf(log_weights: tl.tensor, random_bits: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Samples an index. It is never one of zero probability, however the sums round."""
    uniform = (random_bits.to(tl.uint32) >> 8).to(tl.float32) / 16777216
    weights = tl.exp(log_weights - tl.max(log_weights, 0))
    index = tl.arange(0, SIZE)
    is_above = tl.cumsum(weights, 0) > uniform * tl.sum(weights, 0)
    first_above = tl.min(tl.where(is_above & (weights > 0), index, SIZE), 0)
    last_possible = tl.max(tl.where(weights > 0, index, 0), 0)
    return tl.minimum(first_above, last_possible)


@triton.jit
def _sample_kernel(
    LOGITS: tl.tensor,
    SEED: tl.tensor,
    POSITION: tl.tensor,
    TEMPERATURE: tl.tensor,
    BANNED: tl.tensor,
    THRESHOLD: tl.tensor,
    FULL_LSE: tl.tensor,
    KEPT_LSE: tl.tensor,
    TOKEN: tl.tensor,
    LOGPROB: tl.tensor,
    vocab_size: tl.tensor,
    BANS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program samples one row: first a block, and then a token in that block."""
    row = tl.program_id(0)
    blocks = tl.arange(0, BLOCKS)
    logits = LOGITS + row.to(tl.int64) * vocab_size
    temperature = tl.load(TEMPERATURE + row)
    inverse_temperature = tl.where(temperature > 0, 1 / temperature, 1.0)

    seed = tl.load(SEED + row)
    position = tl.load(POSITION + row).to(tl.int32)
    block_bits, token_bits, _, _ = tl.randint4x(seed, position)
    # With zeros for its random numbers, a greedy row takes the first token of a tie.
    block_bits = tl.where(temperature > 0, block_bits, 0)
    token_bits = tl.where(temperature > 0, token_bits, 0)

    is_block = blocks < tl.cdiv(vocab_size, BLOCK)
    kept_lse = tl.load(KEPT_LSE + row * BLOCKS + blocks, mask=is_block, other=float("-inf"))
    block_start = _invert_cdf(kept_lse, block_bits, BLOCKS) * BLOCK

    ids = block_start + tl.arange(0, BLOCK)
    allowed = _load_allowed_logits(logits, ids, vocab_size, BANNED + row * BANS, BANS)
    is_kept = _to_sort_key(allowed, BITS) >= tl.load(THRESHOLD + row)
    kept_logits = tl.where(is_kept, allowed * inverse_temperature, float("-inf"))
    token = block_start + _invert_cdf(kept_logits, token_bits, BLOCK)

    full_lse = tl.load(FULL_LSE + row * BLOCKS + blocks, mask=is_block, other=float("-inf"))
    lse = _logsumexp(full_lse)
    tl.store(TOKEN + row, token)
    tl.store(LOGPROB + row, tl.load(logits + token).to(tl.float32) * inverse_temperature - lse)


class KernelDraw(NamedTuple):
    """The kernels' results, with what they found on the way."""

    tokens: Tensor
    logprobs: Tensor
    threshold: Tensor  # [rows]: the lowest sort key that could be sampled.
    full_lse: Tensor  # [rows, padded blocks]: each block's log-sum-exp.
    kept_lse: Tensor  # The same, over the tokens that could be sampled.


def count_key_bits(logits: Tensor) -> int:
    return 16 if logits.dtype == torch.bfloat16 else 32


def find_threshold_keys(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, banned: Tensor, min_p: Tensor
) -> Tensor:
    """Returns [rows]: the lowest sort key that passes the filters. The inputs are contiguous."""
    rows, vocab_size = logits.shape
    threshold = logits.new_empty(rows, dtype=torch.int32)
    _threshold_kernel[(rows,)](
        logits,
        temperature,
        top_k,
        top_p,
        banned,
        min_p,
        threshold,
        vocab_size,
        USE_CANDIDATES=active_paths().sampler_candidates,
        BANS=banned.shape[1],
        BITS=count_key_bits(logits),
        BLOCK=BLOCK_SIZE,
        num_warps=16,
    )
    return threshold


def launch_sampler(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor | None = None,
) -> KernelDraw:
    logits = logits.contiguous()
    banned = banned.contiguous()
    rows, vocab_size = logits.shape
    blocks = triton.cdiv(vocab_size, BLOCK_SIZE)
    padded_blocks = max(2, triton.next_power_of_2(blocks))
    constants = {"BANS": banned.shape[1], "BITS": count_key_bits(logits), "BLOCK": BLOCK_SIZE}

    full_lse = logits.new_empty(rows, padded_blocks, dtype=torch.float32)
    kept_lse = logits.new_empty(rows, padded_blocks, dtype=torch.float32)
    tokens = torch.empty_like(position)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    if min_p is None:
        min_p = torch.zeros_like(top_p)

    threshold = find_threshold_keys(logits, temperature, top_k, top_p, banned, min_p)
    _block_logsumexp_kernel[(rows, blocks)](
        logits,
        temperature,
        banned,
        threshold,
        full_lse,
        kept_lse,
        vocab_size,
        BLOCKS=padded_blocks,
        **constants,
    )
    _sample_kernel[(rows,)](
        logits,
        seed,
        position,
        temperature,
        banned,
        threshold,
        full_lse,
        kept_lse,
        tokens,
        logprobs,
        vocab_size,
        BLOCKS=padded_blocks,
        **constants,
    )
    return KernelDraw(tokens, logprobs, threshold, full_lse, kept_lse)


def sample_triton(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return launch_sampler(logits, seed, position, temperature, top_k, top_p, banned, min_p)[:2]


def _draw_uniforms(seed: Tensor, position: Tensor) -> Tensor:
    """Returns [2, rows] in [0, 1), from the first two words of Philox 4x32-10.

    `tl.randint4x` gives the same words, so both implementations sample the same tokens.
    """
    low_mask = np.uint64(0xFFFFFFFF)
    word_bits = np.uint64(32)
    key = seed.cpu().numpy().astype(np.uint64)
    key0 = key & low_mask
    key1 = key >> word_bits
    word0 = position.cpu().numpy().astype(np.uint64)
    word1 = word2 = word3 = np.zeros_like(word0)
    for _ in range(PHILOX_ROUNDS):
        product0 = word0 * PHILOX_MULTIPLIERS[0]
        product1 = word2 * PHILOX_MULTIPLIERS[1]
        word0 = (product1 >> word_bits) ^ word1 ^ key0
        word1 = product1 & low_mask
        word2 = (product0 >> word_bits) ^ word3 ^ key1
        word3 = product0 & low_mask
        key0 = (key0 + PHILOX_KEY_STEPS[0]) & low_mask
        key1 = (key1 + PHILOX_KEY_STEPS[1]) & low_mask
    high_24_bits = np.stack((word0, word1)) >> np.uint64(8)
    uniforms = high_24_bits.astype(np.float32) / 2**24
    return torch.from_numpy(uniforms).to(seed.device)


def _invert_cdf_torch(weights: Tensor, uniform: Tensor) -> Tensor:
    cdf = weights.cumsum(1)
    is_above = cdf > uniform[:, None] * cdf[:, -1:]
    return is_above.byte().argmax(1)


def apply_top_k_top_p(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Keeps the top k, then the fewest of them that hold `top_p`. Ties with the last one stay."""
    vocab_size = logits.shape[1]
    sorted_logits = logits.sort(descending=True).values
    count = torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size)
    top_k_threshold = sorted_logits.gather(1, count[:, None] - 1)

    top_logits = sorted_logits.masked_fill(sorted_logits < top_k_threshold, -torch.inf)
    probs = (top_logits / temperature[:, None]).softmax(1)
    last_kept = (probs.cumsum(1) < top_p[:, None]).sum(1, keepdim=True).clamp(max=vocab_size - 1)
    top_p_threshold = top_k_threshold.maximum(sorted_logits.gather(1, last_kept))

    threshold = torch.where(top_p[:, None] < 1, top_p_threshold, top_k_threshold)
    return logits.masked_fill(logits < threshold, -torch.inf)


def compute_weights_torch(
    logits: Tensor, temperature: Tensor, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the unnormalised probabilities, padded with zeros to whole blocks.

    Returns:
        The weights as [rows, padded size], the sum of each block as [rows, blocks], and the
        largest of each row's logits over its temperature, which was subtracted.
    """
    rows, vocab_size = logits.shape
    padding = -vocab_size % block_size
    weights = logits.new_empty((rows, vocab_size + padding), dtype=torch.float32)
    weights[:, vocab_size:] = -torch.inf
    max_logit = torch.div(logits, temperature[:, None], out=weights[:, :vocab_size]).amax(1)
    weights.sub_(max_logit[:, None]).exp_()
    return weights, weights.view(rows, -1, block_size).sum(2), max_logit


def compute_weights_native(
    logits: Tensor, temperature: Tensor, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocab_size = logits.shape
    blocks = triton.cdiv(vocab_size, block_size)
    weights = logits.new_empty(rows, blocks * block_size)
    block_weights = logits.new_empty(rows, blocks)
    max_logit = logits.new_empty(rows)
    inputs = (logits.contiguous(), temperature.float().contiguous())
    outputs = (weights, block_weights, max_logit)
    native.call("sampler_weights", logits.dtype, *inputs, *outputs, rows, vocab_size, block_size)
    return outputs


class Draw(NamedTuple):
    """The reference's results, with the logits of the rows that could not sample every token."""

    tokens: Tensor
    logprobs: Tensor
    masked_rows: Tensor
    masked_logits: Tensor  # In fp32. A token that was filtered or banned is at minus infinity.


def draw_tokens(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor | None = None,
) -> Draw:
    rows, vocab_size = logits.shape
    is_greedy = temperature <= 0
    temperature = temperature.masked_fill(is_greedy, 1.0)
    if min_p is None:
        min_p = torch.zeros_like(top_p)

    compute_weights = compute_weights_torch
    if active_paths().sampler and native.can_run_in_fp32(logits):
        compute_weights = compute_weights_native
    block_size = min(vocab_size, BLOCK_SIZE)
    weights, block_weights, max_logit = compute_weights(logits, temperature, block_size)
    blocks = weights.view(rows, -1, block_size)
    log_denominator = block_weights.sum(1).log()

    # Only the rows that may not sample every token are computed again, with a mask.
    is_ban = (banned >= 0) & (banned < vocab_size)
    is_filtered = ~is_greedy & ((top_k > 0) | (top_p < 1))
    masked_rows = (is_greedy | is_filtered | (min_p > 0) | is_ban.any(1)).nonzero()[:, 0]
    masked = logits[masked_rows].float()
    ban_row, ban_column = is_ban[masked_rows].nonzero(as_tuple=True)
    masked[ban_row, banned[masked_rows[ban_row], ban_column]] = -torch.inf
    if is_filtered.any():
        selected = is_filtered[masked_rows]
        masked[selected] = apply_top_k_top_p(
            masked[selected], temperature[is_filtered], top_k[is_filtered], top_p[is_filtered]
        )
    if min_p.any():
        min_logit = masked.amax(1, keepdim=True) + (temperature * min_p.log())[masked_rows, None]
        masked[masked < min_logit] = -torch.inf
    weights[masked_rows, :vocab_size] = (masked / temperature[masked_rows, None]).softmax(1)
    block_weights[masked_rows] = blocks[masked_rows].sum(2)

    block_uniform, token_uniform = _draw_uniforms(seed, position)
    block = _invert_cdf_torch(block_weights, block_uniform)
    weights_in_block = blocks[torch.arange(rows, device=logits.device), block]
    tokens = block * block_size + _invert_cdf_torch(weights_in_block, token_uniform)
    tokens[is_greedy] = masked[is_greedy[masked_rows]].argmax(1)

    token_logits = logits.gather(1, tokens[:, None])[:, 0]
    logprobs = token_logits / temperature - max_logit - log_denominator
    return Draw(tokens, logprobs, masked_rows, masked)


def sample_torch(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return draw_tokens(logits, seed, position, temperature, top_k, top_p, banned, min_p)[:2]


@torch.library.custom_op("deepspeed_rl::sample", mutates_args=())
def sample(
    logits: Tensor,
    seed: Tensor,
    position: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    banned: Tensor,
    min_p: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Samples one token for each row.

    Args:
        logits: [rows, vocab_size].
        seed: [rows], in int64.
        position: [rows], in int64. With the seed, it decides the row's random numbers.
        temperature: [rows]. A row at 0 or less is greedy.
        top_k: [rows]. 0 or less turns it off.
        top_p: [rows]. 1 turns it off.
        banned: [rows, bans]. The ids that a row may not sample, padded with -1.
        min_p: [rows]. 0 or None turns it off.

    Returns:
        The tokens and their log-probabilities, each [rows]. The log-probabilities are those of
        softmax(logits / temperature) before any filter or ban, at temperature 1 for a greedy row.
    """
    if logits.is_cuda and active_paths().sampler:
        return sample_triton(logits, seed, position, temperature, top_k, top_p, banned, min_p)
    return sample_torch(logits, seed, position, temperature, top_k, top_p, banned, min_p)


@sample.register_fake
def _sample_fake(logits: Tensor, seed: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return seed.new_empty(seed.shape), logits.new_empty(seed.shape, dtype=torch.float32)
