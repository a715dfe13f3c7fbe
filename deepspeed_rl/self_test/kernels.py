"""Lists the probes of the kernels that a model will use, at its own sizes.

The probes for experts, gated delta layers and latent attention are imported only for a model that
has such layers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from deepspeed_rl.kernels import cpu_attention, native
from deepspeed_rl.kernels.logprobs import LogitTransform, can_run_native
from deepspeed_rl.kernels.packed_attention import flash_can_run
from deepspeed_rl.model.forward import get_logit_transform
from deepspeed_rl.model.spec import CONV, RECURRENT, AttentionShape, ModelSpec
from deepspeed_rl.model.structure import list_expert_shapes
from deepspeed_rl.self_test.attention import (
    run_decode_attention,
    run_packed_attention,
    run_prefill_attention,
)
from deepspeed_rl.self_test.cpu_layers import run_large_linear, run_linear, run_norm
from deepspeed_rl.self_test.probe import Probe
from deepspeed_rl.self_test.vocabulary import run_logprobs, run_sampler

if TYPE_CHECKING:
    from deepspeed_rl.self_test.gated_delta import GatedDeltaShape


def _list_attention_shapes(spec: ModelSpec) -> list[AttentionShape]:
    """Returns each shape once. Whose keys a layer reads makes no difference to a kernel."""
    shapes = [shape._replace(kv_source=None) for shape in spec.attention.values()]
    return list(dict.fromkeys(shapes))


def _list_gated_delta_shapes(model: PreTrainedModel, spec: ModelSpec) -> set[GatedDeltaShape]:
    shapes = set()
    for name, mixer in spec.mixers.items():
        if not mixer.trains_on_prefix_tree:
            continue
        from deepspeed_rl.self_test.gated_delta import GatedDeltaShape

        module = model.get_submodule(name)
        (_channels, taps), _dtype = mixer.states[CONV]
        if mixer.gated_delta_states:
            key_heads = module.key_dim // module.head_k_dim
            (heads, key_dim, value_dim), _dtype = mixer.gated_delta_states[RECURRENT]
        else:
            key_heads = module.n_groups
            (heads, value_dim, key_dim), _dtype = mixer.states[RECURRENT]
        shapes.add(GatedDeltaShape(key_heads, heads, key_dim, value_dim, taps, not mixer.is_mamba2))
    return shapes


def _list_native_attention_shapes(spec: ModelSpec) -> Iterator[AttentionShape]:
    for shape in _list_attention_shapes(spec):
        q = torch.empty(0, dtype=shape.dtype, device="cpu")
        if cpu_attention.can_attend(q, shape.has_sinks, shape.softcap):
            yield shape


def _list_cpu_pass_probes(
    model: PreTrainedModel, spec: ModelSpec, with_gradients: bool
) -> Iterator[Probe]:
    if native.can_run_in_fp32(torch.empty(0, dtype=model.dtype, device="cpu")):
        arguments = (spec.hidden_size, with_gradients)
        yield Probe("cpu_linear", run_large_linear, arguments, model.dtype)
        yield Probe("cpu_norm", run_norm, arguments, model.dtype)
    if not spec.can_pack:
        return
    for shape in _list_native_attention_shapes(spec):
        yield Probe("varlen_attention", run_packed_attention, (shape, with_gradients), shape.dtype)


def list_packed_probes(
    model: PreTrainedModel, spec: ModelSpec, device: torch.device, with_gradients: bool
) -> Iterator[Probe]:
    """Yields the probes for a packed forward pass, as in training or in scoring given tokens."""
    if device.type == "cpu":
        yield from _list_cpu_pass_probes(model, spec, with_gradients)
    if device.type != "cuda" or not spec.can_pack:
        return
    for shape in _list_attention_shapes(spec):
        arguments = (shape, with_gradients)
        q = torch.empty(0, shape.heads, shape.head_dim, dtype=shape.dtype, device=device)
        if flash_can_run(q, shape.has_sinks, shape.softcap):
            dependent = "prefix_gradients" if with_gradients else None
            yield Probe("flash_attention", run_packed_attention, arguments, shape.dtype, dependent)
        yield Probe("varlen_attention", run_packed_attention, arguments, shape.dtype)

    for expert_shape in list_expert_shapes(model):
        from deepspeed_rl.self_test.experts import run_experts, run_sort

        yield Probe("experts", run_sort, (), model.dtype)
        yield Probe("experts", run_experts, (*expert_shape, with_gradients), model.dtype)

    for delta_shape in _list_gated_delta_shapes(model, spec):
        from deepspeed_rl.self_test.gated_delta import create_chunk_probe

        yield create_chunk_probe(delta_shape, model.dtype, with_gradients)


def list_logprob_probes(
    model: PreTrainedModel,
    spec: ModelSpec,
    device: torch.device,
    fp32_head: bool,
    with_gradients: bool,
) -> Iterator[Probe]:
    transform = get_logit_transform(model)
    weight = torch.empty(0, dtype=model.dtype, device=device)
    if not spec.can_pack or not (weight.is_cuda or can_run_native(weight, transform)):
        return
    arguments = (spec.vocab_size, transform, with_gradients)
    dtype = torch.float32 if fp32_head else model.dtype
    dependent_path = "kept_logits" if with_gradients else None
    yield Probe("logprobs", run_logprobs, arguments, dtype, dependent_path)


def list_mask_probes(
    model: PreTrainedModel, spec: ModelSpec, device: torch.device, fp32_head: bool
) -> Iterator[Probe]:
    """Yields the probe of the log-probabilities within sampling masks. A CPU has no such kernel."""
    if spec.can_pack and device.type == "cuda":
        from deepspeed_rl.self_test.sampling_mask import run_masked_logprobs

        arguments = (spec.vocab_size, get_logit_transform(model))
        dtype = torch.float32 if fp32_head else model.dtype
        yield Probe("logprobs", run_masked_logprobs, arguments, dtype, "sampler_candidates")


def _list_gpu_attention_probes(shape: AttentionShape) -> Iterator[Probe]:
    if shape.latent:
        from deepspeed_rl.self_test.latent_attention import run_latent_attention

        arguments = (shape.heads, *shape.latent)
        yield Probe("latent_attention", run_latent_attention, arguments, shape.dtype)
        return
    cascade = None if shape.window else "cascade_attention"
    yield Probe("decode_attention", run_decode_attention, (shape, True), shape.dtype, cascade)
    yield Probe("prefill_attention", run_prefill_attention, (shape,), shape.dtype)


def _list_generation_probes(model: PreTrainedModel, spec: ModelSpec) -> Iterator[Probe]:
    """Yields the probes for prefill and decoding: Triton's kernels on a GPU, and C++ on a CPU."""
    is_gpu = model.device.type == "cuda"
    if not is_gpu and not native.can_run(torch.empty(0, dtype=model.dtype)):
        return
    for shape in _list_attention_shapes(spec):
        if is_gpu:
            yield from _list_gpu_attention_probes(shape)
        elif not shape.latent:
            yield Probe("decode_attention", run_decode_attention, (shape, False), shape.dtype)

    for delta_shape in _list_gated_delta_shapes(model, spec):
        from deepspeed_rl.self_test.gated_delta import create_step_probe

        if delta_shape.is_delta:
            yield create_step_probe(delta_shape, model.dtype)

    if not is_gpu:
        yield Probe("cpu_linear", run_linear, (spec.hidden_size,), model.dtype)
        for shape in _list_native_attention_shapes(spec):
            yield Probe("prefill_attention", run_prefill_attention, (shape,), shape.dtype)


def list_sampler_probes(
    vocab_size: int,
    max_bans: int,
    device: torch.device,
    dtype: torch.dtype,
    mask_width: int | None = None,
) -> Iterator[Probe]:
    """`max_bans` is the most ids that one row can have banned, and `dtype` is the logits'."""
    if device.type == "cuda":
        yield Probe("sampler", run_sampler, (vocab_size, max_bans), dtype, "sampler_candidates")
        if mask_width:
            from deepspeed_rl.self_test.sampling_mask import run_recorder

            yield Probe("sampler", run_recorder, (vocab_size, max_bans, mask_width), dtype)
    elif native.can_run_in_fp32(torch.empty(0, dtype=dtype, device=device)):
        yield Probe("sampler", run_sampler, (vocab_size, max_bans), dtype)


def list_engine_probes(
    model: PreTrainedModel,
    spec: ModelSpec,
    fp32_head: bool,
    max_bans: int,
    mask_width: int | None = None,
) -> list[Probe]:
    """Returns the probes of all kernels that the hybrid engine uses for this model."""
    has_fp32_logits = fp32_head or get_logit_transform(model) != LogitTransform()
    logits_dtype = torch.float32 if has_fp32_logits else model.dtype
    return [
        *list_packed_probes(model, spec, model.device, with_gradients=False),
        *list_logprob_probes(model, spec, model.device, fp32_head, with_gradients=False),
        *_list_generation_probes(model, spec),
        *list_sampler_probes(spec.vocab_size, max_bans, model.device, logits_dtype, mask_width),
    ]


def list_typical_layer_probes(device: torch.device, dtype: torch.dtype) -> Iterator[Probe]:
    """Yields probes at typical sizes for the layers that `--check`'s dense model lacks."""
    from deepspeed_rl.self_test import experts, gated_delta, latent_attention

    delta_shape = gated_delta.GatedDeltaShape(
        key_heads=2, heads=4, key_dim=128, value_dim=128, taps=4
    )
    yield gated_delta.create_step_probe(delta_shape, dtype)
    if device.type != "cuda":
        return
    yield Probe("experts", experts.run_sort, (), dtype)
    yield Probe("experts", experts.run_experts, (256, 512, False, True, True), dtype)
    yield Probe("latent_attention", latent_attention.run_latent_attention, (16, 512, 576), dtype)
    yield gated_delta.create_chunk_probe(delta_shape, dtype, with_gradients=True)
