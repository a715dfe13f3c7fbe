"""Predicts a rank's memory before any weights are loaded, and refuses a run that cannot fit."""

from typing import NamedTuple

import torch

from deepspeed_rl.config.deepspeed_part import DeepSpeedSettings
from deepspeed_rl.config.reading import Config
from deepspeed_rl.memory.batch_plan import AllGather, BatchPlan
from deepspeed_rl.memory.cache_plan import CachePlan
from deepspeed_rl.memory.demand import Demand
from deepspeed_rl.memory.holdings import Cluster, Holdings
from deepspeed_rl.memory.usage import (
    ADVICE,
    OutOfMemory,
    format_bytes,
    free_bytes,
    ranks_on_this_machine,
)
from deepspeed_rl.model.io.loading import ModelSource

PEAK_MARGIN = 1.03  # for the small tensors that the plan does not count


class Work(NamedTuple):
    """What a run does with its models."""

    step: Demand
    evaluation: Demand | None = None
    reward_model_bytes: int = 0
    trains: bool = True  # False if it only evaluates


class MemoryPlan:
    """Bytes on one rank. Training and decoding take turns with what the models leave free."""

    def __init__(
        self,
        config: Config,
        model_source: ModelSource,
        deepspeed: DeepSpeedSettings,
        cluster: Cluster,
        work: Work,
        all_gather: AllGather = list,
        usual_budget: int | None = None,
    ) -> None:
        """`usual_budget` is the token budget that a resumed run has used so far."""
        self.holdings = Holdings(
            config, model_source, deepspeed, cluster, work.trains, work.reward_model_bytes
        )
        generated = [work.evaluation] if work.evaluation else []
        if work.trains and work.step.is_generated:
            generated.insert(0, work.step)
        # A run that samples nothing has no cache.
        self.cache = CachePlan(self.holdings, generated) if generated else None
        graph_bytes = self.cache.graph_bytes if self.cache else 0
        context = model_source.limits.context
        self.batches = BatchPlan(
            self.holdings, graph_bytes, work.step, context, all_gather, usual_budget
        )
        # An update's plan covers the evaluations during training.
        self._divergence_bytes = 0
        has_divergence = config.rl.algorithm.divergence is not None
        if not work.trains and model_source.evaluates_teacher and has_divergence:
            self._divergence_bytes = graph_bytes + self.batches.divergence_bytes

    @property
    def peak(self) -> int:
        """The most that torch's tensors, the graphs and the arenas hold on a GPU at once."""
        counted = max(self._list_peaks().values())
        # A cache that fills the card leaves no more to take.
        most = max(counted, self.holdings.available)
        return min(int(PEAK_MARGIN * counted), most)

    def check(self) -> None:
        """Refuses a run that cannot fit, and warns where the user's own sizes may not."""
        holdings = self.holdings
        state = sum(holdings.by_name.values()) + holdings.gradients
        holdings.require("Weights, gradients and the optimizer", state, ADVICE["loading"])
        on_host = free_bytes(torch.device("cpu")) // ranks_on_this_machine()
        if holdings.offloaded > on_host and not holdings.cluster.gpu_gib:
            raise OutOfMemory(
                f"Offloaded weights and states need {format_bytes(holdings.offloaded)} "
                "on each rank, which has "
                f"{format_bytes(on_host)}. Offload less, or use more machines."
            )
        if holdings.offloaded + holdings.host_copy > on_host and not holdings.cluster.gpu_gib:
            raise OutOfMemory(
                f"A copy of the model that was passed in needs {format_bytes(holdings.host_copy)} "
                "of the host's memory on each rank, which has "
                f"{format_bytes(on_host - holdings.offloaded)}. Pass the model's name instead."
            )
        if self.cache:
            self.cache.check()
        if holdings.trains:
            self.batches.check(PEAK_MARGIN)
        if self._divergence_bytes:
            size = holdings.total + self._divergence_bytes
            holdings.require("Both models and their divergence", size, ADVICE["loading"])

    def __str__(self) -> str:
        holdings = self.holdings
        rows = [(name, size, "") for name, size in holdings.by_name.items()]
        if holdings.trains:
            rows += self.batches.list_sizes()
        if self.cache:
            rows += self.cache.list_sizes()
        rows.append(("divergence", self._divergence_bytes, "while evaluating"))
        rows.append(("offloaded", holdings.offloaded, "in the host's memory"))
        rows.append(("passed model", holdings.host_copy, "a copy in the host's memory"))
        if holdings.on_gpu:
            peaks = self._list_peaks()
            rows.append(
                ("peak", self.peak, f"while {max(peaks, key=peaks.__getitem__)}, with all buffers")
            )
        heading = (
            f"memory:   {format_bytes(holdings.available)} available on a rank, "
            "of which, by estimate:"
        )
        lines = [
            f"  {name:<14}{format_bytes(size):>10}  {note}".rstrip()
            for name, size, note in rows
            if size
        ]
        return "\n".join([heading, *lines])

    def _list_peaks(self) -> dict[str, int]:
        peaks = {"loading": self.holdings.loading_peak}
        if self.cache:
            peaks["decoding"] = self.cache.peak
        if self.holdings.trains:
            peaks["training"] = self.batches.peak
        if self._divergence_bytes:
            peaks["evaluating"] = self.holdings.total + self._divergence_bytes
        return peaks
