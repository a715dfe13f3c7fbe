"""The interface of a rollout engine, and the records that pass through it.

The fields, their order and their defaults are those of `deepspeed.runtime.rollout`. Our own fields
come after them.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias, TypeVar

from torch import Tensor, nn

from deepspeed_rl.config.rollout import RolloutConfig, SamplingConfig
from deepspeed_rl.types import PromptImage

FinishReason = Literal["eos", "stop", "length", "interrupted"]
MAX_EOS_IDS = 8
# Rounding explains a log-probability gap of about 1e-5 in fp32, and of 0.03 in 16 bits.
MAX_GAP_IN_FP32 = 0.05
MAX_GAP_IN_16_BITS = 0.5

ConfigT = TypeVar("ConfigT", RolloutConfig, SamplingConfig)


class ModelWrapper(Protocol):
    """An object that holds a model the way a DeepSpeed engine does."""

    @property
    def module(self) -> nn.Module: ...


# The owner of the weights: a DeepSpeed engine, a peft model or a plain transformers model.
TrainingModel: TypeAlias = nn.Module | ModelWrapper


def convert_config(config_class: type[ConfigT], source: object) -> ConfigT:
    """Copies the fields that `source` has into our class. It may be DeepSpeed's config, or None."""
    values = {}
    for config_field in dataclasses.fields(config_class):
        if hasattr(source, config_field.name):
            values[config_field.name] = getattr(source, config_field.name)
    return config_class(**values)


@dataclass
class RolloutRequest:
    """A batch of prompts.

    Attributes:
        prompt_ids: [prompts, prompt_length], padded on the left.
        prompt_attention_mask: [prompts, prompt_length]. It is 1 on a prompt's tokens.
        images: Each row's images, in any form that the data may have. The row's ids hold their
            placeholders.
    """

    prompt_ids: Tensor
    prompt_attention_mask: Tensor
    images: Sequence[Sequence[object]] | None = None

    def __post_init__(self) -> None:
        _check_ids_and_mask(
            "prompt_ids", self.prompt_ids, "prompt_attention_mask", self.prompt_attention_mask
        )
        num_rows = len(self.prompt_ids)
        if self.images and len(self.images) != num_rows:
            raise ValueError(
                f"images must have one list for each of the {num_rows} prompts; "
                f"got {len(self.images)}"
            )


@dataclass
class RolloutBatch:
    """Prompts with their responses, one row for each sample. A prompt's samples are adjacent.

    Attributes:
        input_ids: [rows, prompt_length + response_length]. Responses are padded on the right, and
            keep their first EOS.
        attention_mask: [rows, prompt_length + response_length]. It is 0 on padding.
        response_start_idx: [rows]. The column at which each response starts.
        logprobs: [rows, response_length] in fp32. It is 0 on padding.
        finish_reasons: Why each response ended.
    """

    input_ids: Tensor
    attention_mask: Tensor
    response_start_idx: Tensor
    logprobs: Tensor | None = None
    finish_reasons: list[FinishReason] | None = None

    def __post_init__(self) -> None:
        _check_ids_and_mask("input_ids", self.input_ids, "attention_mask", self.attention_mask)
        num_rows = self.batch_size
        shape = tuple(self.response_start_idx.shape)
        if shape != (num_rows,):
            raise ValueError(f"response_start_idx must be 1-D of length {num_rows}; got {shape}")
        if self.logprobs is not None:
            shape = tuple(self.logprobs.shape)
            if len(shape) != 2 or shape[0] != num_rows:
                raise ValueError(f"logprobs must be 2-D with {num_rows} rows; got {shape}")

    @property
    def batch_size(self) -> int:
        return self.input_ids.shape[0]

    @property
    def seq_len(self) -> int:
        return self.input_ids.shape[1]


def _check_ids_and_mask(ids_name: str, ids: Tensor, mask_name: str, mask: Tensor) -> None:
    if ids.dim() != 2:
        raise ValueError(f"{ids_name} must be 2-D; got {tuple(ids.shape)}")
    if mask.shape != ids.shape:
        raise ValueError(
            f"{mask_name} shape {tuple(mask.shape)} does not match {ids_name} {tuple(ids.shape)}"
        )


@dataclass(eq=False)
class Completion:
    """One request and its response, which the engine fills in as it runs.

    Attributes:
        prompt_ids: The prompt's token ids.
        sampling: The request's settings, with the seed and the EOS ids filled in.
        generated_ids: The tokens that have been sampled so far.
        logprobs: The log-probability of each generated token.
        versions: The policy version that sampled each generated token.
        finish_reason: It is None while the request waits or runs.
        routed_experts: With `routing_replay`, the experts chosen for all tokens but the last.
        images: The images in the prompt.
        sampling_masks: With `sampling_mask_width`, the tokens that each one was sampled among.
    """

    prompt_ids: list[int]
    sampling: SamplingConfig
    generated_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    routed_experts: bytearray = field(default_factory=bytearray, repr=False)
    images: list[PromptImage] = field(default_factory=list)
    sampling_masks: bytearray = field(default_factory=bytearray, repr=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        # A stored pickle may lack the last three fields, or have the first of them as `routes`.
        vars(self).update({"images": [], "sampling_masks": bytearray()} | state)
        vars(self).setdefault("routed_experts", vars(self).pop("routes", bytearray()))

    @property
    def first_version(self) -> int | None:
        return self.versions[0] if self.versions else None

    @property
    def last_version(self) -> int | None:
        return self.versions[-1] if self.versions else None

    @property
    def no_eos(self) -> bool:
        return self.finish_reason != "eos"

    @property
    def num_tokens(self) -> int:
        """The length of the prompt and the response so far."""
        return len(self.prompt_ids) + len(self.generated_ids)

    @property
    def num_remaining_tokens(self) -> int:
        """The most tokens that the request may still generate."""
        return self.sampling.max_new_tokens - len(self.generated_ids)

    @property
    def max_kv_tokens(self) -> int:
        """The most KV cache that the request can need. A sequence's last token needs none."""
        return len(self.prompt_ids) + self.sampling.max_new_tokens - 1


class RolloutEngine(ABC):
    """Generates responses. An engine of your own needs only the two abstract methods."""

    name: str = "base"

    @abstractmethod
    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        """Samples `n_samples_per_prompt` responses to each prompt."""

    @abstractmethod
    def sync_weights(self, step: int) -> None:
        """Tells the engine that the weights have changed, and that they are now version `step`."""

    def shutdown(self) -> None:  # noqa: B027 (optional for subclasses)
        """Releases what the engine holds."""
