"""What the trainers of GRPO, RLOO and distillation share."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from deepspeed_rl.distributed import collectives
from deepspeed_rl.integrations.trl.base_trainer import EvalData
from deepspeed_rl.integrations.trl.model.model_settings import announce_dropout
from deepspeed_rl.integrations.trl.online.online_algorithm import PREFIX, OnlineAlgorithm
from deepspeed_rl.integrations.trl.online.online_batches import RepeatSamplerOrder, StreamEpochs
from deepspeed_rl.integrations.trl.online.online_config import OnlineConfig
from deepspeed_rl.integrations.trl.sampling.sampling_trainer import SamplingTrainer


class OnlineTrainer(SamplingTrainer):
    tokenizer_options: ClassVar = {"truncation_side": "left", "padding_side": "left"}
    algorithm_class: ClassVar[type[OnlineAlgorithm]]
    args: OnlineConfig

    def _count_rows(self) -> int | None:
        if self.train_dataset is None and self.args.max_steps > 0:
            # For an environment without rows, TRL makes each generation an epoch.
            return self.args.count_generation_rows(collectives.get_world_size())
        return super()._count_rows()

    def _build_objects(self, eval_dataset: EvalData | None) -> dict[str, Any]:
        objects = super()._build_objects(eval_dataset) | {"algorithm": self._prepare_algorithm()}
        args = self.args
        written = args.get_rl_block()
        # These settings of ours ask for our own order.
        if "prompts_per_step" in written or {"shuffle", "stream"} & written.get("data", {}).keys():
            return objects
        generation_rows = args.count_generation_rows(collectives.get_world_size())
        order = (generation_rows, args.seed, bool(args.shuffle_dataset))
        if num_rows := self._count_rows():
            objects["row_order"] = RepeatSamplerOrder(num_rows, *order)
        elif hasattr(self.train_dataset, "set_epoch") and hasattr(self.train_dataset, "shuffle"):
            objects["data"] = StreamEpochs(self.train_dataset, *order)
        return objects

    def _prepare_algorithm(self) -> functools.partial[OnlineAlgorithm]:
        if not self.args.disable_dropout:
            announce_dropout(self.model_config)
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        return functools.partial(
            self.algorithm_class,
            args=self.args,
            num_rows=self._count_rows(),
            pad_token_id=tokenizer.pad_token_id,
            balance_coef=self._find_balance_coef(),
        )

    def _find_balance_coef(self) -> float:
        """Returns TRL's weight of the routers' auxiliary loss."""
        return 0.0

    def _convert_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        converted = {}
        for name, value in metrics.items():
            name = name.removeprefix("eval/")
            if name.startswith(PREFIX):
                converted[name.removeprefix(PREFIX)] = value
        return self._rename_rewards(converted) | self._convert_tool_metrics(metrics)
