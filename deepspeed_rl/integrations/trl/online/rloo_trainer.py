"""TRL's `RLOOTrainer`, on top of our `Trainer`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from transformers import (
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainerCallback,
)

from deepspeed_rl.data.locate import Data
from deepspeed_rl.integrations.trl.base_trainer import EvalData
from deepspeed_rl.integrations.trl.online.group_trainer import GroupTrainer
from deepspeed_rl.integrations.trl.online.rloo_algorithm import RLOOAlgorithm
from deepspeed_rl.integrations.trl.online.rloo_config import RLOOConfig
from deepspeed_rl.integrations.trl.sampling.conventions import RewardFunc

if TYPE_CHECKING:
    from peft import LoraConfig


class RLOOTrainer(GroupTrainer):
    """Takes the arguments of TRL's trainer, and refuses by name those that have no counterpart."""

    config_class = RLOOConfig
    algorithm_class = RLOOAlgorithm
    args: RLOOConfig

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: RewardFunc | list[RewardFunc],
        args: RLOOConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        reward_processing_classes: PreTrainedTokenizerBase
        | list[PreTrainedTokenizerBase]
        | None = None,
        callbacks: Sequence[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: "LoraConfig | None" = None,
    ) -> None:
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            peft_config,
            quantization_config,
        )
        self._check_arguments(model, peft_config)
        self._init_sampling(reward_funcs, reward_processing_classes)
        self._load_reference(model, peft_config)
