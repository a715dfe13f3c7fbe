"""Bin-packs sequences into micro-batches under a token budget, equally many on every rank.

Each rank splits its own groups into chunks. All ranks then compute the same assignment of all
chunks, for which they need only the chunks' sizes.
"""

import heapq
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from deepspeed_rl.model.layouts import Ints, measure_common_prefix


class Chunk(NamedTuple):
    """Sequences of one group that stay together, so that their common prefix is computed once."""

    num_tokens: int  # A common prefix counts once.
    rows: list[int]  # The indices of the sequences.


def split_group(
    group: Sequence[int], sequences: Sequence[Ints], token_budget: int, max_rows: int
) -> list[Chunk]:
    """Splits a group, given as indices into `sequences`, into chunks that fit a micro-batch."""
    chunks: list[Chunk] = []
    # In sorted order, each sequence follows the one with which it shares the longest prefix.
    for row in sorted(group, key=lambda index: sequences[index].tobytes()):
        sequence = sequences[row]
        if chunks:
            last = chunks[-1]
            new_tokens = len(sequence) - measure_common_prefix(sequences[last.rows[-1]], sequence)
            if last.num_tokens + new_tokens <= token_budget and len(last.rows) < max_rows:
                chunks[-1] = Chunk(last.num_tokens + new_tokens, [*last.rows, row])
                continue
        chunks.append(Chunk(len(sequence), [row]))
    return sorted(chunks, key=lambda chunk: chunk.rows)


def join_group(group: Sequence[int], sequences: Sequence[Ints]) -> Chunk:
    """Returns one chunk of the whole group, in the group's order."""
    (chunk,) = split_group(group, sequences, sys.maxsize, len(group))
    return Chunk(chunk.num_tokens, list(group))


def assign_chunks(
    token_counts: list[int], row_counts: list[int], token_budget: int, num_ranks: int, max_rows: int
) -> list[list[list[int]]]:
    """Balances chunks over micro-batches and ranks. A chunk that is over the budget goes alone.

    Args:
        token_counts: Each chunk's number of tokens.
        row_counts: Each chunk's number of sequences.

    Returns:
        The chunks' indices, as `result[rank][micro_batch]`. A micro-batch may be empty.
    """
    indices = range(len(token_counts))
    largest_first = sorted(zip(token_counts, indices, row_counts, strict=True), reverse=True)

    # The search starts at a lower bound, and tries only multiples of the number of ranks.
    total_tokens = sum(min(count, token_budget) for count in token_counts)
    num_batches = max(1, math.ceil(total_tokens / token_budget), sum(row_counts) // max_rows)
    num_batches += -num_batches % num_ranks
    batches = _bin_pack(largest_first, num_batches, token_budget, max_rows)
    while batches is None:
        # Growing by a sixteenth bounds the number of tries in a large step.
        num_batches += num_ranks * (1 + num_batches // (16 * num_ranks))
        batches = _bin_pack(largest_first, num_batches, token_budget, max_rows)

    # Ranks wait for each other after each micro-batch, so those of like size run at the same time.
    # Every other round is reversed, so that no rank always gets the largest.
    assignment: list[list[list[int]]] = [[] for _ in range(num_ranks)]
    for round_index, first in enumerate(range(0, num_batches, num_ranks)):
        if round_index > 0 and not batches[first]:
            break
        round_batches = batches[first : first + num_ranks]
        if round_index % 2:
            round_batches.reverse()
        for rank, batch in enumerate(round_batches):
            assignment[rank].append(batch)
    return assignment


def _bin_pack(
    chunks: list[tuple[int, int, int]], num_batches: int, token_budget: int, max_rows: int
) -> list[list[int]] | None:
    """Puts each chunk in turn into the smallest micro-batch that has room for its rows.

    Args:
        chunks: Each chunk's number of tokens, its index, and its number of rows.

    Returns:
        The chunks' indices in each micro-batch, the largest first. None if they do not fit.
    """
    contents: list[list[int]] = [[] for _ in range(num_batches)]
    batch_rows = [0] * num_batches
    # The heap holds each micro-batch's number of tokens and its index.
    heap = [(0, batch) for batch in range(num_batches)]
    for num_tokens, chunk, num_rows in chunks:
        without_room = []
        while heap and batch_rows[heap[0][1]] + num_rows > max_rows:
            without_room.append(heapq.heappop(heap))
        if not heap:
            return None
        batch_tokens, batch = heap[0]
        if batch_tokens > 0 and batch_tokens + num_tokens > token_budget:
            return None
        heapq.heapreplace(heap, (batch_tokens + num_tokens, batch))
        contents[batch].append(chunk)
        batch_rows[batch] += num_rows
        for entry in without_room:
            heapq.heappush(heap, entry)
    sized_batches = [(batch_tokens, contents[batch]) for batch_tokens, batch in heap]
    return [batch_chunks for _, batch_chunks in sorted(sized_batches, reverse=True)]
