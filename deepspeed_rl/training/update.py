"""From a step's experiences to DeepSpeed updates. Every rank has all experiences, and makes the same plan."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..algorithms import clipped_loss, group_advantages
from ..experience import Experience, episode_reward
from ..model.layouts import upload
from ..model.policy import Row
from ..settings import Settings
from .deepspeed_config import Batching
from .packing import plan_micro_batches

# ZeRO needs as many backward passes on every rank. A rank that has run out trains on this, with zero loss.
_FILLER = Row(np.zeros(3, np.int64), np.array([False, True, True]))


@dataclass
class _MicroBatch:
    """The tensors have one value for each action."""

    rows: list[Row]
    advantages: Tensor
    sampled_logprobs: Tensor  # NaN where there is nothing to compare with
    is_current: Tensor
    old_logprobs: Tensor | None = None


def _advantages(group: list[list[Experience]], credit: str) -> list[np.ndarray]:
    """For each sequence, one value an action."""
    turns = [sum(len(e.turn_lengths) for e in episode) for episode in group]
    rewards = torch.zeros(len(group), max(turns), dtype=torch.float64)
    for row, episode in enumerate(group):
        each = [r for e in episode for r in e.turn_rewards or [0.0] * (len(e.turn_lengths) - 1) + [e.reward or 0.0]]
        rewards[row, : len(each)] = (
            math.nan if episode_reward(episode) is None else torch.tensor(each, dtype=torch.float64)
        )
    returns = rewards.flip(1).cumsum(1).flip(1)
    returns = returns if credit == "return_to_go" else returns[:, :1].expand_as(returns)
    by_turn = group_advantages(returns, torch.arange(max(turns)).expand_as(returns)).numpy()
    result = []
    for values, episode in zip(by_turn, group, strict=True):
        for e in episode:
            result.append(np.repeat(values[: len(e.turn_lengths)], e.turn_lengths))
            values = values[len(e.turn_lengths) :]
    return result


class Updater:
    def __init__(self, engine: Any, rl: Settings, batching: Batching, token_budget: int, device: torch.device) -> None:
        self.engine, self.batching, self.token_budget, self.device = engine, batching, token_budget, device
        self.rl = rl

    def __call__(self, groups: Sequence[list[list[Experience]]], version: int) -> dict[str, float]:
        episodes, self._version = [episode for group in groups for episode in group], version
        experiences = [experience for episode in episodes for experience in episode]
        advantages = [a for group in groups for a in _advantages(group, self.rl.algorithm.turn_credit)]
        bounds = [0, *itertools.accumulate(map(len, episodes))][:: self.batching.update]
        shares = [slice(*pair) for pair in itertools.pairwise(bounds)]
        updates = [self._micro_batches(experiences[share], advantages[share]) for share in shares]
        self._totals = torch.zeros(3, dtype=torch.float64, device=self.device)  # loss, gap, tokens in the gap
        with torch.no_grad():  # the first update reads its old log-probabilities off its own forward pass
            for batch in itertools.chain(*updates[1:]):
                batch.old_logprobs = self._observe(batch, self.engine(batch.rows, self.device))
        learning_rate = self.engine.get_lr()[0]
        norms = [
            self._update(batches, sum(len(e.logprobs) for e in experiences[share]))
            for batches, share in zip(updates, shares, strict=True)
        ]
        dist.all_reduce(self._totals)
        loss, gap, compared = self._totals.tolist()
        return {
            "loss": loss / len(updates),
            "grad_norm": statistics.fmean(norms),
            "lr": learning_rate,
            "logprob_gap": gap / compared if compared else math.nan,
        }

    def _micro_batches(self, experiences: Sequence[Experience], advantages: list[np.ndarray]) -> list[_MicroBatch]:
        acted = [i for i, experience in enumerate(experiences) if experience.logprobs]
        # A zero advantage gives a zero gradient. One row always runs, so that logprob_gap is measured.
        kept = [i for i in acted if advantages[i].any()] or acted[:1]
        rows = [Row(np.array(experiences[i].tokens), np.array(experiences[i].action_mask)) for i in kept]
        groups = [list(g) for _, g in itertools.groupby(range(len(kept)), lambda i: experiences[kept[i]].id[:2])]
        inputs = [row.tokens[:-1] for row in rows]
        max_rows = self.batching.micro_batch
        if inputs and not self.engine.module.is_packed:  # every row is as long as the longest
            max_rows = min(max_rows or len(rows), max(1, self.token_budget // max(map(len, inputs))))
        plan = plan_micro_batches(inputs, groups, self.token_budget, dist.get_world_size(), max_rows)
        batches = []
        for members in plan[dist.get_rank()]:
            sampled = [np.array(experiences[kept[i]].logprobs) for i in members] or [np.full(2, np.nan)]
            per_action = [advantages[kept[i]] for i in members] or [np.zeros(2)]
            current = [np.array(experiences[kept[i]].versions) == self._version for i in members] or [np.zeros(2)]
            tensors = (upload(np.concatenate(x), self.device, torch.float32) for x in (per_action, sampled, current))
            batches.append(_MicroBatch([rows[i] for i in members] or [_FILLER], *tensors))
        return batches

    def _observe(self, batch: _MicroBatch, logprobs: Tensor) -> Tensor:
        """Compares the trainer's log-probabilities before any update with the sampler's, and returns them."""
        known = ~batch.sampled_logprobs.isnan() & batch.is_current.bool()
        self._totals[1] += torch.where(known, (logprobs - batch.sampled_logprobs).abs(), 0).sum()
        self._totals[2] += known.sum()
        return logprobs

    def _update(self, batches: list[_MicroBatch], actions: int) -> float:
        """One optimizer step on the mean loss over `actions`, skipped ones included. Returns the gradient's norm."""
        engine = self.engine
        for batch in batches:
            engine.set_gradient_accumulation_boundary(batch is batches[-1])
            logprobs = engine(batch.rows, self.device)
            old = self._observe(batch, logprobs.detach()) if batch.old_logprobs is None else batch.old_logprobs
            losses = clipped_loss(logprobs, old, batch.advantages)
            if self.rl.max_staleness:  # the sampler correction
                losses = losses * (old - batch.sampled_logprobs).nan_to_num(0).exp().clamp(max=2)
            loss = losses.sum() / max(actions, 1)
            self._totals[0] += loss.detach()
            engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)  # DeepSpeed averages over ranks
        norm = None
        if not engine.zero_optimization_stage():  # DeepSpeed reports no norm there
            gradients = [p.grad.float() for p in engine.module.parameters() if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients) / getattr(engine.optimizer, "cur_scale", 1)
        engine.step()
        norm = engine.get_global_grad_norm() if norm is None else norm
        return math.nan if norm is None else float(norm)
