"""Where the tokens of a forward pass lie and what each may see. A layout reaches attention as a keyword argument."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Ints = NDArray[np.int64]


class Segments(NamedTuple):
    """Runs of tokens laid end to end. `visible` lists each run's keys: its prefix, then its own tokens.

    In training it indexes this pass's tokens. In prefill those are first written to the cache slots `store`,
    and it indexes the cache.
    """

    visible: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    longest: int
    store: Tensor | None = None


class Decode(NamedTuple):
    """One new token a row; see `decode_attention`."""

    slots: Tensor
    starts: Tensor
    positions: Tensor
    shared: Tensor | None = None
    families: Tensor | None = None


class Packed(NamedTuple):
    tokens: Tensor
    positions: Tensor
    layout: Segments | Decode


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Does not wait for the work already queued on the device."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def lay_out(runs: Sequence[Ints], keys: Sequence[Ints], device: torch.device, to_cache: bool = False) -> Packed:
    """`keys[i]` says where every token lies that run i may see; the last `len(runs[i])` are its own."""
    pairs = list(zip(runs, keys, strict=True))
    offsets = (upload(np.cumsum([0, *map(len, parts)]), device, torch.int32) for parts in (runs, keys))
    store = upload(np.concatenate([seen[-len(run) :] for run, seen in pairs]), device) if to_cache else None
    longest = max(2, *map(len, keys))  # torch.compile would specialise on 1
    layout = Segments(upload(np.concatenate(keys), device), next(offsets), next(offsets), longest, store)
    positions = np.concatenate([np.arange(len(seen) - len(run), len(seen)) for run, seen in pairs])
    return Packed(upload(np.concatenate(runs), device), upload(positions, device), layout)


def common_prefix(a: Ints, b: Ints) -> int:
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size


def share_prefixes(sequences: Sequence[Ints], device: torch.device) -> tuple[Packed, list[Ints]]:
    """Packs sequences so that every common prefix is there once. Also returns where each one's tokens lie."""
    places: dict[int, Ints] = {}
    runs, keys, size = [], [], 0
    previous = place = np.zeros(0, np.int64)
    # In sorted order, a sequence shares the most with the one just before it.
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[index]
        shared = common_prefix(previous, sequence)
        place = places[index] = np.concatenate((place[:shared], np.arange(size, size + len(sequence) - shared)))
        if shared < len(sequence):
            runs.append(sequence[shared:])
            keys.append(place)
        previous, size = sequence, size + len(sequence) - shared
    if size == 1:  # torch.compile would specialise on 1
        runs.append(runs[0])
        keys.append(keys[0] + 1)
    return lay_out(runs, keys, device), [places[index] for index in range(len(sequences))]
