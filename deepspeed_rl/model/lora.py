"""LoRA through peft. Adapters are never merged during a run, so the base weights never change."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import InputError, first_line
from ..plugins import import_extra

REFERENCE = "reference"


@dataclass
class LoraSettings:
    r: int = 16  # the rank
    alpha: float | None = None  # None: twice r
    target_modules: list[str] | str = "all-linear"  # as in peft
    adapter: str | None = None  # a trained one to start from; its own config replaces the three above
    merge: bool = False  # final/ and exports hold the merged model

    def __post_init__(self) -> None:
        if self.r < 1 or (self.alpha is not None and not self.alpha > 0):
            raise ValueError(f"r and alpha must be above 0; got {self.r} and {self.alpha}")


def import_peft() -> Any:
    return import_extra("peft", "lora", "rl.lora")


def check_adapter(trained: str | None) -> None:
    """Before any weights are loaded."""
    peft = import_peft()
    try:
        kind = peft.PeftConfig.from_pretrained(trained).peft_type if trained else "LORA"
    except (ValueError, OSError, TypeError) as error:
        raise InputError(f"rl.lora.adapter: {first_line(error)}. Give a folder that peft has saved.") from None
    if kind != "LORA":
        raise InputError(f"rl.lora.adapter: {trained!r} is {kind}, not LoRA.")


def adapter_hash(trained: str) -> str:
    """Of a folder's weights. A name on the Hub stands for itself."""
    paths = sorted(Path(trained).glob("adapter_model.*"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:16] if paths else trained


def add_adapter(model: PreTrainedModel, settings: LoraSettings, trained: str | None, with_reference: bool) -> Any:
    """Changes `model` in place, and returns peft's wrapper. A trained adapter's reference is a frozen copy of it."""
    peft, dtype = import_peft(), model.dtype
    try:
        if trained:
            wrapper = peft.PeftModel.from_pretrained(model, trained, is_trainable=True, autocast_adapter_dtype=False)
            if with_reference:
                trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
                wrapper.load_adapter(trained, REFERENCE, autocast_adapter_dtype=False)
                model.requires_grad_(False)
                for parameter in trainable:
                    parameter.requires_grad_()
        else:
            config = peft.LoraConfig(
                task_type="CAUSAL_LM", r=settings.r, lora_alpha=settings.alpha or 2 * settings.r,
                target_modules=settings.target_modules,
            )  # fmt: skip
            wrapper = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except (ValueError, RuntimeError, OSError) as error:
        raise InputError(f"rl.lora does not suit this model: {first_line(error)}") from error
    for parameter in model.parameters():  # ZeRO wants one dtype; its master copies are fp32
        parameter.data = parameter.data.to(dtype)
    return wrapper


def adapted_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "_active_adapter" in vars(module)]


@contextmanager
def as_reference(model: nn.Module) -> Iterator[None]:
    """The policy as it started. peft's own switches would also change which parameters need a gradient."""
    active = {module: module._active_adapter for module in adapted_modules(model)}
    start = [REFERENCE] if REFERENCE in getattr(model, "peft_config", ()) else []
    try:
        for module in active:
            module._active_adapter = start
        yield
    finally:
        for module, adapter in active.items():
            module._active_adapter = adapter
