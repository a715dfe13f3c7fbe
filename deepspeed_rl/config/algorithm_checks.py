"""Refuses combinations of the "algorithm" section that cannot work, or that have no effect."""

from dataclasses import fields

from deepspeed_rl.algorithms.advantages import ADVANTAGES, GROUP_ADVANTAGES
from deepspeed_rl.algorithms.losses import LOSSES
from deepspeed_rl.config.algorithm import (
    DEFAULT_CLIP,
    MAX_VALUE,
    OWN_TEACHERS,
    PRESETS,
    SIBLING_FIELD,
    SMOOTHED_LOSSES,
    AlgorithmSettings,
    CriticSettings,
    get_preset_value,
)
from deepspeed_rl.errors import InputError, suggest

# Only DPO reads the first keys, and of the others it reads only the second.
_DPO_KEYS = ("beta", "loss_type", "loss_weights", "label_smoothing")
_SHARED_KEYS = ("name", "updates", "epochs", "reference")
# These keys only shape the loss of an advantage.
_ADVANTAGE_LOSS_KEYS = (
    "whiten",
    "loss",
    "clip_low",
    "clip_high",
    "dual_clip",
    "max_ratio",
    "correction",
    "correction_mode",
    "correction_limit",
)


def check_algorithm(
    settings: AlgorithmSettings,
    group_size: int,
    is_greedy: bool,
    max_new_tokens: int,
    can_be_stale: bool,
) -> None:
    """Raises InputError for settings that cannot work, cannot learn or would have no effect."""
    _check_names(settings)
    buffer = settings.overlong_buffer
    if buffer is not None and not 1 <= buffer <= max_new_tokens:
        raise InputError(
            f"rl.algorithm.overlong_buffer must lie in [1, {max_new_tokens}]; got {buffer}."
        )
    if not settings.is_paired:
        _check_sampling(settings, group_size, is_greedy)
    conflict = (
        _find_foreign_key(settings)
        or _find_dpo_conflict(settings)
        or _find_teacher_conflict(settings)
        or _find_context_conflict(settings)
        or _find_divergence_conflict(settings)
        or _find_sft_conflict(settings, group_size, can_be_stale)
        or _find_advantage_conflict(settings)
        or _find_loss_conflict(settings, can_be_stale)
    )
    if conflict:
        raise InputError(f"rl.algorithm.{conflict}.")


def _check_names(settings: AlgorithmSettings) -> None:
    if settings.name not in PRESETS:
        raise InputError(
            f"Unknown algorithm {settings.name!r} in rl.algorithm.name. "
            f"{suggest(settings.name, PRESETS)}"
        )
    for key, known in ("advantage", ADVANTAGES), ("loss", LOSSES):
        value = getattr(settings, key)
        if value not in known and ":" not in value:
            raise InputError(
                f"Unknown {key} {value!r} in rl.algorithm.{key}. {suggest(value, known)}"
            )


def _check_sampling(settings: AlgorithmSettings, group_size: int, is_greedy: bool) -> None:
    if group_size < 2 and (settings.advantage in GROUP_ADVANTAGES or settings.dynamic_sampling):
        cause = f'advantage "{settings.advantage}"'
        if settings.dynamic_sampling:
            cause = "dynamic_sampling"
        raise InputError(
            f'With rl.algorithm.name "{settings.name}", {cause} compares the samples of a prompt, '
            "so one sample teaches nothing. "
            "Set rl.sampling.n_samples_per_prompt to 2 or more."
        )
    if group_size < 2 and settings.has_context_field(SIBLING_FIELD):
        raise InputError(
            f"{{{SIBLING_FIELD}}} in rl.algorithm.teacher_context is another sample of the "
            "same prompt. Set rl.sampling.n_samples_per_prompt to 2 or more."
        )
    allows_greedy = settings.advantage in ("teacher", "one") or settings.has_custom_advantage
    if is_greedy and (group_size > 1 or not allows_greedy):
        raise InputError(
            f"{settings.name} learns from differences between samples, and greedy ones are all "
            "alike. Set rl.sampling.temperature above 0, and top_k to anything but 1."
        )


# Each of the following returns a message that begins with the key at fault, or None.


def _find_foreign_key(settings: AlgorithmSettings) -> str | None:
    if settings.reference and not settings.needs_reference:
        return 'reference has no effect unless kl_coef is set, or name is "dpo"'
    defaults = AlgorithmSettings()
    for key in (field.name for field in fields(settings)):
        if key in _SHARED_KEYS or getattr(settings, key) == getattr(defaults, key):
            continue
        if settings.is_paired and key not in _DPO_KEYS:
            own_keys = ", ".join(_DPO_KEYS)
            return f'{key} has no effect in "dpo", whose keys are {own_keys}. Remove it'
        if not settings.is_paired and key in _DPO_KEYS:
            advice = {"beta": "Set kl_coef", "loss_type": "Set loss and average"}
            return f'{key} has no effect unless name is "dpo". {advice.get(key, "Remove it")}'
    return None


def _find_dpo_conflict(settings: AlgorithmSettings) -> str | None:
    if not settings.is_paired:
        return None
    from deepspeed_rl.algorithms.pair_losses import ALL_PAIR_LOSSES, PAIR_LOSSES

    names = settings.loss_types
    for name in names:
        if name not in ALL_PAIR_LOSSES:
            return f"loss_type {name!r} is unknown. Choose from: {', '.join(PAIR_LOSSES)}"
    if not names:
        return "loss_type is empty. Name a loss"
    weights = settings.loss_weights
    if weights is not None and len(weights) != len(names):
        return f"loss_weights has {len(weights)} weights for the {len(names)} in loss_type"
    if weights and not (any(weights) and all(0 <= each <= MAX_VALUE for each in weights)):
        return f"loss_weights must not be negative, or all 0; got {weights}"
    if settings.label_smoothing == 0.5:
        return "label_smoothing must be below 0.5, at which a preference says nothing"
    if settings.label_smoothing and not set(names) & set(SMOOTHED_LOSSES):
        return f"label_smoothing has no effect unless loss_type is in {list(SMOOTHED_LOSSES)}"
    if "exo_pair" in names and not settings.label_smoothing:
        return 'label_smoothing must be above 0 for the loss "exo_pair". Its paper has 0.001'
    return None


def _find_teacher_conflict(settings: AlgorithmSettings) -> str | None:
    is_distillation = settings.advantage == "teacher"
    if is_distillation and not settings.teacher:
        return "teacher is missing. Set it to the model to learn from"
    if settings.teacher_weight and (is_distillation or not settings.teacher):
        return "teacher_weight needs a teacher and a reward"
    uses_teacher = is_distillation or settings.has_custom_advantage or settings.teacher_weight
    if settings.teacher and not uses_teacher:
        return 'teacher has no effect. Set name to "distill", or set teacher_weight'
    return None


def _find_context_conflict(settings: AlgorithmSettings) -> str | None:
    if settings.success_reward != 1 and not settings.has_context_field(SIBLING_FIELD):
        return f"success_reward has no effect unless teacher_context has {{{SIBLING_FIELD}}}"
    if settings.teacher_context is None:
        if settings.teacher in OWN_TEACHERS:
            return (
                f'teacher is "{settings.teacher}", which knows no more than the policy. Set '
                f'teacher_context, or write "./{settings.teacher}" for a folder of that name'
            )
        if settings.max_context_tokens:
            return "max_context_tokens has no effect without teacher_context"
        return None
    if not settings.teacher:
        return 'teacher_context needs a teacher. Set teacher to "self", "reference" or a model'
    if settings.is_supervised:
        return f'teacher_context is for sampled replies, and "{settings.name}" samples nothing'
    return None


def _find_divergence_conflict(settings: AlgorithmSettings) -> str | None:
    beta = settings.divergence_beta
    if beta is None:
        return None
    if not 0 <= beta <= 1:
        return f'divergence must be "forward_kl", "reverse_kl" or in [0, 1]; got {beta}'
    if settings.advantage != "teacher" and not settings.teacher_weight:
        return 'divergence needs a teacher, and either the name "distill" or teacher_weight'
    if settings.advantage == "teacher":
        for key in _ADVANTAGE_LOSS_KEYS:
            if getattr(settings, key) != get_preset_value(settings.name, key):
                return f"{key} has no effect, because divergence replaces the advantage's loss"
    return None


def _find_sft_conflict(
    settings: AlgorithmSettings, group_size: int, can_be_stale: bool
) -> str | None:
    if settings.is_supervised and (group_size > 1 or can_be_stale):
        key = "rl.max_staleness" if can_be_stale else "rl.sampling.n_samples_per_prompt"
        return (
            f'name is "{settings.name}", which takes each row once, and samples nothing. '
            f"Remove {key}"
        )
    if settings.name == "sft" and settings.balance_coef:
        return 'balance_coef needs the experts that a sampler chose, and "sft" samples nothing'
    if settings.name == "sft" and settings.advantage in ("return", "gae"):
        return f'advantage "{settings.advantage}" needs rewards, and "sft" has none'
    has_equal_advantages = settings.advantage == "one" and (
        not settings.teacher_weight or settings.divergence is not None
    )
    if settings.name == "sft" and settings.whiten and has_equal_advantages:
        return "whiten turns equal advantages into zeros, so nothing would be learned"
    return None


def _find_advantage_conflict(settings: AlgorithmSettings) -> str | None:
    has_critic = settings.advantage == "gae"
    if settings.critic != CriticSettings() and not has_critic:
        return 'critic has no effect. Set name to "ppo"'
    if settings.lam != 1 and not has_critic:
        return 'lam has no effect without a critic. Set name to "ppo"'
    if settings.gamma != 1 and settings.advantage in (*GROUP_ADVANTAGES, "teacher"):
        return "gamma has no effect on this advantage"
    uses_turn_credit = settings.advantage in GROUP_ADVANTAGES or settings.has_custom_advantage
    if settings.turn_credit != "sum" and not uses_turn_credit:
        return "turn_credit has no effect on this advantage"
    if settings.advantage == "decoupled" and settings.turn_credit != "sum":
        return 'turn_credit must be "sum" in GDPO, whose rewards score whole episodes'
    if settings.advantage == "decoupled" and settings.kl_coef and settings.kl_in == "reward":
        return 'kl_in must be "loss" in GDPO, which would standardize away the size of the KL'
    return None


def _find_loss_conflict(settings: AlgorithmSettings, can_be_stale: bool) -> str | None:
    # Other presets change the clips themselves, which is not the user's mistake.
    has_changed_clips = settings.name in ("grpo", "cispo") and (
        settings.clip_low != DEFAULT_CLIP or settings.clip_high != DEFAULT_CLIP
    )
    if settings.loss == "cispo" and (settings.dual_clip or has_changed_clips):
        return "loss is cispo, which has no clips. Set max_ratio instead"

    is_uncorrected = settings.correction == "none" or (
        settings.correction is None and not can_be_stale
    )
    if is_uncorrected and (settings.correction_mode != "truncate" or settings.correction_limit):
        key = "correction_limit" if settings.correction_limit else "correction_mode"
        return f'correction is off, so {key} has no effect. Set it to "token"'

    if settings.advantage == "teacher":
        if settings.dynamic_sampling:
            return "dynamic_sampling reads rewards, which distillation ignores"
        if settings.overlong_penalty:
            return "overlong_penalty is a reward, which distillation ignores"
        if settings.kl_coef and settings.kl_in == "reward":
            return 'kl_in must be "loss" in distillation'
    if settings.kl_coef and settings.kl_in == "loss" and settings.kl_estimator == "k1":
        return (
            'kl_estimator "k1" has a gradient of zero on average. '
            'Use "k2" or "k3", or set kl_in to "reward"'
        )
    return None
