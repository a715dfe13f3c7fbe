"""What the set-up of SFT and DPO does in another way than that of RL."""

from collections.abc import Mapping, Sequence
from typing import Any

from deepspeed_rl.algorithms.pair_losses import SORTING_LOSSES
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.memory.demand import Demand
from deepspeed_rl.speed.floor import PassTokens
from deepspeed_rl.tokenization.vocabulary import Vocabulary
from deepspeed_rl.trainer.batch_source import BatchSource
from deepspeed_rl.trainer.rollout_worker import RolloutWorker
from deepspeed_rl.trainer.supervised.batch_source import SupervisedBatchSource
from deepspeed_rl.trainer.supervised.demands import find_supervised_demand, sample_supervised_rows
from deepspeed_rl.trainer.supervised.epochs import EpochPlan, count_epoch_rows, plan_epochs
from deepspeed_rl.trainer.supervised.preview import describe_examples
from deepspeed_rl.trainer.supervised.step import SupervisedStep
from deepspeed_rl.workflows.sources import Source
from deepspeed_rl.workflows.sources.supervised import WHOLE_EPOCHS_KEY, SupervisedSource


class SupervisedJob:
    """The part of a `Job` that only SFT and DPO have.

    Attributes:
        identity: Its entries in the run's identity.
        epoch_plan: It is None if a step may have rows of two epochs.
        stop_ids: The tokens that end the trained replies.
        has_reference_logprobs: True if all the data has DPO's values of the reference.
        has_processed_images: True if a batch brings all that a plain forward needs of its images.
    """

    has_reference_logprobs = False
    has_processed_images = False

    def __init__(
        self,
        rl: Settings,
        sources: Sequence[Source],
        stored_identity: Mapping[str, object],
        manifest: Mapping[str, Any],
    ) -> None:
        _refuse_sorting_losses(rl)
        self._sources = [source for source in sources if isinstance(source, SupervisedSource)]
        stop_ids = (token for source in self._sources for token in source.stop_ids)
        self.stop_ids = tuple(dict.fromkeys(stop_ids))
        # A run that an earlier release began has filled every step, and keeps its number of steps.
        has_whole_epochs = stored_identity.get(WHOLE_EPOCHS_KEY, not stored_identity)
        self.identity = {WHOLE_EPOCHS_KEY: has_whole_epochs}
        for source in self._sources:
            self.identity |= source.identity
        self.epoch_plan: EpochPlan | None = None
        if not all(source.table for source in sources):
            return
        is_weighed_by_rows = _is_weighed_by_rows(rl, stored_identity)
        if is_weighed_by_rows:
            for source in self._sources:
                source.weight = count_epoch_rows(source)
                # A new length limit changes that number, and the run may go on with it.
                self.identity[f"{source.config_key}.weight"] = None
        if rl.epochs and has_whole_epochs and (len(sources) == 1 or is_weighed_by_rows):
            self.epoch_plan = plan_epochs(self._sources, rl.prompts_per_step, manifest)

    def find_step_demand(self, rl: Settings, context: int) -> Demand:
        return find_supervised_demand(rl, self._sources, context)

    def sample_rows(self) -> list[tuple[PassTokens, float]]:
        """Returns some rows that stand for the training data, each with its share of a step."""
        return sample_supervised_rows(self._sources)

    def build_batch_source(self, rl: Settings, worker: RolloutWorker | None) -> BatchSource:
        return SupervisedBatchSource(rl, self._sources, worker, self.epoch_plan)

    @property
    def step_class(self) -> type[SupervisedStep]:
        return SupervisedStep

    def describe(self, source: Source, vocabulary: Vocabulary, num_examples: int) -> list[str]:
        assert isinstance(source, SupervisedSource)
        return describe_examples(source, vocabulary, num_examples)


def _refuse_sorting_losses(rl: Settings) -> None:
    for name, _ in rl.algorithm.weighted_loss_types:
        if name in SORTING_LOSSES:
            raise InputError(
                f'rl.algorithm.loss_type "{name}" cannot be used. It sorts the pairs of a '
                "micro-batch, so the update would depend on how they are packed. "
                "deepspeed_rl.trl.DPOTrainer keeps its batches, and has this loss."
            )


def _is_weighed_by_rows(rl: Settings, stored_identity: Mapping[str, object]) -> bool:
    """True for a mixture without weights that begins, or has begun, with `rl.epochs`."""
    if len(rl.sources) < 2 or any(source.weight for source in rl.sources):
        return False
    if not stored_identity:
        return bool(rl.epochs)
    if stored_identity.get("rl.sources.0.weight") is None:
        return True
    if rl.epochs:
        warn_once(
            "The run began with a weight for each source, 1 by default, and keeps it. So an epoch "
            "may repeat the rows of a small source, and leave out some of a large one."
        )
    return False
