"""The self-test of a model that a run trains, or uses as its reference or teacher."""

import torch
from transformers import PreTrainedModel

from deepspeed_rl.config.settings import Settings
from deepspeed_rl.distributed import zero
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.self_test.accumulate import run_accumulation
from deepspeed_rl.self_test.arena import ARENA_PROBE
from deepspeed_rl.self_test.compiled_training import verify_compiled_training
from deepspeed_rl.self_test.kernels import list_logprob_probes, list_mask_probes, list_packed_probes
from deepspeed_rl.self_test.probe import Probe, run_probes


def verify_training_kernels(
    model: PreTrainedModel,
    spec: ModelSpec,
    device: torch.device,
    fp32_head: bool,
    with_gradients: bool,
) -> None:
    """Tests the kernels of a packed pass. One that fails is off until `use_paths` ends."""
    if device.type == "cuda":
        # Saving a model gathers its weights into an arena.
        run_probes([ARENA_PROBE], device)
        if with_gradients:
            run_probes([Probe("foreach_gradients", run_accumulation, (), model.dtype)], device)
    run_probes(list_packed_probes(model, spec, device, with_gradients), device)
    run_probes(list_logprob_probes(model, spec, device, fp32_head, with_gradients), device)


def verify_training(
    model: PreTrainedModel,
    spec: ModelSpec,
    device: torch.device,
    rl: Settings,
    replays_routing: bool,
) -> bool:
    """Tests the model's kernels, and returns whether its layers should be compiled.

    All ranks must call it, before DeepSpeed wraps the model.
    """
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    verify_training_kernels(model, spec, device, rl.fp32_head, is_trained)
    if rl.sampling_mask_width and is_trained:
        run_probes(list_mask_probes(model, spec, device, rl.fp32_head), device)
    wants_compiling = device.type == "cuda" if rl.compile is None else rl.compile
    if not wants_compiling or not spec.can_pack:
        return False
    if model.device != device or any(map(zero.is_sharded, model.parameters())):
        # The comparison needs whole weights on the device, so it runs on a small stand-in model.
        from deepspeed_rl.model.io.sharded_loading import build_probe_model

        trainable = {
            name for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        model = build_probe_model(model, device)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trainable)
    return verify_compiled_training(model, spec, replays_routing)
