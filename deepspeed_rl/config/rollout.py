"""The "rollout" and "sampling" sections.

Both classes are public. Their first fields are those of DeepSpeed's classes of the same names.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import Any

from deepspeed_rl.config.fast_paths import FastPaths
from deepspeed_rl.config.fields import setting

MIN_TEMPERATURE = 1e-6


def _check_at_least_one(section: object, names: Sequence[str]) -> None:
    for name in names:
        value = getattr(section, name)
        if value is not None and not hasattr(value, "__index__"):
            raise ValueError(f"{name} must be a whole number; got {value!r}")
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1; got {value}")


@dataclass
class RolloutConfig:
    engine: str = setting(
        "hybrid_engine", 'The rollout engine is hybrid_engine, hf, stub, vllm or "file.py:Class".'
    )
    use_graph_capture: bool = setting(
        False, "If true, the decode step is replayed as a CUDA graph. It has no effect on a CPU."
    )
    max_batch_size: int = setting(
        512, "At most this many sequences decode at once, and the others wait."
    )
    kv_cache_tokens: int | None = setting(
        None,
        "The KV cache holds this many tokens. If null, it takes 80% of the free GPU memory or, "
        "on a CPU, 25% of the free memory and at most 4 GiB.",
    )
    prefill_tokens: int = setting(8192, "One prefill pass takes up to this many prompt tokens.")
    compile: bool | None = setting(
        None,
        "If true, the decoder layers are compiled for decoding. "
        "If null, they are compiled when CUDA graphs are captured.",
    )
    new_tokens_per_chunk: int | None = setting(
        None, "A request generates at most this many tokens before it can be paused."
    )
    fp32_head: bool = setting(False, "If true, the logits are computed in fp32.")
    options: dict[str, Any] = setting(dict, "These keyword arguments go to the engine's class.")
    routing_replay: bool = setting(
        False,
        "If true, the hybrid engine records each token's routed experts, and training uses them.",
    )
    tensor_parallel: int = setting(
        1,
        "This many ranks decode together, each on a slice of the weights. Above 1 it needs ZeRO-3.",
    )
    # None turns all fast paths on. The trainer refuses this field, and has rl.fast_paths instead.
    fast_paths: FastPaths | None = None
    sampling_mask_width: int | None = setting(
        None,
        "A sampling mask of up to this many tokens is recorded exactly, and a larger one by its "
        "size. If null, a run takes 256 or, if `top_k` is set, twice `top_k`, from 64 to 2,048.",
    )

    def __post_init__(self) -> None:
        counts = (
            "max_batch_size",
            "kv_cache_tokens",
            "prefill_tokens",
            "new_tokens_per_chunk",
            "tensor_parallel",
            "sampling_mask_width",
        )
        _check_at_least_one(self, counts)


@dataclass
class SamplingConfig:
    max_new_tokens: int = setting(MISSING, "One turn generates at most this many tokens.")
    temperature: float = setting(
        1.0,
        "The logits are divided by this. At 0 or less, decoding is greedy, "
        "and log-probabilities are those of temperature 1.",
    )
    top_p: float = setting(
        1.0, "Sampling keeps the likeliest tokens up to this total probability. 1 keeps all."
    )
    top_k: int = setting(
        -1,
        "Sampling keeps this many of the likeliest tokens, and 0 or less keeps all. "
        "As with `top_p`, a token that ties with the last one is kept too.",
    )
    n_samples_per_prompt: int = setting(1, "Each prompt gets a group of this many samples.")
    continuous_batch_size: int | None = setting(
        None, "At most this many sequences decode at once, if it is below `max_batch_size`."
    )
    min_new_tokens: int = setting(
        0, "No EOS token or stop string ends a response before it has this many tokens."
    )
    stop: Sequence[str] = setting(
        (), "Each of these strings ends a response. The token that completes one is kept."
    )
    eos_token_ids: Sequence[int] | None = setting(
        None,
        "These tokens, at most 8, end a response. With [], no token does. "
        "Null means the EOS tokens of the tokenizer and the model.",
    )
    # None draws a seed from torch's generator, differently on each rank. The trainer refuses this
    # field, and has rl.seed instead.
    seed: int | None = None
    min_p: float = setting(
        0.0,
        "Sampling drops each token below this share of the likeliest one's probability. "
        "0 keeps all.",
    )
    repetition_penalty: float = setting(
        1.0,
        "For each token of the prompt and the response so far, a positive logit is divided by "
        "this, and a negative one multiplied. Log-probabilities are those without it.",
    )
    suppress_tokens: Sequence[int] = setting(
        (), "These tokens, at most 8, are never sampled. With `min_new_tokens`, EOS tokens count."
    )

    def check(self) -> None:
        """Raises ValueError for a value out of range. The message begins with the field's name."""
        counts = ("max_new_tokens", "n_samples_per_prompt", "continuous_batch_size")
        _check_at_least_one(self, counts)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must lie in (0, 1]; got {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must lie in [0, 1]; got {self.min_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be above 0; got {self.repetition_penalty}")
        if min(self.suppress_tokens, default=0) < 0:
            raise ValueError(f"suppress_tokens has a negative id; got {self.suppress_tokens}")
        if not math.isfinite(self.temperature) or 0 < self.temperature < MIN_TEMPERATURE:
            raise ValueError(
                "temperature must be finite and at least 1e-6, or 0 for greedy; "
                f"got {self.temperature}"
            )
        if not 0 <= self.min_new_tokens <= self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens must lie in [0, max_new_tokens = {self.max_new_tokens}]; "
                f"got {self.min_new_tokens}"
            )
        has_only_text = all(isinstance(text, str) and text for text in self.stop)
        if isinstance(self.stop, str) or not has_only_text:
            raise ValueError(
                f"stop must be a list of strings, none of them empty; got {self.stop!r}"
            )
        if any(re.search("[\ud800-\udfff]", text) for text in self.stop):
            raise ValueError(f"stop has half of a surrogate pair; got {self.stop!r:.80}")
