"""Prompts, tools, environments and rewards, beside TRL's trainers on the same scripted replies."""

import asyncio
import collections
import copy
import functools
import importlib.util
import json
import math
import signal
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import plain_grpo
import pytest
import tiny
import tiny_vlm
import torch
import transformers
from pairs import cover_pairs, sweep
from PIL import Image

from deepspeed_rl import trl as front
from deepspeed_rl.errors import InputError
from deepspeed_rl.integrations.trl.sampling.prompts import ChatEncoder
from deepspeed_rl.rollout.base import Completion
from deepspeed_rl.rollout.server import EngineServer

trl = pytest.importorskip("trl")
trl_rewards = pytest.importorskip("trl.rewards")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:You are using", "ignore::FutureWarning")

ARGUMENTS = {
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 24,
    "max_steps": 2,
    "logging_steps": 1,
    "shuffle_dataset": False,
    "optim": "sgd",
    "learning_rate": 0.1,
    "bf16": False,
    "use_cpu": True,
    "save_strategy": "no",
    "disable_tqdm": True,
}
REPLIES = ["7", "<think>hm</think> 12 <bos>", "a . b", "0123456789" * 30]


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A model with Qwen3's template, whose turns do not end with EOS. Its tokenizer adds a BOS."""
    folder = tmp_path_factory.mktemp("qwen")
    tokenizer = tiny.chatml_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_bos_token = True
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    tokenizer.save_pretrained(folder)
    tiny.model("llama", vocab_size=272, max_position_embeddings=4096).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def classifier(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    config = transformers.AutoConfig.from_pretrained(qwen, num_labels=1)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(qwen).save_pretrained(folder)
    return str(folder)


class Script:
    """Gives the n-th request with a prompt the n-th reply, and records the prompts."""

    def __init__(self, tokenizer, replies):
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.replies = replies
        self.prompts = collections.Counter()

    def reply(self, prompt_ids, limit, eos_ids):
        text = self.tokenizer.decode(prompt_ids)
        replies = self.replies(text) if callable(self.replies) else self.replies
        reply = replies[self.prompts[tuple(prompt_ids)] % len(replies)]
        self.prompts[tuple(prompt_ids)] += 1
        return [*self.tokenizer.encode(reply, add_special_tokens=False), eos_ids[-1]][:limit]


def freeze(value):
    if isinstance(value, Image.Image):
        return (value.mode, value.size, value.tobytes())
    if isinstance(value, dict):
        return {key: freeze(item) for key, item in value.items()}
    if isinstance(value, list):
        return [freeze(item) for item in value]
    return copy.deepcopy(vars(value) if isinstance(value, Counter) else value)


def run(
    library, folder, monkeypatch, model, replies, rewards=(), kind="GRPO", config=(), **objects
):
    """Trains on scripted replies. Returns the prompts, the rewards' inputs, weights and logs."""
    calls = []

    def recorded(trainer_state, log_metric, log_extra, **kwargs):
        calls.append(freeze(kwargs) | {"step": trainer_state.global_step})
        log_metric("logged", 1)
        log_metric("logged", len(calls))
        # This depends on the whole batch, and on the number of calls.
        lengths = [len(ids) for ids in kwargs["completion_ids"]]
        return [length * len(calls) / sum(lengths) for length in lengths]

    fields = ARGUMENTS | dict(config)
    if kind == "Distillation":
        del fields["num_generations"]
    else:
        objects["reward_funcs"] = [recorded, *rewards]
    args = getattr(library, f"{kind}Config")(str(folder), **fields)
    trainer = getattr(library, f"{kind}Trainer")(model, args=args, **objects)
    script = Script(trainer.processing_class, replies)

    def generate_for_trl(prompt_ids, *_, **__):
        limit = args.max_completion_length
        ids = [script.reply(prompt, limit, trainer.eos_token_ids) for prompt in prompt_ids]
        return (ids, None, None) if kind == "GRPO" else ids

    def generate_for_us(server, prompt, sampling, token_callback=None):
        ids = script.reply(prompt.token_ids, sampling.max_new_tokens, sampling.eos_token_ids)
        completion = replace(
            Completion(list(prompt.token_ids), sampling, images=prompt.images),
            generated_ids=ids,
            logprobs=[math.nan] * len(ids),
            versions=[server.version] * len(ids),
            finish_reason="eos" if ids[-1] in sampling.eos_token_ids else "length",
        )
        future = Future()
        future.set_result(completion)
        return future

    if library is trl:
        trainer._generate_single_turn = generate_for_trl
    monkeypatch.setattr(EngineServer, "generate", generate_for_us)
    trainer.train()
    if "eval_dataset" in objects:
        trainer.evaluate()
    weights = {name: weight.detach() for name, weight in trainer.model.named_parameters()}
    logs = {}
    for entry in trainer.state.log_history:
        for name, value in entry.items():
            words = ["rewards/", "tools/", "logged"]
            if kind == "Distillation":
                words += ["loss", "entropy", "completions/", "num_tokens"]
            if any(word in name for word in words):
                logs[entry["step"], name] = value
    return script.prompts, calls, weights, logs


def assert_same_as_trl(tmp_path, monkeypatch, model, replies, make_objects):
    ours = run(front, tmp_path / "ours", monkeypatch, model, replies, **make_objects())
    theirs = run(trl, tmp_path / "theirs", monkeypatch, model, replies, **make_objects())
    for our_call, their_call in zip(ours[1], theirs[1], strict=True):
        for name in our_call | their_call:
            assert our_call[name] == their_call[name], name
    their_logs = {
        key: value for key, value in theirs[3].items() if value is not None and value == value
    }
    assert {key: ours[3].get(key) for key in their_logs} == pytest.approx(their_logs, abs=1e-4)
    # After results that fill a completion, TRL samples a reply and then discards it.
    assert ours[0] and not ours[0] - theirs[0]
    initial = plain_grpo.load(model).state_dict()
    for name, weight in theirs[2].items():
        change = (weight - initial[name]).norm()
        assert change > 0 and (ours[2][name] - weight).norm() <= 2e-3 * change + 1e-6, name
    return ours[1]


def every_other(completions, **_):
    return [None if index % 2 else 0.5 for index in range(len(completions))]


def not_for_the_first_row(choices, **_):
    return (math.nan if each[0] == "0" else index for index, each in enumerate(choices))


def scaled(completion_ids, scale, **_):
    return torch.tensor([scale * ids[0] for ids in completion_ids])


def logits(completion_ids, log_metric, **_):
    log_metric("logged/pass@1", 0.5)
    log_metric("logged by two", 1)
    return torch.tensor([[ids[0] / 100] for ids in completion_ids])


def make_cooperating_rewards():
    """The second reads what the first has left in the batch, and in a variable."""
    lengths = []

    def measure(completion_ids, choices, **_):
        lengths[:] = [len(ids) + int(each[0]) for ids, each in zip(completion_ids, choices)]  # noqa: B905
        for each in choices:
            each.append("c")
        return [0.0] * len(lengths)

    def reuse(choices, log_metric, **_):
        log_metric("logged by two", 3)
        return [length / 10 + len(choices[0]) for length in lengths]

    return [measure, reuse]


class OneLoop:
    """An async reward that, like a client, works only in the loop of its first call."""

    loop = None

    async def __call__(self, completions, **_):
        self.loop = self.loop or asyncio.get_running_loop()
        assert self.loop is asyncio.get_running_loop()
        return [len(str(completion)) / 50 for completion in completions]


PROMPTS = {
    "text": lambda i: f"{i}+{i}=",
    "text with special tokens": lambda i: f"<bos><|im_start|>user\n{i}<|im_end|>",
    "chat": lambda i: [{"role": "system", "content": "Be brief."}, *chat(f"{i} <|im_end|> <eos>")],
    "last assistant message": lambda i: [*chat(str(i)), {"role": "assistant", "content": "So"}],
}
CASES = cover_pairs(
    {
        "prompt": list(PROMPTS),
        "kind": ["GRPO", "RLOO"],
        "reward": ["forms", "model by name", "model as an object"],
        "data": ["dataset", "iterable", "transform"],
        "chat_template_kwargs": [None, {"enable_thinking": False}],
        "num_generations_eval": [None, 2],
    }
)


@pytest.mark.slow
@pytest.mark.parametrize("case", sweep(CASES, 3))
def test_prompts_and_rewards(qwen, classifier, tmp_path, monkeypatch, case):
    # Our own reader would put the first two columns into the prompt, and refuse the next two.
    rows = [
        {
            "prompt": PROMPTS[case["prompt"]](i),
            "system": "Unused.",
            "input": "Unused too.",
            "context": "A passage.",
            "choices": [str(i), "b"],
            "completion_ids": "Hidden.",
            "info": {"a": i} if i % 2 else {"b": 1.5},
        }
        for i in range(4)
    ]

    def make_objects():
        data = held_out = datasets.Dataset.from_list(rows)
        if case["data"] == "iterable":
            data = data.to_iterable_dataset()
        if case["data"] == "transform":
            data = data.with_transform(lambda batch: {**batch, "extra": batch["context"]})
        sets = {"one": held_out.select([3]), "three": held_out.select([0, 1, 2])}
        objects = {"train_dataset": data, "eval_dataset": sets}
        if case["reward"] == "forms":
            partial = functools.partial(scaled, scale=0.01)
            rewards = [every_other, not_for_the_first_row, partial, OneLoop(), logits]
            rewards += make_cooperating_rewards()
            rewards.append(trl_rewards.get_soft_overlong_punishment(24, 8))
        elif case["reward"] == "model by name":
            rewards = [classifier]
        else:
            rewards = [transformers.AutoModelForSequenceClassification.from_pretrained(classifier)]
            tokenizer = transformers.AutoTokenizer.from_pretrained(classifier)
            tokenizer.chat_template = tiny.CHATML
            objects["reward_processing_classes"] = [None, tokenizer]
        config = {name: case[name] for name in ("chat_template_kwargs", "num_generations_eval")}
        config["reward_weights"] = [1, *[0.5] * len(rewards)]
        return objects | {"rewards": rewards, "kind": case["kind"], "config": config}

    assert_same_as_trl(tmp_path, monkeypatch, qwen, REPLIES, make_objects)


def look_up(kind: str) -> object:
    """Looks something up.

    Args:
        kind: What to return.
    """
    # This works only in the main thread. TRL's own example of an agent does it.
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    if kind == "error":
        raise KeyError("no such row")
    return {"list": [("a", 1)], "dict": {"a": None}, "long": "x" * 400}[kind]


async def wait(seconds: int) -> int:
    """Waits.

    Args:
        seconds: How long.
    """
    return seconds


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The call of `unknown`, and what the template writes until the next reply, have so many tokens.
LIMIT_AFTER_RESULTS = 149


def call_tools(prompt):
    if prompt.count("<|im_start|>assistant") > 1:
        return [call("wait", seconds=1) if "again" in prompt else "Done."]
    if "again" in prompt:
        return [
            call("wait", seconds=2) + call("look_up", kind="dict"),
            call("look_up", kind="long"),
            "<tool_call>{broken</tool_call>",
            call("wait", minutes=2),
        ]
    return [
        "<think>Hm.</think>\n\nWell." + call("look_up", kind="list"),
        call("look_up", kind="error"),
        call("unknown"),
        "No call.",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    sweep(
        [
            {"max_completion_length": 330},
            {"max_completion_length": 330, "max_tool_calling_iterations": 1},
            # Here the results of `unknown` end exactly at the limit.
            {"max_completion_length": LIMIT_AFTER_RESULTS, "mask_truncated_completions": True},
            {"max_completion_length": 200, "max_tool_calling_iterations": 0},
        ],
        2,
    ),
)
def test_tools(qwen, tmp_path, monkeypatch, config):
    def make_objects():
        data = datasets.Dataset.from_list([{"prompt": chat("once")}, {"prompt": chat("again")}])
        return {
            "train_dataset": data,
            "tools": [look_up, wait],
            "config": config | {"max_steps": 1},
        }

    (inputs,) = assert_same_as_trl(tmp_path, monkeypatch, qwen, call_tools, make_objects)
    if config["max_completion_length"] == LIMIT_AFTER_RESULTS:
        assert inputs["completions"][2][-1]["role"] == "tool"
    if config["max_completion_length"] < 330:
        return
    results = [completion[1]["content"] for completion in inputs["completions"][:2]]
    assert results == [[("a", 1)], str({"error": "'no such row'"})]


@pytest.mark.slow
def test_tools_without_trl_and_without_a_limit(qwen, tmp_path, monkeypatch, caplog):
    def replies(prompt):
        return (
            ["Done."] if prompt.count("<tool_response>") > 21 else [call("wait", seconds=1), "No"]
        )

    def make_objects():
        config = {"max_completion_length": 2900, "max_steps": 1, "num_generations": 2}
        config["per_device_train_batch_size"] = 2
        data = datasets.Dataset.from_list([{"prompt": chat("?")}])
        return {"train_dataset": data, "tools": [wait], "config": config}

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "trl" else find_spec(name, *a)
    )
    _, (inputs,), _, _ = run(front, tmp_path, monkeypatch, qwen, replies, **make_objects())
    assert len(inputs["completions"][0]) == 2 * 22 + 1
    between = "</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n1\n</tool_response>"
    text = transformers.AutoTokenizer.from_pretrained(qwen).decode(inputs["completion_ids"][0])
    assert text.count(f"{between}<|im_end|>\n<|im_start|>assistant\n") == 22
    assert "our own parser" in caplog.text


class Counter:
    def __init__(self):
        self.resets = 0

    def reset(self, **row):
        self.resets += 1
        self.row = row
        self.count = 0
        return f" Count to {self.resets}."

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count

    def get_reward(self):
        return self.count / 3 if self.count else None


class Silent(Counter):
    def reset(self, **row):
        super().reset(**row)


@pytest.mark.slow
@pytest.mark.parametrize("has_data", sweep([True, False], 1))
def test_environments(qwen, tmp_path, monkeypatch, has_data):
    def replies(prompt):
        if "<tool_response>" in prompt:
            return ["Done."]
        return [call("add", amount=1), "No.", call("add", amount=3), call("wait", seconds=1)]

    def make_objects():
        objects = {"environment_factory": Counter, "config": {"max_completion_length": 200}}
        if has_data:
            rows = [{"environment": name, "prompt": chat(name), "level": 2} for name in "ab"]
            objects["train_dataset"] = datasets.Dataset.from_list(rows)
            objects["environment_factory"] = {"a": Counter, "b": Silent}
            objects["tools"] = [wait]
        return objects

    inputs = assert_same_as_trl(tmp_path, monkeypatch, qwen, replies, make_objects)
    assert [env["resets"] for env in inputs[1]["environments"]] == [2] * 8
    end_of_turn = transformers.AutoTokenizer.from_pretrained(qwen).vocab["<|im_end|>"]
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "ours/deepspeed_rl_final")
    assert saved.eos_token_id == [tiny.EOS, end_of_turn]


class Unrewarded:
    reset = Counter.reset
    add = Counter.add
    resets = 0


DISTILLED_EPISODES = [
    {"environment_factory": {"a": Counter, "b": Unrewarded}, "tools": [look_up]},
    {"environment_factory": Unrewarded},
    {"tools": [look_up]},
]


@pytest.mark.slow
@pytest.mark.parametrize("objects", sweep(DISTILLED_EPISODES, 1))
def test_distillation_with_tools_and_environments(qwen, tmp_path, monkeypatch, objects):
    def replies(prompt):
        if "<tool_response>" in prompt:
            return ["Done."]
        return [call("add", amount=len(prompt) % 3 + 1), call("look_up", kind="dict"), "No."]

    def make_objects():
        rows = [{"environment": name, "prompt": chat(name)} for name in "abab"]
        data = datasets.Dataset.from_list(rows)
        teacher = tiny.model("llama", 1, vocab_size=272, max_position_embeddings=4096)
        config = {"max_completion_length": 200, "per_device_train_batch_size": 4, "max_steps": 1}
        more = {"kind": "Distillation", "config": config, "teacher_model": teacher}
        if "environment_factory" not in objects:
            more["eval_dataset"] = data
        return objects | more | {"train_dataset": data}

    assert_same_as_trl(tmp_path, monkeypatch, qwen, replies, make_objects)


class WithoutTools:
    def reset(self, **_):
        return "Go."


@pytest.mark.slow
def test_an_environment_without_tools_leaves_the_reasoning_in_a_reply(qwen, tmp_path, monkeypatch):
    objects = {"environment_factory": WithoutTools, "config": {"max_steps": 1}}
    _, (inputs,), _, _ = run(front, tmp_path, monkeypatch, qwen, REPLIES, **objects)
    assert inputs["completions"][1] == [{"role": "assistant", "content": "<think>hm</think> 12 "}]


class Quiet:
    def reset(self, **_):
        pass


@pytest.mark.slow
def test_an_environment_that_needs_no_chat_leaves_a_text_as_it_is(
    qwen, tmp_path, monkeypatch, caplog
):
    rows = [{"prompt": "1="}, {"prompt": "2="}]
    objects = {"train_dataset": rows, "environment_factory": Quiet, "config": {"max_steps": 1}}
    prompts, (inputs,), _, _ = run(front, tmp_path, monkeypatch, qwen, ["7", "88"], **objects)
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    assert set(prompts) == {tuple(tokenizer.encode(row["prompt"])) for row in rows}
    assert (inputs["prompts"][0], inputs["completions"][:2]) == ("1=", ["7", "88"])
    assert "TRL samples past that token" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("tools", [None, [wait]])
def test_an_empty_column_of_images_leaves_a_text_model_its_prompts(
    qwen, tmp_path, monkeypatch, tools
):
    def make_objects():
        data = datasets.Dataset.from_list([{"prompt": chat(text), "images": []} for text in "ab"])
        return {"train_dataset": data, "tools": tools, "config": {"max_steps": 1}}

    assert_same_as_trl(tmp_path, monkeypatch, qwen, REPLIES, make_objects)


@pytest.mark.slow
def test_other_orders_and_prompts_than_trls_are_announced(qwen, tmp_path, monkeypatch, caplog):
    data = datasets.Dataset.from_list([{"prompt": chat(text), "image": None} for text in "ab"])
    objects = {"train_dataset": data, "eval_dataset": data.to_iterable_dataset()}
    objects |= {"environment_factory": Counter, "config": {"max_steps": 1}}
    rewards = [OneLoop(), every_other]
    prompts, *_ = run(front, tmp_path, monkeypatch, qwen, REPLIES, rewards, **objects)
    assert "a Count to 1." in transformers.AutoTokenizer.from_pretrained(qwen).decode(min(prompts))
    for text in ("async ones last", "after reward_funcs", "shuffles a stream", "None for its ima"):
        assert text in caplog.text


class Undocumented:
    """TRL refuses it, since its tool has no docstring. It has a state."""

    num_resets = 0

    def reset(self):
        self.num_resets += 1
        return "Count."

    def add(self, amount: int) -> int:
        time.sleep(amount)
        return amount

    def get_reward(self):
        return float(self.num_resets)

    def state_dict(self):
        return {"num_resets": self.num_resets}

    def load_state_dict(self, state):
        self.num_resets = state["num_resets"]


@pytest.mark.slow
def test_an_environment_alone_gives_the_reward_and_resumes(chat_model, tmp_path):
    for steps in (1, 2):
        arguments = ARGUMENTS | {"max_steps": steps, "save_strategy": "steps", "save_steps": 1}
        args = front.GRPOConfig(str(tmp_path), **arguments)
        trainer = front.GRPOTrainer(chat_model, args=args, environment_factory=Undocumented)
        trainer.train(resume_from_checkpoint=steps > 1)
    rows = tiny.read_lines(tmp_path / "metrics.jsonl")
    assert [row["reward/mean"] for row in rows] == [1, 2]
    assert rows[-1]["logprob_gap"] < 1e-4


@pytest.mark.slow
def test_an_episode_whose_tool_hangs_ranks_last(qwen, tmp_path, monkeypatch):
    def replies(prompt):
        return ["Done."] if "<tool_response>" in prompt else [call("add", amount=99), "a", "bbb"]

    config = {"max_steps": 1, "max_completion_length": 99, "rl": {"timeout": 1, "logged_groups": 1}}
    config |= {"num_generations": 3, "per_device_train_batch_size": 3}
    run(
        front, tmp_path, monkeypatch, qwen, replies, config=config, environment_factory=Undocumented
    )
    rewards = [sample["reward"] for sample in tiny.read_lines(tmp_path / "samples.jsonl")]
    assert rewards == pytest.approx([1 + 2 / 6, 1 + 2 / 6, 1 + 4 / 6])


def test_our_workflow_args_choose_our_own_tool_loop(chat_model, tmp_path):
    rl = {"workflow_args": {"max_observation_chars": 0}}
    args = front.GRPOConfig(str(tmp_path), rl=rl, **ARGUMENTS)
    trainer = front.GRPOTrainer(chat_model, every_other, args, [{"prompt": "?"}], tools=[wait])
    with pytest.raises(InputError, match="max_observation_chars must be"):
        trainer.train()


@pytest.mark.slow
def test_an_evaluation_opens_no_more_environments_than_training(qwen, tmp_path, monkeypatch):
    made = []

    def make():
        made.append(Counter())
        return made[-1]

    objects = {"environment_factory": make, "eval_dataset": [{"prompt": chat("?")}] * 9}
    run(front, tmp_path, monkeypatch, qwen, ["No."], config={"max_steps": 1}, **objects)
    assert sum(env.resets for env in made) == 8 + 9 * 4
    assert len(made) <= 16


@pytest.mark.slow
@pytest.mark.parametrize("method", sweep(["GRPO", "Distillation"], 1))
@pytest.mark.parametrize(("kind", "column"), [("gemma3", "image"), ("idefics3", "images")])
def test_images(tmp_path, monkeypatch, kind, column, method):
    folder = tiny_vlm.save(kind, tmp_path / "model")
    images = [tiny_vlm.noise(16, 16, seed).convert("RGBA") for seed in range(3)]
    images[0].putalpha(100)
    parts = [{"type": "text", "text": "Is"}, {"type": "image"}, {"type": "image"}]
    rows = [{"prompt": chat(f"{i}?"), "image": images[i]} for i in range(2)]
    if column == "images":
        rows = [{"prompt": chat(parts), "images": images[i : i + 2]} for i in range(2)]

    def make_objects():
        teacher, processor = tiny_vlm.load(folder)
        objects = {
            "train_dataset": datasets.Dataset.from_list(rows),
            "processing_class": processor,
            "kind": method,
            "config": {"max_steps": 1},
        }
        if method == "Distillation":
            torch.manual_seed(0)
            tiny.perturb(teacher, 0.05)
            objects["teacher_model"] = teacher
            objects["config"]["per_device_train_batch_size"] = 2
        return objects

    ours = run(front, tmp_path / "ours", monkeypatch, folder, REPLIES, **make_objects())
    theirs = run(trl, tmp_path / "theirs", monkeypatch, folder, REPLIES, **make_objects())
    assert ours[:2] == theirs[:2]
    initial = dict(tiny_vlm.load(folder)[0].named_parameters())
    for name, weight in theirs[2].items():
        change = (weight - initial[name]).norm()
        assert change > 0 or "patch_embedding" not in name
        assert (ours[2][name] - weight).norm() <= 2e-3 * change + 1e-6, name


@pytest.mark.parametrize("kind", ["image_url", "video", "audio"])
def test_a_part_that_the_model_would_not_get_is_refused(tmp_path, kind):
    _, processor = tiny_vlm.load(tiny_vlm.save("gemma3", tmp_path))
    with pytest.raises(ValueError, match=f"a part of type '{kind}'"):
        ChatEncoder(processor).encode_prompt(chat([{"type": kind, kind: "file"}]))


def test_log_completions_says_where_they_are(tmp_path, caplog):
    front.GRPOConfig(str(tmp_path), log_completions=True, **ARGUMENTS).to_deepspeed_config(1, 8)
    assert "samples.jsonl has" in caplog.text


def find_sampling(library, model, tmp_path, **arguments):
    args = library.GRPOConfig(str(tmp_path), **ARGUMENTS | arguments)
    data = datasets.Dataset.from_list([{"prompt": chat("?")}] * 2)
    trainer = library.GRPOTrainer(model, every_other, args, data)
    if library is front:
        return trainer._build_config(None).rl.sampling
    return trainer.model._prepare_generation_config(trainer.generation_config)[0]


@pytest.mark.parametrize(
    ("arguments", "model_values"),
    [
        ({}, {"top_k": 20, "temperature": 0.6, "min_p": 0.1, "eos_token_id": [5, 6]}),
        ({"top_k": None, "max_completion_length": None}, {"max_new_tokens": 9}),
        ({"top_k": None, "top_p": None, "min_p": 0.0}, {"top_k": 3, "top_p": 0.8, "min_p": 0.1}),
        ({"generation_kwargs": {"top_k": 4, "min_new_tokens": 2, "max_new_tokens": 7}}, {}),
        ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.3, "suppress_tokens": [9]}),
    ],
)
def test_sampling_is_what_generate_would_get(qwen, tmp_path, arguments, model_values):
    def load():
        model = plain_grpo.load(qwen)
        model.generation_config.update(do_sample=True, **model_values)
        return model

    ours = find_sampling(front, load(), tmp_path, **arguments)
    theirs = find_sampling(trl, load(), tmp_path, **arguments)
    assert sorted(ours.eos_token_ids) == sorted(theirs.eos_token_id)
    assert list(ours.suppress_tokens) == (theirs.suppress_tokens or [])
    assert ours.repetition_penalty == theirs.repetition_penalty
    for name in ("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "min_new_tokens"):
        assert getattr(ours, name) == (getattr(theirs, name) or 0), name


@pytest.mark.parametrize(
    ("arguments", "model_values", "name"),
    [
        ({"generation_kwargs": {"typical_p": 0.9}}, {}, "typical_p"),
        ({"generation_kwargs": {"temperature": 0.5}}, {}, "temperature"),
        ({"generation_kwargs": {"presence_penalty": 1}, "use_vllm": True}, {}, "presence_penalty"),
        ({}, {"no_repeat_ngram_size": 3}, "generation_config has no_repeat_ngram_size"),
        ({"max_completion_length": None}, {"max_length": 99}, "max_completion_length"),
    ],
)
def test_sampling_that_we_lack_is_refused_by_name(qwen, tmp_path, arguments, model_values, name):
    model = plain_grpo.load(qwen)
    model.generation_config.update(**model_values)
    with pytest.raises(InputError, match=name):
        find_sampling(front, model, tmp_path, **arguments)


@pytest.mark.slow
def test_with_vllm_and_no_limit_a_completion_ends_with_the_context(tokenizer, tmp_path):
    lengths = []

    def record(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return list(range(len(completion_ids)))

    arguments = {"use_vllm": True, "max_completion_length": None, "max_steps": 1}
    arguments["rl"] = {"sampling": {"eos_token_ids": []}}
    args = front.GRPOConfig(str(tmp_path), **ARGUMENTS | arguments)
    rows = [{"prompt": "1+1="}, {"prompt": "11+11="}]
    model = tiny.model(max_position_embeddings=32)
    front.GRPOTrainer(model, record, args, rows, processing_class=tokenizer).train()
    assert lengths == [28] * 4 + [26] * 4


@pytest.mark.slow
def test_a_sample_whose_grading_fails_ranks_last_and_the_run_says_so(
    qwen, tmp_path, monkeypatch, caplog
):
    def fragile(completions, **_):
        if "7" in completions:
            raise ValueError("cannot grade")
        return [math.nan if text == "a . b" else -100.0 - len(text) for text in completions]

    config = {"max_steps": 1, "reward_weights": [0.0, 1.0], "rl": {"logged_groups": 2}}
    rows = [{"prompt": "1="}, {"prompt": "2="}]
    replies = ["7", "a . b", "88", "999"]
    run(front, tmp_path, monkeypatch, qwen, replies, [fragile], config=config, train_dataset=rows)
    rewards = [sample["reward"] for sample in tiny.read_lines(tmp_path / "samples.jsonl")]
    assert rewards == [-103, -103, -102, -103] * 2
    assert "TRL would stop at an error" in caplog.text
