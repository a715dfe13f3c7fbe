"""Saves and restores the state that users' code has built up on one rank.

That is the global random generators, and each object with `state_dict` and `load_state_dict`.
It is also which rewards have graded a sample, since their errors no longer stop the run.
"""

import functools
import io
import random
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from deepspeed_rl.checkpoint.unpickling import unpickle
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError, first_line, warn_once
from deepspeed_rl.plugins import get_object_name
from deepspeed_rl.stateful import find_state_owner
from deepspeed_rl.workflows.runner import TaskRunner
from deepspeed_rl.workflows.sources import Source


class _StatefulObject(NamedTuple):
    # The name is the object's key in a checkpoint, so its wording is part of the stored format.
    name: str
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    # A Ray runner that the checkpoint lacks gets the state of one of these others.
    alternatives: Sequence[str] = ()


class _StatePickler(cloudpickle.Pickler):
    """Stores a script's classes and functions by name, as those of any other module.

    A stored copy would come back as another class than the script's, with the old code.
    """

    def reducer_override(self, value: Any) -> object:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            script: Any = sys.modules["__main__"]
            parts = value.__qualname__.split(".")
            if functools.reduce(lambda at, name: getattr(at, name, None), parts, script) is value:
                return NotImplemented
        return super().reducer_override(value)


def pickle_state(state: object) -> bytes:
    file = io.BytesIO()
    _StatePickler(file).dump(state)
    return file.getvalue()


def unpickle_state(name: str, data: bytes) -> object:
    try:
        return unpickle(data)
    except (AttributeError, ImportError) as error:
        raise InputError(
            f"The saved state of {name} holds an object whose class or function is gone: "
            f"{first_line(error)}. Define it again, under its old name in a file of the old name."
        ) from None


class UserState:
    """A run's generators, and its stateful callbacks, rewards, workflows and other `functions`."""

    def __init__(
        self,
        callbacks: Sequence[Any],
        sources: Sequence[Source],
        runner: TaskRunner | None,
        device: torch.device,
        functions: Mapping[str, object],
    ) -> None:
        self._device = device
        self._rewards = {source.title: source.reward for source in sources if source.reward}
        self._objects: dict[str, _StatefulObject] = {}
        # What a checkpoint holds and this run has no use for goes into each later checkpoint.
        self._unused_objects: dict[str, bytes] = {}
        self._absent_ranks: list[dict[str, Any]] = []
        name_counts: Counter[str] = Counter()
        for stateful in _find_stateful_objects(callbacks, sources, runner):
            # The second object of one name gets the key "<name> 2".
            name_counts[stateful.name] += 1
            key = f"{stateful.name} {name_counts[stateful.name]}".removesuffix(" 1")
            self._objects[key] = stateful
        for name, function in functions.items():
            if (owner := find_state_owner(function)) is not None:
                self._objects[name] = _StatefulObject(name, owner.state_dict, owner.load_state_dict)

    def snapshot(self) -> dict[str, Any]:
        """Returns a copy of the state.

        Call it between steps, because a step that is dropped half way must leave no trace in a
        checkpoint.
        """
        state = _get_generator_states(self._device)
        state["working_rewards"] = {
            title: sorted(reward.working_labels) for title, reward in self._rewards.items()
        }
        state["absent_ranks"] = self._absent_ranks
        state["objects"] = dict(self._unused_objects)
        for name, stateful in self._objects.items():
            try:
                state["objects"][name] = pickle_state(stateful.get_state())
            except Exception as error:
                warn_once(
                    f"The state of {name} cannot be saved, so a resumed run will lack it: "
                    f"{first_line(error)}"
                )
        return state

    def restore(self, states_by_rank: list[dict[str, Any]], rank: int) -> None:
        """Restores this rank's state from all ranks' snapshots.

        With more ranks than before, the objects' states are assigned round robin, and the new
        ranks keep their own generators. With fewer, the last rank keeps the absent ones' states.
        """
        states_by_rank = [*states_by_rank, *states_by_rank[-1].get("absent_ranks", ())]
        world_size = collectives.get_world_size()
        if rank == world_size - 1:
            self._absent_ranks = [
                each | {"absent_ranks": []} for each in states_by_rank[world_size:]
            ]
        state = states_by_rank[rank % len(states_by_rank)]
        for title, reward in self._rewards.items():
            # Earlier releases do not store them. Their runs have got as far as a checkpoint.
            working = state.get("working_rewards", {title: reward.scorers})
            reward.working_labels.update(working.get(title, ()))
        # Format 1 stores no objects.
        saved_objects = state.get("objects", {})
        for name, stateful in self._objects.items():
            candidates = [key for key in stateful.alternatives if key in saved_objects]
            if name in saved_objects:
                stateful.set_state(unpickle_state(name, saved_objects[name]))
            elif candidates:
                key = candidates[len(stateful.alternatives) % len(candidates)]
                stateful.set_state(unpickle_state(name, saved_objects[key]))
            # An environment may turn out to have no state, and then nothing is lost.
            elif stateful.get_state():
                warn_once(f"The checkpoint has no state of {name}, which starts anew.")
        for name in saved_objects.keys() - self._objects.keys():
            self._unused_objects[name] = saved_objects[name]
            warn_once(
                f"The checkpoint has the state of {name}, which this run lacks. "
                "Later checkpoints keep it."
            )
        if saved_objects and len(states_by_rank) > world_size:
            warn_once(
                f"The checkpoint has the states of your objects on {len(states_by_rank)} ranks. "
                "Each rank goes on with its own. Later checkpoints keep the others, "
                "for when those ranks are back."
            )
        if rank < len(states_by_rank):
            _set_generator_states(state, self._device)


def _get_generator_states(device: torch.device) -> dict[str, Any]:
    algorithm, keys, *other_values = np.random.get_state()
    states: dict[str, Any] = {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *other_values),
        "cpu": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
    return states


def _set_generator_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(torch.tensor(list(states["cpu"]), dtype=torch.uint8))
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(torch.tensor(list(states["cuda"]), dtype=torch.uint8))


def _find_stateful_objects(
    callbacks: Sequence[Any], sources: Sequence[Source], runner: TaskRunner | None
) -> Iterator[_StatefulObject]:
    for callback in callbacks:
        if find_state_owner(callback):
            name = f"the callback {get_object_name(callback)}"
            yield _StatefulObject(name, callback.state_dict, callback.load_state_dict)
    for source in sources:
        yield from _find_stateful_rewards(source)
        if runner:
            yield from _find_stateful_workflow(source, runner)


def _find_stateful_rewards(source: Source) -> Iterator[_StatefulObject]:
    if not source.reward:
        return
    for label, scorer in source.reward.scorers.items():
        owner = scorer.stateful
        if owner is not None:
            name = f"the reward {label} of {source.title}"
            yield _StatefulObject(name, owner.state_dict, owner.load_state_dict)


def _find_stateful_workflow(source: Source, runner: TaskRunner) -> Iterator[_StatefulObject]:
    # The first Ray runner has the name of a local one, so that a run can move to Ray and back.
    first_name = f"the workflow or environment of {source.title}"
    names: list[str] = []
    for accessors in runner.list_state_accessors(source.workflow, source.workflow_args):
        name = f"{first_name} in Ray runner {len(names) + 1}" if names else first_name
        yield _StatefulObject(name, *accessors, tuple(names))
        names.append(name)
