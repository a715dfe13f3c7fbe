"""The configs' fields and the trainers' arguments, beside those of the installed TRL."""

import dataclasses
import inspect
import json
import pickle
import sys
from dataclasses import dataclass

import pytest
import transformers
from transformers import HfArgumentParser, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

import deepspeed_rl.trl as front
from deepspeed_rl.errors import InputError
from deepspeed_rl.integrations.trl.configs.base_config import BaseConfig
from deepspeed_rl.integrations.trl.configs.fields import FieldGroups, find_field_groups
from deepspeed_rl.integrations.trl.configs.foreign_config import adopt_config

trl = pytest.importorskip("trl")

METHODS = ["GRPO", "RLOO", "SFT", "DPO", "Distillation"]
ZERO3 = {"zero_optimization": {"stage": 3}}


@pytest.fixture(params=METHODS)
def configs(request):
    """Our class and TRL's."""
    name = f"{request.param}Config"
    return getattr(front, name), getattr(trl, name)


def list_defaults(config_class):
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(config_class)
    }


def read_fields(config, config_class):
    values = config.to_dict()
    # transformers takes this key out when it sets up the device.
    values["accelerator_config"].pop("use_configured_state", None)
    return {name: values[name] for name in list_defaults(config_class)}


def test_every_field_of_trl_has_its_default_and_one_group(configs):
    ours, theirs = map(list_defaults, configs)
    assert {name: value for name, value in ours.items() if name != "rl"} == theirs
    assert [name for name in ours if not find_field_groups(configs[0], name).find_group(name)] == []
    for base in configs[0].__mro__:
        groups = vars(base).get("field_groups", FieldGroups())
        names = [*groups.used, *groups.refused, *groups.without_effect]
        assert len(names) == len(set(names))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"fp16": True, "gradient_checkpointing": False, "gradient_accumulation_steps": 2},
        {"eval_strategy": "steps", "load_best_model_at_end": True, "optim": "sgd"},
        {"lr_scheduler_kwargs": '{"power": "2"}', "model_init_kwargs": '{"revision": "x"}'},
    ],
)
def test_a_new_config_has_trls_values(configs, arguments):
    ours, theirs = (each("~/run", use_cpu=True, **arguments) for each in configs)
    assert read_fields(ours, configs[1]) == read_fields(theirs, configs[1])


def test_each_refused_field_is_refused_by_name(configs):
    config_class = configs[0]
    config_class(max_steps=1).check_fields()
    for name, default in list_defaults(config_class).items():
        if find_field_groups(config_class, name).find_group(name) == "refused":
            config = config_class(max_steps=1)
            setattr(config, name, not default if isinstance(default, bool) else 7)
            with pytest.raises(InputError, match=name):
                config.to_deepspeed_config(1, None)


def test_no_field_without_effect_reaches_the_run(configs):
    config_class = configs[0]
    expected = config_class().to_deepspeed_config(1, 64)
    for name, default in list_defaults(config_class).items():
        if find_field_groups(config_class, name).find_group(name) == "without_effect":
            config = config_class()
            setattr(config, name, not default if isinstance(default, bool) else 7)
            assert config.to_deepspeed_config(1, 64) == expected, name


@pytest.mark.parametrize("method", METHODS)
def test_a_trainer_has_trls_arguments_in_their_order(method):
    def list_arguments(module):
        parameters = inspect.signature(getattr(module, f"{method}Trainer").__init__).parameters
        return [(each.name, each.default, each.kind) for each in parameters.values()]

    assert list_arguments(front) == list_arguments(trl)


def test_parsers_read_flags_and_yaml_and_print_help(configs, tmp_path):
    config_class = configs[0]
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "model_name_or_path: m\nlearning_rate: 1e-3\nwarmup_steps: 0.25\nmax_steps: 3\n"
        "rl:\n  logged_groups: 5\n"
    )
    parser = front.TrlParser((front.ScriptArguments, config_class, front.ModelConfig))
    flags = ["--config", str(path), "--max_steps", "8", "--bf16", "--local_rank=0"]
    _, config, model_config = parser.parse_args_and_config(flags)
    blocks = config.to_deepspeed_config(1, None)
    assert model_config.model_name_or_path == "m"
    assert blocks["optimizer"]["params"]["lr"] == 0.001
    assert list(blocks["scheduler"]["params"].values()) == ["linear", 2, 8]
    assert (blocks["bf16"], blocks["rl"]["logged_groups"]) == ({"enabled": True}, 5)

    parser = HfArgumentParser(config_class)
    flags = ["--rl", '{"model": "7"}', "--deepspeed", json.dumps(ZERO3)]
    (config,) = parser.parse_args_into_dataclasses(flags)
    assert (config.rl, config.deepspeed) == ({"model": "7"}, ZERO3)
    assert "--learning_rate" in parser.format_help()


def test_a_config_can_be_copied(configs, tmp_path):
    config = configs[0](tmp_path, warmup_ratio=0.5, deepspeed=ZERO3, rl={"logged_groups": 5})
    assert config.output_dir == str(tmp_path)
    assert not is_deepspeed_zero3_enabled()
    expected = config.to_deepspeed_config(1, 64)
    stored = json.loads(config.to_json_string())
    for copy in pickle.loads(pickle.dumps(config)), dataclasses.replace(config):
        assert copy.to_deepspeed_config(1, 64) == expected
    assert stored["rl"] == {"logged_groups": 5}
    assert dataclasses.replace(config, seed=3).to_deepspeed_config(1, 64)["rl"]["seed"] == 3


def test_the_fields_that_a_users_class_adds_are_its_own(configs):
    @dataclass
    class Mine(configs[0]):
        system_prompt: str = "Think."
        warmup_ratio: float = 0.5
        rl: str = "yes"
        learning_rate: float = 0.25

        def __post_init__(self):
            super().__post_init__()
            self.system_prompt += "!"

    (config,) = HfArgumentParser(Mine).parse_args_into_dataclasses(["--system_prompt", "Go"])
    assert config.system_prompt == "Go!"
    expected = configs[0](learning_rate=0.25).to_deepspeed_config(1, 64)
    assert config.to_deepspeed_config(1, 64) == expected


def test_former_arguments_are_taken_but_leave_their_names_to_a_script(configs):
    @dataclass
    class Mine:
        warmup_ratio: float = 0.0
        max_prompt_length: int = 5
        logging_dir: str = ""
        overwrite_output_dir: bool = False

    config_class = configs[0]
    parser = HfArgumentParser((Mine, config_class))
    mine, config = parser.parse_args_into_dataclasses(["--warmup_ratio", "0.5"])
    # TRL does not read such attributes either.
    vars(config).update(vars(mine))
    assert config.to_deepspeed_config(1, 64) == config_class().to_deepspeed_config(1, 64)
    assert "learning_rate" in inspect.signature(config_class).parameters

    for ratio, updates in (0.25, 3), (1, 10):
        config = config_class(warmup_ratio=ratio, logging_dir="logs", overwrite_output_dir=True)
        assert (config.warmup_ratio, config.get_warmup_steps(10)) == (ratio, updates)
    with pytest.raises(InputError, match="warmup_ratio must be"):
        config_class(warmup_ratio=10)
    if hasattr(config, "num_generations"):
        blocks = config_class(max_prompt_length=9).to_deepspeed_config(1, 64)
        assert blocks["rl"]["data"]["max_prompt_tokens"] == 9


def test_a_users_default_does_not_hide_a_refused_field():
    @dataclass
    class Mine(BaseConfig):
        label_smoothing_factor: float = 0.1

    with pytest.raises(InputError, match=r"Mine's label_smoothing_factor=0\.1"):
        Mine().check_fields()


def test_a_field_of_a_newer_release_is_refused_when_set():
    def add_field(base, module):
        namespace = {"__annotations__": {"novelty": int}, "novelty": 0, "__module__": module}
        return dataclass(type(base.__name__, (base,), namespace))

    ours = add_field(BaseConfig, "transformers.training_args")
    ours().check_fields()
    with pytest.raises(InputError, match="novelty is set"):
        ours(novelty=1).check_fields()

    theirs = add_field(trl.GRPOConfig, "trl.trainer.grpo_config")
    adopt_config(theirs(use_cpu=True), front.GRPOConfig)
    with pytest.raises(InputError, match="novelty is set"):
        adopt_config(theirs(use_cpu=True, novelty=1), front.GRPOConfig)


def test_trls_own_config_is_taken_and_its_later_changes_count(configs):
    ours, theirs = configs

    @dataclass
    class Mine(theirs):
        system_prompt: str = "Think."

    arguments = {"use_cpu": True, "weight_decay": 0.1, "gradient_accumulation_steps": 2}
    given = Mine(deepspeed=json.loads(json.dumps(ZERO3)), **arguments)
    assert is_deepspeed_zero3_enabled()
    config = adopt_config(given, ours)
    assert not is_deepspeed_zero3_enabled()
    given.learning_rate = 0.5
    expected = ours(deepspeed=ZERO3, learning_rate=0.5, **arguments)
    assert config.to_deepspeed_config(1, 64) == expected.to_deepspeed_config(1, 64)
    assert config.system_prompt == "Think."


def test_plain_training_arguments_keep_their_own_defaults(configs):
    config = adopt_config(TrainingArguments("run", hub_token="secret"), configs[0])
    assert type(config) is configs[0]
    assert (config.learning_rate, config.logging_steps, config.bf16) == (5e-5, 500, False)
    assert config.hub_token == "secret"
    with pytest.raises(InputError, match="got a KTOConfig"):
        adopt_config(trl.KTOConfig(use_cpu=True), configs[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optim": "galore_adamw"}, "optim='galore_adamw'"),
        ({"optim": "schedule_free_adamw"}, "optim='schedule_free_adamw'"),
        ({"optim": "adafactor", "deepspeed": ZERO3}, "optim='adafactor'.*ZeRO flattens"),
        ({"lr_scheduler_type": "greedy", "eval_strategy": "epoch"}, "lr_scheduler_type='greedy'"),
        ({"accelerator_config": {"use_seedable_sampler": False}}, "use_seedable_sampler"),
        ({"max_steps": 0}, "max_steps is 0"),
        ({"num_train_epochs": 0}, "num_train_epochs"),
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 65}, "leaves nothing"),
        ({"bf16": True, "fp16": True}, "both bf16 and fp16"),
        ({"fp16": True, "deepspeed": {"bf16": {"enabled": True}}}, r"bf16\.enabled is True"),
        ({"deepspeed": {"rl": {}}}, "has an rl block"),
        ({"rl": "{steps"}, "rl is no JSON"),
        ({"rl": "steps"}, "rl must be a dict"),
    ],
)
def test_a_value_that_we_cannot_follow_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        BaseConfig(**arguments).to_deepspeed_config(1, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optim": "paged_adamw_8bit"}, "becomes plain AdamW"),
        ({"fp16": True}, "this run is in fp32"),
        ({"fsdp": True}, "ZeRO-3 shards the model in place of FSDP"),
        ({"full_determinism": True}, "full_determinism has no effect"),
        ({"bf16_full_eval": True, "tf32": True}, "bf16_full_eval has no effect"),
        ({"deepspeed": ZERO3, "max_grad_norm": 0.3}, "TRL would clip them at 1"),
        ({"deepspeed": {"scheduler": {"type": "WarmupLR"}}}, "TRL logs that of the next update"),
        (
            {"deepspeed": {"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}},
            "torch's default of 0.01",
        ),
        (
            {"deepspeed": {"scheduler": {"type": "WarmupLR"}}, "lr_scheduler_type": "cosine"},
            "without effect: lr_scheduler_type",
        ),
        (
            {"deepspeed": {"optimizer": {"type": "AdamW"}}, "optim": "sgd", "weight_decay": 0.1},
            "without effect: optim, weight_decay",
        ),
    ],
)
def test_a_difference_is_announced(arguments, message, caplog):
    BaseConfig().to_deepspeed_config(2, 64)
    assert not caplog.text
    BaseConfig(**arguments).to_deepspeed_config(2, 64)
    assert message in caplog.text


@pytest.mark.parametrize("warmup", [0, 0.25, 3])
def test_a_deepspeed_configs_automatic_values_are_those_of_transformers(warmup):
    schedule = ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"]
    adam = ["lr", "betas", "eps", "weight_decay"]
    blocks = {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(adam, "auto")},
        "scheduler": {"type": "WarmupDecayLR", "params": dict.fromkeys(schedule, "auto")},
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
    }
    arguments = {"max_steps": 10, "warmup_steps": warmup, "adam_beta2": 0.9, "max_grad_norm": 0.3}
    ours = BaseConfig(deepspeed=blocks, bf16=True, **arguments).to_deepspeed_config(1, None)
    args = TrainingArguments(use_cpu=True, bf16=True, **arguments)
    theirs = transformers.integrations.deepspeed.HfTrainerDeepSpeedConfig(blocks)
    theirs.trainer_config_process(args)
    theirs.trainer_config_finalize(args, None, 10)
    assert {key: ours[key] for key in blocks} == theirs.config


def test_other_names_are_trls_and_its_other_trainers_are_refused(monkeypatch):
    from deepspeed_rl.trl import ModelConfig, get_peft_config, rewards

    assert (ModelConfig, get_peft_config) == (trl.ModelConfig, trl.get_peft_config)
    assert rewards is sys.modules["trl.rewards"]
    with pytest.raises(ImportError, match="has no KTOTrainer"):
        from deepspeed_rl.trl import KTOTrainer  # noqa: F401
    assert not hasattr(front, "Misspelled")

    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ImportError, match="pip install trl"):
        from deepspeed_rl.trl import TrlParser  # noqa: F401
