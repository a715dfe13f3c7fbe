"""An update's gradient, summed over micro-batches, against plain PyTorch."""

import copy
import math

import pytest
import ranks
import tiny
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from torch import nn

from deepspeed_rl.config.deepspeed_part import resolve_deepspeed
from deepspeed_rl.config.reading import read_config
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.zero import get_local_data
from deepspeed_rl.kernels import accumulate
from deepspeed_rl.model.policy import Row
from deepspeed_rl.trainer import gradient_sums
from deepspeed_rl.trainer.learner import Learner
from deepspeed_rl.trainer.setup.deepspeed_engine import build_engine

PRECISIONS = {
    "float32": ({}, 1e-4),
    "bfloat16": ({"bf16": {"enabled": True}}, 0.03),
    "float16": ({"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}}, 0.01),
}
CLIPPED_NORM = 0.5


def make_model():
    """It has tied weights, a frozen one, one of an odd size, and one that is never used."""
    model = tiny.model(num_hidden_layers=1, tie_word_embeddings=True)
    model.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
    model.model.norm.unused = nn.Parameter(torch.ones(3))
    model.model.norm.also_unused = nn.Parameter(torch.ones(5))
    return model


def make_learner(model, stage=2, offloads=False, **blocks):
    collectives.init_process_group(tiny.DEVICE)
    zero = {"stage": stage, "reduce_bucket_size": 5000}
    if offloads:
        zero["offload_optimizer"] = {"device": "cpu"}
        blocks["zero_force_ds_cpu_optimizer"] = False
    config = {
        "optimizer": {"type": "SGD", "params": {"lr": 1}},
        "gradient_clipping": CLIPPED_NORM,
        "zero_optimization": zero,
        "rl": {},
    }
    settings = resolve_deepspeed(
        read_config(config | copy.deepcopy(blocks)), dist.get_world_size(), tiny.DEVICE, 32
    )
    policy = tiny.policy(model.to(tiny.DEVICE, settings.dtype))
    # The norms' weights get a parameter group of their own.
    undecayed = [name for name, _ in policy.named_parameters() if "norm" in name]
    engine = build_engine(policy, settings.config, compiled=False, undecayed=undecayed)
    return Learner("policy", engine, reduces_once=stage == 2 and dist.get_world_size() > 1)


def score(learner, tokens):
    tokens = torch.tensor(tokens).numpy()
    row = Row(tokens, (torch.arange(len(tokens)) > 0).numpy())
    return learner.engine([row], tiny.DEVICE).logprobs.mean()


def assert_updates_match(precision, stage=2, offloads=False):
    """Takes an update that is not finite, and then two whose gradients a callback reads."""
    blocks, tolerance = PRECISIONS[precision]
    plain = make_model().to(getattr(torch, precision)).float()
    model = copy.deepcopy(plain)
    learner = make_learner(model, stage, offloads, **blocks)
    sequences = [tiny.prompts(4 + seed, seed=seed)[0] for seed in range(3 * dist.get_world_size())]
    own_sequences = sequences[dist.get_rank() :: dist.get_world_size()]

    def spoil_one(tokens):
        return score(learner, tokens) * (math.inf if tokens is sequences[0] else 1)

    assert math.isnan(learner.update(spoil_one, own_sequences))

    trained = [name for name, parameter in plain.named_parameters() if parameter.requires_grad]
    gradients = []

    def read_gradients():
        gradients[:] = [safe_get_full_grad(model.get_parameter(name)) for name in trained]
        gradients[:] = [None if each is None else each.float().cpu().clone() for each in gradients]

    for _ in range(2):
        total = 0
        for tokens in sequences:
            ids = torch.tensor([tokens])
            total -= plain(ids, labels=ids).loss
        weights = [plain.get_parameter(name) for name in trained]
        expected = torch.autograd.grad(total, weights, materialize_grads=True)
        expected_norm = torch.nn.utils.get_total_norm(expected).item()
        assert expected_norm > CLIPPED_NORM

        norm = learner.update(lambda tokens: score(learner, tokens), own_sequences, read_gradients)
        assert norm == pytest.approx(expected_norm, rel=tolerance)
        # fp16 has halved its loss scale of 16 once.
        loss_scale = 8 if precision == "float16" else 1
        for name, weight, result, gradient in zip(
            trained, weights, gradients, expected, strict=True
        ):
            if result is None:
                result = torch.zeros_like(gradient)
            assert (result / loss_scale - gradient).norm() <= tolerance * expected_norm, name
            weight.data -= gradient * CLIPPED_NORM / expected_norm


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_one_rank_sums_in_place(precision, monkeypatch):
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    for name in "process_gradients", "average_tensor", "get_grad_norm_direct":
        monkeypatch.delattr(DeepSpeedZeroOptimizer, name)
    assert_updates_match(precision)


@pytest.mark.parametrize(("bucket", "expected"), [(1, [True]), (10**6, [False])])
def test_the_sums_take_no_memory_until_the_first_bucket_is_full(bucket, expected):
    model = make_model()
    learner = make_learner(model, zero_optimization={"stage": 2, "reduce_bucket_size": bucket})
    has_sums = []

    def look(gradient):
        has_sums.append(any(learner.engine.optimizer.averaged_gradients.values()))

    model.model.layers[0].input_layernorm.weight.register_hook(look)
    learner.update(lambda tokens: score(learner, tokens), [[3, 4, 5]])
    assert has_sums == expected


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_gpu_adds_small_gradients_together(precision, monkeypatch):
    monkeypatch.setattr(accumulate, "LARGE_TENSOR", 2000)
    monkeypatch.setattr(accumulate, "BATCH_ELEMENTS", 2500)
    assert_updates_match(precision)


@pytest.mark.gpu
def test_zero_3_on_one_gpu_keeps_large_weights_gathered():
    model = tiny.model(num_hidden_layers=1, intermediate_size=4096)
    learner = make_learner(model, stage=3)
    learner.update(lambda tokens: score(learner, tokens), [[3, 4, 5]])
    weight = model.model.layers[0].mlp.up_proj.weight
    # DeepSpeed's own threshold is 100,000 elements.
    assert weight.numel() == 4096 * 32
    assert weight.data_ptr() == get_local_data(weight).data_ptr()


def match_in_every_stage():
    for stage in range(4):
        assert_updates_match("float32", stage)
    assert_updates_match("bfloat16")
    assert_updates_match("float32", offloads=True)


@pytest.mark.slow
def test_two_ranks_in_every_stage():
    ranks.succeed(ranks.Ranks(2, match_in_every_stage))


def test_auto_cast_leaves_the_rows_alone():
    model = make_model()
    expected = tiny.plain_logprobs(model, [3], [4, 5]).mean().item()
    learner = make_learner(model, fp16={"enabled": "auto", "auto_cast": True})
    assert score(learner, [3, 4, 5]).item() == pytest.approx(expected, abs=1e-5)


def test_the_step_takes_the_gradient_that_a_callback_has_set():
    model = make_model()
    learner = make_learner(model, gradient_clipping=0)

    def replace_gradients():
        for parameter in model.parameters():
            if parameter.requires_grad:
                safe_set_full_grad(parameter, torch.zeros_like(parameter))
        safe_set_full_grad(model.model.norm.unused, torch.tensor([1.0, 2, 2], device=tiny.DEVICE))

    norm = learner.update(lambda tokens: score(learner, tokens), [[3, 4, 5]], replace_gradients)
    assert norm == pytest.approx(3)
    assert model.model.norm.unused.tolist() == [0, -1, -1]


@pytest.mark.parametrize("size", [0, 5, gradient_sums.NORM_ROW, 3_000_001])
def test_the_norm_of_a_flat_partition(size):
    collectives.init_process_group(tiny.DEVICE)
    partitions = [torch.full([size], 0.1, device=tiny.DEVICE), torch.ones(2, device=tiny.DEVICE)]
    norm = gradient_sums._compute_norm(partitions)
    assert norm.item() == pytest.approx(math.sqrt(size / 100 + 2), rel=1e-5)


@pytest.mark.gpu
def test_two_terms_of_one_sum_never_share_a_launch(monkeypatch):
    launches = []
    monkeypatch.setattr(accumulate, "add_together", lambda sums, _: launches.append(len(sums)))
    first, second, term = torch.zeros(3, 4, device="cuda")
    accumulator = accumulate.Accumulator()
    for total in first, second, first:
        accumulator.add(total, term)
    accumulator.flush()
    assert launches == [2, 1]
