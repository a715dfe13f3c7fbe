"""TRL's names, for a script that changes only its import.

The trainers and configs in `__all__` are ours. Any other name is the installed TRL's.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from deepspeed_rl.integrations.trl.online.distillation_config import DistillationConfig
from deepspeed_rl.integrations.trl.online.distillation_trainer import DistillationTrainer
from deepspeed_rl.integrations.trl.online.grpo_config import GRPOConfig
from deepspeed_rl.integrations.trl.online.grpo_trainer import GRPOTrainer
from deepspeed_rl.integrations.trl.online.rloo_config import RLOOConfig
from deepspeed_rl.integrations.trl.online.rloo_trainer import RLOOTrainer
from deepspeed_rl.integrations.trl.supervised.dpo_config import DPOConfig
from deepspeed_rl.integrations.trl.supervised.sft_config import SFTConfig
from deepspeed_rl.plugins import import_extra

if TYPE_CHECKING:
    from deepspeed_rl.integrations.trl.supervised.dpo_trainer import DPOTrainer
    from deepspeed_rl.integrations.trl.supervised.sft_trainer import SFTTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "SFTConfig",
    "SFTTrainer",
]


def __getattr__(name: str) -> Any:
    # `from ... import` would drop the message of an AttributeError, so refusals are ImportErrors.
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("DPOTrainer", "SFTTrainer"):
        # Only these two need `datasets`.
        import_extra("datasets", "data", name)
        job = name.removesuffix("Trainer").lower()
        module = f"deepspeed_rl.integrations.trl.supervised.{job}_trainer"
        return getattr(importlib.import_module(module), name)
    if name.endswith("Trainer"):
        raise ImportError(
            f"deepspeed_rl has no {name}. It has GRPO, RLOO, SFT, DPO and distillation. "
            f"To train with TRL's own, import {name} and its config from trl."
        )
    if not importlib.util.find_spec("trl"):
        raise ImportError(
            f"{name} is not one of {__name__}'s own names. For TRL's: pip install trl"
        )
    if importlib.util.find_spec(f"trl.{name}"):
        return importlib.import_module(f"trl.{name}")
    return getattr(importlib.import_module("trl"), name)
