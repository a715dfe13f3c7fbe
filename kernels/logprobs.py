"""Computes log-probabilities and entropies from hidden states, one chunk of logits at a time.

The logits of a whole micro-batch would often be the largest tensor of the update.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels import native
from deepspeed_rl.kernels.autograd_context import AutogradContext
from deepspeed_rl.kernels.linear import differentiable_linear
from deepspeed_rl.kernels.matmul import add_matmul, matmul
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.kernels.softcap import cap_scores, cap_tile

BLOCK_SIZE = 4096
# A chunk holds the logits of this many tokens.
GPU_CHUNK = 4096
CPU_CHUNK = 512


class LogitTransform(NamedTuple):
    """The softmax's input is softcap(logits * scale) / temperature."""

    scale: float = 1.0
    softcap: float = 0.0
    temperature: float = 1.0

    def apply(self, logits: Tensor) -> Tensor:
        if self == (1.0, 0.0, 1.0):
            return logits
        return cap_scores(logits.float() * self.scale, self.softcap) / self.temperature


class Head(NamedTuple):
    """An LM head with its weights gathered. The fields are those of `token_logprobs`."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    in_fp32: bool
    kept_rows: int


@triton.jit
def _logprobs_kernel(
    LOGITS: tl.tensor,
    TARGETS: tl.tensor,
    LOGPROBS: tl.tensor,
    ENTROPY: tl.tensor,
    LSE: tl.tensor,
    vocab_size: tl.tensor,
    scale: tl.tensor,
    inverse_temperature: tl.tensor,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program reads one row of logits once, with an online softmax."""
    row = tl.program_id(0)
    logits = LOGITS + row.to(tl.int64) * vocab_size
    max_logit = tl.full([], -1e30, tl.float32)
    denominator = tl.full([], 0.0, tl.float32)
    # The entropy needs the sum of x * exp(x - max_logit).
    weighted_sum = tl.full([], 0.0, tl.float32)
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, mask=ids < vocab_size, other=0.0).to(tl.float32)
        x = cap_tile(x * scale, SOFTCAP) * inverse_temperature
        x = tl.where(ids < vocab_size, x, float("-inf"))
        new_max = tl.maximum(max_logit, tl.max(x, 0))
        weights = tl.exp(x - new_max)
        rescale = tl.exp(max_logit - new_max)
        denominator = denominator * rescale + tl.sum(weights, 0)
        weighted_sum = weighted_sum * rescale + tl.sum(weights * tl.where(weights > 0, x, 0.0), 0)
        max_logit = new_max

    lse = max_logit + tl.log(denominator)
    target_logit = tl.load(logits + tl.load(TARGETS + row)).to(tl.float32)
    target_logit = cap_tile(target_logit * scale, SOFTCAP) * inverse_temperature
    tl.store(LSE + row, lse)
    tl.store(ENTROPY + row, lse - weighted_sum / denominator)
    tl.store(LOGPROBS + row, target_logit - lse)


@triton.jit
def _logprobs_backward_kernel(
    LOGITS: tl.tensor,
    TARGETS: tl.tensor,
    ENTROPY: tl.tensor,
    LSE: tl.tensor,
    D_LOGPROBS: tl.tensor,
    D_ENTROPY: tl.tensor,
    vocab_size: tl.tensor,
    scale: tl.tensor,
    inverse_temperature: tl.tensor,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program overwrites one block of a row's logits with their gradient."""
    row = tl.program_id(0)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = LOGITS + row.to(tl.int64) * vocab_size + ids
    x = tl.load(logits, mask=ids < vocab_size, other=0.0).to(tl.float32)
    capped = cap_tile(x * scale, SOFTCAP)
    one_hot = tl.where(ids == tl.load(TARGETS + row).to(tl.int32), 1.0, 0.0)
    logprobs = tl.maximum(capped * inverse_temperature - tl.load(LSE + row), -1e4)
    probs = tl.exp(logprobs)
    centered_logprobs = logprobs + tl.load(ENTROPY + row)

    logprob_term = (one_hot - probs) * tl.load(D_LOGPROBS + row)
    entropy_term = probs * centered_logprobs * tl.load(D_ENTROPY + row)
    d_logits = (logprob_term - entropy_term) * (scale * inverse_temperature)
    if SOFTCAP > 0:
        d_logits *= 1 - capped * capped / (SOFTCAP * SOFTCAP)
    tl.store(logits, d_logits, mask=ids < vocab_size)


def forward_triton(
    logits: Tensor, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's log-probability of its target, its entropy, and its log-sum-exp."""
    rows, vocab_size = logits.shape
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    entropy = logits.new_empty(rows, dtype=torch.float32)
    lse = logits.new_empty(rows, dtype=torch.float32)
    _logprobs_kernel[(rows,)](
        logits,
        targets,
        logprobs,
        entropy,
        lse,
        vocab_size,
        transform.scale,
        1 / transform.temperature,
        SOFTCAP=transform.softcap,
        BLOCK=BLOCK_SIZE,
    )
    return logprobs, entropy, lse


def backward_triton(
    logits: Tensor,
    targets: Tensor,
    entropy: Tensor,
    lse: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor,
    transform: LogitTransform,
) -> Tensor:
    """Overwrites the logits with their gradient, and returns them."""
    rows, vocab_size = logits.shape
    grid = (rows, triton.cdiv(vocab_size, BLOCK_SIZE))
    _logprobs_backward_kernel[grid](
        logits,
        targets,
        entropy,
        lse,
        d_logprobs.contiguous(),
        d_entropy.contiguous(),
        vocab_size,
        transform.scale,
        1 / transform.temperature,
        SOFTCAP=transform.softcap,
        BLOCK=BLOCK_SIZE,
    )
    return logits


def can_run_native(weight: Tensor, transform: LogitTransform) -> bool:
    return not transform.softcap and transform.scale > 0 and native.can_run_in_fp32(weight)


def forward_native(
    logits: Tensor, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocab_size = logits.shape
    # The kernel would read outside the row.
    if ((targets < 0) | (targets >= vocab_size)).any():
        raise IndexError(f"A token id is outside the model's vocabulary of {vocab_size:,}.")
    logprobs, entropy, lse = logits.new_empty(3, rows)
    scale = float(transform.scale / transform.temperature)
    results = (logprobs, entropy, lse)
    native.call("logprobs", logits.dtype, logits, targets.long(), *results, rows, vocab_size, scale)
    return results


def backward_native(
    logits: Tensor,
    targets: Tensor,
    entropy: Tensor,
    lse: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor,
    transform: LogitTransform,
) -> Tensor:
    """Overwrites the logits with their gradient, and returns them."""
    native.call(
        "logprobs_backward",
        logits.dtype,
        logits,
        targets.long(),
        entropy,
        lse,
        d_logprobs.contiguous(),
        d_entropy.contiguous(),
        *logits.shape,
        float(transform.scale / transform.temperature),
    )
    return logits


def forward_torch(
    logits: Tensor, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor, Tensor]:
    logits = transform.apply(logits).float()
    all_logprobs = logits.log_softmax(1).clamp_(min=-1e30)
    logprobs = all_logprobs.gather(1, targets[:, None])[:, 0]
    entropy = -all_logprobs.exp().mul_(all_logprobs).sum(1)
    lse = logits.gather(1, targets[:, None])[:, 0] - logprobs
    return logprobs, entropy, lse


def _forward_torch_without_entropy(
    logits: Tensor, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor, Tensor]:
    logits = transform.apply(logits).float()
    logprobs = logits.log_softmax(1).gather(1, targets[:, None])[:, 0].clamp_(min=-1e30)
    lse = logits.gather(1, targets[:, None])[:, 0] - logprobs
    return logprobs, torch.zeros_like(lse), lse


def backward_torch(
    logits: Tensor,
    targets: Tensor,
    entropy: Tensor,
    lse: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor,
    transform: LogitTransform,
) -> Tensor:
    scale, softcap, temperature = transform
    logits = transform.apply(logits).float()
    all_logprobs = logits - lse[:, None]
    d_target = d_logprobs[:, None] * (scale / temperature)
    # The gradient is each token's probability times this factor, plus `d_target` at the target.
    factor = -d_target
    # Most losses do not use the entropy. On a GPU, checking for that would wait for the device.
    if not d_entropy.is_cpu or d_entropy.any():
        scaled_d_entropy = d_entropy[:, None] * (scale / temperature)
        factor = factor - (all_logprobs.clamp(min=-1e4) + entropy[:, None]) * scaled_d_entropy
    d_logits = all_logprobs.exp_().mul_(factor).scatter_add_(1, targets[:, None], d_target)
    if softcap:
        d_logits *= 1 - (logits * (temperature / softcap)).square()
    return d_logits


def compute_entropy(logprobs: Tensor) -> Tensor:
    """Returns [tokens], from the log-probabilities of all ids, [tokens, vocab_size]."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(1)


def compute_head_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, in_fp32: bool
) -> Tensor:
    """Applies the LM head. With `in_fp32`, 16-bit inputs give logits that are not rounded."""
    if not in_fp32 or weight.dtype == torch.float32:
        return differentiable_linear(hidden, weight, bias)
    if hidden.is_cuda and not torch.is_grad_enabled():
        # A GPU sums the products of 16-bit values in fp32 anyway, so the inputs need no copy.
        logits = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32)
        logits = logits.unflatten(0, hidden.shape[:-1])
    else:
        logits = hidden.float() @ weight.float().T
    if bias is None:
        return logits
    return logits + bias


def _split_into_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    chunk_size = GPU_CHUNK if tensors[0].is_cuda else CPU_CHUNK
    return zip(*(tensor.split(chunk_size) for tensor in tensors), strict=True)


class ChunkMask(Protocol):
    """Adds each chunk's log-probabilities within its sampling masks. See masked_logprobs.py."""

    def forward(
        self, logits: Tensor, targets: Tensor, transform: LogitTransform, uses_triton: bool
    ) -> Tensor: ...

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
    ) -> Tensor: ...


class _LogProbsContext(AutogradContext, Protocol):
    uses_triton: bool
    uses_native: bool
    kept_logits: list[Tensor]
    transform: LogitTransform
    in_fp32: bool
    with_top1: bool
    mask: ChunkMask | None


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _LogProbsContext,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        in_fp32: bool,
        kept_rows: int,
        with_top1: bool,
        with_entropy: bool,
        mask: ChunkMask | None,
    ) -> Tensor:
        ctx.uses_triton = hidden.is_cuda and active_paths().logprobs
        # Autocast would round the logits to 16 bits.
        ctx.uses_native = (
            active_paths().logprobs
            and can_run_native(weight, transform)
            and not torch.is_autocast_enabled("cpu")
        )
        ctx.kept_logits = []
        ctx.transform = transform
        ctx.in_fp32 = in_fp32
        ctx.with_top1 = with_top1
        ctx.mask = mask
        forward_chunk = forward_torch if with_entropy else _forward_torch_without_entropy
        if ctx.uses_triton:
            # The kernel's entropy costs no further pass over the logits.
            forward_chunk = forward_triton
        elif ctx.uses_native:
            forward_chunk = forward_native

        results = []
        top_ids = []
        masked_logprobs = []
        for hidden_chunk, target_chunk in _split_into_chunks(hidden, targets):
            logits = compute_head_logits(hidden_chunk, weight, bias, in_fp32)
            results.append(forward_chunk(logits, target_chunk, transform))
            if with_top1:
                top_ids.append(logits.argmax(1))
            if mask:
                masked_logprobs.append(
                    mask.forward(logits, target_chunk, transform, ctx.uses_triton)
                )
            kept_rows -= len(hidden_chunk)
            if kept_rows >= 0:
                ctx.kept_logits.append(logits)
            # This frees the logits before those of the next chunk are allocated.
            del logits

        logprobs, entropy, lse = (torch.cat(chunks) for chunks in zip(*results, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, entropy, lse)
        rows = [logprobs]
        if with_top1:
            rows.append((torch.cat(top_ids) == targets).float())
        if with_entropy:
            rows.append(entropy)
        if mask:
            rows.append(torch.cat(masked_logprobs))
        return torch.stack(rows)

    @staticmethod
    def backward(ctx: _LogProbsContext, d_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, all_targets, all_entropy, all_lse = ctx.saved_tensors
        backward_chunk = backward_triton if ctx.uses_triton else backward_torch
        if ctx.uses_native:
            backward_chunk = backward_native
        if ctx.with_top1:
            d_last = d_output[2] if len(d_output) == 3 else torch.zeros_like(d_output[1])
            d_output = torch.stack((d_output[0], d_last))
        d_hidden = []
        d_weight = None
        d_bias = None
        if ctx.needs_input_grad[1]:
            d_weight = torch.zeros_like(weight)
        if ctx.needs_input_grad[2]:
            d_bias = torch.zeros_like(bias, dtype=torch.float32)

        chunks = _split_into_chunks(hidden, all_targets, all_entropy, all_lse, *d_output)
        for index, (hidden_chunk, targets, entropy, lse, *gradients) in enumerate(chunks):
            d_logprobs, d_entropy = gradients[:2]
            if ctx.kept_logits:
                logits = ctx.kept_logits.pop(0)
            else:
                logits = compute_head_logits(hidden_chunk, weight, bias, ctx.in_fp32)
            inputs = (logits, targets, entropy, lse)
            if ctx.mask:
                all_three = (d_logprobs, d_entropy, gradients[2])
                d_logits = ctx.mask.backward(
                    index, *inputs, all_three, ctx.transform, ctx.uses_triton
                )
            else:
                d_logits = backward_chunk(*inputs, d_logprobs, d_entropy, ctx.transform)
            d_logits = d_logits.to(weight.dtype)
            d_hidden.append(matmul(d_logits, weight))
            if d_weight is not None:
                add_matmul(d_weight, d_logits.T, hidden_chunk)
            if d_bias is not None:
                d_bias += d_logits.sum(0, dtype=torch.float32)
            del logits, inputs, d_logits
        return torch.cat(d_hidden), d_weight, d_bias, *[None] * 7


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    in_fp32: bool = False,
    kept_rows: int = 0,
    with_top1: bool = False,
    with_entropy: bool = False,
    mask: ChunkMask | None = None,
) -> Tensor:
    """Applies the LM head and the softmax, without ever holding all the logits.

    Args:
        hidden: The last hidden states, [tokens, hidden_size].
        weight: The head's weight, [vocab_size, hidden_size].
        bias: The head's bias, [vocab_size].
        targets: [tokens]. The ids whose log-probabilities are wanted.
        transform: What is applied to the logits before the softmax.
        in_fp32: Whether a 16-bit head gives fp32 logits.
        kept_rows: The logits of up to this many tokens are kept for the backward pass, which
            computes the others again.
        with_top1: If True, the entropies give way to a 1 where the target is the likeliest id,
            and a 0 elsewhere.
        with_entropy: With `with_top1`, the entropies are then a third row.
        mask: If given, a third row has the log-probabilities within each token's sampling mask.
            It excludes `with_top1`.

    Returns:
        [2, tokens] in fp32: the log-probabilities, then the entropies. Both are differentiable.
    """
    if not (torch.is_grad_enabled() and active_paths().kept_logits):
        kept_rows = 0
    hidden = hidden.to(weight.dtype)
    targets = targets.contiguous()
    with_entropy = with_entropy or not with_top1
    return _TokenLogProbs.apply(
        hidden, weight, bias, targets, transform, in_fp32, kept_rows, with_top1, with_entropy, mask
    )
