"""The rollout contract. Fields, order and defaults are those of `deepspeed.runtime.rollout`; ours come after."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from torch import Tensor

FinishReason = Literal["eos", "stop", "length", "interrupted"]
MAX_EOS_IDS = 8

Config = TypeVar("Config", "RolloutConfig", "SamplingConfig")


def adopt(kind: type[Config], other: Any) -> Config:
    """A copy in our type of anything that has its fields, such as DeepSpeed's own config objects."""
    return kind(**{f.name: getattr(other, f.name) for f in dataclasses.fields(kind) if hasattr(other, f.name)})


@dataclass
class RolloutConfig:
    engine: str = "hybrid_engine"  # hybrid_engine, hf, stub, vllm or "file.py:Class"
    use_graph_capture: bool = False  # replays the decode step as a CUDA graph; no effect on a CPU
    max_batch_size: int = 512  # rows that decode at once; the others wait
    kv_cache_tokens: int | None = None  # None: as many as free memory holds
    prefill_tokens: int = 8192  # prompt tokens in one forward pass
    compile: bool | None = None  # None: compile the layers when graphs are captured
    new_tokens_per_chunk: int | None = None  # the most that a request generates before it can be paused
    fp32_head: bool = False  # keeps the logits in fp32
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments of the engine's class

    def __post_init__(self) -> None:
        for name in "max_batch_size", "kv_cache_tokens", "prefill_tokens", "new_tokens_per_chunk":
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1; got {value}")


@dataclass
class SamplingConfig:
    max_new_tokens: int  # in one turn
    temperature: float = 1.0  # 0 or less is greedy
    top_p: float = 1.0  # 1 is off
    top_k: int = -1  # 0 or less is off
    n_samples_per_prompt: int = 1  # the size of a group
    continuous_batch_size: int | None = None  # the most rows that decode at once, if fewer than max_batch_size
    min_new_tokens: int = 0  # no EOS or stop string ends a response before this
    stop: Sequence[str] = ()  # strings that end a response, and are kept in it
    eos_token_ids: Sequence[int] | None = None  # None: those of the tokenizer and the model's generation config
    seed: int | None = None  # None: drawn from torch's generator, differently on each rank

    def check(self) -> None:
        for name in "max_new_tokens", "n_samples_per_prompt", "continuous_batch_size":
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1; got {value}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must lie in (0, 1]; got {self.top_p}")
        if not math.isfinite(self.temperature) or 0 < self.temperature < 1e-6:
            raise ValueError(f"temperature must be finite and at least 1e-6, or 0 for greedy; got {self.temperature}")
        if not 0 <= self.min_new_tokens <= self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens must lie in [0, max_new_tokens = {self.max_new_tokens}]; got {self.min_new_tokens}"
            )
        if isinstance(self.stop, str) or not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop must be a list of strings, none of them empty; got {self.stop!r}")


@dataclass
class RolloutRequest:
    prompt_ids: Tensor  # [B, T_p], left-padded
    prompt_attention_mask: Tensor  # [B, T_p], 1 on the prompt's tokens

    def __post_init__(self) -> None:
        _check_pair("prompt_ids", self.prompt_ids, "prompt_attention_mask", self.prompt_attention_mask)


@dataclass
class RolloutBatch:
    """A prompt's samples are adjacent. Responses are right-padded and keep their first EOS."""

    input_ids: Tensor  # [B·n, T_p + T_r]
    attention_mask: Tensor  # [B·n, T_p + T_r]
    response_start_idx: Tensor  # [B·n]
    logprobs: Tensor | None = None  # [B·n, T_r] in fp32, 0 on padding
    finish_reasons: list[FinishReason] | None = None

    def __post_init__(self) -> None:
        _check_pair("input_ids", self.input_ids, "attention_mask", self.attention_mask)
        if self.response_start_idx.shape != (self.batch_size,):
            shape = tuple(self.response_start_idx.shape)
            raise ValueError(f"response_start_idx must be 1-D of length {self.batch_size}; got {shape}")
        if self.logprobs is not None and (self.logprobs.dim() != 2 or len(self.logprobs) != self.batch_size):
            raise ValueError(f"logprobs must be 2-D with {self.batch_size} rows; got {tuple(self.logprobs.shape)}")

    @property
    def batch_size(self) -> int:
        return self.input_ids.shape[0]

    @property
    def seq_len(self) -> int:
        return self.input_ids.shape[1]


def _check_pair(ids_name: str, ids: Tensor, mask_name: str, mask: Tensor) -> None:
    if ids.dim() != 2:
        raise ValueError(f"{ids_name} must be 2-D; got {tuple(ids.shape)}")
    if mask.shape != ids.shape:
        raise ValueError(f"{mask_name} shape {tuple(mask.shape)} does not match {ids_name} {tuple(ids.shape)}")


@dataclass(eq=False)
class Completion:
    """One request, filled in as it runs. Each generated token has a log-probability and a policy version."""

    prompt_ids: list[int]
    sampling: SamplingConfig  # with its seed and EOS ids filled in
    generated_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # None while it waits or runs

    @property
    def first_version(self) -> int | None:
        return self.versions[0] if self.versions else None

    @property
    def last_version(self) -> int | None:
        return self.versions[-1] if self.versions else None

    @property
    def no_eos(self) -> bool:
        return self.finish_reason != "eos"


class RolloutEngine(ABC):
    name: str = "base"

    @abstractmethod
    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        """Samples `n_samples_per_prompt` responses to each prompt."""

    @abstractmethod
    def sync_weights(self, step: int) -> None:
        """Tells the engine that the weights have changed, and that they are now version `step`."""

    def shutdown(self) -> None:  # noqa: B027 (optional for subclasses)
        """Releases what the engine holds."""
