"""Reports a step's tokens a second, and how near it came to the floor.

It reads only lengths and tokens that are on the host, so it never waits for the device.
"""

import functools
from collections.abc import Collection, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from deepspeed_rl.distributed import collectives
from deepspeed_rl.model.policy import Row
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.speed import floor
from deepspeed_rl.speed.model_cost import ModelCost
from deepspeed_rl.speed.rates import Rates
from deepspeed_rl.speed.run_costs import RunCosts
from deepspeed_rl.trainer.dispatch import DUMMY_ROW
from deepspeed_rl.trainer.setup.models import Models
from deepspeed_rl.types import Group, PromptImage


class SpeedMeter:
    """Adds up the passes that this rank's models really run.

    Args:
        costs: Those of the run's models.
        rates: Those of this rank's device. Without them there is no floor.
        decode_copies: As in `compute_decode_seconds`, or 0 if no model samples the step's groups.
    """

    def __init__(self, costs: RunCosts, rates: Rates | None, decode_copies: int) -> None:
        self._costs = costs
        self._rates = rates
        self._decode_copies = decode_copies
        self._flops = 0.0
        self._trained_tokens = 0

    def watch(self, models: Models, stack: ExitStack) -> None:
        """Counts the models' passes until `stack` closes."""
        costs = self._costs
        watched = [
            (models.policy.engine, costs.policy),
            (models.frozen_reference, costs.reference),
            (models.teacher, costs.teacher),
            (models.critic and models.critic.engine, costs.critic),
        ]
        for engine, cost in watched:
            if engine and cost:
                hook = functools.partial(self._count_pass, cost, engine is models.policy.engine)
                stack.enter_context(engine.register_forward_pre_hook(hook))

    def begin_step(self) -> None:
        """Forgets the passes so far, such as an evaluation's."""
        self._flops = 0.0
        self._trained_tokens = 0

    def compute_metrics(self, groups: Collection[Group], seconds: float) -> Metrics:
        """Returns the metrics of a step that took so long. All ranks call it, with their groups."""
        floor_seconds = np.nan
        if self._rates:
            floor_seconds = self._flops / self._rates.flops
            if self._decode_copies:
                floor_seconds += self._compute_rollout_seconds(groups, self._rates)
        local = torch.tensor([self._trained_tokens, floor_seconds], dtype=torch.float64)
        tokens, summed_floors = collectives.all_reduce_sum(local).tolist()
        metrics = {"time/tokens_per_s": tokens / seconds}
        if not np.isnan(summed_floors):
            # At the floor, all ranks have equally much to do.
            metrics["time/floor"] = summed_floors / collectives.get_world_size()
            metrics["time/floor_share"] = metrics["time/floor"] / seconds
        return metrics

    def _count_pass(
        self, cost: ModelCost, is_policy: bool, _module: nn.Module, args: tuple[Sequence[Row], ...]
    ) -> None:
        rows = [row for row in args[0] if row is not DUMMY_ROW]
        num_actions = sum(int(np.count_nonzero(row.action_mask)) for row in rows)
        is_training = torch.is_grad_enabled()
        if is_policy and is_training:
            self._trained_tokens += num_actions
        if self._rates:
            inputs = [_mark_images(row.tokens[:-1], row.images) for row in rows]
            tokens = floor.find_distinct_tokens(inputs, num_actions)
            count_flops = floor.count_training_flops if is_training else floor.count_forward_flops
            self._flops += count_flops(cost, tokens)

    def _compute_rollout_seconds(self, groups: Collection[Group], rates: Rates) -> float:
        """An episode counts as its first prompt and one reply, without what came between turns."""
        prompts: list[np.ndarray] = []
        group_indices = []
        lengths = []
        for group in groups:
            if not group.episodes:
                continue
            for episode in group.episodes:
                group_indices.append(len(prompts))
                lengths.append(sum(sum(sequence.turn_lengths) for sequence in episode))
            first = group.episodes[0][0]
            keys = _mark_images(first.as_array("tokens"), first.images)
            prompts.append(keys[: first.as_array("action_mask").argmax()])
        if not prompts:
            return 0.0
        replies = floor.Replies(
            np.array(list(map(len, prompts))), np.array(group_indices), np.array(lengths)
        )
        policy = self._costs.policy
        prefill = floor.count_forward_flops(policy, floor.find_distinct_tokens(prompts))
        decode_seconds = floor.compute_decode_seconds(policy, replies, rates, self._decode_copies)
        return prefill / rates.flops + decode_seconds


def _mark_images(tokens: np.ndarray, images: Sequence[PromptImage]) -> np.ndarray:
    """Different images have equal placeholder tokens, but are no common prefix."""
    if not images:
        return tokens

    from deepspeed_rl.model.image_embeddings import mix_in_image_hashes

    return mix_in_image_hashes(tokens.astype(np.int64), images)
