"""Sorts the choices of a router by expert, for the grouped products.

A choice is one of a token's `top_k` experts. Choice c belongs to the token `c // top_k`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels.selection import active_paths

SMALL_BLOCK = 1024
LARGE_BLOCK = 4096
# The kernel compares every choice with every expert. Beyond this, a radix sort does less work.
MAX_COMPARISONS = 2**25


class SortedChoices(NamedTuple):
    """Each choice has a row. Rows are sorted by expert, and those of one expert by token."""

    experts: Tensor  # [tokens, top_k]: a contiguous copy of the router's choices.
    rows: Tensor  # [tokens, top_k]: the row of each choice.
    order: Tensor  # [rows]: the choice of each row.
    # [local experts + 1]: each expert's first row. The rows of other ranks' experts come last.
    offsets: Tensor


@triton.jit
def _load_experts(
    CHOSEN: tl.tensor,
    choices: tl.tensor,
    num_choices: tl.tensor,
    TOP_K: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns -1 after the last choice."""
    pointers = CHOSEN + (choices // TOP_K).to(tl.int64) * TOKEN_STRIDE + choices % TOP_K
    return tl.load(pointers, mask=choices < num_choices, other=-1).to(tl.int32)


@triton.jit(do_not_specialize=["num_choices"])
def _sort_choices_kernel(
    CHOSEN: tl.tensor,
    EXPERTS: tl.tensor,
    ROWS: tl.tensor,
    ORDER: tl.tensor,
    OFFSETS: tl.tensor,
    num_choices: tl.tensor,
    FIRST_EXPERT: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program places the choices of one expert, and the last one those of all other ranks."""
    own_index = tl.program_id(0)
    counts = tl.zeros([BLOCK], tl.int32)
    for start in range(0, num_choices, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        indices = _load_experts(CHOSEN, choices, num_choices, TOP_K, TOKEN_STRIDE) - FIRST_EXPERT
        counts += ((indices >= 0) & (indices < own_index)).to(tl.int32)
    next_row = tl.sum(counts)
    tl.store(OFFSETS + own_index, next_row)

    for start in range(0, num_choices, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        experts = _load_experts(CHOSEN, choices, num_choices, TOP_K, TOKEN_STRIDE)
        indices = experts - FIRST_EXPERT
        indices = tl.where((indices >= 0) & (indices < NUM_EXPERTS), indices, NUM_EXPERTS)
        is_own = (indices == own_index) & (choices < num_choices)
        rows = next_row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(EXPERTS + choices, experts, mask=is_own)
        tl.store(ROWS + choices, rows, mask=is_own)
        tl.store(ORDER + rows, choices, mask=is_own)
        next_row += tl.sum(is_own.to(tl.int32))


def _allocate_results(chosen: Tensor, first_expert: int, num_experts: int) -> list[Tensor]:
    shapes = (chosen.shape, chosen.shape, (chosen.numel(),), (num_experts + 1,))
    return [chosen.new_empty(shape, dtype=torch.int64) for shape in shapes]


def sort_triton(chosen: Tensor, first_expert: int, num_experts: int) -> list[Tensor]:
    if chosen.stride(1) != 1:
        chosen = chosen.contiguous()
    results = _allocate_results(chosen, first_expert, num_experts)
    _sort_choices_kernel[(num_experts + 1,)](
        chosen,
        *results,
        chosen.numel(),
        FIRST_EXPERT=first_expert,
        NUM_EXPERTS=num_experts,
        TOP_K=chosen.shape[1],
        TOKEN_STRIDE=chosen.stride(0),
        BLOCK=SMALL_BLOCK if chosen.numel() <= LARGE_BLOCK else LARGE_BLOCK,
        num_warps=8,
    )
    return results


def sort_torch(chosen: Tensor, first_expert: int, num_experts: int) -> list[Tensor]:
    experts = chosen.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    indices = experts.flatten() - first_expert
    indices = indices.masked_fill(indices < 0, num_experts).clamp(max=num_experts)
    sorted_indices, order = indices.int().sort(stable=True)
    boundaries = torch.arange(num_experts + 1, device=chosen.device, dtype=torch.int32)
    offsets = torch.searchsorted(sorted_indices, boundaries)
    rows = torch.empty_like(experts)
    rows.view(-1).scatter_(0, order, torch.arange(len(order), device=chosen.device))
    return [experts, rows, order, offsets]


# The compiler's top-k is a slice of a sorted row. With this tag, it passes that without a copy.
@torch.library.custom_op(
    "deepspeed_rl::sort_choices", mutates_args=(), tags=(torch.Tag.flexible_layout,)
)
def _sort_choices(chosen: Tensor, first_expert: int, num_experts: int) -> list[Tensor]:
    is_small = chosen.numel() * num_experts <= MAX_COMPARISONS
    if chosen.is_cuda and active_paths().experts and is_small:
        return sort_triton(chosen, first_expert, num_experts)
    return sort_torch(chosen, first_expert, num_experts)


_sort_choices.register_fake(_allocate_results)


def sort_choices(chosen: Tensor, first_expert: int, num_experts: int) -> SortedChoices:
    """Sorts the choices, without waiting for the device.

    Args:
        chosen: [tokens, top_k]. The experts that the router has chosen.
        first_expert: The first expert that this rank holds.
        num_experts: How many experts it holds.
    """
    return SortedChoices(*_sort_choices(chosen, first_expert, num_experts))
