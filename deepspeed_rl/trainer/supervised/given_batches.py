"""The job, the batch source and the step for `TokenBatches`, which the caller has formed."""

from collections.abc import Iterator, Mapping

import torch

from deepspeed_rl.checkpoint.identity import FIXED_PREFIX, SCORES_PREFIX
from deepspeed_rl.checkpoint.saved_groups import SavedCalls
from deepspeed_rl.config.algorithm import AlgorithmSettings
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.data.supervised.batches import TokenBatch, TokenBatches
from deepspeed_rl.distributed import collectives
from deepspeed_rl.memory.demand import Demand
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.speed.floor import PassTokens
from deepspeed_rl.trainer.batch_source import BatchSourceState, GroupReader
from deepspeed_rl.trainer.callbacks import RunState
from deepspeed_rl.trainer.dispatch import BatchLimits
from deepspeed_rl.trainer.learner import ModelEngine, UseReference
from deepspeed_rl.trainer.rollout_worker import RolloutWorker
from deepspeed_rl.trainer.supervised.batch_losses import BatchSFTLoss
from deepspeed_rl.trainer.supervised.batch_pair_loss import BatchDPOLoss
from deepspeed_rl.trainer.supervised.job import SupervisedJob
from deepspeed_rl.trainer.supervised.losses import Loss, Means
from deepspeed_rl.trainer.supervised.step import SupervisedStep
from deepspeed_rl.types import Group, Result
from deepspeed_rl.workflows.sources.given_batches import BatchesSource


def build_loss(
    settings: AlgorithmSettings,
    data: TokenBatches,
    batches: list[TokenBatch],
    policy: ModelEngine,
    limits: BatchLimits,
    means: Means,
    use_reference: UseReference | None,
) -> Loss:
    """Returns the loss of one update, or of an evaluation. Only DPO uses the reference."""
    if settings.is_paired:
        loss = BatchDPOLoss(settings, data, batches, policy.spec, limits, means)
        loss.score_reference(use_reference)
        return loss
    return BatchSFTLoss(data, batches, policy.spec, limits, means)


class GivenBatchesJob(SupervisedJob):
    has_processed_images = True

    def __init__(self, source: BatchesSource) -> None:
        self._source = source
        self.stop_ids = source.stop_ids
        self.epoch_plan = None
        self.has_reference_logprobs = all(
            each.has_reference_logprobs for each in source.all_batches
        )
        held_out = {name: each.fingerprint for name, each in source.held_out_batches.items()}
        self.identity = {
            f"{FIXED_PREFIX}the training data": source.batches and source.batches.fingerprint,
            f"{SCORES_PREFIX}the held-out data": held_out,
        }

    def find_step_demand(self, rl: Settings, context: int) -> Demand:
        return Demand(
            groups=rl.prompts_per_step,
            samples=1,
            prompt_tokens=1,
            new_tokens=max(2, *(each.longest for each in self._source.all_batches)) - 1,
            setting="the length of the sequences",
            has_known_lengths=False,
            is_generated=False,
        )

    def sample_rows(self) -> list[tuple[PassTokens, float]]:
        """Reading a batch could change the caller's state, so no rows are known."""
        return []

    def build_batch_source(self, rl: Settings, worker: RolloutWorker | None) -> "GivenBatchSource":
        return GivenBatchSource(rl.algorithm, self._source)

    @property
    def step_class(self) -> type[SupervisedStep]:
        return GivenBatchesStep


class GivenBatchSource:
    """A `BatchSource` without groups. The step finds what has been read in `batches`."""

    generates = False
    sampled_tasks = None

    def __init__(self, settings: AlgorithmSettings, source: BatchesSource) -> None:
        self._settings = settings
        self._source = source
        self._step = 0
        self.batches: list[TokenBatch] = []

    @property
    def data(self) -> TokenBatches:
        assert self._source.batches
        return self._source.batches

    def next_batch(self) -> tuple[dict[int, Group], Metrics]:
        self.batches = self.data.read(self._step)
        self._step += 1
        return {}, {}

    def skip_batch(self) -> None:
        self._step += 1

    def sync_weights(self, version: int) -> None:
        """Nothing samples."""

    @torch.no_grad()
    def evaluate(
        self, policy: ModelEngine, limits: BatchLimits, use_reference: UseReference | None
    ) -> tuple[list[Group], Metrics]:
        start_time = collectives.get_synchronized_time()
        metrics: Metrics = {}
        losses = []
        for name, data in self._source.held_out_batches.items():
            means = Means(limits.device)
            batches = data.read(0)
            loss = build_loss(self._settings, data, batches, policy, limits, means, use_reference)
            for batch in loss.micro_batches:
                loss.compute(policy, batch)
            results = data.pop_metrics() | means.compute_metrics()
            prefix = f"eval/{name}/" if name else "eval/"
            metrics |= {prefix + key: value for key, value in results.items()}
            losses.append(results["loss"])
        metrics["eval/loss"] = sum(losses) / len(losses)
        metrics["time/eval"] = collectives.get_synchronized_time() - start_time
        return [], metrics

    def state_dict(self) -> BatchSourceState:
        # Every run's manifest has these keys.
        return {"taken": [self._step], "rows": [self._step], "dropped": 0, "unscored": []}

    def list_unfinished_groups(self) -> Iterator[tuple[int, Result | None, SavedCalls]]:
        return iter(())

    def restore(self, state: BatchSourceState, groups: Mapping[int, GroupReader]) -> None:
        (self._step,) = state["taken"]


class GivenBatchesStep(SupervisedStep):
    batch_source: GivenBatchSource

    def run(self, state: RunState, max_gap: float | None = None) -> dict[int, Group]:
        data = self.batch_source.data
        if not data.uses_dropout:
            self.models.policy.dropout = None
        groups = super().run(state, max_gap)
        if data.reference_move:
            interval, share = data.reference_move
            if state.step % interval == 0:
                self.models.move_reference(share)
        return groups

    def _prepare_losses(self, groups: dict[int, Group], means: Means) -> list[Loss]:
        source = self.batch_source
        loss = build_loss(
            self.algorithm.settings,
            source.data,
            source.batches,
            self.models.policy.engine,
            self.limits,
            means,
            self.models.use_reference,
        )
        return [loss]

    def _compute_metrics(self, means: Means, num_updates: int) -> Metrics:
        return self.batch_source.data.pop_metrics() | means.compute_metrics(num_updates)
