"""Log-probabilities of given tokens from hidden states, never holding the logits of more than one chunk."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .softcap import cap_scores, cap_tile

BLOCK_SIZE = 4096
GPU_CHUNK, CPU_CHUNK = 4096, 512


class LogitTransform(NamedTuple):
    """What lies between the head's output and the softmax: softcap(logits · scale) / temperature."""

    scale: float = 1.0
    softcap: float = 0.0
    temperature: float = 1.0

    def apply(self, logits: Tensor) -> Tensor:
        if self == (1.0, 0.0, 1.0):
            return logits
        return cap_scores(logits.float() * self.scale, self.softcap) / self.temperature


@triton.jit
def _pick(
    LOGITS: tl.tensor, TARGETS: tl.tensor, LOGPROBS: tl.tensor, LSE: tl.tensor, vocab: tl.tensor,
    scale: tl.tensor, cool: tl.tensor, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits = LOGITS + row.to(tl.int64) * vocab
    top, total = tl.full([], -1e30, tl.float32), tl.full([], 0.0, tl.float32)
    for start in range(0, vocab, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = cap_tile(tl.load(logits + i, mask=i < vocab, other=0.0).to(tl.float32) * scale, SOFTCAP) * cool
        x = tl.where(i < vocab, x, float("-inf"))
        new_top = tl.maximum(top, tl.max(x, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top), 0)
        top = new_top
    lse = top + tl.log(total)
    target = cap_tile(tl.load(logits + tl.load(TARGETS + row)).to(tl.float32) * scale, SOFTCAP) * cool
    tl.store(LSE + row, lse)
    tl.store(LOGPROBS + row, target - lse)


@triton.jit
def _pick_backward(
    LOGITS: tl.tensor, TARGETS: tl.tensor, LSE: tl.tensor, GRAD: tl.tensor, vocab: tl.tensor,
    scale: tl.tensor, cool: tl.tensor, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites the logits with their gradient."""
    row, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = LOGITS + row.to(tl.int64) * vocab + i
    capped = cap_tile(tl.load(at, mask=i < vocab, other=0.0).to(tl.float32) * scale, SOFTCAP)
    hit = tl.where(i == tl.load(TARGETS + row).to(tl.int32), 1.0, 0.0)
    grad = (hit - tl.exp(capped * cool - tl.load(LSE + row))) * (tl.load(GRAD + row) * scale * cool)
    if SOFTCAP > 0:
        grad *= 1 - capped * capped / (SOFTCAP * SOFTCAP)
    tl.store(at, grad, mask=i < vocab)


def pick_triton(logits: Tensor, targets: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    (rows, vocab), (scale, softcap, temperature) = logits.shape, transform
    logprobs, lse = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    _pick[(rows,)](logits, targets, logprobs, lse, vocab, scale, 1 / temperature, softcap, BLOCK_SIZE)
    return logprobs, lse


def pick_backward_triton(
    logits: Tensor, targets: Tensor, lse: Tensor, grad: Tensor, transform: LogitTransform
) -> Tensor:
    (rows, vocab), (scale, softcap, temperature) = logits.shape, transform
    grid = rows, triton.cdiv(vocab, BLOCK_SIZE)
    _pick_backward[grid](logits, targets, lse, grad.contiguous(), vocab, scale, 1 / temperature, softcap, BLOCK_SIZE)
    return logits


def pick_torch(logits: Tensor, targets: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    x = transform.apply(logits).float()
    lse = x.logsumexp(1)
    return x.gather(1, targets[:, None])[:, 0] - lse, lse


def pick_backward_torch(
    logits: Tensor, targets: Tensor, lse: Tensor, grad: Tensor, transform: LogitTransform
) -> Tensor:
    scale, softcap, temperature = transform
    x = transform.apply(logits).float()
    grad = grad[:, None] * (scale / temperature)
    d_logits = (x - lse[:, None]).exp_().mul_(-grad).scatter_add_(1, targets[:, None], grad)
    if softcap:
        d_logits *= 1 - (x * (temperature / softcap)).square()
    return d_logits.to(logits.dtype)


def _chunks(*tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
    return zip(*(x.split(GPU_CHUNK if x.is_cuda else CPU_CHUNK) for x in tensors), strict=True)


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> Tensor:
        pick = pick_triton if hidden.is_cuda else pick_torch
        parts = [pick(F.linear(h, weight, bias), t, transform) for h, t in _chunks(hidden, targets)]
        logprobs, lse = (torch.cat(part) for part in zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, lse)
        ctx.transform = transform
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, lse = ctx.saved_tensors
        pick_backward = pick_backward_triton if hidden.is_cuda else pick_backward_torch
        d_hidden = []
        d_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for h, chunk_targets, chunk_lse, chunk_grad in _chunks(hidden, targets, lse, grad):
            d_logits = pick_backward(F.linear(h, weight, bias), chunk_targets, chunk_lse, chunk_grad, ctx.transform)
            d_hidden.append(d_logits @ weight)
            if d_weight is not None:
                d_weight.addmm_(d_logits.T, h)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
        return torch.cat(d_hidden), d_weight, d_bias, None, None


def token_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """[tokens] in fp32, from hidden states [tokens, width] and a head [vocabulary, width]."""
    return _TokenLogProbs.apply(hidden.to(weight.dtype), weight, bias, targets.contiguous(), transform)
