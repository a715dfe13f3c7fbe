"""Describes how states pass between the tokens of a packed pass, for gated delta layers.

In training, the tokens form a prefix tree. In prefill, each segment continues a stored state.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from torch import Tensor

# All layers of a pass share the indices that derive from its segments, so these are cached.
CACHED_PASSES = 2


class Segments(NamedTuple):
    """The runs of tokens that a pass concatenates.

    Attributes:
        offsets: Where each segment starts, followed by the number of tokens.
        sources: What each segment continues. In training, that is an earlier token of the pass, or
            -1 for none. In prefill, it is a state slot.
    """

    offsets: tuple[int, ...]
    sources: tuple[int, ...]


def read_segments(table: Tensor) -> Segments:
    """Reads a `VarlenLayout`'s `segments`, which are in the host's memory."""
    offsets, sources = table.tolist()
    return Segments(tuple(offsets), tuple(sources[:-1]))


class TokenRange(NamedTuple):
    """A range of the pass's tokens within which the prefix tree does not branch."""

    start: int
    end: int
    parent: int  # An index into the level above. It is 0 for a root.


@functools.lru_cache(CACHED_PASSES)
def build_prefix_tree(segments: Segments) -> list[list[TokenRange]]:
    """Splits the segments wherever another one branches off, and returns the nodes by depth.

    The segments must be in depth-first order. The children of a node are then neighbours.
    """
    previous_tokens = dict(zip(segments.offsets[:-1], segments.sources, strict=True))
    boundaries = {*segments.offsets, *(source + 1 for source in segments.sources)}
    levels: list[list[TokenRange]] = []
    # This maps a node's last token to its depth and its index at that depth.
    node_ending_at = {-1: (-1, 0)}
    for start, end in itertools.pairwise(sorted(boundaries)):
        parent_depth, parent = node_ending_at[previous_tokens.get(start, start - 1)]
        depth = parent_depth + 1
        if depth == len(levels):
            levels.append([])
        node_ending_at[end - 1] = (depth, len(levels[depth]))
        levels[depth].append(TokenRange(start, end, parent))
    return levels


def find_history(segments: Segments, length: int, is_prefill: bool) -> np.ndarray:
    """Returns [length + 1, tokens]: the `length` inputs before each token, and then its own.

    Indices past the last token mean zeros in training. In prefill, they count through the `length`
    stored inputs of each segment.
    """
    tokens = segments.offsets[-1]
    starts = np.array(segments.offsets[:-1])
    if is_prefill:
        previous = np.arange(tokens + len(starts) * length) - 1
        previous[starts] = tokens + length * np.arange(1, len(starts) + 1) - 1
    else:
        previous = np.arange(tokens + 1) - 1
        sources = np.array(segments.sources)
        previous[starts] = np.where(sources < 0, tokens, sources)
        previous[tokens] = tokens
    history = [np.arange(tokens)]
    for _ in range(length):
        history.insert(0, previous[history[0]])
    return np.stack(history)
