"""Decides whether a model can run on packed tokens, by comparing that with its plain forward.

This takes the place of a list of supported architectures.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_rl.compat.transformers import without_package_kernels
from deepspeed_rl.config.fast_paths import NO_FAST_PATHS
from deepspeed_rl.errors import InputError, first_line, warn_once
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.kernels.selection import use_paths
from deepspeed_rl.model.attention import PACKED_ATTENTION, choose_stock_attention
from deepspeed_rl.model.forward import compute_hidden_states, compute_logits, compute_plain_logits
from deepspeed_rl.model.inference_model import replicate
from deepspeed_rl.model.inspect.package_kernels import check_package_kernels
from deepspeed_rl.model.inspect.precision import (
    compute_relative_error,
    exact_matmuls,
    upcast_to_fp32,
)
from deepspeed_rl.model.inspect.tracing import UnsupportedModel, trace_model
from deepspeed_rl.model.io.quantization import is_packed_layer
from deepspeed_rl.model.layouts import DecodeLayout, Ints, PackedInputs, pack_chunks, share_prefixes
from deepspeed_rl.model.limits import get_context_length
from deepspeed_rl.model.patching import attach_caches, patch_model
from deepspeed_rl.model.spec import ModelSpec, describe_model

if TYPE_CHECKING:
    from deepspeed_rl.multimodal.image_reader import ImageReader

# Rounding can explain these relative errors in the logits, in fp32 and in 16 bits.
FP32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.1
_SHORT_WINDOW = 5
_SPEC_ATTRIBUTE = "verified_spec"
_UNTRACKED_STATE_REASON = (
    "some of its layers carry state from token to token, outside attention and transformers' cache"
)


def verify_model(model: PreTrainedModel) -> ModelSpec:
    """Returns the complete spec of a model, whose weights must not be partitioned.

    If the model cannot run on packed tokens, the spec's `unsupported_reason` says why.
    """
    spec = describe_model(model)

    def trace_and_compare() -> None:
        nonlocal spec
        _check_head_and_config(model)
        replicate_in_fp32(model, "eager")
        spec = trace_model(model, spec)
        _compare_with_plain_forward(model, spec)

    reason = _run_check(trace_and_compare)
    if reason and any(mixer.trains_on_prefix_tree for mixer in spec.mixers.values()):
        gated_delta_reason = reason
        _turn_off_gated_delta(spec)
        reason = _run_check(lambda: _compare_with_plain_forward(model, spec))
        if not reason:
            warn_once(
                "This model's mixers fall back from the gated delta kernels, "
                f"with which {gated_delta_reason}."
            )
    if reason or not all(mixer.gated_delta_states for mixer in spec.mixers.values()):
        # transformers' own mixers will run.
        check_package_kernels(model)
    return spec._replace(overall_unsupported_reason=reason)


def attach_model_spec(replica: PreTrainedModel, spec: ModelSpec) -> None:
    """Stores a spec on a replica. Its own replicas inherit it, and are not verified again."""
    setattr(replica, _SPEC_ATTRIBUTE, spec)


def get_model_spec(model: PreTrainedModel) -> ModelSpec:
    """Returns the spec that is attached to the model, or else verifies the model."""
    return vars(model).get(_SPEC_ATTRIBUTE) or verify_model(model)


def verify_model_with_images(
    model: PreTrainedModel, spec: ModelSpec, reader: "ImageReader"
) -> ModelSpec:
    """Returns the spec with its `vision`, which says how the model attends within an image.

    Raises InputError unless the packed forward with images matches the plain one.
    """
    from deepspeed_rl.model.image_embeddings import ImageSpan, VisionSpec, merge_image_embeddings
    from deepspeed_rl.multimodal.image_reader import create_blank_image

    images = [
        create_blank_image((64, 96), "red")._replace(key=1 << 40),
        create_blank_image((128, 64), "blue")._replace(key=1 << 50),
    ]
    image_token = reader.processor.image_token
    inputs = reader.build_inputs(images, f"a{image_token}b{image_token}c d")
    prompt = reader.build_prompt(inputs["input_ids"][0].tolist(), images)

    def find_vision() -> None:
        nonlocal spec
        packed, (token_indices,) = share_prefixes([np.array(prompt.token_ids)], model.device)
        spans = [ImageSpan(prompt.images, token_indices, token_indices)]
        errors = []
        with exact_matmuls():
            plain_model = upcast_to_fp32(_replicate_with_short_windows(model, "eager"))
            plain_inputs = {key: value.to(model.device) for key, value in inputs.items()}
            expected = plain_model(**plain_inputs, use_cache=False).logits[0]
            packed_model = upcast_to_fp32(_replicate_for_packing(model, spec))
            for is_bidirectional in (False, True):
                vision = VisionSpec(reader, is_bidirectional)
                packed_with_images = merge_image_embeddings(packed_model, vision, packed, spans)
                error = compute_relative_error(
                    compute_logits(packed_model, packed_with_images), expected
                )
                if error < FP32_TOLERANCE:
                    spec = spec._replace(vision=vision)
                    return
                errors.append(error)
        raise UnsupportedModel(
            f"with images, its packed logits differ from the plain forward's by {min(errors):.2%}"
        )

    reason = spec.unsupported_reason or _run_check(find_vision)
    if reason:
        raise InputError(
            f"This {model.config.model_type} model cannot be trained on images: {reason}."
        )
    return spec


def check_causal(model: PreTrainedModel) -> None:
    """Raises InputError if a token's logits depend on later tokens.

    There is no fallback for such a model, because training would show each token its successors.
    """
    input_ids = torch.tensor([[4, 5, 6, 7, 8, 9], [4, 5, 6, 10, 11, 12]], device=model.device)
    attention = choose_stock_attention(model)
    _check_runs_in_4_bits(model, attention, input_ids)
    try:
        replica = replicate_in_fp32(model, attention)
    except UnsupportedModel:
        is_causal = not _has_gradient_from_later_tokens(model, attention)
    else:
        with exact_matmuls():
            first, second = compute_plain_logits(replica, input_ids)[:, :3]
        is_causal = compute_relative_error(first, second) < FP32_TOLERANCE
    if not is_causal:
        raise InputError(
            f"This {model.config.model_type} model sees later tokens. "
            "Choose a causal language model."
        )


def _check_runs_in_4_bits(model: PreTrainedModel, attention: str, input_ids: Tensor) -> None:
    """Some models, such as Mamba, read a linear layer's weight instead of calling the layer."""
    if not any(map(is_packed_layer, model.modules())):
        return
    try:
        with exact_matmuls():
            compute_plain_logits(replicate(model, attention), input_ids)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"transformers cannot run this {model.config.model_type} model in 4 bits: "
            f"{first_line(error).rstrip('.')}. Use it without quantization."
        ) from error


def _has_gradient_from_later_tokens(model: PreTrainedModel, attention: str) -> bool:
    """A gradient is either exactly zero or not, however coarse the dtype is."""
    with torch.inference_mode(False), torch.enable_grad(), without_package_kernels():
        replica = replicate(model, attention, Tensor.detach)
        embeddings = _track_embeddings(replica)
        logits = compute_plain_logits(replica, torch.arange(4, 10, device=model.device)[None])
        (gradient,) = torch.autograd.grad(logits[0, :3].float().square().mean(), embeddings[0])
    return bool(gradient.flatten(0, -2)[3:].nan_to_num().any())


def _track_embeddings(replica: PreTrainedModel) -> list[Tensor]:
    """Returns a list to which each pass adds its embeddings, as a leaf that takes a gradient."""
    embeddings = []

    def track(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    replica.get_input_embeddings().register_forward_hook(track)
    return embeddings


def replicate_in_fp32(model: PreTrainedModel, attention: str) -> PreTrainedModel:
    """Returns a replica that computes in fp32.

    Raises UnsupportedModel if the model's code does not allow that. In 16 bits, no comparison can
    tell a wrong result from rounding, so such a model must run nothing but its plain forward.
    """
    replica = upcast_to_fp32(replicate(model, attention, Tensor.detach))
    try:
        with exact_matmuls():
            if model.dtype.itemsize < 4:
                compute_plain_logits(replica, torch.tensor([[4, 5]], device=model.device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UnsupportedModel(
            f"it cannot run in fp32, where it would be checked ({first_line(error).rstrip('.')})"
        ) from error
    return replica


def _run_check(check: Callable[[], None]) -> str | None:
    """Returns the reason why the check failed, or None if it passed.

    Only PyTorch's reference code runs. A faulty kernel does not make a model unsupported, because
    the self-test replaces it.
    """
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            without_package_kernels(),
            use_paths(NO_FAST_PATHS),
        ):
            check()
    except torch.OutOfMemoryError:
        raise
    except UnsupportedModel as reason:
        return str(reason)
    except Exception as error:
        return f"its packed forward fails with {type(error).__name__}: {first_line(error)}"
    return None


def _check_head_and_config(model: PreTrainedModel) -> None:
    if type(model.get_output_embeddings()) is not nn.Linear:
        raise UnsupportedModel("its head is not a plain linear layer")
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        raise UnsupportedModel("it scales queries by their index in the batch")


def _turn_off_gated_delta(spec: ModelSpec) -> None:
    for layer in spec.layers:
        for name, mixer in layer.mixers.items():
            layer.mixers[name] = mixer._replace(gated_delta_states=None, is_mamba2=False)


def _replicate_with_short_windows(model: PreTrainedModel, attention: str) -> PreTrainedModel:
    """Returns a replica whose sliding windows are shorter than the probe's sequences.

    A real window would hide that a model applies it only through its attention mask.
    """
    replica = replicate(model, attention, Tensor.detach)
    max_length = get_context_length(model.config)
    for module in replica.modules():
        for owner in (module, getattr(module, "config", None)):
            for name in ("sliding_window", "attention_chunk_size"):
                window = getattr(owner, name, None)
                if isinstance(window, int) and 0 < window < max_length:
                    setattr(owner, name, _SHORT_WINDOW)
    return replica


def _replicate_for_packing(model: PreTrainedModel, spec: ModelSpec) -> PreTrainedModel:
    return patch_model(_replicate_with_short_windows(model, PACKED_ATTENTION), spec)


class _ProbeBatch(NamedTuple):
    """Two sequences that share a prefix, and an unrelated one that is packed before them."""

    input_ids: Tensor  # [3, length]
    packed: PackedInputs
    token_indices: Ints  # For each of the flattened `input_ids`, its index in the packed pass.
    related_indices: Ints
    unrelated_indices: Ints


def _make_probe_batch(vocab_size: int, device: torch.device) -> _ProbeBatch:
    sequences = np.random.default_rng(0).integers(4, min(vocab_size, 1000), (3, 12))
    first, unrelated, last = sequences
    # Sequences are packed in sorted order.
    unrelated[0] = 4
    first[0] = 5
    last[:4] = first[:4]
    packed, token_indices = share_prefixes([first, unrelated, last], device)
    return _ProbeBatch(
        input_ids=torch.from_numpy(sequences).to(device),
        packed=packed,
        token_indices=np.concatenate(token_indices),
        related_indices=np.concatenate((token_indices[0], token_indices[2])),
        unrelated_indices=token_indices[1],
    )


class _Comparison(NamedTuple):
    mode: str  # This is "packed" or "decoded".
    error: float
    tolerance: float


def _compare_with_plain_forward(model: PreTrainedModel, spec: ModelSpec) -> None:
    """Raises UnsupportedModel unless packing and decoding give the plain forward's logits."""
    for layer in spec.layers:
        if layer.unsupported_reason:
            raise UnsupportedModel(layer.unsupported_reason)
    if not spec.attention and not spec.mixers:
        raise UnsupportedModel("it does not use transformers' attention interface")

    batch = _make_probe_batch(spec.vocab_size, model.device)
    logits = _check_sequences_are_isolated(model, spec, batch)
    with exact_matmuls():
        comparisons = _measure_errors(model, spec, batch, logits)
    for mode, error, tolerance in comparisons:
        if not error < tolerance:
            raise UnsupportedModel(
                f"its {mode} logits differ from the plain forward's by {error:.2%}"
            )


def _measure_errors(
    model: PreTrainedModel, spec: ModelSpec, batch: _ProbeBatch, packed_logits: Tensor
) -> list[_Comparison]:
    """Compares with the plain forward. `packed_logits` were computed in the model's own dtype."""
    packed_model = _replicate_for_packing(model, spec)
    plain_model = _replicate_with_short_windows(model, "eager")
    comparisons = []

    if model.dtype.itemsize < 4:
        # At this precision, rounding hides all but gross errors.
        expected = compute_plain_logits(plain_model, batch.input_ids)
        error = _compute_median_error(packed_logits[batch.token_indices], expected.flatten(0, 1))
        comparisons.append(_Comparison("packed", error, _HALF_TOLERANCE))

    upcast_to_fp32(plain_model)
    upcast_to_fp32(packed_model)
    expected = compute_plain_logits(plain_model, batch.input_ids)
    logits = compute_logits(packed_model, batch.packed)[batch.token_indices]
    error = compute_relative_error(logits, expected.flatten(0, 1))
    # This error is the most precise, so it is the first to be reported.
    comparisons.insert(0, _Comparison("packed", error, FP32_TOLERANCE))

    has_special_kv = any(shape.latent or shape.kv_source for shape in spec.attention.values())
    if spec.mixers or has_special_kv:
        logits = _decode_last_tokens(packed_model, spec, batch.input_ids)
        error = compute_relative_error(logits, expected[:, -2:])
        comparisons.append(_Comparison("decoded", error, FP32_TOLERANCE))
    return comparisons


def _compute_median_error(logits: Tensor, expected: Tensor) -> float:
    """Uses the median token, because a near-tie in a router sends a few tokens to other experts."""
    differences = (logits.float() - expected).norm(dim=1)
    norms = expected.float().norm(dim=1).clamp(min=1e-12)
    return float((differences / norms).quantile(0.5))


def _mixes_sequences(output: Tensor, source: Tensor, batch: _ProbeBatch) -> bool:
    """True if one packed sequence of `source` affects another's `output`.

    This tests a gradient, which is either exactly zero or not, however coarse the dtype is.
    """
    related_output = output.flatten(0, -2)[batch.related_indices]
    (gradient,) = torch.autograd.grad(related_output.mean(), source, retain_graph=True)
    return bool(gradient.flatten(0, -2)[batch.unrelated_indices].nan_to_num().any())


def _check_sequences_are_isolated(
    model: PreTrainedModel, spec: ModelSpec, batch: _ProbeBatch
) -> Tensor:
    """Runs the packed forward, and returns its logits.

    If sequences affect each other, it marks the layers at fault in `spec`, and raises
    UnsupportedModel.
    """
    replica = _replicate_for_packing(model, spec)
    embeddings = _track_embeddings(replica)
    layer_calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record_layer_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if isinstance(output, tuple | list):
            output = output[0]
        if inputs:
            layer_calls[module] = (inputs[0], output)

    modules = [replica.get_submodule(layer.name) for layer in spec.layers]
    for module in modules:
        module.register_forward_hook(record_layer_call)
    logits = compute_logits(replica, batch.packed)
    if not _mixes_sequences(logits, embeddings[0], batch):
        return logits

    for index, module in enumerate(modules):
        if module not in layer_calls:
            continue
        layer_input, layer_output = layer_calls[module]
        if _mixes_sequences(layer_output, layer_input, batch):
            layer = spec.layers[index]
            spec.layers[index] = layer._replace(unsupported_reason=_UNTRACKED_STATE_REASON)
    raise UnsupportedModel(_UNTRACKED_STATE_REASON)


def _decode_last_tokens(replica: PreTrainedModel, spec: ModelSpec, input_ids: Tensor) -> Tensor:
    """Prefills in two chunks, decodes the last two tokens, and returns [rows, 2, vocab_size]."""
    num_rows, length = input_ids.shape
    device = input_ids.device

    def allocate(kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # State slot 0 is reserved for idle rows.
        leading_dims = {"kv_slot": [num_rows * length], "state_slot": [num_rows + 1], "once": []}
        dtype = torch.promote_types(dtype, replica.dtype)
        return torch.zeros(*leading_dims[kind], *shape, dtype=dtype, device=device)

    for latent_attention in attach_caches(replica, spec, allocate, use_ring_buffers=False):
        latent_attention.refresh()

    tokens = input_ids.cpu().numpy()
    slots = np.arange(num_rows * length).reshape(num_rows, length)
    state_slots = range(1, num_rows + 1)
    for start, end in ((0, 2), (2, length - 2)):
        packed = pack_chunks(list(tokens[:, start:end]), list(slots[:, :end]), device, state_slots)
        compute_hidden_states(replica, packed)

    kv_indices = upload(slots.ravel(), device, torch.int32)
    kv_starts = upload(slots[:, 0].copy(), device)
    logits = []
    for position in (length - 2, length - 1):
        positions = torch.full((num_rows,), position, device=device)
        layout = DecodeLayout(
            kv_indices, kv_starts, positions, state_slots=upload(state_slots, device)
        )
        packed = PackedInputs(input_ids[:, position], positions, layout)
        logits.append(compute_logits(replica, packed))
    return torch.stack(logits, 1)
