"""The "algorithm" section: independent switches, and presets that set them.

The defaults are GRPO's.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

from deepspeed_rl.config.fields import setting
from deepspeed_rl.errors import InputError

# This bound keeps infinity out of a setting that has no natural limit.
MAX_VALUE = 1e9
DEFAULT_CLIP = 0.2

# These teachers are models that the run has under another name.
OWN_TEACHERS = ("self", "reference")
# The rewards fill these fields of `teacher_context`.
FEEDBACK_FIELD = "feedback"
SIBLING_FIELD = "successful_reply"
# By default a teacher's context may hold a whole reply, and this many tokens more.
EXTRA_CONTEXT_TOKENS = 1024

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "centered", "average": "constant"},
    "dapo": {"clip_high": 0.28, "dynamic_sampling": True, "overlong_penalty": 1.0},
    "gspo": {"loss": "sequence_clip", "clip_low": 3e-4, "clip_high": 4e-4, "average": "sequence"},
    "cispo": {"loss": "cispo"},
    "rloo": {"advantage": "leave_one_out"},
    "gdpo": {"advantage": "decoupled", "std_epsilon": 1e-4},
    "reinforce_pp": {"advantage": "return", "whiten": True},
    "ppo": {"advantage": "gae"},
    "sft": {"advantage": "one", "loss": "likelihood"},
    "dpo": {},
    "distill": {"advantage": "teacher"},
}
# These train on the data's own replies.
SUPERVISED_PRESETS = ("sft", "dpo")
SMOOTHED_LOSSES = ("robust", "exo_pair", "udpo", "aot", "aot_unpaired")
# These are the switches that any preset sets.
PRESET_KEYS = tuple(dict.fromkeys(key for preset in PRESETS.values() for key in preset))


def get_preset_value(name: str, key: str) -> object:
    """Returns the default of a switch under the preset `name`."""
    return PRESETS[name].get(key, getattr(AlgorithmSettings, key))


@dataclass(frozen=True)
class CriticSettings:
    model: str | None = setting(
        None, "The critic starts from this model. If null, it starts as a copy of the policy."
    )
    optimizer: dict[str, Any] = setting(
        lambda: {"type": "AdamW", "params": {"lr": 1e-5}},
        "This is the critic's optimizer, in DeepSpeed's form. The default is AdamW at 1e-5.",
    )
    scheduler: dict[str, Any] | None = setting(
        None, "This is the critic's learning rate schedule, in DeepSpeed's form."
    )
    warmup_steps: int = setting(
        0, "Only the critic learns in this many steps at the start.", ge=0, le=MAX_VALUE
    )
    value_clip: float = setting(
        0.5, "The value loss clips a value at this distance from its old one.", ge=0, le=MAX_VALUE
    )


@dataclass(frozen=True)
class AlgorithmSettings:
    name: str = setting("grpo", "This preset sets the defaults of the other keys in this block.")
    advantage: str = setting(
        "standardized",
        'The advantage estimator is one of those in algorithms.md, or "file.py:function".',
    )
    std_epsilon: float = setting(
        1e-6,
        "This is added to the standard deviation that a group's advantages are divided by.",
        ge=0,
        le=MAX_VALUE,
    )
    whiten: bool = setting(False, "If true, the advantages are standardized over the whole step.")
    turn_credit: Literal["sum", "return_to_go"] = setting(
        "sum", "A turn is credited with its episode's summed reward, or with its return to go."
    )
    gamma: float = setting(
        1.0, "Rewards are discounted by this factor from one action to the next.", ge=0, le=1
    )
    lam: float = setting(1.0, "This is the lambda of generalized advantage estimation.", ge=0, le=1)
    loss: str = setting(
        "clip", 'The policy loss is clip, sequence_clip, cispo, likelihood or "file.py:function".'
    )
    average: Literal["token", "sequence", "constant"] = setting(
        "token",
        "The loss is averaged over all actions, over each episode and then all episodes, "
        "or over `max_new_tokens` for each episode.",
    )
    clip_low: float = setting(
        DEFAULT_CLIP, "The lower PPO clip of the ratio is 1 - `clip_low`.", ge=0, le=1
    )
    clip_high: float = setting(
        DEFAULT_CLIP, "The upper PPO clip of the ratio is 1 + `clip_high`.", ge=0, le=MAX_VALUE
    )
    dual_clip: float | None = setting(
        None,
        "Where the advantage is negative, the ratio counts as at most this. Null sets no limit.",
        ge=1,
        le=MAX_VALUE,
    )
    max_ratio: float = setting(
        5.0, "The cispo loss caps its importance weight at this value.", ge=1, le=MAX_VALUE
    )
    kl_coef: float = setting(
        0.0,
        "This weighs the KL divergence from the reference.",
        ge=0,
        le=MAX_VALUE,
    )
    kl_in: Literal["loss", "reward"] = setting(
        "loss", "The KL penalty is added to the loss, or subtracted from the reward."
    )
    kl_estimator: Literal["k1", "k2", "k3"] | None = setting(
        None, "This estimates the KL divergence. Null means k3 in the loss, and k1 in the reward."
    )
    kl_by_ratio: bool = setting(
        False, "If true, the KL term in the loss is multiplied by the ratio, as in TRL."
    )
    entropy_coef: float = setting(
        0.0, "The entropy times this is subtracted from the loss.", ge=-MAX_VALUE, le=MAX_VALUE
    )
    balance_coef: float = setting(
        0.0, "This weighs the load-balancing loss of a mixture of experts.", ge=0, le=MAX_VALUE
    )
    correction: Literal["none", "token", "sequence"] | None = setting(
        None,
        "Importance weights for each token or sequence correct for the sampler's distribution. "
        "Null means token if samples can be stale, and none otherwise.",
    )
    correction_mode: Literal["truncate", "mask"] = setting(
        "truncate", "An importance weight above `correction_limit` becomes that limit, or 0."
    )
    correction_limit: float | None = setting(
        None,
        "This is the largest importance weight. Null means 2 to truncate, and 5 to mask.",
        ge=1,
        le=MAX_VALUE,
    )
    sampling_mask: bool = setting(
        True,
        "If true, the loss normalizes each token's probability over the tokens that the sampler "
        "could choose, after `top_k`, `top_p`, `min_p`, `suppress_tokens` and `min_new_tokens`.",
    )
    dynamic_sampling: bool = setting(
        False, "If true, a group whose rewards are all equal is replaced by a new one."
    )
    max_sampling_tries: int = setting(
        4,
        "Dynamic sampling looks at no more than this many times `prompts_per_step` groups a step.",
        ge=1,
        le=MAX_VALUE,
    )
    oversampling: bool | None = setting(
        None,
        "If true, dynamic sampling starts more groups than a step needs, and aborts those that "
        "are left over. If false, it replaces groups in waves. Null means true on a GPU where "
        "that is faster by estimate or a curriculum or sampler chooses the rows, unless the user's "
        "rollout code has a state.",
    )
    overlong_penalty: float = setting(
        0.0, "A response of `max_new_tokens` tokens loses this much reward.", ge=0, le=MAX_VALUE
    )
    overlong_buffer: int | None = setting(
        None,
        "The overlong penalty rises from 0 over this many tokens before `max_new_tokens`. "
        "Null means a fifth of `max_new_tokens`.",
    )
    mask_truncated: bool = setting(False, "If true, truncated episodes are left out of the loss.")
    updates: int = setting(
        1, "A step's samples are split into this many optimizer updates.", ge=1, le=MAX_VALUE
    )
    epochs: int = setting(
        1, "Training passes this many times over a step's samples.", ge=1, le=MAX_VALUE
    )
    reference: str | None = setting(
        None, "DPO and `kl_coef` compare with this model. Null means the policy as it started."
    )
    teacher: str | None = setting(
        None,
        'The policy is distilled from this model. With a `teacher_context`, it may be "self", the '
        'policy as it is now, or "reference", the policy as it started.',
    )
    teacher_context: str | list[str] | None = setting(
        None,
        "Only the teacher is shown this text, after the prompt or around {prompt}. It may name the "
        "row's columns, the rewards' {feedback}, and a {successful_reply} of the same group. "
        "A list has paragraphs, and one with an empty field is left out.",
    )
    max_context_tokens: int | None = setting(
        None,
        "A `teacher_context` of more tokens than this is left out. "
        "Null means 1024 more than `max_new_tokens`.",
        ge=1,
        le=MAX_VALUE,
    )
    success_reward: float = setting(
        1.0,
        "A reply with at least this reward may be the {successful_reply} of `teacher_context`.",
        ge=-MAX_VALUE,
        le=MAX_VALUE,
    )
    teacher_weight: float = setting(
        0.0,
        "Beside a reward, this weighs the teacher's advantage or its `divergence`.",
        ge=0,
        le=MAX_VALUE,
    )
    divergence: Literal["forward_kl", "reverse_kl"] | float | None = setting(
        None,
        "Distillation minimizes this divergence from the teacher, over the whole vocabulary. A "
        "number is the beta of the generalized Jensen-Shannon divergence, from 0 (forward KL) to "
        "1 (reverse KL). With null, only the sampled token is compared.",
    )
    critic: CriticSettings = setting(CriticSettings, "This block sets up PPO's value model.")
    beta: float = setting(
        0.1,
        "In DPO, a reply's reward is this times its log-ratio to the reference.",
        gt=0,
        le=MAX_VALUE,
    )
    loss_type: str | list[str] = setting(
        "sigmoid", "DPO's loss is one of those in algorithms.md, or the sum of a list of them."
    )
    loss_weights: list[float] | None = setting(
        None, "These weigh the losses in `loss_type`. Null means 1 for each."
    )
    label_smoothing: float = setting(
        0.0,
        "DPO's losses robust, exo_pair and udpo take a preference to be wrong this often.",
        ge=0,
        le=0.5,
    )

    @property
    def is_supervised(self) -> bool:
        """True if the run trains on the data's own replies."""
        return self.name in SUPERVISED_PRESETS

    @property
    def is_paired(self) -> bool:
        """True if each row is a chosen and a rejected reply."""
        return self.name == "dpo"

    @property
    def uses_advantages(self) -> bool:
        """False for DPO, and for SFT unless one of RL's switches changes its loss."""
        if self.name != "sft":
            return not self.is_paired
        terms = (self.kl_coef, self.entropy_coef, self.teacher_weight)
        return any(terms) or (self.advantage, self.loss) != ("one", "likelihood")

    @property
    def needs_reference(self) -> bool:
        """True if the policy is compared with a reference."""
        return self.is_paired or bool(self.kl_coef) or self.teacher == "reference"

    @property
    def teacher_model(self) -> str | None:
        """The name of the teacher, if that is a model of its own."""
        return None if self.teacher in OWN_TEACHERS else self.teacher

    @property
    def context_paragraphs(self) -> list[str]:
        """`teacher_context` as a list, which is empty without one."""
        context = self.teacher_context
        return [context] if isinstance(context, str) else list(context or ())

    def has_context_field(self, name: str) -> bool:
        """True if `teacher_context` has this field, or one within it."""
        return any(re.search(rf"\{{{name}[.}}]", text) for text in self.context_paragraphs)

    def count_context_tokens(self, max_new_tokens: int) -> int:
        """Returns the most tokens that a teacher reads beyond the policy's sequence."""
        if self.teacher_context is None:
            return 0
        return self.max_context_tokens or EXTRA_CONTEXT_TOKENS + max_new_tokens

    @property
    def divergence_beta(self) -> float | None:
        """`divergence` as a number from 0 to 1, or None without one."""
        if isinstance(self.divergence, str):
            return 0.0 if self.divergence == "forward_kl" else 1.0
        return self.divergence

    @property
    def weighted_loss_types(self) -> list[tuple[str, float]]:
        """DPO's losses, each with its weight."""
        names = self.loss_types
        return list(zip(names, self.loss_weights or [1.0] * len(names), strict=True))

    @property
    def loss_types(self) -> list[str]:
        """The names of DPO's losses."""
        return [self.loss_type] if isinstance(self.loss_type, str) else list(self.loss_type)

    def resolve_overlong_buffer(self, max_new_tokens: int) -> int:
        return self.overlong_buffer or max(1, max_new_tokens // 5)

    def compute_filter_budget(self, groups_per_step: int) -> int:
        """Returns the most groups that dynamic sampling may filter out in a step."""
        return (self.max_sampling_tries - 1) * groups_per_step

    def check_warmup(self, steps: int) -> None:
        """Raises InputError if only the critic would learn in a run of this many steps."""
        if self.critic.warmup_steps >= steps:
            raise InputError(
                "rl.algorithm.critic.warmup_steps leaves the policy no step. Lower it."
            )

    @property
    def has_custom_advantage(self) -> bool:
        """True if the advantage is a user's function."""
        return ":" in self.advantage
