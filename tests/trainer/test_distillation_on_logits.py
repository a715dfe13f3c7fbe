"""Distillation on logits, against TRL's trainer and against plain PyTorch."""

import json
from pathlib import Path

import architectures
import plain_grpo
import plain_rl
import pytest
import ranks
import runs
import tiny
import tiny_vlm
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from deepspeed_rl import Trainer
from deepspeed_rl.errors import InputError
from deepspeed_rl.model import policy
from deepspeed_rl.model.distillation import Distillation
from deepspeed_rl.model.policy import Row

# The policy has 32 ids and a tied head of width 32. The tokenizer has 30 ids.
TEACHERS = {
    "equal": ("qwen2", {"hidden_size": 48}),
    "more ids, bias": ("phi", {"vocab_size": 40, "hidden_size": 16}),
    "fewer ids, softcap": (
        "gemma2",
        {"vocab_size": 30, "head_dim": 8, "final_logit_softcapping": 2.0},
    ),
}
PURE = {"name": "distill", "divergence": "reverse_kl"}
MIXED = {"divergence": 0.3, "teacher_weight": 0.5}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Maps each teacher's name to its folder."""
    folders = {}
    for name, (kind, sizes) in TEACHERS.items():
        folders[name] = str(tmp_path_factory.mktemp("teacher"))
        model = tiny.model(kind, seed=1, num_hidden_layers=1, **sizes)
        tiny.perturb(model)
        model.save_pretrained(folders[name])
        tiny.tokenizer().save_pretrained(folders[name])
    return folders


def make_config(project, folder, algorithm, teacher, stage=0):
    config = tiny.config(project, folder)
    config["zero_optimization"] |= {"stage": stage, "stage3_param_persistence_threshold": 0}
    config["rl"] |= {
        "algorithm": algorithm | {"teacher": teacher},
        "steps": 2,
        "reward_workers": 0,
        "micro_batch_tokens": 40,
        "compile": False,
        "rollout": {"compile": False, "kv_cache_tokens": 1024},
    }
    return config


@pytest.mark.slow
@pytest.mark.parametrize(("divergence", "beta"), [("forward_kl", 0), (0.3, 0.3), ("reverse_kl", 1)])
def test_the_loss_and_the_weights_equal_trls(
    divergence, beta, project, tmp_path, teachers, tokenizer, monkeypatch
):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    algorithm = PURE | {"divergence": divergence}
    config = make_config(project, tmp_path / "run", algorithm, teachers["equal"])
    config["rl"]["prompts_per_step"] = 7
    config["rl"]["sampling"] |= {"n_samples_per_prompt": 1, "temperature": 0.7, "top_k": 9}
    del config["rl"]["reward"]
    metrics = Trainer(config).train()
    steps = plain_grpo.read_steps(config)

    class ReplayingTrainer(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_args, **_kwargs):
            replies = {
                row["prompt"]: row["completion_ids"] for row in steps[self.state.global_step]
            }
            return [replies[tokenizer.decode(ids)] for ids in prompt_ids]

    # An earlier run has set it, and TRL would then join that run's process group.
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    arguments = trl.DistillationConfig(
        str(tmp_path / "trl"),
        beta=beta,
        temperature=0.7,
        max_steps=2,
        per_device_train_batch_size=7,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    trainer = ReplayingTrainer(
        model=AutoModelForCausalLM.from_pretrained(project / "model", attention_dropout=0.0),
        teacher_model=plain_grpo.load(teachers["equal"]),
        args=arguments,
        train_dataset=datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in steps[0]]),
        processing_class=tiny.tokenizer(),
    )
    trainer.train()

    for row, expected in zip(metrics, trainer.state.log_history[:2], strict=True):
        assert row["logprob_gap"] < 1e-4
        assert row["groups/no_signal"] == 0
        assert row["divergence"] == pytest.approx(expected["loss"], abs=1e-4)
        for key in "loss", "grad_norm", "entropy":
            assert row[key] == pytest.approx(expected[key], abs=1e-4), key
    final = plain_grpo.load(tmp_path / "run/final")
    torch.testing.assert_close(final.state_dict(), trainer.model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_teacher_with_fewer_ids_beside_a_kl_and_an_entropy_term(project, tmp_path, teachers):
    algorithm = PURE | {"kl_coef": 0.1, "entropy_coef": 0.05, "average": "sequence"}
    config = make_config(project, tmp_path, algorithm, teachers["fewer ids, softcap"])
    Trainer(config).train()
    plain_rl.assert_run_matches(config)
    rows = tiny.read_lines(tmp_path / "samples.jsonl")
    assert any(token_id >= 30 for row in rows for token_id in row["completion_ids"][:-1])


@pytest.mark.slow
def test_a_teacher_that_pads_keeps_to_the_token_budget(project, tmp_path, monkeypatch):
    teacher = architectures.save("bloom", {}, tmp_path / "teacher")
    config = make_config(project, tmp_path / "run", PURE, teacher)
    config["rl"] |= {"steps": 1, "micro_batch_tokens": 28}
    config["rl"]["sampling"]["max_new_tokens"] = 2
    sizes = []
    compute_logits = policy.compute_plain_logits

    def spy(model, input_ids):
        sizes.append(input_ids.numel())
        return compute_logits(model, input_ids)

    monkeypatch.setattr(policy, "compute_plain_logits", spy)
    Trainer(config).train()
    assert max(sizes) <= 28
    plain_rl.assert_run_matches(config)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_kernels_train_as_plain_pytorch_does(project, tmp_path, teachers):
    config = make_config(project, tmp_path, MIXED, teachers["more ids, bias"], stage=2)
    config["rl"]["steps"] = 1
    Trainer(config).train()
    plain_rl.assert_run_matches(config)


@pytest.mark.slow
def test_a_resumed_run_changes_no_bit(project, tmp_path, teachers):
    algorithm = PURE | {"teacher": teachers["equal"]}
    config = runs.make_resumable_config(project, tmp_path / "run", 2, steps=3, algorithm=algorithm)
    whole = runs.in_second_folder(config)
    Trainer(whole).train()
    runs.crash(config, step=3)
    Trainer(config).train()
    assert ranks.outcome(config) == ranks.outcome(whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "likelihood_weight", "weight"),
    [({"advantage": "teacher"}, 0, 1), ({"teacher_weight": 0.5}, 1, 0.5)],
)
def test_sft_distills_on_its_own_replies(
    algorithm, likelihood_weight, weight, project, tmp_path, teachers, tokenizer
):
    algorithm = algorithm | {"name": "sft", "divergence": "forward_kl"}
    config = make_config(project, tmp_path / "run", algorithm, teachers["equal"])
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "1+1=", "completion": "2, a"}))
    config["rl"] |= {"data": {"train": str(tmp_path / "rows.jsonl")}, "prompts_per_step": 1}
    config["rl"]["steps"] = 1
    for key in "reward", "sampling", "rollout":
        del config["rl"][key]
    (row,) = Trainer(config).train()

    model = plain_grpo.load(project / "model")
    ids = torch.tensor([tokenizer.encode("1+1=2, a<eos>")])
    logits = model(ids).logits[0, 3:-1]
    teacher_logits = plain_grpo.load(teachers["equal"])(ids).logits[0, 3:-1].detach()
    loss = weight * plain_rl.compute_divergence(logits, teacher_logits, 0).mean()
    loss = loss + likelihood_weight * torch.nn.functional.cross_entropy(logits, ids[0, 4:])
    expected = plain_rl.take_step(torch.optim.SGD(model.parameters(), lr=0.1), loss)
    assert row["loss"] == pytest.approx(expected, abs=1e-5)
    reverse_kl = plain_rl.compute_divergence(logits, teacher_logits, 1).mean().item()
    assert row["kl/teacher"] == pytest.approx(reverse_kl, abs=1e-5)
    final = plain_grpo.load(Path(config["rl"]["output_dir"], "final"))
    torch.testing.assert_close(final.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def make_row(prompt, reply):
    is_action = [False] * len(prompt) + [True] * len(reply)
    return Row(torch.tensor(prompt + reply).numpy(), torch.tensor(is_action).numpy(), 0.7)


@pytest.mark.parametrize("teacher_packs", [True, False])
@pytest.mark.parametrize("student_packs", [True, False])
def test_equal_replies_are_compared_with_each_ones_own_teacher_prompt(student_packs, teacher_packs):
    student = tiny.model("llama", num_hidden_layers=1)
    teacher = tiny.model("qwen2", seed=1, num_hidden_layers=1, hidden_size=16, vocab_size=40)
    prompt = [3, 4]
    teacher_prompts = [[9, 3, 4], [9, 3, 4], [8, 7, 3, 4]]
    replies = [[5, 6, 7], [5, 6, 8], [5, 6, 7]]
    device = torch.device("cpu")
    with torch.no_grad():
        rows = list(map(make_row, teacher_prompts, replies))
        teacher_output = tiny.policy(teacher, teacher_packs)(rows, device, is_teacher=True)
    output = tiny.policy(student, student_packs)(
        [make_row(prompt, reply) for reply in replies],
        device,
        distillation=Distillation(teacher_output, 0.3, is_only_loss=True),
    )

    parts = []
    for teacher_prompt, reply in zip(teacher_prompts, replies, strict=True):
        logits = student(torch.tensor([prompt + reply])).logits[0, -4:-1]
        teacher_logits = teacher(torch.tensor([teacher_prompt + reply])).logits[0, -4:-1]
        parts.append(plain_rl.compute_divergence(logits / 0.7, teacher_logits / 0.7, 0.3))
    expected = torch.cat(parts)
    weights = list(student.parameters())
    torch.testing.assert_close(output.divergence, expected)
    torch.testing.assert_close(
        torch.autograd.grad(output.divergence.sum(), weights),
        torch.autograd.grad(expected.sum(), weights),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"divergence": 0}, "divergence needs a teacher"),
        (PURE | {"teacher": "t", "divergence": 1.5}, r"in \[0, 1\]; got 1.5"),
        (PURE | {"teacher": "t", "divergence": "kl"}, "forward_kl"),
        (PURE | {"teacher": "t", "divergence": True}, "divergence"),
        (PURE | {"teacher": "t", "clip_high": 0.3}, "clip_high has no effect"),
        (PURE | {"teacher": "t", "correction": "token"}, "correction has no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(config, algorithm, message):
    with pytest.raises(InputError, match=message):
        Trainer(runs.with_rl_keys(config, algorithm=algorithm))


def test_a_teacher_that_lacks_ids_is_refused(config, chat_model, teachers):
    algorithm = {"name": "distill", "teacher": teachers["fewer ids, softcap"]}
    with pytest.raises(InputError, match=r"padded to 30 ids.*Set rl\.algorithm\.divergence"):
        Trainer(runs.with_rl_keys(config, algorithm=algorithm))
    with pytest.raises(InputError, match=r"rl\.algorithm\.teacher: .* another vocabulary"):
        Trainer(runs.with_rl_keys(config, algorithm=PURE | {"teacher": chat_model}))


def test_a_teacher_that_can_write_a_further_token_is_refused(config, tmp_path):
    folder = str(tmp_path / "teacher")
    tiny.model("llama").save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<filler>"})
    tokenizer.save_pretrained(folder)
    config["rl"]["algorithm"] = PURE | {"teacher": folder}
    Trainer(config)

    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    for loaded in None, plain_grpo.load(folder):
        with pytest.raises(InputError, match=r"teacher' has another .* 31 is not '<think>'"):
            Trainer(config, teacher=loaded)
    as_reference = {"teacher": "reference", "reference": folder, "teacher_context": "a"}
    with pytest.raises(InputError, match=r"rl\.algorithm\.reference: .* is not '<think>'"):
        Trainer(runs.with_rl_keys(config, algorithm=PURE | as_reference))
    # The policy's own samples have no such token.
    Trainer(runs.with_rl_keys(config, algorithm={"name": "distill", "teacher": folder}))


def test_a_teacher_without_a_tower_is_refused_for_images(config, tmp_path):
    student = tiny_vlm.save(tiny_vlm.KINDS[0], tmp_path / "vlm")
    tokenizer = AutoTokenizer.from_pretrained(student)
    teacher = tmp_path / "text"
    tiny.model("llama", vocab_size=len(tokenizer)).config.save_pretrained(teacher)
    tokenizer.save_pretrained(teacher)
    config["rl"] |= {"model": student, "data": {}, "algorithm": PURE | {"teacher": str(teacher)}}
    with pytest.raises(InputError, match=r"rl\.algorithm\.teacher: .*text' takes only text"):
        Trainer(config, data=[{"prompt": "How many?", "image": tiny_vlm.noise(56, 56)}])


def test_a_teacher_whose_processor_makes_other_pixels_is_refused(config, tmp_path):
    student, teacher = (tiny_vlm.save(tiny_vlm.KINDS[0], tmp_path / name) for name in "st")
    config["rl"] |= {"model": student, "data": {}, "algorithm": PURE | {"teacher": teacher}}
    rows = [{"prompt": "How many?", "image": tiny_vlm.noise(56, 56)}]
    Trainer(config, data=rows)
    file = Path(teacher, "preprocessor_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_std": [1, 1, 1]}))
    with pytest.raises(InputError, match=r"t' has image_std \[1, 1, 1\]"):
        Trainer(config, data=rows)
