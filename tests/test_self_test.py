"""Each fast path is broken in turn.

The self-test must catch it, warn once, and leave a run that trains as the plain oracle does.
A run breaks several paths at once where their fallbacks do not hide one another.
"""

import functools
import importlib
import itertools

import architectures
import plain_grpo
import pytest
import ranks
import tiny
import torch
from torch.utils._pytree import tree_map_only
from triton.runtime.errors import OutOfResources

from deepspeed_rl import Callback, FastPaths, RolloutConfig, SamplingConfig, Trainer, build_rollout
from deepspeed_rl.cli import logger, main
from deepspeed_rl.errors import InputError
from deepspeed_rl.kernels import fallbacks, logprobs, tiles
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.machine.environment import Problem
from deepspeed_rl.memory import arena
from deepspeed_rl.model.layers import fused_linear
from deepspeed_rl.rollout.hybrid import decode, graphs
from deepspeed_rl.self_test.probe import passed_probes
from deepspeed_rl.self_test.trial import find_broken_paths

pytestmark = pytest.mark.falls_back


# A fault takes a function, and returns a broken version of it.


def wrong_numbers(function):
    def scale(tensor):
        return tensor * 1.1 if tensor.is_floating_point() else tensor

    def call(*args, **kwargs):
        return tree_map_only(torch.Tensor, scale, function(*args, **kwargs))

    return call


def wrong_offset(function):
    """This is for whole layers, after which a norm would undo a wrong scale."""
    return lambda *args, **kwargs: function(*args, **kwargs) + 0.3


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 1.1 * grad


def wrong_gradients(function):
    return lambda *args, **kwargs: ScaleGradient.apply(function(*args, **kwargs))


def raises_error(_function):
    def fail(*_, **__):
        raise RuntimeError("ptxas has failed")

    return fail


def too_large(_function):
    def fail(*_, **__):
        raise OutOfResources(300_000, 65536, "shared memory")

    return fail


KERNEL_FAULTS = [wrong_numbers, raises_error, too_large]
# The warning about each fault has these words.
CAUSES = {
    wrong_numbers: "differ",
    wrong_offset: "differ",
    wrong_gradients: "differ",
    raises_error: "ptxas has failed",
    too_large: "does not fit this card",
}


def forget_probes(path):
    """Makes the probes of one path run again. Those of the others stay cached, to save time."""
    passed_probes.difference_update([key for key in passed_probes if path in key])


def break_kernel(monkeypatch, path, target, fault):
    """Breaks `target`, a function in kernels/, for as long as `path` is on."""
    module_name, name = target.split(".")
    module = importlib.import_module(f"deepspeed_rl.kernels.{module_name}")
    working = getattr(module, name)
    broken = fault(working)

    def call(*args, **kwargs):
        function = broken if getattr(active_paths(), path) else working
        return function(*args, **kwargs)

    monkeypatch.setattr(module, name, call)
    forget_probes(path)


def assert_warnings(caplog, **cause_by_path):
    """Checks that exactly these paths have failed, each with one warning that gives its cause."""
    warnings = [record.message for record in caplog.records if "self-test" in record.message]
    assert len(warnings) == len(cause_by_path), warnings
    for path, cause in cause_by_path.items():
        (warning,) = [text for text in warnings if f"fast path {path} failed" in text]
        assert cause in warning
        assert "As a fallback" in warning
        assert fallbacks.FAST_PATHS[path].switch in warning
    assert "'hf' engine" not in caplog.text


@pytest.fixture(scope="module")
def save_model(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return architectures.save(model_type, architectures.RECENT[model_type], folder)

    return save


@pytest.fixture
def train(config, save_model):
    """Returns a function that trains on `config`, by default for one step of a dense model."""

    def run(model_type=None, callbacks=(), **rl):
        config["rl"] |= {
            "steps": 1,
            "reward_workers": 0,
            "compile": False,
            "rollout": {"compile": False},
            "checkpoint": {"keep": 0},
        }
        config["rl"] |= rl
        if model_type:
            config["rl"]["model"] = save_model(model_type)
            config["optimizer"]["params"]["lr"] = 0.02
        return Trainer(config, callbacks=callbacks).train()

    return run


# Each run has a model type, and the function to break for each path. No run has two of the paths
# that CUDA graphs need, so each of those must turn the graphs off by itself.
BROKEN_KERNELS = {
    "decode_and_forward": (
        None,
        {
            "decode_attention": "decode_attention.attend_triton",
            "varlen_attention": "packed_attention.varlen_forward",
            "logprobs": "logprobs.forward_triton",
        },
    ),
    "sampler_and_backward": (
        None,
        {
            "sampler": "sampler.sample_triton",
            "varlen_attention": "packed_attention.varlen_backward",
            "logprobs": "logprobs.backward_triton",
            "foreach_gradients": "accumulate.add_together",
        },
    ),
    "prefill_and_dependent_paths": (
        None,
        {
            "prefill_attention": "prefill_attention.attend_triton",
            "cascade_attention": "decode_attention.attend_triton",
            "sampler_candidates": "sampler.sample_triton",
            "kept_logits": "logprobs.backward_triton",
        },
    ),
    "latent_attention": ("deepseek_v3", {"latent_attention": "latent_attention.attend_triton"}),
    "expert_product": ("qwen3_moe", {"experts": "experts.multiply_triton"}),
    "expert_gradient": ("qwen3_moe", {"experts": "experts.weight_gradient_triton"}),
    "gated_delta_step": ("qwen3_5_text", {"gated_delta_step": "delta_step.step_triton"}),
}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("fault", KERNEL_FAULTS)
@pytest.mark.parametrize("case", BROKEN_KERNELS)
def test_broken_kernels_are_replaced(config, train, monkeypatch, caplog, case, fault):
    model_type, targets = BROKEN_KERNELS[case]
    for path, target in targets.items():
        break_kernel(monkeypatch, path, target, fault)
    train(model_type)
    assert_warnings(caplog, **dict.fromkeys(targets, CAUSES[fault]))
    plain_grpo.assert_run_matches(config)
    assert active_paths() == FastPaths()


def swaps_last_rows(sort):
    def call(*args):
        experts, rows, order, offsets = sort(*args)
        # Only the large batch is wrong, where the error is tiny beside the indices.
        if len(order) > 100:
            order[-2:] = order[-2:].flip(0)
        return [experts, rows, order, offsets]

    return call


def wrong_if_gated(multiply):
    return lambda *args: multiply(*args) * (1.1 if args[-1] else 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "fault"),
    [("expert_sort.sort_triton", swaps_last_rows), ("experts.multiply_triton", wrong_if_gated)],
)
def test_the_experts_probes_find_a_wrong_order_and_a_wrong_gate(monkeypatch, caplog, target, fault):
    model = tiny.model("qwen3_moe", **architectures.RECENT["qwen3_moe"]).to(tiny.DEVICE)
    break_kernel(monkeypatch, "experts", target, fault)
    rollout = build_rollout(RolloutConfig(compile=False), model)
    batch = rollout.generate(tiny.request(tiny.prompts(3)), SamplingConfig(2))
    assert_warnings(caplog, experts="its results differ from PyTorch's")
    tiny.assert_plain_logprobs(model, batch)


def assert_bf16_run_matches(config, history, tolerance):
    (metrics,) = history
    _, [(_loss, expected_grad_norm)] = plain_grpo.replay(config)
    assert metrics["logprob_gap"] < 0.05
    assert metrics["grad_norm"] == pytest.approx(expected_grad_norm, rel=tolerance)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "target", "fault"),
    [
        ("flash_attention", "flash_forward", raises_error),
        ("flash_attention", "flash_forward", wrong_numbers),
        ("flash_attention", "flash_backward", wrong_numbers),
        ("prefix_gradients", "sum_copies", wrong_numbers),
    ],
)
def test_a_broken_flash_attention_is_replaced(
    config, train, monkeypatch, caplog, path, target, fault
):
    if tiles.get_card(tiny.DEVICE).capability < 80:
        pytest.skip("this card has no FlashAttention")
    break_kernel(monkeypatch, path, f"packed_attention.{target}", fault)
    config["bf16"] = {"enabled": True}
    history = train()
    assert_warnings(caplog, **{path: CAUSES[fault]})
    assert_bf16_run_matches(config, history, tolerance=0.05)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("delta_scan.scan_triton", too_large),
        ("delta_scan.scan_backward_triton", wrong_numbers),
    ],
)
def test_a_broken_gated_delta_kernel_is_replaced(config, train, monkeypatch, caplog, target, fault):
    break_kernel(monkeypatch, "gated_delta_chunks", target, fault)
    train("qwen3_5_text")
    assert_warnings(caplog, gated_delta_chunks=CAUSES[fault])
    plain_grpo.assert_run_matches(config)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("fault", KERNEL_FAULTS)
@pytest.mark.parametrize(
    ("reward", "target"),
    [("last_number", "last_number.match_triton"), ("contains", "text_match.match_text_triton")],
)
def test_a_broken_reward_kernel_is_replaced(config, monkeypatch, caplog, reward, target, fault):
    break_kernel(monkeypatch, "reward_kernels", target, fault)
    config["rl"] |= {
        "steps": 1,
        "data": {},
        "reward": reward,
        "compile": False,
        "rollout": {"engine": "stub", "options": {"replies": "a 12"}},
    }
    rows = [{"prompt": "1=", "answer": answer} for answer in ("12", "7", "8")]
    (metrics,) = Trainer(config, data=rows).train()
    assert_warnings(caplog, reward_kernels=CAUSES[fault])
    assert metrics["reward/mean"] == pytest.approx(1 / 3)


def test_broken_cpu_kernels_are_replaced(config, train, monkeypatch, caplog):
    targets = {
        "decode_attention": "decode_attention.attend_native",
        "cpu_linear": "linear.linear_native",
        "gated_delta_step": "delta_step.step_native",
        "varlen_attention": "cpu_attention.attend_native",
        "prefill_attention": "prefill_attention.attend_native",
        "logprobs": "logprobs.backward_native",
        "sampler": "sampler.compute_weights_native",
        "cpu_norm": "rms_norm.forward_native",
    }
    for path, target in targets.items():
        break_kernel(monkeypatch, path, target, wrong_numbers)
    # This model has both attention and gated delta layers.
    train("qwen3_5_text")
    assert_warnings(caplog, **dict.fromkeys(targets, "differ"))
    plain_grpo.assert_run_matches(config)


@pytest.mark.parametrize("fault", [wrong_numbers, raises_error])
def test_broken_fused_projections_are_replaced(config, train, monkeypatch, caplog, fault):
    monkeypatch.setattr(fused_linear, "_forward_fused", fault(fused_linear._forward_fused))
    # ZeRO-2's flat buffer makes the projections adjacent.
    config["zero_optimization"]["stage"] = 2
    train()
    assert_warnings(caplog, fused_projections=CAUSES[fault])
    plain_grpo.assert_run_matches(config)


def loses_contents(map_pages):
    def map_afresh(pages, size):
        map_pages(pages, size)
        if size > 1 << 22:
            pages.unmap()
            map_pages(pages, size)

    return map_afresh


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(raises_error, "ptxas"), pytest.param(loses_contents, "differ", marks=pytest.mark.simulated)],
)
@pytest.mark.parametrize("model_type", [None, "gpt_oss"])
def test_a_run_without_the_arena_frees_its_cache(
    config, train, monkeypatch, caplog, model_type, fault, cause
):
    monkeypatch.setattr(arena._CudaPages, "map", fault(arena._CudaPages.map))
    forget_probes("arena")
    allocated = []

    class RecordMemory(Callback):
        def on_step(self, state):
            allocated.append(torch.cuda.memory_allocated())

    allocated_before = torch.cuda.memory_allocated()
    # With replies this long, the sliding windows use ring buffers.
    config["rl"]["sampling"]["max_new_tokens"] = 10
    rollout = {"compile": False, "kv_cache_tokens": 1 << 18}
    train(model_type, [RecordMemory()], steps=2, rollout=rollout)
    assert_warnings(caplog, arena=cause)
    plain_grpo.assert_run_matches(config)
    assert len(allocated) == 2
    # The cache takes twice this much.
    assert max(allocated) - allocated_before < 1 << 25


def replay_nothing_after_a_flip(monkeypatch):
    """Makes the graphs behave as if they wrote to memory that has moved."""
    release = decode.Decoder.release

    def release_and_break_graphs(decoder):
        release(decoder)
        for size, (batch, _replay) in decoder._captured.items():
            decoder._captured[size] = (batch, lambda: None)

    monkeypatch.setattr(decode.Decoder, "release", release_and_break_graphs)


def fail_to_capture(monkeypatch):
    monkeypatch.setattr(graphs.GraphRecorder, "capture", raises_error(None))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("break_graphs", "cause"), [(replay_nothing_after_a_flip, "differ"), (fail_to_capture, "ptxas")]
)
def test_broken_graphs_are_replaced(config, train, monkeypatch, caplog, break_graphs, cause):
    break_graphs(monkeypatch)
    train(steps=2)
    assert_warnings(caplog, cuda_graphs=cause)
    plain_grpo.assert_run_matches(config)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_engine_is_tested_again_when_windows_become_ring_buffers(
    config, train, monkeypatch, caplog
):
    capture = graphs.GraphRecorder.capture

    def fail_with_ring_buffers(recorder, step):
        batch = step.__self__
        for module in batch.model.modules():
            layer_state = getattr(module, "layer_state", None)
            if getattr(layer_state, "ring_buffer", None) is not None:
                raise RuntimeError("ptxas has failed")
        return capture(recorder, step)

    monkeypatch.setattr(graphs.GraphRecorder, "capture", fail_with_ring_buffers)
    config["rl"]["sampling"]["max_new_tokens"] = 10
    train("gpt_oss")
    assert_warnings(caplog, cuda_graphs="ptxas")
    plain_grpo.assert_run_matches(config)


@pytest.mark.gpu
@pytest.mark.slow
def test_broken_overlapped_bursts_are_replaced(config, train, monkeypatch, caplog):
    start = decode.Decoder.start

    def start_with_wrong_tokens(decoder, sequences):
        is_overlapped = any(each.device_length > each.completion.num_tokens for each in sequences)
        if is_overlapped:
            batch, _replay = decoder._current
            batch.sampler.token.fill_(3)
        return start(decoder, sequences)

    monkeypatch.setattr(decode.Decoder, "start", start_with_wrong_tokens)
    config["rl"]["sampling"]["max_new_tokens"] = 12
    train(steps=2)
    assert_warnings(caplog, overlapped_bursts="differ")
    plain_grpo.assert_run_matches(config)


def get_compiled_path(layer):
    """Returns the path to which a decoder layer's current forward pass belongs."""
    layout = layer.self_attn.layer_state.context.layout
    if hasattr(layout, "kv_starts"):
        return "compiled_decode"
    if layout.slot_mapping is None:
        return "compiled_training"
    return "compiled_prefill"


@pytest.mark.parametrize(
    "faults",
    [
        {"compiled_training": raises_error, "compiled_decode": raises_error},
        {"compiled_training": wrong_offset, "compiled_decode": wrong_offset},
        {"compiled_training": wrong_gradients, "compiled_prefill": wrong_offset},
        {"compiled_prefill": raises_error},
    ],
)
def test_a_broken_compiler_is_replaced(config, train, monkeypatch, caplog, faults):
    def compile_wrongly(forward, **_):
        def call(*args, **kwargs):
            fault = faults.get(get_compiled_path(forward.__self__))
            is_eager = torch._dynamo.eval_frame._stance.stance == "force_eager"
            if fault is None or is_eager:
                return forward(*args, **kwargs)
            return fault(forward)(*args, **kwargs)

        return call

    monkeypatch.setattr(torch, "compile", compile_wrongly)
    train(compile=True, rollout={"compile": True})
    assert_warnings(caplog, **{path: CAUSES[fault] for path, fault in faults.items()})
    plain_grpo.assert_run_matches(config)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_kernel_that_passes_its_probe_but_fails_in_the_engine_is_replaced(
    config, train, monkeypatch, caplog
):
    def wrong_on_large_caches(attend):
        return lambda q, cache, *rest: attend(q, cache, *rest) + (len(cache) > 1000)

    target = "prefill_attention.attend_triton"
    break_kernel(monkeypatch, "prefill_attention", target, wrong_on_large_caches)
    train()
    assert_warnings(caplog, prefill_attention="differ from a plain pass's")
    plain_grpo.assert_run_matches(config)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_run_with_every_switch_off_launches_no_kernel_of_ours(config, train, monkeypatch, caplog):
    for _, targets in BROKEN_KERNELS.values():
        for target in targets.values():
            monkeypatch.setattr(f"deepspeed_rl.kernels.{target}", raises_error(None))
    train("qwen3_5_moe_text", steps=2, fast_paths=dict.fromkeys(vars(FastPaths()), False))
    assert_warnings(caplog)
    plain_grpo.assert_run_matches(config)


@pytest.mark.gpu
@pytest.mark.slow
def test_each_engine_keeps_its_own_paths(caplog):
    model = tiny.model().to(tiny.DEVICE)
    settings = {"use_graph_capture": True, "compile": False, "kv_cache_tokens": 512}
    fast = build_rollout(RolloutConfig(**settings), model)
    slow = build_rollout(RolloutConfig(**settings, fast_paths=FastPaths(sampler=False)), model)
    request = tiny.request(tiny.prompts(3, 9), device=tiny.DEVICE)
    sampling = SamplingConfig(5, n_samples_per_prompt=6, seed=1)

    slow_batch = slow.generate(request, sampling)
    fast_batch = fast.generate(request, sampling)

    assert slow_batch.input_ids.equal(fast_batch.input_ids)
    assert_warnings(caplog)
    assert fast._runner.decoder._captured
    assert not slow._runner.decoder._captured


def test_exactly_the_broken_paths_are_found():
    names = ["a", "b", "c", "d"]

    def trial(broken, disabled):
        """Fails with the name of the first broken path that is on."""
        return min(set(broken) - set(disabled), default=None)

    for count in range(len(names) + 1):
        for broken in itertools.combinations(names, count):
            found = find_broken_paths(names, functools.partial(trial, broken))
            assert found == {name: name for name in broken}


@pytest.mark.gpu
def test_a_kernel_that_leaves_the_gpu_unusable_is_named_with_its_switch(train, monkeypatch):
    def accesses_illegal_memory(_function):
        def fail(*_, **__):
            monkeypatch.setattr(torch.cuda, "synchronize", raises_error(None))
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        return fail

    target = "packed_attention.varlen_forward"
    break_kernel(monkeypatch, "varlen_attention", target, accesses_illegal_memory)
    message = r"left the GPU unusable.*rl\.fast_paths\.varlen_attention"
    with pytest.raises(InputError, match=message):
        train()


def test_tiles_shrink_until_the_compiler_accepts_them(monkeypatch):
    monkeypatch.setattr(tiles, "get_card", lambda _: tiles.Card(86, 82, 101376))
    tried = []

    def launch(candidate):
        tried.append(candidate)
        if candidate.rows > 32:
            raise OutOfResources(1, 0, "shared memory")

    preferred = tiles.Tiles(rows=128, columns=64, depth=128, stages=3)
    operands = tiles.Operands(held=1, streamed_columns=2)
    tiles.launch_fitted(launch, preferred, operands, torch.empty(0).half())
    # Three stages would take (128 + 3 * 2 * 64) * 128 * 2 = 131,072 bytes, so they are not tried.
    assert tried == [(128, 64, 128, 2), (64, 64, 128, 2), (64, 32, 128, 2), (32, 32, 128, 2)]


def test_a_first_gap_far_beyond_rounding_stops_the_run_before_the_weights_change(
    config, monkeypatch, tokenizer
):
    forward = logprobs.forward_torch

    def lower_logprobs(*args):
        token_logprobs, entropy, lse = forward(*args)
        return token_logprobs - 0.25, entropy, lse

    monkeypatch.setattr(logprobs, "forward_torch", lower_logprobs)
    config["rl"]["fast_paths"] = {"logprobs": False}
    model = plain_grpo.load(config["rl"]["model"])
    message = r"differ from the trainer's by 0.25 a token.*rl.max_logprob_gap from 0.05"
    with pytest.raises(InputError, match=message):
        Trainer(config, model=model, tokenizer=tokenizer).train()
    original = plain_grpo.load(config["rl"]["model"])
    torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)

    config["rl"]["max_logprob_gap"] = 0.3
    assert len(Trainer(config).train()) == 3


@pytest.fixture
def run_check(monkeypatch, capsys):
    """Returns a function that runs `--check` in this process, and gives its status and output."""
    # The command line takes over the package's logger, which these patches then restore.
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "level", logger.level)
    monkeypatch.setattr(logger, "propagate", True)

    def run():
        status = 0
        try:
            main(["--check"])
        except SystemExit as error:
            status = error.code
        return status, capsys.readouterr().out

    return run


@pytest.mark.slow
def test_check_on_a_cpu():
    result = tiny.run("python", "train.py", "--check")
    tiny.assert_succeeded(result)
    for expected in str(torch.__version__), "extra lora", "g++":
        assert expected in result.stdout
    assert "Verdict: this machine trains on its CPU" in result.stdout


@pytest.mark.slow
def test_check_on_two_ranks():
    output = ranks.succeed(ranks.Ranks(2, ranks.command_line, "--check"))
    assert output.count("Verdict: this machine trains") == 1
    assert "Traceback" not in output


@pytest.mark.gpu
@pytest.mark.slow
def test_check_names_a_broken_kernel_and_tests_all_others(monkeypatch, run_check):
    break_kernel(monkeypatch, "experts", "experts.multiply_triton", too_large)
    status, output = run_check()
    assert not status
    assert "trains, but with slower fallbacks" in output

    lines = [line for line in output.splitlines() if line.endswith(("  passed", "  FAILED"))]
    results = dict(line.split() for line in lines)
    assert results.pop("experts") == "FAILED"
    assert set(results.values()) == {"passed"}
    # Whether FlashAttention is tested depends on the machine.
    optional = {"experts", "cpu_linear", "cpu_norm", "flash_attention", "prefix_gradients"}
    assert results.keys() >= fallbacks.FAST_PATHS.keys() - optional


def test_check_says_what_to_install(monkeypatch, run_check):
    problems = [Problem("There is no gcc", "Install gcc")]
    monkeypatch.setattr("deepspeed_rl.check.find_problems", lambda: problems)
    status, output = run_check()
    assert status == 1
    assert output.endswith("cannot train yet.\n- There is no gcc. Install gcc.\n")
