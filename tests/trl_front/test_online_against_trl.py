"""GRPO and RLOO against TRL itself, on the same samples, over pairs of fields."""

import collections

import pytest
import ranks
import torch
from pairs import cover_pairs, sweep

from deepspeed_rl.model.policy import Policy

pytest.importorskip("trl")
pytest.importorskip("peft")

import online_runs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def batches(size, group, accumulation=1, iterations=1, **generation):
    return {
        "per_device_train_batch_size": size,
        "num_generations": group,
        "gradient_accumulation_steps": accumulation,
        "num_iterations": iterations,
        **generation,
    }


SHARED_FIELDS = {
    "_batches": [
        batches(4, 4, accumulation=2),
        batches(2, 4, accumulation=2, steps_per_generation=4),
        batches(3, 2, iterations=2, generation_batch_size=6),
        # An update has two generations, and the last of an epoch has one.
        batches(2, 2, accumulation=4, steps_per_generation=2),
        # The second update has the last batch of one iteration, and the first of the next.
        batches(2, 3, accumulation=2, iterations=2, steps_per_generation=3),
        batches(4, 4, accumulation=4, iterations=2, steps_per_generation=2),
    ],
    "_length": [
        {"max_steps": 3},
        {"num_train_epochs": 1.2, "shuffle_dataset": False, "logging_steps": 2},
        {"max_steps": 5, "seed": 7, "lr_scheduler_type": "cosine", "warmup_steps": 1},
    ],
    "mask_truncated_completions": [False, True],
    "_reference": [
        {"beta": 0.0},
        {"beta": 0.3},
        {"beta": 0.3, "adapter": True},
        {"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 2},
    ],
    "_clips": [{"epsilon": 0.02}, {"epsilon": 0.01, "epsilon_high": 0.03, "temperature": 0.8}],
    "_evaluation": [
        {},
        {"eval_strategy": "epoch", "num_generations_eval": 2},
        {"eval_on_start": True, "num_generations_eval": 1, "max_grad_norm": 0.0},
    ],
}
GRPO_FIELDS = SHARED_FIELDS | {
    "loss_type": ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"],
    "_advantage": [
        {"scale_rewards": True},
        {"scale_rewards": False},
        {"scale_rewards": "batch"},
        {"multi_objective_aggregation": "normalize_then_sum"},
    ],
    "importance_sampling_level": ["token", "sequence"],
    "delta": [None, 1.01],
    "use_bias_correction_kl": [True, False],
    "entropy_coef": [0.0, 0.1],
    "top_entropy_quantile": [1.0, 0.37],
    "off_policy_mask_threshold": [None, 0.002],
    "_vllm": [
        {},
        {
            "use_vllm": True,
            "vllm_importance_sampling_mode": "token_truncate",
            "vllm_importance_sampling_clip_min": 1.05,
        },
    ],
}
RLOO_FIELDS = SHARED_FIELDS | {
    "normalize_advantages": [False, True],
    "reward_clip_range": [None, (0.3, 1.0)],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return online_runs.write_model(tmp_path_factory.mktemp("online"))


@pytest.mark.parametrize("case", sweep(cover_pairs(GRPO_FIELDS), in_suite=3))
def test_grpo_logs_and_trains_as_trl_does(models, tmp_path, case):
    if case["loss_type"] == "cispo" and "epsilon_high" in case:
        # There it is the limit itself.
        case = case | {"epsilon_high": 1 + case["epsilon_high"]}
    online_runs.compare_with_trl("GRPO", models, tmp_path, case)


@pytest.mark.parametrize("case", sweep(cover_pairs(RLOO_FIELDS), in_suite=1))
def test_rloo_logs_and_trains_as_trl_does(models, tmp_path, case):
    online_runs.compare_with_trl("RLOO", models, tmp_path, case)


@pytest.mark.parametrize("shuffle", sweep([True, False], in_suite=1))
def test_a_stream_comes_in_trls_order_epoch_after_epoch(models, tmp_path, shuffle):
    case = batches(6, 2) | {"max_steps": 5, "streams": True, "shuffle_dataset": shuffle}
    online_runs.compare_with_trl("GRPO", models, tmp_path, case, compares_logs=False)


def test_each_held_out_set_has_its_metrics_and_moves_the_shuffle_of_samples(models, tmp_path):
    case = batches(2, 2, steps_per_generation=2) | {"has_named_sets": True, "beta": 0.1}
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4}
    online_runs.compare_with_trl("RLOO", models, tmp_path, case | evaluation)


def test_dataloader_drop_last_leaves_out_a_short_held_out_batch(models, tmp_path):
    case = batches(4, 2) | {"max_steps": 1, "eval_strategy": "epoch", "dataloader_drop_last": True}
    # With filters, a sampling mask would change the update.
    case |= {"top_k": 8, "top_p": 0.9}
    online_runs.compare_with_trl("GRPO", models, tmp_path, case)


def test_samples_without_an_advantage_count_in_the_entropy_and_have_no_backward_pass(
    models, tmp_path, monkeypatch
):
    rows = collections.Counter()
    forward = Policy.forward

    def count_rows(policy, batch, *arguments):
        rows[torch.is_grad_enabled()] += len(batch)
        return forward(policy, batch, *arguments)

    def length(completion_ids, answer, **_):
        pairs = zip(completion_ids, answer, strict=True)
        return [float(sum(ids)) if int(number) % 2 else 0.0 for ids, number in pairs]

    monkeypatch.setattr(Policy, "forward", count_rows)
    monkeypatch.setattr(online_runs, "digits", lambda texts: [None] * len(texts))
    monkeypatch.setattr(online_runs, "length", length)
    case = batches(4, 2, accumulation=3, iterations=2) | {"max_steps": 2, "shuffle_dataset": False}
    online_runs.compare_with_trl("GRPO", models, tmp_path, case)
    # Three of the six groups have equal rewards, and each sample is in two updates.
    assert rows == {True: 12, False: 12}


CHANGED_MODELS = [
    ("GRPO", {"adapter": "merged"}),
    ("RLOO", {"adapter": "loaded by transformers"}),
    ("RLOO", {"adapter": "merged", "sync_ref_model": True, "ref_model_sync_steps": 1}),
]


@pytest.mark.parametrize("case", sweep(CHANGED_MODELS, in_suite=2))
def test_the_reference_of_a_changed_model_is_the_one_in_its_files(models, tmp_path, case, caplog):
    method, fields = case
    fields = batches(4, 2) | {"max_steps": 2, "beta": 0.3, "eval_strategy": "epoch"} | fields
    online_runs.compare_with_trl(method, models, tmp_path, fields)
    assert "the reference is that original" in caplog.text


@pytest.mark.parametrize("case", [("GRPO", "model"), ("RLOO", "ref_model")])
def test_the_model_and_the_reference_change_apart_after_the_constructor(models, tmp_path, case):
    method, changed = case
    fields = batches(4, 2) | {"max_steps": 1, "beta": 0.3, "changes_later": changed}
    online_runs.compare_with_trl(method, models, tmp_path, fields)


def test_routers_choose_anew_after_an_update(models, tmp_path):
    case = batches(4, 4, iterations=3) | {"model": "experts", "router_aux_loss_coef": 0.0}
    online_runs.compare_with_trl("GRPO", models, tmp_path, case | {"max_steps": 3})


TWO_RANK_CASES = [
    {"entropy_coef": 0.1, "beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 1},
    # Such short completions often have equal rewards, and so no advantage.
    batches(2, 2, steps_per_generation=2)
    | {"max_completion_length": 2, "mask_truncated_completions": False},
]


@pytest.mark.parametrize("fields", sweep(TWO_RANK_CASES, in_suite=1))
def test_two_ranks_have_trls_batches(models, tmp_path, fields):
    case = batches(2, 4, accumulation=2, steps_per_generation=4) | {
        "max_steps": 3,
        "loss_type": "bnpo",
        "scale_rewards": "batch",
        "mask_truncated_completions": True,
        "top_entropy_quantile": 0.37,
        "our_arguments": {"deepspeed": {"zero_optimization": {"stage": 3}}},
    }
    arguments = ("GRPO", models, tmp_path, case | fields)
    ranks.succeed(ranks.Ranks(2, online_runs.compare_with_trl, *arguments))
