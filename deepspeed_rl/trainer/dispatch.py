"""Sends each sequence from the rank that sampled it to the one that trains on it, and no other."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed_rl.distributed import collectives
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.model.policy import Row
from deepspeed_rl.trainer.packing import Chunk, assign_chunks, join_group, split_group

# ZeRO needs equally many passes on every rank. A rank that has run out of data computes this row,
# with a weight of zero.
DUMMY_ROW = Row(np.zeros(3, np.int64), np.array([False, True, True]))
DUMMY_ACTIONS = 2


class BatchLimits(NamedTuple):
    """The sizes of mini-batches and micro-batches, and the device that they go to."""

    device: torch.device
    mini_batch_episodes: int  # The episodes of one optimizer step, over all ranks.
    micro_batch_tokens: int
    micro_batch_rows: int | None = None


class TrainSample(NamedTuple):
    """One sequence on its way to the rank that trains on it."""

    row: Row
    group_index: int
    origin_rank: int  # The rank that sampled it.
    first_action: int  # The index of its first action among that rank's actions.
    values: np.ndarray  # [actions, names]: its advantages, weights and so on.
    teacher_row: Row | None = None  # What the teacher reads, if that is not `row`.


class MicroBatch(NamedTuple):
    """The input of one forward pass. Its tensors are on the device."""

    rows: list[Row]
    row_of_action: Tensor  # [actions]
    values: dict[str, Tensor]  # Each is [actions], in float32.
    samples: list[TrainSample]  # Empty if the batch is only the dummy row.


def dispatch(
    samples: list[TrainSample],
    names: Sequence[str],
    limits: BatchLimits,
    is_padded: bool,
    keeps_groups: bool = False,
) -> list[MicroBatch]:
    """Balances all ranks' samples over micro-batches, and returns those of this rank.

    Args:
        samples: This rank's samples, group after group.
        names: The names of the columns of each sample's `values`.
        limits: The most that a micro-batch may hold.
        is_padded: True if the model pads its rows, and False if it packs them.
        keeps_groups: If True, a group lies in one micro-batch and in its order, whatever its size.
    """
    rank = dist.get_rank()
    token_budget = limits.micro_batch_tokens

    # 1. Split this rank's groups into chunks that each fit a micro-batch.
    inputs = [_get_longer_row(sample).compute_prefix_keys() for sample in samples]
    groups = []
    for _, rows in itertools.groupby(range(len(samples)), lambda row: samples[row].group_index):
        groups.append(list(rows))
    max_rows = _choose_max_rows([len(tokens) for tokens in inputs], len(groups), limits, is_padded)
    chunks: list[Chunk] = []
    for group in groups:
        if keeps_groups:
            chunks.append(join_group(group, inputs))
        else:
            chunks += split_group(group, inputs, token_budget, max_rows)

    # 2. Exchange the chunks' sizes, from which every rank computes the same assignment. Chunks are
    # numbered in the order of their groups, so it does not depend on which rank sampled what.
    local_sizes = np.empty((len(chunks), 3), np.int32)
    for index, chunk in enumerate(chunks):
        local_sizes[index] = (samples[chunk.rows[0]].group_index, chunk.num_tokens, len(chunk.rows))
    sizes_by_rank = collectives.all_gather_objects([local_sizes])
    group_indices, token_counts, row_counts = np.concatenate(sizes_by_rank).T
    order = group_indices.argsort(kind="stable")
    assignment = assign_chunks(
        token_counts[order].tolist(),
        row_counts[order].clip(max=max_rows).tolist(),
        token_budget,
        len(sizes_by_rank),
        max_rows,
    )

    # 3. Send each chunk to its rank.
    first = sum(len(sizes) for sizes in sizes_by_rank[:rank])
    local_numbers = order.argsort()[first : first + len(chunks)].tolist()
    local_chunks = {}
    for number, chunk in zip(local_numbers, chunks, strict=True):
        local_chunks[number] = [samples[row] for row in chunk.rows]
    received = _exchange_chunks(local_chunks, assignment)

    # 4. Join the chunks that have arrived into micro-batches.
    micro_batches = []
    for numbers in assignment[rank]:
        batch_samples = []
        for number in numbers:
            batch_samples += received[number]
        micro_batches.append(_collate(batch_samples, names, limits.device))
    return micro_batches


def _get_longer_row(sample: TrainSample) -> Row:
    """A micro-batch must fit the token budget in the teacher's pass too."""
    if sample.teacher_row and len(sample.teacher_row.tokens) > len(sample.row.tokens):
        return sample.teacher_row
    return sample.row


def _choose_max_rows(
    lengths: list[int], num_groups: int, limits: BatchLimits, is_padded: bool
) -> int:
    """Returns the most rows that a micro-batch may have, which is the same on all ranks."""
    counts = collectives.all_gather_objects([(num_groups, len(lengths), max(lengths, default=1))])
    group_counts, row_counts, max_lengths = zip(*counts, strict=True)
    num_ranks = len(counts)
    total_rows = sum(row_counts)
    max_rows = limits.micro_batch_rows or max(1, total_rows)
    if is_padded:
        # Every row is padded to the length of the longest.
        max_rows = min(max_rows, max(1, limits.micro_batch_tokens // max(max_lengths)))
    if 0 < sum(group_counts) < num_ranks:
        # Computing a prompt on several ranks is better than leaving a rank idle.
        max_rows = min(max_rows, math.ceil(total_rows / num_ranks))
    return max_rows


def _exchange_chunks(
    local_chunks: dict[int, list[TrainSample]], assignment: list[list[list[int]]]
) -> dict[int, list[TrainSample]]:
    """Returns the samples of the chunks that are assigned to this rank, by the chunks' numbers."""
    outgoing = []
    for batches in assignment:
        numbers = itertools.chain.from_iterable(batches)
        outgoing.append({each: local_chunks[each] for each in numbers if each in local_chunks})
    received: dict[int, list[TrainSample]] = {}
    for chunks in collectives.all_to_all_objects(outgoing):
        received |= chunks
    return received


def _collate(samples: list[TrainSample], names: Sequence[str], device: torch.device) -> MicroBatch:
    if samples:
        rows = [sample.row for sample in samples]
        tables = [sample.values for sample in samples]
    else:
        rows = [DUMMY_ROW]
        tables = [np.zeros((DUMMY_ACTIONS, len(names)), np.float32)]
    # All values go to the device in one copy, as [names, actions].
    columns = upload(np.concatenate(tables).T.copy(), device, torch.float32)
    values = dict(zip(names, columns, strict=True))
    row_of_action = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    return MicroBatch(rows, upload(row_of_action, device), values, samples)


def return_to_origin(batches: list[MicroBatch], results: list[Tensor]) -> dict[int, np.ndarray]:
    """Sends each micro-batch's results, [actions], back to the ranks that sampled its sequences.

    Returns:
        The results for each of this rank's sequences, by the index of its first action.
    """
    outgoing: list[dict[int, np.ndarray]] = [{} for _ in range(dist.get_world_size())]
    for batch, result in zip(batches, results, strict=True):
        values = result.cpu().numpy()
        start = 0
        for sample in batch.samples:
            end = start + len(sample.values)
            outgoing[sample.origin_rank][sample.first_action] = values[start:end]
            start = end
    received: dict[int, np.ndarray] = {}
    for sequences in collectives.all_to_all_objects(outgoing):
        received |= sequences
    return received
