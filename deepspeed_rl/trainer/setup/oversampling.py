"""Decides whether dynamic sampling starts more groups than a step needs."""

import logging

import torch

from deepspeed_rl.distributed import collectives
from deepspeed_rl.machine.cards import CardSpec, find_card, identify_card
from deepspeed_rl.memory.plan import MemoryPlan
from deepspeed_rl.rollout.factory import is_scripted
from deepspeed_rl.speed.rates import get_published_rates
from deepspeed_rl.trainer.oversampling import Oversampler
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.trainer.setup.step_estimate import StepEstimate
from deepspeed_rl.workflows.runner import TaskRunner

logger = logging.getLogger(__name__)

# The choice must not depend on a measurement, so a GPU without published rates counts as this.
TYPICAL_CARD = "A100-80GB"


def build_oversampler(job: Job, plan: MemoryPlan, runner: TaskRunner) -> Oversampler | None:
    """Returns None if a step starts only the groups that it lacks. This is a collective."""
    rl = job.config.rl
    is_automatic = rl.algorithm.oversampling is None
    if not collectives.run_on_rank0(lambda: should_oversample(job, plan)):
        if is_automatic:
            logger.info("sampling: in waves, since extra groups would cost more than they save")
        return None
    has_state = any(collectives.all_gather_objects([_rollouts_have_state(job, runner)]))
    if has_state and is_automatic:
        logger.info(
            "sampling: in waves, since extra groups could change the state of a workflow, an "
            "environment, a tool or a reward. rl.algorithm.oversampling starts them all the same"
        )
        return None
    logger.info("sampling: with extra groups, by the recent share with signal")
    return Oversampler(rl.prompts_per_step, can_interrupt=not has_state)


def predict_oversampling(job: Job, plan: MemoryPlan) -> bool:
    """Returns the run's choice for a dry run, which cannot know whether a workflow has a state."""
    if job.config.rl.algorithm.oversampling is None and _rewards_have_state(job):
        return False
    return should_oversample(job, plan)


def should_oversample(job: Job, plan: MemoryPlan) -> bool:
    """True if `rl.algorithm.oversampling` is on, or is null and suits the run."""
    algorithm = job.config.rl.algorithm
    if algorithm.oversampling is not None:
        return algorithm.oversampling
    # On a CPU, a decode step costs in proportion to its rows.
    if not plan.holdings.on_gpu or is_scripted(job.engine_class):
        return False
    # Extra groups change a sampler's choices, and the estimate depends on the number of ranks.
    if job.chooses_rows:
        return True
    rates = get_published_rates(_choose_card(job), job.deepspeed.dtype)
    in_waves = StepEstimate(job, plan, rates).phases[0]
    at_once = StepEstimate(job, plan, rates, oversamples=True).phases[0]
    return at_once.estimate < in_waves.estimate


def _choose_card(job: Job) -> CardSpec:
    card = job.cluster.card
    if not card and not job.cluster.gpu_gib:
        card = identify_card(torch.cuda.get_device_properties(job.model_source.device).name)
    return card or find_card(TYPICAL_CARD)


def _rewards_have_state(job: Job) -> bool:
    # A reward that runs after decoding never sees an extra group.
    return any(scorer.stateful is not None and scorer.overlaps_decoding for scorer in job.scorers)


def _rollouts_have_state(job: Job, runner: TaskRunner) -> bool:
    return _rewards_have_state(job) or any(
        runner.list_state_accessors(source.workflow, source.workflow_args) for source in job.sources
    )
