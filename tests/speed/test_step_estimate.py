"""The dry run's estimate of a step's time, and the cards that it knows."""

from types import SimpleNamespace

import pytest
import torch
import user_code
from transformers import AutoConfig

from deepspeed_rl import Trainer, cli
from deepspeed_rl.config.reading import read_config
from deepspeed_rl.machine.cards import CARDS, find_card
from deepspeed_rl.memory.holdings import Cluster
from deepspeed_rl.model.spec import AttentionShape
from deepspeed_rl.speed.decode_attention import compute_attention_seconds
from deepspeed_rl.speed.floor import group_replies
from deepspeed_rl.speed.rates import Rates, find_rates
from deepspeed_rl.trainer.setup.job import prepare_job
from deepspeed_rl.trainer.setup.step_estimate import StepEstimate
from deepspeed_rl.trainer.setup.step_estimate_text import describe_estimate
from deepspeed_rl.trainer.setup.summary import describe_dry_run_on
from deepspeed_rl.workflows.sources import UserObjects

# These are so slow that no launch and no latency matters.
RATES = Rates(bandwidth=1e3, flops=1e4, link=1e2)
# The tiny model has two layers of 7,744 weights, each with 4 heads of 8, and a head of 32 x 32.
LAYERS = 2 * 7744
HEAD = 1024
ALL_WEIGHTS = LAYERS + HEAD + 32
PAIR_FLOPS = 2 * 4 * 32
KV_BYTES = 2 * 2 * 16 * 4
# A step has 4 groups, each a prompt of 6 tokens and 4 replies of 8.
GROUP_ATTENTION = PAIR_FLOPS * (6 * 6 / 2 + 4 * 8 * (6 + 8 / 2))
LAYERS_FORWARD = 4 * (2 * LAYERS * (6 + 4 * 8) + GROUP_ATTENTION) / RATES.flops
FORWARD = LAYERS_FORWARD + 4 * 2 * HEAD * 4 * 8 / RATES.flops
PREFILL = 4 * (2 * LAYERS * 6 + PAIR_FLOPS * 6 * 6 / 2) / RATES.flops


def decode_seconds(groups, prompt_reads=1):
    """At these rates the bytes decide, up to 16 rows. In so few, each row reads its prompt."""
    cached_tokens = sum(groups * (6 * prompt_reads + 4 * step) for step in range(8))
    return (8 * 4 * (LAYERS + HEAD) + KV_BYTES * cached_tokens) / RATES.bandwidth


@pytest.fixture
def prepare(config):
    del config["rl"]["data"]
    config["rl"]["prompts_per_step"] = 4
    prompts = [{"prompt": "1" * length, "answer": "1"} for length in (3, 9)]

    def prepare(*overrides, ranks=1, data=prompts, rates=RATES, reward=None):
        cluster = Cluster(ranks, gpu_gib=8)
        objects = UserObjects(data, reward=reward)
        job = prepare_job(read_config(config, overrides), None, None, objects, cluster)
        return job, job.plan_memory(), rates

    return prepare


@pytest.fixture
def describe(prepare):
    def describe(*overrides, **options):
        return " ".join(describe_estimate(*prepare(*overrides, **options)).split())

    return describe


@pytest.fixture
def estimate(prepare):
    def estimate(*overrides, **options):
        phases = StepEstimate(*prepare(*overrides, **options)).phases
        return {phase.name: phase for phase in phases}

    return estimate


def test_plain_grpo(estimate):
    rollout, update = estimate().values()
    assert rollout.floor == pytest.approx(PREFILL + decode_seconds(4))
    assert rollout.estimate == pytest.approx((PREFILL + decode_seconds(4, 4)) / 0.6)
    assert update.floor == pytest.approx(3 * FORWARD)
    assert update.estimate == pytest.approx(update.floor / 0.6)
    assert (rollout.note, update.note) == ("16 samples", "152 tokens")


def test_it_says_that_common_prefixes_and_activations_are_not_counted(describe):
    assumed, omitted = describe().split("omits")
    assert "no common prefix but a group's prompt" in assumed
    assert "the bytes of activations" in omitted


def test_a_large_tables_mean_prompt_has_the_whole_system_prompt(describe, config, monkeypatch):
    monkeypatch.setattr("deepspeed_rl.data.tasks.EAGER_ROWS", 1)
    config["rl"]["data"] = {"system_prompt": "2" * 20, "apply_chat_template": True}

    def describe_prompts(*lengths):
        rows = [{"prompt": "1" * length, "answer": "1"} for length in lengths]
        return describe(data=rows).split("prompts of ")[1].split(";")[0]

    assert describe_prompts(1, 1, 10) == describe_prompts(4, 4, 4)


def test_the_mean_prompt_leaves_out_skipped_rows(describe, config):
    config["rl"]["data"] = {"max_prompt_tokens": 20, "overlong": "skip"}
    rows = [{"prompt": "1" * length, "answer": "1"} for length in (3, 30, 9)]
    assert "prompts of 6 tokens" in describe(data=rows)


def test_the_plan_adds_to_the_estimate_and_not_to_the_floor(estimate):
    phases = estimate("rl.activation_checkpointing=true", "rl.rollout.kv_cache_tokens=80")
    assert phases["update"].floor == pytest.approx(3 * FORWARD)
    assert phases["update"].estimate == pytest.approx((3 * FORWARD + LAYERS_FORWARD) / 0.6)
    # A group takes 38 tokens, so two fit.
    assert phases["rollout"].floor == pytest.approx(PREFILL + decode_seconds(4))
    assert phases["rollout"].estimate == pytest.approx((PREFILL + 2 * decode_seconds(2, 4)) / 0.6)
    assert "8 fit at once" in phases["rollout"].note


@pytest.mark.parametrize(
    "limit",
    ["rollout.max_batch_size=8", "sampling.continuous_batch_size=8", "max_concurrent_rollouts=2"],
)
def test_each_limit_on_the_batch_makes_waves(estimate, limit):
    rollout = estimate(f"rl.{limit}")["rollout"]
    assert rollout.estimate == pytest.approx((PREFILL + 2 * decode_seconds(2, 4)) / 0.6)


def test_an_environments_pool_makes_waves(estimate, config):
    del config["rl"]["reward"]
    config["rl"]["env"] = {"id": f"{user_code.__file__}:Digits"}
    pooled = estimate("rl.env.pool_size=4", data=None)["rollout"]
    assert pooled == estimate("rl.rollout.max_batch_size=4", data=None)["rollout"]
    assert "4 fit at once" in pooled.note


@pytest.mark.parametrize(
    ("setting", "ranks", "tokens"),
    [
        ("train_micro_batch_size_per_gpu=1", 1, 16 * (6 + 8)),
        ("rl.micro_batch_tokens=20", 1, 8 * (6 + 2 * 8)),
        ("rl.algorithm.updates=8", 1, 8 * (6 + 2 * 8)),
        ("rl.prompts_per_step=4", 8, 6 + 2 * 8),
        ("rl.prompts_per_step=4", 3, 2 * (6 + 4 * 8)),
    ],
)
def test_the_busiest_rank_computes_a_prompt_once_a_micro_batch(estimate, setting, ranks, tokens):
    assert estimate(setting, ranks=ranks)["update"].note == f"{tokens} tokens"


def test_zero_2_without_room_reduces_after_every_micro_batch(estimate, monkeypatch):
    settings = "zero_optimization.stage=2", "train_micro_batch_size_per_gpu=2"
    half_a_model = 4 * ALL_WEIGHTS / 2 / RATES.link / 0.6
    assert estimate(*settings, ranks=2)["traffic"].estimate == pytest.approx(3 * half_a_model)
    monkeypatch.setattr("deepspeed_rl.memory.batch_plan.BatchPlan._count_spare_bytes", lambda _: 0)
    traffic = estimate(*settings, ranks=2)["traffic"]
    assert traffic.estimate == pytest.approx((4 * 2 + 1) * half_a_model)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("stage", "models"), [(0, 2), (1, 3), (2, 3)])
def test_an_all_reduce_moves_a_model_twice_and_zero_once_more(
    estimate, config, stage, models, bf16
):
    config["bf16"] = {"enabled": bf16}
    half_a_model = (2 if bf16 else 4) * ALL_WEIGHTS / 2 / RATES.link / 0.6
    traffic = estimate(f"zero_optimization.stage={stage}", ranks=2)["traffic"]
    assert traffic.estimate == pytest.approx(models * half_a_model)


def test_a_model_that_may_fall_back(estimate, describe, config, tmp_path, tokenizer):
    launch_seconds = 8 * 2 * 0.5e-3
    fast = Rates(1e18, 1e18)
    assert "fall back" not in describe()
    hf = estimate("rl.rollout.engine=hf", rates=fast)
    assert hf["rollout"].estimate == pytest.approx(launch_seconds)

    def save(model_config):
        folder = tmp_path / model_config.model_type
        model_config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return f"rl.model={folder}"

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 32}
    bloom = save(AutoConfig.for_model("bloom", **sizes))
    assert estimate(bloom, rates=fast)["rollout"].estimate == pytest.approx(launch_seconds)
    assert "without CUDA graphs omits" in describe(bloom)
    assert "'hf' engine, to which a model may fall back" in describe(bloom)
    assert "token by token" in describe(save(AutoConfig.for_model("falcon_mamba", **sizes)))

    # Its rotary embedding reads the positions' values, so it cannot be traced without weights.
    untraced = AutoConfig.from_pretrained(config["rl"]["model"])
    untraced.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    assert "may fall back" in describe(save(untraced))
    assert estimate(save(untraced))["update"].floor == pytest.approx(3 * FORWARD)


def test_tensor_parallel_ranks_beyond_the_kv_heads_read_the_same_cache(estimate):
    settings = "zero_optimization.stage=3", "rl.rollout.tensor_parallel=4"
    weights = 8 * 4 * (LAYERS + HEAD) / RATES.bandwidth
    cache = decode_seconds(4, 4) - weights
    rollout = estimate(*settings, ranks=4)["rollout"]
    assert rollout.estimate == pytest.approx(((PREFILL + weights) / 4 + cache / 2) / 0.6)


@pytest.mark.parametrize(
    ("changes", "groups", "has_cascade", "numbers"),
    [
        # A group is 12 replies of 2 tokens to a prompt of 100. Its own tokens are read 12 times.
        ({}, 6, True, 32 * 6 * (2 * 2 * 100 + 12)),
        ({"kv_source": "another"}, 6, True, 32 * 6 * (2 * 2 * 100 + 12)),
        ({}, 5, True, 32 * 5 * (12 * 2 * 100 + 12)),
        ({}, 6, False, 32 * 6 * (12 * 2 * 100 + 12)),
        ({"window": 50}, 6, True, 32 * 6 * 12 * 2 * 50),
        ({"latent": (8, 12)}, 6, True, 12 * 6 * (12 * 2 * 100 + 12)),
    ],
)
def test_only_cascade_attention_shares_the_reading_of_a_prompt(
    changes, groups, has_cascade, numbers
):
    layers = 3 * [AttentionShape(2, 8, torch.bfloat16, value_dim=8, heads=4, **changes)]
    replies = group_replies([2] * 12 * groups, 12, 100)
    seconds = compute_attention_seconds(layers, replies, Rates(1, 1e18), has_cascade)
    assert seconds == 3 * 2 * numbers


def test_small_micro_batches_are_bound_by_the_weights_and_their_gradients(estimate):
    def update_seconds(size):
        setting = f"train_micro_batch_size_per_gpu={size}"
        return estimate(setting, rates=Rates(1, 1e18))["update"].estimate

    # There are 16 micro-batches instead of 8, and each moves the model four times.
    more_bytes = 8 * 4 * 4 * (LAYERS + HEAD)
    assert update_seconds(1) - update_seconds(2) == pytest.approx(more_bytes / 0.6)


def test_latent_attention_can_be_bound_by_its_operations():
    layer = AttentionShape(128, 192, torch.bfloat16, latent=(512, 576), value_dim=128, heads=128)
    seconds = compute_attention_seconds([layer], group_replies([1], 1, 100), Rates(1, 37), True)
    assert seconds == pytest.approx(100 * 128 * 2 * (576 + 512) / 37)


def test_a_reference_that_only_teaches_runs_once(estimate):
    settings = (
        "rl.algorithm.name=distill",
        "rl.algorithm.divergence=1",
        "rl.algorithm.teacher=reference",
        "rl.algorithm.teacher_context=1+1",
    )
    assert list(estimate(*settings)) == ["rollout", "teacher", "update"]
    assert "reference" in estimate(*settings, "rl.algorithm.kl_coef=0.1")


def test_an_async_reward_with_a_state_means_waves(describe):
    class Judge:
        async def __call__(self, completions, **columns):
            return [0.0] * len(completions)

    class StatefulJudge(Judge):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    dynamic = "rl.algorithm.dynamic_sampling=true"
    assert "with oversampling" in describe(dynamic, reward=Judge())
    # The waves have 4, 2 and 1 groups.
    assert "28 samples in 3 waves" in describe(dynamic, reward=StatefulJudge())
    forced = describe(dynamic, "rl.algorithm.oversampling=true", reward=StatefulJudge())
    assert "with oversampling" in forced


def test_the_text_names_the_settings_that_are_not_counted(describe, config, tmp_path):
    del config["zero_optimization"]
    assert describe().endswith("rewards; the bytes of activations and of summing gradients")

    offload = {"device": "nvme", "nvme_path": str(tmp_path)}
    config["zero_optimization"] = {"stage": 3, "offload_param": offload}
    config["flops_profiler"] = {"enabled": True}
    settings = "rl.fast_paths.sampler=false", "rl.compile=false", "rl.rollout.prefill_tokens=64"
    assert describe(*settings, "rl.sampling.min_p=0.1").endswith(
        "offloading; the effect of rl.compile, rl.fast_paths, rl.rollout.prefill_tokens, "
        "rl.sampling.min_p, zero_optimization beyond its stage, flops_profiler"
    )


@pytest.mark.parametrize(("graphs", "layer_seconds"), [("true", 25e-6), ("false", 0.5e-3)])
def test_a_small_model_decodes_as_fast_as_it_is_launched(estimate, graphs, layer_seconds):
    phases = estimate(f"rl.rollout.use_graph_capture={graphs}", rates=Rates(1e18, 1e18))
    assert phases["rollout"].estimate == pytest.approx(8 * 2 * layer_seconds)
    assert phases["rollout"].note == "16 samples, bound by kernel launches"
    assert phases["update"].estimate == pytest.approx(3 * 2 * 0.5e-3)
    assert phases["update"].note == "152 tokens, bound by kernel launches"


def test_other_models_epochs_and_mini_batches(estimate, config):
    phases = estimate(
        "rl.algorithm.advantage=gae",
        "rl.algorithm.kl_coef=0.1",
        "rl.algorithm.kl_in=loss",
        "rl.algorithm.epochs=2",
        "train_batch_size=4",
    )
    assert phases["reference"].floor == pytest.approx(FORWARD)
    assert phases["critic"].floor == pytest.approx((1 + 2 * 3) * LAYERS_FORWARD)
    assert phases["update"].floor == pytest.approx((3 / 4 + 2 * 3) * FORWARD)

    teacher = f"rl.algorithm.teacher={config['rl']['model']}"
    phases = estimate(teacher, "rl.algorithm.teacher_weight=1", "rl.lora.r=2")
    assert phases["teacher"].floor == pytest.approx(FORWARD)
    # For a divergence, the teacher runs in each epoch, and the policy has no further pass.
    epochs = "rl.algorithm.epochs=2"
    on_logits = estimate(teacher, "rl.algorithm.name=distill", "rl.algorithm.divergence=1", epochs)
    assert on_logits["teacher"].floor == pytest.approx(2 * FORWARD)
    assert on_logits["update"].floor == estimate(epochs)["update"].floor
    attention = 4 * GROUP_ATTENTION / RATES.flops
    assert phases["update"].floor == pytest.approx(FORWARD + 2 * FORWARD + attention)


def test_ranks_share_the_groups_and_tensor_parallel_ranks_the_weights(estimate):
    phases = estimate("zero_optimization.stage=3", ranks=2)
    assert phases["rollout"].floor == pytest.approx(PREFILL / 2 + decode_seconds(2))
    assert phases["update"].floor == pytest.approx(3 * FORWARD / 2)
    # A rank receives half of the model for the flip, and three times for its one micro-batch.
    assert phases["traffic"].estimate == pytest.approx(4 * (4 * ALL_WEIGHTS / 2) / RATES.link / 0.6)

    parallel = estimate("zero_optimization.stage=3", "rl.rollout.tensor_parallel=2", ranks=2)
    assert parallel["rollout"].floor == pytest.approx((PREFILL + decode_seconds(4)) / 2)
    assert parallel["traffic"].estimate > phases["traffic"].estimate


def test_dpo_shares_a_pairs_prompt(estimate, config):
    del config["rl"]["sampling"], config["rl"]["reward"]
    pair = {"prompt": "1+1=", "chosen": "2", "rejected": "345"}
    phases = estimate("rl.algorithm.name=dpo", data=[pair] * 4)
    # Each reply is trained with its end token, which is no input.
    pairs = 5 * 5 / 2 + (7 * 7 - 4 * 4) / 2
    forward = 4 * (2 * LAYERS * (4 + 1 + 3) + 2 * HEAD * (2 + 4) + PAIR_FLOPS * pairs) / RATES.flops
    floors = {name: phase.floor for name, phase in phases.items()}
    assert floors == pytest.approx({"reference": forward, "update": 3 * forward})


def test_a_named_card_gives_its_memory_precision_and_rates(config, tmp_path, tokenizer):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    AutoConfig.for_model("llama", **sizes).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    config["rl"]["model"] = str(tmp_path)
    config["bf16"] = {"enabled": "auto"}

    def describe(name, gib=None):
        card = name and find_card(name)
        return " ".join(describe_dry_run_on(read_config(config), 1, gib, card).split())

    text = describe("H100")
    for part in "bfloat16", "78.0 GiB available", "3,350 GB/s and 989 TFLOP/s", "rewards":
        assert part in text
    assert "for 3, by estimate" in text
    assert "replies of the full 8" in text
    text = describe("T4", gib=10)
    for part in "float32", "10.0 GiB available", "320 GB/s and 8.1 TFLOP/s":
        assert part in text
    assert "not estimated. Name the GPU with --card" in describe(None, gib=10)


def test_a_tiny_model_on_a_cpu_says_that_it_has_no_estimate(config):
    assert "time:     not estimated, since" in Trainer(config).describe()


def test_the_names_of_cards(capsys):
    for card in CARDS:
        assert find_card(card.name) is find_card(card.device_name) is card
    meant = {"h100": "H100-SXM", "H100 pcie": "H100-PCIe", "4090": "RTX-4090", "a10": "A10"}
    meant |= {
        "H100-80GB": "H100-SXM",
        "H100-SXM5-80GB": "H100-SXM",
        "H100 80GB PCIe": "H100-PCIe",
        "H100-94GB": "H100-NVL",
        "H200 141GB HBM3e": "H200-SXM",
        "nvidia-tesla-a100": "A100-80GB",
        "A100-SXM-40G": "A100-40GB",
        "A100-PCIe": "A100-80GB-PCIe",
        "A10G-24GB": "A10G",
        "A10-24G": "A10",
        "RTX 4090 24 GB": "RTX-4090",
    }
    for name, card_name in meant.items():
        assert cli.parse_arguments(["--config=x", "--dry-run", "--card", name]).card[0] == card_name
    refused = {
        "--dry-run --card=H1000": "'H1000' is not known. These are: T4, A10,",
        "--dry-run --card=": "not known",
        "--dry-run --card=6000": "not known",
        "--dry-run --card=H100-40GB": "not known",
        "--dry-run --card=H800-PCIe": "not known",
        "--card=H100": "needs --dry-run",
    }
    for arguments, message in refused.items():
        with pytest.raises(SystemExit):
            cli.parse_arguments(["--config=x", *arguments.split()])
        assert message in capsys.readouterr().err


def test_only_a_whole_known_card_has_published_rates(monkeypatch):
    monkeypatch.setattr("deepspeed_rl.speed.rates.measure_rates", lambda *_: "measured")

    def find(name, num_weights=10**9):
        properties = SimpleNamespace(name=name)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return find_rates(torch.device("cuda", 0), torch.bfloat16, num_weights)

    assert find("NVIDIA A100-SXM4-40GB")[:2] == (1555e9, 312e12)
    assert find("NVIDIA A100-SXM4-40GB MIG 1g.5gb") == "measured"
    assert find("NVIDIA GeForce RTX 4090 Laptop GPU") == "measured"
    assert find("NVIDIA GeForce RTX 4090 Laptop GPU", num_weights=1000) is None
