"""Grouped matrix products for mixtures of experts: each row is multiplied by its expert's weight.

The rows are sorted by expert. The kernels read the offsets on the device, so the host never waits.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from deepspeed_rl.kernels.autograd_context import AutogradContext
from deepspeed_rl.kernels.linear import linear
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.kernels.tiles import Operands, Tiles, launch_fitted

# Up to this many rows for each expert, on average, reading the weights is what takes the time.
MEMORY_BOUND_ROWS = 32
OPERANDS = Operands(streamed_rows=1, streamed_columns=1)


@triton.jit
def _grouped_matmul_kernel(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    OFFSETS: tl.tensor,
    ORDER: tl.tensor,
    OUT: tl.tensor,
    TOP_K: tl.constexpr,
    IS_GATED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    M_TILE: tl.constexpr,
    N_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
) -> None:
    """A program has one expert, a tile of its output features, and all its rows."""
    n = tl.program_id(0) * N_TILE + tl.arange(0, N_TILE)
    expert = tl.program_id(1)
    features = n
    if IS_GATED:
        # Each gate gets the column next to its up projection, so one thread holds both.
        features = n // 2 + n % 2 * (N // 2)
    weight_rows = WEIGHT + expert.to(tl.int64) * EXPERT_STRIDE + features * N_STRIDE
    end = tl.load(OFFSETS + expert + 1)
    for m_start in range(tl.load(OFFSETS + expert), end, M_TILE):
        m = (m_start + tl.arange(0, M_TILE)).to(tl.int64)
        x_rows = m
        if ORDER is not None:
            x_rows = tl.load(ORDER + m, mask=m < end, other=0) // TOP_K
        acc = tl.zeros([M_TILE, N_TILE], tl.float32)
        for k_start in range(0, K, K_TILE):
            k = k_start + tl.arange(0, K_TILE)
            x = tl.load(X + x_rows[:, None] * K + k, mask=(m < end)[:, None] & (k < K), other=0.0)
            weight_pointers = weight_rows[None, :] + k[:, None] * K_STRIDE
            weight = tl.load(weight_pointers, mask=(k < K)[:, None] & (n < N), other=0.0)
            acc += tl.dot(x, weight, input_precision="ieee")
        if IS_GATED:
            # Training keeps the product in the model's dtype, so it is rounded here too.
            rounded = acc.to(OUT.dtype.element_ty).to(tl.float32)
            gate, up = tl.split(tl.reshape(rounded, [M_TILE, N_TILE // 2, 2]))
            columns = tl.program_id(0) * (N_TILE // 2) + tl.arange(0, N_TILE // 2)
            is_stored = (m < end)[:, None] & (columns < N // 2)
            activations = gate * tl.sigmoid(gate) * up
            tl.store(OUT + m[:, None] * (N // 2) + columns, activations, mask=is_stored)
        else:
            tl.store(OUT + m[:, None] * N + n, acc, mask=(m < end)[:, None] & (n < N))


@triton.jit
def _weight_gradient_kernel(
    D_OUT: tl.tensor,
    X: tl.tensor,
    OFFSETS: tl.tensor,
    D_WEIGHT: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    M_TILE: tl.constexpr,
    N_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
) -> None:
    """A program sums one tile of one expert's gradient over all the expert's rows."""
    k = tl.program_id(0) * K_TILE + tl.arange(0, K_TILE)
    n = tl.program_id(1) * N_TILE + tl.arange(0, N_TILE)
    expert = tl.program_id(2)
    acc = tl.zeros([N_TILE, K_TILE], tl.float32)
    end = tl.load(OFFSETS + expert + 1)
    for m_start in range(tl.load(OFFSETS + expert), end, M_TILE):
        m = (m_start + tl.arange(0, M_TILE)).to(tl.int64)
        d_out = tl.load(D_OUT + m[:, None] * N + n, mask=(m < end)[:, None] & (n < N), other=0.0)
        x = tl.load(X + m[:, None] * K + k, mask=(m < end)[:, None] & (k < K), other=0.0)
        acc += tl.dot(tl.trans(d_out), x, input_precision="ieee")
    d_weight = D_WEIGHT + (expert.to(tl.int64) * N + n[:, None]) * K + k
    tl.store(d_weight, acc, mask=(n < N)[:, None] & (k < K))


def _allocate_product(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    order: Tensor | None = None,
    rows: Tensor | None = None,
    is_gated: bool = False,
) -> Tensor:
    num_rows = x.shape[0] if order is None else order.shape[0]
    return x.new_empty(num_rows, weight.shape[1] // 2 if is_gated else weight.shape[1])


def _gather_tokens(x: Tensor, order: Tensor | None, rows: Tensor | None) -> Tensor:
    """Returns the input of each row."""
    if order is None or rows is None:
        return x
    return x.index_select(0, order // rows.shape[1])


def multiply_triton(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    order: Tensor | None = None,
    rows: Tensor | None = None,
    is_gated: bool = False,
) -> Tensor:
    experts, out_features, in_features = weight.shape
    x = x.contiguous()
    out = _allocate_product(x, weight, offsets, order, rows, is_gated)
    depth = 128 // x.element_size()
    if len(out) <= MEMORY_BOUND_ROWS * experts:
        preferred = Tiles(rows=32, columns=64, depth=2 * depth, stages=3)
        warps = 4
    else:
        preferred = Tiles(rows=128, columns=128, depth=depth, stages=3)
        warps = 8

    def launch(tiles: Tiles) -> None:
        grid = (triton.cdiv(out_features, tiles.columns), experts)
        _grouped_matmul_kernel[grid](
            x,
            weight,
            offsets,
            order,
            out,
            TOP_K=1 if rows is None else rows.shape[1],
            IS_GATED=is_gated,
            N=out_features,
            K=in_features,
            EXPERT_STRIDE=weight.stride(0),
            N_STRIDE=weight.stride(1),
            K_STRIDE=weight.stride(2),
            M_TILE=tiles.rows,
            N_TILE=tiles.columns,
            K_TILE=tiles.depth,
            num_warps=warps,
            num_stages=tiles.stages,
        )

    launch_fitted(launch, preferred, OPERANDS, x)
    return out


def multiply_torch(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    order: Tensor | None = None,
    rows: Tensor | None = None,
    is_gated: bool = False,
) -> Tensor:
    apply_linear = linear if x.is_cpu else F.linear
    x = _gather_tokens(x, order, rows)
    *inputs_by_expert, unused_rows = x.tensor_split(offsets[1:].tolist())
    outputs = []
    for inputs, expert_weight in zip(inputs_by_expert, weight, strict=True):
        if len(inputs):
            outputs.append(apply_linear(inputs, expert_weight, None))
    outputs.append(x.new_empty(len(unused_rows), weight.shape[1]))
    out = torch.cat(outputs)
    if not is_gated:
        return out
    gate, up = out.chunk(2, 1)
    return F.silu(gate) * up


def weight_gradient_triton(d_out: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    experts = len(offsets) - 1
    out_features = d_out.shape[1]
    in_features = x.shape[1]
    d_weight = d_out.new_empty(experts, out_features, in_features)
    d_out = d_out.contiguous()
    x = x.contiguous()

    def launch(tiles: Tiles) -> None:
        in_tiles = triton.cdiv(in_features, tiles.columns)
        out_tiles = triton.cdiv(out_features, tiles.rows)
        _weight_gradient_kernel[(in_tiles, out_tiles, experts)](
            d_out,
            x,
            offsets,
            d_weight,
            N=out_features,
            K=in_features,
            M_TILE=tiles.depth,
            N_TILE=tiles.rows,
            K_TILE=tiles.columns,
            num_warps=8,
            num_stages=tiles.stages,
        )

    preferred = Tiles(rows=128, columns=128, depth=128 // d_out.element_size(), stages=3)
    launch_fitted(launch, preferred, OPERANDS, d_out)
    return d_weight


def weight_gradient_torch(d_out: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    row_counts = offsets.diff().tolist()
    d_weight = d_out.new_empty(len(row_counts), d_out.shape[1], x.shape[1])
    by_expert = zip(d_out.split(row_counts), x.split(row_counts), d_weight, strict=True)
    for expert_d_out, expert_x, expert_d_weight in by_expert:
        torch.mm(expert_d_out.T, expert_x, out=expert_d_weight)
    return d_weight


def uses_triton(x: Tensor) -> bool:
    return x.is_cuda and active_paths().experts


@torch.library.custom_op("deepspeed_rl::expert_product", mutates_args=())
def expert_product(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    order: Tensor | None = None,
    rows: Tensor | None = None,
    is_gated: bool = False,
) -> Tensor:
    """Multiplies each row by the weight of its expert. It is differentiable, unless it is gated.

    Args:
        x: [rows, in_features], sorted by expert. With `order`, it is [tokens, in_features].
        weight: [experts, out_features, in_features], with any strides.
        offsets: [experts + 1]. Expert e has the rows from `offsets[e]` up to `offsets[e + 1]`.
        order, rows: Those of `SortedChoices`. With both, each row reads its token in place.
        is_gated: If True, the result is the SiLU of the product's first half times its second.

    Returns:
        [rows, out_features], or half as wide if gated. Rows after the last offset are undefined.
    """
    multiply = multiply_triton if uses_triton(x) else multiply_torch
    return multiply(x, weight, offsets, order, rows, is_gated)


@torch.library.custom_op("deepspeed_rl::expert_gradient", mutates_args=())
def _weight_gradient(d_out: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    if uses_triton(d_out):
        return weight_gradient_triton(d_out, x, offsets)
    return weight_gradient_torch(d_out, x, offsets)


expert_product.register_fake(_allocate_product)


@_weight_gradient.register_fake
def _weight_gradient_fake(d_out: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return d_out.new_empty(offsets.shape[0] - 1, d_out.shape[1], x.shape[1])


def _save_inputs(ctx: AutogradContext, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    *tensors, is_gated = inputs
    assert not is_gated, "a gated product has no gradient"
    ctx.save_for_backward(*tensors)


def _backward(ctx: AutogradContext, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, offsets, order, rows = ctx.saved_tensors
    d_x = None
    d_weight = None
    if ctx.needs_input_grad[0]:
        d_x = expert_product(d_out, weight.mT, offsets)
        if rows is not None:
            # Unlike atomic additions, this sums a token's rows in the same order in every run.
            d_x = d_x.index_select(0, rows.flatten()).unflatten(0, rows.shape).sum(1)
    if ctx.needs_input_grad[1]:
        d_weight = _weight_gradient(d_out, _gather_tokens(x, order, rows), offsets)
    return d_x, d_weight, None, None, None, None


expert_product.register_autograd(_backward, setup_context=_save_inputs)
