"""TRL's `DistillationTrainer`, on top of our `Trainer`."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainerCallback,
)

from deepspeed_rl.config.reading import Config
from deepspeed_rl.data.locate import Data
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.base_trainer import EvalData
from deepspeed_rl.integrations.trl.configs.base_config import merge_sections
from deepspeed_rl.integrations.trl.model.held_teacher import HeldTeacher
from deepspeed_rl.integrations.trl.online.distillation_algorithm import DistillationAlgorithm
from deepspeed_rl.integrations.trl.online.distillation_config import DistillationConfig
from deepspeed_rl.integrations.trl.online.online_trainer import OnlineTrainer

if TYPE_CHECKING:
    from peft import LoraConfig

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class DistillationTrainer(OnlineTrainer):
    """Takes the arguments of TRL's trainer, and refuses by name those that have no counterpart."""

    config_class = DistillationConfig
    algorithm_class = DistillationAlgorithm
    needs_rewards = False
    args: DistillationConfig
    # It is None if the config's `rl` block chooses the teacher.
    _teacher: HeldTeacher | None = None

    def __init__(
        self,
        model: str | PreTrainedModel,
        teacher_model: str | PreTrainedModel | None = None,
        args: DistillationConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        callbacks: Sequence[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: "LoraConfig | None" = None,
        tools: Sequence[Callable[..., Any]] | None = None,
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
        self.args.to_deepspeed_config(collectives.get_world_size(), self._count_rows())
        is_chosen = (self.args.get_rl_block().get("algorithm") or {}).get("teacher")
        if is_chosen and teacher_model is not None:
            raise InputError("The config's rl block has a teacher too. Remove it or teacher_model.")
        if not is_chosen:
            self._teacher = HeldTeacher(
                teacher_model, self.args, self.model_config, self.processing_class
            )
        self._init_sampling(None, None, tools, environment_factory)

    @property
    def teacher_models(self) -> Mapping[None, PreTrainedModel]:
        """As in TRL, a single teacher has the key None."""
        if not self._teacher:
            raise AttributeError
        if self._get_run() and self._teacher.loaded is None:
            warn_once(
                "The run has loaded its own copy of the teacher, which a change to "
                "trainer.teacher_models does not reach. For that, pass a loaded teacher_model."
            )
        return MappingProxyType({None: self._teacher.get()})

    def _find_context(self) -> int:
        context = super()._find_context()
        if not self._teacher or self._teacher.context >= context:
            return context
        warn_once(
            f"The teacher's context of {self._teacher.context} tokens is shorter than the "
            "student's, so it bounds a prompt with its completion. TRL goes past it."
        )
        return self._teacher.context

    def _build_rl_defaults(self) -> dict[str, Any]:
        algorithm = {"teacher": self._teacher.name} if self._teacher else {}
        return merge_sections(super()._build_rl_defaults(), {"algorithm": algorithm})

    def _build_config(
        self, eval_dataset: EvalData | None, replaced: Mapping[str, Any] | None = None
    ) -> Config:
        config = super()._build_config(eval_dataset, replaced)
        if self._teacher:
            enabled = [name for name in DTYPES if config.deepspeed[name]["enabled"]]
            self._teacher.announce_precision(DTYPES[enabled[0]] if enabled else torch.float32)
        return config

    def _build_objects(self, eval_dataset: EvalData | None) -> dict[str, Any]:
        world_size = collectives.get_world_size()
        if 0 < (self._count_rows() or 0) % self.args.count_generation_rows(world_size) < world_size:
            warn_once("The logged entropy counts all ranks. At an epoch's end, TRL's omits some.")
        teacher = self._teacher.loaded if self._teacher else None
        return super()._build_objects(eval_dataset) | {"teacher": teacher}
