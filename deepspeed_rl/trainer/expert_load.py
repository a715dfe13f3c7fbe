"""For mixture-of-experts models: how a step's actions spread over the experts."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.model.spec import ModelSpec, Router
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.step_data import StepData, build_row

# The device counts about this many choices at a time.
COUNTED_CHOICES = 2**22


class ExpertLoad:
    """The experts' load in one step, and the router statistics of its forward passes.

    Attributes:
        shares: For each router, [experts]: the share of its choices that went to each expert.
    """

    def __init__(self, shares: list[Tensor], device: torch.device) -> None:
        self.shares = shares
        # The totals of the two router statistics, and the number of actions in them.
        self._sums = torch.zeros(3, device=device)

    @torch.no_grad()
    def accumulate(self, router_statistics: Tensor) -> None:
        """Adds a micro-batch's `PolicyOutput.router_statistics`, which are [2, actions]."""
        self._sums[:2] += router_statistics.sum(1)
        self._sums[2] += router_statistics.shape[1]

    def compute_metrics(self) -> Metrics:
        """Returns the means over all ranks. All ranks call it, once."""
        dist.all_reduce(self._sums)
        rerouted, balance_loss = (self._sums[:2] / self._sums[2]).tolist()
        # A perfectly balanced router has a load of 1.
        max_loads = [shares.max() * len(shares) for shares in self.shares]
        return {
            "experts/rerouted": rerouted,
            "experts/max_load": float(torch.stack(max_loads).mean()),
            "experts/balance_loss": balance_loss,
        }


def _join_routed_experts(data: StepData, routers: list[Router]) -> Iterator[np.ndarray]:
    """Yields the experts before all actions, as [actions, choices] of several sequences each."""
    parts = []
    num_choices = 0
    for sequence in data.sequences:
        row = build_row(sequence, routers)
        if row.routed_experts is None:
            continue
        parts.append(row.routed_experts[row.action_mask[1:]])
        num_choices += parts[-1].size
        if num_choices >= COUNTED_CHOICES:
            yield np.concatenate(parts)
            parts = []
            num_choices = 0
    if parts:
        yield np.concatenate(parts)


def measure_expert_load(data: StepData, spec: ModelSpec, balance_coef: float) -> ExpertLoad | None:
    """Counts the experts that the sampler chose. Returns None if it has not recorded them.

    The counts are of the whole step, so that the load-balancing loss does not depend on the
    micro-batches or the ranks. All ranks call it.
    """
    routers = list(spec.routers.values())
    is_recorded_here = any(sequence.routes for sequence in data.sequences)
    if not routers or not any(collectives.all_gather_objects([is_recorded_here])):
        if balance_coef:
            raise InputError(
                "rl.algorithm.balance_coef needs the experts that the sampler chose: a model with "
                "experts, on the hybrid engine, with rl.rollout.routing_replay."
            )
        return None

    # One tensor counts the experts of all routers. An offset maps each choice to its router's part.
    num_experts = torch.tensor([router.num_experts for router in routers])
    top_k = torch.tensor([router.top_k for router in routers])
    first_experts = num_experts.cumsum(0) - num_experts
    offsets = upload(first_experts.repeat_interleave(top_k), data.device)
    counts = torch.zeros(int(num_experts.sum()), dtype=torch.int64, device=data.device)
    for routed_experts in _join_routed_experts(data, routers):
        chosen = (upload(routed_experts, data.device, torch.int16) + offsets).flatten()
        counts.index_add_(0, chosen, torch.ones_like(chosen))
    dist.all_reduce(counts)

    shares = []
    for router_counts in counts.split(num_experts.tolist()):
        shares.append(router_counts / router_counts.sum().clamp(min=1))
    return ExpertLoad(shares, data.device)
