"""The model that is loaded, trained and saved is exactly the one that the user gave."""

import copy
import json
import shutil
from pathlib import Path

import fake_vllm
import plain_grpo
import plain_rl
import pytest
import ranks
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from deepspeed_rl import RolloutConfig, Trainer, build_rollout
from deepspeed_rl.errors import InputError
from deepspeed_rl.model.io.loading import load_model

peft = pytest.importorskip("peft")

INPUT_IDS = torch.tensor(tiny.prompts(9))


@pytest.fixture
def config(config):
    """Scores rewards in this process, because no test here needs to start workers."""
    config["rl"]["reward_workers"] = 0
    return config


def get_final_folder(config):
    return Path(config["rl"]["output_dir"], "final")


def load_base_model(config):
    return plain_grpo.load(config["rl"]["model"])


def load_adapted_model(config, adapter_folder, **options):
    return peft.PeftModel.from_pretrained(load_base_model(config), adapter_folder, **options)


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def read_tensors(folder):
    tensors = {}
    for path in Path(folder).glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors


def read_model_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def edit_weights(folder, change):
    save_file(change(read_tensors(folder)), Path(folder, "model.safetensors"), {"format": "pt"})


def assert_same_logits(model, expected_model):
    logits = model.eval()(INPUT_IDS).logits
    expected = expected_model.eval()(INPUT_IDS).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def make_peft_model(config, **options):
    lora = peft.LoraConfig(
        r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options
    )
    torch.manual_seed(0)
    return peft.get_peft_model(load_base_model(config), lora).eval()


def drop_a_weight(weights):
    return {name: weight for name, weight in weights.items() if "1.mlp.up" not in name}


def add_a_weight(weights):
    return weights | {"model.layers.2.mlp.up_proj.weight": torch.ones(2)}


def prefix_all_names(weights):
    return {f"_orig_mod.{name}": weight for name, weight in weights.items()}


@pytest.mark.parametrize("role", ["model", "teacher"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop_a_weight, "lack model.layers.1.mlp.up_proj.weight"),
        (add_a_weight, "have model.layers.2.mlp.up_proj"),
        (prefix_all_names, "lack lm_head.weight.* more, which would be random"),
    ],
)
def test_weights_that_do_not_fit_are_refused_unless_strict_load_is_off(
    config, tmp_path, role, change, message, caplog
):
    folder = save_with_tokenizer(tiny.model("llama"), tmp_path / "changed")
    edit_weights(folder, change)
    if role == "model":
        config["rl"]["model"] = folder
    else:
        config["rl"]["algorithm"] = {"name": "distill", "teacher": folder}
    with pytest.raises(InputError, match=f"{message}.*strict_load"):
        Trainer(config).train()
    config["rl"] |= {"strict_load": False, "steps": 1}
    assert len(Trainer(config).train()) == 1
    assert "do not fit LlamaForCausalLM" in caplog.text


def test_a_critic_may_start_from_a_reward_model_and_a_reward_model_needs_its_head(config, tmp_path):
    model_config = transformers.LlamaConfig(**tiny.SIZES, num_labels=1)
    reward_model = transformers.LlamaForSequenceClassification(model_config)
    folder = save_with_tokenizer(reward_model, tmp_path / "reward_model")
    config["rl"] |= {"steps": 1, "algorithm": {"name": "ppo", "critic": {"model": folder}}}
    assert Trainer(config).train()[0]["value/grad_norm"] > 0

    def drop_the_head(weights):
        del weights["score.weight"]
        return weights

    edit_weights(folder, drop_the_head)
    config["rl"] |= {
        "output_dir": str(tmp_path / "other"),
        "reward": [{"name": "reward_model", "args": {"model": folder}}],
    }
    with pytest.raises(InputError, match=r"lack score\.weight"):
        Trainer(config).train()


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "is_wrapped"), [(0, True), (3, True), (2, False)])
def test_an_adapter_that_is_passed_in_is_trained_and_saved(config, stage, is_wrapped):
    config["zero_optimization"]["stage"] = stage
    config["rl"]["algorithm"] = {"kl_coef": 0.5}
    options = {"modules_to_save": ["norm"]} if is_wrapped else {}
    given = make_peft_model(config, **options)
    initial = make_peft_model(config, **options)
    Trainer(config, model=given if is_wrapped else given.get_base_model()).train()
    saved = load_adapted_model(config, get_final_folder(config), is_trainable=True)
    plain_rl.assert_run_matches(config, initial, saved)
    assert_same_logits(saved, given)

    exported = Trainer(config, model=make_peft_model(config, **options)).export()
    assert_same_logits(load_adapted_model(config, exported), given)

    # Resuming with the trained adapter would change the reference model.
    config["rl"]["steps"] += 1
    with pytest.raises(InputError, match=r"rl\.lora\.given was"):
        Trainer(config, model=given).train()


def test_adapters_that_would_be_lost_are_refused(config):
    def assert_refused(model, message, **rl):
        with pytest.raises(ValueError, match=message):
            Trainer(config | {"rl": config["rl"] | rl}, model=model).train()

    assert_refused(make_peft_model(config), "rl.lora would replace", lora={"r": 2})

    model = make_peft_model(config)
    model.base_model.model.model.norm.requires_grad_()
    assert_refused(model, "norm.weight would be trained, and peft would not save it")

    model = make_peft_model(config, inference_mode=True).requires_grad_(False)
    assert_refused(model, "is_trainable=True")

    model = make_peft_model(config)
    model.merge_adapter()
    assert_refused(model, "unmerged")

    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert_refused(peft.get_peft_model(load_base_model(config), prompt_tuning), "prompt tuning")


@pytest.mark.parametrize(
    ("num_layers", "message"), [(1, "lacks 2 weights"), (3, "has no module for 2 weights")]
)
def test_an_adapter_of_another_model_is_refused(config, tmp_path, num_layers, message):
    other_model = tiny.model("llama", num_hidden_layers=num_layers)
    lora = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(other_model, lora).save_pretrained(tmp_path / "adapter")
    config["rl"]["lora"] = {"adapter": str(tmp_path / "adapter")}
    with pytest.raises(InputError, match=message):
        Trainer(config).train()


def test_an_adapter_keeps_the_embeddings_that_it_came_with(config, tmp_path):
    initial = make_peft_model(config)
    embeddings = initial.get_input_embeddings().weight.data.mul_(2)
    initial.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    config["rl"] |= {"lora": {"adapter": str(tmp_path / "adapter")}, "steps": 1}
    model = load_base_model(config)
    Trainer(config, model=model).train()
    saved = load_adapted_model(config, get_final_folder(config))
    assert saved.get_input_embeddings().weight.equal(embeddings)
    assert_same_logits(saved, model)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_into_one_of_two_tied_weights_changes_no_logit(config, target):
    config["rl"]["lora"] = {"target_modules": ["q_proj", target], "merge": True}
    model = load_base_model(config)
    Trainer(config, model=model).train()
    assert_same_logits(plain_grpo.load(get_final_folder(config)), model)
    initial_logits = load_base_model(config)(INPUT_IDS).logits
    assert not torch.allclose(initial_logits, model(INPUT_IDS).logits, atol=1e-2)


def test_a_reference_that_is_not_the_starting_policy_is_refused(config):
    model = load_base_model(config)
    model.__deepcopy__ = lambda _: tiny.model("llama", seed=1)
    config["rl"]["algorithm"] = {"kl_coef": 0.1}
    with pytest.raises(InputError, match="policy and its reference differ"):
        Trainer(config, model=model).train()


@pytest.fixture(params=["qwen3_5", "gemma3"])
def vlm_folder(request, tmp_path):
    """Saves a vision-language model with its processor's file.

    Qwen3.5 also gets a tensor that transformers never loads.
    """
    kind = request.param
    text = tiny.SIZES | {"head_dim": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    options = {}
    if kind == "qwen3_5":
        for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads"):
            text[f"linear_{name}"] = 4
        text["layer_types"] = ["linear_attention", "full_attention"]
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
    else:
        vision |= {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 8,
            "patch_size": 4,
        }
        options["mm_tokens_per_image"] = 4
    torch.manual_seed(0)
    model_config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, **options
    )
    model = transformers.AutoModelForImageTextToText.from_config(model_config)
    folder = save_with_tokenizer(model, tmp_path / "vlm")
    Path(folder, "preprocessor_config.json").write_text('{"size": 8}')
    if kind == "qwen3_5":
        edit_weights(folder, lambda weights: weights | {"mtp.fc.weight": torch.arange(3.0)})
    return folder


def load_vlm(folder):
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True
    )
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    return model


@pytest.mark.slow
def test_a_vision_language_model_is_saved_whole(config, vlm_folder):
    config["zero_optimization"]["stage"] = 3
    config["rl"] |= {"model": vlm_folder, "steps": 1}
    Trainer(config).train()
    expected, _ = plain_grpo.replay(config)
    original = read_tensors(vlm_folder)
    untrained_names = [name for name in original if "vis" in name or "mtp" in name]
    assert untrained_names
    for folder in (get_final_folder(config), Trainer(config).export()):
        assert_same_logits(load_vlm(folder), expected)
        assert_same_logits(plain_grpo.load(folder), expected)
        saved = read_tensors(folder)
        assert saved.keys() == original.keys()
        assert all(saved[name].equal(original[name]) for name in untrained_names)
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 8}'
        class_names = read_model_config(folder)["architectures"]
        assert class_names == read_model_config(vlm_folder)["architectures"]


@pytest.mark.slow
@pytest.mark.parametrize("load", [load_vlm, plain_grpo.load])
def test_an_adapter_fits_the_class_that_it_was_trained_on(config, vlm_folder, tmp_path, load):
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    initial = peft.get_peft_model(load(vlm_folder), lora)
    adapter_folder = tmp_path / "adapter"
    initial.save_pretrained(adapter_folder)
    config["rl"] |= {"model": vlm_folder, "lora": {"adapter": str(adapter_folder)}, "steps": 1}
    config["optimizer"]["params"]["lr"] = 1e-9
    Trainer(config).train()
    final_folder = get_final_folder(config)
    assert read_tensors(final_folder).keys() == read_tensors(adapter_folder).keys()
    assert_same_logits(peft.PeftModel.from_pretrained(load(vlm_folder), final_folder), initial)
    samples = tiny.read_lines(final_folder.with_name("samples.jsonl"))

    merged_folder = save_with_tokenizer(initial.merge_and_unload(), tmp_path / "merged")
    config["rl"] |= {"model": merged_folder, "lora": None}
    config["rl"]["output_dir"] += " merged"
    Trainer(config).train()
    assert samples == tiny.read_lines(get_final_folder(config).with_name("samples.jsonl"))


def test_vllm_gets_a_vision_language_models_weights_under_their_stored_names(
    vlm_folder, tokenizer, monkeypatch
):
    fake_vllm.install(monkeypatch)
    model = load_model(vlm_folder, torch.float32).model
    pushed = build_rollout(RolloutConfig("vllm"), model, tokenizer)._llm.pushed
    assert len(pushed) > 20
    assert pushed.keys() <= read_tensors(vlm_folder).keys()


@pytest.mark.slow
def test_a_new_adapter_fits_the_vision_language_class(config, vlm_folder):
    config["rl"] |= {"model": vlm_folder, "lora": {"r": 2}}
    merging_config = copy.deepcopy(config)
    merging_config["rl"]["lora"]["merge"] = True
    merging_config["rl"]["output_dir"] += " merged"
    Trainer(config).train()
    Trainer(merging_config).train()
    adapted = peft.PeftModel.from_pretrained(load_vlm(vlm_folder), get_final_folder(config))
    assert_same_logits(adapted, load_vlm(get_final_folder(merging_config)))
    initial_logits = load_vlm(vlm_folder)(INPUT_IDS).logits
    assert not torch.allclose(adapted(INPUT_IDS).logits, initial_logits, atol=1e-3)


def train_in_fp16(configs):
    import deepspeed

    # torch emulates fp16 where a CPU lacks it.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    ranks.train_each(configs)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_fp16_makes_plain_pytorchs_update_in_every_stage(project, tmp_path, world_size):
    configs = [tiny.config(project, tmp_path / f"run {stage}") for stage in range(4)]
    for stage, config in enumerate(configs):
        config["fp16"] = {"enabled": True, "loss_scale": 128}
        config["zero_optimization"]["stage"] = stage
        config["rl"] |= {"steps": 1, "reward_workers": 0}
    ranks.succeed(ranks.Ranks(world_size, train_in_fp16, configs))

    weight_name = "model.layers.0.self_attn.v_proj.weight"
    for config in configs:
        expected_model, [(_, grad_norm)] = plain_grpo.replay(config)
        final_folder = get_final_folder(config)
        (metrics,) = tiny.read_lines(final_folder.with_name("metrics.jsonl"))
        assert metrics["grad_norm"] == pytest.approx(grad_norm, rel=0.02)
        expected = expected_model.get_parameter(weight_name)
        initial = load_base_model(config).get_parameter(weight_name)
        trained = plain_grpo.load(final_folder).get_parameter(weight_name)
        assert (trained - expected).norm() < 0.05 * (expected - initial).norm()


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(config, project, tmp_path, monkeypatch):
    modules_cache = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules_cache)
    folder = shutil.copytree(project / "model", tmp_path / "own")
    (folder / "own_code.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnModel"}
    changes = {"model_type": "own", "auto_map": classes, "architectures": ["OwnModel"]}
    (folder / "config.json").write_text(json.dumps(read_model_config(folder) | changes))
    config["rl"]["model"] = str(folder)
    with pytest.raises(InputError, match=r"set rl\.trust_remote_code"):
        Trainer(config)

    config["rl"]["trust_remote_code"] = True
    assert Trainer(config).train()[-1]["logprob_gap"] < 1e-4
    saved = transformers.AutoModelForCausalLM.from_pretrained(
        get_final_folder(config), trust_remote_code=True
    )
    assert type(saved).__name__ == "OwnModel"
