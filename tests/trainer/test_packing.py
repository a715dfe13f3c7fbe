"""Sequences share their prefixes, and are bin-packed into balanced micro-batches."""

import itertools
import random

import numpy as np
import pytest
import tiny
import torch

from deepspeed_rl.model.layouts import share_prefixes
from deepspeed_rl.model.policy import Row
from deepspeed_rl.trainer.packing import Chunk, assign_chunks, split_group

CPU = torch.device("cpu")
NO_ROW_LIMIT = 999


def count_distinct_prefixes(sequences):
    """Returns the number of nodes in the sequences' trie."""
    prefixes = set()
    for sequence in sequences:
        prefixes.update(tuple(sequence[: end + 1]) for end in range(len(sequence)))
    return len(prefixes)


def make_random_groups(rng, num_groups):
    """Returns sequences, and each group's indices. With three tokens, prefixes often coincide."""
    sequences = []
    groups = []
    for _ in range(num_groups):
        prompt = rng.choices(range(3), k=rng.randint(2, 12))
        group = []
        for _ in range(rng.randint(1, 6)):
            group.append(len(sequences))
            sequences.append(np.array(prompt + rng.choices(range(3), k=rng.randint(0, 9))))
        groups.append(group)
    return sequences, groups


def plan_micro_batches(sequences, groups, budget, num_ranks, max_rows=NO_ROW_LIMIT):
    """Returns the sequences' indices, as `plan[rank][micro_batch]`."""
    chunks = []
    for group in groups:
        chunks += split_group(group, sequences, budget, max_rows)
    token_counts = [chunk.num_tokens for chunk in chunks]
    row_counts = [len(chunk.rows) for chunk in chunks]
    plan = []
    for batches in assign_chunks(token_counts, row_counts, budget, num_ranks, max_rows):
        plan.append([])
        for batch in batches:
            plan[-1].append([row for index in batch for row in chunks[index].rows])
    return plan


@pytest.mark.parametrize("seed", range(5))
def test_every_common_prefix_is_packed_once(seed):
    sequences, _ = make_random_groups(random.Random(seed), 5)
    packed, token_indices = share_prefixes(sequences, CPU)
    assert len(packed.tokens) == count_distinct_prefixes(sequences)
    for sequence, indices in zip(sequences, token_indices, strict=True):
        assert packed.tokens[indices].tolist() == sequence.tolist()
        assert packed.positions[indices].tolist() == list(range(len(sequence)))


def test_a_group_is_split_where_it_exceeds_the_budget():
    sequences = [np.array(tokens) for tokens in ([1, 2, 3], [1, 5, 6, 7], [1, 2, 4])]
    assert split_group([0, 1, 2], sequences, 7, NO_ROW_LIMIT) == [Chunk(7, [0, 2, 1])]
    assert split_group([0, 1, 2], sequences, 6, NO_ROW_LIMIT) == [Chunk(4, [0, 2]), Chunk(4, [1])]


def test_the_ranks_take_turns_at_the_larger_micro_batch():
    assert assign_chunks([7, 9, 6, 8], [1] * 4, 9, 2, NO_ROW_LIMIT) == [[[1], [2]], [[3], [0]]]


def test_plans_hold_every_row_once_within_the_budget():
    rng = random.Random(0)
    for _ in range(200):
        sequences, groups = make_random_groups(rng, rng.randint(0, 12))
        budget = rng.randint(5, 90)
        num_ranks = rng.randint(1, 4)
        max_rows = rng.choice([NO_ROW_LIMIT, 1, 4])
        plan = plan_micro_batches(sequences, groups, budget, num_ranks, max_rows)

        assert len(plan) == num_ranks
        assert all(len(batches) == len(plan[0]) > 0 for batches in plan)
        all_batches = list(itertools.chain(*plan))
        assert sorted(itertools.chain(*all_batches)) == list(range(len(sequences)))
        for batch in all_batches:
            num_tokens = count_distinct_prefixes(sequences[row] for row in batch)
            assert len(batch) == 1 or num_tokens <= budget
            assert len(batch) <= max_rows


def test_groups_that_fit_stay_whole_and_ranks_are_balanced():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(1000, size=100) for _ in range(32)]
    sequences = []
    for prompt in prompts:
        for _ in range(8):
            response = rng.integers(1000, size=rng.integers(10, 100))
            sequences.append(np.concatenate((prompt, response)))
    groups = [list(range(first, first + 8)) for first in range(0, 256, 8)]

    loads = []
    for batches in plan_micro_batches(sequences, groups, 2400, 4):
        assert len(batches) == 2
        load = 0
        for batch in batches:
            assert len(batch) == 8 * len({row // 8 for row in batch})
            load += count_distinct_prefixes(sequences[row] for row in batch)
        loads.append(load)
    assert max(loads) < 1.1 * min(loads)


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
def test_rows_reordered_by_packing_keep_their_own_values(model_type):
    model = tiny.model(model_type)
    pairs = [
        ([9, 8, 7], [6, 5, 4, 3, 9, 9]),
        ([4], [3]),
        ([9, 8, 7], [6, 3]),
        ([4], [3]),
        ([9, 8], [7, 6]),
    ]
    rows = []
    for prompt, response in pairs:
        action_mask = [False] * len(prompt) + [True] * len(response)
        rows.append(Row(np.array(prompt + response), np.array(action_mask), 0.7))
    policy = tiny.policy(model).train()

    logprobs = policy(rows, CPU).logprobs
    expected = torch.cat([tiny.plain_logprobs(model, *pair, 0.7) for pair in pairs])
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(policy(rows[1:2], CPU).logprobs, expected[6:7])

    parameters = list(model.parameters())
    weights = torch.randn_like(logprobs)
    gradients = torch.autograd.grad(logprobs, parameters, weights)
    expected_gradients = torch.autograd.grad(expected, parameters, weights)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)


def test_a_large_step_whose_last_micro_batch_is_not_full_gets_no_spare_ones():
    (batches,) = assign_chunks([100] * 320, [8] * 320, token_budget=300, num_ranks=1, max_rows=99)
    assert len(batches) == 107
