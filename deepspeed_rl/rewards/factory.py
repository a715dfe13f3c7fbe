"""Builds the `Scorer` for one entry of `rl.reward`.

A new built-in function is written in builtin.py, and named in `FUNCTION_REWARDS`. A new `Scorer`
class is named in `CLASS_REWARDS`, and built in `_build_class_scorer`.
"""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic
import torch

from deepspeed_rl.config.settings import SandboxSettings
from deepspeed_rl.config.tasks import RewardSettings
from deepspeed_rl.errors import InputError, suggest
from deepspeed_rl.memory.usage import ranks_on_this_machine
from deepspeed_rl.plugins import get_object_name, import_extra, load_object, resolve_model_path
from deepspeed_rl.rewards import builtin
from deepspeed_rl.rewards.answers import parse_kernel_answer
from deepspeed_rl.rewards.functions import FunctionScorer
from deepspeed_rl.rewards.kernel_scorer import KERNEL_REWARDS, KernelScorer
from deepspeed_rl.rewards.scorer import Scorer
from deepspeed_rl.rewards.signatures import RewardSignature
from deepspeed_rl.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from deepspeed_rl.sandbox.bubblewrap import Sandbox

# These take too little time to be worth a worker process.
CHEAP_REWARDS = ("format", "length_penalty", "repetition_penalty")
FUNCTION_REWARDS = (*CHEAP_REWARDS, "math")
CLASS_REWARDS = ("code", "reward_model", "http", "judge", "ranking_judge")
BUILTIN_REWARDS = (*KERNEL_REWARDS, *FUNCTION_REWARDS, *CLASS_REWARDS)

# Every other numeric argument of a built-in reward must be positive.
_ARGS_THAT_MAY_BE_ZERO = ("label", "retries")


@dataclass(frozen=True)
class RewardContext:
    """What scorers need to know about the run.

    Attributes:
        vocabulary: The policy's vocabulary.
        device: The device for reward kernels and reward models.
        folder: The folder of the config file, in which users' files are also looked for.
        max_steps: The length of the run, for TRL's `trainer_state`.
        max_new_tokens: The default `max_length` of the reward `length_penalty`.
        num_workers: The number of worker processes for each function. None chooses by cores.
        timeout: The timeout for one call of a function, or None.
        timeout_score: The score of a sample that timed out. None ranks it last in its group.
        strict_load: The value of `rl.strict_load`, for reward models.
        sandbox: The limits for programs that the model writes.
        explains: True if the run reads feedback, which the built-in functions then write too.
    """

    vocabulary: Vocabulary
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    folder: Path = field(default_factory=Path)
    max_steps: int = 0
    max_new_tokens: int = 256
    num_workers: int | None = 0
    timeout: float | None = None
    timeout_score: float | None = None
    strict_load: bool = True
    sandbox: SandboxSettings = field(default_factory=SandboxSettings)
    explains: bool = False

    def build_sandbox(self) -> "Sandbox":
        """Returns a sandbox with the run's limits. Only a run that calls this imports its code."""
        from deepspeed_rl.sandbox.bubblewrap import Sandbox

        return Sandbox(**vars(self.sandbox))


def build_scorer(entry: RewardSettings, context: RewardContext) -> Scorer:
    """Returns the scorer for `entry`, or raises `InputError` if its name or its args are wrong."""
    name = entry.name
    args = dict(entry.args)
    if getattr(name, "__module__", None) == builtin.__name__:
        # A built-in that is passed as a function runs as if it were named, so it gets its kernel.
        name = name.__name__
    if not isinstance(name, str):
        return _build_user_scorer(name, name, args, context)
    if name.startswith(("http://", "https://")):
        return _build_class_scorer("http", args | {"url": name}, context)
    if ":" in name:
        function = load_object(name, context.folder, "reward")
        return _build_user_scorer(name, function, args, context)
    if name in KERNEL_REWARDS:
        if args:
            raise InputError(f"The reward {name} takes no args. Remove them.")
        return _add_feedback(KernelScorer(name, context.vocabulary, context.device), context)
    if name in FUNCTION_REWARDS:
        return _add_feedback(_build_builtin_function_scorer(name, args, context), context)
    if name in CLASS_REWARDS:
        return _build_class_scorer(name, args, context)
    raise InputError(
        f"Unknown reward {name!r}. {suggest(name, BUILTIN_REWARDS)} "
        "Your own is written 'file.py:function'."
    )


def _add_feedback(scorer: Scorer, context: RewardContext) -> Scorer:
    if not context.explains:
        return scorer

    from deepspeed_rl.rewards.builtin_feedback import EXPLAINED_REWARDS, explain_score

    if scorer.name in EXPLAINED_REWARDS:
        scorer.explain = functools.partial(explain_score, scorer.name, context.vocabulary)
    return scorer


def _build_user_scorer(
    spec: object, function: object, args: dict[str, Any], context: RewardContext
) -> Scorer:
    if not callable(function):
        raise InputError(f"The reward must be a function; {spec!r} is a {type(function).__name__}.")
    name = get_object_name(function)
    signature = RewardSignature(function, name, args, context.vocabulary, context.max_steps)
    return FunctionScorer(function, signature, _choose_num_workers(context), context.timeout)


def _build_builtin_function_scorer(
    name: str, args: dict[str, Any], context: RewardContext
) -> Scorer:
    function = getattr(builtin, name)
    _check_arg_values(name, function, args)
    if name == "length_penalty":
        args = {"max_length": context.max_new_tokens} | args
    signature = RewardSignature(
        function,
        name,
        args,
        context.vocabulary,
        context.max_steps,
        includes_reply_prefix=name in ("format", "math"),
        ignores_other_kwargs=True,
    )
    if name in CHEAP_REWARDS:
        scorer = FunctionScorer(function, signature, num_workers=0, timeout=None)
    else:
        scorer = FunctionScorer(function, signature, _choose_num_workers(context), context.timeout)
    if name == "math":
        # A missing package is reported before training.
        import_extra("math_verify", "math", "The reward 'math'")
        scorer.check_answer = functools.partial(parse_kernel_answer, "boxed")
    return scorer


def _build_class_scorer(name: str, args: dict[str, Any], context: RewardContext) -> Scorer:
    # Each class is imported here, so that a run imports only the rewards that it uses.
    if name == "code":
        from deepspeed_rl.rewards.code import CodeScorer

        sandbox = context.build_sandbox()
        _check_constructor_args(CodeScorer, (context.vocabulary, sandbox), args)
        return CodeScorer(context.vocabulary, sandbox, **args)
    if name == "reward_model":
        from deepspeed_rl.rewards.reward_model import RewardModelScorer

        run_args = (context.vocabulary, context.device, context.strict_load)
        _check_constructor_args(RewardModelScorer, run_args, args)
        args = args | {"model": resolve_model_path(args["model"], context.folder)}
        return RewardModelScorer(*run_args, **args)
    if name == "ranking_judge":
        from deepspeed_rl.rewards.ranking_judge import RankingJudgeScorer

        _check_constructor_args(RankingJudgeScorer, (context.vocabulary,), args)
        return RankingJudgeScorer(context.vocabulary, **args)

    from deepspeed_rl.rewards.remote import HttpScorer, JudgeScorer

    scorer_class = HttpScorer if name == "http" else JudgeScorer
    _check_constructor_args(scorer_class, (context.vocabulary,), args)
    return scorer_class(context.vocabulary, **args)


def _choose_num_workers(context: RewardContext) -> int:
    if context.num_workers is not None:
        return context.num_workers
    cores_per_rank = (os.cpu_count() or 1) // ranks_on_this_machine()
    return min(8, max(2, cores_per_rank))


def _check_constructor_args(
    scorer_class: type[Scorer], run_args: tuple[object, ...], args: dict[str, Any]
) -> None:
    """Checks that the config's `args` complete a constructor call that starts with `run_args`."""
    _check_arg_values(scorer_class.name, scorer_class, args)
    try:
        inspect.signature(scorer_class).bind(*run_args, **args)
    except TypeError as error:
        raise InputError(f"The args of the reward {scorer_class.name}: {error}.") from None


def _check_arg_values(name: str, function: Callable[..., object], args: dict[str, Any]) -> None:
    """Checks the `args` of a built-in reward against its parameters and their annotations."""
    parameters = inspect.signature(function).parameters
    for key, value in args.items():
        if key not in parameters:
            raise InputError(f"The reward {name} takes no {key!r}. Remove it from its args.")
        try:
            pydantic.TypeAdapter(parameters[key].annotation).validate_python(value, strict=True)
        except (pydantic.ValidationError, pydantic.PydanticUserError):
            raise InputError(
                f"The reward {name} got {value!r} for {key}, which has the wrong type."
            ) from None
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if value < 0 or (value == 0 and key not in _ARGS_THAT_MAY_BE_ZERO):
            raise InputError(f"The reward {name} needs a {key} above 0; got {value}.")
