"""What the configs share: transformers' `TrainingArguments`, with TRL's defaults."""

import json
import logging
import math
import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import patch_environment
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from deepspeed_rl.concurrency.devices import is_bf16_gpu
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError
from deepspeed_rl.integrations.trl.configs.base_fields import (
    BASE_FIELD_GROUPS,
    announce_differences,
    check_base_fields,
)
from deepspeed_rl.integrations.trl.configs.deepspeed_config import convert_deepspeed_part
from deepspeed_rl.integrations.trl.configs.fields import (
    FieldGroups,
    read_extra_field,
    refuse_set_fields,
)
from deepspeed_rl.integrations.trl.configs.schedule import Schedule

logger = logging.getLogger(__name__)

# With this, a command line may give the flag without a value.
OPTIONAL_VALUE = {"nargs": "?", "const": True}
# Without a `save_total_limit`, TRL deletes no checkpoint.
KEEP_ALL_CHECKPOINTS = 1_000_000


@dataclass
class BaseConfig(TrainingArguments):
    """A subclass adds its fields and `field_groups`, and defines `convert_job`."""

    field_groups: ClassVar[FieldGroups] = BASE_FIELD_GROUPS

    logging_steps: float = field(
        default=10,
        metadata={"help": "Updates between two logs. Below 1, it is a fraction of the run."},
    )
    gradient_checkpointing: bool | None = field(
        default=None,
        metadata={"help": "Without effect: it is on if memory needs it."} | OPTIONAL_VALUE,
    )
    bf16: bool | None = field(
        default=None,
        metadata={"help": "Train in bfloat16. That is the default, unless fp16 is set."}
        | OPTIONAL_VALUE,
    )
    # TRL has no such field. It is by keyword only, so that the others keep their positions.
    rl: dict | str | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "An rl block of ds.json. It overrides what the other fields imply."},
    )

    def __post_init__(self) -> None:
        # Scripts count on the process group once their config exists.
        if self.world_size > 1 and "RANK" in os.environ and not dist.is_initialized():
            collectives.init_process_group(self.device)
        if self.bf16 is None:
            # Where TRL would refuse its own default, the run is in fp32.
            self.bf16 = not self.fp16 and (self.use_cpu or is_bf16_gpu(self.device))
        self.activation_checkpointing: bool | None
        if self.gradient_checkpointing is None:
            # transformers 5.23 has renamed the field.
            if not hasattr(self, "activation_checkpointing"):
                self.gradient_checkpointing = True
            elif self.activation_checkpointing is None:
                self.activation_checkpointing = True
        for name in "output_dir", "deepspeed":
            if isinstance(getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(getattr(self, name)))
        if self.rl is None:
            self.rl = {}
        self._parse_json_fields()
        self._run_base_post_init()

    def _parse_json_fields(self) -> None:
        """A command line gives a dict as JSON."""
        for name in "rl", "deepspeed":
            text = getattr(self, name)
            if isinstance(text, str) and text.startswith("{"):
                try:
                    setattr(self, name, json.loads(text))
                except json.JSONDecodeError as error:
                    raise InputError(
                        f"{type(self).__name__}'s {name} is no JSON: {error}."
                    ) from None

    def _run_base_post_init(self) -> None:
        """Hides from transformers what it would refuse on a CPU, and DeepSpeed's config.

        With that config, it would shard every model as it loads.
        """
        hidden = {"bf16": False, "bf16_full_eval": False, "deepspeed": None}
        if self.device.type == "cpu":
            hidden["tf32"] = None
        values = {name: getattr(self, name) for name in hidden}
        self.__dict__.update(hidden)
        with patch_environment(accelerate_use_deepspeed="false"):
            super().__post_init__()
        self.__dict__.update(values)
        if self.bf16 and self.fp16:
            raise InputError(f"{type(self).__name__} has both bf16 and fp16. Choose one.")
        if self.bf16:
            self.mixed_precision = "bf16"

    # transformers would set up devices through accelerate, and reset the script's Accelerator.
    @property
    def device(self) -> torch.device:
        return collectives.get_local_device()

    @property
    def n_gpu(self) -> int:
        return int(self.device.type == "cuda")

    @property
    def world_size(self) -> int:
        return collectives.get_world_size()

    @property
    def process_index(self) -> int:
        return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))

    @property
    def local_process_index(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def parallel_mode(self) -> ParallelMode:
        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @property
    def distributed_state(self) -> PartialState:
        return PartialState(cpu=self.device.type == "cpu")

    def get_rl_block(self) -> dict[str, Any]:
        """Returns the settings of ours that the user has given."""
        rl = read_extra_field(self, "rl") or {}
        if not isinstance(rl, dict):
            raise InputError(f"{type(self).__name__}'s rl must be a dict; got {rl!r}.")
        return rl

    def check_fields(self) -> None:
        """Raises InputError, with the field's name, for a value that we cannot follow."""
        refuse_set_fields(self)
        check_base_fields(self)

    def plan_schedule(self, world_size: int, num_rows: int | None) -> Schedule:
        """Returns the schedule of a trainer that makes one update of each batch of rows.

        Args:
            world_size: The number of ranks. TRL's batch sizes are per rank.
            num_rows: The length of the training data, or None if it has none.
        """
        micro_batch = self.per_device_train_batch_size * world_size
        updates_per_epoch = None
        micro_batches = None
        if num_rows is not None:
            rounded = math.floor if self.dataloader_drop_last else math.ceil
            micro_batches = rounded(num_rows / micro_batch)
            if num_rows and not micro_batches:
                raise InputError(
                    f"dataloader_drop_last leaves nothing: a batch has {micro_batch} rows, and the "
                    f"data has {num_rows}."
                )
            updates_per_epoch = max(1, math.ceil(micro_batches / self.gradient_accumulation_steps))
        return Schedule(
            rows_per_step=micro_batch * self.gradient_accumulation_steps,
            updates_per_step=1,
            total_updates=self.count_updates(updates_per_epoch),
            updates_per_epoch=updates_per_epoch,
            batches_per_epoch=micro_batches,
        )

    def count_updates(self, updates_per_epoch: int | None) -> int:
        """Returns the length of the run, which `max_steps` or `num_train_epochs` gives."""
        if self.max_steps > 0:
            return int(self.max_steps)
        if updates_per_epoch is None:
            raise InputError("Set max_steps: the data has no length.")
        return math.ceil(self.num_train_epochs * updates_per_epoch)

    def convert_job(self, schedule: Schedule, world_size: int) -> dict[str, Any]:
        """Returns the subclass's part of the `rl` block. It overrides the base's part."""
        return {}

    def to_deepspeed_config(self, world_size: int, num_rows: int | None) -> dict[str, Any]:
        """Returns the equivalent of ds.json. The arguments are those of `plan_schedule`."""
        self.check_fields()
        announce_differences(self, num_rows)
        schedule = self.plan_schedule(world_size, num_rows)
        rl = {
            "output_dir": os.fspath(self.output_dir),
            "seed": self.seed,
            "steps": schedule.steps,
            "prompts_per_step": schedule.rows_per_step,
        }
        rl = merge_sections(rl, self._convert_intervals(schedule))
        rl = merge_sections(rl, self.convert_job(schedule, world_size))
        rl = merge_sections(rl, self.get_rl_block())
        config = convert_deepspeed_part(self, schedule.total_updates, world_size)
        return config | {"rl": rl}

    def _convert_intervals(self, schedule: Schedule) -> dict[str, Any]:
        def convert(strategy: str, interval: float, default: int) -> int:
            if strategy == "epoch":
                interval = schedule.updates_per_epoch or schedule.total_updates
            elif strategy != "steps":
                return default
            # In TRL, an interval below 1 is a fraction of the run.
            if interval < 1:
                return math.ceil(interval * schedule.steps)
            return math.ceil(interval / schedule.updates_per_step)

        eval_interval = self.eval_steps or self.logging_steps
        return {
            "checkpoint": {
                "every": convert(self.save_strategy, self.save_steps, 0),
                "keep": self.save_total_limit or KEEP_ALL_CHECKPOINTS,
            },
            "eval": {"every": convert(self.eval_strategy, eval_interval, schedule.steps)},
        }


def merge_sections(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns `base` with the overrides applied. A section keeps the keys that they do not name."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            value = merge_sections(merged[key], value)
        merged[key] = value
    return merged
