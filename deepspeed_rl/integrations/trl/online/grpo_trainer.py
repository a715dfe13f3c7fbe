"""TRL's `GRPOTrainer`, on top of our `Trainer`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from transformers import (
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainerCallback,
)

from deepspeed_rl.data.locate import Data
from deepspeed_rl.errors import InputError
from deepspeed_rl.integrations.trl.base_trainer import EvalData
from deepspeed_rl.integrations.trl.online.group_trainer import GroupTrainer
from deepspeed_rl.integrations.trl.online.grpo_algorithm import GRPOAlgorithm
from deepspeed_rl.integrations.trl.online.grpo_config import GRPOConfig
from deepspeed_rl.integrations.trl.sampling.conventions import RewardFunc

if TYPE_CHECKING:
    from peft import LoraConfig


class GRPOTrainer(GroupTrainer):
    """Takes the arguments of TRL's trainer, and refuses by name those that have no counterpart."""

    config_class = GRPOConfig
    algorithm_class = GRPOAlgorithm
    args: GRPOConfig

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: RewardFunc | list[RewardFunc] | None = None,
        args: GRPOConfig | None = None,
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
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., Any] | None = None,
        environment_factory: Any = None,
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
        if rollout_func:
            raise InputError(
                "GRPOTrainer's rollout_func has no counterpart here, since it samples with TRL's "
                "own engine. Use environment_factory, or a workflow of deepspeed_rl.Trainer."
            )
        self._init_sampling(reward_funcs, reward_processing_classes, tools, environment_factory)
        self._load_reference(model, peft_config)
