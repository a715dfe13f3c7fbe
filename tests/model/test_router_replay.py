"""Router replay, the load-balancing loss, and adapters on experts."""

import copy

import numpy as np
import plain_grpo
import pytest
import tiny
import torch
from architectures import RECENT, save
from runs import crash, make_resumable_config, run_two_turns

from deepspeed_rl import Callback, RolloutConfig, SamplingConfig, Trainer, build_rollout
from deepspeed_rl.errors import InputError
from deepspeed_rl.model.layers.router_replay import decode_routed_experts
from deepspeed_rl.model.policy import Row

CPU = torch.device("cpu")
GROUPED = RECENT["deepseek_v3"] | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
KINDS = {"qwen3_moe": RECENT["qwen3_moe"], "gpt_oss": RECENT["gpt_oss"], "deepseek_v3": GROUPED}


def copy_with_noisy_routers(model, routers, scale):
    noisy_model = copy.deepcopy(model)
    for router in routers:
        weight = noisy_model.get_submodule(router.name).weight
        generator = torch.Generator().manual_seed(0)
        weight.data += scale * torch.randn(weight.shape, generator=generator)
    return noisy_model


def watch_routed_experts(policy):
    """Returns a dict in which each forward pass leaves the routing of each module of experts."""
    routed_experts = {}

    def record_routing(module, inputs):
        routed_experts[module] = inputs[1]

    for name in policy.spec.routers:
        policy.model.get_submodule(name).register_forward_pre_hook(record_routing)
    return routed_experts


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_replay_uses_a_noisy_samplers_experts_and_narrows_the_logprob_gap(kind):
    model = tiny.model(kind, **KINDS[kind])
    policy = tiny.policy(model)
    routers = list(policy.spec.routers.values())
    sampler_model = copy_with_noisy_routers(model, routers, 0.01)
    rollout = build_rollout(RolloutConfig(routing_replay=True), sampler_model)
    sampling = SamplingConfig(40, eos_token_ids=[], seed=0)
    with rollout.awake():
        completions = [rollout.submit(prompt, sampling) for prompt in tiny.prompts(*[9] * 16)]
        while not all(completion.finish_reason for completion in completions):
            rollout.step()

    used_experts = watch_routed_experts(policy)
    free_gaps = []
    replayed_gaps = []
    rerouted_fractions = []
    for completion in completions:
        tokens = np.array(completion.prompt_ids + completion.generated_ids)
        sampled_logprobs = torch.tensor(completion.logprobs)
        sampled_experts = decode_routed_experts(completion.routed_experts, 48, routers)
        row = Row(tokens, np.arange(49) >= 9)
        free = policy([row], CPU)
        replayed = policy([row._replace(routed_experts=sampled_experts)], CPU)
        assert (torch.cat(list(used_experts.values()), 1).numpy() == sampled_experts).all()
        free_gaps.append((free.logprobs.detach() - sampled_logprobs).abs())
        replayed_gaps.append((replayed.logprobs.detach() - sampled_logprobs).abs())
        rerouted_fractions.append(replayed.router_statistics[0].detach().mean())

    assert torch.cat(replayed_gaps).mean() < torch.cat(free_gaps).mean()
    assert torch.cat(replayed_gaps).max() < torch.cat(free_gaps).max() / 2
    assert 0 < np.mean(rerouted_fractions) < 0.1
    replayed.logprobs.sum().backward()
    assert all(model.get_submodule(router.name).weight.grad.any() for router in routers)


@pytest.mark.parametrize(("activation", "is_fused"), [("silu", True), ("gelu", False)])
def test_only_a_silu_gate_is_fused_into_the_product(activation, is_fused):
    model = tiny.model("qwen3_moe", **KINDS["qwen3_moe"], hidden_act=activation)
    policy = tiny.policy(model)
    assert policy.model.model.layers[0].mlp.experts.layer_state.can_fuse_gate == is_fused
    tokens = torch.arange(4, 14)
    with torch.no_grad():
        logprobs = policy([Row(tokens.numpy(), tokens.numpy() > 4)], CPU).logprobs
        expected = model(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])
    torch.testing.assert_close(logprobs, expected[:, 0])


def test_a_prefix_is_shared_only_as_far_as_it_was_routed_alike():
    policy = tiny.policy(tiny.model("qwen3_moe", **KINDS["qwen3_moe"]))
    tokens = np.arange(4, 14)
    first_experts = np.tile(np.array([0, 1, 2, 3], np.uint8), (9, 1))
    second_experts = first_experts.copy()
    second_experts[4, 0] = 3
    rows = [
        Row(tokens, tokens > 6, routed_experts=experts)
        for experts in (first_experts, second_experts, None)
    ]
    separate = [policy([row], CPU).logprobs for row in rows]
    torch.testing.assert_close(policy(rows, CPU).logprobs, torch.cat(separate))
    assert not separate[0].allclose(separate[1])

    used_experts = watch_routed_experts(policy)
    policy(rows[:2], CPU)
    # The second row shares its first four inputs, and adds five.
    assert {len(experts) for experts in used_experts.values()} == {9 + 5}


@pytest.mark.slow
def test_routed_experts_survive_turns_staleness_and_a_crash(project, tmp_path):
    seen = []

    class CollectExperiences(Callback):
        def on_rollout(self, state, experiences):
            seen.extend(experiences)

    model = save("qwen3_moe", KINDS["qwen3_moe"], tmp_path / "model")
    config = make_resumable_config(
        project, tmp_path / "run", 0, steps=4, model=model, max_staleness=1, reward=None
    )
    config["optimizer"]["params"]["lr"] = 0.03
    # With a small batch, episodes are under way at every checkpoint.
    config["rl"]["rollout"]["max_batch_size"] = 5
    crash(config, 3, workflow=run_two_turns)
    history = Trainer(config, workflow=run_two_turns, callbacks=[CollectExperiences()]).train()
    assert all(len(experience.routes) == 4 * (len(experience.tokens) - 1) for experience in seen)
    assert any(len(experience.turn_lengths) == 2 for experience in seen)
    assert min(experience.version for experience in seen) == 1
    assert history[0]["experts/rerouted"] == 0
    assert any(row["experts/rerouted"] > 0 for row in history[1:])
    assert all(row["logprob_gap"] < 1e-4 for row in history)


def compute_router_scores(model, samples):
    """Returns [layers, actions, experts], from plain transformers."""
    tokenizer = tiny.tokenizer()
    logits = []
    for sample in samples:
        ids = tokenizer.encode(sample["prompt"]) + sample["completion_ids"]
        output = model(torch.tensor([ids[:-1]]), output_router_logits=True)
        num_actions = len(sample["completion_ids"])
        logits.append(torch.stack(output.router_logits)[:, -num_actions:])
    return torch.cat(logits, 1).softmax(2)


@pytest.mark.parametrize("in_parts", [False, True])
def test_the_load_balancing_loss_is_that_of_the_switch_transformer(
    config, tmp_path, monkeypatch, in_parts
):
    if in_parts:
        monkeypatch.setattr("deepspeed_rl.model.layers.router_replay.STACKED_ROUTERS", 1)
        monkeypatch.setattr("deepspeed_rl.trainer.expert_load.COUNTED_CHOICES", 30)
    rl = config["rl"]
    rl |= {
        "model": save("qwen3_moe", KINDS["qwen3_moe"], tmp_path / "model"),
        "steps": 1,
        "micro_batch_tokens": 24,
        "algorithm": {"balance_coef": 0.5},
        "reward": rl["reward"].replace(":digits", ":constant"),
        "reward_workers": 0,
    }
    (metrics,) = Trainer(config).train()

    model = plain_grpo.load(rl["model"])
    scores = compute_router_scores(model, tiny.read_lines(f"{rl['output_dir']}/samples.jsonl"))
    loads = torch.nn.functional.one_hot(scores.topk(2).indices, 4).float().mean((1, 2))
    loss = 4 * (loads * scores.mean(1)).sum(1).mean()
    (0.5 * loss).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    expected = {
        "experts/balance_loss": loss.item(),
        "loss": 0.5 * loss.item(),
        "grad_norm": torch.nn.utils.get_total_norm(gradients).item(),
        "experts/max_load": 4 * loads.amax(1).mean().item(),
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)

    rl |= {"rollout": {"routing_replay": False}, "output_dir": str(tmp_path / "other")}
    with pytest.raises(InputError, match="balance_coef needs the experts that the sampler chose"):
        Trainer(config).train()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_on_experts_never_rebuilds_their_weights(kind, captured_graphs):
    peft = pytest.importorskip("peft")
    model = tiny.model(kind, **KINDS[kind]).to(tiny.DEVICE)
    targets = ("experts.gate_up_proj", "experts.down_proj")
    weight_sizes = {
        parameter.numel() for name, parameter in model.named_parameters() if name.endswith(targets)
    }
    lora = peft.LoraConfig(r=2, target_parameters=list(targets), init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora).eval()
    rollout = build_rollout(RolloutConfig(use_graph_capture=True, compile=False), adapted)
    batch = rollout.generate(tiny.request(tiny.prompts(3, 6)), SamplingConfig(4))
    tiny.assert_plain_logprobs(adapted, batch)

    (graph,) = captured_graphs
    shapes = graph.operations.result_shapes
    assert shapes
    per_expert_shapes = [shape for shape in shapes if len(shape) == 3 and shape[0] == 4]
    assert not any(shape.numel() in weight_sizes for shape in per_expert_shapes)
