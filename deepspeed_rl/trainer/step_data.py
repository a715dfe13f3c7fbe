"""A rank's groups of one step, as flat tensors with one value for each action."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed_rl.algorithms.advantages import Rollouts, overlong_penalty
from deepspeed_rl.algorithms.losses import average_weights
from deepspeed_rl.config.algorithm import AlgorithmSettings
from deepspeed_rl.distributed import collectives
from deepspeed_rl.model.policy import Row
from deepspeed_rl.model.spec import ModelSpec, Router
from deepspeed_rl.trainer.dispatch import BatchLimits, MicroBatch, TrainSample, dispatch
from deepspeed_rl.types import Experience, episode_reward

if TYPE_CHECKING:
    from deepspeed_rl.kernels.masked_logprobs import TokenSets

# The tensors of `Rollouts` that have one value for each episode. The rest have one for each action.
_PER_EPISODE_FIELDS = ("rewards", "groups", "failed", "standardized_rewards")


class StepData:
    """The groups that this rank holds. All ranks call its methods together.

    A group has episodes, an episode has sequences, and a sequence has actions. The actions of all
    sequences lie end to end, on the CPU.

    Attributes:
        version: The version of the weights that the step starts from.
        total_groups: The number of groups on all ranks.
        sequences: This rank's sequences, in order.
        episode_numbers: [episodes], the number of each of this rank's episodes in the whole step.
        num_actions: The number of actions on this rank.
        sampled_logprobs: [actions], as the sampler reported them.
        is_current: [actions], True where the action was sampled by this version.
        teacher_rows: What a teacher reads in place of a sequence, by the sequence's index. Such a
            row has a prompt of its own, and the sequence's actions and temperature.
        untaught: The indices of the sequences that the teacher has nothing to say about.
    """

    def __init__(
        self, groups: Mapping[int, list[list[Experience]]], version: int, limits: BatchLimits
    ) -> None:
        """`groups` has each group's episodes, by the group's index in the step."""
        self.version = version
        self.device = limits.device
        self._limits = limits
        self.teacher_rows: dict[int, Row] = {}
        self.untaught: list[int] = []

        # Episodes are numbered through the whole step, so mini-batches do not depend on the ranks.
        local_sizes = [(group_index, len(episodes)) for group_index, episodes in groups.items()]
        first_episode = {}
        self._total_episodes = 0
        for group_index, size in sorted(collectives.all_gather_objects(local_sizes)):
            first_episode[group_index] = self._total_episodes
            self._total_episodes += size
        self.total_groups = len(first_episode)

        self._episodes: list[list[Experience]] = []
        self.sequences: list[Experience] = []
        self._group_of_sequence: list[int] = []
        episode_numbers = []
        group_of_episode = []
        episode_of_sequence = []
        for group_index, episodes in groups.items():
            for number, episode in enumerate(episodes, start=first_episode[group_index]):
                episode_numbers.append(number)
                group_of_episode.append(group_index)
                episode_of_sequence += [len(self._episodes)] * len(episode)
                self._group_of_sequence += [group_index] * len(episode)
                self._episodes.append(episode)
                self.sequences += episode
        self.episode_numbers = torch.tensor(episode_numbers, dtype=torch.int64)
        self._group_of_episode = torch.tensor(group_of_episode, dtype=torch.int64)

        # The actions of sequence i lie from `_offsets[i]` up to `_offsets[i + 1]`.
        action_counts = [sequence.action_count for sequence in self.sequences]
        self._offsets = [0, *itertools.accumulate(action_counts)]
        self._episode_of_action = _repeat(episode_of_sequence, action_counts)
        self.num_actions = self._offsets[-1]
        self.sampled_logprobs = _concatenate(each.as_array("logprobs") for each in self.sequences)
        self.is_current = (
            _concatenate(each.as_array("versions") for each in self.sequences) == version
        )

    @property
    def is_taught(self) -> Tensor:
        """[actions], True where the teacher's term counts."""
        mask = np.ones(self.num_actions, bool)
        for index in self.untaught:
            mask[self._offsets[index] : self._offsets[index + 1]] = False
        return torch.from_numpy(mask)

    def build_rollouts(self, settings: AlgorithmSettings, max_new_tokens: int) -> Rollouts:
        """Returns the rewards, with the overlong penalty, as an advantage function reads them."""
        overlong_buffer = settings.resolve_overlong_buffer(max_new_tokens)
        episode_rewards: list[float] = []
        turn_indices: list[int] = []
        turn_lengths: list[int] = []
        turn_rewards: list[float] = []
        rewarded_actions: list[int] = []
        first_action = 0
        for episode in self._episodes:
            lengths: list[int] = []
            rewards: list[float] = []
            for sequence in episode:
                lengths += sequence.turn_lengths
                rewards += _list_turn_rewards(sequence)
            unit_penalty = overlong_penalty(max(lengths), max_new_tokens, overlong_buffer)
            penalty = settings.overlong_penalty * unit_penalty
            rewards[-1] += penalty
            total = episode_reward(episode)
            episode_rewards.append(math.nan if total is None else total + penalty)
            turn_indices += range(len(lengths))
            turn_lengths += lengths
            if any(lengths):
                # A turn's reward lies on its last action. A turn that has none gives its reward to
                # the nearest action of its episode.
                for end in itertools.accumulate(lengths):
                    rewarded_actions.append(first_action + max(0, end - 1))
                turn_rewards += rewards
            first_action += sum(lengths)

        action_rewards = np.zeros(self.num_actions)
        np.add.at(action_rewards, np.array(rewarded_actions, np.int64), turn_rewards)
        return Rollouts(
            settings=settings,
            rewards=torch.tensor(episode_rewards, dtype=torch.float64),
            groups=self._group_of_episode,
            episode=self._episode_of_action,
            turn=_repeat(turn_indices, turn_lengths),
            action_rewards=torch.from_numpy(action_rewards),
            failed=torch.tensor(
                [bool(each[-1].failure) for each in self._episodes], dtype=torch.bool
            ),
        )

    def all_gather_rollouts(self, local: Rollouts) -> tuple[Rollouts, Tensor]:
        """Returns all ranks' rollouts in the step's order, and a mask of this rank's actions."""
        tensors = {name: value for name, value in vars(local).items() if isinstance(value, Tensor)}
        tensors["episode"] = self.episode_numbers[local.episode]
        parts = collectives.all_gather_objects([(self.episode_numbers, tensors)])
        episode_order = torch.cat([numbers for numbers, _ in parts]).argsort()
        action_order = torch.cat([part["episode"] for _, part in parts]).argsort(stable=True)

        gathered = dataclasses.replace(local)
        for name in tensors:
            order = episode_order if name in _PER_EPISODE_FIELDS else action_order
            setattr(gathered, name, torch.cat([part[name] for _, part in parts])[order])
        return gathered, torch.isin(gathered.episode, self.episode_numbers)

    def number_actions(self) -> Tensor:
        """Returns [actions]: the number of each one's episode in the whole step."""
        return self.episode_numbers[self._episode_of_action]

    def compute_loss_mask(self, mask_truncated: bool) -> Tensor:
        """Returns a mask [actions] of those that count in the loss."""
        if not mask_truncated:
            return torch.ones(self.num_actions, dtype=torch.bool)
        is_complete = [episode[-1].finish_reason != "length" for episode in self._episodes]
        return torch.tensor(is_complete, dtype=torch.bool)[self._episode_of_action]

    def compute_loss_weights(self, loss_mask: Tensor, average: str, max_new_tokens: int) -> Tensor:
        """Returns each action's weight, [actions], in the average over its mini-batch.

        The loss is then a plain sum, so it does not depend on the micro-batches or the ranks.
        """
        sizes = [int(mask.count_nonzero()) for mask in self.split_mini_batches()]
        parts = zip(self._episode_of_action.split(sizes), loss_mask.split(sizes), strict=True)
        weights = []
        for episode, mask in parts:
            weights.append(
                average_weights(episode, mask, average, max_new_tokens, collectives.all_reduce_sum)
            )
        return torch.cat(weights)

    def record_advantages(self, advantages: Tensor) -> None:
        """Stores each sequence's mean advantage in its `info`, for samples.jsonl."""
        running_sums = np.concatenate(([0], advantages.numpy().cumsum()))
        means = np.diff(running_sums[self._offsets]) / np.diff(self._offsets).clip(1)
        for sequence, mean in zip(self.sequences, means.tolist(), strict=True):
            # Adding 0.0 turns -0.0 into 0.0.
            sequence.info["advantage"] = round(mean, 5) + 0.0

    def count_groups_with(self, action_mask: Tensor) -> int:
        """Counts the groups on all ranks that have at least one of these actions."""
        indices = self._find_sequences_with(action_mask)
        groups = {self._group_of_sequence[index] for index in indices}
        return int(collectives.all_reduce_sum(torch.tensor(len(groups))))

    def split_mini_batches(self) -> list[Tensor]:
        """Returns a mask [actions] for each mini-batch, which is the data of one optimizer step."""
        size = self._limits.mini_batch_episodes
        mini_batch_of_episode = self.episode_numbers // size
        # The last step of a supervised epoch may be short.
        count = math.ceil(self._total_episodes / size)
        return [(mini_batch_of_episode == index)[self._episode_of_action] for index in range(count)]

    def pack(
        self,
        action_mask: Tensor,
        spec: ModelSpec,
        values: Mapping[str, Tensor],
        needs_current: bool = False,
        replays_experts: bool = False,
        reader: Literal["policy", "teacher", "both"] = "policy",
        sampling_masks: "Sequence[TokenSets] | None" = None,
        is_padded: bool = False,
    ) -> list[MicroBatch]:
        """Packs all ranks' sequences into micro-batches, and returns this rank's share of those.

        Args:
            action_mask: [actions]. A sequence is packed if it has at least one of these.
            spec: Describes the model that will read the micro-batches.
            values: Tensors of shape [actions], which travel with their sequences.
            needs_current: If True, at least one sequence that this version has sampled is packed,
                where there is any, so that `logprob_gap` can be measured.
            replays_experts: If True, the rows carry the experts that the sampler chose. That makes
                sense only for the policy.
            reader: For "teacher", `teacher_rows` replace the sequences. For "both", they travel
                beside them.
            sampling_masks: If given, each sequence's row carries its own.
            is_padded: If True, the micro-batches fit with padding too, even if the model packs.
        """
        indices = self._find_sequences_with(action_mask)
        if needs_current:
            num_current = (self.is_current & action_mask).count_nonzero()
            if not collectives.all_reduce_sum(num_current):
                indices = sorted({*indices, *self._choose_current_sequence()})

        table = np.empty((self.num_actions, len(values)), np.float32)
        for column, tensor in enumerate(values.values()):
            table[:, column] = tensor.numpy()
        routers = list(spec.routers.values()) if replays_experts and spec.can_pack else []
        rank = dist.get_rank()
        samples = []
        for index in indices:
            start = self._offsets[index]
            end = self._offsets[index + 1]
            row = build_row(self.sequences[index], routers)
            if sampling_masks:
                row = row._replace(sampling_masks=sampling_masks[index])
            group_index = self._group_of_sequence[index]
            teacher_row = self.teacher_rows.get(index) if reader == "both" else None
            if reader == "teacher":
                row = self.teacher_rows.get(index, row)
            samples.append(
                TrainSample(row, group_index, rank, start, table[start:end], teacher_row)
            )
        return dispatch(samples, list(values), self._limits, is_padded or not spec.can_pack)

    def _find_sequences_with(self, action_mask: Tensor) -> list[int]:
        """Returns the indices of the sequences that have at least one of these actions."""
        actions = np.flatnonzero(action_mask.numpy())
        counts = np.diff(actions.searchsorted(self._offsets))
        return np.flatnonzero(counts).tolist()

    def _choose_current_sequence(self) -> list[int]:
        """Finds the step's first sequence with a current action. Only its rank gets its index."""
        indices = self._find_sequences_with(self.is_current)[:1]
        local_groups = [self._group_of_sequence[index] for index in indices]
        all_groups = collectives.all_gather_objects(local_groups)
        if local_groups and local_groups[0] == min(all_groups):
            return indices
        return []


def build_row(sequence: Experience, routers: Sequence[Router]) -> Row:
    """Returns a sequence as the model reads it. With `routers`, it has the sampler's experts."""
    tokens = sequence.as_array("tokens").astype(np.int64)
    routed_experts = None
    if routers:
        from deepspeed_rl.model.layers.router_replay import decode_routed_experts

        routed_experts = decode_routed_experts(sequence.routes, len(tokens) - 1, routers)
    temperature = sequence.temperature or 1.0
    return Row(
        tokens, sequence.as_array("action_mask"), temperature, routed_experts, sequence.images
    )


def _list_turn_rewards(sequence: Experience) -> list[float]:
    """Returns rewards that add up to `sequence.reward`, even if that was changed afterwards."""
    earlier = sequence.turn_rewards[:-1] or [0.0] * (len(sequence.turn_lengths) - 1)
    last = (sequence.reward or 0.0) - sum(earlier)
    return [*earlier, last]


def _repeat(values: Sequence[int], counts: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.repeat(np.array(values, np.int64), np.array(counts, np.int64)))


def _concatenate(arrays: Iterable[np.ndarray]) -> Tensor:
    """Joins arrays into one tensor in float64. A rank may have none."""
    return torch.from_numpy(np.concatenate([np.zeros(0), *arrays]))
