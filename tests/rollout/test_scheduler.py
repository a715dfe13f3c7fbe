"""The scheduler without a model, with expected slots that are worked out by hand."""

from deepspeed_rl import Completion, SamplingConfig
from deepspeed_rl.rollout.hybrid.scheduler import Scheduler
from deepspeed_rl.types import PromptImage


def make_scheduler(num_kv_slots, num_state_slots=0, max_batch_size=8):
    scheduler = Scheduler(max_batch_size)
    scheduler.reset(num_kv_slots, num_state_slots)
    return scheduler


def add_request(scheduler, prompt_ids, max_new_tokens=4, images=()):
    completion = Completion(prompt_ids, SamplingConfig(max_new_tokens), images=list(images))
    scheduler.add(completion)
    return completion


def list_prefilled_tokens(scheduled):
    return [chunk.token_ids for chunk in scheduled.prefills]


def test_samples_share_their_prompts_slots():
    scheduler = make_scheduler(32)
    for prompt_ids in ([3, 4, 5, 6], [3, 4, 5, 6], [3, 4, 7, 8]):
        add_request(scheduler, prompt_ids)
    scheduled = scheduler.schedule(1)
    assert list_prefilled_tokens(scheduled) == [[3, 4, 5], [7]]
    slots = [list(sequence.slots) for sequence in scheduled.sequences]
    assert slots == [[0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 5, 6]]
    assert scheduled.num_kv_slots == 7


def test_requests_beyond_the_batch_size_wait():
    scheduler = make_scheduler(32, max_batch_size=2)
    requests = [add_request(scheduler, [token_id]) for token_id in (3, 4, 5)]
    scheduler.schedule(1)
    assert list(scheduler.running) == requests[:2]
    assert list(scheduler.waiting) == requests[2:]


def test_the_newest_sequence_is_preempted_and_restarts_first():
    scheduler = make_scheduler(8, max_batch_size=2)
    oldest, newest, waiting = [add_request(scheduler, [i, i], 6) for i in (3, 4, 5)]
    for _ in range(3):
        for sequence in scheduler.schedule(1).sequences:
            sequence.completion.generated_ids.append(9)
            sequence.device_length += 1
    assert scheduler.num_preemptions == 0

    scheduler.schedule(1)
    assert scheduler.num_preemptions == 1
    assert list(scheduler.running) == [oldest]
    assert list(scheduler.waiting) == [newest, waiting]


def test_slots_are_taken_ahead_only_while_half_of_the_cache_stays_free():
    scheduler = make_scheduler(80)
    add_request(scheduler, [3, 4], max_new_tokens=50)
    counts = []
    for _ in range(19):
        (sequence,) = scheduler.schedule(2).sequences
        sequence.device_length += 2
        counts.append(len(sequence.slots))
    assert counts == [3] + [19] * 8 + [35] * 8 + [37, 39]


def test_the_least_recently_used_prefix_is_evicted():
    scheduler = make_scheduler(8)

    def run_prompt(token_id):
        completion = add_request(scheduler, [token_id] * 4, max_new_tokens=1)
        scheduled = scheduler.schedule(1)
        scheduler.remove(completion)
        return list_prefilled_tokens(scheduled)

    # The cache has room for two of these prompts.
    assert run_prompt(3) == [[3, 3, 3]]
    assert run_prompt(4) == [[4, 4, 4]]
    assert run_prompt(3) == []
    assert run_prompt(5) == [[5, 5, 5]]
    assert run_prompt(3) == []
    assert run_prompt(4) == [[4, 4, 4]]


def test_prompts_with_different_images_share_only_the_text_before_them():
    scheduler = make_scheduler(32)
    for image_key in (1 << 60, 1 << 60, 1 << 50):
        image = PromptImage(image_key, (8, 8), b"", start=1, end=3)
        add_request(scheduler, [3, 9, 9, 4, 5], images=[image])
    assert list_prefilled_tokens(scheduler.schedule(1)) == [[3, 9, 9, 4], [9, 9, 4]]


def test_a_recurrent_model_resumes_from_the_nearest_cached_state():
    scheduler = make_scheduler(32, num_state_slots=12)
    for prompt_ids in ([3, 4, 5], [3, 4, 6, 7], [3, 8, 9]):
        add_request(scheduler, prompt_ids)
    prefills = scheduler.schedule(1).prefills
    assert [(chunk.token_ids, chunk.source_state_slot, chunk.state_slot) for chunk in prefills] == [
        ([3, 4], 0, 1),
        ([], 1, 2),
        ([6], 1, 3),
        ([], 3, 4),
        # The KV of token 3 is cached, but no state ends there.
        ([3, 8], 0, 5),
        ([], 5, 6),
    ]
