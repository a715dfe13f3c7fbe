"""Runs any mixer, which is a module that carries state from token to token, on packed tokens.

The mixer's own code runs on padded rows, with an object that imitates transformers' cache.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from deepspeed_rl.kernels.gather import gather_rows
from deepspeed_rl.kernels.padding import batch_by_length, pad_rows, upload
from deepspeed_rl.kernels.states import store_states
from deepspeed_rl.model.forward_context import (
    ForwardContext,
    LayerState,
    PatchedModule,
    replace_forward,
    set_layer_state,
)
from deepspeed_rl.model.layouts import DecodeLayout, HostMetadata, Ints
from deepspeed_rl.model.spec import Mixer, StateKey
from deepspeed_rl.model.structure import find_cache_argument

# This bounds a batch, because a mixer's PyTorch code may hold a whole state for each token.
MAX_BATCH_TOKENS = 4096


@dataclass(eq=False)
class MixerState(LayerState):
    """The state of a mixer."""

    context: ForwardContext
    mixer: Mixer
    # `attach_caches` adds a tensor for each of the mixer's states, with a row for each state slot.
    caches: dict[StateKey, Tensor] = field(default_factory=dict)


class _StateCache:
    """Imitates transformers' cache, and also the one layer of it that a mixer asks for."""

    record_past = False

    def __init__(self, states: dict[StateKey, Tensor]) -> None:
        self.states = states
        self._has_previous_state = bool(states)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", state_idx))

    def update_conv_state(
        self,
        conv_states: Tensor,
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **_: object,
    ) -> Tensor:
        """Returns the stored inputs of the convolution, if any, followed by the new ones."""
        previous = self.states.get(("conv", state_idx))
        if previous is None:
            size = conv_kernel_size or conv_states.shape[-1]
            previous = conv_states.new_zeros(*conv_states.shape[:-1], size)
        inputs = torch.cat((previous, conv_states), -1)
        self.states["conv", state_idx] = inputs[..., -previous.shape[-1] :]
        if self._has_previous_state:
            return inputs
        return conv_states

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: object
    ) -> Tensor:
        self.states["recurrent", state_idx] = recurrent_states
        return recurrent_states

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass

    # The rest is for older releases of transformers, which read `cache.layers[i].conv_states[0]`.

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        return self._has_previous_state

    def __getitem__(self, layer_idx: int) -> "_StateCache":
        return self

    @property
    def layers(self) -> "_StateCache":
        return self

    @property
    def conv_states(self) -> dict[int, Tensor]:
        return {index: state for (kind, index), state in self.states.items() if kind == "conv"}

    @property
    def recurrent_states(self) -> dict[int, Tensor]:
        return {index: state for (kind, index), state in self.states.items() if kind == "recurrent"}


def describe_mixer(module: nn.Module, hidden_states: Tensor) -> Mixer | None:
    """Runs a module alone on its input, to find out which states it keeps.

    Returns None if it keeps no state, or if it needs more than that input and its state.
    """
    cache_argument = find_cache_argument(module) or ""
    cache = _StateCache({})
    try:
        output = type(module).forward(module, hidden_states, **{cache_argument: cache})
    except (AttributeError, TypeError):
        return None
    if not cache.states or not isinstance(output, Tensor):
        return None

    def run_from_state(recurrent_value: float) -> Tensor:
        states = {}
        for (kind, index), state in cache.states.items():
            value = recurrent_value if kind == "recurrent" else 0
            states[kind, index] = torch.full_like(state, value)
        return type(module).forward(module, hidden_states, **{cache_argument: _StateCache(states)})

    ignores_state = False
    if cache.recurrent_states and not hidden_states.is_meta:
        ignores_state = run_from_state(0).equal(run_from_state(1))
    shapes = {key: (tuple(state.shape[1:]), state.dtype) for key, state in cache.states.items()}
    return Mixer(shapes, cache_argument, ignores_state)


def patch_mixer(module: nn.Module, mixer: Mixer, context: ForwardContext) -> None:
    set_layer_state(module, MixerState(context, mixer))
    replace_forward(module, forward_mixer)


def forward_mixer(
    module: PatchedModule[MixerState], hidden_states: Tensor, *_: object, **__: object
) -> Tensor:
    """Maps [1, tokens, hidden_size] to the same shape."""
    layout = module.layer_state.context.layout
    if isinstance(layout, DecodeLayout):
        assert layout.state_slots is not None
        rows = hidden_states.transpose(0, 1)
        return _advance_states(module, rows, layout.state_slots).transpose(0, 1)
    return _forward_varlen(module, hidden_states[0], layout.host)[None]


def _advance_states(module: PatchedModule[MixerState], rows: Tensor, state_slots: Tensor) -> Tensor:
    """Runs [rows, tokens, hidden_size] from the states in `state_slots`, and updates those."""
    state = module.layer_state
    cache = _StateCache(
        {key: tensor.index_select(0, state_slots) for key, tensor in state.caches.items()}
    )
    output = type(module).forward(module, rows, **{state.mixer.cache_argument: cache})
    new_states = [cache.states[key] for key in state.caches]
    store_states(list(state.caches.values()), state_slots, new_states)
    return output


class _PaddedBatch(NamedTuple):
    """Chunks that the mixer runs together, one in each row."""

    token_indices: Tensor  # [rows, length], into the pass
    # The flat indices of the chunks' own tokens, without repeated prefixes and padding.
    output_indices: Tensor
    state_slots: Tensor  # [rows] in prefill, and empty in training
    has_prefix: bool  # True if any chunk continues a sequence.


def _group_by_exact_length(lengths: list[int]) -> list[list[int]]:
    chunks_by_length = defaultdict(list)
    for chunk, length in enumerate(lengths):
        chunks_by_length[length].append(chunk)
    groups = []
    for length, chunks in chunks_by_length.items():
        size = max(1, MAX_BATCH_TOKENS // length)
        groups += [chunks[start : start + size] for start in range(0, len(chunks), size)]
    return groups


def _build_batch(host: HostMetadata, rows: list[Ints], chunks: list[int]) -> _PaddedBatch:
    """Pads `rows[chunk]` for each of the chunks."""
    token_indices = pad_rows([rows[chunk] for chunk in chunks], rows[chunks[0]][0])
    output_indices = []
    for row_index, chunk in enumerate(chunks):
        end = row_index * token_indices.shape[1] + len(rows[chunk])
        output_indices.append(np.arange(end - host.query_lengths[chunk], end))
    state_slots = [host.state_slots[chunk] for chunk in chunks] if host.state_slots else []
    has_prefix = any(len(host.kv_indices[chunk]) > host.query_lengths[chunk] for chunk in chunks)
    return _PaddedBatch(
        upload(token_indices, host.device),
        upload(np.concatenate(output_indices), host.device),
        upload(state_slots, host.device),
        has_prefix,
    )


def _build_batches(host: HostMetadata) -> tuple[list[_PaddedBatch], Tensor]:
    """Returns the batches, and the permutation that puts their outputs in the order of the pass."""
    query_indices = host.list_query_indices()
    if host.state_slots:
        # A stored state must be the one at the end of its chunk, so prefill cannot pad.
        rows = query_indices
        groups = _group_by_exact_length(host.query_lengths)
    else:
        # Training stores no states, so each row repeats its chunk's prefix.
        rows = list(host.kv_indices)
        groups = batch_by_length([len(row) for row in rows], MAX_BATCH_TOKENS)
    batches = [_build_batch(host, rows, chunks) for chunks in groups]
    output_tokens = [query_indices[chunk] for chunks in groups for chunk in chunks]
    inverse_order = np.argsort(np.concatenate(output_tokens))
    return batches, upload(inverse_order, host.device)


# The shapes differ from pass to pass, so this is not compiled.
@torch.compiler.disable
def _forward_varlen(
    module: PatchedModule[MixerState], hidden_states: Tensor, host: HostMetadata
) -> Tensor:
    def forward_batch(hidden_states: Tensor, batch: _PaddedBatch) -> Tensor:
        rows = gather_rows(hidden_states, batch.token_indices.flatten())
        rows = rows.unflatten(0, batch.token_indices.shape)
        if host.state_slots:
            steps = [rows]
            if module.layer_state.mixer.ignores_state_in_prefill and batch.has_prefix:
                steps = list(rows.split(1, 1))
            outputs = [_advance_states(module, step, batch.state_slots) for step in steps]
            output = torch.cat(outputs, 1)
        else:
            output = type(module).forward(module, rows)
        return output.flatten(0, 1).index_select(0, batch.output_indices)

    batches, inverse_order = host.get_or_compute(_build_batches)
    # With checkpointing, the repeated prefixes take no memory until the backward pass.
    outputs = [
        checkpoint(
            forward_batch, hidden_states, batch, use_reentrant=False, preserve_rng_state=False
        )
        for batch in batches
    ]
    return torch.cat(outputs).index_select(0, inverse_order)
