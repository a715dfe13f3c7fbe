"""What a sampler is given and what it returns, and the checks of a user's own."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast

from deepspeed_rl.errors import InputError, no_exit
from deepspeed_rl.plugins import get_object_name, load_object, record_user_object
from deepspeed_rl.stateful import find_state_owner


@dataclass(frozen=True)
class Candidate:
    """The row that is next in a source's usual order.

    Attributes:
        source: The source's name in `rl.sources`. It is empty in a run with one source.
        index: The row's index in the source's data, from 0, through all of its files.
        row: Its columns.
        rows: All rows of the source, by their index. A stream has None.
        step: The step that is being sampled, from 1.
        seed: A seed for this choice, which is the same on every rank and after resuming.
    """

    source: str
    index: int
    row: Mapping[str, object]
    rows: Sequence[Mapping[str, object]] | None
    step: int
    seed: int


@dataclass(frozen=True)
class GroupResult:
    """How a row's group has turned out.

    Attributes:
        source: The source's name.
        index: The row's index in the source's data.
        step: The step that has trained on the group, or has filtered it out.
        ok: False if the whole group has failed, which says nothing about the row's difficulty.
        rewards: The reward of each sample that was graded. A rank in it says nothing about the row.
        passed: Whether each sample has passed. One that failed has not, and one to which the
            reward does not apply is left out. It is empty where a rank would decide.
        has_signal: True if the rewards differ, by the rule of dynamic sampling.
    """

    source: str
    index: int
    step: int
    ok: bool
    rewards: list[float]
    passed: list[bool]
    has_signal: bool


class Sampler(Protocol):
    """Chooses the training rows. Every rank makes the same calls, and must get the same answers.

    It may also have `update(results)`, which gets a list of `GroupResult` after each step's
    rollout. It then needs `state_dict()` and `load_state_dict(state)` too.
    """

    def choose(self, candidate: Candidate, /) -> int | None:
        """Returns the index of a row of the candidate's source, or None to get the next one."""


def load_sampler(given: object, folder: Path) -> Sampler:
    """Returns the sampler that a user has given as an object, a class or "file.py:name"."""
    sampler = load_object(given, folder, "rl.sampler") if isinstance(given, str) else given
    title = f"rl.sampler: {get_object_name(sampler)}"
    if not callable(getattr(sampler, "choose", None)):
        raise InputError(
            f"{title} has no method choose(candidate), which returns a row's index or None."
        )
    if inspect.isclass(sampler):
        if not _takes_arguments(sampler, 0):
            raise InputError(f"{title} needs arguments. Make an instance, and give that.")
        with no_exit(title):
            sampler = sampler()
    for name, argument in ("choose", "candidate"), ("update", "results"):
        if hasattr(sampler, name) and not _takes_arguments(getattr(sampler, name), 1):
            raise InputError(f"{title}.{name} must take one argument: {name}({argument}).")
    has_state = any(hasattr(sampler, name) for name in ("update", "state_dict", "load_state_dict"))
    if has_state and find_state_owner(sampler) is None:
        raise InputError(
            f"{title} needs both state_dict() and load_state_dict(state), "
            "or a resumed run would forget what it has seen."
        )
    record_user_object(sampler)
    return cast(Sampler, sampler)


def _takes_arguments(function: object, count: int) -> bool:
    if not callable(function):
        return False
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
