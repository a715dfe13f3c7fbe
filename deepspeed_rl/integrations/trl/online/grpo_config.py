"""TRL's `GRPOConfig`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.configs.base_config import merge_sections
from deepspeed_rl.integrations.trl.configs.fields import FieldGroups, option
from deepspeed_rl.integrations.trl.configs.former_arguments import accept_former_arguments
from deepspeed_rl.integrations.trl.configs.schedule import Schedule
from deepspeed_rl.integrations.trl.online.group_config import GroupConfig
from deepspeed_rl.integrations.trl.online.online_samples import STD_EPSILON

# Maps `loss_type` to the nearest `rl.algorithm.average`. online_batches.py has the exact weights.
LOSS_AVERAGES = {
    "grpo": "sequence",
    "sapo": "sequence",
    "dapo": "token",
    "bnpo": "token",
    "cispo": "token",
    "vespo": "token",
    "dr_grpo": "constant",
    "luspo": "constant",
}
CHOICES: dict[str, Collection[str]] = {
    "loss_type": LOSS_AVERAGES,
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "vllm_importance_sampling_mode": (
        "token_truncate",
        "token_mask",
        "sequence_truncate",
        "sequence_mask",
    ),
}
CISPO_MAX_RATIO = 5.0


@accept_former_arguments("max_prompt_length")
@dataclass
class GRPOConfig(GroupConfig):
    """Has the fields of TRL's config, and `rl` for our own settings."""

    field_groups: ClassVar[FieldGroups] = FieldGroups(
        used=(
            *CHOICES,
            "cast_lm_head_to_fp32",
            "delta",
            "sapo_temperature_neg",
            "sapo_temperature_pos",
            "vespo_k_pos",
            "vespo_lambda_pos",
            "vespo_k_neg",
            "vespo_lambda_neg",
            "top_entropy_quantile",
            "entropy_coef",
            "max_tool_calling_iterations",
            "vllm_importance_sampling_correction",
            "vllm_importance_sampling_clip_max",
            "vllm_importance_sampling_clip_min",
            "vllm_importance_sampling_cap",
            "off_policy_mask_threshold",
            "use_bias_correction_kl",
        ),
        refused=("use_adaptive_entropy", "log_completions_hub_repo"),
        # Only `use_adaptive_entropy` reads these.
        without_effect=(
            "entropy_coef_min",
            "entropy_coef_max",
            "entropy_coef_delta",
            "entropy_target",
        ),
    )

    cast_lm_head_to_fp32: bool = option(False, "Compute the logits in float32.")
    delta: float | None = option(None, "The unclipped ratio counts as at most this.")
    sapo_temperature_neg: float = option(1.05, "The steepness of sapo's gate for other advantages.")
    sapo_temperature_pos: float = option(1.0, "The steepness of sapo's gate for positive ones.")
    vespo_k_pos: float = option(2.0, "The power in vespo's weight, for other advantages.")
    vespo_lambda_pos: float = option(3.0, "The decay in vespo's weight, for other advantages.")
    vespo_k_neg: float = option(3.0, "The power in vespo's weight, for negative advantages.")
    vespo_lambda_neg: float = option(2.0, "The decay in vespo's weight, for negative advantages.")
    importance_sampling_level: str = option("token", "One ratio for each token or sequence.")
    multi_objective_aggregation: str = option(
        "sum_then_normalize", "With normalize_then_sum, each reward is standardized by itself."
    )
    scale_rewards: str = option("group", "Divide by the deviation of the group or batch, or none.")
    loss_type: str = option("dapo", f"One of {', '.join(LOSS_AVERAGES)}.")
    top_entropy_quantile: float = option(1.0, "Only this share of tokens, by entropy, is trained.")
    entropy_coef: float = option(0.0, "The entropy times this is subtracted from the loss.")
    use_adaptive_entropy: bool = option(False, "Not supported.")
    entropy_coef_min: float = option(0.0, "For use_adaptive_entropy.")
    entropy_coef_max: float = option(1.0, "For use_adaptive_entropy.")
    entropy_coef_delta: float = option(0.005, "For use_adaptive_entropy.")
    entropy_target: float = option(0.2, "For use_adaptive_entropy.")
    max_tool_calling_iterations: int | None = option(None, "The most turns with tool calls.")
    vllm_importance_sampling_correction: bool = option(
        True, "With use_vllm, weigh the loss by the trainer's probability over the sampler's."
    )
    vllm_importance_sampling_mode: str = option(
        "sequence_mask", "Weigh each token or sequence, and truncate or mask beyond the limits."
    )
    vllm_importance_sampling_clip_max: float | None = option(3.0, "That weight's upper limit.")
    vllm_importance_sampling_clip_min: float | None = option(None, "That weight's lower limit.")
    vllm_importance_sampling_cap: float | None = option(None, "An older name of the upper limit.")
    off_policy_mask_threshold: float | None = option(
        None, "A sequence with a negative advantage has no loss once its mean KL is above this."
    )
    use_bias_correction_kl: bool = option(True, "Multiply the KL term by the ratio.")
    log_completions_hub_repo: str | None = option(None, "Not supported.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scale_rewards = self.reward_scaling
        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.epsilon_high = CISPO_MAX_RATIO
        if self.vllm_importance_sampling_cap is not None:
            self.vllm_importance_sampling_clip_max = self.vllm_importance_sampling_cap

    @property
    def reward_scaling(self) -> str:
        """`scale_rewards` may also be a bool."""
        if isinstance(self.scale_rewards, str):
            return self.scale_rewards
        return "group" if self.scale_rewards else "none"

    @property
    def corrects_for_sampler(self) -> bool:
        return self.use_vllm and self.vllm_importance_sampling_correction

    def check_fields(self) -> None:
        super().check_fields()
        for name, choices in CHOICES.items():
            value = self.reward_scaling if name == "scale_rewards" else getattr(self, name)
            if value not in choices:
                raise InputError(
                    f"{type(self).__name__}'s {name} is {value!r}. "
                    f"Choose from: {', '.join(choices)}."
                )
        if not 0 <= self.top_entropy_quantile <= 1:
            raise InputError(
                f"top_entropy_quantile must lie in [0, 1]; got {self.top_entropy_quantile}."
            )
        low = self.vllm_importance_sampling_clip_min
        high = self.vllm_importance_sampling_clip_max
        if low is not None and high is not None and low >= high:
            raise InputError(
                f"vllm_importance_sampling_clip_min ({low}) must be below "
                f"vllm_importance_sampling_clip_max ({high})."
            )
        is_by_sequence = self.vllm_importance_sampling_mode.startswith("sequence")
        if self.loss_type == "vespo" and self.corrects_for_sampler and is_by_sequence:
            raise InputError(
                'The loss "vespo" needs "token_truncate" or "token_mask" as '
                "vllm_importance_sampling_mode."
            )

    def convert_job(self, schedule: Schedule, world_size: int) -> dict[str, Any]:
        if self.corrects_for_sampler:
            warn_once(
                "vllm_importance_sampling_correction corrects for our own sampler, and the logs "
                "lack TRL's sampling/* metrics. logprob_gap in metrics.jsonl says how far the "
                "sampler is from the trainer."
            )
        algorithm = {
            "advantage": self._name_advantage(),
            "std_epsilon": STD_EPSILON,
            "average": LOSS_AVERAGES[self.loss_type],
            "kl_by_ratio": self.use_bias_correction_kl,
            "entropy_coef": self.entropy_coef,
            **self._convert_loss(),
        }
        if self.router_aux_loss_coef:
            algorithm["balance_coef"] = self.router_aux_loss_coef
        rl = {"fp32_head": self.cast_lm_head_to_fp32, "algorithm": algorithm}
        return merge_sections(super().convert_job(schedule, world_size), rl)

    def _name_advantage(self) -> str:
        """A name that begins with "trl:" is of a function that only this front has."""
        if self.multi_objective_aggregation == "normalize_then_sum":
            return "trl:normalize_then_sum"
        names = {"group": "standardized", "none": "centered", "batch": "trl:batch"}
        return names[self.reward_scaling]

    def _convert_loss(self) -> dict[str, Any]:
        if self.loss_type in ("sapo", "vespo"):
            return {"loss": f"trl:{self.loss_type}"}
        is_by_sequence = self.importance_sampling_level == "sequence"
        if self.loss_type == "cispo":
            if is_by_sequence or self.upper_epsilon < 1:
                return {"loss": "trl:cispo"}
            return {"loss": "cispo", "max_ratio": self.upper_epsilon}
        loss = "sequence_clip" if is_by_sequence else "clip"
        if self.delta is not None:
            loss = "trl:two_sided_clip"
        return {"loss": loss, "clip_low": self.lower_epsilon, "clip_high": self.upper_epsilon}
