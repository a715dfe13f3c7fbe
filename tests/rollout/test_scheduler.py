"""Random arrivals and interruptions on a very small cache."""

import random

import pytest
import tiny

from deepspeed_rl import RolloutConfig, SamplingConfig, build_rollout

CACHE = 48


def assert_every_slot_is_in_one_place(scheduler):
    pool = scheduler.pool
    slots, nodes = list(pool._free), [pool._root]
    for node in nodes:
        slots += node.slots
        nodes += node.children.values()
    for sequence in scheduler.running.values():
        slots += sequence.slots[sequence.shared :]
    assert sorted(slots) == list(range(pool.touched)) and pool.touched <= CACHE


def random_request(rng, earlier):
    """Prompts often repeat, extend or branch off what went before."""
    base = rng.choice(earlier) if earlier and rng.random() < 0.7 else None
    prefix = (base.prompt_ids + base.generated_ids)[: rng.randint(1, 14)] if base else []
    prompt = prefix + [rng.randint(3, 5) for _ in range(rng.randint(not prefix, 6))]
    limit = rng.randint(1, 28)
    return prompt, SamplingConfig(
        limit, rng.choice([0, 0.7, 1.3]), rng.choice([1, 0.8]), rng.choice([-1, 5]), seed=rng.randrange(99),
        min_new_tokens=rng.choice([0, limit // 2]), stop=rng.choice([[], [], ["7", "+", "ab"]]),
        eos_token_ids=rng.choice([[], [], [1, 9, 20]]),
    )  # fmt: skip


@pytest.mark.parametrize("seed", range(4))
def test_every_request_gets_the_tokens_that_it_gets_alone(seed, tokenizer, request):
    rng, model, graphs = random.Random(seed), tiny.model("mistral", sliding_window=9), seed % 2 == 1
    alone = build_rollout(RolloutConfig(), model, tokenizer)
    if graphs:
        request.getfixturevalue("stand_in_graphs")
    config = RolloutConfig("hybrid_engine", graphs, 6, CACHE, prefill_tokens=7, compile=False, new_tokens_per_chunk=3)
    rollout, completions, paused, interruptions = build_rollout(config, model, tokenizer), [], [], 0
    with rollout.awake():
        while len(completions) < 40 or any(c.finish_reason in (None, "interrupted") for c in completions):
            for _ in range(rng.choice([0, 0, 1, 3]) if len(completions) < 40 else 0):
                completions.append(rollout.submit(*random_request(rng, completions)))
            if (running := list(rollout._scheduler.running)) and rng.random() < 0.15:
                paused += rollout.interrupt(rng.choice([None, *running, *running]))
                interruptions += 1
            if paused and rng.random() < 0.4:
                rollout.resume(paused.pop(rng.randrange(len(paused))))
            rollout.step()
            assert_every_slot_is_in_one_place(rollout._scheduler)
        assert rollout._scheduler.pool.available == CACHE
    assert interruptions and rollout._scheduler.set_aside
    assert {c.finish_reason for c in completions} == {"eos", "stop", "length"}

    for completion in completions:
        with alone.awake():
            expected = alone.submit(completion.prompt_ids, completion.sampling)
            while not alone.step():
                pass
        assert (completion.generated_ids, completion.finish_reason) == (expected.generated_ids, expected.finish_reason)
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
