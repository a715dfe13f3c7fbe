"""`DistillationTrainer` against TRL's, on the same samples. test_sampling.py has its tools."""

import copy
import shutil

import architectures
import datasets
import plain_grpo
import pytest
import ranks
import tiny
import torch
from pairs import cover_pairs, sweep
from transformers import TrainerCallback

from deepspeed_rl import Trainer
from deepspeed_rl import trl as front
from deepspeed_rl.errors import InputError
from deepspeed_rl.model import policy

pytest.importorskip("trl")
pytest.importorskip("peft")

import online_runs

pytestmark = pytest.mark.filterwarnings("ignore")

LORA = {"r": 2, "target_modules": ["q_proj", "up_proj"]}
FIELDS = {
    "beta": [0.0, 0.3, 1.0],
    "loads_teacher": [False, True],
    "_batches": [
        {"per_device_train_batch_size": 3},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
    ],
    "_length": [
        {"max_steps": 2},
        {"num_train_epochs": 1.2, "shuffle_dataset": False, "logging_steps": 2},
        {"max_steps": 3, "seed": 7, "lr_scheduler_type": "cosine", "warmup_steps": 1},
    ],
    "_sampling": [{}, {"temperature": 0.7}, {"temperature": 1.5, "top_k": 9, "top_p": 0.9}],
    "_models": [{}, {"peft_config": LORA}, {"adapter": True}, {"model": "experts"}],
    "_evaluation": [
        {},
        {"eval_strategy": "epoch", "per_device_eval_batch_size": 2},
        {"eval_on_start": True, "has_named_sets": True, "max_grad_norm": 0.0},
    ],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return online_runs.write_model(tmp_path_factory.mktemp("distillation"))


def build(models, folder, **case):
    case = {"per_device_train_batch_size": 3, "max_steps": 3} | case
    return online_runs.build_trainer(front, "Distillation", models, folder, case, [])


@pytest.mark.slow
@pytest.mark.parametrize("case", sweep(cover_pairs(FIELDS), in_suite=1))
def test_it_logs_and_trains_as_trl_does(models, tmp_path, case):
    online_runs.compare_with_trl("Distillation", models, tmp_path, case)


@pytest.mark.slow
@pytest.mark.parametrize("loads_teacher", sweep([True, False], in_suite=0))
def test_two_ranks_under_zero_3_have_trls_batches(models, tmp_path, loads_teacher):
    case = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "beta": 0.5,
        "loads_teacher": loads_teacher,
        "our_arguments": {"deepspeed": {"zero_optimization": {"stage": 3}}},
    }
    arguments = ("Distillation", models, tmp_path, case)
    ranks.succeed(ranks.Ranks(2, online_runs.compare_with_trl, *arguments))


@pytest.mark.slow
@pytest.mark.parametrize("case", sweep([{"loads_teacher": True}, {"peft_config": LORA}], 1))
def test_it_resumes_bit_for_bit_and_only_with_the_same_teacher(models, tmp_path, case):
    case = case | {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "beta": 0.5}
    unbroken = build(models, tmp_path, **case)
    unbroken.train()
    checkpoint = tmp_path / "checkpoint-2"
    with pytest.raises(InputError, match="teacher"):
        build(models, tmp_path, **case, teacher="experts").train(checkpoint)
    resumed = build(models, tmp_path, **case)
    resumed.train(checkpoint)
    weights = [each.model.state_dict() for each in (resumed, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert resumed.state.log_history[2]["loss"] == unbroken.state.log_history[2]["loss"]


@pytest.mark.slow
def test_evaluate_gives_the_divergence_and_leaves_the_teacher_as_it_was(models, tmp_path):
    trainer = build(models, tmp_path, beta=0.0)
    loss = trainer.evaluate()["eval_loss"]
    (path,) = tmp_path.glob("eval*/**/*samples.jsonl")
    student, teacher = (plain_grpo.load(models / name) for name in ("model", "teacher"))
    terms = []
    for sample in tiny.read_lines(path):
        prompt = tiny.tokenizer()(sample["prompt"]).input_ids
        ids = torch.tensor([prompt + sample["completion_ids"][:-1]])
        p, q = (m(ids).logits[0, len(prompt) - 1 :].log_softmax(1) for m in (teacher, student))
        terms.append((p.exp() * (p - q)).sum(1))
    assert loss == pytest.approx(torch.cat(terms).mean().item(), rel=1e-4)

    # A change in place counts, as in TRL.
    held = trainer.teacher_models[None]
    held.lm_head.weight.data.zero_()
    before = copy.deepcopy(held.state_dict())
    assert trainer.evaluate()["eval_loss"] != pytest.approx(loss)
    torch.testing.assert_close(held.state_dict(), before, rtol=0, atol=0)


def test_a_teacher_that_cannot_be_used_is_refused_by_name(models, tmp_path):
    def construct(teacher, model=str(models / "model"), **fields):
        args = front.DistillationConfig(tmp_path / "out", max_steps=1, **fields)
        return front.DistillationTrainer(model, teacher, args, online_runs.ROWS)

    larger = tiny.model(vocab_size=40)
    larger.save_pretrained(tmp_path / "larger")
    tiny.model().save_pretrained(tmp_path / "other")
    tiny.chatml_tokenizer().save_pretrained(tmp_path / "other")
    for teacher in larger, tmp_path / "larger":
        with pytest.raises(InputError, match=r"teacher_model .* vocab_size is 40, and not 32"):
            construct(teacher)
    for teacher in plain_grpo.load(tmp_path / "other"), tmp_path / "other":
        with pytest.raises(InputError, match=r"teacher_model '.*other' has another vocabulary"):
            construct(teacher)
    rl = {"output_dir": str(tmp_path / "run"), "algorithm": {"name": "distill", "teacher": "any"}}
    with pytest.raises(InputError, match=r"teacher '.*other' has another vocabulary"):
        Trainer(
            {"optimizer": {"type": "AdamW"}, "rl": rl | {"model": str(models / "model")}},
            data=online_runs.ROWS,
            teacher=plain_grpo.load(tmp_path / "other"),
        )
    name = str(models / "teacher")
    with pytest.raises(InputError, match=r"teacher_model .* is an adapter"):
        construct(models / "adapter")
    with pytest.raises(InputError, match="teacher_model is a dict"):
        construct({"math": name})
    with pytest.raises(InputError, match="does not read the config's teacher_model_name_or_path"):
        construct(None, teacher_model_name_or_path=name)
    with pytest.raises(InputError, match="teacher_model_init_kwargs has no effect"):
        construct(tiny.model(), teacher_model_init_kwargs={"dtype": "bfloat16"})
    with pytest.raises(InputError, match="rl block has a teacher too"):
        construct(name, rl={"algorithm": {"teacher": name}})
    with pytest.raises(InputError, match=r"beta must lie in \[0, 1\]"):
        construct(name, beta=1.5)
    student = plain_grpo.load(models / "model")
    with pytest.raises(InputError, match="teacher shares its weights"):
        construct(student, student).train()
    with pytest.raises(InputError, match="teacher_models"):
        construct(name).teacher_models = {None: larger}


def test_a_teacher_stays_a_name_unless_a_run_could_not_load_it(models, tmp_path):
    def find_loaded(teacher, tokenizer=None, **fields):
        tokenizer = tokenizer or tiny.tokenizer()
        args = front.DistillationConfig(tmp_path / "out", max_steps=1, **fields)
        trainer = front.DistillationTrainer(
            str(models / "model"), teacher, args, online_runs.ROWS, processing_class=tokenizer
        )
        return trainer._build_objects(None)["teacher"]

    name = models / "teacher"
    assert not find_loaded(name, teacher_model_init_kwargs={"revision": None, "dtype": "bfloat16"})
    teacher = find_loaded(name, teacher_model_init_kwargs={"rms_norm_eps": 0.5})
    assert teacher.config.rms_norm_eps == 0.5
    longer = tiny.tokenizer()
    longer.add_tokens(["<new>"])
    assert find_loaded(name, longer)
    tiny.model().save_pretrained(tmp_path / "bare")
    assert find_loaded(tmp_path / "bare")
    # `save_model` would make the student its own teacher.
    shutil.copytree(name, tmp_path / "out", dirs_exist_ok=True)
    assert find_loaded(tmp_path / "out")


def test_the_teachers_precision_and_context_are_announced(models, tmp_path, caplog):
    for dtype, bf16 in ("float32", True), ("bfloat16", True), ("float32", False):
        trainer = build(models, tmp_path, bf16=bf16, teacher_model_init_kwargs={"dtype": dtype})
        trainer._build_config(None)
    assert "The teacher" not in caplog.text
    options = {"torch_dtype": "bfloat16", "max_position_embeddings": 12}
    trainer = build(models, tmp_path, teacher_model_init_kwargs=options)
    trainer._build_config(None)
    assert "TRL would keep its weights in torch.bfloat16" in caplog.text
    assert "The teacher's context of 12 tokens" in caplog.text


@pytest.mark.slow
def test_a_callback_is_told_that_it_has_another_copy_of_the_teacher(models, tmp_path, caplog):
    class ChangesTeacher(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.teacher_models[None].lm_head.weight.data.zero_()

    trainer = build(models, tmp_path, max_steps=1, max_completion_length=2)
    trainer.add_callback(ChangesTeacher())
    trainer.train()
    assert "own copy of the teacher" in caplog.text


@pytest.mark.slow
def test_a_row_keeps_teacher_id_among_the_used_columns(models, tmp_path):
    seen = []

    class Environment:
        def reset(self, **row):
            seen.append(set(row))

    rows = datasets.Dataset.from_list([{"prompt": "1=", "teacher_id": "a", "answer": "1"}])
    fields = {"max_steps": 1, "max_completion_length": 2, "bf16": False, "use_cpu": True}
    args = front.DistillationConfig(tmp_path, remove_unused_columns=True, **fields)
    names = str(models / "model"), str(models / "teacher")
    front.DistillationTrainer(*names, args, rows, rows, environment_factory=Environment).evaluate()
    assert seen == [{"prompt", "teacher_id"}]


@pytest.mark.slow
def test_a_bare_teacher_that_pads_evaluates_within_the_token_budget(
    models, tmp_path, monkeypatch, caplog
):
    sizes = []
    compute_logits = policy.compute_plain_logits

    def spy(model, input_ids):
        sizes.append(input_ids.numel())
        return compute_logits(model, input_ids)

    monkeypatch.setattr(policy, "compute_plain_logits", spy)
    plain_grpo.load(architectures.save("bloom", {}, tmp_path / "t")).save_pretrained(
        tmp_path / "bare"
    )
    rows = datasets.Dataset.from_list([{"prompt": "1" * n + "="} for n in (14, 1, 1, 1)])
    fields = {"max_steps": 1, "max_completion_length": 2, "bf16": False, "use_cpu": True}
    args = front.DistillationConfig(tmp_path / "out", rl={"micro_batch_tokens": 28}, **fields)
    names = str(models / "model"), str(tmp_path / "bare")
    assert front.DistillationTrainer(*names, args, rows, rows).evaluate()["eval_loss"] > 0
    assert max(sizes) <= 28
    assert caplog.text.count("tokenizer") == caplog.text.count("bare' has no tokenizer") == 1
