"""The policy's loss on a step's micro-batches, and the metrics of their forward passes."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from deepspeed_rl.algorithms import losses
from deepspeed_rl.errors import InputError
from deepspeed_rl.model.policy import PolicyOutput
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.algorithm import Algorithm, MiniBatch
from deepspeed_rl.trainer.dispatch import MicroBatch
from deepspeed_rl.trainer.learner import Learner, UseReference
from deepspeed_rl.trainer.step_data import StepData

if TYPE_CHECKING:
    from deepspeed_rl.trainer.divergence_loss import DivergenceLoss
    from deepspeed_rl.trainer.expert_load import ExpertLoad
    from deepspeed_rl.trainer.sampling_masks import StepMasks

# The metrics that are means over actions, in the order of their rows in `PolicyLoss._sums`.
MEAN_METRICS = (
    "logprob_gap",
    "entropy",
    "kl",
    "clip_fraction",
    "importance/mean",
    "importance/limited",
)


class PolicyLoss:
    """The loss of one step. Nothing waits for the device until `check_gap` or `compute_metrics`.

    Attributes:
        finished_updates: The optimizer steps that were taken on this loss. The caller counts them.
    """

    def __init__(
        self,
        policy: Learner,
        algorithm: Algorithm,
        data: StepData,
        advantages: Tensor,
        reference_logprobs: Tensor | None,
        old_logprobs: Tensor | None,
        use_teacher: UseReference | None = None,
        masks: "StepMasks | None" = None,
    ) -> None:
        """Each tensor has one value for each of this rank's actions."""
        self.finished_updates = 0
        self._policy = policy
        self._algorithm = algorithm
        self._data = data
        self._masks = masks

        # These values travel with their sequences to the ranks that train on them.
        self._values = {"advantages": advantages}
        if reference_logprobs is not None:
            self._values["reference_logprobs"] = reference_logprobs
        if masks:
            # Any old log-probabilities are not those within the masks, so they are computed again.
            self._values["sampled_log_masses"] = masks.log_masses
        elif old_logprobs is not None:
            self._values["old_logprobs"] = old_logprobs
        self._values["sampled_logprobs"] = data.sampled_logprobs
        self._values["is_current"] = data.is_current

        self._metric_names: tuple[str, ...] = MEAN_METRICS
        self._divergence: DivergenceLoss | None = None
        if use_teacher and algorithm.settings.divergence is not None:
            from deepspeed_rl.trainer import divergence_loss

            self._divergence = divergence_loss.DivergenceLoss(use_teacher, algorithm.settings)
            self._values["is_taught"] = data.is_taught
            self._metric_names += self._divergence.METRICS

        # Each row holds a total and a count: the loss's first, and then each mean metric's.
        self._sums = torch.zeros(
            1 + len(self._metric_names), 2, dtype=torch.float64, device=data.device
        )
        self._reported_sums: Tensor | int = 0

        self._expert_load: ExpertLoad | None = None
        balance_coef = algorithm.settings.balance_coef
        if policy.model_spec.routers or balance_coef:
            from deepspeed_rl.trainer.expert_load import measure_expert_load

            self._expert_load = measure_expert_load(data, policy.model_spec, balance_coef)

    def pack(self, mini_batch: MiniBatch, is_first: bool) -> list[MicroBatch]:
        """Returns this rank's micro-batches of one mini-batch."""
        values = self._values | mini_batch.values
        spec = self._policy.model_spec
        return self._data.pack(
            mini_batch.mask,
            spec,
            values,
            needs_current=is_first,
            replays_experts=True,
            reader="both" if self._divergence else "policy",
            sampling_masks=self._masks.sets if self._masks else None,
            is_padded=bool(self._divergence and self._divergence.is_teacher_padded),
        )

    @torch.no_grad()
    def compute_old_logprobs(self, mini_batches: list[list[MicroBatch]]) -> None:
        """Stores the log-probabilities from before the first update in the micro-batches.

        The first mini-batch needs no extra pass, since its training pass still has these weights.
        """
        if "old_logprobs" in self._values:
            return
        for batch in itertools.chain(*mini_batches[1:]):
            self._forward(batch)

    def compute(self, batch: MicroBatch) -> Tensor:
        """Returns the micro-batch's part of its update's loss, as a scalar."""
        if self._divergence:
            output, divergence_loss = self._distill(self._divergence, batch)
            actions = self._build_actions(batch, output)
            loss = self._algorithm.compute_loss(actions, output, batch) + divergence_loss
        else:
            actions, output = self._forward(batch)
            loss = self._algorithm.compute_loss(actions, output, batch)
        self._sums[0, 0] += loss.detach()
        self._accumulate_metrics(actions, output, batch)
        return loss

    def _forward(self, batch: MicroBatch) -> tuple[losses.Actions, PolicyOutput]:
        """Runs the policy, and returns all that a loss function reads."""
        output = self._policy.engine(batch.rows, self._data.device, self._expert_shares)
        return self._build_actions(batch, output), output

    def _distill(
        self, divergence: "DivergenceLoss", batch: MicroBatch
    ) -> tuple[PolicyOutput, Tensor]:
        """Runs the teacher and the policy. Returns the latter's output and the teacher's term."""
        engine = self._policy.engine
        output = divergence.forward(engine, batch, self._data.device, self._expert_shares)
        if batch.samples:
            sums = self._sums[1 + len(MEAN_METRICS) :]
            sums[:, 0] += divergence.sum_metrics(output, batch)
            sums[:, 1] += batch.values["is_taught"].sum()
        return output.policy, divergence.compute(output, batch)

    @property
    def _expert_shares(self) -> Sequence[Tensor] | None:
        return self._expert_load.shares if self._expert_load else None

    def _build_actions(self, batch: MicroBatch, output: PolicyOutput) -> losses.Actions:
        is_old = self.finished_updates == 0
        if is_old:
            batch.values["old_logprobs"] = output.logprobs.detach()
        actions = self._algorithm.build_actions(batch, output)
        if self._masks:
            return self._masks.restrict(actions, output, batch, is_old)
        return actions

    @torch.no_grad()
    def measure_without_update(self) -> None:
        """Runs one sequence through the policy, so that a step without an update has metrics."""
        no_actions = torch.zeros_like(self._data.is_current)
        for batch in self.pack(MiniBatch(no_actions, {"weights": no_actions}), is_first=True):
            actions, output = self._forward(batch)
            self._accumulate_metrics(actions, output, batch)

    @torch.no_grad()
    def _accumulate_metrics(
        self, actions: losses.Actions, output: PolicyOutput, batch: MicroBatch
    ) -> None:
        if self._expert_load and output.router_statistics is not None:
            self._expert_load.accumulate(output.router_statistics)
        assert actions.sampled_logprobs is not None and actions.entropy is not None
        # These two are over the whole vocabulary. Within a mask of one token, all models agree.
        gap = (batch.values["old_logprobs"] - batch.values["sampled_logprobs"]).abs()
        reference_logprobs = batch.values.get("reference_logprobs", output.logprobs)
        kl = losses.estimate_kl(output.logprobs, reference_logprobs, actions.settings)
        ratio, limited_ratio = losses.importance_weights(actions)
        is_clipped = losses.is_clipped(actions).float()
        is_limited = (ratio != limited_ratio).float()
        values = torch.stack([gap, actions.entropy, kl, is_clipped, ratio, is_limited])

        # The gap counts only where these weights sampled the action. The dummy row never counts.
        has_gap = batch.values["is_current"] * ~actions.sampled_logprobs.isnan()
        is_real = torch.full_like(gap, bool(batch.samples))
        masks = torch.stack([has_gap] + [is_real] * (len(MEAN_METRICS) - 1))
        totals = torch.where(masks > 0, values, 0).sum(1)
        self._sums[1 : 1 + len(MEAN_METRICS)] += torch.stack((totals, masks.sum(1)), dim=1)

    def check_gap(self, limit: float) -> None:
        """Stops the run if the sampler and the trainer have disagreed so far. All ranks call it."""
        sums = self._sums[1 + MEAN_METRICS.index("logprob_gap")].clone()
        dist.all_reduce(sums)
        total, count = sums.tolist()
        if total > limit * count:
            raise InputError(
                "The sampler's log-probabilities differ from the trainer's by "
                f"{total / count:.3g} a token, which is far more than rounding explains, so "
                "training stops before the policy's weights change. The samples do not come from "
                "the model that would learn from them. Check any engine or workflow of your own. "
                "With the built-in ones, run train.py --check, and turn off rl.compile and "
                "rl.fast_paths to find the cause. If the difference is intended, raise "
                f"rl.max_logprob_gap from {limit:g}."
            )

    def compute_metrics(self) -> Metrics:
        """Returns the means over all ranks and updates. All ranks call it, once."""
        metrics = self._compute_means(self._sums, max(1, self.finished_updates))
        if self._expert_load:
            metrics |= self._expert_load.compute_metrics()
        if self._masks:
            metrics |= self._masks.metrics
        return metrics

    def compute_update_metrics(self) -> Metrics:
        """Returns the means of the update since the last call. All ranks call it."""
        new_sums = self._sums - self._reported_sums
        self._reported_sums = self._sums.clone()
        return self._algorithm.compute_update_metrics(self._compute_means(new_sums, num_updates=1))

    def _compute_means(self, local_sums: Tensor, num_updates: int) -> Metrics:
        dist.all_reduce(local_sums)
        sums = local_sums.tolist()
        metrics = {"loss": sums[0][0] / num_updates}
        for name, (total, count) in zip(self._metric_names, sums[1:], strict=True):
            metrics[name] = total / count if count else math.nan
        if "reference_logprobs" not in self._values:
            del metrics["kl"]
        return metrics
