"""Callbacks get the events, flags, state and logs that they get from TRL."""

import dataclasses
import inspect
import json
import os
import signal
from pathlib import Path

import plain_grpo
import pytest
import ranks
import tiny
import torch
from transformers import EarlyStoppingCallback, GenerationConfig, TrainerCallback

import deepspeed_rl.trl as ours
from deepspeed_rl.errors import InputError
from deepspeed_rl.integrations.trl.callbacks import late_changes, overrides

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
STATE_FIELDS = "global_step", "epoch", "max_steps", "num_train_epochs", "best_global_step"
# These depend on no sample, because the reward reads only the row.
LOGGED_VALUES = "learning_rate", "epoch", "reward", "eval_reward"
ROWS = [{"prompt": f"{i}+{i}=", "value": float(i * i)} for i in range(6)]
GRPO = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "num_generations": 2,
    "max_completion_length": 2,
    "shuffle_dataset": False,
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
    "learning_rate": 1e-3,
    "save_strategy": "no",
}


def row_value(value, **_):
    return value


class Recorder(TrainerCallback):
    """Records each event. `flags` maps an event and a step to the flags that it sets."""

    def __init__(self, flags=None):
        self.flags = flags or {}
        self.events = []

    def record(self, event, args, state, control, **given):
        logs = given.get("logs") or given.get("metrics") or {}
        values = {name: float(f"{logs[name]:.5g}") for name in LOGGED_VALUES if name in logs}
        values |= {name: None for name in ("loss", "eval_runtime", "train_loss") if name in logs}
        flags = [name for name, is_set in dataclasses.asdict(control).items() if is_set]
        position = [round(getattr(state, name) or 0, 7) for name in STATE_FIELDS]
        self.events.append((event, *position, state.best_metric, flags, values, sorted(given)))
        for flag in self.flags.get((event, state.global_step), ()):
            setattr(control, flag, True)


for event in EVENTS:
    setattr(
        Recorder,
        event,
        lambda self, *given, event=event, **named: self.record(event, *given, **named),
    )


def build_grpo(library, project, folder, callbacks, reward=row_value, trainer_class=None, **fields):
    args = library.GRPOConfig(str(folder), **GRPO | fields)
    rows = datasets.Dataset.from_list(ROWS)
    return (trainer_class or library.GRPOTrainer)(
        str(project / "model"), reward, args, rows, rows.select(range(2)), callbacks=callbacks
    )


CASES = {
    "intervals": (
        {
            "gradient_accumulation_steps": 2,
            "max_steps": 5,
            "logging_steps": 0.4,
            "logging_first_step": True,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "eval_delay": 3,
            "eval_on_start": True,
            "save_strategy": "steps",
            "save_steps": 3,
        },
        {("on_log", 1): ["should_evaluate"], ("on_evaluate", 4): ["should_save"]},
    ),
    "epochs": (
        {
            "per_device_train_batch_size": 4,
            "num_iterations": 2,
            "num_train_epochs": 2.5,
            "logging_steps": 3,
            "eval_strategy": "epoch",
            "save_strategy": "best",
            "metric_for_best_model": "reward",
        },
        {("on_step_end", 2): ["should_epoch_stop", "should_log"]},
    ),
    "stop within a generation": (
        {"steps_per_generation": 3, "max_steps": 6, "logging_steps": 1, "save_strategy": "epoch"},
        {("on_optimizer_step", 3): ["should_training_stop"]},
    ),
    "stop before an update": (
        {"gradient_accumulation_steps": 3, "max_steps": 4, "logging_strategy": "epoch"},
        {("on_step_begin", 1): ["should_training_stop"]},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_events_flags_and_logs_are_trls(case, project, tmp_path):
    fields, flags = CASES[case]
    events = []
    for library in trl, ours:
        recorder = Recorder(flags)
        build_grpo(library, project, tmp_path / library.__name__, [recorder], **fields).train()
        events.append(recorder.events)
    if case == "stop before an update":
        # TRL samples for the update that it then leaves out, and logs those rewards too.
        for event in [*events[0], *events[1]]:
            event[-2].pop("reward", None)
    assert events[1] == events[0]


def build_sft(library, project, folder, callbacks, trainer_class=None, **fields):
    common = {name: GRPO[name] for name in GRPO if hasattr(library.SFTConfig, name)}
    args = library.SFTConfig(str(folder), **common | fields)
    rows = datasets.Dataset.from_dict({"text": [f"{i}+{i}={2 * i:02}" for i in range(7)]})
    held_out = {"near": rows.select(range(3)), "far": datasets.Dataset.from_dict({"text": ["abc"]})}
    return (trainer_class or library.SFTTrainer)(
        tiny.model("llama"),
        args,
        train_dataset=rows,
        eval_dataset=held_out,
        processing_class=tiny.tokenizer(),
        callbacks=callbacks,
    )


@pytest.mark.slow
def test_early_stopping_gives_trls_logs_state_and_best_model(project, tmp_path):
    fields = {
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 9,
        "learning_rate": 0.03,
        "logging_steps": 3,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "metric_for_best_model": "far_loss",
        "include_num_input_tokens_seen": "non_padding",
    }
    results = []
    for library in trl, ours:
        recorder = Recorder()
        callbacks = [recorder, EarlyStoppingCallback(2)]
        trainer = build_sft(library, project, tmp_path / library.__name__, callbacks, **fields)
        trainer.train()
        results.append((trainer, [event[:6] + event[7:] for event in recorder.events]))
    (expected, expected_events), (trainer, events) = results
    assert events == expected_events
    assert trainer.state.global_step < trainer.state.max_steps
    assert trainer.state.best_metric == pytest.approx(expected.state.best_metric, rel=1e-3)
    assert trainer.state.num_input_tokens_seen == expected.state.num_input_tokens_seen
    best = trainer.state.best_model_checkpoint
    assert Path(best).name == Path(expected.state.best_model_checkpoint).name
    torch.testing.assert_close(trainer.model.state_dict(), plain_grpo.load(best).state_dict())
    for row, expected_row in zip(
        trainer.state.log_history, expected.state.log_history, strict=True
    ):
        assert row.keys() == expected_row.keys()
        for name in row:
            if not name.endswith(("runtime", "per_second")):
                assert row[name] == pytest.approx(expected_row[name], rel=1e-3), name


@pytest.mark.slow
def test_sigterm_saves_with_the_subclasss_own_files_and_returns(project, tmp_path):
    class Mine(ours.SFTTrainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            Path(output_dir, "mine.txt").write_text(str(self.state.global_step))

    fields = {"max_steps": 4, "enable_jit_checkpoint": True}
    trainer = build_sft(ours, project, tmp_path, [Preempt(step=2)], Mine, **fields)
    assert trainer.train().global_step == 2
    assert (tmp_path / "checkpoint-2/mine.txt").read_text() == "2"


def count_digits(completions, **_):
    return [sum(map(ord, text)) % 7 for text in completions]


def list_steps(recorder, event):
    return [each[1] for each in recorder.events if each[0] == event]


class Preempt(TrainerCallback):
    """Gets SIGTERM in an update, and then saves and stops, as scripts for spot machines do."""

    def __init__(self, step):
        self.step = step
        self.is_preempted = False

    def handle_signal(self, *_):
        self.is_preempted = True

    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_step_end(self, args, state, control, **_):
        if self.is_preempted:
            control.should_save = True
            control.should_training_stop = True


@pytest.mark.slow
def test_a_preempted_run_goes_on_with_its_state_and_stops_early(project, tmp_path, caplog):
    fields = {
        "num_iterations": 2,
        "max_steps": 20,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "metric_for_best_model": "reward",
        "restore_callback_states_from_checkpoint": True,
    }
    preempt = Preempt(step=3)
    first = Recorder()
    trainer = build_grpo(
        ours, project, tmp_path, [preempt, first, EarlyStoppingCallback(3)], **fields
    )
    previous_handler = signal.signal(signal.SIGTERM, preempt.handle_signal)
    try:
        assert trainer.train().global_step == 3
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert list_steps(first, "on_evaluate") == [2, 3]
    assert list_steps(first, "on_save") == [3]
    assert "An evaluation that is due between the 2 updates" in caplog.text
    history = trainer.state.log_history[:-1]

    second = Recorder()
    trainer = build_grpo(ours, project, tmp_path, [second, EarlyStoppingCallback(3)], **fields)
    # The held-out reward never improves, so two more evaluations use up the patience.
    assert trainer.train(resume_from_checkpoint=True).global_step == 7
    assert list_steps(second, "on_evaluate") == [5, 7]
    assert trainer.state.log_history[: len(history)] == history
    assert trainer.state.best_metric == 0.5


class Meddler(TrainerCallback):
    """Generates, saves and logs in each step."""

    def __init__(self, folder):
        self.folder = folder
        self.replies = {}

    def on_step_end(self, args, state, control, model, processing_class, **_):
        prompt = processing_class("1+1=", return_tensors="pt")
        model.eval()
        self.replies[state.global_step] = model.generate(**prompt, **GREEDY)
        model.train()
        self.trainer.save_model(str(self.folder / str(state.global_step)))
        self.trainer.log({"mine": state.global_step})


GREEDY = {"do_sample": False, "max_new_tokens": 6, "repetition_penalty": 1.0}


@pytest.mark.slow
def test_a_callback_generates_saves_and_logs_without_changing_the_run(project, tmp_path, tokenizer):
    meddler = Meddler(tmp_path)
    fields = {"max_steps": 3, "num_iterations": 2, "learning_rate": 0.03, "logging_steps": 3}
    weights = []
    for name in "plain", "meddled":
        trainer = build_grpo(ours, project, tmp_path / name, [Recorder], count_digits, **fields)
        assert isinstance(trainer.pop_callback(Recorder), Recorder)
        meddler.trainer = trainer
        if name == "meddled":
            trainer.add_callback(meddler)
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert [row["mine"] for row in trainer.state.log_history if "mine" in row] == [1, 2, 3]
    saved = {step: plain_grpo.load(tmp_path / str(step)) for step in meddler.replies}
    for step, model in saved.items():
        expected = model.generate(**tokenizer("1+1=", return_tensors="pt"), **GREEDY)
        assert meddler.replies[step].equal(expected)
    torch.testing.assert_close(saved[3].state_dict(), weights[0])
    assert not saved[1].lm_head.weight.equal(saved[2].lm_head.weight)


def train_with_flags_of_one_rank(project, folder):
    flags = {
        ("on_step_end", 1): ["should_log", "should_evaluate"],
        ("on_evaluate", 1): ["should_save"],
        ("on_step_end", 2): ["should_epoch_stop"],
        ("on_step_end", 3): ["should_training_stop"],
    }
    rank = os.environ["RANK"]
    recorder = Recorder(flags if rank == "1" else None)
    build_grpo(ours, project, folder / "run", [recorder], max_steps=9).train()
    events = "on_log", "on_evaluate", "on_save", "on_epoch_end", "on_train_end"
    (folder / rank).write_text(json.dumps([list_steps(recorder, event) for event in events]))


@pytest.mark.slow
def test_all_ranks_heed_the_flags_of_one(project, tmp_path):
    ranks.succeed(ranks.Ranks(2, train_with_flags_of_one_rank, project, tmp_path))
    for rank in "01":
        assert json.loads((tmp_path / rank).read_text()) == [[1, 1, 3], [1], [1], [2, 3], [3]]


@pytest.mark.slow
def test_a_subclass_logs_and_evaluates_in_its_own_way_for_tensorboard(project, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    class Mine(ours.GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"mine": self.double(self.state.global_step)}, start_time)

        def evaluate(self, *arguments, **options):
            return super().evaluate(*arguments, **options) | {"eval_mine": 7.0}

        def double(self, number):
            return 2 * number

    fields = {"max_steps": 2, "logging_steps": 1, "eval_strategy": "epoch"}
    fields |= {"metric_for_best_model": "mine", "report_to": "tensorboard"}
    trainer = build_grpo(ours, project, tmp_path, [], trainer_class=Mine, **fields)
    trainer.train()
    assert trainer.state.best_metric == 7
    (path,) = tmp_path.rglob("events.out.tfevents*")
    scalars = reader.EventAccumulator(str(path)).Reload().Scalars("train/mine")
    assert {(each.step, each.value) for each in scalars} == {(1, 2), (2, 4)}


@pytest.mark.slow
def test_a_run_by_name_sends_its_events_also_when_it_had_finished(project, tmp_path):
    fields = {"max_steps": 2, "num_iterations": 2, "logging_steps": 1, "save_strategy": "steps"}
    for checkpoint in None, True:
        recorder = Recorder()
        trainer = build_grpo(ours, project, tmp_path, [recorder], rl={"lora": {}}, **fields)
        trainer.train(checkpoint)
    expected = [("on_init_end", 0), ("on_train_begin", 2), ("on_log", 2), ("on_train_end", 2)]
    assert [event[:2] for event in recorder.events] == expected
    assert all("step_time" in row for row in trainer.state.log_history[:2])


@pytest.mark.slow
def test_a_reporter_that_uploads_the_model_gets_it(project, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_LOG_MODEL", "end")
    fields = {"max_steps": 1, "disable_tqdm": False, "rl": {"lora": {}}}
    trainer = build_grpo(ours, project, tmp_path, [], **fields)
    assert trainer.train().metrics["total_flos"] == 0
    assert trainer.callback_handler.model is trainer.model


@pytest.mark.slow
def test_trls_callback_for_completions_logs_the_trained_models(project, tmp_path, tokenizer):
    trainer = build_grpo(ours, project, tmp_path, [], max_steps=1)
    callback = trl.LogCompletionsCallback(trainer, GenerationConfig(**GREEDY), 1, freq=1)
    trainer.add_callback(callback)
    trainer.train()
    prompt = tokenizer("0+0=", return_tensors="pt")
    reply = trainer.model.generate(**prompt, **GREEDY)[0, prompt.input_ids.shape[1] :]
    assert callback.table == [("1", "0+0=", tokenizer.decode(reply, skip_special_tokens=True))]


def test_trls_attributes_can_be_read_and_a_new_value_is_refused(project, tmp_path, caplog):
    theirs, trainer = (build_grpo(each, project, tmp_path, [], epsilon=0.3) for each in (trl, ours))
    for name in late_changes.COPIED_FIELDS:
        assert getattr(trainer, name, "none") == getattr(theirs, name, "none"), name
    trainer.beta = 0.0
    for name in "beta", "epsilon_high", "neftune_noise_alpha", "reward_weights", "reward_funcs":
        with pytest.raises(InputError, match=f"trainer.{name}"):
            setattr(trainer, name, 0.5)
    assert not hasattr(trainer, "reward_weights")
    assert "no attribute reward_weights" in caplog.text
    for name in "do_sample", "max_new_tokens", "top_k", "pad_token_id":
        assert getattr(trainer.generation_config, name) == getattr(theirs.generation_config, name)
    assert "generation_config does not reach training" in caplog.text

    # For a subclass of SFTTrainer, these names are free.
    trainer = build_sft(ours, project, tmp_path, [])
    trainer.beta = trainer.generation_config = 2
    assert trainer.beta == 2


def test_a_late_change_that_trl_would_miss_counts_and_is_announced(project, tmp_path, caplog):
    trainer = build_grpo(ours, project, tmp_path, [], max_steps=1, reward_weights=[1.0])
    trainer.args.reward_weights[0] = 2.0
    # The two held-out rows have the values 0 and 1.
    assert trainer.evaluate()["eval_reward"] == 1.0
    assert "args.reward_weights has changed since" in caplog.text

    trainer.args.max_completion_length = 1
    trainer.args.logging_steps = 1
    trainer.args.learning_rate = 0.5
    trainer.train()
    row = trainer.state.log_history[0]
    assert (row["completions/max_length"], row["learning_rate"]) == (1, 0.5)
    assert "args.max_completion_length has changed since" in caplog.text
    assert "args.learning_rate" not in caplog.text


def test_held_out_rows_that_are_assigned_during_training_are_refused(project, tmp_path):
    class Replace(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.eval_dataset = trainer.train_dataset.select([4, 5])

    trainer = build_grpo(ours, project, tmp_path, [Replace()], max_steps=1, eval_strategy="epoch")
    with pytest.raises(InputError, match="eval_dataset that the trainer had at the start"):
        trainer.train()


def test_an_override_that_never_runs_is_refused_by_name(project, tmp_path):
    class OwnLoss:
        def compute_loss(self, model, inputs, **_):
            return 0

    class Mine(OwnLoss, ours.GRPOTrainer):
        @staticmethod
        def get_off_policy_mask():
            return None

    with pytest.raises(InputError, match="Mine overrides compute_loss, get_off_policy_mask,"):
        build_grpo(ours, project, tmp_path, [], trainer_class=Mine)
    trainer = build_grpo(ours, project, tmp_path, [])
    trainer.create_optimizer = lambda: None
    with pytest.raises(InputError, match="overrides create_optimizer,"):
        trainer.train()


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name.endswith("Trainer")])
def test_each_method_of_trls_is_called_or_refused(name):
    for method, _ in inspect.getmembers(getattr(trl, name), inspect.isfunction):
        if method in overrides.CALLED_METHODS or method.startswith("__"):
            continue
        trainer = type("Mine", (), {method: lambda self: None})()
        with pytest.raises(InputError, match=method):
            overrides.refuse_overrides(trainer)
