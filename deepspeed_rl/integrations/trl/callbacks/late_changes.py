"""Notices what a script changes on a trainer, its config or its model after a run has read it."""

import torch
from torch import Tensor
from transformers import TrainingArguments

from deepspeed_rl.distributed import zero
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.configs.base_fields import EVALUATION, HUB, LOGGING, SAVING
from deepspeed_rl.integrations.trl.configs.fields import get_defaults
from deepspeed_rl.trainer.callbacks import RunState

# TRL's trainers copy these fields into attributes, and then read the attributes.
COPIED_FIELDS = {
    "epsilon_low": "epsilon",
    "precompute_ref_logps": "precompute_ref_log_probs",
    **{
        name: name
        for name in (
            "beta",
            "entropy_coef",
            "epsilon_high",
            "f_alpha_divergence_coef",
            "f_divergence_type",
            "importance_sampling_level",
            "label_smoothing",
            "ld_alpha",
            "loss_type",
            "mask_truncated_completions",
            "max_completion_length",
            "min_p",
            "multi_objective_aggregation",
            "neftune_noise_alpha",
            "normalize_advantages",
            "num_generations",
            "num_generations_eval",
            "num_iterations",
            "off_policy_mask_threshold",
            "repetition_penalty",
            "reward_clip_range",
            "scale_rewards",
            "shuffle_dataset",
            "temperature",
            "top_entropy_quantile",
            "top_k",
            "top_p",
            "use_adaptive_entropy",
            "use_vllm",
            "use_weighting",
            "vllm_importance_sampling_clip_max",
            "vllm_importance_sampling_clip_min",
            "vllm_importance_sampling_correction",
            "vllm_importance_sampling_mode",
        )
    },
}
# These attributes of TRL's are no plain copies, or scripts change them in place, so we have none.
# A trainer of TRL's has one if its config has the field beside it.
MISSING_ATTRIBUTES = {
    "aux_loss_enabled": "router_aux_loss_coef",
    "chat_template": "max_tool_calling_iterations",
    "chat_template_kwargs": "chat_template_kwargs",
    "environment_factories": "max_tool_calling_iterations",
    "eos_token_ids": "generation_kwargs",
    "generation_config": "generation_kwargs",
    "generation_kwargs": "generation_kwargs",
    "loss_types": "loss_weights",
    "loss_weights": "loss_weights",
    "max_tool_calling_iterations": "max_tool_calling_iterations",
    "reward_funcs": "reward_weights",
    "reward_processing_classes": "reward_weights",
    "reward_weights": "reward_weights",
    "rollout_func": "max_tool_calling_iterations",
    "router_aux_loss_coef": "router_aux_loss_coef",
    "teacher_models": "teacher_model_init_kwargs",
    "tools": "max_tool_calling_iterations",
}
# TRL and transformers read these fields in a trainer's constructor, and we at each run.
CONSTRUCTOR_FIELDS = {
    *COPIED_FIELDS.values(),
    *MISSING_ATTRIBUTES.values(),
    "bf16",
    "cast_lm_head_to_fp32",
    "data_seed",
    "deepspeed",
    "disable_dropout",
    "fp16",
    "fsdp",
    "label_smoothing_factor",
    "per_device_train_batch_size",
    "seed",
    "sync_ref_model",
}
ADVICE = "Set it through the config or the trainer's constructor. It cannot change during training."


def read_copied_field(args: TrainingArguments | None, name: str) -> object:
    """Returns the value of TRL's attribute. Raises KeyError if the trainer has none to read."""
    if _is_missing_attribute(args, name):
        # A script that asks with `hasattr` would leave out its change in silence.
        warn_once(f"Unlike TRL's, this trainer has no attribute {name}. {ADVICE}")
    if not _is_copied_field(args, name):
        raise KeyError(name)
    value = getattr(args, COPIED_FIELDS[name])
    fallbacks = {"epsilon_high": "epsilon", "num_generations_eval": "num_generations"}
    return getattr(args, fallbacks[name]) if value is None and name in fallbacks else value


def refuse_assignment(args: TrainingArguments | None, name: str, value: object) -> None:
    """Raises InputError if this value of a trainer's attribute would change TRL's training."""
    if _is_missing_attribute(args, name) or (
        _is_copied_field(args, name) and value != read_copied_field(args, name)
    ):
        raise InputError(f"TRL would follow a new trainer.{name}, and we would not. {ADVICE}")


def describe_constructor_fields(args: TrainingArguments) -> dict[str, str]:
    """Returns the values as text, which a later change in place does not reach."""
    names = CONSTRUCTOR_FIELDS & get_defaults(type(args)).keys()
    return {name: repr(getattr(args, name)) for name in sorted(names)}


def announce_changed_fields(args: TrainingArguments, first_values: dict[str, str]) -> None:
    """`first_values` is what `describe_constructor_fields` has returned in the constructor."""
    for name, value in describe_constructor_fields(args).items():
        if value != first_values.get(name, value):
            warn_once(
                f"args.{name} has changed since the trainer was made, and the new value counts. "
                "TRL keeps what its constructor has made of the earlier one."
            )


def _is_copied_field(args: TrainingArguments | None, name: str) -> bool:
    return name in COPIED_FIELDS and _has_field(args, COPIED_FIELDS[name])


def _is_missing_attribute(args: TrainingArguments | None, name: str) -> bool:
    return name in MISSING_ATTRIBUTES and _has_field(args, MISSING_ATTRIBUTES[name])


def _has_field(args: TrainingArguments | None, name: str) -> bool:
    return args is not None and name in get_defaults(type(args))


class ChangeWatch:
    """Compares the config and the model before each update with what they were after the last.

    Args:
        args: The config.
        run: The run, which has just started.
        reads_weights: It costs a pass over the weights, and only a callback can change them.
    """

    def __init__(self, args: TrainingArguments, run: RunState, reads_weights: bool) -> None:
        self._args = args
        self._run = run
        names = get_defaults(type(args)).keys() - {*LOGGING, *EVALUATION, *SAVING, *HUB}
        self._fields = {name: repr(getattr(args, name)) for name in sorted(names)}
        self._trainable = self._list_trainable()
        self._weights = []
        # Without a copy in fp32, the optimizer updates the model's own weights.
        self._refresh_copy = getattr(run.optimizer, "refresh_fp32_params", None)
        if reads_weights and self._refresh_copy:
            parameters = run.model.parameters()
            self._weights = [p for p in parameters if p.requires_grad and not zero.is_sharded(p)]
        self.note_update()

    def note_update(self) -> None:
        self._sums = self._sum_weights()

    def check(self) -> None:
        """Call it before an optimizer step."""
        for name, value in self._fields.items():
            if repr(getattr(self._args, name)) != value:
                warn_once(
                    f"args.{name} has changed during training, which need not have the effect "
                    "that it has in TRL. Only those of logs, evaluations and saving may change."
                )
        if self._list_trainable() != self._trainable:
            warn_once(
                "requires_grad has changed during training. Unlike in TRL, a weight that has been "
                "frozen may still move, by the optimizer's momentum and decay."
            )
        if not self._weights or self._sum_weights().equal(self._sums):
            return
        if self._refresh_copy and all(weight.dtype == torch.float32 for weight in self._weights):
            self._refresh_copy()
        else:
            warn_once(
                "A callback has changed the weights. Unlike in TRL, the next update overwrites "
                "that from the optimizer's copy in fp32. With bf16 and fp16 off, it stays."
            )

    def _list_trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._run.model.parameters()]

    def _sum_weights(self) -> Tensor:
        sums = [weight.detach().sum(dtype=torch.float32) for weight in self._weights]
        return torch.stack(sums) if sums else torch.empty(0)
