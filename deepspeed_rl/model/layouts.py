"""Describes where the tokens of a forward pass are, and which keys each of them attends to.

Training and prefill concatenate chunks of tokens without padding. A chunk is the part of a sequence
that follows a prefix which is computed elsewhere: earlier in the pass, or already in the KV cache.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.varlen_attention import VarlenMetadata

Ints = NDArray[np.int64]
T = TypeVar("T")

# A token id takes the low bits of an integer. The bits above can hold a hash of the token's image
# or routed experts, so that tokens with equal ids but different activations are not shared.
TOKEN_BITS = 22
_TOKEN_ID_MASK = (1 << TOKEN_BITS) - 1


@dataclass(eq=False)
class HostMetadata:
    """The chunks of a `VarlenLayout` in host memory, for layers that build indices of their own."""

    query_lengths: list[int]
    # For each chunk, the indices of its prefix's tokens and then of its own.
    kv_indices: Sequence[Ints]
    device: torch.device
    # In prefill, the slot of each chunk's recurrent state. It is empty in training.
    state_slots: Sequence[int]
    _results: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def num_tokens(self) -> int:
        return sum(self.query_lengths)

    def get_or_compute(self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """Returns `compute(self, *arguments)`, which runs only for the first layer that asks."""
        key = (compute, arguments)
        if key not in self._results:
            self._results[key] = compute(self, *arguments)
        return self._results[key]

    def list_query_indices(self) -> list[Ints]:
        """Returns, for each chunk, the indices of its tokens in the pass."""
        boundaries = np.cumsum(self.query_lengths[:-1], dtype=np.int64)
        return np.split(np.arange(self.num_tokens), boundaries)


class VarlenLayout(NamedTuple):
    """The attention metadata of concatenated chunks, in training or prefill.

    `kv_indices` lists each chunk's keys: those of its prefix, then its own. In training it indexes
    the tokens of this pass. In prefill the new keys are first written to the cache slots in
    `slot_mapping`, and it indexes the cache.
    """

    kv_indices: Tensor
    query_offsets: Tensor  # [chunks + 1]
    key_offsets: Tensor  # [chunks + 1], into `kv_indices`
    # The length of this tensor is the most keys that any chunk has. torch.compile would specialize
    # on an integer that it reaches through a module, but it keeps a tensor's size dynamic.
    max_seqlen_carrier: Tensor
    host: HostMetadata
    # [2, chunks + 1], in the host's memory, where a custom op reads it without waiting for the
    # device. It has the chunks' offsets, and what each continues: in training the last token of
    # its prefix, or -1, and in prefill its state slot.
    segments: Tensor
    slot_mapping: Tensor | None = None  # [tokens], in prefill only
    # Only the backward pass needs these two. `VarlenMetadata` explains them.
    key_ends: Tensor | None = None
    positions: Tensor | None = None
    # The query indices and key indices of each image whose tokens attend in both directions.
    image_blocks: list[tuple[Tensor, Tensor]] | None = None

    @property
    def metadata(self) -> VarlenMetadata:
        max_seqlen = self.max_seqlen_carrier.shape[0]
        return VarlenMetadata(
            self.kv_indices,
            self.query_offsets,
            self.key_offsets,
            max_seqlen,
            self.key_ends,
            self.positions,
        )


class DecodeLayout(NamedTuple):
    """The attention metadata of a decode step, which has one new token for each row."""

    # Token t of row r is in cache slot `kv_indices[kv_starts[r] + t]`.
    kv_indices: Tensor
    kv_starts: Tensor  # [rows]
    positions: Tensor  # [rows], with -1 for an idle row
    # These two describe groups of rows that share a prefix. `decode_attention` explains them.
    prefix_lengths: Tensor | None = None
    prefix_groups: Tensor | None = None
    state_slots: Tensor | None = None  # [rows], with 0 for an idle row


class PackedInputs(NamedTuple):
    """The inputs of one forward pass."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], or [3, tokens] with multimodal rotary embeddings
    layout: VarlenLayout | DecodeLayout
    # With images: the vision tower's outputs, and the indices of the tokens that they replace.
    image_features: list[Tensor] | None = None
    image_token_indices: Tensor | None = None


def pack_chunks(
    chunks: Sequence[Ints],
    kv_indices: Sequence[Ints],
    device: torch.device,
    state_slots: Sequence[int] = (),
) -> PackedInputs:
    """Concatenates chunks of tokens into the inputs of one forward pass.

    Args:
        chunks: The token ids of each chunk.
        kv_indices: For each chunk, the index of every token that it attends to. The chunk's own
            tokens come last.
        device: The model's device.
        state_slots: The slot of each chunk's recurrent state. If they are given, the pass is a
            prefill, and `kv_indices` are slots of the KV cache.
    """
    query_lengths = [len(chunk) for chunk in chunks]
    key_lengths = [len(indices) for indices in kv_indices]
    own_indices = []
    chunk_positions = []
    for length, indices in zip(query_lengths, kv_indices, strict=True):
        own_indices.append(indices[-length:])
        chunk_positions.append(np.arange(len(indices) - length, len(indices)))
    positions = np.concatenate(chunk_positions)

    # torch.compile would specialize on a size of 1.
    max_seqlen = max(2, *key_lengths)
    query_offsets = np.cumsum([0, *query_lengths])
    sources = state_slots or _find_prefix_ends(query_lengths, kv_indices)
    layout = VarlenLayout(
        kv_indices=upload(np.concatenate(kv_indices), device),
        query_offsets=upload(query_offsets, device, torch.int32),
        key_offsets=upload(np.cumsum([0, *key_lengths]), device, torch.int32),
        max_seqlen_carrier=torch.empty(max_seqlen, device=device),
        host=HostMetadata(query_lengths, kv_indices, device, state_slots),
        segments=torch.from_numpy(np.array([query_offsets, [*sources, -1]])),
    )
    if state_slots:
        layout = layout._replace(slot_mapping=upload(np.concatenate(own_indices), device))
    else:
        layout = layout._replace(
            key_ends=upload(_find_key_ends(kv_indices), device, torch.int32),
            positions=upload(positions, device, torch.int32),
        )
    token_ids = np.concatenate(chunks) & _TOKEN_ID_MASK
    return PackedInputs(upload(token_ids, device), upload(positions, device), layout)


def _find_prefix_ends(query_lengths: Sequence[int], kv_indices: Sequence[Ints]) -> list[int]:
    """Returns the last token of each chunk's prefix, or -1 if it has none."""
    return [
        indices[-length - 1] if len(indices) > length else -1
        for length, indices in zip(query_lengths, kv_indices, strict=True)
    ]


def _find_key_ends(kv_indices: Sequence[Ints]) -> Ints:
    """Returns, for each token, the end of the range of tokens that attend to it.

    Those tokens are contiguous, because the chunks are in depth-first order of their prefix tree.
    """
    num_tokens = kv_indices[-1][-1] + 1
    key_ends = np.zeros(num_tokens, np.int64)
    for indices in kv_indices:
        key_ends[indices] = indices[-1] + 1
    return key_ends


def measure_common_prefix(a: Ints, b: Ints) -> int:
    """Returns the length of the longest prefix that two sequences share."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    if len(differences):
        return int(differences[0])
    return length


def share_prefixes(
    sequences: Sequence[Ints], device: torch.device
) -> tuple[PackedInputs, list[Ints]]:
    """Packs sequences for training, so that each common prefix is computed once.

    Returns:
        The inputs of the pass and, for each sequence, the indices of its tokens in the pass.
    """
    token_indices: dict[int, Ints] = {}
    chunks = []
    kv_indices = []
    num_tokens = 0
    previous = np.zeros(0, np.int64)
    previous_indices = np.zeros(0, np.int64)
    # In sorted order, a sequence shares its longest prefix with the one just before it.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    for index in order:
        sequence = sequences[index]
        prefix_length = measure_common_prefix(previous, sequence)
        chunk = sequence[prefix_length:]
        chunk_indices = np.arange(num_tokens, num_tokens + len(chunk))
        indices = np.concatenate((previous_indices[:prefix_length], chunk_indices))
        token_indices[index] = indices
        if len(chunk):
            chunks.append(chunk)
            kv_indices.append(indices)
        num_tokens += len(chunk)
        previous = sequence
        previous_indices = indices

    if num_tokens == 1:
        # torch.compile would specialize on a size of 1, so the token is repeated.
        chunks.append(chunks[0])
        kv_indices.append(kv_indices[0] + 1)
    packed = pack_chunks(chunks, kv_indices, device)
    return packed, [token_indices[index] for index in range(len(sequences))]
