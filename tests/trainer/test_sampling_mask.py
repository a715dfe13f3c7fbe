"""With filters, the update is that of the policy that sampled."""

import collections
import copy
import dataclasses
import math

import numpy as np
import plain_grpo
import pytest
import tiny
import torch
from marks import on_gpu
from runs import crash, make_resumable_config, run_two_turns

from deepspeed_rl import Callback, RolloutConfig, SamplingConfig, Trainer, build_rollout
from deepspeed_rl.kernels.masked_logprobs import NO_FILTERS, TokenSets
from deepspeed_rl.model.policy import Row
from deepspeed_rl.rollout.backends.hf import HFRollout
from deepspeed_rl.rollout.sampling_masks import decode_masks

PROMPT = "1+1="
LENGTH = 2
SAMPLES = 192


@pytest.fixture
def config(config):
    config["rl"]["reward_workers"] = 0
    return config


def enumerate_replies(model, prompt, sampling):
    """Returns the filtered policy's probability of each reply that it can give, with a gradient."""
    replies = {(): torch.tensor(1.0)}
    for index in range(LENGTH):
        longer = {}
        for reply, probability in replies.items():
            logits = model(torch.tensor([[*prompt, *reply]])).logits[0, -1]
            (is_kept,) = plain_grpo.find_kept(logits[None], sampling, [index])
            probs = (logits / sampling["temperature"]).masked_fill(~is_kept, -torch.inf).softmax(0)
            for token in is_kept.nonzero()[:, 0].tolist():
                longer[(*reply, token)] = probability * probs[token]
        replies = longer
    return replies


def get_value(reply):
    return math.sin(reply[0] + 7 * reply[1])


def measure_gradient_error(config, filters):
    """Returns the relative error of the expected update, which a single step gives exactly.

    A reply's reward is its value times its probability, shared among the samples that gave it.
    """
    rl = config["rl"]
    sampling = {"temperature": 2.0, "eos_token_ids": [], **filters}
    model = plain_grpo.load(rl["model"])
    replies = enumerate_replies(model, tiny.tokenizer().encode(PROMPT), sampling)
    sum(probability * get_value(reply) for reply, probability in replies.items()).backward()
    probabilities = {reply: probability.item() for reply, probability in replies.items()}

    def reward(completion_ids, **_):
        samples = list(map(tuple, completion_ids))
        counts = collections.Counter(samples)
        assert counts.keys() == probabilities.keys()
        return [get_value(each) * probabilities[each] / counts[each] for each in samples]

    del rl["data"], rl["reward"]
    rl["sampling"] = sampling | {"max_new_tokens": LENGTH, "n_samples_per_prompt": SAMPLES}
    rl["algorithm"] = rl.get("algorithm", {}) | {"advantage": "return"}
    rl |= {"steps": 1, "prompts_per_step": 1}
    # This undoes the mean over the actions.
    config["optimizer"]["params"]["lr"] = SAMPLES * LENGTH
    Trainer(config, data=[{"prompt": PROMPT}], reward=reward).train()

    trained = plain_grpo.load(f"{rl['output_dir']}/final")
    pairs = list(zip(trained.parameters(), model.parameters(), strict=True))
    update = torch.cat([(after - before).flatten() for after, before in pairs])
    gradient = torch.cat([before.grad.flatten() for _, before in pairs])
    return ((update - gradient).norm() / gradient.norm()).item()


ALL_FILTERS = {"top_k": 6, "top_p": 0.6, "min_p": 0.3, "suppress_tokens": [13, 14]}


@pytest.mark.parametrize(
    ("filters", "engine"),
    [
        ({"top_k": 3}, "hybrid_engine"),
        ({"top_p": 0.2}, "hybrid_engine"),
        ({"min_p": 0.7, "suppress_tokens": [13, 14]}, "hf"),
        on_gpu(ALL_FILTERS, "hybrid_engine"),
    ],
)
def test_the_expected_update_is_the_filtered_policys_gradient(config, filters, engine):
    config["rl"] |= {"rollout": {"engine": engine, "compile": False}, "compile": False}
    assert measure_gradient_error(config, filters) < 1e-4


def test_without_the_mask_it_is_not(config):
    config["rl"]["algorithm"] = {"sampling_mask": False}
    assert measure_gradient_error(config, {"top_k": 3}) > 0.1


def test_later_updates_of_several_turns_keep_the_samplers_sets(config):
    rl = config["rl"]
    config["train_batch_size"] = 4
    del rl["reward"]
    rl["sampling"] |= {"top_p": 0.7, "min_new_tokens": 3, "suppress_tokens": [20]}
    # The cache is small enough for requests to be preempted.
    rl |= {"steps": 1, "rollout": {"kv_cache_tokens": 60}}
    (metrics,) = Trainer(config, workflow=run_two_turns).train()
    assert metrics["sampling_mask/inexact"] == 0
    assert 0.55 < metrics["sampling_mask/probability"] < 0.8
    assert metrics["importance/mean"] == pytest.approx(1, abs=1e-4)
    plain_grpo.assert_run_matches(config)


def test_bans_alone_are_exact_at_any_size(config):
    config["train_batch_size"] = 6
    config["rl"]["steps"] = 1
    config["rl"]["sampling"] |= {"min_new_tokens": 3, "suppress_tokens": [4, 5]}
    (metrics,) = Trainer(config).train()
    assert metrics["sampling_mask/inexact"] == 0
    assert 29 < metrics["sampling_mask/size"] < 30
    plain_grpo.assert_run_matches(config)


@pytest.mark.parametrize("cause", ["the width", "the engine"])
def test_sets_that_were_not_recorded_are_found_again_and_counted(
    config, cause, monkeypatch, caplog
):
    rl = config["rl"]
    rl["steps"] = 1
    rl["sampling"] |= {"top_p": 0.5, "min_new_tokens": 4, "suppress_tokens": [4, 5]}
    rl["rollout"] = {"sampling_mask_width": 2}
    if cause == "the engine":
        rl["rollout"] = {"engine": "hf"}
        monkeypatch.setattr(HFRollout, "records_sampling_masks", False)
        monkeypatch.setattr("deepspeed_rl.rollout.backends.hf._append_masks", lambda *_: None)
    (metrics,) = Trainer(config).train()
    assert metrics["sampling_mask/inexact"] == 1
    assert metrics["importance/mean"] == pytest.approx(1, abs=1e-4)
    assert ("falls back to filtering its own logits" in caplog.text) == (cause == "the engine")
    plain_grpo.assert_run_matches(config)


def test_a_reference_and_a_teacher_that_equal_the_policy_teach_nothing(config):
    rl = config["rl"]
    del rl["reward"]
    rl["steps"] = 1
    rl["sampling"]["top_k"] = 2
    rl["algorithm"] = {"name": "distill", "teacher": rl["model"], "kl_coef": 1.0}
    (metrics,) = Trainer(config).train()
    assert metrics["sampling_mask/size"] == 2
    for name in "kl", "kl/teacher", "loss", "grad_norm":
        assert metrics[name] == pytest.approx(0, abs=1e-5)
    # Within two tokens, it would be at most log 2.
    assert metrics["entropy"] > 2


def test_a_certain_policy_has_no_gradient_from_the_kl_either(config, tmp_path):
    """With huge logits, a log-sum-exp that was rounded in another way is far off."""
    rl = config["rl"]
    model = plain_grpo.load(rl["model"])
    model.model.norm.weight.data *= 1e5
    model.save_pretrained(tmp_path / "certain")
    tiny.tokenizer().save_pretrained(tmp_path / "certain")
    rl["algorithm"] = {"kl_coef": 0.5, "reference": rl["model"]}
    rl |= {"steps": 1, "model": str(tmp_path / "certain")}
    rl["sampling"] |= {"temperature": 0.7, "top_p": 0.8}
    (metrics,) = Trainer(config).train()
    assert metrics["sampling_mask/size"] == 1
    assert metrics["kl"] > 0.1
    assert metrics["grad_norm"] == 0


def test_a_reward_beside_a_divergence_has_the_mask(config):
    rl = config["rl"]
    rl["steps"] = 1
    rl["sampling"]["top_k"] = 3
    # The teacher is the policy, so the divergence has no gradient.
    rl["algorithm"] = {"teacher": rl["model"], "teacher_weight": 1.0, "divergence": "forward_kl"}
    Trainer(config).train()
    plain_grpo.assert_run_matches(config)


@pytest.mark.parametrize("packs", [True, False])
def test_equal_samples_may_have_different_sets(packs):
    model = tiny.model()
    tokens = np.array([3, 4, 5])
    id_lists = [[5, 6, 9], [5, 7, 8], [5, 6, 9], [5]]
    rows = []
    for ids in id_lists:
        filters = np.array([NO_FILTERS], np.float32)
        banned = np.full((1, 8), -1, np.int32)
        sets = TokenSets(np.array([len(ids)]), np.array(ids, np.int32), filters, banned)
        rows.append(Row(tokens, tokens == 5, sampling_masks=sets))
    output = tiny.policy(model, packs)(rows, torch.device("cpu"))
    logits = model(torch.tensor([[3, 4]])).logits[0, -1]
    expected = torch.stack([logits[ids].log_softmax(0)[0] for ids in id_lists])
    torch.testing.assert_close(output.masked_logprobs, expected)
    torch.testing.assert_close(output.logprobs, logits.log_softmax(0)[5].expand(4))


def test_each_token_keeps_the_set_of_the_weights_that_sampled_it():
    model = tiny.model()
    models = [copy.deepcopy(model)]
    engine = build_rollout(RolloutConfig(kv_cache_tokens=99, sampling_mask_width=8), model)
    sampling = {"top_k": 3, "eos_token_ids": []}
    with engine.awake():
        completion = engine.submit([3, 4], SamplingConfig(6, seed=0, **sampling))
        for _ in range(3):
            engine.step()
    tiny.perturb(model)
    models.append(model)
    engine.sync_weights(1)
    with engine.awake():
        engine.resume(completion)
        while engine.is_busy:
            engine.step()

    tokens = np.array([3, 4, *completion.generated_ids])
    masks = bytes(completion.sampling_masks)
    entries = decode_masks(masks, tokens, np.arange(8) > 1)
    expected = []
    for each in models:
        logits = each(torch.tensor(tokens[None])).logits[0, 1:-1]
        expected.append(plain_grpo.find_kept(logits, sampling, range(6)).nonzero()[:, 1].tolist())
    assert entries.ids.tolist() == expected[0][:9] + expected[1][9:] != expected[1]

    # A workflow has left the first two actions out, and cut off the last.
    edited = decode_masks(masks, tokens[:-1], np.arange(7) > 3)
    assert edited.positions.tolist() == [4, 5, 6]
    assert edited.ids.tolist() == entries.ids[6:15].tolist()


def test_tokens_that_a_workflow_has_moved_get_no_other_tokens_set(config):
    async def drop_hint(task, model):
        await model.generate([5, *task.prompt_ids])
        (experience,) = model.experiences(0.0)
        return dataclasses.replace(
            experience, tokens=experience.tokens[1:], action_mask=experience.action_mask[1:]
        )

    class CountRepeats(Callback):
        repeats = 0

        def on_rollout(self, state, experiences):
            self.repeats = sum((np.diff(each.generated_ids) == 0).sum() for each in experiences)

    rl = config["rl"]
    del rl["reward"]
    rl |= {"steps": 1, "max_logprob_gap": 99}
    rl["sampling"] |= {"top_k": 20, "temperature": 1.5, "eos_token_ids": []}
    counter = CountRepeats()
    (metrics,) = Trainer(config, workflow=drop_hint, callbacks=[counter]).train()
    # A repeated token now lies where its twin was sampled.
    assert counter.repeats
    assert metrics["sampling_mask/inexact"] == 1


def test_a_job_that_only_evaluates_records_nothing(config, monkeypatch):
    monkeypatch.delattr("deepspeed_rl.kernels.sampling_mask.sample_with_mask")
    config["rl"]["sampling"]["top_p"] = 0.8
    config["rl"]["data"]["eval"] = config["rl"]["data"]["train"]
    assert "eval/reward" in Trainer(config).evaluate()


@pytest.mark.slow
def test_a_resumed_run_has_the_masks_of_its_saved_groups(project, tmp_path):
    config = make_resumable_config(project, tmp_path / "run", 0, steps=4, max_staleness=1)
    del config["rl"]["reward"]
    config["rl"]["sampling"] |= {"top_p": 0.8, "repetition_penalty": 1.2}
    crash(config, 3, workflow=run_two_turns)
    assert list((tmp_path / "run").glob("checkpoints/step-2/groups/*"))
    history = Trainer(config, workflow=run_two_turns).train()
    assert [row["sampling_mask/inexact"] for row in history] == [0] * 4
