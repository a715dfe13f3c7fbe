"""What `GRPOConfig` and `RLOOConfig` add to `OnlineConfig`: groups, rewards, clips and the KL."""

from dataclasses import dataclass
from typing import Any, ClassVar

from deepspeed_rl.errors import InputError
from deepspeed_rl.integrations.trl.configs.base_config import merge_sections
from deepspeed_rl.integrations.trl.configs.fields import (
    FieldGroups,
    option,
    unsupported_value_error,
)
from deepspeed_rl.integrations.trl.configs.schedule import Schedule
from deepspeed_rl.integrations.trl.online.online_config import OnlineConfig


@dataclass
class GroupConfig(OnlineConfig):
    field_groups: ClassVar[FieldGroups] = FieldGroups(
        used=(
            "num_generations",
            "num_generations_eval",
            "reward_weights",
            "router_aux_loss_coef",
            "generation_batch_size",
            "steps_per_generation",
            "beta",
            "num_iterations",
            "epsilon",
            "epsilon_high",
            "mask_truncated_completions",
            "sync_ref_model",
            "ref_model_mixup_alpha",
            "ref_model_sync_steps",
        ),
        without_effect=(
            "log_multimodal",
            "use_transformers_continuous_batching",
            "transformers_continuous_batching_config",
            "use_transformers_paged",
        ),
    )
    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *OnlineConfig._VALID_DICT_FIELDS,
        "transformers_continuous_batching_config",
    ]

    num_generations: int = option(8, "The samples of each prompt.")
    num_generations_eval: int | None = option(None, "The same, in an evaluation.")
    reward_weights: list[float] | None = option(None, "A weight for each reward function.")
    router_aux_loss_coef: float | None = option(
        None, "The weight of the experts' load-balancing loss. None means the model's own."
    )
    generation_batch_size: int | None = option(None, "The samples of a generation, on all ranks.")
    steps_per_generation: int | None = option(
        None, "A rank's batches in a generation. The default is gradient_accumulation_steps."
    )
    beta: float = option(0.0, "The weight of the KL divergence from the model as it started.")
    num_iterations: int = option(1, "The passes over each generation.")
    epsilon: float = option(0.2, "The lower clip of the ratio is 1 - epsilon.")
    epsilon_high: float | None = option(None, "The upper clip is 1 + this, or 1 + epsilon.")
    mask_truncated_completions: bool = option(False, "Truncated completions have no loss.")
    sync_ref_model: bool = option(False, "Move the reference towards the policy now and then.")
    ref_model_mixup_alpha: float = option(0.6, "The policy's share in the moved reference.")
    ref_model_sync_steps: int = option(512, "The updates between two moves of the reference.")

    log_multimodal: bool = option(True, "Ignored.")
    use_transformers_continuous_batching: bool = option(False, "Ignored: batching is continuous.")
    transformers_continuous_batching_config: dict | str | None = option(None, "Ignored.")
    use_transformers_paged: bool = option(False, "Ignored.")

    def __post_init__(self) -> None:
        super().__post_init__()
        global_batch = self.per_device_train_batch_size * self.world_size
        if self.generation_batch_size is None:
            if self.steps_per_generation is None:
                self.steps_per_generation = self.gradient_accumulation_steps
            self.generation_batch_size = global_batch * self.steps_per_generation
        elif self.steps_per_generation is not None:
            # A copy of a config has both.
            if self.generation_batch_size != global_batch * self.steps_per_generation:
                raise InputError("Set generation_batch_size or steps_per_generation, and not both.")
        elif self.generation_batch_size % global_batch:
            raise InputError(
                f"generation_batch_size is {self.generation_batch_size}, which is no multiple of "
                f"the {global_batch} samples that per_device_train_batch_size gives all ranks."
            )
        else:
            self.steps_per_generation = self.generation_batch_size // global_batch
        self._check_groups()

    @property
    def lower_epsilon(self) -> float:
        """A ratio is positive, so nothing is clipped below 0."""
        return min(self.epsilon, 1.0)

    @property
    def upper_epsilon(self) -> float:
        return self.epsilon if self.epsilon_high is None else self.epsilon_high

    def _check_groups(self) -> None:
        if self.num_generations < 2:
            raise InputError(
                f"num_generations is {self.num_generations}, and an advantage compares at least 2."
            )
        assert self.generation_batch_size is not None
        if self.generation_batch_size % self.num_generations:
            raise InputError(
                f"A generation has {self.generation_batch_size} samples (generation_batch_size), "
                f"which is no multiple of num_generations ({self.num_generations})."
            )

    def check_fields(self) -> None:
        super().check_fields()
        for name in "steps_per_generation", "num_iterations", "ref_model_sync_steps":
            if (getattr(self, name) or 0) < 1:
                raise InputError(f"{name} must be at least 1; got {getattr(self, name)}.")
        assert self.steps_per_generation is not None
        size = self.per_device_train_batch_size * self.world_size * self.steps_per_generation
        if self.generation_batch_size != size:
            raise InputError(
                f"generation_batch_size is {self.generation_batch_size}, and "
                f"per_device_train_batch_size x ranks x steps_per_generation is {size}. "
                "If you change one after the config is made, change them together."
            )
        self._check_groups()
        batches = self.batches_per_generation
        accumulation = self.gradient_accumulation_steps
        if batches % accumulation and accumulation % batches:
            raise unsupported_value_error(
                self,
                "steps_per_generation",
                "An update would mix the end of one generation with a part of the next. Make "
                f"steps_per_generation x num_iterations ({batches}) a multiple or a divisor of "
                f"gradient_accumulation_steps ({accumulation}).",
            )
        if self.sync_ref_model and not self.beta:
            raise InputError("sync_ref_model is set, and with beta=0 there is no reference.")

    def convert_job(self, schedule: Schedule, world_size: int) -> dict[str, Any]:
        algorithm = {"kl_coef": self.beta, "mask_truncated": self.mask_truncated_completions}
        return merge_sections(super().convert_job(schedule, world_size), {"algorithm": algorithm})
