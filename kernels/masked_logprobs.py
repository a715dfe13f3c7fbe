"""Log-probabilities that are normalized over each row's own set of tokens, and their gradient.

A set is either a list of ids, or what filters keep of the row's logits. The target is always in it.
The kernels read a list as one bit for each token, and filters as the lowest logit that they keep.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from deepspeed_rl.kernels import sampler
from deepspeed_rl.kernels.logprobs import BLOCK_SIZE, LogitTransform, backward_torch
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.sampler import _load_allowed_logits
from deepspeed_rl.kernels.softcap import cap_tile

# These are the top_k, top_p and min_p that keep every token.
NO_FILTERS = (0.0, 1.0, 0.0)
# Code that copies or sorts logits takes this many rows at a time.
SEARCH_ROWS = 64
WORD_BITS = 32
# A fused multiply-add would subtract the log-sum-exp from a scaled logit that is not yet rounded.
# A token that was the only choice would then keep that rounding error, and a gradient.
LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


class TokenSets(NamedTuple):
    """A set of tokens for each row of logits, on the host.

    Attributes:
        counts: [rows]. The length of a row's list, or 0 if its filters and bans make its set.
        ids: The lists, end to end. No list has an id twice.
        filters: [rows, 3]. Each row's top_k, top_p and min_p, as the sampler applies them.
        banned: [rows, bans]. The ids that are dropped before the filters, padded with -1.
    """

    counts: NDArray[np.int64]
    ids: NDArray[np.int32]
    filters: NDArray[np.float32]
    banned: NDArray[np.int32]

    def select(self, rows: NDArray[np.int64]) -> "TokenSets":
        counts = self.counts[rows]
        shifts = self.counts.cumsum()[rows] - counts.cumsum()
        ids = self.ids[np.repeat(shifts, counts) + np.arange(counts.sum())]
        return TokenSets(counts, ids, self.filters[rows], self.banned[rows])


class ChunkSets(NamedTuple):
    """The sets of one chunk of logits, on the device."""

    listed: Tensor  # The listed tokens, each as row * padded vocabulary size + id.
    threshold: Tensor  # [rows]. A token that is not banned is in the set from this logit on.
    banned: Tensor  # [rows, bans]


def _count_words(logits: Tensor) -> int:
    return triton.cdiv(logits.shape[1], WORD_BITS)


def _pack_bits(logits: Tensor, listed: Tensor) -> Tensor:
    """Returns a bit for each logit, in int32. No bit is added twice, so the sums set them."""
    words = logits.new_zeros(len(logits) * _count_words(logits), dtype=torch.int32)
    bits = (torch.ones_like(listed) << (listed % WORD_BITS)).int()
    return words.index_add_(0, listed // WORD_BITS, bits)


@triton.jit
def _is_in_set(
    logits: tl.tensor,
    ids: tl.tensor,
    row: tl.tensor,
    target: tl.tensor,
    sets: tl.tensor,
    vocab_size: tl.tensor,
    BANS: tl.constexpr,
) -> tl.tensor:
    WORDS, THRESHOLD, BANNED = sets
    words = WORDS + row.to(tl.int64) * tl.cdiv(vocab_size, 32)
    word = tl.load(words + (ids >> 5), mask=ids < vocab_size, other=0)
    allowed = _load_allowed_logits(logits, ids, vocab_size, BANNED + row * BANS, BANS)
    is_above = (allowed >= tl.load(THRESHOLD + row)) & (allowed > float("-inf"))
    return (((word >> (ids & 31)) & 1) != 0) | is_above | (ids == target)


@triton.jit
def _masked_logprobs_kernel(
    LOGITS: tl.tensor,
    TARGETS: tl.tensor,
    WORDS: tl.tensor,
    THRESHOLD: tl.tensor,
    BANNED: tl.tensor,
    LOGPROBS: tl.tensor,
    LSE: tl.tensor,
    vocab_size: tl.tensor,
    scale: tl.tensor,
    inverse_temperature: tl.tensor,
    SOFTCAP: tl.constexpr,
    BANS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program reads one row of logits, with an online softmax over its set."""
    row = tl.program_id(0)
    logits = LOGITS + row.to(tl.int64) * vocab_size
    target = tl.load(TARGETS + row).to(tl.int32)
    sets = (WORDS, THRESHOLD, BANNED)
    max_logit = tl.full([], -1e30, tl.float32)
    denominator = tl.full([], 0.0, tl.float32)
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, mask=ids < vocab_size, other=0.0).to(tl.float32)
        x = cap_tile(x * scale, SOFTCAP) * inverse_temperature
        x = tl.where(_is_in_set(logits, ids, row, target, sets, vocab_size, BANS), x, float("-inf"))
        new_max = tl.maximum(max_logit, tl.max(x, 0))
        denominator = denominator * tl.exp(max_logit - new_max) + tl.sum(tl.exp(x - new_max), 0)
        max_logit = new_max

    lse = max_logit + tl.log(denominator)
    target_logit = tl.load(logits + target).to(tl.float32)
    target_logit = cap_tile(target_logit * scale, SOFTCAP) * inverse_temperature
    tl.store(LSE + row, lse)
    tl.store(LOGPROBS + row, target_logit - lse)


@triton.jit
def _masked_backward_kernel(
    LOGITS: tl.tensor,
    TARGETS: tl.tensor,
    WORDS: tl.tensor,
    THRESHOLD: tl.tensor,
    BANNED: tl.tensor,
    ENTROPY: tl.tensor,
    LSE: tl.tensor,
    MASKED_LSE: tl.tensor,
    D_LOGPROBS: tl.tensor,
    D_ENTROPY: tl.tensor,
    D_MASKED: tl.tensor,
    vocab_size: tl.tensor,
    scale: tl.tensor,
    inverse_temperature: tl.tensor,
    SOFTCAP: tl.constexpr,
    BANS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program overwrites one block of a row's logits with the gradient of all three results."""
    row = tl.program_id(0)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = LOGITS + row.to(tl.int64) * vocab_size
    target = tl.load(TARGETS + row).to(tl.int32)
    sets = (WORDS, THRESHOLD, BANNED)
    is_in_set = _is_in_set(logits, ids, row, target, sets, vocab_size, BANS)
    x = tl.load(logits + ids, mask=ids < vocab_size, other=0.0).to(tl.float32)
    capped = cap_tile(x * scale, SOFTCAP)
    x = capped * inverse_temperature
    one_hot = tl.where(ids == target, 1.0, 0.0)
    logprobs = tl.maximum(x - tl.load(LSE + row), -1e4)
    probs = tl.exp(logprobs)
    masked_probs = tl.exp(tl.where(is_in_set, x - tl.load(MASKED_LSE + row), float("-inf")))

    d_logits = (one_hot - probs) * tl.load(D_LOGPROBS + row)
    d_logits -= probs * (logprobs + tl.load(ENTROPY + row)) * tl.load(D_ENTROPY + row)
    d_logits += (one_hot - masked_probs) * tl.load(D_MASKED + row)
    d_logits *= scale * inverse_temperature
    if SOFTCAP > 0:
        d_logits *= 1 - capped * capped / (SOFTCAP * SOFTCAP)
    # The block is loaded twice, so no thread may overwrite it while another still reads.
    tl.debug_barrier()
    tl.store(logits + ids, d_logits, mask=ids < vocab_size)


def masked_forward_triton(
    logits: Tensor, targets: Tensor, sets: ChunkSets, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Returns each row's log-probability of its target within its set, and the log-sum-exp."""
    rows, vocab_size = logits.shape
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    lse = logits.new_empty(rows, dtype=torch.float32)
    _masked_logprobs_kernel[(rows,)](
        logits,
        targets,
        _pack_bits(logits, sets.listed),
        sets.threshold,
        sets.banned,
        logprobs,
        lse,
        vocab_size,
        transform.scale,
        1 / transform.temperature,
        SOFTCAP=transform.softcap,
        BANS=sets.banned.shape[1],
        BLOCK=BLOCK_SIZE,
        **LAUNCH_OPTIONS,
    )
    return logprobs, lse


def masked_backward_triton(
    logits: Tensor,
    targets: Tensor,
    sets: ChunkSets,
    saved: tuple[Tensor, Tensor, Tensor],
    gradients: tuple[Tensor, Tensor, Tensor],
    transform: LogitTransform,
) -> Tensor:
    """Overwrites the logits with their gradient, and returns them.

    `saved` has the entropy, the log-sum-exp of all tokens and that of the set. `gradients` has
    those of the log-probability, the entropy and the log-probability within the set.
    """
    rows, vocab_size = logits.shape
    _masked_backward_kernel[(rows, triton.cdiv(vocab_size, BLOCK_SIZE))](
        logits,
        targets,
        _pack_bits(logits, sets.listed),
        sets.threshold,
        sets.banned,
        *saved,
        *(gradient.contiguous() for gradient in gradients),
        vocab_size,
        transform.scale,
        1 / transform.temperature,
        SOFTCAP=transform.softcap,
        BANS=sets.banned.shape[1],
        BLOCK=BLOCK_SIZE,
        **LAUNCH_OPTIONS,
    )
    return logits


def _find_bans(logits: Tensor, banned: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = ((banned >= 0) & (banned < logits.shape[1])).nonzero(as_tuple=True)
    return rows, banned[rows, columns].long()


def compute_membership(logits: Tensor, targets: Tensor, sets: ChunkSets) -> Tensor:
    """Returns [rows, vocab_size], True for the tokens in each row's set."""
    is_in_set = logits >= sets.threshold[:, None]
    is_in_set[_find_bans(logits, sets.banned)] = False
    padded_size = _count_words(logits) * WORD_BITS
    is_in_set[sets.listed // padded_size, sets.listed % padded_size] = True
    return is_in_set.scatter_(1, targets[:, None], True)


def _mask_logits(
    logits: Tensor, targets: Tensor, sets: ChunkSets, transform: LogitTransform
) -> Tensor:
    is_in_set = compute_membership(logits, targets, sets)
    return transform.apply(logits).float().where(is_in_set, -torch.inf)


def masked_forward_torch(
    logits: Tensor, targets: Tensor, sets: ChunkSets, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """It is differentiable, unlike the kernel."""
    masked = _mask_logits(logits, targets, sets, transform)
    logprobs = masked.log_softmax(1).gather(1, targets[:, None])[:, 0]
    return logprobs, masked.gather(1, targets[:, None])[:, 0] - logprobs


def masked_backward_torch(
    logits: Tensor,
    targets: Tensor,
    sets: ChunkSets,
    saved: tuple[Tensor, Tensor, Tensor],
    gradients: tuple[Tensor, Tensor, Tensor],
    transform: LogitTransform,
) -> Tensor:
    """Ignores the saved log-sum-exps, which the C++ kernel may have rounded differently."""
    scale, softcap, temperature = transform
    entropy = saved[0]
    d_logprobs, d_entropy, d_masked = gradients
    d_target = d_masked[:, None] * (scale / temperature)
    d_logits = _mask_logits(logits, targets, sets, transform).softmax(1).mul_(-d_target)
    d_logits.scatter_add_(1, targets[:, None], d_target)
    if softcap:
        d_logits *= 1 - (transform.apply(logits) * (temperature / softcap)).square()
    # Most losses read only the masked result. On a GPU, checking for that would wait for it.
    if not logits.is_cpu or d_logprobs.any() or d_entropy.any():
        lse = transform.apply(logits).float().logsumexp(1)
        d_logits += backward_torch(logits, targets, entropy, lse, d_logprobs, d_entropy, transform)
    return d_logits


def find_thresholds_triton(
    logits: Tensor, temperature: float, filters: Tensor, banned: Tensor
) -> Tensor:
    """Returns [rows] in fp32: a token passes the filters if its logit is at least this."""
    top_k, top_p, min_p = (column.contiguous() for column in filters.unbind(1))
    temperatures = torch.full_like(top_p, temperature)
    keys = sampler.find_threshold_keys(logits, temperatures, top_k.long(), top_p, banned, min_p)
    bits = keys << (32 - sampler.count_key_bits(logits))
    thresholds = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).view(torch.float32)
    # The keys below that of minus infinity are those of NaNs.
    return thresholds.masked_fill(thresholds.isnan(), -torch.inf)


def find_thresholds_torch(
    logits: Tensor, temperature: float, filters: Tensor, banned: Tensor
) -> Tensor:
    thresholds = logits.new_full((len(logits),), -torch.inf, dtype=torch.float32)
    has_filter = (filters != filters.new_tensor(NO_FILTERS)).any(1)
    for rows in has_filter.nonzero()[:, 0].split(SEARCH_ROWS):
        top_k, top_p, min_p = filters[rows].unbind(1)
        kept = logits[rows].float()
        kept[_find_bans(kept, banned[rows])] = -torch.inf
        temperatures = torch.full_like(top_p, temperature)
        kept = sampler.apply_top_k_top_p(kept, temperatures, top_k.long(), top_p)
        lowest = kept.masked_fill(kept == -torch.inf, torch.inf).amin(1)
        thresholds[rows] = lowest.maximum(kept.amax(1) + temperature * min_p.log())
    return thresholds


def _find_capped_thresholds(
    find: Callable[[Tensor, float, Tensor, Tensor], Tensor],
    logits: Tensor,
    transform: LogitTransform,
    filters: Tensor,
    banned: Tensor,
) -> Tensor:
    """A soft cap changes the probabilities, so the search runs on copies of capped logits."""
    thresholds = []
    pieces = (tensor.split(SEARCH_ROWS) for tensor in (logits, filters, banned))
    for piece, piece_filters, piece_banned in zip(*pieces, strict=True):
        capped = transform.apply(piece)
        is_dropped = capped < find(capped, 1.0, piece_filters, piece_banned)[:, None]
        thresholds.append(piece.masked_fill(is_dropped, torch.inf).amin(1).float())
    return torch.cat(thresholds)


@torch.no_grad()
def upload_sets(
    sets: TokenSets, logits: Tensor, transform: LogitTransform, uses_triton: bool
) -> ChunkSets:
    """Moves the sets of these logits to their device, and applies any filters to them."""
    device = logits.device
    row_starts = np.arange(len(logits)) * (_count_words(logits) * WORD_BITS)
    listed = upload(np.repeat(row_starts, sets.counts) + sets.ids, device)
    banned = upload(sets.banned, device)
    threshold = upload(np.where(sets.counts > 0, np.inf, -np.inf), device, torch.float32)
    if (sets.filters != NO_FILTERS).any():
        find = find_thresholds_triton if uses_triton else find_thresholds_torch
        filters = upload(sets.filters, device, torch.float32)
        if transform.softcap:
            found = _find_capped_thresholds(find, logits, transform, filters, banned)
        else:
            found = find(logits, transform.temperature / transform.scale, filters, banned)
        threshold = threshold.maximum(found)
    return ChunkSets(listed, threshold, banned)


class MaskedSoftmax:
    """The masked part of one call of `token_logprobs`, which hands it each chunk in order."""

    def __init__(self, sets: TokenSets) -> None:
        self._sets = sets
        self._next_row = 0
        self._chunks: list[tuple[ChunkSets, Tensor]] = []

    def forward(
        self, logits: Tensor, targets: Tensor, transform: LogitTransform, uses_triton: bool
    ) -> Tensor:
        """Returns [rows]: the log-probabilities of the next chunk's targets within their sets."""
        rows = self._next_row + np.arange(len(logits))
        self._next_row += len(logits)
        sets = upload_sets(self._sets.select(rows), logits, transform, uses_triton)
        forward = masked_forward_triton if uses_triton else masked_forward_torch
        logprobs, lse = forward(logits, targets, sets, transform)
        self._chunks.append((sets, lse))
        return logprobs

    def backward(
        self,
        index: int,
        logits: Tensor,
        targets: Tensor,
        entropy: Tensor,
        lse: Tensor,
        gradients: tuple[Tensor, Tensor, Tensor],
        transform: LogitTransform,
        uses_triton: bool,
    ) -> Tensor:
        """Returns the whole gradient of the logits of one chunk, which it may overwrite."""
        sets, masked_lse = self._chunks[index]
        backward = masked_backward_triton if uses_triton else masked_backward_torch
        return backward(logits, targets, sets, (entropy, lse, masked_lse), gradients, transform)
