"""Computes a student's divergence from its teacher, one chunk of both models' logits at a time.

With the student's distribution p, the teacher's q, and the mixture m = (1 - beta) p + beta q:

    beta = 0:  KL(q || p), the forward KL
    beta = 1:  KL(p || q), the reverse KL
    between:   beta KL(q || m) + (1 - beta) KL(p || m), the generalized Jensen-Shannon divergence

One tokenizer's models may have heads that are padded to different sizes. Both distributions are
then normalized over the ids that both heads have.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels import logprobs
from deepspeed_rl.kernels.autograd_context import AutogradContext
from deepspeed_rl.kernels.logprobs import Head, LogitTransform, compute_head_logits
from deepspeed_rl.kernels.matmul import add_matmul, matmul
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.kernels.softcap import cap_tile

if TYPE_CHECKING:
    from deepspeed_rl.kernels.masked_logprobs import MaskedSoftmax

BLOCK_SIZE = 2048
# Both models' logits of a chunk together take the room of one chunk in `logprobs.py`.
GPU_CHUNK = logprobs.GPU_CHUNK // 2
CPU_CHUNK = logprobs.CPU_CHUNK // 2
# An id that a model rules out counts with this log-probability, so that no result is infinite.
MIN_LOGPROB = tl.constexpr(-1e4)
# A chunk's statistics are [NUM_STATISTICS, rows]: the divergence, the reverse KL, the student's KL
# from the mixture, and the student's and the teacher's log-sum-exp.
NUM_STATISTICS = 5


class Divergence(NamedTuple):
    """Which divergence is taken, and what each model applies to its logits first."""

    beta: float
    student: LogitTransform
    teacher: LogitTransform


class Teacher(NamedTuple):
    """What the teacher's logits are computed from."""

    hidden: Tensor  # [tokens, hidden_size]. Without a head, these are the logits themselves.
    weight: Tensor | None
    bias: Tensor | None
    transform: LogitTransform

    def compute_logits(self, rows: slice, max_ids: int, in_fp32: bool) -> Tensor:
        """Returns a new tensor, [rows, ids], with the logits of no more than `max_ids` ids."""
        if self.weight is None:
            return self.hidden[rows, :max_ids].clone(memory_format=torch.contiguous_format)
        bias = None if self.bias is None else self.bias[:max_ids]
        hidden = self.hidden[rows].to(self.weight.dtype)
        return compute_head_logits(hidden, self.weight[:max_ids], bias, in_fp32)


@triton.jit
def _load_capped(
    ROW: tl.tensor, ids: tl.tensor, is_id: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr
) -> tl.tensor:
    return cap_tile(tl.load(ROW + ids, mask=is_id, other=0.0).to(tl.float32) * scale, SOFTCAP)


@triton.jit
def _normalize(x: tl.tensor, lse: tl.tensor, is_id: tl.tensor) -> tl.tensor:
    """Returns log-probabilities. Unlike `tl.maximum`, the comparison lets NaN through."""
    x = tl.where(is_id, x - lse, MIN_LOGPROB)
    return tl.where(x < MIN_LOGPROB, MIN_LOGPROB, x)


@triton.jit
def _log_mixture(log_p: tl.tensor, log_q: tl.tensor, beta: tl.tensor) -> tl.tensor:
    larger = tl.maximum(log_p, log_q)
    return larger + tl.log((1 - beta) * tl.exp(log_p - larger) + beta * tl.exp(log_q - larger))


@triton.jit
def _divergence_kernel(
    STUDENT: tl.tensor,
    TEACHER: tl.tensor,
    STATISTICS: tl.tensor,
    student_stride: tl.tensor,
    vocab_size: tl.tensor,
    beta: tl.tensor,
    student_scale: tl.tensor,
    teacher_scale: tl.tensor,
    student_inverse_temperature: tl.tensor,
    teacher_inverse_temperature: tl.tensor,
    STUDENT_SOFTCAP: tl.constexpr,
    TEACHER_SOFTCAP: tl.constexpr,
    IS_FORWARD: tl.constexpr,
    IS_REVERSE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program reads one row of both models' logits twice: to normalize, and to compare."""
    row = tl.program_id(0)
    student = STUDENT + row.to(tl.int64) * student_stride
    teacher = TEACHER + row.to(tl.int64) * vocab_size

    student_max = tl.full([], -1e30, tl.float32)
    teacher_max = tl.full([], -1e30, tl.float32)
    student_sum = tl.full([], 0.0, tl.float32)
    teacher_sum = tl.full([], 0.0, tl.float32)
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        is_id = ids < vocab_size
        x = _load_capped(student, ids, is_id, student_scale, STUDENT_SOFTCAP)
        x = tl.where(is_id, x * student_inverse_temperature, float("-inf"))
        new_max = tl.maximum(student_max, tl.max(x, 0))
        student_sum = student_sum * tl.exp(student_max - new_max) + tl.sum(tl.exp(x - new_max), 0)
        student_max = new_max
        y = _load_capped(teacher, ids, is_id, teacher_scale, TEACHER_SOFTCAP)
        y = tl.where(is_id, y * teacher_inverse_temperature, float("-inf"))
        new_max = tl.maximum(teacher_max, tl.max(y, 0))
        teacher_sum = teacher_sum * tl.exp(teacher_max - new_max) + tl.sum(tl.exp(y - new_max), 0)
        teacher_max = new_max
    student_lse = student_max + tl.log(student_sum)
    teacher_lse = teacher_max + tl.log(teacher_sum)

    reverse_terms = tl.zeros([BLOCK], tl.float32)
    student_terms = tl.zeros([BLOCK], tl.float32)
    teacher_terms = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        is_id = ids < vocab_size
        x = _load_capped(student, ids, is_id, student_scale, STUDENT_SOFTCAP)
        y = _load_capped(teacher, ids, is_id, teacher_scale, TEACHER_SOFTCAP)
        log_p = _normalize(x * student_inverse_temperature, student_lse, is_id)
        log_q = _normalize(y * teacher_inverse_temperature, teacher_lse, is_id)
        reverse_terms += tl.exp(log_p) * (log_p - log_q)
        if IS_FORWARD:
            teacher_terms += tl.exp(log_q) * (log_q - log_p)
        elif not IS_REVERSE:
            log_m = _log_mixture(log_p, log_q, beta)
            student_terms += tl.exp(log_p) * (log_p - log_m)
            teacher_terms += tl.exp(log_q) * (log_q - log_m)

    reverse_kl = tl.sum(reverse_terms, 0)
    student_kl = tl.sum(student_terms, 0)
    teacher_kl = tl.sum(teacher_terms, 0)
    if IS_FORWARD:
        divergence = teacher_kl
    elif IS_REVERSE:
        student_kl = reverse_kl
        divergence = reverse_kl
    else:
        divergence = beta * teacher_kl + (1 - beta) * student_kl
    rows = tl.num_programs(0)
    tl.store(STATISTICS + row, divergence)
    tl.store(STATISTICS + rows + row, reverse_kl)
    tl.store(STATISTICS + 2 * rows + row, student_kl)
    tl.store(STATISTICS + 3 * rows + row, student_lse)
    tl.store(STATISTICS + 4 * rows + row, teacher_lse)


@triton.jit
def _divergence_backward_kernel(
    STUDENT: tl.tensor,
    TEACHER: tl.tensor,
    STATISTICS: tl.tensor,
    D_DIVERGENCE: tl.tensor,
    student_stride: tl.tensor,
    vocab_size: tl.tensor,
    beta: tl.tensor,
    student_scale: tl.tensor,
    teacher_scale: tl.tensor,
    student_inverse_temperature: tl.tensor,
    teacher_inverse_temperature: tl.tensor,
    STUDENT_SOFTCAP: tl.constexpr,
    TEACHER_SOFTCAP: tl.constexpr,
    IS_FORWARD: tl.constexpr,
    IS_REVERSE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program overwrites one block of the teacher's logits with the gradient of the student's."""
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    student = STUDENT + row.to(tl.int64) * student_stride
    teacher = TEACHER + row.to(tl.int64) * vocab_size
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_id = ids < vocab_size
    x = _load_capped(student, ids, is_id, student_scale, STUDENT_SOFTCAP)
    y = _load_capped(teacher, ids, is_id, teacher_scale, TEACHER_SOFTCAP)
    student_kl = tl.load(STATISTICS + 2 * rows + row)
    log_p = _normalize(x * student_inverse_temperature, tl.load(STATISTICS + 3 * rows + row), is_id)
    log_q = _normalize(y * teacher_inverse_temperature, tl.load(STATISTICS + 4 * rows + row), is_id)

    if IS_FORWARD:
        d_logits = tl.exp(log_p) - tl.exp(log_q)
    elif IS_REVERSE:
        d_logits = tl.exp(log_p) * (log_p - log_q - student_kl)
    else:
        log_m = _log_mixture(log_p, log_q, beta)
        d_logits = (1 - beta) * tl.exp(log_p) * (log_p - log_m - student_kl)
    d_logits *= tl.load(D_DIVERGENCE + row) * (student_scale * student_inverse_temperature)
    if STUDENT_SOFTCAP > 0:
        d_logits *= 1 - x * x / (STUDENT_SOFTCAP * STUDENT_SOFTCAP)
    tl.store(teacher + ids, d_logits, mask=is_id)


def _list_kernel_arguments(
    student: Tensor, teacher: Tensor, divergence: Divergence
) -> dict[str, float]:
    return {
        "student_stride": student.stride(0),
        "vocab_size": teacher.shape[1],
        "beta": float(divergence.beta),
        "student_scale": float(divergence.student.scale),
        "teacher_scale": float(divergence.teacher.scale),
        "student_inverse_temperature": 1 / divergence.student.temperature,
        "teacher_inverse_temperature": 1 / divergence.teacher.temperature,
        "STUDENT_SOFTCAP": divergence.student.softcap,
        "TEACHER_SOFTCAP": divergence.teacher.softcap,
        "IS_FORWARD": divergence.beta == 0,
        "IS_REVERSE": divergence.beta == 1,
        "BLOCK": BLOCK_SIZE,
    }


def forward_triton(student: Tensor, teacher: Tensor, divergence: Divergence) -> Tensor:
    """Returns the statistics of two models' logits. The student's may have further columns."""
    rows = len(student)
    statistics = student.new_empty(NUM_STATISTICS, rows, dtype=torch.float32)
    arguments = _list_kernel_arguments(student, teacher, divergence)
    _divergence_kernel[(rows,)](student, teacher, statistics, **arguments)
    return statistics


def backward_triton(
    student: Tensor, teacher: Tensor, divergence: Divergence, statistics: Tensor, d_output: Tensor
) -> Tensor:
    """Overwrites the teacher's logits with the gradient of the student's, and returns them."""
    rows, vocab_size = teacher.shape
    grid = (rows, triton.cdiv(vocab_size, BLOCK_SIZE))
    arguments = _list_kernel_arguments(student, teacher, divergence)
    d_output = d_output.contiguous()
    _divergence_backward_kernel[grid](student, teacher, statistics, d_output, **arguments)
    return teacher


def _mix(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))


def _compute_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)


def _compute_logprobs(logits: Tensor, transform: LogitTransform) -> Tensor:
    return transform.apply(logits).float().log_softmax(1).clamp(min=MIN_LOGPROB.value)


def forward_torch(student: Tensor, teacher: Tensor, divergence: Divergence) -> Tensor:
    """It is differentiable. It leaves out the log-sum-exps, which only the kernel needs."""
    beta = divergence.beta
    log_p = _compute_logprobs(student[:, : teacher.shape[1]], divergence.student)
    log_q = _compute_logprobs(teacher, divergence.teacher)
    reverse_kl = _compute_kl(log_p, log_q)
    if beta == 0:
        return torch.stack((_compute_kl(log_q, log_p), reverse_kl, torch.zeros_like(reverse_kl)))
    if beta == 1:
        return torch.stack((reverse_kl, reverse_kl, reverse_kl))
    log_m = _mix(log_p, log_q, beta)
    student_kl = _compute_kl(log_p, log_m)
    result = beta * _compute_kl(log_q, log_m) + (1 - beta) * student_kl
    return torch.stack((result, reverse_kl, student_kl))


def backward_torch(
    student: Tensor, teacher: Tensor, divergence: Divergence, statistics: Tensor, d_output: Tensor
) -> Tensor:
    beta = divergence.beta
    scale, softcap, temperature = divergence.student
    student = student[:, : teacher.shape[1]]
    log_p = _compute_logprobs(student, divergence.student)
    log_q = _compute_logprobs(teacher, divergence.teacher)
    factor = d_output[:, None] * (scale / temperature)
    if beta == 0:
        d_logits = log_p.exp_().sub_(log_q.exp_())
    else:
        if beta < 1:
            log_q = _mix(log_p, log_q, beta)
            factor = factor * (1 - beta)
        centered = log_q.neg_().add_(log_p).sub_(statistics[2, :, None])
        d_logits = log_p.exp_().mul_(centered)
    if softcap:
        d_logits *= 1 - (student.float() * (scale / softcap)).tanh_().square_()
    return d_logits.mul_(factor)


def _list_chunks(hidden: Tensor) -> Iterator[slice]:
    size = GPU_CHUNK if hidden.is_cuda else CPU_CHUNK
    return (slice(start, start + size) for start in range(0, max(1, len(hidden)), size))


class _Options(NamedTuple):
    divergence: Divergence
    teacher: Teacher
    in_fp32: bool
    kept_rows: int
    is_only_loss: bool
    mask: "MaskedSoftmax | None"


class _DivergenceContext(AutogradContext, Protocol):
    options: _Options
    uses_triton: bool
    uses_native: bool
    kept_logits: list[tuple[Tensor, Tensor]]
    # For each chunk, the student's entropy and log-sum-exp, and the divergence's statistics.
    chunk_results: list[tuple[Tensor, Tensor, Tensor]]


def _compute_both_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice, options: _Options
) -> tuple[Tensor, Tensor]:
    student = compute_head_logits(hidden[rows], weight, bias, options.in_fp32)
    return student, options.teacher.compute_logits(rows, len(weight), options.in_fp32)


class _TokenDivergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _DivergenceContext,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: _Options,
    ) -> Tensor:
        transform = options.divergence.student
        ctx.options = options
        ctx.uses_triton = hidden.is_cuda and active_paths().logprobs
        ctx.uses_native = (
            active_paths().logprobs
            and logprobs.can_run_native(weight, transform)
            and not torch.is_autocast_enabled("cpu")
        )
        ctx.kept_logits = []
        ctx.chunk_results = []
        score = logprobs.forward_native if ctx.uses_native else logprobs.forward_torch
        compare = forward_torch
        if ctx.uses_triton:
            score = logprobs.forward_triton
            compare = forward_triton

        results = []
        kept_rows = options.kept_rows
        for rows in _list_chunks(hidden):
            student, teacher = _compute_both_logits(hidden, weight, bias, rows, options)
            target_logprobs, entropy, lse = score(student, targets[rows], transform)
            statistics = compare(student, teacher, options.divergence)
            ctx.chunk_results.append((entropy, lse, statistics))
            results.append([target_logprobs, entropy, statistics[0], statistics[1]])
            if options.mask:
                masked = options.mask.forward(student, targets[rows], transform, ctx.uses_triton)
                results[-1].append(masked)
            kept_rows -= 2 * len(student)
            if kept_rows >= 0:
                ctx.kept_logits.append((student, teacher))
            # This frees the logits before those of the next chunk are allocated.
            del student, teacher

        ctx.save_for_backward(hidden, weight, bias, targets)
        pieces = [piece for row in zip(*results, strict=True) for piece in row]
        return torch.cat(pieces).view(len(results[0]), -1)

    @staticmethod
    def backward(ctx: _DivergenceContext, d_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        options = ctx.options
        # The graph outlives this pass, and must not hold the teacher's head and states that long.
        del ctx.options
        score = logprobs.backward_native if ctx.uses_native else logprobs.backward_torch
        compare = backward_torch
        if ctx.uses_triton:
            score = logprobs.backward_triton
            compare = backward_triton
        d_hidden = []
        d_weight = None
        d_bias = None
        if ctx.needs_input_grad[1]:
            d_weight = torch.zeros_like(weight)
        if ctx.needs_input_grad[2]:
            d_bias = torch.zeros_like(bias, dtype=torch.float32)

        chunks = zip(_list_chunks(hidden), ctx.chunk_results, strict=True)
        for index, (rows, (entropy, lse, statistics)) in enumerate(chunks):
            if ctx.kept_logits:
                student, teacher = ctx.kept_logits.pop(0)
            else:
                student, teacher = _compute_both_logits(hidden, weight, bias, rows, options)
            d_logprobs, d_entropy, d_divergence, *others = d_output[:, rows]
            d_logits = compare(student, teacher, options.divergence, statistics, d_divergence)
            del teacher
            if not options.is_only_loss:
                transform = options.divergence.student
                inputs = (student, targets[rows], entropy, lse)
                if options.mask:
                    gradients = (d_logprobs, d_entropy, others[-1])
                    total = options.mask.backward(
                        index, *inputs, gradients, transform, ctx.uses_triton
                    )
                else:
                    total = score(*inputs, d_logprobs, d_entropy, transform)
                total[:, : d_logits.shape[1]].add_(d_logits)
                d_logits = total
                del inputs, total
            del student

            d_logits = d_logits.to(weight.dtype)
            ids = slice(d_logits.shape[1])
            d_hidden.append(matmul(d_logits, weight[ids]))
            if d_weight is not None:
                add_matmul(d_weight[ids], d_logits.T, hidden[rows])
            if d_bias is not None:
                d_bias[ids].add_(d_logits.sum(0, dtype=torch.float32))
            del d_logits
        return torch.cat(d_hidden), d_weight, d_bias, None, None


def token_divergence(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    teacher: Teacher,
    beta: float,
    is_only_loss: bool = False,
    mask: "MaskedSoftmax | None" = None,
) -> Tensor:
    """Applies both models' heads and compares them, without ever holding all the logits.

    Args:
        hidden: The student's last hidden states, [tokens, hidden_size].
        head: The student's head.
        targets: [tokens]. The ids whose log-probabilities are wanted.
        teacher: The teacher's states of the same tokens. It gets no gradient.
        beta: 0 for the forward KL, 1 for the reverse KL, or a value between.
        is_only_loss: If True, only the divergence has a gradient, which saves work.
        mask: If given, a fifth row has the log-probabilities within each token's sampling mask.

    Returns:
        [4, tokens] in fp32: the student's log-probabilities and entropies, the divergence, and the
        reverse KL. The reverse KL never has a gradient.
    """
    kept_rows = head.kept_rows if torch.is_grad_enabled() and active_paths().kept_logits else 0
    divergence = Divergence(beta, head.transform, teacher.transform)
    options = _Options(divergence, teacher, head.in_fp32, kept_rows, is_only_loss, mask)
    hidden = hidden.to(head.weight.dtype)
    return _TokenDivergence.apply(hidden, head.weight, head.bias, targets.contiguous(), options)
