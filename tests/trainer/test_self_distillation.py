"""A teacher that is shown more than the policy: a solution, feedback, or a sibling's reply."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import plain_grpo
import pytest
import ranks
import runs
import tiny
import tiny_vlm
import torch

from deepspeed_rl import Callback, Trainer
from deepspeed_rl.data.teacher_template import TeacherTemplate
from deepspeed_rl.errors import InputError
from deepspeed_rl.trainer.step_data import StepData
from deepspeed_rl.trainer.teacher_context import TeacherContext

SOLUTIONS = {"1+1?": "2", "2+5?": "It is {seven} %s: 7", "3+3?": None}
ROWS = [{"prompt": [{"role": "user", "content": q}], "solution": s} for q, s in SOLUTIONS.items()]
GRADER = """
def size(completions, **_):
    sizes = [len(reply[0]["content"].encode()) for reply in completions]
    return [{"score": size % 3 / 2, "feedback": f"{size} bytes"} for size in sizes]
"""
SELF = {"name": "distill", "teacher": "self", "teacher_context": "{solution}"}


@pytest.fixture
def chat_config(config, chat_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "grader.py").write_text(GRADER)
    config["rl"] |= {
        "model": chat_model,
        "steps": 2,
        "data": {"train": str(tmp_path / "rows.jsonl")},
        "reward": f"{tmp_path / 'grader.py'}:size",
        "reward_workers": 0,
        "rollout": {"kv_cache_tokens": 4096},
        "sampling": {"max_new_tokens": 4, "n_samples_per_prompt": 3},
        "algorithm": dict(SELF),
    }
    return config


def encode_chat(tokenizer, text, **options):
    messages = [{"role": "user", "content": text}]
    options |= {"tokenize": False, "add_generation_prompt": True}
    return tokenizer.encode(tokenizer.apply_chat_template(messages, **options))


def score_reply(model, prompt_ids, reply_ids):
    """Returns the log-probabilities of all ids, before each token of the reply."""
    logits = model(torch.tensor([prompt_ids + reply_ids])).logits
    return logits[0, len(prompt_ids) - 1 : -1].log_softmax(1)


def show_solution(row, group):
    question = row["prompt"][0]["content"]
    return SOLUTIONS[question] and f"{question}\n\n{SOLUTIONS[question]}"


def show_feedback_and_sibling(row, group):
    text = f"Again: {row['prompt'][0]['content']} You had {len(row['completion'].encode())} bytes."
    for other in group:
        if other is not row and other["reward"] >= 0.5 and other["completion"].strip():
            return f"{text}\n\nRight: {other['completion']}"
    return text


FEEDBACK_AND_SIBLING = {
    "teacher_context": ["Again: {prompt} You had {feedback}.", "Right: {successful_reply}"],
    "success_reward": 0.5,
}
BESIDE_REWARD = {"name": "grpo", "advantage": "centered", "teacher_weight": 0.5}
KL = {"divergence": "reverse_kl"}
CASES = {
    "sampled token": ({}, show_solution),
    "the start, beside a reward": (
        BESIDE_REWARD | FEEDBACK_AND_SIBLING | {"teacher": "reference"},
        show_feedback_and_sibling,
    ),
    "divergence": (KL | FEEDBACK_AND_SIBLING, show_feedback_and_sibling),
    "divergence from the start": (KL | BESIDE_REWARD | {"teacher": "reference"}, show_solution),
    "another model": (KL | {"teacher": "other"}, show_solution),
}


def make_case(config, name, tokenizer):
    algorithm = SELF | CASES[name][0]
    folder = Path(config["rl"]["output_dir"])
    if algorithm["teacher"] == "other":
        algorithm["teacher"] = str(folder.parent / "other")
        tiny.chatml_model(seed=3).save_pretrained(algorithm["teacher"])
        tokenizer.save_pretrained(algorithm["teacher"])
    return runs.with_rl_keys(config, algorithm=algorithm, output_dir=f"{folder} {name}")


def assert_matches_plain_training(config, show, tokenizer, model=None, final=None):
    """Trains on the run's logged samples with plain transformers, one sequence at a time."""
    algorithm = config["rl"]["algorithm"]
    folder = Path(config["rl"]["output_dir"])
    model = model or plain_grpo.load(config["rl"]["model"])
    start = copy.deepcopy(model)
    teacher = {"self": model, "reference": start}.get(algorithm["teacher"])
    is_own_teacher = teacher is not None
    teacher = teacher or plain_grpo.load(algorithm["teacher"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    history = tiny.read_lines(folder / "metrics.jsonl")
    for rows, logged in zip(plain_grpo.read_steps(config), history, strict=True):
        losses = []
        without_context = 0
        for row in rows:
            group = [other for other in rows if other["task"] == row["task"]]
            question = row["prompt"][0]["content"]
            ids = row["completion_ids"]
            shown = show(row, group)
            without_context += not shown
            log_p = score_reply(model, encode_chat(tokenizer, question), ids)
            log_q = score_reply(teacher, encode_chat(tokenizer, shown or question), ids).detach()
            sampled = log_p[range(len(ids)), ids]
            if "divergence" in algorithm:
                loss = (log_p.exp() * (log_p - log_q)).sum(1)
            else:
                loss = (sampled.detach() - log_q[range(len(ids)), ids]) * sampled
            loss = loss * bool(shown or not is_own_teacher)
            if "teacher_weight" in algorithm:
                advantage = row["reward"] - sum(other["reward"] for other in group) / len(group)
                loss = 0.5 * loss - advantage * sampled
            losses.append(loss)
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()
        assert logged["teacher/no_context"] == pytest.approx(without_context / len(rows))

    actual = (final or plain_grpo.load(folder / "final")).state_dict()
    for name, weight in model.state_dict().items():
        change = (weight - start.state_dict()[name]).norm()
        assert (actual[name] - weight).norm() <= 2e-3 * change, name


@pytest.mark.parametrize("name", CASES)
def test_the_weights_equal_plain_training(chat_config, chatml, name):
    config = make_case(chat_config, name, chatml)
    Trainer(config).train()
    assert_matches_plain_training(config, CASES[name][1], chatml)


@pytest.mark.slow
def test_two_ranks_with_sharded_weights_equal_plain_training(chat_config, chatml):
    chat_config["zero_optimization"] |= {"stage": 3, "stage3_param_persistence_threshold": 0}
    chat_config["rl"]["micro_batch_tokens"] = 120
    configs = {
        name: make_case(chat_config, name, chatml) for name in ("sampled token", "divergence")
    }
    ranks.train(2, *configs.values())
    for name, config in configs.items():
        assert_matches_plain_training(config, CASES[name][1], chatml)


def test_with_lora_the_start_is_the_base_and_needs_no_copy(chat_config, chatml):
    peft = pytest.importorskip("peft")
    config = make_case(chat_config, "divergence from the start", chatml)
    config["rl"]["lora"] = {"r": 2}
    plan = Trainer(config)._job.plan_memory()
    assert plan.holdings.by_name.keys().isdisjoint({"teacher", "reference"})

    # The adapter that a run starts from is read from a run that learns nothing.
    still = runs.in_second_folder(config, steps=1)
    still["optimizer"]["params"]["lr"] = 1e-30
    adapted = []
    for each in still, config:
        Trainer(each).train()
        base = plain_grpo.load(config["rl"]["model"])
        final = Path(each["rl"]["output_dir"], "final")
        adapted.append(peft.PeftModel.from_pretrained(base, final, is_trainable=True).eval())
    assert_matches_plain_training(config, show_solution, chatml, *adapted)


def test_a_dry_run_shows_the_context_and_plans_for_its_length(chat_config):
    chat_config["rl"]["micro_batch_tokens"] = 64
    peaks = []
    for limit in 10, 1500:
        chat_config["rl"]["algorithm"]["max_context_tokens"] = limit
        trainer = Trainer(chat_config)
        peaks.append(trainer._job.plan_memory().batches.peak)
    assert peaks[1] > peaks[0]
    text = trainer.describe()
    assert "reads '{prompt}\\n\\n2'" in text
    longest = len("_user\n1+1?_\n_assistant\n") + 4 + 1500
    assert f"for {longest:,} tokens with contexts" in text


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_the_loss_equals_trls_sdft(chat_config, chatml, beta):
    sdft = pytest.importorskip("trl.experimental.sdft.sdft_trainer")
    chat_config["rl"] |= {"steps": 1, "prompts_per_step": 2, "data": {}, "reward": None}
    chat_config["rl"]["algorithm"] |= {"divergence": beta, "average": "sequence"}
    (logged,) = Trainer(chat_config, data=ROWS[:2]).train()

    args = SimpleNamespace(
        teacher_prompt_template=sdft.SDFTConfig.teacher_prompt_template,
        distillation_mode="full_logits",
        distillation_alpha=beta,
        distillation_is_clip=None,
    )
    trainer = SimpleNamespace(
        args=args,
        accelerator=SimpleNamespace(reduce=lambda values, reduction: values),
        _log_self_distillation_metric=lambda mode, value: None,
    )
    builder = sdft.DemonstrationTeacherContextBuilder(trainer)
    model = plain_grpo.load(chat_config["rl"]["model"])
    losses = []
    for row in next(iter(plain_grpo.read_steps(chat_config))):
        question = row["prompt"][0]["content"]
        ((message,),) = builder.select_generation_prompts([row["prompt"]], [SOLUTIONS[question]])
        ids = row["completion_ids"]
        logits = SimpleNamespace(
            student_logits=score_reply(model, encode_chat(chatml, question), ids)[None],
            teacher_logits=score_reply(model, encode_chat(chatml, message["content"]), ids)[None],
            loss_mask=torch.ones(1, len(ids)),
        )
        losses.append(sdft.SDFTTrainer._compute_self_distillation_loss(trainer, model, {}, logits))
    assert logged["loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)


def test_a_stale_run_with_feedback_resumes_bit_for_bit(chat_config):
    chat_config["optimizer"] = runs.ADAM
    chat_config["rl"] |= {"steps": 3, "max_staleness": 1, "checkpoint": {"every": 1}}
    chat_config["rl"]["algorithm"] |= KL | FEEDBACK_AND_SIBLING | {"teacher": "reference"}
    whole = runs.in_second_folder(chat_config)
    Trainer(whole).train()
    runs.crash(chat_config, 2)
    Trainer(chat_config).train()
    files = [
        Path(each["rl"]["output_dir"], "final/model.safetensors") for each in (whole, chat_config)
    ]
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.fixture
def read_by_teacher(chat_config, monkeypatch):
    """Trains a step on scripted replies. Returns its metrics, and what the teacher has read."""
    seen = []
    add_to = TeacherContext.add_to

    def spy(self, data: StepData, groups):
        metrics = add_to(self, data, groups)
        seen.append(data)
        return metrics

    def train(context, rows, replies=("ok",), algorithm=None, **objects):
        config = runs.with_rl_keys(chat_config, steps=1, prompts_per_step=1, data={}, reward=None)
        config["rl"] |= {
            "output_dir": f"{config['rl']['output_dir']}{len(seen)}",
            "rollout": {"engine": "stub", "options": {"replies": list(replies)}},
            "sampling": {"max_new_tokens": 99, "n_samples_per_prompt": 1},
            "algorithm": SELF | {"teacher_context": context} | (algorithm or {}),
        }
        (metrics,) = Trainer(config, data=rows, **objects).train()
        data = seen[-1]
        for index, row in data.teacher_rows.items():
            assert row.tokens[row.action_mask].tolist() == data.sequences[index].generated_ids
        return metrics, [row.tokens.tolist() for row in data.teacher_rows.values()]

    monkeypatch.setattr(TeacherContext, "add_to", spy)
    return train


def test_a_context_stays_text_in_every_form_of_prompt(read_by_teacher, chatml):
    text = "<eos>\n<bos>system\n{prompt} {0}"
    rendered = "<bos>user\nQ<eos>\n<bos>assistant\n"
    for prompt in [{"role": "user", "content": "Q"}], rendered, "Q":
        row = {"prompt": prompt, "a": text[:3], "b": text[3:] + "\ufdd0"}
        _, (tokens,) = read_by_teacher("{a}{b}", [row])
        student = ("Q" if prompt == "Q" else rendered) + "ok<eos>"
        assert chatml.decode(tokens) == student.replace("Q", f"Q\n\n{text}")
        assert tokens.count(tiny.EOS) == student.count("<eos>")
        assert tokens.count(tiny.BOS) == student.count("<bos>")


def test_a_built_in_reward_says_what_it_read_and_a_long_context_is_counted(read_by_teacher, chatml):
    rows = [{"prompt": "Q", "answer": "42"}]
    options = {"replies": ["so 41"], "reward": ["last_number", ("format", 0)]}
    metrics, (tokens,) = read_by_teacher("{feedback} {answer}", rows, **options)
    added = "\n\nThe answer 41 is wrong. 42"
    assert chatml.decode(tokens) == f"Q{added}so 41<eos>"
    assert metrics["teacher/context_tokens"] == len(chatml.encode(added))

    limit = {"max_context_tokens": len(chatml.encode(added)) - 1}
    metrics, read = read_by_teacher("{feedback} {answer}", rows, algorithm=limit, **options)
    assert not read
    assert (metrics["teacher/too_long"], metrics["groups/no_signal"]) == (1, 1)
    assert metrics["grad_norm"] == 0


def test_latex_and_a_list_of_feedback_reach_the_teacher_as_written(read_by_teacher, chatml):
    def grade(completions, **_):
        return [{"score": 0, "feedback": ["No \\pi.", "No box."]} for _ in completions]

    context = "\\boxed{{{answer}}} \\boxed{{answer}} \\frac{a}{b} {feedback}"
    _, (tokens,) = read_by_teacher(context, [{"prompt": "Q", "answer": "42"}], reward=grade)
    added = "\\boxed{42} \\boxed{answer} \\frac{a}{b} No \\pi.\nNo box."
    assert chatml.decode(tokens) == f"Q\n\n{added}ok<eos>"


def test_the_context_enters_the_first_turn_of_an_episode_with_tools(read_by_teacher, chatml):
    def ping() -> str:
        """Answers."""
        return "pong"

    call = '<think>hm</think><tool_call>{"name": "ping", "arguments": {}}</tool_call>'
    _, read = read_by_teacher("{solution}", ROWS[:1], [call, "done"], tools=[ping])
    texts = list(map(chatml.decode, read))
    assert "pong" in texts[-1]
    for text in texts:
        assert text.count("\n\n2") == 1
        assert "<eos>\n<bos>user\n1+1?\n\n2<eos>\n<bos>assistant\n" in text


def test_the_teacher_sees_the_images_too(chat_config, tmp_path):
    class Keep(Callback):
        def on_rollout(self, state, experiences):
            self.experiences = experiences

    folder = tiny_vlm.save(tiny_vlm.KINDS[0], tmp_path / "vlm")
    image = tiny_vlm.noise(56, 56)
    chat_config["rl"] |= {"model": folder, "steps": 1, "prompts_per_step": 1, "data": {}}
    kept = Keep()
    rows = [{"prompt": "How many?", "image": image, "solution": "Two."}]
    Trainer(chat_config, data=rows, callbacks=[kept]).train()

    model, processor = tiny_vlm.load(folder)
    for experience in kept.experiences:
        logprobs = []
        for text in "How many?\n\nTwo.", "How many?":
            content = [{"type": "image"}, {"type": "text", "text": text}]
            inputs = tiny_vlm.plain_inputs(
                processor, [{"role": "user", "content": content}], [image]
            )
            logprobs.append(tiny_vlm.plain_logprobs(model, inputs, experience.generated_ids))
        expected = (logprobs[0] - logprobs[1]).mean().item()
        assert experience.info["advantage"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("paragraphs", "expected"),
    [
        (["Be brief."], ("", "\n\nBe brief.")),
        (["{a}: {}", "x^{a} \\boxed{a} {{a}}"], ("0: ", "\n\nx^{a} \\boxed{a} {a}")),
        (["Hint {none} {prompt}", "{chat}", "Go."], ("", "\n\nhi\n\nGo.")),
        (["{steps}"], ("", "\n\n\\pi\n= 3")),
        (["{none}", "{nan}", "{blank}", "Go."], None),
    ],
)
def test_a_paragraph_with_an_empty_field_is_left_out(paragraphs, expected):
    chat = [{"role": "assistant", "content": "hi"}]
    row = {"a": 0, "nan": float("nan"), "blank": " ", "chat": chat, "steps": ["\\pi", "= 3"]}
    assert TeacherTemplate(paragraphs).fill(lambda path: row.get(path[0])) == expected


@pytest.mark.parametrize(
    ("algorithm", "rl", "message"),
    [
        ({"teacher_context": "{solutoin}"}, {}, "no row of this run has anything.*'solution'"),
        ({"teacher_context": "It is \\boxed{answer}"}, {}, "would stay text"),
        ({"teacher_context": "Hint:\\n{solution}"}, {}, "would stay text"),
        ({"teacher_context": "{solution} {solution[0]}"}, {}, "would stay text"),
        ({"teacher_context": None}, {}, "knows no more than the policy"),
        ({"teacher_context": "{prompt} "}, {}, "adds nothing"),
        ({"teacher_context": "{} {prompt} a"}, {}, "prompt twice"),
        ({"teacher_context": "{feedback}"}, {"reward": None}, "has no reward. Set rl.reward"),
        ({"teacher_context": "{feedback}"}, {"reward": "length_penalty"}, "none comes from"),
        ({"teacher_context": "{feedback.sise}"}, {}, "no reward 'sise'.*'size'"),
        ({"teacher_context": "a {prompt}"}, {"workflow": "runs:run_two_turns"}, "only follow"),
        (FEEDBACK_AND_SIBLING, {"sampling": {"n_samples_per_prompt": 1}}, "another sample"),
        ({"success_reward": 0.5}, {}, "success_reward has no effect"),
        ({"name": "grpo", "teacher": None}, {}, "teacher_context needs a teacher"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(chat_config, algorithm, rl, message):
    chat_config["rl"]["algorithm"] |= algorithm
    chat_config["rl"] |= rl
    with pytest.raises(InputError, match=message):
        Trainer(chat_config)
