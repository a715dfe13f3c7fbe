"""Runs a script here, and then in TRL on the same samples, and compares all that both report."""

import collections
import json
import math
from pathlib import Path

import datasets
import peft
import plain_grpo
import pytest
import tiny
import torch
import trl

import deepspeed_rl.trl

ROWS = [{"prompt": "+".join([str(i)] * (2 + i % 3)) + "=", "answer": str(i)} for i in range(7)]
HELD_OUT = [{"prompt": f"{i}-{i}=", "answer": str(i)} for i in range(3)]
COMMON = {
    "max_completion_length": 16,
    "bf16": False,
    "use_cpu": True,
    "optim": "sgd",
    "learning_rate": 0.05,
    # With these weights, equal rewards have a mean without a rounding error.
    "reward_weights": [1.0, 0.0625],
    "logging_steps": 1,
    "per_device_eval_batch_size": 4,
    "save_strategy": "no",
    "gradient_checkpointing": False,
    "disable_tqdm": True,
}
# These are times, and statistics of vLLM's own.
NOT_COMPARED = ("runtime", "per_second", "step_time", "sampling/")


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / 8 for text in completions]


def length(completion_ids, answer, **_):
    """Does not apply to one row, and to some samples of the others."""
    return [
        None if number == "1" or ids[0] % 7 == 0 else float(len(ids))
        for ids, number in zip(completion_ids, answer, strict=True)
    ]


def write_model(folder):
    """Writes a model, an adapter that changes it, a wider teacher, and a mixture of experts."""
    tiny.model("llama", seed=1, hidden_size=48).save_pretrained(folder / "teacher")
    tiny.tokenizer().save_pretrained(folder / "teacher")
    tiny.model("mixtral", num_local_experts=4).save_pretrained(folder / "experts")
    tiny.tokenizer().save_pretrained(folder / "experts")
    model = tiny.model()
    model.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")
    return folder


def build_trainer(library, method, models, output_dir, case, inputs):
    """`inputs` collects what a reward function gets for the training rows."""
    case = dict(case)
    model = str(models / case.pop("model", "model"))
    adapter = case.pop("adapter", False)
    if adapter == "loaded by transformers":
        model = plain_grpo.load(model)
        model.load_adapter(str(models / "adapter"), is_trainable=True)
    elif adapter:
        model = peft.PeftModel.from_pretrained(
            plain_grpo.load(model), models / "adapter", is_trainable=True
        )
        if adapter == "merged":
            model = model.merge_and_unload().requires_grad_(True)

    def record(prompts, completions, completion_ids, answer, **_):
        rows = zip(prompts, completions, completion_ids, answer, strict=True)
        inputs.extend([*row[:2], list(row[2]), row[3]] for row in rows if "+" in row[0])
        return digits(completions)

    data = datasets.Dataset.from_list(ROWS)
    if case.pop("streams", False):
        data = data.to_iterable_dataset(num_shards=2)
    held_out = datasets.Dataset.from_list(HELD_OUT)
    if case.pop("has_named_sets", False):
        held_out = {"first": held_out.select([0]), "rest": held_out.select([1, 2])}
    our_arguments = case.pop("our_arguments", {})
    if library is deepspeed_rl.trl:
        case |= our_arguments
    changes_later = case.pop("changes_later", None)
    peft_config = case.pop("peft_config", None)
    fields = COMMON | case
    signal = [record, length]
    if method == "Distillation":
        del fields["reward_weights"]
        signal = str(models / fields.pop("teacher", "teacher"))
        if fields.pop("loads_teacher", False):
            signal = plain_grpo.load(signal)
    args = getattr(library, f"{method}Config")(str(output_dir), **fields)
    trainer = getattr(library, f"{method}Trainer")(
        model,
        signal,
        args,
        data,
        held_out,
        tiny.tokenizer(),
        peft_config=peft_config and peft.LoraConfig(**peft_config),
    )
    if changes_later:
        other = peft.PeftModel.from_pretrained(plain_grpo.load(model), models / "adapter")
        other = other.merge_and_unload()
        if changes_later == "ref_model" and library is deepspeed_rl.trl:
            trainer.ref_model = other
        else:
            # TRL's loss works only with models that its constructor has prepared.
            getattr(trainer, changes_later).load_state_dict(other.state_dict())
    return trainer


def replay_samples(trainer, folder, tokenizer):
    """Makes TRL's trainer take our samples, and checks that it asks for the same prompts."""
    samples = collections.deque(tiny.read_lines(folder / "samples.jsonl"))
    held_out = collections.defaultdict(collections.deque)
    for path in folder.glob("eval_samples.jsonl"):
        for sample in tiny.read_lines(path):
            held_out[sample["prompt"]].append(sample)

    def generate(prompt_ids, *_, **__):
        if trainer.model.training:
            ranks = trainer.accelerator.num_processes
            generation = [samples.popleft() for _ in range(ranks * len(prompt_ids))]
            first = trainer.accelerator.process_index * len(prompt_ids)
            chosen = generation[first : first + len(prompt_ids)]
        else:
            chosen = [held_out[tokenizer.decode(ids)].popleft() for ids in prompt_ids]
        assert prompt_ids == [tokenizer(sample["prompt"]).input_ids for sample in chosen]
        completions = [sample["completion_ids"] for sample in chosen]
        if not isinstance(trainer, trl.GRPOTrainer):
            return completions
        logprobs = None
        if trainer.use_vllm:
            logprobs = [
                compute_logprobs(trainer, *pair)
                for pair in zip(prompt_ids, completions, strict=True)
            ]
        return completions, logprobs, None

    trainer._generate_single_turn = generate
    return samples


@torch.no_grad()
def compute_logprobs(trainer, prompt, completion):
    logits = trainer.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    logprobs = (logits / trainer.temperature).log_softmax(1)
    return logprobs[range(len(completion)), completion].tolist()


def compare_with_trl(method, models, folder, case, compares_logs=True):
    """With several ranks, all call it."""
    folder = Path(folder)
    our_inputs = []
    our_case = case | {"rl": {"logged_groups": 99}}
    ours = build_trainer(deepspeed_rl.trl, method, models, folder / "ours", our_case, our_inputs)
    ours.train()
    if torch.distributed.get_world_size() > 1:
        torch.distributed.barrier()

    their_inputs = []
    their_case = case | {"use_vllm": False}
    theirs = build_trainer(trl, method, models, folder / "theirs", their_case, their_inputs)
    initial = {name: weight.detach().clone() for name, weight in theirs.model.named_parameters()}
    # Its loss then treats the replayed samples as vLLM's.
    theirs.use_vllm = case.get("use_vllm", False)
    unused_samples = replay_samples(theirs, folder / "ours", tiny.tokenizer())
    theirs.train()

    assert not unused_samples
    if theirs.accelerator.num_processes == 1:
        assert our_inputs == their_inputs
    assert ours.state.global_step == theirs.state.global_step
    if compares_logs:
        left_out = NOT_COMPARED
        if "multi_objective_aggregation" in case:
            # An advantage of 0 gets a sign by rounding there, and then counts as clipped or not.
            left_out += ("clip_ratio",)
        assert_same_logs(ours.state.log_history, theirs.state.log_history, left_out)
    our_model = ours.model
    if case.get("adapter") == "loaded by transformers":
        # Our run wraps such a model in a `PeftModel`.
        our_model = our_model.get_base_model()
    our_weights = dict(our_model.named_parameters())
    for name, weight in theirs.model.named_parameters():
        if weight.requires_grad:
            change = (weight - initial[name]).norm()
            assert (our_weights[name] - weight).norm() <= 2e-3 * change + 1e-6, name


def assert_same_logs(ours, theirs, left_out):
    def clean(row):
        return {
            name: math.nan if value is None else value
            for name, value in row.items()
            if not any(part in name for part in left_out)
        }

    assert len(ours) == len(theirs), json.dumps([ours, theirs])
    for our_row, their_row in zip(map(clean, ours), map(clean, theirs), strict=True):
        assert our_row.keys() == their_row.keys(), our_row.keys() ^ their_row.keys()
        different = {
            name: (value, their_row[name])
            for name, value in our_row.items()
            if value != pytest.approx(their_row[name], rel=1e-3, abs=2e-5, nan_ok=True)
        }
        assert not different, f"step {our_row['step']}: {different}"
