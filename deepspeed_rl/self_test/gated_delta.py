"""Probes of the kernels for gated delta and Mamba-2 layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed_rl.kernels.delta_chunks import CHUNK_SIZE
from deepspeed_rl.kernels.delta_mixer import convolve_prefix_tree, mix_prefill, scan_prefix_tree
from deepspeed_rl.kernels.delta_step import delta_step
from deepspeed_rl.self_test.probe import Inputs, Probe

# The kernels round the intermediate results of each chunk to the model's dtype.
CHUNK_TOLERANCE_FACTOR = 2.0


class GatedDeltaShape(NamedTuple):
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    is_delta: bool = True  # False for Mamba-2


def _draw_tokens(inputs: Inputs, shape: GatedDeltaShape, tokens: int) -> list[Tensor]:
    q = inputs.normal(tokens, shape.key_heads, shape.key_dim)
    k = inputs.normal(tokens, shape.key_heads, shape.key_dim)
    v = inputs.normal(tokens, shape.heads, shape.value_dim)
    log_decay = inputs.upload(-0.1 * inputs.draw(tokens, shape.heads).abs(), torch.float32)
    beta = inputs.cast(inputs.draw(tokens, shape.heads).sigmoid())
    if not shape.is_delta:
        # Mamba-2's time step is in fp32, and another dtype would compile other kernels.
        beta = beta.float()
    return [q, k, v, log_decay, beta]


def _draw_states(inputs: Inputs, shape: GatedDeltaShape, count: int) -> Tensor:
    states = inputs.draw(count, shape.heads, shape.key_dim, shape.value_dim)
    return inputs.upload(states, torch.float32)


def _run_step(inputs: Inputs, shape: GatedDeltaShape) -> list[Tensor]:
    state_slots = [3, 0, 1]
    states = _draw_states(inputs, shape, 4)
    token_inputs = _draw_tokens(inputs, shape, len(state_slots))
    out = delta_step(*token_inputs, states, inputs.upload(state_slots))
    return [out, states]


def _run_chunks(inputs: Inputs, shape: GatedDeltaShape, with_gradients: bool) -> list[Tensor]:
    """Runs three segments as a prefill, and as a tree in which two branch off the first."""
    offsets = [0, CHUNK_SIZE + 9, CHUNK_SIZE + 11, CHUNK_SIZE + 16]
    q, k, v, g, beta = _draw_tokens(inputs, shape, offsets[-1])
    qkv = torch.cat([x.flatten(1) for x in (q, k, v)], 1)
    conv_weight = inputs.cast(0.5 * inputs.draw(qkv.shape[1], shape.taps))
    leaves = [qkv, conv_weight, g, beta]
    key_shape = (shape.key_heads, shape.key_dim)

    results = []
    bias = None
    if shape.is_delta:
        caches = [inputs.normal(4, shape.taps - 1, qkv.shape[1]), _draw_states(inputs, shape, 4)]
        slots = torch.tensor([offsets, [3, 1, 2, -1]], device="cpu")
        results = [mix_prefill(*leaves, slots, *key_shape, *caches), *caches]
    else:
        bias = inputs.normal(qkv.shape[1])
        leaves.append(bias)

    def run_tree() -> Tensor:
        tree = torch.tensor([offsets, [-1, CHUNK_SIZE + 2, CHUNK_SIZE + 2, -1]], device="cpu")
        convolved = convolve_prefix_tree(qkv, conv_weight, bias, tree)
        return scan_prefix_tree(convolved, g, beta, tree, *key_shape, shape.is_delta)

    return results + inputs.run(run_tree, leaves, with_gradients)


def create_step_probe(shape: GatedDeltaShape, dtype: torch.dtype) -> Probe:
    return Probe("gated_delta_step", _run_step, (shape,), dtype)


def create_chunk_probe(shape: GatedDeltaShape, dtype: torch.dtype, with_gradients: bool) -> Probe:
    arguments = (shape, with_gradients)
    return Probe(
        "gated_delta_chunks", _run_chunks, arguments, dtype, tolerance_factor=CHUNK_TOLERANCE_FACTOR
    )
