"""What is particular to the hf and stub engines, and to users' own engines."""

import plain_grpo
import pytest
import tiny

from deepspeed_rl import RolloutConfig, SamplingConfig, Trainer, build_rollout
from deepspeed_rl.errors import InputError

REQUEST = tiny.request(tiny.prompts(1, 5, 17))
USER_ENGINES = """
from deepspeed_rl import RolloutConfig, RolloutEngine, build_rollout

class Logging(RolloutEngine):
    name = "logging"

    def __init__(self, engine, tokenizer, cfg, log):
        self.inner = build_rollout(RolloutConfig("hf"), engine, tokenizer)
        self.log = log

    def generate(self, request, sampling):
        return self.inner.generate(request, sampling)

    def sync_weights(self, step):
        with open(self.log, "a") as file:
            file.write(str(step))

class Incomplete(RolloutEngine):
    def generate(self, request, sampling): ...
"""


@pytest.fixture
def user_engines(tmp_path):
    path = tmp_path / "engines.py"
    path.write_text(USER_ENGINES)
    return path


def test_a_seed_gives_the_same_samples_in_hf_as_in_the_hybrid_engine(tokenizer):
    model = tiny.model()
    sampling = SamplingConfig(
        12,
        temperature=0.9,
        top_p=0.8,
        top_k=10,
        n_samples_per_prompt=4,
        min_new_tokens=3,
        eos_token_ids=[1, 5],
        seed=1,
    )
    expected = build_rollout(RolloutConfig(), model, tokenizer).generate(REQUEST, sampling)
    shortest = min(map(len, tiny.responses(expected)))
    assert 3 < shortest < 12
    for config in (RolloutConfig("hf"), RolloutConfig("hf", max_batch_size=5, kv_cache_tokens=60)):
        batch = build_rollout(config, model, tokenizer).generate(REQUEST, sampling)
        assert batch.input_ids.equal(expected.input_ids)


def test_hf_keeps_a_finished_long_row_inside_the_context(tokenizer):
    rollout = build_rollout(RolloutConfig("hf"), tiny.model("gpt2"), tokenizer)
    with rollout.awake():
        long_prompt = rollout.submit([3] * 126, SamplingConfig(2, eos_token_ids=[]))
        long_response = rollout.submit([3] * 100, SamplingConfig(28, eos_token_ids=[]))
        while rollout.is_busy:
            rollout.step()
    assert len(long_prompt.generated_ids) == 2
    assert len(long_response.generated_ids) == 28


@pytest.mark.parametrize("name", ["hybrid_engine", "hf"])
def test_a_request_must_fit_the_cache_but_a_batch_need_not(tokenizer, name):
    rollout = build_rollout(RolloutConfig(name, kv_cache_tokens=20), tiny.model(), tokenizer)
    with pytest.raises(ValueError, match=r"Row 2: the request needs 21 tokens .* 20"):
        rollout.generate(REQUEST, SamplingConfig(5))
    batch = rollout.generate(REQUEST, SamplingConfig(4, n_samples_per_prompt=9, eos_token_ids=[]))
    assert [len(response) for response in tiny.responses(batch)] == [4] * 27


@pytest.mark.parametrize("name", ["hybrid_engine", "hf"])
def test_a_min_p_of_one_picks_the_plain_forwards_likeliest_token(name):
    model = tiny.model()
    prompts = tiny.prompts(3, 5)
    rollout = build_rollout(RolloutConfig(name), model)
    for sampling in (SamplingConfig(6, min_p=1), SamplingConfig(6, temperature=0)):
        batch = rollout.generate(tiny.request(prompts), sampling)
        for prompt, response in zip(prompts, tiny.responses(batch), strict=True):
            logits = model(tiny.request([prompt + response]).prompt_ids).logits[0]
            assert response == logits[len(prompt) - 1 : -1].argmax(1).tolist()


def test_the_stub_needs_no_model(tokenizer):
    def generate_texts(replies, sampling):
        rollout = build_rollout(RolloutConfig("stub"), tokenizer=tokenizer, replies=replies)
        batch = rollout.generate(tiny.request([[4], [5], [6]]), sampling)
        return tokenizer.batch_decode(tiny.responses(batch))

    def repeat_prompt(prompt):
        return prompt * 2

    assert generate_texts(["ab", "cdeu"], SamplingConfig(3)) == ["ab<eos>", "cde", "ab<eos>"]
    assert generate_texts(repeat_prompt, SamplingConfig(9)) == ["11<eos>", "22<eos>", "33<eos>"]
    assert generate_texts("ab", SamplingConfig(9, min_new_tokens=3)) == ["aba<eos>"] * 3
    assert generate_texts([4, 5], SamplingConfig(9)) == ["12<eos>"] * 3
    with pytest.raises(ValueError, match="replies must be"):
        generate_texts([], SamplingConfig(1))


@pytest.mark.slow
def test_training_through_the_hf_engine_is_plain_grpo(config):
    config["rl"]["rollout"] = {"engine": "hf"}
    config["zero_optimization"]["stage"] = 3
    Trainer(config).train()
    plain_grpo.assert_run_matches(config)


@pytest.mark.slow
def test_training_through_a_users_engine_is_plain_grpo(config, user_engines, tmp_path):
    log = tmp_path / "log"
    config["rl"]["rollout"] = {"engine": f"{user_engines}:Logging", "options": {"log": str(log)}}
    Trainer(config).train()
    plain_grpo.assert_run_matches(config)
    assert log.read_text() == "123"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("Incomplete", {}, "lacks sync_weights"), ("Logging", {"lag": 1}, "rollout.options")],
)
def test_a_users_engine_that_cannot_be_built_is_refused(
    config, user_engines, name, options, message
):
    config["rl"]["rollout"] = {"engine": f"{user_engines}:{name}", "options": options}
    with pytest.raises(InputError, match=message):
        Trainer(config)
