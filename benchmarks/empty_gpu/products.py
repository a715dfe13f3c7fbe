"""The floating-point operations of matrix products: 2 for each multiplication that is added.

Nothing else is counted, since other kernels wait for memory. Padding within tiles is left out, and
attention counts only the keys that a query can see without a window.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from counters import read_upload
from torch import Tensor
from torch.utils.flop_counter import flop_registry

Arguments = Mapping[str, Any]


def count_visible_pairs(query_offsets: Tensor, key_offsets: Tensor) -> int:
    """The queries of a segment are the last of its keys."""
    queries = read_upload(query_offsets).long().diff()
    keys = read_upload(key_offsets).long().diff()
    return int((queries * keys - queries * (queries - 1) // 2).sum())


def _attention(q: Tensor, pairs: int, products: int) -> int:
    return 2 * products * pairs * q.shape[1] * q.shape[2]


def count_operator(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Returns the operations of one of torch's operators, mostly by torch's own formulas."""
    aten = torch.ops.aten
    packet = operator.overloadpacket
    if packet is aten._flash_attention_forward and args[3] is not None:
        return _attention(args[0], count_visible_pairs(*args[3:5]), products=2)
    if packet is aten._flash_attention_backward and args[6] is not None:
        return _attention(args[1], count_visible_pairs(*args[6:8]), products=5)
    if packet in (aten.mm, aten.bmm, aten._grouped_mm):
        left, right = args[:2]
        return 2 * left.numel() * right.shape[-1]
    if packet in (aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_):
        left, right = args[1:3]
        return 2 * left.numel() * right.shape[-1]
    if packet in flop_registry:
        return flop_registry[packet](*args, **kwargs, out_val=result)
    return 0


def _query_tiles(arguments: Arguments) -> int:
    pairs = count_visible_pairs(arguments["QUERY_OFFSETS"], arguments["KEY_OFFSETS"])
    return _attention(arguments["Q"], pairs, products=2 if arguments["GRAD"] is None else 3)


def _key_tiles(arguments: Arguments) -> int:
    ends = read_upload(arguments["KEY_ENDS"])
    pairs = int((ends - torch.arange(len(ends))).clamp(min=0).sum())
    return _attention(arguments["Q"], pairs, products=4)


def _rows_times_matrix(rows: str) -> Callable[[Arguments], int]:
    return lambda arguments: 2 * len(arguments[rows]) * arguments["N"] * arguments["K"]


def _delta_products(arguments: Arguments, tokens: int, state: int, keys: int, values: int) -> int:
    """The last three count products with a state, and within a chunk over keys and over values."""
    key_dim = arguments["DK"]
    value_dim = arguments["DV"]
    within_chunk = arguments["CHUNK"] * (keys * key_dim + values * value_dim)
    return 2 * tokens * arguments["HEADS"] * (state * key_dim * value_dim + within_chunk)


def _count_level_tokens(arguments: Arguments) -> int:
    count = arguments["grid"][0] // math.ceil(arguments["DV"] / arguments["BLOCK"])
    nodes = read_upload(arguments["NODES"])[arguments["first_node"] :][:count]
    return int((nodes[:, 1] - nodes[:, 0]).sum())


def _delta_prepare(arguments: Arguments) -> int:
    tokens = len(arguments["QKV"])
    chunk = arguments["CHUNK"]
    is_delta = arguments["IS_DELTA"]
    inverse = 2 * tokens * arguments["HEADS"] * 2 * (int(math.log2(chunk)) - 1) * chunk**2
    pairs = _delta_products(arguments, tokens, state=0, keys=1 + is_delta, values=0)
    return pairs + is_delta * inverse


def _delta_scan(arguments: Arguments) -> int:
    reads = arguments["IS_DELTA"] + (arguments["CHUNK_STATES"] is None)
    tokens = _count_level_tokens(arguments)
    return _delta_products(arguments, tokens, state=1 + reads, keys=0, values=reads)


def _delta_reverse_scan(arguments: Arguments) -> int:
    reads = 1 + arguments["IS_DELTA"]
    tokens = _count_level_tokens(arguments)
    return _delta_products(arguments, tokens, state=1 + reads, keys=0, values=reads)


def _delta_gradient(arguments: Arguments) -> int:
    reads = 1 + arguments["IS_DELTA"]
    tokens = len(arguments["QKV"])
    return _delta_products(arguments, tokens, state=1 + reads, keys=1 + 2 * reads, values=reads)


# A Triton kernel that calls `tl.dot` and is missing here is named below the table.
TRITON_FORMULAS: dict[str, Callable[[Arguments], int]] = {
    "_query_tile_kernel": _query_tiles,
    "_key_tile_kernel": _key_tiles,
    "_delta_prepare_kernel": _delta_prepare,
    "_delta_scan_kernel": _delta_scan,
    "_delta_reverse_scan_kernel": _delta_reverse_scan,
    "_delta_gradient_kernel": _delta_gradient,
    "_grouped_matmul_kernel": _rows_times_matrix("OUT"),
    "_weight_gradient_kernel": _rows_times_matrix("X"),
    # These are the last two under their names in commit 1555cde.
    "_multiply": _rows_times_matrix("X"),
    "_sum_outer_products": _rows_times_matrix("A"),
}
