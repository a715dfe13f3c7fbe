"""The plan for a GPU, against values worked out by hand and peaks from benchmarks/empty_gpu."""

import dataclasses

import pytest
import tiny
import torch
from transformers import AutoConfig

from deepspeed_rl.config.reading import read_config
from deepspeed_rl.kernels import fallbacks
from deepspeed_rl.memory.demand import Demand
from deepspeed_rl.memory.holdings import GIB, Cluster
from deepspeed_rl.memory.shapes import find_shapes
from deepspeed_rl.memory.training import GPU_CHUNK
from deepspeed_rl.memory.usage import OutOfMemory
from deepspeed_rl.trainer.setup.job import prepare_job
from deepspeed_rl.workflows.sources import UserObjects

QWEN_1_5B = {
    "model_type": "qwen2",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 1 << 20,
}
QWEN_7B = QWEN_1_5B | {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "tie_word_embeddings": False,
}


@pytest.fixture
def plan_for(tmp_path, tokenizer):
    """Plans the standard workload: 32 prompts of 256 tokens, with 8 replies of 512 tokens each."""
    AutoConfig.for_model(**QWEN_1_5B).save_pretrained(tmp_path)
    sampling = {"max_new_tokens": 512, "n_samples_per_prompt": 8, "eos_token_ids": []}
    rl = {
        "model": str(tmp_path),
        "output_dir": str(tmp_path / "run"),
        "prompts_per_step": 32,
        "sampling": sampling,
    }
    config = {
        "optimizer": {"type": "AdamW"},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2},
        "rl": rl,
    }
    objects = UserObjects(data=[{"prompt": "1" * 256, "answer": "1"}])

    def plan(gib, *overrides):
        return prepare_job(
            read_config(config, overrides), None, tokenizer, objects, Cluster(1, gib)
        ).plan_memory()

    return plan


def test_a_compiled_layer_keeps_what_its_products_read_and_write(tmp_path):
    AutoConfig.for_model(**QWEN_1_5B | {"num_hidden_layers": 1}).save_pretrained(tmp_path)
    (layer,) = find_shapes(str(tmp_path), torch.bfloat16).activations
    residuals_and_norms = 4 * 1536
    queries_keys_values_and_output = 1536 + 256 + 256 + 1536
    gate_up_and_product = 3 * 8960
    assert (
        layer.compiled == residuals_and_norms + queries_keys_values_and_output + gate_up_and_product
    )


def test_mamba2_scans_in_fp32_in_an_fp16_model(tmp_path):
    sizes = {"hidden_size": 256, "num_heads": 8, "head_dim": 64, "state_size": 128, "n_groups": 1}
    AutoConfig.for_model("mamba2", num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    bf16, fp16 = (find_shapes(str(tmp_path), dtype) for dtype in (torch.bfloat16, torch.float16))
    # A head has two matrices and two states for each 16 tokens, two rows, and two gradients.
    assert fp16.mixer_bytes(1, 2, True) == 4 * 8 * (2 * 16 + 2 * 128 * 64 // 16 + 2 * 64 + 2 * 128)
    inputs_and_outputs = (512 + 2 * 128) + 512
    assert fp16.activations[0].compiled == bf16.activations[0].compiled + inputs_and_outputs


def test_the_peak_is_a_little_above_the_allocators(plan_for):
    plan = plan_for(79)
    plan.check()
    assert 1 <= plan.peak / (45.7 * GIB) <= 1.15
    assert "peak" in str(plan)


def save_teacher(folder, tokenizer, **options):
    AutoConfig.for_model(**QWEN_7B, **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return [
        "rl.algorithm.name=distill",
        f"rl.algorithm.teacher={folder}",
        "rl.algorithm.divergence=reverse_kl",
    ]


def test_the_peak_of_distillation_is_a_little_above_the_allocators(plan_for, tmp_path, tokenizer):
    plan = plan_for(79, *save_teacher(tmp_path / "7b", tokenizer))
    assert 1 <= plan.peak / (62.2 * GIB) <= 1.15
    # A teacher that cannot pack holds all its logits.
    token_bytes = plan.batches.token_bytes
    plan.batches.allow_for_fallbacks(is_packed=True, is_teacher_packed=False)
    assert plan.batches.token_bytes > token_bytes + 2 * 152064


def test_an_evaluation_with_a_teacher_plans_the_divergence(tmp_path, tokenizer):
    AutoConfig.for_model(**QWEN_1_5B).save_pretrained(tmp_path)
    rl = {"model": str(tmp_path), "output_dir": str(tmp_path / "run")}
    config = {"optimizer": {"type": "AdamW"}, "bf16": {"enabled": True}, "rl": rl}
    config = read_config(config, save_teacher(tmp_path / "7b", tokenizer))
    objects = UserObjects(data=[{"prompt": "1"}])
    job = prepare_job(config, None, tokenizer, objects, Cluster(1, 79))
    source = job.model_source._replace(evaluates_teacher=True)
    plan = dataclasses.replace(job, model_source=source).plan_memory(trains=False)
    # One chunk has logits of 2 bytes or more, and each token has the teacher's state.
    least = GPU_CHUNK * 151936 * 2 + plan.batches.token_budget * 3584 * 2
    assert least < plan.peak - plan.holdings.total
    assert "while evaluating" in str(plan)
    plan.check()
    plan.holdings.available = plan.holdings.total + least
    with pytest.raises(OutOfMemory, match="Both models and their divergence"):
        plan.check()


def test_a_teacher_that_is_stored_in_4_bits_is_planned_so(plan_for, tmp_path, tokenizer):
    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    plan = plan_for(79, *save_teacher(tmp_path / "7b", tokenizer, quantization_config=quantization))
    # A weight of a layer has 4 bits, and 64 share a scale in fp32. The embeddings stay in bf16.
    layers = 28 * 3584 * (3 * 18944 + 2 * 3584 + 2 * 512) * (0.5 + 4 / 64)
    embeddings = 2 * 152064 * 3584 * 2
    assert plan.holdings.by_name["teacher"] == pytest.approx(layers + embeddings, rel=1e-3)


def test_a_gpu_run_is_refused_unless_its_buffers_and_one_sequence_fit(plan_for):
    with pytest.raises(OutOfMemory, match="with DeepSpeed's buffers"):
        plan_for(27).check()  # weights, gradients and the optimizer alone take 25.9 GiB
    with pytest.raises(
        OutOfMemory, match=r"activations of one sequence, 200,256 tokens.*max_new_tokens"
    ):
        plan_for(32, "rl.sampling.max_new_tokens=200000").check()


def test_a_fallback_to_padded_batches_lowers_the_budget(plan_for):
    batches = plan_for(79).batches
    batches.allow_for_fallbacks(is_packed=True)
    assert batches.token_budget == 2 * (256 + 8 * 512)
    batches.allow_for_fallbacks(is_packed=False)
    assert batches.token_budget == 256 + 8 * 512


def test_a_step_of_one_micro_batch_is_planned_without_its_last_tokens(plan_for):
    assert f"for {256 + 8 * 511:,} tokens" in str(plan_for(79, "rl.prompts_per_step=1"))


def test_only_replies_of_one_length_trim_the_budget():
    fixed = Demand(groups=4, samples=8, prompt_tokens=100, new_tokens=50, fewest_new_tokens=50)
    assert [fixed.trim_budget(budget) for budget in (1200, 480, 120)] == [1000, 450, 120]
    assert fixed._replace(fewest_new_tokens=1).trim_budget(1200) == 1200


def test_a_fallback_that_keeps_the_budget_keeps_fewer_logits(plan_for, monkeypatch):
    settings = ("rl.micro_batch_tokens=8192", "rl.activation_checkpointing=false")
    batches = plan_for(63, *settings).batches
    kept_when_compiled = batches.kept_logits
    batches.allow_for_fallbacks(is_packed=True)
    assert batches.kept_logits == kept_when_compiled

    monkeypatch.setattr(fallbacks, "failed", {"compiled_training": "it fails"})
    batches.allow_for_fallbacks(is_packed=True)
    eager = plan_for(63, *settings, "rl.compile=false").batches
    assert batches.token_budget == 8192
    assert batches.kept_logits == eager.kept_logits < kept_when_compiled


def test_a_critic_that_copies_a_quantized_policy_is_quantized(plan_for):
    pytest.importorskip("bitsandbytes")
    plan = plan_for(79, "rl.algorithm.name=ppo", "rl.lora.r=8", "rl.quantization=nf4")
    sizes = plan.holdings.by_name
    assert sizes["critic"] == sizes["weights"] < 1.2 * GIB  # Each would take 2.9 GiB in bf16.


def test_a_frozen_model_is_planned_so_that_loading_can_say_what_is_wrong(tmp_path, tokenizer):
    model = tiny.model().requires_grad_(False)
    rl = {"output_dir": str(tmp_path), "sampling": {"max_new_tokens": 4}}
    config = read_config({"rl": rl}, ())
    objects = UserObjects(data=[{"prompt": "1", "answer": "1"}])
    plan = prepare_job(config, model, tokenizer, objects, Cluster(1, 79)).plan_memory()
    plan.check()
    assert plan.holdings.gradients == 0


@pytest.mark.parametrize("new_tokens", [8192, 200_000])
def test_a_failed_compiler_gets_the_plan_of_a_run_without_it(plan_for, monkeypatch, new_tokens):
    setting = f"rl.sampling.max_new_tokens={new_tokens}"

    def list_choices(batches):
        return batches.is_checkpointed, batches.activation_offload

    batches = plan_for(61, setting).batches
    eager = plan_for(61, setting, "rl.compile=false").batches
    assert list_choices(batches) != list_choices(eager)
    monkeypatch.setattr(fallbacks, "failed", {"compiled_training": "it fails"})
    batches.allow_for_fallbacks(is_packed=True)
    assert list_choices(batches) == list_choices(eager)
