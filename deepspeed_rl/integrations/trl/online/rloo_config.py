"""TRL's `RLOOConfig`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from deepspeed_rl.integrations.trl.configs.base_config import merge_sections
from deepspeed_rl.integrations.trl.configs.fields import FieldGroups, option
from deepspeed_rl.integrations.trl.configs.former_arguments import accept_former_arguments
from deepspeed_rl.integrations.trl.configs.schedule import Schedule
from deepspeed_rl.integrations.trl.online.group_config import GroupConfig


@accept_former_arguments("max_prompt_length")
@dataclass
class RLOOConfig(GroupConfig):
    """Has the fields of TRL's config, and `rl` for our own settings."""

    field_groups: ClassVar[FieldGroups] = FieldGroups(
        used=("normalize_advantages", "reward_clip_range")
    )

    num_generations: int = option(2, "The samples of each prompt.")
    beta: float = option(0.05, "The KL divergence times this is subtracted from the reward.")
    normalize_advantages: bool = option(False, "Standardize the advantages of each generation.")
    reward_clip_range: tuple[float, float] | None = option(
        None, "The lowest and the highest reward, before the KL penalty."
    )

    def convert_job(self, schedule: Schedule, world_size: int) -> dict[str, Any]:
        algorithm = {
            "advantage": "trl:normalized" if self.normalize_advantages else "leave_one_out",
            "loss": "trl:rloo",
            "average": "sequence",
            "clip_low": self.lower_epsilon,
            "clip_high": self.upper_epsilon,
            "kl_in": "reward",
        }
        return merge_sections(super().convert_job(schedule, world_size), {"algorithm": algorithm})
