"""TRL's `DistillationConfig`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from deepspeed_rl.errors import InputError
from deepspeed_rl.integrations.trl.configs.base_config import merge_sections
from deepspeed_rl.integrations.trl.configs.fields import FieldGroups, option
from deepspeed_rl.integrations.trl.configs.former_arguments import accept_former_arguments
from deepspeed_rl.integrations.trl.configs.schedule import Schedule
from deepspeed_rl.integrations.trl.online.online_config import OnlineConfig

# The other values of `beta` are their own `rl.algorithm.divergence`.
DIVERGENCES = {0.0: "forward_kl", 1.0: "reverse_kl"}


@accept_former_arguments("max_prompt_length")
@dataclass
class DistillationConfig(OnlineConfig):
    """Has the fields of TRL's config, and `rl` for our own settings."""

    field_groups: ClassVar[FieldGroups] = FieldGroups(
        used=(
            "beta",
            "teacher_model_revision",
            "teacher_model_init_kwargs",
            "max_tool_calling_iterations",
        ),
        # Only scripts read it. TRL's trainer does not.
        without_effect=("teacher_model_name_or_path",),
    )
    used_columns: ClassVar[tuple[str, ...]] = (*OnlineConfig.used_columns, "teacher_id")
    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *OnlineConfig._VALID_DICT_FIELDS,
        "teacher_model_name_or_path",
        "teacher_model_init_kwargs",
    ]

    teacher_model_name_or_path: dict[str, str] | str | None = option(
        None, "A script passes this to the trainer, as teacher_model."
    )
    teacher_model_revision: str | None = option(None, "The teacher's branch, tag or commit.")
    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None, "For the teacher's from_pretrained."
    )
    beta: float = option(
        1.0, "0 is the forward KL, 1 the reverse KL, and between is the generalized JSD."
    )
    max_tool_calling_iterations: int | None = option(None, "The most turns with tool calls.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_beta()

    def check_fields(self) -> None:
        super().check_fields()
        self._check_beta()
        for name in "num_generations", "num_iterations", "steps_per_generation":
            if name in vars(self):
                raise InputError(
                    f"{type(self).__name__} has {name}, which TRL would ignore: distillation "
                    "samples each prompt once, for one update. Remove it."
                )

    def _check_beta(self) -> None:
        if not 0 <= self.beta <= 1:
            raise InputError(f"beta must lie in [0, 1]; got {self.beta}.")

    def convert_job(self, schedule: Schedule, world_size: int) -> dict[str, Any]:
        algorithm = {"name": "distill", "divergence": DIVERGENCES.get(self.beta, self.beta)}
        return merge_sections(super().convert_job(schedule, world_size), {"algorithm": algorithm})
