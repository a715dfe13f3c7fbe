"""The private and undocumented names that we use of transformers.

Its modeling code takes seconds to import, which a reward's worker or a Ray actor does not need.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# With these attributes, a model fetches kernels from the Hub whenever its mode changes.
USE_KERNELS_ATTRIBUTE = "_use_kernels"
HUB_KERNEL_ATTRIBUTES = (USE_KERNELS_ATTRIBUTE, "_kernels_mode", "_kernels_device", "_kernel_repo")

# This attribute holds the functions that a module's forward calls and a Hub kernel may replace.
KERNEL_FUNCTIONS_ATTRIBUTE = "_kernel_funcs"

# A tokenizer class that overrides none of these methods decodes as its Rust backend does.
TOKENIZER_DECODE_METHODS = ("decode", "_decode")

_SYNCHRONOUS_LOAD_VARIABLE = "HF_DEACTIVATE_ASYNC_LOAD"


def get_attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str | None) -> None:
    """Sets it without the checks of `set_attn_implementation`, which may fetch a kernel."""
    config._attn_implementation = name


def get_experts_implementation(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_experts_implementation", None)


def set_experts_implementation(config: PreTrainedConfig, name: str) -> None:
    config._experts_implementation = name


def supports_sdpa(model: PreTrainedModel) -> bool:
    return model._supports_sdpa


def get_ignored_weight_patterns(model: PreTrainedModel) -> Iterable[str]:
    """Returns regular expressions for the stored weights that the model does not load."""
    return model._keys_to_ignore_on_load_unexpected or ()


def is_loaded_weight(parameter: Tensor | None) -> bool:
    """Returns True if `from_pretrained` has filled the parameter from a file."""
    return getattr(parameter, "_is_hf_initialized", False)


def apply_expert_gate(experts: nn.Module, gate_up: Tensor) -> Tensor:
    """Applies the gated activation of fused experts: [rows, 2 * width] to [rows, width]."""
    return experts._apply_gate(gate_up)  # type: ignore[operator]


def has_silu_gate(experts: nn.Module) -> bool:
    """True if `apply_expert_gate` is exactly the SiLU of the first half times the second."""
    from transformers.activations import SiLUActivation
    from transformers.integrations.moe import _default_apply_gate

    is_default = getattr(experts._apply_gate, "__func__", None) is _default_apply_gate
    return is_default and type(getattr(experts, "act_fn", None)) in (nn.SiLU, SiLUActivation)


def apply_post_expert_norm(experts: nn.Module, outputs: Tensor, expert_ids: Tensor) -> Tensor:
    """Normalizes each row of `outputs` as its expert does, if `has_post_expert_norm` is set."""
    return experts._apply_post_expert_norm(outputs, expert_ids)  # type: ignore[operator]


@contextmanager
def load_weights_synchronously() -> Iterator[None]:
    """Makes `from_pretrained` read one weight at a time, unless the user has chosen otherwise."""
    if _SYNCHRONOUS_LOAD_VARIABLE in os.environ:
        yield
        return
    os.environ[_SYNCHRONOUS_LOAD_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[_SYNCHRONOUS_LOAD_VARIABLE]


@contextmanager
def patch_hub_kernel_loader(replacement: Callable[..., object]) -> Iterator[None]:
    """Replaces the function through which transformers fetches a kernel from the Hub."""
    from transformers.integrations import hub_kernels

    # transformers defines the function only where the `kernels` package is installed.
    if not hasattr(hub_kernels, "get_kernel_hub"):
        yield
        return
    original = hub_kernels.get_kernel_hub
    hub_kernels.get_kernel_hub = replacement
    try:
        yield
    finally:
        hub_kernels.get_kernel_hub = original


def _return_true() -> bool:
    return True


def turn_off_package_kernels() -> None:
    """Makes transformers run its own PyTorch code in place of fla, causal-conv1d and mamba-ssm.

    It has no switch for that, but it does so whenever it believes that a model is being exported.
    """
    from transformers.integrations import hub_kernels

    hub_kernels.is_torchdynamo_exporting = _return_true


@contextmanager
def without_package_kernels() -> Iterator[None]:
    """Applies `turn_off_package_kernels` within the context only."""
    from transformers.integrations import hub_kernels

    original = getattr(hub_kernels, "is_torchdynamo_exporting", None)
    turn_off_package_kernels()
    try:
        yield
    finally:
        hub_kernels.is_torchdynamo_exporting = original


def to_checkpoint_weights(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weights under the names, and in the layout, that the model's files have."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, weights)


def get_byte_level_alphabet() -> dict[int, str]:
    """Returns the character that stands for each byte in a byte-level BPE vocabulary."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return bytes_to_unicode()


def parse_tool_docstring(docstring: str) -> tuple[str | None, dict[str, str], str | None]:
    """Splits a Google-style docstring into its description, its arguments and its result."""
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    return parse_google_format_docstring(docstring)
