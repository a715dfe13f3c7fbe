"""The kinds of run, and for each key of the schema a value that should change a run."""

import json
import shutil
from typing import NamedTuple

import tiny

USER_CODE = '''
import time

def variety(completions, scale=1.0, **_):
    return [scale * (sum(map(ord, str(text))) % 7) / 6 for text in completions]

def other(completions, **_):
    return [len(text) / 4 for text in completions]

def mostly_equal(completions, prompts, **_):
    return [1.0] * len(completions)

def slow(completions, **_):
    time.sleep(0.05 * any(sum(map(ord, str(text))) % 3 == 0 for text in completions))
    return variety(completions)

class FirstRow:
    def choose(self, candidate):
        return 0

class Game:
    def __init__(self, opening="1+"):
        self.opening = opening

    def reset(self, seed=0):
        self.turns = 0
        return f"{self.opening}{seed % 10}=?", {}

    def step(self, text):
        self.turns += 1
        return "2+2=?", variety([text])[0], self.turns == 2, False, {}

class OtherGame(Game):
    def __init__(self):
        super().__init__("7-")

class SlowGame(Game):
    def step(self, text):
        time.sleep(0.05)
        return super().step(text)

class FlakyGame(Game):
    def reset(self, seed=None):
        if seed % 3:
            raise ConnectionError("no game")
        return super().reset(seed)

async def two_turns(task, model, question="3?"):
    messages = task.prompt or [{"role": "user", "content": "1?"}]
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    first = await model.chat(messages)
    second = await model.chat([*messages, first.message, {"role": "user", "content": question}])
    return model.experiences(None if task.reward else variety([first.text, second.text]))

async def one_turn(task, model):
    reply = await model.chat([{"role": "user", "content": "2?"}])
    return model.experiences(variety([reply.text])[0])

def add(a: int) -> int:
    """Adds.

    Args:
        a: A number.
    """
    return a + 1

def always_calls(text, tools):
    return "", [{"name": "add", "arguments": {"a": 1}}]
'''

DATA_SET_CARD = """---
configs:
- config_name: first
  default: true
  data_files: [{split: train, path: train.jsonl}, {split: test, path: eval.jsonl}]
- config_name: second
  data_files: [{split: train, path: other.jsonl}]
---
"""


def write_project(folder):
    """Writes what the cases name. All paths in them are relative to the folder."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ style }}" + tiny.CHAT_TEMPLATE
    for name, seed in ("model", 0), ("other_model", 1):
        model = tiny.model("llama", seed, num_hidden_layers=1, max_position_embeddings=1024)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    for name, numbers in ("train", range(6)), ("eval", [7, 8]), ("other", [9, 3, 5]):
        rows = [
            {
                "prompt": [{"role": "user", "content": "+".join([str(i)] * (1 + i % 3))}],
                "text": f"{i}=",
                "answer": str(i),
                "target": str(i + 1),
                "completion": "12345"[: 1 + i % 4],
                "chosen": "12345"[: 1 + i % 4],
                "rejected": "98"[: 1 + i % 2],
            }
            for i in numbers
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shutil.copytree(folder, folder / "data_set", ignore=shutil.ignore_patterns("*model"))
    (folder / "data_set/README.md").write_text(DATA_SET_CARD)
    (folder / "user.py").write_text(USER_CODE)
    return folder


DATA = {"train": "train.jsonl", "eval": "eval.jsonl"}
ENV = {"id": "user.py:Game", "eval_episodes": 2}
REWARD = {"name": "user.py:variety"}
BASE = {
    # The rate is high, and there are two updates a step, so that the ratios reach their clips.
    "optimizer": {"type": "SGD", "params": {"lr": 0.3}},
    "zero_optimization": {"stage": 0},
    "rl": {
        "model": "model",
        "steps": 2,
        "prompts_per_step": 2,
        "reward_workers": 0,
        "sampling": {"max_new_tokens": 5, "n_samples_per_prompt": 3},
        "algorithm": {"epochs": 2},
        "rollout": {"kv_cache_tokens": 2048},
    },
}
# Each mode's settings, by their dotted keys.
MODES = {
    "rows": {"rl.data": DATA, "rl.reward": REWARD},
    "environment": {"rl.env": ENV},
    "workflow": {"rl.workflow": "user.py:two_turns"},
    "mixture": {
        "rl.sources": [
            {"name": "rows", "data": DATA, "reward": REWARD},
            {"name": "game", "env": ENV},
        ]
    },
    "sft": {"rl.data": DATA, "rl.algorithm.name": "sft", "rl.sampling.n_samples_per_prompt": 1},
    "dpo": {"rl.data": DATA, "rl.algorithm.name": "dpo", "rl.sampling.n_samples_per_prompt": 1},
}


class Case(NamedTuple):
    """A key's new value.

    Attributes:
        value: It differs from the value that the key has in any mode.
        given: The other settings that the key needs in order to act. Without them it must be
            refused, unless it `is_limit`.
        is_limit: True if the key acts only on an event, which `given` brings about.
        mode: A mode in which it must take effect.
    """

    value: object
    given: dict = {}  # noqa: RUF012 (never changed)
    is_limit: bool = False
    mode: str = "rows"


def algorithm(**settings):
    return {f"rl.algorithm.{key}": value for key, value in settings.items()}


SELF_TEACHER = algorithm(teacher="self", teacher_context="{prompt}345", teacher_weight=1.0)
PPO = algorithm(name="ppo")
KL = algorithm(kl_coef=0.5)
TOP_K = {"rl.sampling.top_k": 3}
STALE = {"rl.max_staleness": 1}
LORA = {"rl.lora": {}}
GROUPS = {"rl.eval.sampling.n_samples_per_prompt": 4}
STRINGS = {"rl.data.prompt_key": "text"}
SLOW_REWARD = {"rl.reward": "user.py:slow"}
EQUAL_REWARDS = {"rl.reward": "user.py:mostly_equal", "rl.curriculum": {}, "rl.steps": 6}
STEP_LR = {"type": "StepLR", "params": {"step_size": 1}}
SGD = {"type": "SGD", "params": {"lr": 0.3}}
TRAINED_CRITIC = PPO | {"rl.algorithm.critic.optimizer": SGD}

CASES = {
    # DeepSpeed's part.
    "optimizer": Case({"type": "Adam", "params": {"lr": 0.01}}),
    "scheduler": Case(STEP_LR),
    "gradient_clipping": Case(0.01),
    "train_batch_size": Case(1),
    "bf16": Case({"enabled": True}),
    "bfloat16": Case({"enabled": True}),
    "csv_monitor": Case({"enabled": True}),
    # The run.
    "rl.model": Case("other_model"),
    "rl.steps": Case(1),
    "rl.epochs": Case(0.3, {"rl.steps": ...}),
    "rl.seed": Case(1),
    "rl.prompts_per_step": Case(3),
    "rl.logged_groups": Case(1),
    "rl.max_staleness": Case(1),
    "rl.fp32_head": Case(True, {"bf16": {"enabled": True}}, is_limit=True),
    "rl.rollout.fp32_head": Case(True, {"bf16": {"enabled": True}}, is_limit=True),
    "rl.rollout.engine": Case("stub"),
    "rl.rollout.options": Case({"replies": "7"}, {"rl.rollout.engine": "stub"}),
    "rl.report.steps": Case([1]),
    "rl.checkpoint.every": Case(1),
    "rl.checkpoint.keep": Case(0),
    "rl.checkpoint.best": Case(
        "step", {"rl.checkpoint": {"every": 1, "keep": 1, "best": "lr"}}, is_limit=True
    ),
    "rl.max_logprob_gap": Case(1e-12),
    "rl.max_skipped_updates": Case(
        1, {"optimizer.params.lr": 1e30, "gradient_clipping": 0}, is_limit=True, mode="sft"
    ),
    "rl.max_failure_rate": Case(
        1.0,
        {"rl.env.id": "user.py:FlakyGame", "rl.prompts_per_step": 8},
        is_limit=True,
        mode="environment",
    ),
    "rl.timeout": Case(0.01, {"rl.env.id": "user.py:SlowGame"}, is_limit=True, mode="environment"),
    "rl.reward_timeout": Case(0.02, SLOW_REWARD, is_limit=True),
    "rl.reward_timeout_score": Case(-9.0, SLOW_REWARD | {"rl.reward_timeout": 0.02}, is_limit=True),
    # Sampling and evaluation.
    "rl.sampling.max_new_tokens": Case(1021),
    "rl.sampling.temperature": Case(0.5),
    "rl.sampling.top_p": Case(0.3),
    "rl.sampling.top_k": Case(2),
    "rl.sampling.min_p": Case(0.5),
    "rl.sampling.repetition_penalty": Case(5.0),
    "rl.sampling.suppress_tokens": Case([3, 4, 5, 6, 7, 8, 9]),
    "rl.sampling.n_samples_per_prompt": Case(2),
    "rl.sampling.min_new_tokens": Case(5, {"rl.sampling.stop": list("0123456789")}, is_limit=True),
    "rl.sampling.stop": Case(list("0123456789")),
    "rl.sampling.eos_token_ids": Case(list(range(3, 11))),
    "rl.eval.every": Case(1),
    "rl.eval.pass_reward": Case(0.1, GROUPS),
    "rl.eval.pass_on": Case("variety"),
    "rl.eval.sampling.n_samples_per_prompt": Case(2),
    "rl.eval.sampling.max_new_tokens": Case(2),
    "rl.eval.sampling.temperature": Case(0.1),
    "rl.eval.sampling.top_p": Case(0.1),
    "rl.eval.sampling.top_k": Case(1),
    "rl.eval.sampling.min_p": Case(0.9),
    "rl.eval.sampling.min_new_tokens": Case(
        5, {"rl.eval.sampling.stop": list("0123456789")}, is_limit=True
    ),
    "rl.eval.sampling.stop": Case(list("0123456789")),
    # The algorithm.
    "rl.algorithm.name": Case("dr_grpo"),
    "rl.algorithm.advantage": Case("centered"),
    "rl.algorithm.std_epsilon": Case(0.5),
    "rl.algorithm.whiten": Case(True),
    "rl.algorithm.turn_credit": Case("return_to_go", mode="environment"),
    "rl.algorithm.gamma": Case(0.5, algorithm(advantage="return")),
    "rl.algorithm.lam": Case(0.5, PPO),
    "rl.algorithm.loss": Case("cispo"),
    "rl.algorithm.average": Case("constant", {"rl.sampling.stop": list("01234")}, is_limit=True),
    "rl.algorithm.clip_low": Case(0.001),
    "rl.algorithm.clip_high": Case(0.001),
    "rl.algorithm.dual_clip": Case(1.0),
    "rl.algorithm.max_ratio": Case(1.0, algorithm(loss="cispo")),
    "rl.algorithm.sampling_mask": Case(False, TOP_K),
    "rl.rollout.sampling_mask_width": Case(1, TOP_K),
    "rl.algorithm.kl_coef": Case(0.5),
    "rl.algorithm.kl_in": Case("reward", KL),
    "rl.algorithm.kl_estimator": Case("k2", KL),
    "rl.algorithm.kl_by_ratio": Case(True, KL),
    "rl.algorithm.entropy_coef": Case(0.1),
    "rl.algorithm.correction": Case("none", STALE, is_limit=True),
    "rl.algorithm.correction_mode": Case("mask", STALE | algorithm(correction_limit=1.0)),
    "rl.algorithm.correction_limit": Case(1.0, STALE),
    "rl.algorithm.dynamic_sampling": Case(
        True, {"rl.reward": "user.py:mostly_equal"}, is_limit=True
    ),
    "rl.algorithm.max_sampling_tries": Case(
        2, {"rl.reward": "user.py:mostly_equal"} | algorithm(dynamic_sampling=True)
    ),
    "rl.algorithm.overlong_penalty": Case(1.0, {"rl.sampling.stop": list("01234")}, is_limit=True),
    "rl.algorithm.overlong_buffer": Case(
        4, {"rl.sampling.stop": list("01234")} | algorithm(overlong_penalty=1.0)
    ),
    "rl.algorithm.mask_truncated": Case(True),
    "rl.algorithm.updates": Case(2),
    "rl.algorithm.epochs": Case(1),
    "rl.algorithm.reference": Case("other_model", KL),
    "rl.algorithm.teacher": Case("model", algorithm(teacher="other_model", teacher_weight=1.0)),
    "rl.algorithm.teacher_weight": Case(2.0, algorithm(teacher="other_model", teacher_weight=1.0)),
    "rl.algorithm.teacher_context": Case("{prompt}12", SELF_TEACHER),
    "rl.algorithm.max_context_tokens": Case(1, SELF_TEACHER),
    "rl.algorithm.success_reward": Case(
        0.1, SELF_TEACHER | algorithm(teacher_context="{successful_reply}")
    ),
    "rl.algorithm.divergence": Case(0.5, algorithm(teacher="other_model", teacher_weight=1.0)),
    "rl.algorithm.critic.model": Case("other_model", PPO),
    "rl.algorithm.critic.optimizer": Case(SGD, PPO),
    "rl.algorithm.critic.scheduler": Case(STEP_LR, TRAINED_CRITIC),
    "rl.algorithm.critic.warmup_steps": Case(1, PPO),
    "rl.algorithm.critic.value_clip": Case(0.001, TRAINED_CRITIC),
    # Adapters. Any key of the block adds the block, so each is tried against it.
    "rl.lora.r": Case(2, LORA),
    "rl.lora.alpha": Case(100, LORA),
    "rl.lora.target_modules": Case(["q_proj"], LORA),
    "rl.lora.merge": Case(True, LORA),
    "rl.lora.options": Case({"use_rslora": True}, LORA),
    # Tasks. In the mixture, each of these is also tried within each source.
    "rl.data.train": Case("other.jsonl"),
    "rl.data.eval": Case("other.jsonl"),
    "rl.data.subset": Case("second", {"rl.data": {"train": "data_set"}}),
    "rl.data.train_split": Case("test", {"rl.data.train": "data_set"}),
    "rl.data.eval_split": Case("train", {"rl.data.eval": "data_set"}),
    "rl.data.prompt_key": Case("text"),
    "rl.data.answer_key": Case("target"),
    "rl.data.template": Case("{}=?"),
    "rl.data.system_prompt": Case("abc"),
    "rl.data.apply_chat_template": Case(True, STRINGS, is_limit=True),
    "rl.data.chat_template_args": Case({"style": "xyz"}),
    "rl.data.max_prompt_tokens": Case(8),
    "rl.data.max_length": Case(8, mode="sft"),
    "rl.data.overlong": Case("skip", {"rl.data.max_prompt_tokens": 9}, is_limit=True),
    "rl.data.shuffle": Case(False),
    "rl.data.stream": Case(True),
    "rl.env.id": Case("user.py:OtherGame", mode="environment"),
    "rl.env.args": Case({"opening": "9-"}, mode="environment"),
    "rl.env.template": Case("x {observation}", mode="environment"),
    "rl.env.system_prompt": Case("abc", mode="environment"),
    "rl.env.apply_chat_template": Case(False, mode="environment"),
    "rl.env.history": Case(False, mode="environment"),
    "rl.env.max_turns": Case(1, mode="environment"),
    "rl.env.max_observation_chars": Case(2, mode="environment"),
    "rl.env.eval_episodes": Case(1, mode="environment"),
    "rl.reward.name": Case("user.py:other"),
    "rl.reward.weight": Case(2.0),
    "rl.reward.args": Case({"scale": 3.0}),
    "rl.reward.label": Case("mine"),
    "rl.workflow": Case("user.py:one_turn", mode="workflow"),
    "rl.workflow_args": Case({"question": "4?"}, mode="workflow"),
    "rl.tools": Case(["user.py:add"]),
    "rl.tool_parser": Case(
        "user.py:always_calls", {"rl.tools": ["user.py:add"], "rl.workflow_args": {"max_turns": 2}}
    ),
    "rl.curriculum.skip_easy": Case(0.0, EQUAL_REWARDS, is_limit=True),
    "rl.curriculum.skip_hard": Case(0.0, EQUAL_REWARDS | {"rl.eval.pass_reward": 2}, is_limit=True),
    "rl.curriculum.max_skip": Case(0.0, EQUAL_REWARDS, is_limit=True),
    "rl.sampler": Case("user.py:FirstRow"),
    "rl.sources.0.name": Case("sums", mode="mixture"),
    "rl.sources.0.weight": Case(9.0, mode="mixture"),
}

# These keys need something that the modes lack, such as images or a server, so here they must be
# refused. Each maps to a value, and to the file that tests its effect.
NEED_MORE = {
    "rl.quantization": ("nf4", "model/test_quantized.py"),
    "rl.images": (True, "model/test_images.py"),
    "rl.train_tower": (True, "model/test_images.py"),
    "rl.data.max_pixels": (100, "model/test_images.py"),
    "rl.data.image_urls": (True, "model/test_images.py"),
    "rl.data.processor_args": ({"size": 8}, "model/test_images.py"),
    "rl.data.ignored_columns": (["image"], "data/test_prompts.py"),
    "rl.env.wrappers": (["concat"], "workflows/test_environments.py"),
    "rl.env.form": ("trl", "integrations/test_other_environments.py"),
    "rl.lora.adapter": ("no_adapter", "model/test_lora.py"),
    "rl.rollout.tensor_parallel": (2, "rollout/test_tensor_parallel_decoding.py"),
    "rl.algorithm.balance_coef": (0.1, "model/test_router_replay.py"),
    "rl.algorithm.beta": (0.5, "supervised/test_against_trl.py"),
    "rl.algorithm.loss_type": ("ipo", "supervised/test_against_trl.py"),
    "rl.algorithm.loss_weights": ([2.0], "supervised/test_against_trl.py"),
    "rl.algorithm.label_smoothing": (0.1, "supervised/test_against_trl.py"),
    "rl.origin.passed": (["data"], "config/test_run_copy.py"),
    "rl.sandbox.seconds": (1.0, "rewards/test_sandbox.py"),
    "rl.sandbox.memory_mb": (100, "rewards/test_sandbox.py"),
    "rl.sandbox.processes": (4, "rewards/test_sandbox.py"),
    "rl.sandbox.output_kb": (1, "rewards/test_sandbox.py"),
    "rl.sandbox.scratch_mb": (1, "rewards/test_sandbox.py"),
    "rl.sandbox.unprotected": (True, "rewards/test_sandbox.py"),
}

# Maps modes to the keys whose cases, set alone, they accept before the model loads. Everything else
# is refused by name. SWEEP=all shows that each accepted key then changes the run.
ACCEPTED_IN = {
    "rows environment workflow mixture sft dpo": """
        optimizer scheduler gradient_clipping train_batch_size bf16 bfloat16 csv_monitor
        rl.model rl.steps rl.seed rl.prompts_per_step rl.logged_groups rl.fp32_head
        rl.report.steps rl.checkpoint.every rl.checkpoint.keep rl.checkpoint.best
        rl.max_skipped_updates rl.algorithm.updates rl.algorithm.epochs
        rl.lora.r rl.lora.alpha rl.lora.target_modules rl.lora.merge rl.lora.options
        rl.max_failure_rate
    """,
    "rows environment workflow mixture sft": """
        rl.algorithm.loss rl.algorithm.average rl.algorithm.kl_coef rl.algorithm.entropy_coef
    """,
    "rows environment workflow mixture": """
        rl.max_staleness rl.rollout.engine rl.max_logprob_gap rl.rollout.fp32_head
        rl.algorithm.balance_coef
        rl.sampling.temperature rl.sampling.top_p rl.sampling.top_k rl.sampling.min_p
        rl.sampling.repetition_penalty rl.sampling.suppress_tokens
        rl.sampling.n_samples_per_prompt rl.sampling.min_new_tokens rl.sampling.stop
        rl.sampling.eos_token_ids rl.algorithm.name rl.algorithm.advantage
        rl.algorithm.std_epsilon rl.algorithm.whiten rl.algorithm.clip_low
        rl.algorithm.clip_high rl.algorithm.dual_clip rl.algorithm.correction
        rl.algorithm.dynamic_sampling rl.algorithm.overlong_penalty rl.algorithm.mask_truncated
    """,
    "rows mixture": """
        rl.reward_timeout rl.reward_timeout_score rl.eval.pass_on
        rl.curriculum.skip_easy rl.curriculum.skip_hard rl.curriculum.max_skip rl.sampler
    """,
    "rows environment mixture sft dpo": """
        rl.eval.every
    """,
    "rows environment mixture": """
        rl.eval.sampling.n_samples_per_prompt rl.eval.sampling.max_new_tokens
        rl.eval.sampling.temperature rl.eval.sampling.top_p rl.eval.sampling.top_k
        rl.eval.sampling.min_p rl.eval.sampling.min_new_tokens rl.eval.sampling.stop
    """,
    "rows workflow sft dpo": """
        rl.data.train rl.data.eval rl.reward.name
    """,
    "rows sft": """
        rl.data.answer_key
    """,
    "dpo": """
        rl.algorithm.beta rl.algorithm.loss_type rl.algorithm.loss_weights rl.algorithm.reference
    """,
    "rows sft dpo": """
        rl.data.prompt_key rl.data.template rl.data.system_prompt rl.data.apply_chat_template
        rl.data.overlong rl.data.shuffle rl.data.stream
    """,
    "rows": """
        rl.reward.weight rl.reward.args rl.reward.label rl.tools
    """,
    "rows environment workflow sft dpo": """
        rl.data.chat_template_args
    """,
    "rows workflow": """
        rl.workflow
    """,
    "environment workflow mixture": """
        rl.timeout rl.algorithm.turn_credit
    """,
    "environment workflow sft dpo": """
        rl.sampling.max_new_tokens
    """,
    "environment": """
        rl.env.id rl.env.args rl.env.template rl.env.system_prompt rl.env.apply_chat_template
        rl.env.history rl.env.max_turns rl.env.max_observation_chars rl.env.eval_episodes
        rl.env.form
    """,
    "workflow": """
        rl.workflow_args rl.tool_parser
    """,
    "mixture": """
        rl.sources.0.name rl.sources.0.weight
    """,
}

# These keys may be accepted, and act only on what is too costly to set up here.
TESTED_ELSEWHERE = {
    "rl.output_dir": "config/test_every_setting.py",
    "rl.strict_load": "model/test_model_identity.py",
    "rl.trust_remote_code": "model/test_model_identity.py",
    "rl.rank_timeout": "distributed/test_faults.py",
    "rl.rollout.routing_replay": "model/test_router_replay.py",
    "rl.auxiliary_models.model": "workflows/test_agent_training.py",
    "rl.auxiliary_models.base_url": "integrations/test_endpoint.py",
    "rl.auxiliary_models.api_key_env": "integrations/test_endpoint.py",
    "rl.ray.runners": "trainer/test_staleness.py",
    "rl.algorithm.oversampling": "trainer/test_oversampling.py",
    "rl.origin.config": "config/test_run_copy.py",
    "rl.origin.folder": "config/test_run_copy.py",
    "rl.origin.implied": "trl_front/test_trl_scripts.py",
    "fp16": "model/test_model_identity.py",
    "tensorboard": "monitoring/test_monitors.py",
}

# These keys decide only speed or memory. With these values, a run must give the same result.
SAME_RESULT = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
    "rl.micro_batch_tokens": 64,
    "rl.memory_limit_gb": 4.0,
    "rl.compile": False,
    "rl.activation_checkpointing": True,
    "rl.max_concurrent_rollouts": 1,
    "rl.reward_workers": 0,
    "rl.env.pool_size": 1,
    "rl.sampling.continuous_batch_size": 2,
    "rl.rollout.use_graph_capture": False,
    "rl.rollout.compile": False,
    "rl.rollout.max_batch_size": 2,
    "rl.rollout.kv_cache_tokens": 512,
    "rl.rollout.prefill_tokens": 4,
    "rl.rollout.new_tokens_per_chunk": 2,
}
# These are not tried. They set the communication, the placement, the logs or the monitors of
# DeepSpeed and Ray, or belong to parts of DeepSpeed that we replace.
LEFT_TO_LIBRARIES = {
    "rl.ray.address",
    "rl.ray.actor_options",
    "$schema",
    "activation_checkpointing",
    "aio",
    "checkpoint",
    "comet",
    "comms_logger",
    "communication_data_type",
    "data_types",
    "dataloader_drop_last",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "flops_profiler",
    "gradient_accumulation_steps",
    "gradient_predivide_factor",
    "hybrid_engine",
    "log_level",
    "memory_breakdown",
    "prescale_gradients",
    "steps_per_print",
    "timers",
    "wall_clock_breakdown",
    "wandb",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
}
