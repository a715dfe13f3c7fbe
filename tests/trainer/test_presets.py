"""Every preset, through the trainer: it is exact in any ZeRO stage on any ranks, and it learns."""

import math
from pathlib import Path

import plain_rl
import pytest
import ranks
import runs
import tiny
import torch

from deepspeed_rl import Callback, Trainer
from deepspeed_rl.config.algorithm import PRESETS
from deepspeed_rl.errors import InputError

CRITIC = {"optimizer": {"type": "SGD", "params": {"lr": plain_rl.CRITIC_LR}}, "warmup_steps": 1}
PPO = {"name": "ppo", "critic": CRITIC, "kl_coef": 0.5, "updates": 2, "epochs": 2}

# Each case has a ZeRO stage and an `rl.algorithm`.
CASES = {
    "dr_grpo": (1, {"name": "dr_grpo", "updates": 2}),
    "gspo": (2, {"name": "gspo", "updates": 2, "entropy_coef": 0.05}),
    "cispo": (3, {"name": "cispo", "epochs": 2}),
    "rloo": (2, {"name": "rloo", "kl_coef": 0.1, "kl_in": "reward", "average": "sequence"}),
    "reinforce_pp": (3, {"name": "reinforce_pp", "kl_coef": 0.1, "kl_in": "reward"}),
    "distill, stage 2": (2, {"name": "distill"}),
    "distill, stage 3": (3, {"name": "distill", "updates": 3}),
    "divergence": (
        3,
        {"name": "grpo", "divergence": 0.3, "teacher_weight": 0.5, "updates": 2, "epochs": 2},
    ),
    **{f"ppo, stage {stage}": (stage, PPO) for stage in range(4)},
}


@pytest.fixture
def config(config):
    # Starting a reward's worker would take longer than most of these runs.
    config["rl"]["reward_workers"] = 0
    return config


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """The folder of a model that prefers the digit 7."""
    folder = tmp_path_factory.mktemp("teacher")
    model = tiny.model("phi", seed=1, vocab_size=40)
    with torch.no_grad():
        model.lm_head.bias[tiny.tokenizer().encode("7")] = 8
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def make_config(name, project, folder, teacher):
    stage, algorithm = CASES[name]
    if algorithm["name"] == "distill" or "divergence" in algorithm:
        algorithm = algorithm | {"teacher": teacher}
    config = tiny.config(project, folder)
    config["optimizer"]["params"]["lr"] = 0.05
    config["zero_optimization"] |= {"stage": stage, "stage3_param_persistence_threshold": 40}
    config["rl"] |= {"algorithm": algorithm, "reward_workers": 0}
    return config


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_rank_and_one_micro_batch(name, project, tmp_path, teacher):
    config = make_config(name, project, tmp_path, teacher)
    config["rl"] |= {"micro_batch_tokens": 9999, "activation_checkpointing": False}
    Trainer(config).train()
    plain_rl.assert_run_matches(config)


@pytest.fixture(scope="module")
def runs_on_two_ranks(project, tmp_path_factory, teacher):
    """The configs of all cases, by name, after one launch has trained them all."""
    folder = tmp_path_factory.mktemp("two ranks")
    configs = {}
    for name, (stage, _) in CASES.items():
        configs[name] = make_config(name, project, folder / name, teacher)
        configs[name]["rl"] |= {"micro_batch_tokens": 24, "activation_checkpointing": stage != 1}
    configs["ppo, stage 3"]["zero_optimization"] |= {
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
    }
    ranks.train(2, *configs.values())
    return configs


@pytest.mark.slow
@pytest.mark.xdist_group("presets on two ranks")
@pytest.mark.parametrize("name", CASES)
def test_two_ranks_small_micro_batches_checkpointing_and_offload(runs_on_two_ranks, name):
    plain_rl.assert_run_matches(runs_on_two_ranks[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*(name for name in PRESETS if name not in ("sft", "dpo")), "lora"]
)
def test_a_tiny_model_learns(config, teacher, name):
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 5e-3}}
    config["rl"] |= {
        "steps": 25,
        "sampling": {"max_new_tokens": 2, "n_samples_per_prompt": 16},
        "reward": "last_number",
        "algorithm": {"name": name},
    }
    rows = [{"prompt": "a=", "answer": 3}, {"prompt": "b=", "answer": 7}]
    if name == "lora":
        config["optimizer"]["params"]["lr"] = 2e-2
        config["rl"] |= {"algorithm": {}, "lora": {"r": 8}}
    elif name == "distill":
        config["rl"]["algorithm"]["teacher"] = teacher
        rows = [row | {"answer": 77} for row in rows]
    elif name == "dapo":
        # With two tokens, the full penalty would outweigh a right answer and its EOS.
        config["rl"]["algorithm"]["overlong_penalty"] = 0.01

    history = Trainer(config, data=rows, eval_data=rows * 32).train()
    assert history[0]["eval/reward"] < 0.2
    assert history[-1]["eval/reward"] > 0.7


def test_the_metrics_that_explain_a_run(config):
    config["rl"] |= {"steps": 1, "algorithm": {"name": "ppo", "kl_coef": 0.1, "epochs": 3}}
    config["optimizer"]["params"]["lr"] = 1
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_min_lr": 1, "warmup_max_lr": 1}}
    (metrics,) = Trainer(config).train()
    assert 0 < metrics["clip_fraction"] < 1
    # No distribution over 32 tokens has more entropy than the uniform one.
    assert 2 < metrics["entropy"] < math.log(32)
    assert metrics["kl"] > 0
    assert metrics["importance/mean"] == pytest.approx(1, abs=1e-4)
    assert metrics["importance/limited"] == 0
    assert metrics["value/mean"] == 0
    assert metrics["value/error"] > 0
    assert metrics["groups/no_signal"] == 0


@pytest.mark.parametrize(("tries", "filtered", "no_signal"), [(4, 6, 0), (3, 4, 0.5)])
def test_dynamic_sampling_refills_a_bounded_number_of_times(
    config, project, tries, filtered, no_signal
):
    config["rl"] |= {
        "steps": 1,
        "prompts_per_step": 2,
        "reward": f"{project / 'rewards.py'}:only_task_zero",
        "algorithm": {"dynamic_sampling": True, "max_sampling_tries": tries},
    }
    # In this order, the rewards differ within every seventh group.
    config["rl"]["data"]["shuffle"] = False
    (metrics,) = Trainer(config).train()
    assert metrics["tasks/filtered"] == filtered
    assert metrics["groups/no_signal"] == no_signal


USER_FUNCTIONS = """
def centered(rollouts):
    means = rollouts.rewards.view(-1, 4).mean(1)
    return rollouts.rewards - means[rollouts.groups]

def reinforce(actions):
    return -actions.advantages * (actions.logprobs - actions.old_logprobs).exp()

def averaged(actions):
    return reinforce(actions).mean()
"""


def test_a_users_advantage_and_loss(config, tmp_path):
    (tmp_path / "own.py").write_text(USER_FUNCTIONS)
    config["rl"]["algorithm"] = {
        "advantage": f"{tmp_path}/own.py:centered",
        "loss": f"{tmp_path}/own.py:reinforce",
        "average": "constant",
    }
    Trainer(config).train()
    plain_rl.assert_run_matches(runs.with_rl_keys(config, algorithm={"name": "dr_grpo"}))


def test_a_users_loss_must_leave_the_averaging_to_the_trainer(config, tmp_path):
    (tmp_path / "own.py").write_text(USER_FUNCTIONS)
    config["rl"]["algorithm"] = {"loss": f"{tmp_path}/own.py:averaged"}
    with pytest.raises(InputError, match="one value for each action"):
        Trainer(config).train()


def test_callbacks_log_and_stop(config):
    events = []

    class StopAtStepTwo(Callback):
        def on_rollout(self, state, experiences):
            state.log({"experiences": len(experiences)})

        def on_step(self, state):
            assert "loss" in state.metrics
            events.append(state.step)
            if state.step == 2:
                state.stop()

        def on_evaluation(self, state):
            assert "eval/reward" in state.metrics
            events.append("evaluated")

        def on_save(self, state, folder):
            state.log({"saved": (folder / "config.json").exists()})

    config["rl"]["data"]["eval"] = config["rl"]["data"]["train"]
    Trainer(config, callbacks=[StopAtStepTwo()]).train()
    assert events == ["evaluated", 1, 2, "evaluated"]
    last = tiny.read_lines(Path(config["rl"]["output_dir"], "metrics.jsonl"))[-1]
    assert (last["step"], last["experiences"], last["saved"]) == (2, 12, 1)


@pytest.mark.parametrize("engine", ["hybrid_engine", "hf"])
def test_an_fp32_head_in_sampling_and_training(config, tokenizer, engine):
    """The layer adds nothing, so only the head's rounding can part bf16 from exact arithmetic."""
    model = tiny.model(num_hidden_layers=1).bfloat16()
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        hidden = model.model(torch.arange(32)[:, None]).last_hidden_state[:, 0]
        # The next token then depends only on the current one.
        exact_logprobs = (hidden.double() @ model.lm_head.weight.double().T).log_softmax(1)
    sampled = []

    class KeepExperiences(Callback):
        def on_rollout(self, state, experiences):
            sampled.extend(experiences)

    config["bf16"] = {"enabled": True}
    config["rl"] |= {"steps": 1, "fp32_head": True, "rollout": {"engine": engine}, "compile": False}
    trainer = Trainer(config, model=model, tokenizer=tokenizer, callbacks=[KeepExperiences()])
    assert trainer.train()[0]["logprob_gap"] < 1e-5
    assert len(sampled) == 12
    for experience in sampled:
        tokens = experience.tokens
        expected = exact_logprobs[tokens[:-1], tokens[1:]][experience.action_mask[1:]]
        assert experience.logprobs == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "sampling", "message"),
    [
        ({"name": "rloo"}, {"n_samples_per_prompt": 1}, "one sample teaches nothing"),
        (
            {"name": "ppo", "dynamic_sampling": True},
            {"n_samples_per_prompt": 1},
            "one sample teaches nothing",
        ),
        ({"name": "gspo"}, {"temperature": 0}, "greedy ones are all alike"),
        ({"name": "distill"}, {}, "teacher is missing"),
        ({"name": "distill", "teacher": "chat"}, {}, "another vocabulary than the policy"),
        ({"teacher": "chat"}, {}, "teacher has no effect"),
        ({"critic": {"warmup_steps": 1}}, {}, "critic has no effect"),
        (
            {"name": "ppo", "critic": {"optimizer": {"type": "Adamm"}}},
            {},
            "critic: Unknown optimizer.type",
        ),
        ({"kl_coef": 1, "kl_estimator": "k1"}, {}, "gradient of zero"),
        ({"name": "ppo", "critic": {"warmup_steps": 3}}, {}, "leaves the policy no step"),
        ({"name": "sft", "whiten": True}, {"n_samples_per_prompt": 1}, "nothing would be learned"),
        ({"name": "cispo", "clip_high": 4}, {}, "Set max_ratio"),
        ({"correction_mode": "mask"}, {}, "correction is off"),
        ({"loss": "cisp"}, {}, "Did you mean 'cispo'"),
        ({"average": "tokens"}, {}, "'token', 'sequence' or 'constant'"),
        ({"clip_low": 2}, {}, r"clip_low must lie in \[0, 1\]"),
        ({"updates": 5}, {}, "a step has 12 sequences"),
    ],
)
def test_what_cannot_work_is_refused(config, chat_model, algorithm, sampling, message):
    if "teacher" in algorithm:
        algorithm = algorithm | {"teacher": chat_model}
    config["rl"]["algorithm"] = algorithm
    config["rl"]["sampling"] |= sampling
    with pytest.raises(InputError, match=message):
        Trainer(config)


def test_the_critics_warmup_is_compared_with_the_steps_that_epochs_give(config):
    config["rl"]["algorithm"] = {"name": "ppo", "critic": {"warmup_steps": 20}}
    del config["rl"]["steps"]
    config["rl"]["epochs"] = 100
    Trainer(config)
    config["rl"]["epochs"] = 1
    with pytest.raises(InputError, match="leaves the policy no step"):
        Trainer(config)
