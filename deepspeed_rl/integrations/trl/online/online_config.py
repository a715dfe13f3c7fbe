"""What the configs of GRPO, RLOO and distillation share beside sampling: the batches."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from deepspeed_rl.errors import warn_once
from deepspeed_rl.integrations.trl.configs.base_config import merge_sections
from deepspeed_rl.integrations.trl.configs.fields import FieldGroups, option
from deepspeed_rl.integrations.trl.configs.schedule import Schedule
from deepspeed_rl.integrations.trl.sampling.generation import GenerationFields


@dataclass
class OnlineConfig(GenerationFields):
    """TRL cuts a generation into `steps_per_generation` batches for each rank, and goes through
    them `num_iterations` times. It updates after every `gradient_accumulation_steps` batches.
    """

    field_groups: ClassVar[FieldGroups] = FieldGroups(
        used=("model_init_kwargs", "trust_remote_code", "disable_dropout", "shuffle_dataset"),
        # TRL's sampler has its own seed and its own remainder, and its losses count no labels.
        without_effect=("pad_to_multiple_of", "data_seed", "average_tokens_across_devices"),
    )

    # With `remove_unused_columns`, a row keeps only these.
    used_columns: ClassVar[tuple[str, ...]] = ("prompt", "image", "images", "environment")

    learning_rate: float = option(1e-6, "The peak learning rate.")
    model_init_kwargs: dict[str, Any] | str | None = option(None, "For from_pretrained.")
    trust_remote_code: bool = option(False, "Run the code that comes with the model.")
    disable_dropout: bool = option(False, "Turn off all dropout, also the adapter's.")
    shuffle_dataset: bool | None = option(True, "Shuffle the rows for each epoch.")
    pad_to_multiple_of: int | str | None = option("auto", "Ignored: sequences are packed.")

    # These are fields only in `GroupConfig`. Distillation samples once for each update.
    num_generations = 1
    num_iterations = 1

    @property
    def num_generations_eval(self) -> int | None:
        return None

    @property
    def steps_per_generation(self) -> int | None:
        return self.gradient_accumulation_steps

    @property
    def reward_weights(self) -> list[float] | None:
        return None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pad_to_multiple_of == "auto":
            self.pad_to_multiple_of = None

    @property
    def batches_per_generation(self) -> int:
        """The forward passes that a rank of TRL makes on a generation, in all iterations."""
        assert self.steps_per_generation is not None
        return self.steps_per_generation * self.num_iterations

    @property
    def generations_per_step(self) -> int:
        """The weights do not change within an update, so we sample its generations together."""
        return max(1, self.gradient_accumulation_steps // self.batches_per_generation)

    def count_generation_rows(self, world_size: int) -> int:
        assert self.steps_per_generation is not None
        samples = self.per_device_train_batch_size * world_size * self.steps_per_generation
        return samples // self.num_generations

    def plan_schedule(self, world_size: int, num_rows: int | None) -> Schedule:
        """An epoch has whole generations, and drops the rows that are left over."""
        rows = self.count_generation_rows(world_size)
        accumulation = self.gradient_accumulation_steps
        updates_per_epoch = None
        batches = None
        if num_rows is not None:
            if 0 < num_rows < rows:
                warn_once(
                    f"A generation takes {rows} prompts, and the dataset has {num_rows}. TRL would "
                    "train on nothing. Here, rows are repeated to fill each generation."
                )
            batches = max(1, num_rows // rows) * self.batches_per_generation
            updates_per_epoch = math.ceil(batches / accumulation)
        return Schedule(
            rows_per_step=rows * self.generations_per_step,
            updates_per_step=max(1, self.batches_per_generation // accumulation),
            total_updates=self.count_updates(updates_per_epoch),
            updates_per_epoch=updates_per_epoch,
            batches_per_epoch=batches,
        )

    def convert_job(self, schedule: Schedule, world_size: int) -> dict[str, Any]:
        assert self.steps_per_generation is not None
        updates, remainder = divmod(self.steps_per_generation, self.gradient_accumulation_steps)
        updates = 1 if remainder else updates
        eval_samples = self.num_generations_eval or self.num_generations
        rl = {
            "trust_remote_code": self.trust_remote_code,
            "data": {"shuffle": bool(self.shuffle_dataset)},
            "sampling": {"n_samples_per_prompt": self.num_generations},
            "eval": {"sampling": {"n_samples_per_prompt": eval_samples}},
            "algorithm": {"updates": updates, "epochs": schedule.updates_per_step // updates},
        }
        return merge_sections(super().convert_job(schedule, world_size), rl)
