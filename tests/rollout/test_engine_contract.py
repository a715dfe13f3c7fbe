"""What every engine promises."""

import asyncio

import fake_vllm
import pytest
import tiny
import torch

from deepspeed_rl import RolloutConfig, RolloutEngine, RolloutRequest, SamplingConfig, build_rollout

PROMPTS = tiny.prompts(1, 5, 17)
PROMPT_WIDTH = 17
ENGINES = {
    "hybrid": {},
    "hybrid with graphs": {"use_graph_capture": True, "compile": False, "kv_cache_tokens": 4096},
    "hf": {"engine": "hf"},
    "stub": {"engine": "stub", "options": {"replies": ["12+34=46", "7", [5, 0, 31, 6] * 10]}},
    "fake vllm": {"engine": "vllm"},
    "real vllm": {"engine": "vllm"},
}
MARKS = {
    "hybrid with graphs": pytest.mark.gpu,
    "real vllm": [pytest.mark.kernel, pytest.mark.real_vllm],
}

RIGHT_PADDED = RolloutRequest(torch.tensor([[3, 4], [5, 0]]), torch.tensor([[1, 1], [1, 0]]))
BAD_INPUTS = [
    (RIGHT_PADDED, SamplingConfig(2), "Row 1: padding follows"),
    (tiny.request([[3], []]), SamplingConfig(2), "Row 1: the prompt is empty"),
    (tiny.request([[3], [32]]), SamplingConfig(2), r"Row 1: token id 32 .* \[0, 32\)"),
    (tiny.request([[3], [-1]]), SamplingConfig(2), "Row 1: token id -1"),
    (tiny.request([[3], [4] * 120]), SamplingConfig(9), "Row 1: 120 prompt .* context of 128"),
    (tiny.request([[3]]), SamplingConfig(2, top_p=0), r"top_p must lie in \(0, 1\]"),
    (tiny.request([[3]]), SamplingConfig(2, top_p=1.5), r"top_p must lie in \(0, 1\]"),
]


@pytest.fixture
def model(request, tmp_path):
    # vLLM's Qwen2 ignores `head_dim`, so the engine refuses such a model.
    kind = "llama" if "vllm" in request.node.name else "qwen2"
    model = tiny.model(kind, head_dim=32)
    model.save_pretrained(tmp_path)
    model.config.name_or_path = str(tmp_path)
    # Every engine must ignore these settings.
    model.generation_config.update(do_sample=True, repetition_penalty=5.0, top_k=2)
    return model


@pytest.fixture(params=[pytest.param(name, marks=MARKS.get(name, ())) for name in ENGINES])
def rollout(request, model, tokenizer, monkeypatch):
    name = request.param
    if name == "hybrid with graphs":
        request.getfixturevalue("captured_graphs")
        model.to(tiny.DEVICE)
    if name == "real vllm":
        model.to(tiny.DEVICE)
    if name == "fake vllm":
        fake_vllm.install(monkeypatch)
    engine = build_rollout(RolloutConfig(**ENGINES[name], new_tokens_per_chunk=3), model, tokenizer)
    yield engine
    engine.shutdown()


def step_until_finished(rollout, completion):
    while completion.finish_reason is None:
        rollout.step()


@pytest.mark.parametrize(
    "rollout",
    ["hybrid", pytest.param("hybrid with graphs", marks=pytest.mark.gpu), "hf"],
    indirect=True,
)
def test_a_penalty_and_suppressed_tokens_give_generates_tokens(rollout, model):
    options = {"repetition_penalty": 1.6, "suppress_tokens": [4, 7, 9], "min_new_tokens": 4}
    samplings = [SamplingConfig(5, top_k=1), SamplingConfig(14, 0.7, top_k=1, **options)]
    with rollout.awake():
        # Rows with and without a penalty share batches, and leave them at different times.
        completions = [rollout.submit(prompt, each) for prompt in PROMPTS for each in samplings]
        for completion in completions:
            step_until_finished(rollout, completion)
    for completion in completions:
        prompt = completion.prompt_ids
        sampling = completion.sampling
        expected = model.generate(
            torch.tensor([prompt], device=model.device),
            attention_mask=torch.ones(1, len(prompt), device=model.device),
            do_sample=False,
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=tiny.EOS,
            **(options if sampling.suppress_tokens else {"repetition_penalty": 1.0}),
        )[0, len(prompt) :].tolist()
        assert completion.generated_ids == expected
        logprobs = tiny.plain_logprobs(model, prompt, expected, sampling.temperature)
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)


def assert_batch_layout(batch, request, sampling):
    samples = sampling.n_samples_per_prompt
    num_rows = samples * len(PROMPTS)
    prompt_ids = request.prompt_ids.repeat_interleave(samples, 0)
    prompt_mask = request.prompt_attention_mask.repeat_interleave(samples, 0)
    assert batch.input_ids[:, :PROMPT_WIDTH].equal(prompt_ids)
    assert batch.attention_mask[:, :PROMPT_WIDTH].equal(prompt_mask)
    assert batch.response_start_idx.tolist() == [PROMPT_WIDTH] * num_rows
    assert batch.logprobs.shape == (num_rows, batch.seq_len - PROMPT_WIDTH)
    assert batch.logprobs.dtype == torch.float32

    is_padding = batch.attention_mask[:, PROMPT_WIDTH:] == 0
    assert (batch.input_ids[:, PROMPT_WIDTH:][is_padding] == tiny.PAD).all()
    for response, reason in zip(tiny.responses(batch), batch.finish_reasons, strict=True):
        assert tiny.EOS not in response[:-1]
        if response[-1] == tiny.EOS:
            assert reason == "eos"
        else:
            assert reason == "length"
            assert len(response) == sampling.max_new_tokens


def test_the_batch_and_its_logprobs_before_and_after_an_update(rollout, model):
    assert isinstance(rollout, RolloutEngine)
    assert rollout.name == rollout.config.engine
    request = tiny.request(PROMPTS)
    sampling = SamplingConfig(20, temperature=0.8, n_samples_per_prompt=3, seed=0)
    for step in (1, 2):
        batch = rollout.generate(request, sampling)
        assert_batch_layout(batch, request, sampling)
        assert batch.input_ids.equal(rollout.generate(request, sampling).input_ids)
        if rollout.name != "stub":
            tiny.assert_plain_logprobs(model, batch, 0.8)
            distinct_responses = set(map(tuple, tiny.responses(batch)))
            assert len(distinct_responses) == 9
        tiny.perturb(model)
        rollout.sync_weights(step)


def test_results_stream_out_as_they_finish_and_cancelling_interrupts(rollout):
    def generate(prompt, length):
        return rollout.generate_async(prompt, SamplingConfig(length, eos_token_ids=[]))

    async def list_lengths_in_order_of_finishing():
        calls = [generate([3], length) for length in (20, 2, 9)]
        cancelled = asyncio.create_task(generate([4], 99))
        asyncio.get_running_loop().call_soon(cancelled.cancel)
        return [len((await call).generated_ids) for call in asyncio.as_completed(calls)]

    with rollout.awake():
        assert asyncio.run(list_lengths_in_order_of_finishing()) == [2, 9, 20]
        assert rollout.interrupt() == []


def test_an_interrupted_request_resumes_under_new_weights(rollout, model):
    expected_logprobs = []

    def expect_current_weights_for_new_tokens():
        logprobs = tiny.plain_logprobs(model, PROMPTS[1], completion.generated_ids).tolist()
        expected_logprobs.extend(logprobs[len(expected_logprobs) :])

    with rollout.awake():
        completion = rollout.submit(PROMPTS[1], SamplingConfig(10, eos_token_ids=[]))
        while not completion.generated_ids:
            rollout.step()
    assert completion.finish_reason == "interrupted"
    first_ids = list(completion.generated_ids)
    expect_current_weights_for_new_tokens()

    # The weights change while the engine sleeps.
    tiny.perturb(model)
    with rollout.awake():
        rollout.resume(completion)
        rollout.sync_weights(4)
        while 4 not in completion.versions:
            rollout.step()
    expect_current_weights_for_new_tokens()

    # The weights change while the request is queued.
    with rollout.awake():
        rollout.resume(completion)
        tiny.perturb(model)
        rollout.sync_weights(5)
        step_until_finished(rollout, completion)
    expect_current_weights_for_new_tokens()

    assert completion.finish_reason == "length"
    assert len(completion.generated_ids) == 10
    assert completion.generated_ids[: len(first_ids)] == first_ids
    assert completion.versions == sorted(completion.versions)
    assert completion.versions.count(0) == len(first_ids)
    assert set(completion.versions) == {0, 4, 5}
    if rollout.name == "stub":
        assert completion.logprobs == [0] * 10
    else:
        assert completion.logprobs == pytest.approx(expected_logprobs, abs=1e-4)
    with rollout.awake(), pytest.raises(ValueError, match="Only an interrupted request"):
        rollout.resume(completion)


def test_a_stop_string_is_kept_and_may_span_tokens(rollout, tokenizer):
    def decode(token_ids):
        return tokenizer.decode([token_id for token_id in token_ids if token_id < len(tokenizer)])

    request = tiny.request([PROMPTS[1]] * 3)
    sampling = SamplingConfig(30, eos_token_ids=[], seed=0)
    whole_response = tiny.responses(rollout.generate(request, sampling))[0]
    stop = decode(whole_response[4:7])
    length = next(n for n in range(8) if stop in decode(whole_response[:n]))

    sampling.stop = ["never", stop]
    batch = rollout.generate(request, sampling)
    assert tiny.responses(batch)[0] == whole_response[:length]
    assert batch.finish_reasons[0] == "stop"


def test_bad_input_is_refused_and_other_requests_go_on(rollout):
    for request, sampling, message in BAD_INPUTS:
        with rollout.awake():
            other = rollout.submit([3], SamplingConfig(8, eos_token_ids=[]))
            rollout.step()
            with pytest.raises(ValueError, match=message):
                rollout.generate(request, sampling)
            # The good rows of the refused batch have left the queue.
            assert list(rollout._unfinished) == [other], message
            step_until_finished(rollout, other)
            assert len(other.generated_ids) == 8, message
            assert rollout.interrupt() == [], message
        assert rollout.generate(tiny.request([[3]]), SamplingConfig(1)).seq_len == 2, message
