"""Refuses a trainer that replaces a method of transformers' or TRL's that never runs here."""

import inspect

from transformers import Trainer

from deepspeed_rl.errors import InputError

# The methods that TRL's five trainers add to those of transformers'.
TRL_METHODS = frozenset(
    {
        "_calculate_rewards",
        "_compute_loss",
        "_generate",
        "_generate_and_score_completions",
        "_generate_single_turn",
        "_get_last_hidden_state",
        "_get_per_token_logps_and_entropies",
        "_get_tool_suffix_ids",
        "_log_completion_extra",
        "_log_metric",
        "_precompute_ref_logps",
        "_prepare_dataset",
        "_reject_skip_prepare_without_labels",
        "_send_telemetry",
        "_tokenize_prompts",
        "_tool_call_loop",
        "compute_ref_log_probs",
        "get_gamma_weights",
        "get_high_entropy_mask",
        "get_off_policy_mask",
    }
)
# Subclasses that were written for earlier versions of TRL override these.
FORMER_TRL_METHODS = frozenset(
    {
        "_get_per_token_logps",
        "_move_model_to_vllm",
        "compute_liger_loss",
        "concatenated_forward",
        "dpo_loss",
        "get_batch_loss_metrics",
        "tokenize_row",
    }
)
# A script calls these itself, or we call them wherever transformers' trainer does.
CALLED_METHODS = frozenset(
    {
        "add_callback",
        "create_model_card",
        "end",
        "evaluate",
        "hyperparameter_search",
        "is_local_process_zero",
        "is_world_process_zero",
        "log",
        "log_metrics",
        "metrics_format",
        "pop_callback",
        "predict",
        "push_to_hub",
        "remove_callback",
        "save_metrics",
        "save_model",
        "save_state",
        "train",
    }
)


def refuse_overrides(trainer: object) -> None:
    """Looks at the user's classes, mixins included, and at the instance itself."""
    inherited = {name for name, _ in inspect.getmembers(Trainer, inspect.isfunction)}
    never_called = (inherited | TRL_METHODS | FORMER_TRL_METHODS) - CALLED_METHODS
    namespaces = [vars(trainer), *map(vars, type(trainer).__mro__)]
    overridden = set()
    for namespace in namespaces:
        for name in never_called & namespace.keys():
            if not name.startswith("__") and is_users_method(namespace[name]):
                overridden.add(name)
    if overridden:
        raise InputError(
            f"{type(trainer).__name__} overrides {', '.join(sorted(overridden))}, which "
            "deepspeed_rl never calls, so it would train something else than in TRL. Remove the "
            "override. A loss or advantages of your own go into rl={'algorithm': {...}}, an "
            "optimizer into the config, and other code into a callback."
        )


def is_users_method(value: object) -> bool:
    if not callable(value) and not inspect.ismethoddescriptor(value):
        return False
    module = str(getattr(value, "__module__", ""))
    return not module.startswith(("deepspeed_rl.", "transformers."))
