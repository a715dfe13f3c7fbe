"""A step's experiences as flat tensors, one value an action, and as micro-batches that point into them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..algorithms.advantages import Rollouts, overlong_penalty
from ..algorithms.losses import average_weights
from ..config.algorithm import AlgorithmSettings
from ..experience import Experience, episode_reward
from ..kernels.padding import upload
from ..model.description import ModelDescription
from ..model.policy import Row
from ..model.routing import Router, read_routes
from ..runtime import ranks
from .packing import plan_micro_batches

# ZeRO needs as many passes on every rank. A rank that has run out computes this, with a weight of zero.
FILLER = Row(np.zeros(3, np.int64), np.array([False, True, True]))
FILLER_ACTIONS = 2


class BatchLimits(NamedTuple):
    device: torch.device
    update_episodes: int
    micro_batch_tokens: int
    micro_batch_rows: int | None = None


class MicroBatch(NamedTuple):
    rows: list[Row]
    places: Tensor  # of its actions among the step's; the filler's lie after those
    sequence: Tensor  # each action's row


def _flat(parts: Iterable[list[float] | np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0), *parts]))


def row_of(e: Experience, routers: Sequence[Router]) -> Row:
    tokens = e.array("tokens").astype(np.int64)
    routes = read_routes(e.routes, len(tokens) - 1, routers)
    return Row(tokens, e.array("action_mask"), e.temperature or 1.0, routes, e.images)


def _fetch_images(rows: list[Row], plan: list[list[list[int]]]) -> None:
    """From the ranks that have sampled with them."""
    wanted = ([image for batch in batches for i in batch for image in rows[i].images] for batches in plan)
    parcels = ranks.deliver([{image.key: image.data for image in images if image.data} for images in wanted])
    known = {key: data for parcel in parcels for key, data in parcel.items()}
    for i in itertools.chain(*plan[dist.get_rank()]):
        rows[i] = rows[i]._replace(images=[image._replace(data=known[image.key]) for image in rows[i].images])


def _turn_rewards(e: Experience) -> list[float]:
    """They add up to `reward`, also if that was changed afterwards."""
    earlier = e.turn_rewards[:-1] or [0.0] * (len(e.turn_lengths) - 1)
    return [*earlier, (e.reward or 0.0) - sum(earlier)]


class StepData:
    """Every rank has all of it, and makes the same plans."""

    def __init__(self, groups: Sequence[list[list[Experience]]], version: int, limits: BatchLimits) -> None:
        self.version, self.device, self._limits = version, limits.device, limits
        self.episodes = [episode for group in groups for episode in group]
        self.groups = torch.tensor([i for i, group in enumerate(groups) for _ in group])
        self.sequences = [experience for episode in self.episodes for experience in episode]
        self.episode_of = [i for i, episode in enumerate(self.episodes) for _ in episode]
        self.starts = [0, *itertools.accumulate(e.action_count for e in self.sequences)]
        self.actions = self.starts[-1]
        self.episode = torch.from_numpy(np.repeat(self.episode_of, np.diff(self.starts)))
        self.sampled_logprobs = _flat(e.array("logprobs") for e in self.sequences)
        self.is_current = _flat(e.array("versions") for e in self.sequences) == version

    def rollouts(self, settings: AlgorithmSettings, max_new_tokens: int) -> Rollouts:
        buffer = settings.overlong_buffer or max(1, max_new_tokens // 5)
        rewards, turns, turn_lengths, turn_rewards = list[float](), list[int](), list[int](), list[float]()
        last_actions = list[int]()
        for episode in self.episodes:
            lengths = [length for e in episode for length in e.turn_lengths]
            by_turn = [reward for experience in episode for reward in _turn_rewards(experience)]
            penalty = settings.overlong_penalty * overlong_penalty(max(lengths), max_new_tokens, buffer)
            by_turn[-1] += penalty
            reward = episode_reward(episode)
            rewards.append(math.nan if reward is None else reward + penalty)
            turns += range(len(lengths))
            turn_lengths += lengths
            if any(lengths):  # a turn without actions gives its reward to the nearest one of its episode
                start = last_actions[-1] + 1 if last_actions else 0
                last_actions += (start + max(0, end - 1) for end in itertools.accumulate(lengths))
                turn_rewards += by_turn
        by_action = np.zeros(self.actions)
        np.add.at(by_action, np.array(last_actions, np.int64), turn_rewards)
        turn = torch.from_numpy(np.repeat(turns, turn_lengths))
        return Rollouts(settings, _flat([rewards]), self.groups, self.episode, turn, torch.from_numpy(by_action))

    def _sequences_with(self, is_wanted: Tensor) -> list[int]:
        """Those that have at least one of these actions."""
        before = np.concatenate(([0], is_wanted.numpy().cumsum()))
        return np.flatnonzero(np.diff(before[self.starts])).tolist()

    def on_device(self, values: Tensor) -> Tensor:
        """With zeros for the filler."""
        return upload(torch.cat((values, values.new_zeros(FILLER_ACTIONS))), self.device, torch.float32)

    def updates(self) -> list[Tensor]:
        """Each one's actions, as a mask."""
        size = self._limits.update_episodes
        return [self.episode // size == i for i in range(len(self.episodes) // size)]

    def masks(self, rollouts: Rollouts) -> tuple[Tensor, Tensor]:
        """The actions that count in the loss, and those of them that have a reward or a teacher."""
        is_cut = torch.tensor([episode[-1].finish_reason == "length" for episode in self.episodes])
        is_counted = ~(is_cut & rollouts.settings.mask_truncated)[self.episode]
        is_rewarded = ~rollouts.rewards.isnan()[self.episode]
        return is_counted, is_counted if rollouts.settings.advantage == "teacher" else is_counted & is_rewarded

    def loss_weights(self, is_counted: Tensor, average: str, max_new_tokens: int) -> Tensor:
        """An update's loss is a weighted sum, so it does not matter how its actions are dealt to batches and ranks."""
        parts = [average_weights(self.episode[own], is_counted[own], average, max_new_tokens) for own in self.updates()]
        return torch.cat(parts)

    def note_advantages(self, advantages: Tensor) -> None:
        """Each sequence's mean, for the log of samples."""
        sums = np.diff(np.concatenate(([0], advantages.numpy().cumsum()))[self.starts])
        for experience, mean in zip(self.sequences, (sums / np.diff(self.starts).clip(1)).tolist(), strict=True):
            experience.info["advantage"] = round(mean, 5) + 0.0

    def groups_with(self, is_wanted: Tensor) -> int:
        return len(self.groups[self.episode[is_wanted].unique_consecutive()].unique())

    def pack(
        self, is_wanted: Tensor, model: ModelDescription, with_current: bool = False, replays: bool = True
    ) -> list[MicroBatch]:
        """This rank's share of the sequences that have one of these actions. Only the policy `replays` their routes."""
        budget, max_rows = self._limits.micro_batch_tokens, self._limits.micro_batch_rows
        chosen = self._sequences_with(is_wanted)
        if with_current and not self.is_current[is_wanted].any():  # so that logprob_gap is measured
            chosen = sorted({*chosen, *self._sequences_with(self.is_current)[:1]})
        routers = list(model.routers.values()) if replays and model.can_pack else []
        rows = [row_of(self.sequences[i], routers) for i in chosen]
        group_of = self.groups[[self.episode_of[i] for i in chosen]].tolist()
        groups = [list(group) for _, group in itertools.groupby(range(len(chosen)), group_of.__getitem__)]
        inputs = [row.inputs() for row in rows]
        if inputs and not model.can_pack:  # every row is as long as the longest
            max_rows = min(max_rows or len(rows), max(1, budget // max(map(len, inputs))))
        batches, plan = [], plan_micro_batches(inputs, groups, budget, dist.get_world_size(), max_rows)
        if model.vision:
            _fetch_images(rows, plan)
        for members in plan[dist.get_rank()]:
            places = [np.arange(self.starts[chosen[i]], self.starts[chosen[i] + 1]) for i in members]
            places = places or [self.actions + np.arange(FILLER_ACTIONS)]
            sequence = np.repeat(np.arange(len(places)), [len(each) for each in places])
            tensors = upload(np.concatenate(places), self.device), upload(sequence, self.device)
            batches.append(MicroBatch([rows[i] for i in members] or [FILLER], *tensors))
        return batches
