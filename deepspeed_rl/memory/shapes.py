"""The sizes of a model's weights and activations, from its config alone."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from deepspeed_rl.distributed import zero
from deepspeed_rl.model.inference_model import find_language_model, replicate
from deepspeed_rl.model.inspect.tracing import trace_model
from deepspeed_rl.model.io.hub_kernels import refuse_hub_kernels
from deepspeed_rl.model.io.loading import TRUSTED_MODELS, get_auto_model_class, load_config
from deepspeed_rl.model.spec import CONV, RECURRENT, LayerSpec, Mixer, ModelSpec, describe_model
from deepspeed_rl.model.structure import count_active_experts, find_fused_experts

FP32 = 4
BLOCKS_PER_LAYER = 2  # attention or a mixer, and a feed-forward
# Beyond what a compiled norm keeps, an eager one keeps its input in fp32 and its normalized form.
EAGER_NORM_COPIES = 3
SCAN_COPIES = 20  # of its inputs in fp32, which the gated delta rule's PyTorch code holds


class LayerActivations(NamedTuple):
    """How many elements a decoder layer keeps of each token for the backward pass."""

    compiled: int
    eager: int


class ModelShapes(NamedTuple):
    skeleton: PreTrainedModel  # on the meta device, unless the user has passed the model
    spec: ModelSpec
    activations: list[LayerActivations]
    largest_parameter: int  # weights
    largest_layer: int  # weights

    @property
    def head_weights(self) -> int:
        return self.spec.vocab_size * self.spec.hidden_size

    def mixer_bytes(
        self, tokens: int, number_bytes: int, has_delta_kernels: bool, is_prefill: bool = False
    ) -> int:
        """Returns the most that a recurrent layer holds at once, in a pass of so many tokens."""
        if not self.spec.mixers:
            return 0
        from deepspeed_rl.kernels import delta_chunks, delta_scan
        from deepspeed_rl.model.layers import ssm

        sizes = []
        for mixer in self.spec.mixers.values():
            if mixer.is_mamba2 and has_delta_kernels and not is_prefill:
                (heads, value_dim, key_dim), _ = mixer.states[RECURRENT]
                size = _count_scan_widening(mixer) * number_bytes
                scan_bytes = delta_scan.count_token_bytes((heads, key_dim, value_dim), size)
                # Each head has gradients of its own for the keys and queries that all share.
                sizes.append(tokens * (scan_bytes + 2 * heads * key_dim * size))
            elif not mixer.gated_delta_states:
                state = sum(torch.Size(shape).numel() for shape, _ in mixer.states.values())
                sizes.append(min(tokens, ssm.MAX_BATCH_TOKENS) * state * FP32)
            elif has_delta_kernels:
                state_shape, _ = mixer.gated_delta_states[RECURRENT]
                sizes.append(tokens * delta_scan.count_token_bytes(state_shape, number_bytes))
            else:
                (_, channels), _ = mixer.gated_delta_states[CONV]
                sizes.append(
                    min(tokens, delta_chunks.MAX_BATCH_TOKENS) * SCAN_COPIES * channels * FP32
                )
        return max(sizes)


def _count_scan_widening(mixer: Mixer) -> int:
    """Returns how many of the model's numbers take the room of one in Mamba-2's recurrence."""
    from deepspeed_rl.kernels.delta_mixer import choose_scan_dtype

    _, dtype = mixer.states[CONV]
    return choose_scan_dtype(dtype, is_delta=False).itemsize // dtype.itemsize


def find_shapes(source: Any, dtype: torch.dtype, with_tower: bool = False) -> ModelShapes:
    """`source` is a model's name or folder, or the model."""
    model = _build_skeleton(source, with_tower)
    spec = describe_model(model)
    # If the model's code needs real values, the estimate from its weights stands.
    with contextlib.suppress(Exception):
        on_meta = replicate(
            model,
            "eager",
            lambda p: torch.empty(zero.get_full_shape(p), dtype=dtype, device="meta"),
        )
        spec = trace_model(on_meta.to("meta"), spec)
    modules = [model.get_submodule(layer.name) for layer in spec.layers]
    return ModelShapes(
        skeleton=model,
        spec=spec,
        activations=[_count_activations(model, layer, spec.hidden_size) for layer in spec.layers],
        largest_parameter=max(
            zero.get_full_shape(parameter).numel() for parameter in model.parameters()
        ),
        largest_layer=max(
            sum(zero.get_full_shape(p).numel() for p in module.parameters()) for module in modules
        ),
    )


def _build_skeleton(source: Any, with_tower: bool) -> PreTrainedModel:
    if not isinstance(source, str):
        return find_language_model(source)
    with torch.device("meta"), refuse_hub_kernels():
        config = load_config(source)
        return find_language_model(
            get_auto_model_class(config, with_tower).from_config(
                config, trust_remote_code=source in TRUSTED_MODELS
            )
        )


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _count_activations(model: PreTrainedModel, layer: LayerSpec, width: int) -> LayerActivations:
    """The compiler keeps what matmuls and attention read or write, and recomputes the rest."""
    module = model.get_submodule(layer.name)
    norms = sum(map(_is_norm, module.children()))
    # Each block's input is kept, and each norm's.
    stream = (BLOCKS_PER_LAYER + max(norms, BLOCKS_PER_LAYER)) * width
    inner = 0
    normalized = 0
    widened = 0
    for name, block in module.named_children():
        mixer = layer.mixers.get(f"{layer.name}.{name}")
        if mixer and not mixer.trains_on_prefix_tree:  # it is computed again from its input
            continue
        written, read = _count_inner_sides(block, width)
        inner += written + read
        if mixer and mixer.is_mamba2:
            # The recurrence's inputs and outputs are kept in its own dtype.
            (channels, _), _ = mixer.states[CONV]
            widened += (_count_scan_widening(mixer) - 1) * (channels + read)
        if any(map(_is_norm, block.modules())) and written:
            # Queries and keys are kept both before and after their norm.
            normalized += written - layer.kv_numel // 2
    if not inner and not layer.mixers:  # Its matmuls are not inside submodules.
        return LayerActivations(layer.activations, layer.activations)
    return LayerActivations(
        stream + inner + normalized + widened,
        layer.activations + EAGER_NORM_COPIES * normalized + widened,
    )


def _count_inner_sides(block: nn.Module, width: int) -> tuple[int, int]:
    """Returns the elements per token that the block's matmuls write, and its last ones read."""
    top_k = count_active_experts(block)
    experts = find_fused_experts(block)
    written = 0
    read = len(experts) * top_k * width  # each chosen expert's result is weighted
    matrices = [
        (name, zero.get_full_shape(p))
        for name, p in block.named_parameters()
        if "lora_" not in name
    ]
    matrices = [(name, shape) for name, shape in matrices if len(shape) > 1 and "conv" not in name]
    for index, (name, shape) in enumerate(matrices):
        copies = top_k if "experts" in name.split(".") else 1
        rows, columns = shape[-2:]
        side = rows + columns
        if width in (rows, columns):
            side -= width
        is_last = index == len(matrices) - 1 or any(
            part in name for part in ("o_proj", "out_proj", "down_proj")
        )
        if is_last:
            read += copies * side
        else:
            written += copies * side
    return written, read
