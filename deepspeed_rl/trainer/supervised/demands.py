"""Tells the memory plan and the dry run how many tokens a step of SFT or DPO has."""

from collections.abc import Sequence

import numpy as np

from deepspeed_rl.config.settings import Settings
from deepspeed_rl.data.supervised.table import TokenizedRow, list_sequences
from deepspeed_rl.memory.demand import Demand
from deepspeed_rl.speed.floor import PassTokens, find_distinct_tokens
from deepspeed_rl.workflows.sources.supervised import SupervisedSource


def find_supervised_demand(
    rl: Settings, sources: Sequence[SupervisedSource], context: int
) -> Demand:
    """Returns the sizes of one step, from the rows that were tokenized at start-up."""
    longest = 2
    most_sequences = 1
    has_known_lengths = True
    for source in sources:
        for table in source.tables:
            for row in table.measured.values():
                longest = max(longest, _count_inseparable_tokens(row))
                most_sequences = max(most_sequences, len(list_sequences(row)))
        if source.table and (source.stream or not source.table.is_measured):
            has_known_lengths = False
            longest = max(longest, source.table.longest)
        if source.stream:
            # Only a stream's first rows have been read, so later ones may be as long as allowed.
            longest = max(longest, min(context, source.settings.data.max_length or 0))
    return Demand(
        groups=rl.prompts_per_step,
        samples=most_sequences,
        prompt_tokens=1,
        new_tokens=longest - 1,
        setting='rl.data.max_length, with rl.data.overlong set to "skip"',
        has_known_lengths=has_known_lengths,
        is_generated=False,
    )


def sample_supervised_rows(sources: Sequence[SupervisedSource]) -> list[tuple[PassTokens, float]]:
    """Returns the pass of each row in the tables' samples, with its share of a step."""
    total_weight = sum(source.weight for source in sources if source.table)
    rows = []
    for source in sources:
        table = source.table
        if not table:
            continue
        for index in table.sample:
            sequences = list_sequences(table.measured[index])
            num_actions = sum(int(sequence.is_trained.sum()) for sequence in sequences)
            tokens = find_distinct_tokens([each.tokens[:-1] for each in sequences], num_actions)
            rows.append((tokens, source.weight / total_weight / len(table.sample)))
    return rows


def _count_inseparable_tokens(row: TokenizedRow) -> int:
    """A micro-batch holds a whole sequence, or a whole pair with its prompt once."""
    sequences = [sequence.tokens for sequence in list_sequences(row)]
    if len(row) == 1:
        return max(map(len, sequences))
    chosen = row[0][0]
    rejected = row[1][0]
    prompt_length = min(chosen.is_trained.argmax(), rejected.is_trained.argmax())
    is_shared = np.array_equal(chosen.tokens[:prompt_length], rejected.tokens[:prompt_length])
    return sum(map(len, sequences)) - int(prompt_length) * is_shared
