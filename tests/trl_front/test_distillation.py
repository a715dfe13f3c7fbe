"""`DistillationTrainer` against TRL's, on the same samples. test_sampling.py has its tools."""

import copy

import plain_grpo
import pytest
import ranks
import tiny
import torch
from pairs import cover_pairs, sweep

from deepspeed_rl import trl as front
from deepspeed_rl.errors import InputError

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
@pytest.mark.parametrize("case", sweep(cover_pairs(FIELDS), in_suite=2))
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
    name = str(models / "teacher")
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


def test_a_teacher_stays_a_name_unless_a_run_could_not_load_it(models, tmp_path, caplog):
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
    assert "bare' has no tokenizer" in caplog.text
