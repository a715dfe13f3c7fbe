"""Deals sequences into micro-batches under a token budget, the same number on every rank."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from ..model.layouts import Ints, common_prefix


class _Piece(NamedTuple):
    tokens: int
    rows: list[int]


def _pieces(group: Sequence[int], sequences: Sequence[Ints], budget: int, max_rows: int) -> list[_Piece]:
    """Splits a group that is over the budget. Within a piece, a common prefix counts once."""
    pieces: list[_Piece] = []
    for row in sorted(group, key=lambda i: sequences[i].tobytes()):
        if pieces:
            tokens, rows = pieces[-1]
            tokens += len(sequences[row]) - common_prefix(sequences[rows[-1]], sequences[row])
            if tokens <= budget and len(rows) < max_rows:
                pieces[-1] = _Piece(tokens, [*rows, row])
                continue
        pieces.append(_Piece(len(sequences[row]), [row]))
    return pieces


def _fill(pieces: list[_Piece], count: int, budget: int, max_rows: int) -> list[_Piece] | None:
    """Largest piece first, each to the lightest micro-batch that has room."""
    batches = [_Piece(0, []) for _ in range(count)]
    lightest = [(0, i) for i in range(count)]  # a heap
    for piece in pieces:
        too_full = []
        while lightest:
            tokens, rows = batches[i := heapq.heappop(lightest)[1]]
            if not rows or (tokens + piece.tokens <= budget and len(rows) + len(piece.rows) <= max_rows):
                break
            too_full.append(i)
        else:
            return None
        batches[i] = _Piece(tokens + piece.tokens, rows + piece.rows)
        for each in i, *too_full:
            heapq.heappush(lightest, (batches[each].tokens, each))
    return batches


def plan_micro_batches(
    sequences: Sequence[Ints], groups: Sequence[Sequence[int]], budget: int, ranks: int, max_rows: int | None = None
) -> list[list[list[int]]]:
    """[rank][micro-batch] to indices of `sequences`; some may be empty. A sequence over the budget goes alone."""
    max_rows = max_rows or max(1, len(sequences))
    if 0 < len(groups) < ranks:  # better to repeat a prompt than to leave a rank idle
        max_rows = min(max_rows, -(-sum(map(len, groups)) // ranks))
    pieces = sorted((p for group in groups for p in _pieces(group, sequences, budget, max_rows)), reverse=True)
    by_tokens = sum(min(piece.tokens, budget) for piece in pieces) // budget
    at_least = max(1, by_tokens, sum(len(piece.rows) for piece in pieces) // max_rows)
    count = at_least + -at_least % ranks
    while (batches := _fill(pieces, count, budget, max_rows)) is None:
        count += ranks * (1 + count // (16 * ranks))
    # Ranks wait for each other after every micro-batch, so those of like size run at the same time.
    batches.sort(reverse=True)
    rounds = [batches[i : i + ranks] for i in range(0, count, ranks) if i == 0 or batches[i].rows]
    return [[batch[rank if i % 2 == 0 else -1 - rank].rows for i, batch in enumerate(rounds)] for rank in range(ranks)]
