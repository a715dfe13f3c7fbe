"""The policy's loss on a step's micro-batches, and the metrics that come with their forward passes."""

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..algorithms import losses
from ..algorithms.advantages import Rollouts
from ..output.logs import Metrics
from .algorithm import Algorithm
from .expert_load import ExpertLoad
from .learner import Learner
from .step_data import MicroBatch, StepData

MEANS = ("logprob_gap", "entropy", "kl", "clip_fraction", "importance/mean", "importance/limited")


class PolicyLoss:
    """`reference` has that model's log-probabilities, or is None. Nothing waits for the device until `metrics`."""

    def __init__(
        self,
        policy: Learner,
        algorithm: Algorithm,
        data: StepData,
        rollouts: Rollouts,
        advantages: Tensor,
        reference: Any,
    ) -> None:
        self._policy, self._algorithm, self._data = policy, algorithm, data
        known = {"advantages": advantages, "sampled_logprobs": data.sampled_logprobs, "reference_logprobs": reference}
        self._known = {name: data.on_device(values) for name, values in known.items() if values is not None}
        self._knows_old = rollouts.old_logprobs is not None
        self._old = data.on_device(
            torch.zeros(data.actions) if rollouts.old_logprobs is None else rollouts.old_logprobs
        )
        self._is_real, self._is_current = data.on_device(torch.ones(data.actions)), data.on_device(data.is_current)
        self._sums = torch.zeros(1 + len(MEANS), 2, dtype=torch.float64, device=data.device)  # totals and counts
        self._experts = ExpertLoad(data, policy.description, algorithm.settings.balance_coef)
        self.updates = 0  # that are done

    @torch.no_grad()
    def prepare(self, plans: list[list[MicroBatch]]) -> None:
        """Takes the old log-probabilities of the later updates. The first reads its own off its forward pass."""
        if not plans:  # only the critic learns, so this only measures
            nothing = torch.zeros_like(self._data.is_current)
            for batch in self._data.pack(nothing, self._policy.description, with_current=True):
                self._measure(*self._forward(batch), batch)
        if not self._knows_old:
            for batch in itertools.chain(*plans[1:]):
                self._forward(batch)

    def of(self, batch: MicroBatch, weights: Tensor) -> Tensor:
        actions, routing = self._forward(batch)
        by_action = losses.policy_loss(actions, self._algorithm.objective)
        if len(routing) and actions.settings.balance_coef:
            by_action = by_action + actions.settings.balance_coef * routing[1]
        total = (weights[batch.places] * by_action).sum()
        self._sums[0, 0] += total.detach()
        self._measure(actions, routing, batch)
        return total

    def metrics(self) -> Metrics:
        """Over all ranks."""
        dist.all_reduce(self._sums)
        (loss, _), *sums = self._sums.tolist()
        means = {name: total / count if count else math.nan for name, (total, count) in zip(MEANS, sums, strict=True)}
        if "reference_logprobs" not in self._known:
            del means["kl"]
        return {"loss": loss / max(1, self.updates)} | means | self._experts.metrics()

    def _forward(self, batch: MicroBatch) -> tuple[losses.Actions, Tensor]:
        """Also returns what the routers found, if they replayed."""
        results = self._policy.engine(batch.rows, self._data.device, self._experts.loads)
        logprobs, entropy = results[:2]
        if not self.updates:
            self._old[batch.places] = logprobs.detach()
        own = {name: values[batch.places] for name, values in self._known.items()}
        own |= {"old_logprobs": self._old[batch.places], "sequence": batch.sequence, "entropy": entropy}
        return losses.Actions(self._algorithm.settings, logprobs, **own), results[2:]

    @torch.no_grad()
    def _measure(self, a: losses.Actions, routing: Tensor, batch: MicroBatch) -> None:
        if len(routing):
            self._experts.note(routing)
        assert a.sampled_logprobs is not None and a.entropy is not None
        gap = (a.old_logprobs - a.sampled_logprobs).abs()
        kl = losses.kl(a.logprobs, a.logprobs if a.reference_logprobs is None else a.reference_logprobs, a.settings)
        ratio, limited = losses.importance(a)
        values = torch.stack([gap, a.entropy, kl, losses.is_clipped(a).float(), ratio, (ratio != limited).float()])
        has_gap = self._is_current[batch.places] * ~a.sampled_logprobs.isnan()
        counts = torch.stack([has_gap, *[self._is_real[batch.places]] * (len(MEANS) - 1)])
        self._sums[1:] += torch.stack((torch.where(counts > 0, values, 0).sum(1), counts.sum(1)), 1)
