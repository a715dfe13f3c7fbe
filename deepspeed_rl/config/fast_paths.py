"""The "fast_paths" section.

Each key switches an optimization that has a slower alternative with the same result.
"""

from dataclasses import dataclass, fields

from deepspeed_rl.config.fields import setting


@dataclass(frozen=True)
class FastPaths:
    flash_attention: bool = setting(
        True, "Training uses torch's FlashAttention where few keys are shared."
    )
    prefix_gradients: bool = setting(
        True, "After FlashAttention, one kernel sums the gradients of shared keys and values."
    )
    varlen_attention: bool = setting(
        True, "Training uses a kernel that reads shared prefixes in place."
    )
    prefill_attention: bool = setting(
        True, "Prefill reads keys and values from the KV cache in place."
    )
    decode_attention: bool = setting(
        True, "Decoding uses a kernel for attention over the paged KV cache."
    )
    cascade_attention: bool = setting(
        True, "Decoding reads a group's prompt once for all its samples."
    )
    latent_attention: bool = setting(
        True, "Decoding uses a kernel for multi-head latent attention."
    )
    sampler: bool = setting(True, "Tokens are drawn by a kernel.")
    sampler_candidates: bool = setting(
        True, "Top-k and top-p search a few candidates before the whole vocabulary."
    )
    logprobs: bool = setting(True, "Log-probabilities and their gradients come from a kernel.")
    kept_logits: bool = setting(True, "The backward pass reuses as many logits as memory can hold.")
    foreach_gradients: bool = setting(
        True, "ZeRO-2 adds many small gradients to their sums in one launch."
    )
    experts: bool = setting(True, "All experts of a layer run as one grouped Triton product.")
    gated_delta_step: bool = setting(True, "Decoding updates gated delta states with a kernel.")
    gated_delta_chunks: bool = setting(
        True, "Triton kernels train gated delta and Mamba-2 layers, and prefill the former."
    )
    fused_projections: bool = setting(
        True, "Decoding runs linear layers with the same input as one product."
    )
    cpu_linear: bool = setting(True, "On a CPU, linear layers use C++ kernels.")
    cpu_norm: bool = setting(True, "On a CPU, RMSNorm uses a C++ kernel.")
    compiled_prefill: bool = setting(
        True, "Prefill uses the layers that rl.rollout.compile has compiled."
    )
    overlapped_bursts: bool = setting(
        True, "The next burst of decode steps is queued before the last one is read."
    )
    arena: bool = setting(True, "The GPU memory for decoding is unmapped during training.")
    reward_kernels: bool = setting(
        True, "The built-in rewards that compare answers run as Triton kernels."
    )


NO_FAST_PATHS = FastPaths(**{field.name: False for field in fields(FastPaths)})
